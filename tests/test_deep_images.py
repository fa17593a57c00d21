"""Images of more than 8 bits and other awkward files, from a sweep to the documented use of its exports."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

import vpet_fast
from conftest import tinted
from finished_runs import command, sweep
from vpet_fast import VPetError
from vpet_fast.export import export

DOCS = Path(__file__).parents[1] / "docs"
LABELS = np.arange(120) % 3
GREY = tinted(LABELS)[:, 0]


def write(folder, images):
    for row, (label, image) in enumerate(zip(LABELS, images, strict=True)):
        (folder / "abc"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "abc"[label] / f"{row}.png")
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_dino):
    root, options = tmp_path_factory.mktemp("deep"), {"backbones": tiny_dino, "image_size": 16, "shots": 4}
    return {
        bits: sweep(write(root / str(bits), images), root / f"run{bits}", cache=root / "cache", **options)
        for bits, images in {8: GREY, 12: GREY.astype(np.uint16) * 16}.items()
    }


def test_12_bit_images_train_and_predict_as_their_8_bit_twins(runs):
    assert [run.results["dataset"]["value_range"] for run in runs.values()] == [None, [0, 4095]]
    assert min(run.results["accuracy"]["v-pet"] for run in runs.values()) > 90
    classifier = vpet_fast.load(runs[12].folder)
    deep, twins = (classifier.predict(list(images)) for images in (GREY.astype(np.uint16) * 16, GREY))
    assert (
        deep == twins
        and np.mean([each.label == "abc"[y] for each, y in zip(deep, LABELS, strict=True)]) > 0.9
    )


def test_a_model_of_8_bit_images_refuses_one_that_it_would_see_as_black(runs):
    with pytest.raises(VPetError, match="range"):
        vpet_fast.load(runs[8].folder).predict(GREY[0].astype(np.uint16) * 16)
    told = vpet_fast.load(runs[8].folder, value_range=(0, 4095))
    assert told.predict(GREY[0].astype(np.uint16) * 16) == told.predict(GREY[0])


def test_the_user_sets_the_range_and_the_model_keeps_it(runs, tiny_dino, tmp_path):
    words = f"--shots 1 --backbones {tiny_dino} --image-size 16 --method labeled-only --value-range 0,8191"
    command("sweep", "--dataset", runs[12].results["repeat"]["dataset"], "--out", tmp_path, *words.split())
    classifier = vpet_fast.load(tmp_path)
    assert classifier.predict(GREY[0].astype(np.uint16) * 32) == classifier.predict(GREY[0])


def test_the_documented_examples_agree_with_predict_without_this_package(runs, tmp_path):
    export(runs[12].folder, out=tmp_path / "run/export")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    files = {
        "deep.png": (GREY[0].astype(np.uint16) * 16, {}),
        "transparent.png": (np.dstack([0 * GREY[1]] * 3 + [255 - GREY[1]]), {}),
        "large.jpg": (np.kron(GREY[2], np.ones((20, 20), np.uint8)), {"icc_profile": profile}),
    }
    for name, (pixels, options) in files.items():
        Image.fromarray(pixels).save(tmp_path / name, **options)
    pages = (DOCS / "how-to.md").read_text() + (DOCS / "outputs.md").read_text()
    examples = [code for code in re.findall(r"```python\n(.*?)```", pages, re.DOTALL) if "photo.jpg" in code]
    script = "import sys; sys.modules['vpet_fast'] = None\n"
    script += "".join(code.replace("photo.jpg", name) for code in examples for name in files)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert len(examples) == 3 and done.returncode == 0, done.stderr
    expected = vpet_fast.load(runs[12].folder).predict([tmp_path / name for name in files])
    for line, each in zip(done.stdout.splitlines(), expected * 3, strict=True):
        assert (line.split()[0], float(line.split()[1])) == (
            each.label,
            pytest.approx(each.confidence, abs=1e-4),
        )
