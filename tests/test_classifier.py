import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import softmax

import vpet_fast
from finished_runs import CLASSES, command, read_rows, sweep, write_photos
from vpet_fast import VPetError
from vpet_fast.runs import model_file
from vpet_fast.runs.classifier import Classifier
from vpet_fast.tuners import TUNERS


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def trained(photos, tiny_settings, tiny_dino, tmp_path_factory):
    """A moved run whose cache and backbone are gone, its test images, and their probabilities in training."""
    root = tmp_path_factory.mktemp("trained")
    backbone = shutil.copytree(tiny_dino.removeprefix("local-dir:"), root / "backbone")
    changes = {"backbones": [f"local-dir:{backbone}"], "image_size": 24, "method": "finessl"}
    run = sweep(photos, root / "run", cache=root / "cache", **tiny_settings | changes)
    paths, expected = run.outcome.builder.data.test.names, softmax(run.logits("test"), 1)
    shutil.rmtree(root / "cache")
    shutil.rmtree(backbone)
    return run.folder.rename(root / "moved"), paths, expected


def probabilities(predictions):
    return np.array([[prediction.top[name] for name in CLASSES] for prediction in predictions])


def test_predict_needs_only_the_folder_and_no_timm(trained, tmp_path):
    folder, paths, expected = trained
    code = (
        "import sys; sys.modules.update(timm=None, h5py=None, huggingface_hub=None)\n"
        "from vpet_cli.main import main; main()"
    )
    arguments = ["predict", folder, *paths, "--out", tmp_path / "p.csv", "--top-k", "9"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, env=environment, cwd=tmp_path)
    rows = read_rows(tmp_path / "p.csv")
    assert ",".join(rows[0]) == "path,label,confidence,label_2,confidence_2,label_3,confidence_3,unfamiliar"
    for row, path, values in zip(rows, paths, expected, strict=True):
        cells, order = list(row.values())[:-1], np.argsort(-values)
        assert cells[0] == path
        assert cells[1::2] == [("<script>", "'=1+1", "café")[c] for c in order]
        np.testing.assert_allclose(np.array(cells[2::2], float), values[order], atol=1e-5)


def test_every_kind_of_input_gives_the_same(trained, photos):
    folder, paths, expected = trained
    classifier = vpet_fast.load(folder / "model.safetensors")
    assert (classifier.classes, classifier.image_size) == (CLASSES, 24)
    arrays = np.stack([np.asarray(Image.open(path)) for path in paths])
    kinds = [
        paths,
        [*map(Path, paths)],
        [Path(p).read_bytes() for p in paths],
        [*map(Image.fromarray, arrays)],
    ]
    for images in (*kinds, arrays, list(arrays), torch.from_numpy(arrays)):
        np.testing.assert_allclose(probabilities(classifier.predict(images, 3)), expected, atol=1e-5)
        one = classifier.predict(images[1])
        assert one.label == CLASSES[expected[1].argmax()] and one.top == {one.label: one.confidence}
        assert one.confidence == pytest.approx(expected[1].max(), abs=1e-5)
    assert [found.path for found in classifier.predict(photos / "test")] == sorted(paths)
    assert classifier.predict([]) == []
    rough = probabilities(vpet_fast.load(folder, precision="bf16").predict(paths, 3))
    assert 0 < np.abs(rough - expected).max() < 0.05


def test_a_stream_may_be_endless_and_keeps_its_order_around_bad_images(trained):
    folder, paths, expected = trained
    stream = vpet_fast.load(folder).stream(itertools.cycle([paths[0], b"junk", paths[1]]), 3)
    results = list(itertools.islice(stream, 600))
    assert all("not an image" in result.reason for result in results[1::3])
    del results[1::3]
    np.testing.assert_allclose(probabilities(results), np.tile(expected[:2], (200, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("absent.png", "absent.png"),
        (np.full((8, 8, 3), 200.0), "outside 0 to 1"),
        (None, "NoneType"),
        ([[1, 2]], "list"),
    ],
)
def test_bad_images_are_named(trained, images, message):
    with pytest.raises(VPetError, match=message):
        vpet_fast.load(trained[0]).predict(images)


def test_bad_models_are_named(trained, tmp_path, monkeypatch):
    folder = trained[0]
    (tmp_path / "cut").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT", 99)
        model_file.read_model(folder).save(tmp_path / "newer")
    for name, message in {
        "cut": "cut short",
        "newer": "format 99",
        "absent": "No such",
        "": "finished",
    }.items():
        with pytest.raises(VPetError, match=message):
            vpet_fast.load(tmp_path / name)
    monkeypatch.delitem(TUNERS, "adaptformer")
    with pytest.raises(VPetError, match="'adaptformer', which is not built in"):
        vpet_fast.load(folder)


def test_unreadable_files_are_listed_and_keep_their_row(trained, photos, tmp_path):
    result = command("predict", trained[0], photos / "unlabeled", "--out", tmp_path / "p.csv")
    rows, broken = read_rows(tmp_path / "p.csv"), sorted(map(str, photos.glob("unlabeled/broken*")))
    assert result.exit_code == 0 and len(rows) == 29
    assert list(rows[0]) == ["path", "label", "confidence", "unfamiliar"]
    assert [row["path"] for row in rows if not row["label"]] == broken
    assert all(path in result.stderr for path in broken)
    assert command("predict", trained[0], *broken, "--out", tmp_path / "q.csv").exit_code == 1


def test_predict_checks_its_paths_first_and_replaces_only_by_force(trained, tmp_path):
    folder, paths, _ = trained
    out = tmp_path / "p.csv"
    assert "absent: no such" in command("predict", folder, paths[0], "absent", "--out", out).stderr
    assert "no images" in command("predict", folder, tmp_path, "--out", out).stderr
    assert "not a file" in command("predict", folder, paths[0], "--out", tmp_path, "--force").stderr
    assert not list(tmp_path.iterdir())
    out.write_text("mine")
    assert command("predict", folder, paths[0], "--out", out).exit_code == 1 and out.read_text() == "mine"
    command("predict", folder, paths[0], "--out", out, "--force")
    assert len(read_rows(out)) == 1


def test_an_interrupted_predict_keeps_its_rows_under_another_name(trained, tmp_path, monkeypatch):
    folder, paths, _ = trained
    stream = Classifier.stream

    def interrupted(*arguments):
        yield from itertools.islice(stream(*arguments), 4)
        raise KeyboardInterrupt

    monkeypatch.setattr(Classifier, "stream", interrupted)
    result = command("predict", folder, *paths, "--out", tmp_path / "p.csv")
    (kept,) = tmp_path.iterdir()
    assert result.exit_code == 1 and kept.name != "p.csv" and str(kept) in result.stderr
    assert tuple(row["path"] for row in read_rows(kept)) == paths[:4]
