import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path
from scipy.spatial.distance import cdist
from scipy.special import softmax

import vpet_fast
from conftest import tinted, write_classes
from finished_runs import command, read_rows, sweep
from vpet_fast import VPetError, api
from vpet_fast.export import export
from vpet_fast.runs import calibration, familiarity, seen, trust
from vpet_fast.runs.model_file import KEY, read_header, read_model, save_tensors
from vpet_fast.tuners import TUNERS, Tuner

CLASSES = ("ant", "bee", "cat")


def foreign(count, seed=0):
    """Black images with a few green dots, as [N, H, W, C]."""
    return (np.random.default_rng(seed).random((count, 16, 16, 1)) < 0.1) * np.uint8([0, 255, 0])


def familiar(count):
    return tinted(np.arange(count) % 3, seed=99).transpose(0, 2, 3, 1)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A fifth of the test labels are wrong, so that the right confidence is about 0.8."""
    root = tmp_path_factory.mktemp("photos")
    write_classes(root / "labeled", CLASSES, 3)
    write_classes(root / "unlabeled", CLASSES, 70, seed=1)
    write_classes(root / "test", CLASSES, 10, seed=2)
    for i in range(6):
        (root / f"test/ant/{i}.png").rename(root / f"test/bee/wrong{i}.png")
    (root / "unlabeled/broken.png").write_text("not an image")
    return root


@pytest.fixture(scope="module")
def options(tiny_dino, tiny_clip, tmp_path_factory):
    shared = {"preset": "instant", "image_size": 16, "precision": "fp32"}
    return shared | {"backbones": [tiny_dino, tiny_clip], "cache": tmp_path_factory.mktemp("cache")}


@pytest.fixture(scope="module")
def run(photos, options, tmp_path_factory):
    return sweep(photos, tmp_path_factory.mktemp("run"), **options)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(2, 50), st.floats(0.2, 8), st.integers(0, 2**31))
def test_the_temperature_undoes_a_scaling_of_calibrated_logits(classes, scale, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (8000, classes))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(1)  # a draw from the softmax
    found = calibration.temperature(scale * logits, logits.argmax(1) == truth)
    assert found == pytest.approx(scale, rel=0.12)


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = np.eye(3)[np.arange(10) % 3] * 30
    assert softmax(logits / calibration.temperature(logits, np.ones(10)), 1).max() == pytest.approx(
        11 / 12, 1e-3
    )


def test_only_a_linear_last_layer_takes_a_temperature():
    class Cosine(Tuner):
        def head(self, block, features):
            return torch.nn.functional.normalize(block.linear("head", features), dim=-1)

    assert all(map(calibration.can_fold, TUNERS.values())) and not calibration.can_fold(Cosine())


def test_the_temperature_changes_no_label_and_reaches_every_export(run, tmp_path):
    data, raw = run.outcome.builder.data, run.logits("test")
    classifier = vpet_fast.load(run.folder)
    shares = classifier.outputs(data.test.names)[1]
    assert classifier.calibration == run.results["calibration"]["kind"] == "test-labels"
    assert (shares.argmax(1) == raw.argmax(1)).all() and softmax(raw, 1).max(1).mean() > 0.9
    assert shares.max(1).mean() == pytest.approx((24 + 1) / (30 + 2), abs=0.005)

    images = np.concatenate([familiar(6), foreign(3)])
    expected, pixels = classifier.outputs(images)[1], images.transpose(0, 3, 1, 2)
    files = export(run.folder, ["safetensors", "onnx", "timm"], tmp_path).written
    assert vpet_fast.load(files["safetensors"]).predict(images) == classifier.predict(images)
    session = onnxruntime.InferenceSession(files["onnx"], providers=["CPUExecutionProvider"])
    probabilities, marks = session.run(["probabilities", "unfamiliar"], {"pixels": pixels})
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)
    assert marks.tolist() == [p.unfamiliar for p in classifier.predict(images)] == [0] * 6 + [1] * 3
    assert json.loads(session.get_modelmeta().custom_metadata_map["calibration"]) == "test-labels"
    model = timm.create_model(f"local-dir:{files['timm']}", pretrained=True).eval()
    mean, std = torch.tensor([model.pretrained_cfg[name] for name in ("mean", "std")])[..., None, None]
    found = model((torch.tensor(pixels) / 255 - mean) / std).softmax(1).detach()
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_without_test_labels_confidence_follows_agreement_and_strays_are_listed(photos, options, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data", ignore=shutil.ignore_patterns("test"))
    for i, pixels in enumerate(foreign(12)):
        Image.fromarray(pixels).save(data / f"unlabeled/leaf{i}.png")
    run = sweep(data, tmp_path / "run", **options)
    listed = [image["path"] for image in run.results["strays"]["images"]]
    assert len(listed) <= 14 and sorted(listed[:12]) == sorted(f"unlabeled/leaf{i}.png" for i in range(12))
    page = (run.folder / "report.html").read_text("utf-8")
    assert page.partition('id="strays"')[2].partition("<h2>")[0].count('<figure title="unlabeled/leaf') == 10

    halves = trust.second_opinions(run.outcome)
    assert [np.bincount(job.labels.values).tolist() for job in halves] == [[2, 2, 2], [1, 1, 1]]
    names = np.array(halves[0].teachers[0].inputs.pixels.images.names)
    assert sorted(name for job in halves for name in names[job.rows.values]) == sorted(
        map(str, data.glob("labeled/*/*"))
    )
    new = np.char.find(names, "unlabeled") >= 0
    votes = np.array([run.context.read(job, "label").arrays["label"][new] for job in halves])
    classifier = vpet_fast.load(run.folder)
    shares = classifier.outputs(names[new].tolist())[1]
    assert classifier.calibration == "agreement"
    assert shares.max(1).mean() == pytest.approx(
        ((votes == shares.argmax(1)).mean(0).sum() + 1) / 224, abs=1e-3
    )


def test_with_one_label_a_class_the_teachers_votes_set_the_confidence(photos, options, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data", ignore=shutil.ignore_patterns("test"))
    run = sweep(data, tmp_path / "run", shots=1, **options)
    labeled = set(run.outcome.builder.data.labeled.names)
    files = [file for file in data.glob("*/*/*.png") if str(file) not in labeled]
    shares = vpet_fast.load(run.folder).outputs(files)[1]
    pixels = torch.tensor(np.stack([np.asarray(Image.open(file)) for file in files])).permute(0, 3, 1, 2)
    teachers = [each.model.model(run.context) for each in run.outcome.pseudo_labels.teachers]
    agreeing = (np.array([teacher(pixels)[1].argmax(1) for teacher in teachers]) == shares.argmax(1)).mean(0)
    assert shares.max(1).mean() == pytest.approx((agreeing.sum() + 1) / (len(files) + 2), abs=1e-3)


@pytest.mark.parametrize("method", ["v-pet", "labeled-only", "fixmatch"])
def test_every_method_marks_foreign_images_from_a_bounded_sample(
    photos, options, tmp_path, monkeypatch, method
):
    monkeypatch.setattr(trust, "SAMPLE", 150)
    run = sweep(photos, tmp_path / "run", method=method, ssl={"epochs": 1, "probe_lr": 0.01}, **options)
    assert len(trust.sample(run.outcome).outputs.logits(run.context)) == (
        9 if method == "labeled-only" else 150
    )
    classifier = vpet_fast.load(run.folder)
    assert np.mean([p.unfamiliar for p in classifier.predict(familiar(300))]) < 0.06
    assert all(p.unfamiliar for p in classifier.predict(foreign(20)))


def test_predict_writes_the_mark_last_and_a_changed_threshold_is_damage(run, tmp_path):
    for name, pixels in {"a": familiar(1)[0], "b": foreign(1)[0]}.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    command("predict", run.folder, tmp_path, "--top-k", 2, "--out", tmp_path / "p.csv")
    assert [list(row.items())[-1] for row in read_rows(tmp_path / "p.csv")] == [
        ("unfamiliar", m) for m in "01"
    ]
    header = read_header(run.folder / "model.safetensors") | {"unfamiliar_above": 2.0}
    save_tensors(read_model(run.folder).tensors, tmp_path / "changed", {KEY: json.dumps(header)})
    with pytest.raises(VPetError, match="checksum"):
        vpet_fast.load(tmp_path / "changed")


@pytest.mark.parametrize(("count", "overlap"), [(40, 0), (1000, 0), (1000, 300)])
def test_the_threshold_marks_few_new_images_of_the_same_kind(count, overlap):
    rng, rates = np.random.default_rng(0), []
    for _ in range(10):
        means = rng.normal(size=(20, 24))
        sample, checks, new = (
            means[rng.integers(20, size=n)] + rng.normal(0, 0.3, (n, 24)) for n in (600, 300, 2000)
        )
        summary = familiarity.summarise(
            sample, sample[:overlap] if overlap else checks, np.arange(600) < overlap, count
        )
        nearest = np.sort(cdist(new, summary.centres.double(), "cosine"))[:, :3].mean(1)
        np.testing.assert_allclose(summary.distance(torch.tensor(new).float()), nearest, atol=1e-3)
        assert len(summary.centres) == min(count, 600)
        rates.append((nearest > summary.threshold).mean())
    assert 0 < np.mean(rates) < 0.025


@pytest.mark.parametrize("seed", range(3))
def test_strays_are_the_far_side_of_the_spanning_trees_longest_edges(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    groups = np.repeat(range(12), [100, 100, 30, *[1] * 9])  # two classes, a foreign cluster and lone images
    points = rng.normal(size=(12, 16))[groups] + rng.normal(0, 0.25, (len(groups), 16))
    steps = cdist(points, points, "cosine")
    steps[0, 100] = steps[100, 0] = 1e-6  # joins the labelled images
    tree = minimum_spanning_tree(steps)
    before = shortest_path(tree, directed=False, indices=0, return_predecessors=True)[1]

    def gap(row):
        return 0 if row == 0 else max(steps[row, before[row]], gap(before[row]))

    order = rng.permutation(len(points))
    found = familiarity.strays(points, np.array([0, 100]), order)
    assert set(range(200, len(points))) <= set(found) and len(found) <= 39 + 3
    assert (np.diff([gap(row) for row in found]) < 1e-5).all()
    monkeypatch.setattr(familiarity, "_STEPPING_STONES", 100)
    monkeypatch.setattr(familiarity, "_ROWS", 64)
    assert set(range(200, len(points))) <= set(found := familiarity.strays(points, np.array([0, 100]), order))
    assert len(found) <= 39 + 3


@pytest.mark.parametrize(("values", "width"), [(21.6e6, 384), (86e6, 768), (303e6, 1024)])
def test_the_summary_is_a_small_part_of_a_vits_file(values, width):
    stored = 2 * width * familiarity.centre_count(values, width) + 8 * seen.MAX_POOL
    assert stored < 0.02 * 4 * values


def test_the_plan_counts_each_image_once_and_names_a_quicker_preset(photos, options, monkeypatch):
    arguments = ["sweep", "--dataset", photos, "--backbones", options["backbones"][0], "--image-size", 16]
    arguments += ["--preset", "paper", "--dry-run"]
    plan = command(*arguments).stdout
    assert "250 images in 3 classes: 9 labelled, 211 unlabelled, 30 for testing" in plan
    assert "With --preset" not in plan
    seconds = json.loads(command(*arguments, "--json").stdout)["estimated_seconds"]
    monkeypatch.setattr(api, "SLOW", seconds / 2)
    assert "With --preset fast it would take about" in command(*arguments).stdout
