import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vpet_fast.data import write_csv
from vpet_fast.data.sources.label_tables import Columns, read_label_table
from vpet_fast.data.tables import read_csv
from vpet_fast.errors import VPetError

PIECES = [*"'=+-@1a ,;\"\n\ré\\", "\udce9", "udce9", "u005c"]


def read(path):
    return read_label_table(path, Columns()).rows


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", " =1"]
    write_csv(tmp_path / "a.csv", ["=x"] * 6, [formulas, [-0.5, 3, "-1", "<script>", "猫", None]])
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        header, escaped, plain = csv.reader(file)
    assert header + escaped == [f"'{cell}" for cell in ["=x"] * 6 + formulas]
    assert plain == ["-0.5", "3", "-1", "<script>", "猫", ""]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), min_size=1).map("".join).map(str.strip), min_size=1))
def test_what_is_written_reads_back(tmp_path_factory, labels):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(path, ["path", "label"], (("a.png", label) for label in labels))
    assert [cells[1] for _, cells in read_csv(path, lambda row: "path" in row)[1]] == labels


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "a.csv").write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_csv(path, ["x"], ([1 / n] for n in (1, 0)))
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]
    with pytest.raises(VPetError, match="cannot write"):
        write_csv(path / "b.csv", ["x"], [])


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.png,NA\nb.png,007\nc.png,",
        "\ufeffPath;Label\r\na.png;NA\r\n;\r\n\r\nb.png;007\r\nc.png\r\n",
        "sep=;\rlabel;note;path;;\rNA;x,y;a.png;;\r007;;b.png;;\r;;c.png;;\r",
        "My images\n\npath\tlabel\na.png\tNA\nb.png\t007\nc.png\t\n",
        '"path", "label"\n"a.png", "NA"\n b.png , 007 \nc.png,""\n',
    ],
)
def test_a_table_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    rows = [(row.written, row.label) for row in read(tmp_path / "a.csv")]
    assert rows == [("a.png", "NA"), ("b.png", "007"), ("c.png", None)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a.png,cat\n", "header row"),
        (b"path,label,label\n", "more than one column"),
        (b"path,label\na.png,cat\nb,c.png,dog\n", "line 3: more cells"),
        (b'path,label\na.png,"cat\nb.png,dog\n', "line 3: unexpected end"),
        ("path,label\na.png,café\n".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, data, message):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(VPetError, match=message):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "start", "piece", "count", "message"),
    [
        ("a.csv", "", ",", 2_000_000, "line 1: longer than the limit of 1,000,000"),
        ("a.csv", "path,label\n", ",", 2_000_000, "line 2: longer than the limit of 1,000,000"),
        ("a.csv", "path,label\n", ",", 20_000, "line 2: more than the limit of 16,384 columns"),
        ("a.csv", "path,label\n", '"\n",', 300_000, "a row is longer than the limit of 1,000,000"),
        ("a.jsonl", "", "\n", 1_200_000, "limit of 1,100,000 blank rows"),
        ("a.jsonl", "", "[", 2_000_000, "line 1: longer than the limit"),
        ("a.jsonl", "", "[", 100_000, "nested too deeply"),
        ("a.json", "", " ", 32_000_001, "limit of 32 MB"),
        ("a.json", "[", "{},", 9, "line 1: not valid JSON"),
        ("a.jsonl", '{"path": "a.png", "label": 1}\n', "7\n", 1, "line 2: expected an object"),
    ],
)
def test_an_oversized_or_broken_table_is_refused(tmp_path, name, start, piece, count, message):
    (tmp_path / name).write_text(start + piece * count)
    with pytest.raises(VPetError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.json",
            '[{"image": "a.png", "label": 1.10}, {"image": "b.png"}, {"image": "c.png", "label": ["x"]}]',
        ),
        ("a.json", '{"a.png": "1.10", "b.png": NaN, "c.png": "x"}'),
        ("a.jsonl", '{"id": "a.png", "class": 1.10}\r\n\r\n{"id": "b.png"}\n{"id": "c.png", "class": "x"}'),
        ("a.csv", "path,label\na.png,1.10\nb.png,[]\nc.png,['x']"),
    ],
)
def test_labels_keep_their_spelling_in_every_format(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    rows = [(row.written, row.label) for row in read(tmp_path / name)]
    assert rows == [("a.png", "1.10"), ("b.png", None), ("c.png", "x")]


@pytest.mark.parametrize("cell", ['{"choices": ["cat", "dog"]}', '["cat","dog"]', "['cat', 'dog']", "[0, 1]"])
def test_several_labels_in_a_cell_are_refused(tmp_path, cell):
    write_csv(tmp_path / "a.csv", ["image", "label"], [["a.png", "[cat]"], ["b.png", cell]])
    with pytest.raises(VPetError, match=r"line 3: 'b\.png' has several labels"):
        read(tmp_path / "a.csv")
