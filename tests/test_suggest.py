"""`suggest`, from a folder without labels to a table that a sweep reads."""

import csv
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import vpet_fast
from bench import suggest as benchmark
from image_files import fill
from labelling import CLASSES, write_flat
from vpet_cli.main import main
from vpet_fast import VPetError
from vpet_fast.data import open_dataset
from vpet_fast.labeling import picking


@pytest.fixture
def suggest(tiny_dino):
    return lambda *arguments, **options: vpet_fast.suggest(
        *arguments, backbones=tiny_dino, image_size=16, **options
    )


def read(table):
    with table.open(newline="") as file:
        return list(csv.reader(file))


def names(paths):
    return [Path(path).name for path in paths]


def test_a_few_suggestions_find_every_class_and_later_ones_go_on_from_the_labels(tmp_path, suggest):
    truth = write_flat(folder := tmp_path / "photos", (60, 20, 10))
    nine = suggest(folder, 9, out=folder / "next.csv")
    assert read(folder / "next.csv") == [["path", "label"], *([name, ""] for name in names(nine))]
    assert {truth[name] for name in names(nine[:6])} == set(CLASSES)
    rows = [f"{name},{truth[name] * (at < 6)}" for at, name in enumerate(names(nine))]
    (folder / "next.csv").write_text("\n".join(["path,label", *rows]))
    assert suggest(folder, 3) == nine[6:]
    data = open_dataset(folder, cache_dir=tmp_path / "cache")
    assert (set(data.labeled.names), len(data.pool)) == (set(nine[:6]), 90)
    with pytest.raises(VPetError, match="holds labels of this data set"):
        suggest(folder, 3, out=folder / "next.csv", force=True)


def test_random_rows_half_filled_and_merged_become_the_test_split(tmp_path, monkeypatch):
    root = fill(tmp_path / "pets", {"cat": 1, "dog": 1, "unlabeled": 20})
    monkeypatch.chdir(tmp_path)
    command = ["suggest", "pets", "--random", "--count", "9", "--out", "check.csv", "--backbones", "none"]
    assert CliRunner().invoke(main, command).exit_code == 0
    header, *rows = read(tmp_path / "check.csv")
    assert header == ["path", "label", "split"] and [row[1:] for row in rows] == [["", "test"]] * 9
    lines = [f"{row[0]},{'cat' * (at < 5)},test" for at, row in enumerate(rows)]
    (root / "labels.csv").write_text("\n".join(["path,label,split", *lines]))
    data = open_dataset(root, cache_dir=tmp_path / "cache")
    assert set(data.test.names) == {row[0] for row in rows[:5]}
    assert (data.classes, len(data.labeled), len(data.pool)) == (("cat", "dog"), 2, 17)
    later = vpet_fast.suggest(root, 99, random=True)
    assert set(later) == set(data.pool.names) - set(data.labeled.names)
    assert vpet_fast.suggest(root, 99, random=True, seed=1) != later
    assert "exists" in CliRunner().invoke(main, command).output


def test_copies_unreadable_files_and_held_out_images_are_not_suggested(tmp_path, suggest):
    root = fill(tmp_path / "set", {"labeled/a": 1, "unlabeled": 4, "test/a": 2, "val": 2})
    shutil.copy(root / "labeled/a/0.png", root / "unlabeled/known.png")
    shutil.copy(root / "unlabeled/0.png", root / "unlabeled/0 copy.png")
    (root / "unlabeled/broken.png").write_text("no image")
    paths = suggest(root, 50, on_note=(notes := []).append)
    assert sorted(name[0] for name in names(paths)) == list("0123") and all(
        "unlabeled" in path for path in paths
    )
    assert "unlabeled/broken.png" in notes[0] and "only 4 images" in notes[1]


def test_batches_are_no_classes_and_a_large_pool_is_sampled(tmp_path, suggest, monkeypatch):
    root = fill(tmp_path / "set", {"batch1": 6, "batch2": 6})
    assert len(suggest(root, 12, on_note=(notes := []).append)) == 12 and "not taken for classes" in notes[0]
    monkeypatch.setattr(picking, "SAMPLE", 40)
    assert len(set(suggest("digits", 5, cache=tmp_path / "digits"))) == 5
    assert sum(file.stat().st_size for file in (tmp_path / "digits").rglob("*.h5")) < 1797 * 32 * 2


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ({"train/a": 2, "train/b": 2}, {}, "has no unlabelled images"),
        ({}, {}, "no such data set"),
        ({".": 2}, {"count": 0}, "at least 1"),
        ({".": 2}, {"seed": -1}, "seed must be"),
        ({".": 2}, {"preset": "smal"}, "did you mean 'small'"),
    ],
)
def test_a_bad_request_is_refused(tmp_path, counts, options, message):
    with pytest.raises(VPetError, match=message):
        vpet_fast.suggest(fill(tmp_path / "set", counts), **options)


def test_the_benchmark_counts_a_class_without_a_label_as_wrong(class_folders, tiny_dino, tmp_path):
    tiny = {"preset": "instant", "backbones": tiny_dino, "image_size": 16}
    rows = list(benchmark.measure([class_folders], ["suggested:2", "random:1"], [1], tmp_path, **tiny))
    assert rows[0]["accuracy"] > 90 and rows[1]["classes"] == 2 and 30 < rows[1]["accuracy"] < 67
    assert "| random:1 | " in benchmark.table(rows)
