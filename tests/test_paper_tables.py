"""Cells, the three formats, the choice of settings and rows, and the paper's figures."""

import csv
import html
import math
import re
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vpet_fast import VPetError, recipes
from vpet_fast.data import BENCHMARK, open_dataset
from vpet_fast.paper import plots, published
from vpet_fast.paper.experiments import TABLES
from vpet_fast.paper.scope import BASELINES, DatasetSetting, Row, Scope, short
from vpet_fast.paper.tables import Cell, Table, latex, markdown

NAN = math.nan


def scope(max_pool=None, changes=None, **axes):
    return Scope(recipes.resolve(None, "paper", **changes or {}), max_pool, **axes)


def table_of(text):
    return Table("t", text, [text], [text], [((text,), [Cell.over([1, 2])])], preset=text, sources=[text])


def test_a_cell_leaves_out_diverged_runs_and_says_so():
    cell, text = Cell.over([50, NAN, 53, 59], 72.05), table_of("").text
    assert cell[:4] == pytest.approx((54, statistics.stdev([50, 53, 59]), 3, 1))
    assert text(cell) == "54.0 ± 4.6 † (72.1)"
    assert text(Cell.over([-0.01])) == "0.0"
    assert text(Cell.over([NAN, NAN], 3)) == "diverged (3.0)"


def test_the_best_of_each_group_is_bold():
    means = {("a", "x"): 1, ("a", "y"): 3, ("a", "z"): NAN, ("b", "x"): 2, ("b", "y"): 0.5, ("c", "x"): 9}
    table = Table("t", "", "GM", ["c"], [(k, [Cell.over([v])]) for k, v in means.items()], best=True)
    assert re.findall(r"\*\*(.*?)\*\*", markdown(table)) == ["3.0", "2.0"]
    assert re.findall(r"\\textbf\{(.*?)\}", latex(table)) == ["3.0", "2.0"]


HOSTILE = st.text(" \n|\\`*_[]<>&~$#%{}^-a!()", min_size=1, max_size=12).map(lambda text: f"a{text}z")


@given(HOSTILE)
@settings(derandomize=True, max_examples=60, deadline=None)
def test_text_stays_text_in_markdown(text):
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    page = parser.render(markdown(table_of(text)))
    assert set(re.findall(r"<(\w+)", page)) == {"h1", "table", "thead", "tbody", "tr", "th", "td", "ul", "li"}
    found = [html.unescape(x) for x in re.findall(r"<(?:h1|th|td)\b[^>]*>(.*)</", page)]
    assert found == [" ".join(text.split())] * 4 + ["1.5 ± 0.7"]


@given(HOSTILE)
@settings(derandomize=True, max_examples=60, deadline=None)
def test_text_adds_no_markup_to_latex(text):
    def markup(source):
        literal = r"\\[&%$#_{}]|\\text(backslash|asciitilde|asciicircum|bar|less|greater)\{\}|\{[][*]?\}"
        return re.findall(r"\\\w+|--|[\\&%$#_{}^~<>|\n[\]*]", re.sub(literal, " ", source))

    assert markup(latex(table_of(text))) == markup(latex(table_of("plain")))


def test_text_stays_text_in_csv_and_plots(tmp_path):
    table = table_of('=cmd("$\\oops{$", 1)')
    table.plot = plots.bars("x")
    table.write(tmp_path)
    plots.save(table, tmp_path)  # as mathtext, it would not parse
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        header, row = csv.reader(file)
    assert header[0] == row[0] == row[-1] == row[-2] == f"'{table.title}"
    assert row[1:6] == ["1.5", str(round(0.5**0.5, 4)), "2", "0", ""]
    assert (tmp_path / "t.pdf").read_bytes().startswith(b"%PDF")


def test_labels_stay_distinct():
    assert short(["/a/x/", "local-dir:/b/y"]) == {"/a/x/": "x", "local-dir:/b/y": "y"}
    assert list(short(["a/images", "b/images"]).values()) == ["a/images", "b/images"]


def test_choosing_settings(tmp_path):
    (odd := tmp_path / "a,b:3").mkdir()
    assert scope(shots="6,1").settings() == [("dtd", 6), ("sun397", 6), ("resisc45", 1)]
    assert scope(dataset=["kitti,dtd:9", odd, "kitti"]).settings() == [
        ("kitti", 5),
        ("kitti", 10),
        ("dtd", 9),
        (str(odd), None),
    ]
    assert scope(dataset="hf:a/b,dtd", shots=[7]).settings() == [("hf:a/b", 7), ("dtd", 7)]
    assert TABLES["10"](scope()).settings == [("dtd", 6), ("retinopathy", 80), ("kitti", 10)]
    assert scope(seeds=range(2)).seeds == scope(seeds=["0,1", 1]).seeds == (0, 1)


@pytest.mark.parametrize(
    ("axes", "backbones", "peft"),
    [
        ({"backbones": "clip", "peft": "lora"}, ("dinov2", "clip"), ("adaptformer", "lora")),
        ({"peft": "full,linear"}, ("dinov2", "clip"), ("adaptformer", "lora")),
        ({"backbones": "clip,in21k", "peft": "full,bitfit"}, ("clip", "in21k"), ("bitfit",)),
        ({"teacher_backbones": "in21k", "teacher_peft": "lora"}, ("in21k",), ("lora",)),
    ],
)
def test_fewer_rows_keep_the_teachers(axes, backbones, peft):
    assert (scope(**axes).teacher_backbones, scope(**axes).teacher_peft) == (backbones, peft)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"dataset": ""}, "an empty data set"),
        ({"shots": "7"}, "no setting of the paper has 7 shots"),
        ({"seeds": "1,-2"}, "a seed must be a whole number, not '-2'"),
        ({"method": "vpet"}, "did you mean 'v-pet'"),
        ({"teacher_peft": "lorra"}, "did you mean 'lora'"),
        ({"changes": {"student": "clip:lora"}}, "every row has its own student"),
    ],
)
def test_bad_choices(axes, message):
    with pytest.raises(VPetError, match=message):
        scope(**axes)


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    data = {name: open_dataset(name, download=False, cache_dir=folder) for name in BENCHMARK}

    def figure(setting, row, quantity="accuracy", within=None):
        return published.figure(within or scope(), DatasetSetting(*setting), data[setting[0]], row, quantity)

    return figure


@pytest.mark.parametrize("name", TABLES)
def test_the_paper_has_every_cell_of_its_tables(paper, name):
    view = TABLES[name](scope())
    figures = np.array([[paper(setting, row) for setting in view.settings] for row in view.rows])
    shapes = {"3": (32, 12), "7": (48, 12), "8": (30, 12), "1": (2, 6), "9": (8, 6), "10": (3, 3)}
    assert figures.shape == shapes[name]
    assert ((figures > 0) & (figures < 100)).all()


def test_the_stored_tables_7_and_12_give_table_4(paper):
    cells = [(setting, row) for setting in scope().settings() for row in scope().rows(BASELINES)]
    lost = [paper(*cell, "best") - paper(*cell) for cell in cells]
    assert min(lost) >= 0
    assert np.mean(lost) == pytest.approx(published.distance("mean-rank"), abs=0.06)


def test_the_papers_figure_stands_only_beside_its_own_setting(paper, class_folders, tmp_path):
    def known(method, setting=("dtd", 3), **options):
        return math.isfinite(paper(setting, Row("clip", "lora", method), within=scope(**options)))

    assert known("v-pet", backbones="clip", peft="lora", seeds=4, changes={"preset": "released"})
    assert known("pet", teacher_backbones="clip") and not known("v-pet", teacher_backbones="clip")
    assert known("st", teacher_peft="lora") and not known("pet", teacher_peft="lora")
    assert not known("st", ("dtd", 4))
    assert not known("st", max_pool=100)
    for changes in ({"image_size": 112}, {"teachers": {"epochs": 5}}, {"preset": "small"}):
        assert not known("st", changes=changes)
    other = open_dataset(class_folders, shots=3, cache_dir=tmp_path)
    assert math.isnan(published.figure(scope(), DatasetSetting("dtd", 3), other, Row("clip", "lora")))
