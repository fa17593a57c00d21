"""`VPETClassifier`, and the data sets that a program holds in memory."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, cross_val_score
from sklearn.utils import estimator_checks

import vpet_fast
from conftest import tinted
from finished_runs import command
from vpet_fast import VPETClassifier, VPetError
from vpet_fast.data import open_dataset
from vpet_fast.data.sources.memory import image_sources
from vpet_fast.runs.driver import RunOptions

TRUTH = np.arange(36) % 3
NUMBERS = np.array([2, 10, 1])  # as names, they sort in another order
Y = np.where(np.arange(36) < 6, NUMBERS[TRUTH], -1)
PIXELS = tinted(TRUTH).transpose(0, 2, 3, 1)
UNSEEN = tinted(TRUTH, seed=1).transpose(0, 2, 3, 1)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    paths = [root / ("unlabeled" if y < 0 else f"labeled/{y}") / f"{i}.png" for i, y in enumerate(Y)]
    for path, pixels in zip(paths, PIXELS, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return paths


@pytest.fixture(scope="module")
def options(tiny_dino, tmp_path_factory):
    where = {"cache": tmp_path_factory.mktemp("cache"), "devices": "cpu", "progress": False}
    return where | {"backbones": tiny_dino, "image_size": 16, "precision": "fp32", "teachers": {"epochs": 8}}


@pytest.fixture(scope="module")
def swept(paths, options, tmp_path_factory):
    return vpet_fast.sweep(paths[-1].parents[1], out=tmp_path_factory.mktemp("run"), **options)


@pytest.fixture(scope="module")
def fitted(paths, options):
    return VPETClassifier(**options).fit(paths, Y)


FORMS = {
    "paths": lambda paths: pd.Series(paths, index=range(100, 136)),
    "opened": lambda paths: [Image.open(path) for path in paths],
    "decoded": lambda paths: [Image.fromarray(pixels) for pixels in PIXELS],
    "array": lambda paths: PIXELS,
    "tensor": lambda paths: torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255,
}


@pytest.mark.parametrize("form", FORMS)
def test_it_gives_the_labels_of_a_sweep_of_the_folder(paths, options, swept, form):
    model = VPETClassifier(**options).fit(FORMS[form](paths), Y)
    table = pq.read_table(Path(swept["out"], "pseudo_labels.parquet")).to_pydict()
    guessed = dict(zip(table["path"], map(int, table["label"]), strict=True))
    assert model.transduction_.tolist() == [*Y[:6], *(guessed[str(path)] for path in paths[6:])]
    assert (model.results_["run_id"] == swept["run_id"]) == (form in ("paths", "opened"))
    expected = vpet_fast.load(swept["out"]).predict(UNSEEN, top_k=3)
    assert model.classes_.tolist() == [1, 2, 10]
    assert model.predict(UNSEEN).tolist() == [int(each.label) for each in expected]
    shares = [[each.top[name] for name in ("1", "2", "10")] for each in expected]
    np.testing.assert_allclose(model.predict_proba(UNSEEN), shares, atol=1e-3)
    # Features show that the teacher trained alike, which labels this easy would not.
    features = vpet_fast.load(swept["out"]).outputs(UNSEEN)[0]
    np.testing.assert_allclose(model.transform(UNSEEN), features, atol=1e-4)


def test_the_order_of_the_rows_changes_nothing(paths, options, fitted):
    order = np.random.default_rng(0).permutation(36)
    model = VPETClassifier(**options).fit(np.array(paths)[order], Y[order].tolist())
    assert model.results_["jobs"]["computed"] == 0
    assert model.transduction_.tolist() == fitted.transduction_[order].tolist()


def test_a_pickle_needs_no_cache_and_saves_a_run_folder(paths, options, tmp_path):
    model = VPETClassifier(**options | {"cache": tmp_path / "cache", "preset": "instant"}).fit(paths, Y)
    expected, pickled = model.predict_proba(UNSEEN), pickle.dumps(model)
    shutil.rmtree(tmp_path / "cache")
    restored = pickle.loads(pickled)
    np.testing.assert_array_equal(restored.predict_proba(UNSEEN), expected)
    run = restored.save(tmp_path / "run")
    assert json.loads((run / "results.json").read_text())["out"] == str(run)
    assert [int(each.label) for each in vpet_fast.load(run).predict(UNSEEN)] == model.predict(UNSEEN).tolist()
    assert command("pseudo-labels", run, "--out", tmp_path / "labels.csv").exit_code == 0
    assert (run / "sample_images.zip").stat().st_mode & 0o077 == 0
    with pytest.raises(VPetError, match="holds a different run"):
        model.set_params(seed=np.int64(1)).fit(paths, Y).save(run)
    with pytest.raises(NotFittedError):
        clone(model).save(tmp_path / "none")


def test_cross_validation_scores_only_the_labelled_images(options):
    y = np.where(np.arange(36) // 3 % 2 == 0, TRUTH, -1)
    model, folds = VPETClassifier(**options, preset="instant"), KFold(2)
    expected = [
        (clone(model).fit(PIXELS[train], y[train]).predict(PIXELS[test]) == y[test])[y[test] >= 0].mean()
        for train, test in folds.split(y)
    ]
    assert cross_val_score(model, PIXELS, y, cv=folds).tolist() == expected and min(expected) > 0.8


NAMES = np.array(["bee", "ant", "cat"], object)


@pytest.mark.parametrize(
    "y",
    [
        [*NAMES[TRUTH[:6]], *[None, -1, np.nan] * 10],
        np.array([*NAMES[TRUTH[:6]], *[-1] * 30]),
        pd.Series([*NAMES[TRUTH[:6]], *[None] * 30], dtype="string"),
        pd.Series([*TRUTH[:6], *[None] * 30], dtype="Int64"),
        np.array([*TRUTH[:6], *[np.nan] * 30]),
    ],
    ids=["list", "text", "strings", "integers", "floats"],
)
def test_every_usual_way_to_leave_a_label_out(options, y):
    model = VPETClassifier(**options, preset="instant").fit(PIXELS, y)
    assert model.classes_.tolist() == sorted(y[:3]) and model.results_["dataset"]["images"]["labeled"] == 6
    assert (model.transduction_ == np.array(list(y[:3]))[TRUTH]).mean() > 0.9


def test_images_without_a_pseudo_label_get_the_models_or_none(paths, options):
    model = VPETClassifier(**options, preset="instant", max_pool=20, class_shares={10: 0.33})
    found = model.fit([*paths, b"not an image"], [*Y, -1]).transduction_
    assert found[-1] == -1 and (found[:-1] == NUMBERS[TRUTH]).mean() > 0.9 and found[:-1].min() > 0


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ("photos", Y, "not of type str"),
        (PIXELS.reshape(36, -1), Y, r"not an array of shape \(36, 768\)"),
        (np.zeros((36, 8, 8, 8)), Y, "X, row 0: .* up to 4 channels"),
        ([*PIXELS[1:], None], Y, "X, row 35: .* an empty cell"),
        (["."] * 36, Y, "'.' is not the path of an image"),
        ([], [], "no images"),
        (PIXELS, Y[1:], "36 images, but y has 35"),
        (PIXELS, np.eye(3)[TRUTH], "one label an image"),
        (PIXELS, TRUTH + 0.5, "continuous"),
        (PIXELS, ["a", *Y[1:]], "mixes names and numbers"),
        (PIXELS, [1, -1] * 18, "-1 means unlabelled"),
    ],
)
def test_bad_input_is_named(X, y, message):
    with pytest.raises(VPetError, match=message):
        VPETClassifier().fit(X, y)


def test_channels_may_come_first_or_last():
    rng = np.random.default_rng(0)
    for _ in range(30):
        last = rng.integers(0, 256, (2, *rng.integers(5, 12, 2), rng.integers(1, 5)), np.uint8)
        for given in (last, last.transpose(0, 3, 1, 2), torch.tensor(last).bfloat16().permute(0, 3, 1, 2)):
            np.testing.assert_array_equal(image_sources("X", given), last)


def test_it_has_every_option_of_a_sweep():
    options = {field.name for field in dataclasses.fields(RunOptions)}
    absent = {"data_dir", "path_column", "label_column", "dry_run", "on_plan"}  # X and y leave them no use
    assert options - VPETClassifier().get_params().keys() == absent


class OnRows(VPETClassifier):
    """Takes the rows of numbers that scikit-learn's checks give, and draws each as an image of stripes."""

    @staticmethod
    def drawn(X):
        if sparse.issparse(X):
            return X
        rows = np.asarray(X, float)
        return [np.resize(128 + 127 * np.tanh(row / 4), (16, 16, 3)).astype(np.uint8) for row in rows]

    def fit(self, X, y):
        return super().fit(self.drawn(X), y)

    def predict_proba(self, X):
        return super().predict_proba(self.drawn(X))

    def transform(self, X):
        return super().transform(self.drawn(X))

    def score(self, X, y):
        return np.mean(self.predict(X) == y)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.no_validation = True, True
        return tags


def test_scikit_learns_checks(options, monkeypatch):
    def close_in_float32(x, y, **_):  # the last bit of a feature may depend on the image's place in its batch
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6)

    monkeypatch.setattr(estimator_checks, "assert_allclose_dense_sparse", close_in_float32)
    model, passed = OnRows(**options, preset="instant", keep_images=False), set()
    for estimator, check in estimator_checks.estimator_checks_generator(model):
        name = check.func.__name__
        if name == "check_classifiers_classes":  # it spares -1 only for the semi-supervised models by name
            check.func("SelfTrainingClassifier", estimator)
        elif name == "check_transformer_general":  # its last step wants X of another width to be refused
            with pytest.raises(AssertionError, match="number of features in transform is different"):
                check(estimator)
        elif name != "check_array_api_input":  # skips itself
            check(estimator)
        passed.add(name)
    assert {"check_classifiers_train", "check_estimators_pickle", "check_fit_idempotent"} < passed


def frame(paths, **columns):
    return pd.DataFrame({"path": paths, "label": np.where(Y < 0, np.nan, Y)} | columns)


def hugging_face(paths):
    names = ["10", "2", "1"]
    table = {"photo": [*map(str, paths)], "label": [names.index(str(y)) if y > 0 else -1 for y in Y]}
    features = datasets.Features(photo=datasets.Image(), label=datasets.ClassLabel(names=names))
    return datasets.Dataset.from_dict(table, features)


TABLES = {
    "paths": frame,
    "bytes": lambda paths: frame([{"bytes": path.read_bytes(), "path": path.name} for path in paths]),
    "shuffled": lambda paths: hugging_face(paths).shuffle(seed=0).with_format("torch"),
    "splits": lambda paths: datasets.DatasetDict(
        train=hugging_face(paths).select(range(6)), unlabeled=hugging_face(paths).select(range(6, 36))
    ),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_in_memory_gives_the_run_of_its_folder(paths, options, swept, kind, tmp_path):
    results = vpet_fast.sweep(TABLES[kind](paths), out=tmp_path, **options)
    assert results["run_id"] == swept["run_id"] and results["repeat"]["dataset"] is None
    assert str(paths[-1].parents[1]) not in (tmp_path / "report.html").read_text("utf-8")


def test_a_dataframe_is_read_as_its_csv_is(paths, tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(10):
        split = ["train"] * 5 + ["test", *rng.choice(["train", "test", "val", "unlabeled", None], 30)]
        label = np.where((rng.random(36) < 0.3) & (Y < 0), None, NAMES[TRUTH])
        table = pd.DataFrame({"File Name": paths, "species": label, "split": split})
        table.to_csv(tmp_path / "labels.csv")
        ours, theirs = (
            open_dataset(each, cache_dir=tmp_path, label_column="species", needs_unlabeled=False)
            for each in (table, tmp_path / "labels.csv")
        )
        for part in ("labeled", "pool", "validation", "test"):
            assert getattr(ours, part).names == getattr(theirs, part).names
        assert ours.classes == theirs.classes and ours.labels.tolist() == theirs.labels.tolist()
        assert ours.test_labels.tolist() == theirs.test_labels.tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda paths: paths, "not of type list; .* VPETClassifier"),
        (lambda paths: PIXELS, "not of type ndarray"),
        (lambda paths: None, "not of type NoneType"),
        (lambda paths: hugging_face(paths).to_iterable_dataset(), "not of type IterableDataset"),
        (lambda paths: frame(paths).add_prefix("my "), "found 'my path', 'my label': .* path_column"),
        (lambda paths: frame(paths)[["path", "label", "label"]], "more than one column named 'label'"),
        (lambda paths: frame(paths, label=None), "36 images and no labels"),
        (lambda paths: frame(paths, label=[["a", "b"]] * 36), "row 0: .* several labels"),
        (lambda paths: frame(paths, split="holdout"), "row 0: split 'holdout'"),
        (lambda paths: frame(range(36)), "row 0: an image must be .* not int"),
        (lambda paths: frame(paths, split=["test", "train", "train"] * 12), "without a labelled image: '2'"),
    ],
)
def test_anything_else_gets_a_clear_error(paths, make, message):
    with pytest.raises(VPetError, match=message):
        vpet_fast.sweep(make(paths), devices="cpu")
