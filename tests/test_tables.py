import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vpet_fast.data import write_csv
from vpet_fast.data.tables import read_csv
from vpet_fast.errors import VPetError


def read(path):
    return [row for _, row in read_csv(path, {"path": ["path"], "label": ["label"]}, ["path", "label"])]


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", " =1"]
    write_csv(tmp_path / "a.csv", ["=x"] * 6, [formulas, [-0.5, 3, "-1", "<script>", "猫", None]])
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        header, escaped, plain = csv.reader(file)
    assert header + escaped == [f"'{cell}" for cell in ["=x"] * 6 + formulas]
    assert plain == ["-0.5", "3", "-1", "<script>", "猫", ""]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.text("'=+-@1a ,;\"\né", min_size=1).map(str.strip), min_size=1))
def test_what_is_written_reads_back(tmp_path_factory, labels):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(path, ["path", "label"], (("a.png", label) for label in labels))
    assert [row["label"] for row in read(path)] == labels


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
    rows = [(row["path"], row["label"]) for row in read(tmp_path / "a.csv")]
    assert rows == [("a.png", "NA"), ("b.png", "007"), ("c.png", "")]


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
