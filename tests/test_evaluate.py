import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom, binomtest
from sklearn import metrics as oracle

import vpet_fast
from conftest import write_classes
from finished_runs import CLASSES, command, read_rows, sweep, write_photos
from vpet_fast import VPetError
from vpet_fast.data import write_csv
from vpet_fast.runs import metrics, verdict
from vpet_fast.runs.scorecard import Scorecard

FORMAT_1 = Path(__file__).parent / "fixtures/format-1"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def run(photos, tiny_dino, tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    options = {"preset": "instant", "backbones": tiny_dino, "image_size": 16, "precision": "fp32"}
    run = sweep(photos, root / "run", cache=root / "cache", **options)
    shutil.rmtree(root / "cache")
    return run


@pytest.fixture(scope="module")
def classifier(run):
    return vpet_fast.load(run.folder)


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(2, 7), st.integers(1, 80), st.integers(0, 2**31))
def test_a_scorecard_agrees_with_scikit_learn(classes, count, seed):
    rng, every = np.random.default_rng(seed), range(classes)
    truth, confidence = rng.integers(classes, size=count), rng.random(count) ** 0.3
    labels = np.where(rng.random(count) < confidence, truth, rng.integers(classes, size=count))
    scores = Scorecard([*map(str, every)], truth, labels, confidence).summary()
    json.dumps(scores, allow_nan=False)

    def close(found, share):
        np.testing.assert_allclose(np.array(found, float), 100 * np.array(share), atol=1e-3)

    close(scores["accuracy"], oracle.accuracy_score(truth, labels))
    close(scores["interval"], binomtest((truth == labels).sum(), count).proportion_ci())
    close(scores["balanced_accuracy"], oracle.balanced_accuracy_score(truth, labels))
    close(scores["majority_share"], max((truth == c).mean() for c in every))
    both = oracle.precision_recall_fscore_support(
        truth, labels, labels=every, average=None, zero_division=np.nan
    )
    for name, expected in zip(("precision", "recall"), both, strict=False):
        close([row[name] for row in scores["classes"].values()], expected)
    matrix = [[scores["confusion"].get(str(t), {}).get(str(p), 0) for p in every] for t in every]
    assert matrix == oracle.confusion_matrix(truth, labels, labels=every).tolist()
    for row in scores["coverage"]:
        kept = confidence >= row["confidence"]
        close(
            [row["kept"], row["accuracy"]],
            [kept.mean(), (truth == labels)[kept].mean() if kept.any() else np.nan],
        )
    bins = [(confidence >= low / 10) & (confidence < (low + 1) / 10) for low in range(10)]
    gaps = [b.mean() * abs(confidence[b].mean() - (truth == labels)[b].mean()) for b in bins if b.any()]
    assert scores["calibration_error"] == pytest.approx(sum(gaps), abs=1e-5)


@pytest.mark.parametrize("total", [1, 7, 50, 100])
def test_the_interval_covers_any_accuracy_95_times_in_100(total):
    bounds, rights = np.array([metrics.interval(k, total) for k in range(total + 1)]), np.arange(total + 1)
    for accuracy in np.linspace(0, 1, 101):
        covers = (bounds[:, 0] <= accuracy) & (accuracy <= bounds[:, 1])
        assert binom.pmf(rights, total, accuracy)[covers].sum() >= 0.95


def test_evaluate_repeats_the_sweeps_own_scores_and_writes_nothing(run, photos, tmp_path):
    scores = json.loads(command("evaluate", run.folder, photos, "--json").stdout)
    own = run.results["evaluation"]
    assert scores["calibration_error"] == pytest.approx(own["calibration_error"], abs=0.01)
    assert all(scores[key] == own[key] for key in own.keys() - {"calibration_error", "coverage"})
    assert scores["notes"] == ["Only the test split is scored, and not the 6 other labelled images."]
    assert scores["trained_on"] == {"labeled": [], "unlabeled": []} and scores["calibration"] == "test-labels"
    assert not list(tmp_path.iterdir())  # where the default cache would be


def test_it_names_training_images_unknown_classes_and_unreadable_files(run, classifier, photos, tmp_path):
    data = write_classes(tmp_path / "new", (*CLASSES, "moth"), 4, seed=7)
    shutil.copy(photos / "labeled/café/1.png", data / "café/renamed.png")
    shutil.copy(photos / "unlabeled/x/3.png", data / "café/from pool.png")
    answers = {Path(p.path): p.label for p in classifier.predict(data)}
    (data / "café/broken.png").write_text("not an image")
    scores = classifier.evaluate(data)

    def accuracy(left_out):
        return 100 * np.mean(
            [label == p.parent.name for p, label in answers.items() if left_out not in str(p)]
        )

    assert (scores["images"], scores["accuracy"]) == (18, pytest.approx(accuracy("\0"), abs=1e-3))
    assert scores["unknown_classes"] == ["moth"] and scores["classes"]["moth"]["recall"] == 0
    assert scores["trained_on"] == {"labeled": ["café/renamed.png"], "unlabeled": ["café/from pool.png"]}
    assert [image["path"] for image in scores["skipped"]] == ["café/broken.png"]
    text = " ".join(command("evaluate", run.folder, data).stdout.split())
    assert f"On the other 14, the accuracy is {accuracy('moth/'):.1f}%" in text
    assert f"café/renamed.png. On the other 17, the accuracy is {accuracy('renamed'):.1f}%" in text
    assert "café/broken.png" in text and "Precision %" in text and "True class \\ predicted" in text
    assert "says nothing about new images" in classifier.evaluate(photos / "labeled")["notes"][0]


@pytest.mark.parametrize("split", [[], ["test"]])
def test_a_half_filled_table_of_one_class_is_scored(classifier, photos, tmp_path, split):
    files = sorted(photos.glob("test/*/*.png"))
    rows = [[file, "=1+1" if i < 6 else "", *split] for i, file in enumerate(files)]
    write_csv(tmp_path / "check.csv", ["photo", "kind", *["split"] * len(split)], rows)
    scores = classifier.evaluate(tmp_path / "check.csv", path_column="photo", label_column="kind")
    right = [prediction.label == "=1+1" for prediction in classifier.predict(files[:6])]
    assert scores["accuracy"] == pytest.approx(100 * np.mean(right), abs=1e-3) and 0 < sum(right) < 6
    assert scores["notes"] == ["Images without a label, which are not scored: 9."]
    assert "always answering" not in verdict.quality(scores).detail


def test_data_that_cannot_be_scored_is_refused_with_its_cause(classifier, photos, tmp_path):
    (tmp_path / "broken/café").mkdir(parents=True)
    (tmp_path / "broken/café/0.png").write_text("not an image")
    for data, message in {
        tmp_path / "absent": "absent: no such folder",
        photos / "unlabeled": "knows no class of unlabeled .'x', 'y', 'z'., only '<script>'",
        photos / "test/café": "no labels",
        tmp_path / "broken": "no image of broken can be read: café/0.png",
        None: "not NoneType",
    }.items():
        with pytest.raises(VPetError, match=message):
            classifier.evaluate(data)


def test_a_model_of_format_1_is_scored_and_leaves_unfamiliar_empty(tmp_path):
    scores = vpet_fast.load(FORMAT_1 / "run").evaluate(FORMAT_1 / "images")
    right = [row["label"] == Path(row["path"]).parent.name for row in read_rows(FORMAT_1 / "predictions.csv")]
    assert scores["accuracy"] == pytest.approx(100 * np.mean(right))
    assert (scores["trained_on"], scores["unfamiliar"], scores["calibration"]) == (None, None, "none")
    command("predict", FORMAT_1 / "run", FORMAT_1 / "images", "--out", tmp_path / "p.csv")
    assert {row["unfamiliar"] for row in read_rows(tmp_path / "p.csv")} == {""}


def test_a_model_that_rejects_the_good_tiles_is_called_out(run):
    truth = np.repeat([0, 0, 1, 1], [120, 180, 90, 10])
    labels = np.repeat([0, 1, 1, 0], [120, 180, 90, 10])
    scores = Scorecard(["good tile", "crack"], truth, labels, np.where(truth == labels, 0.85, 0.6)).summary()
    results = run.results | {"evaluation": scores}
    quality, weakness, _ = verdict.findings(results)
    assert quality.tone == "bad" and "worse than always answering 'good tile', which gets 75.0%" in str(
        quality
    )
    assert str(weakness) == "It misses 60% of the 'good tile' images. It most often calls them 'crack'."
    shares, threshold, *_ = verdict.next_steps(results, None, "run")
    assert shares.commands == ("--class-shares 'good tile=0.75'",)
    assert "from confidence 0.7 up" in threshold.text and "keeps 52% of the images" in threshold.text
