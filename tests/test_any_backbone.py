"""Whole sweeps, model files and exports of backbones beyond the classic ViT."""

import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import vpet_fast
from export_reader import READERS
from finished_runs import sweep
from vpet_fast import VPetError
from vpet_fast.export import export

SHORT = {
    "image_size": 32,
    "precision": "fp32",
    "shots": 3,
    "teachers": {"epochs": 12},
    "students": {"epochs": 2},
}
# MobileNet cannot be made shallow, and with random weights it scrambles an image, so it has more to learn.
HARDER = {"mobilenetv4": {"shots": 6, "teachers": {"full_lr": 3e-3, "augment": "mild"}}}


@pytest.mark.parametrize(
    ("family", "method", "formats"),
    [
        ("dinov3", "lora", ["onnx", "timm", "peft"]),
        ("siglip2", "lora", ["onnx", "timm", "peft"]),
        ("eva02", "lora", ["onnx", "timm"]),
        ("convnext", "full", ["onnx", "timm"]),
        ("resnet", "full", ["onnx", "timm"]),
        ("mobilenetv4", "full", ["onnx", "timm"]),
    ],
)
def test_a_default_sweep_learns_reloads_and_exports(other, class_folders, tmp_path, family, method, formats):
    backbone = shutil.copytree(other(family).removeprefix("local-dir:"), tmp_path / "backbone")
    options = SHORT | HARDER.get(family, {})
    run = sweep(class_folders, tmp_path / "run", backbones=f"local-dir:{backbone}", **options)
    assert run.results["student"].endswith(f":{method}") and run.results["accuracy"]["v-pet"] > 70
    paths, expected = run.outcome.builder.data.test.names, run.calibrated_logits()
    shutil.rmtree(backbone)
    shutil.rmtree(tmp_path / "default-cache")

    classifier = vpet_fast.load(run.folder)
    found = [[each.top[name] for name in classifier.classes] for each in classifier.predict(paths, 3)]
    np.testing.assert_allclose(found, softmax(expected, 1), rtol=1e-3, atol=1e-30)
    written = export(run.folder).written
    assert list(written) == ["safetensors", *formats]
    for name in formats:
        classes, logits = READERS[written[name].name](written[name], [Image.open(path) for path in paths])
        assert tuple(classes) == classifier.classes
        np.testing.assert_allclose(logits, expected, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("student", ["vit", "convnet"])
def test_a_convnet_teaches_and_learns_beside_a_fused_vit(other, tiny_dino, class_folders, tmp_path, student):
    names = [tiny_dino, other("resnet")][:: 1 if student == "vit" else -1]
    results = sweep(class_folders, tmp_path, backbones=names, **SHORT | {"image_size": 16}).results
    teachers = {(t["backbone"], t["peft"]) for t in results["trials"] if t["role"] == "teacher"}
    assert teachers == {(tiny_dino, "lora"), (other("resnet"), "full"), (names[0], "linear")}
    assert (
        results["accuracy"]["v-pet"] > 70
        and "tuned with full, since it cannot take lora" in results["notes"][-1]
    )


def test_a_named_student_that_cannot_be_built_is_refused(other, class_folders, tmp_path):
    with pytest.raises(VPetError, match=r"lora cannot tune backbone .*: choose from bitfit, full, linear"):
        sweep(class_folders, tmp_path, student=f"{other('resnet')}:lora", method="st", **SHORT)
