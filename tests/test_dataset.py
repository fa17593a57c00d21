import json
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from image_files import fill, put
from vpet_cli.inspect import inspect
from vpet_fast.data import Images, Unreadable, dataset, find_images, open_dataset
from vpet_fast.data.splits import cut
from vpet_fast.errors import VPetError

OWN = {"labeled/cat": 3, "labeled/dog": 1, "unlabeled/a/b": 6, "test/cat": 2, "test/dog": 2}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def load(tmp_path):
    return lambda name, **options: open_dataset(name, cache_dir=tmp_path / "cache", **options)


def folders_of(images):
    return [Path(name).parent.name for name in images.names]


def training(data):
    return data.classes, data.labeled.digest, data.labels.tolist(), data.pool.digest, data.validation.digest


def everything(data):
    return *training(data), data.test.digest, data.test_labels.tolist()


def test_digits_are_scikit_learns(load):
    from sklearn.datasets import load_digits

    data, digits = load("digits"), load_digits()
    assert np.bincount(data.labels).tolist() == [2] * 10
    assert not data.flip
    assert len({*data.pool.names, *data.validation.names, *data.test.names}) == len(digits.target)
    for images, labels in ((data.labeled, data.labels), (data.test, data.test_labels)):
        rows = [int(name.split("/")[1]) for name in images.names]
        assert labels.tolist() == digits.target[rows].tolist()
        assert np.abs(np.stack([*images.read(8)])[:, 1] - digits.images[rows] * 255 / 16).max() < 1


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=8))
def test_a_cut_has_exact_sizes_and_nearly_each_classs_share(sizes):
    labels = np.repeat(range(len(sizes)), sizes)
    parts = cut(Images.placeholder(len(labels), "x").hashes, labels, (60, 15, 25))
    assert ((parts == 0).sum(), (parts <= 1).sum()) == (len(labels) * 60 // 100, len(labels) * 75 // 100)
    in_pool = np.bincount(labels[parts == 0], minlength=len(sizes))
    assert (np.abs(in_pool - 0.6 * np.array(sizes)) <= 1 + 0.1 * np.array(sizes)).all()


def test_class_folders_are_cut_once_and_the_seed_draws_the_labels(root, load):
    fill(root, {"bus": 20, "train": 40, "valid": 20})  # classes may be named like splits
    data = load(root, shots=2)
    assert Counter(folders_of(data.pool)) == {"bus": 12, "train": 24, "valid": 12}
    assert Counter(folders_of(data.validation)) == {"bus": 3, "train": 6, "valid": 3}
    assert len({*data.pool.names, *data.validation.names, *data.test.names}) == 80
    assert folders_of(data.labeled) == [data.classes[label] for label in data.labels]
    assert folders_of(data.test) == [data.classes[label] for label in data.test_labels]
    assert data.pool.take(data.labeled_rows).names == data.labeled.names
    assert np.bincount(data.labels).tolist() == [2, 2, 2]

    other = load(root, shots=2, seed=1)
    assert other.labeled.digest != data.labeled.digest
    assert everything(other)[3:] == everything(data)[3:]
    assert set(data.labeled.names) < set(load(root, shots=3).labeled.names)
    assert everything(load(root.rename(root.with_name("moved")), shots=2)) == everything(data)


@pytest.mark.parametrize(("limit", "size"), [(10, 10), (1, 4), (99, 24)])
def test_a_limited_pool_keeps_the_labelled_images(root, load, limit, size):
    fill(root, {"a": 20, "b": 20})
    whole, data = load(root, shots=2), load(root, shots=2, max_pool=limit)
    assert len(set(data.pool.names) & set(whole.pool.names)) == len(data.pool) == size
    assert data.pool.take(data.labeled_rows).names == whole.labeled.names


def test_own_folders_use_every_label_and_validate_on_the_pool(root, load, monkeypatch):
    monkeypatch.setattr(dataset, "VALIDATION_IMAGES", 4)
    monkeypatch.setattr(dataset, "VALIDATION_PER_CLASS", 1)
    data = load(fill(root, OWN))
    assert (data.shots, np.bincount(data.labels).tolist(), len(data.pool)) == (None, [3, 1], 10)
    assert folders_of(data.validation) == ["b"] * 4
    assert set(data.validation.names) < set(data.pool.names)

    (root / "test/cat/0.png").rename(root / "test/dog/9.png")
    assert training(load(root)) == training(data)
    shutil.rmtree(root / "test")
    without = load(root)
    assert (training(without), without.test, without.test_labels) == (training(data), None, None)


def test_a_messy_folder_equals_the_clean_one(root, load):
    fill(root, OWN | {"labeled/é": 1, "test/é": 1})
    clean = load(root)
    (root / "test/é").rename(root / "test" / unicodedata.normalize("NFD", "é"))
    for clutter in (
        "__MACOSX/cat/a.png",
        ".ipynb_checkpoints/a.png",
        "cat/._a.jpg",
        "cat/Thumbs.db",
        ".DS_Store",
    ):
        put(root / clutter.replace("cat/", ""), clutter)
        put(root / "labeled" / clutter, clutter)
    (root / "labeled/cat/0.png").rename(root / "labeled/cat/my 猫.JPG")
    (root / "labeled/dog").rename(root.parent / "elsewhere")
    links = {
        "labeled/dog": root.parent / "elsewhere",
        "labeled/dog/back": root,
        "labeled/again": ".",
        "unlabeled/up": "..",
        "unlabeled/a/b/loop": "..",
        "unlabeled/alias": "a/b",
    }
    for link, target in links.items():
        (root / link).symlink_to(target)
    (root / "labeled").rename(root / "Train")
    (root / "unlabeled").rename(root / "UNLABELLED")
    messy = load(root)
    assert (everything(messy), messy.notes) == (everything(clean), ())


def test_what_is_not_used_is_noted(root, load):
    fill(root, OWN | {"extra": 1})
    (root / "unlabeled/scan.dcm").write_text("x")
    notes = " ".join(load(root).notes)
    assert "extra" in notes
    assert "scan.dcm" in notes


def test_a_csv_equals_the_same_folders(root, load, monkeypatch):
    lines = ["\ufeffFile name;Class;Split"]
    for path in sorted(fill(root, OWN).rglob("*.png"), reverse=True):
        split, label, *_ = path.relative_to(root).parts
        cells = {"labeled": f"{label};", "unlabeled": ";train", "test": f"{label};Test"}[split]
        lines.append("\\".join(path.relative_to(root).parts) + f";{cells}")
    (root / "index.csv").write_bytes("\r\n".join(lines).encode())
    monkeypatch.chdir(root.parent)
    data = load("data/index.csv")
    assert everything(data) == everything(load(root))
    monkeypatch.chdir(root / "test")
    assert not any(isinstance(item, Unreadable) for item in data.pool.read(4))


def test_train_and_test_folders_with_shots_hold_out_validation_images(root, load):
    data = load(fill(root, {"train/a": 10, "train/b": 10, "test/a": 2, "test/b": 1}), shots=1)
    assert [len(images) for images in (data.labeled, data.pool, data.validation, data.test)] == [2, 16, 4, 3]


def test_no_test_image_has_a_twin_in_training(root, load):
    fill(root, OWN)
    shutil.copy(root / "test/cat/0.png", root / "unlabeled/twin.png")
    shutil.copy(root / "labeled/dog/0.png", root / "test/dog/twin.png")
    shutil.copy(root / "labeled/cat/1.png", root / "labeled/dog/wrong.png")
    data = load(root)
    pool, test = ({Path(name).read_bytes() for name in images.names} for images in (data.pool, data.test))
    assert not pool & test
    assert (len(data.labeled), len(data.pool), len(data.test)) == (5, 11, 4)
    conflict, overlap = data.notes
    assert "wrong.png" in conflict
    assert overlap.count("twin.png") == 2


@pytest.mark.parametrize(
    ("counts", "shots", "message"),
    [
        ({}, 1, "no such data set, folder"),
        ({".": 3}, 1, "3 images, no labels"),
        ({"a": 20}, 1, "at least 2 classes"),
        ({"a": 20, "b": 20}, None, "--shots"),
        ({"a": 20, "b": 20}, 0, "at least 1"),
        ({"a": 20, "b": 10}, 7, "class 'b' has 6 images"),
        ({"a": 3, "b": 3}, 1, "1 validation images for 2 classes"),
        ({"a": 3, "b": 3, "val": 3, "unlabeled": 3}, None, "could be a class or the validation images"),
        (OWN | {"labeled": 1}, None, "folder named after their class"),
        (OWN | {"train/cat": 1}, None, "merge them"),
        (OWN | {"test/Cat": 1}, None, "without a labelled image: 'Cat'"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_is_refused(root, load, counts, shots, message):
    with pytest.raises(VPetError, match=message):
        load(fill(root, counts), shots=shots)


@pytest.mark.parametrize(
    ("row", "message"),
    [("a.png,cat,tset", "'tset'"), (",cat,", "path is empty")],
)
def test_a_bad_csv_row_is_named(tmp_path, load, row, message):
    (tmp_path / "a.csv").write_text(f"path,label,split\n\n{row}\n")
    with pytest.raises(VPetError, match=f"line 3: .*{message}"):
        load(tmp_path / "a.csv")


def test_a_mistyped_name_gets_a_suggestion(load):
    with pytest.raises(VPetError, match="did you mean sun397"):
        load("SUN-397")


def test_find_images_keeps_named_files_and_walks_folders_in_order(root):
    files = [put(root / name, name) for name in ("b.PNG", "a/x.jpg", "a/y/z.png", "c/1.tif")]
    odd = put(root / "a/no-suffix", 0)
    put(root / ".hidden/a.png", 0)
    (root / "a/y/up").symlink_to(root)
    assert list(find_images([odd, root])) == [odd, *files]
    with pytest.raises(VPetError, match="no such file"):
        list(find_images([root / "absent"]))


def test_inspect_fails_only_where_a_sweep_would_stop(root, tmp_path):
    def run(*options):
        return CliRunner().invoke(inspect, [str(root), "--cache", str(tmp_path / "cache"), *options])

    fill(root, OWN)
    (root / "unlabeled/bad.jpg").write_text("<html>")
    (root / "unlabeled/self.jpg").symlink_to("self.jpg")
    shutil.copy(root / "test/cat/0.png", root / "unlabeled/twin.png")
    result = run("--json")
    found = json.loads(result.stdout)
    assert result.exit_code == 0
    assert found["classes"] == {"cat": {"labeled": 3, "test": 2}, "dog": {"labeled": 1, "test": 2}}
    assert found["splits"] == {"labeled": 4, "unlabeled": 9, "validation": 0, "test": 4}
    assert [Path(item["name"]).name for item in found["unreadable"]] == ["bad.jpg", "self.jpg"]
    assert [sorted(group) for group in found["overlaps"]] == [
        [str(root / "test/cat/0.png"), str(root / "unlabeled/twin.png")]
    ]

    broken = [root / f"labeled/cat/gone{number}.png" for number in range(4)] + [root / "test/dog/gone.png"]
    for path in broken:
        path.symlink_to("nowhere")
    result = run()
    assert result.exit_code == 1
    assert all(str(path) in result.stdout for path in broken)
