import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import vpet_fast
from conftest import write_backbone
from finished_runs import CLASSES, command, sweep, write_photos
from vpet_fast import VPetError, atomic
from vpet_fast.export import export
from vpet_fast.runs.model_file import read_model
from vpet_fast.tuners import TUNERS

# Every PEFT method goes through ONNX or timm: a merged one has the same graph as merged LoRA.
CASES = {
    ("dino", "lora"): ("onnx", "timm", "peft"),
    ("clip", "lora"): ("timm", "peft"),
    ("plain", "lora"): ("timm", "peft"),
    ("dino", "adaptformer"): ("onnx",),
    ("clip", "convpass"): ("onnx",),
    ("plain", "vpt-deep"): ("onnx",),
    ("clip", "mlp-96"): ("onnx",),
    ("dino", "fact-tt"): ("timm",),
    ("clip", "bitfit"): ("timm",),
    ("dino", "full"): ("timm",),
    ("plain", "linear"): ("timm",),
}


@pytest.fixture(scope="module")
def runs(tiny_settings, tiny_dino, tiny_clip, tmp_path_factory):
    """At 24 pixels, where the backbones and the images have 16."""
    root = tmp_path_factory.mktemp("exports")
    plain = write_backbone(
        root / "plain", "vit_small_patch16_224.augreg_in21k", qkv_bias=False, mlp_ratio=2.7
    )
    backbones, photos = {"dino": tiny_dino, "clip": tiny_clip, "plain": plain}, write_photos(root / "photos")
    teachers = tiny_settings["teachers"] | {"lr": 1e-2}
    options = tiny_settings | {"image_size": 24, "method": "labeled-only", "teachers": teachers}
    return {
        (name, peft): sweep(
            photos,
            root / f"{name}-{peft}",
            student=f"{backbones[name]}:{peft}",
            cache=root / "cache",
            **options,
        )
        for name, peft in CASES
    }


@pytest.fixture(scope="module")
def read_elsewhere(runs):
    """What plain timm, peft and onnxruntime make of each export, offline."""
    files = {case: export(runs[case].folder, formats).written for case, formats in CASES.items()}
    images = runs["dino", "lora"].outcome.builder.data.test.names
    done = subprocess.run(
        [sys.executable, "-I", Path(__file__).with_name("export_reader.py")],
        input=json.dumps([[str(path) for paths in files.values() for path in paths.values()], images]),
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    return {(*case, name): found[str(path)] for case, paths in files.items() for name, path in paths.items()}


@pytest.mark.parametrize(("backbone", "peft", "format"), [(*c, name) for c in CASES for name in CASES[c]])
def test_an_export_gives_the_trained_models_logits(runs, read_elsewhere, backbone, peft, format):
    classes, logits = read_elsewhere[backbone, peft, format]
    expected = runs[backbone, peft].logits("test")
    assert tuple(classes) == CLASSES and expected.std(0).min() > 1e-2
    # A probe was tested on features that the cache holds in float16.
    np.testing.assert_allclose(logits, expected, atol=3e-3 if peft in ("linear", "mlp-96") else 5e-5)


def test_the_adapter_is_not_merged_and_onnx_names_no_source_file(runs, read_elsewhere):
    folder = runs["dino", "lora"].folder / "export"
    base, merged = (load_file(folder / name / "model.safetensors") for name in ("peft/base", "timm"))
    assert (base["blocks.0.attn.qkv.weight"] - merged["blocks.0.attn.qkv.weight"]).abs().max() > 1e-3
    assert b"network.py" not in (folder / "model.onnx").read_bytes()


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_the_safetensors_export_loads_alone(runs, case, tmp_path):
    run = runs[case]
    assert command("export", run.folder, "--out", tmp_path / "mine.safetensors").exit_code == 0
    found = vpet_fast.load(tmp_path / "mine.safetensors").predict(run.outcome.builder.data.test.names, 3)
    logits = np.log([[prediction.top[name] for name in CLASSES] for prediction in found])
    np.testing.assert_allclose(np.diff(logits), np.diff(run.logits("test")), atol=3e-3)


def test_what_does_not_apply_is_skipped_unless_asked_for(runs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    written, skipped = export(runs["dino", "adaptformer"].folder, out=tmp_path / "all")
    assert list(written) == ["safetensors"] and list(skipped) == ["onnx", "timm", "peft"]
    refusals = [
        (("dino", "lora"), "onnx", "needs the extra"),
        (("dino", "adaptformer"), "safetensors,timm", "cannot be merged"),
        (("clip", "mlp-96"), "timm", "linear head"),
        (("clip", "bitfit"), "peft", "for lora"),
        (("clip", "bitfit"), "onxx", "did you mean 'onnx'"),
    ]
    for case, formats, message in refusals:
        assert message in command("export", runs[case].folder, "--format", formats, "--out", tmp_path).stderr
    model = read_model(runs["dino", "lora"].folder)
    odd = dataclasses.replace(model.backbone, arch=dataclasses.replace(model.backbone.arch, eps=1e-3))
    dataclasses.replace(model, backbone=odd).save(tmp_path / "all/odd.safetensors")
    with pytest.raises(VPetError, match="epsilon"):
        export(tmp_path / "all/odd.safetensors", ["timm"], tmp_path)
    with pytest.raises(VPetError, match="only the format onnx"):
        export(runs["dino", "lora"].folder, ["timm"], tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["all"]


def test_files_are_replaced_only_by_force_and_others_never(runs, tmp_path):
    (tmp_path / "timm").mkdir()
    for name in ("config.json", "notes.txt"):
        (tmp_path / "timm" / name).write_text("mine")
    arguments = ("export", runs["clip", "lora"].folder, "--format", "safetensors,timm", "--out", tmp_path)
    assert "--force" in command(*arguments).stderr
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["mine", "mine"]
    assert command(*arguments, "--force").exit_code == 0
    assert (tmp_path / "timm/notes.txt").read_text() == "mine"
    assert json.loads((tmp_path / "timm/config.json").read_text())["label_names"] == list(CLASSES)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "preprocess", "timm"]


@pytest.mark.parametrize("moved", [0, 1])
def test_a_killed_export_leaves_no_litter_and_can_be_repeated(runs, tmp_path, monkeypatch, moved):
    def dying(path, target):
        if next(moves, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    folder, replace, moves = runs["clip", "lora"].folder, Path.replace, iter(range(moved))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        patch.setattr(atomic, "_remove", lambda path: None)  # a killed process cleans nothing up
        export(folder, ["safetensors", "timm"], tmp_path)
    monkeypatch.setattr(atomic, "_was_running", lambda *_: False)
    export(folder, ["safetensors", "timm"], tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "preprocess", "timm"]


def test_no_export_names_a_folder_of_this_computer(runs, read_elsewhere, tmp_path_factory):
    folder = runs["dino", "lora"].folder
    for path in [folder / "model.safetensors", *(folder / "export").rglob("*.*")]:
        assert str(tmp_path_factory.getbasetemp()).encode() not in path.read_bytes(), path


def test_a_tuner_that_cannot_be_traced_is_named(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(TUNERS["vpt-deep"], "enter", lambda block, x: x if x.sum() > 0 else -x)
    with pytest.raises(VPetError, match="cannot trace vpt-deep"):
        export(runs["plain", "vpt-deep"].folder, ["onnx"], tmp_path)
    assert not list(tmp_path.iterdir())
