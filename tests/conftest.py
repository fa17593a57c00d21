"""Tiny backbones and data sets, written as the files that users would have."""

import functools
import gc
import json
import os
import signal

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from vpet_fast.devices import Runtime

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker, and each process that it starts, takes one core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

TINY = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def pytest_collection_finish():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
    gc.freeze()  # or every collection of garbage would walk through all the libraries


def randomise(model, seed=0):
    """Gives every weight a value that matters, where timm starts many at 0, 1 or nearly 0."""
    rng = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, p in model.named_parameters():
            if name.endswith("gamma") or (p.ndim == 1 and name.endswith("weight")):
                p.uniform_(0.5, 1.5, generator=rng)
            else:
                p.normal_(0, p[0].numel() ** -0.5 if name.endswith("weight") else 0.1, generator=rng)
    return model


# Shrunken models of other families: timm's name, and all of its arguments.
_VIT = TINY | {"img_size": 32, "patch_size": 8}
OTHERS = {
    "dinov3": ("vit_small_patch16_dinov3", _VIT | {"global_pool": "token"}),
    "dinov3-plus": ("vit_small_plus_patch16_dinov3", _VIT),
    "dinov2-giant": ("vit_giant_patch14_dinov2", _VIT | {"mlp_ratio": 6}),
    "siglip2": ("vit_base_patch16_siglip_224", _VIT),
    "eva02": ("eva02_tiny_patch14_224", _VIT),
    "convnext": ("convnext_atto", {"depths": [1, 1, 1, 1], "dims": [8, 16, 16, 32]}),
    "resnet": ("resnet18", {"layers": [1, 1, 1, 1], "channels": [8, 16, 16, 32]}),
    "mobilenetv4": ("mobilenetv4_conv_small_035", {}),
}


def write_other(folder, family):
    """One of OTHERS as a local timm folder, with BatchNorm statistics that suit `tinted` images."""
    architecture, arguments = OTHERS[family]
    model = randomise(timm.create_model(architecture, num_classes=0, **arguments))
    for module in model.modules():
        module.momentum = 1.0
    with torch.no_grad():
        model.train()((torch.from_numpy(tinted(np.arange(48) % 6, 32)) / 255 - 0.45) / 0.225)
    return _save(folder, model, architecture, arguments)


def write_backbone(folder, architecture, seed=0, **changes):
    """A shrunken timm model as a local timm folder; returns its name."""
    arguments = TINY | changes
    model = randomise(timm.create_model(architecture, num_classes=0, **arguments), seed)
    return _save(folder, model, architecture, arguments)


def _save(folder, model, architecture, arguments):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {key: model.pretrained_cfg[key] for key in ("mean", "std")}
    stored = {"architecture": architecture.split(".")[0], "model_args": arguments, "pretrained_cfg": config}
    (folder / "config.json").write_text(json.dumps(stored))
    return f"local-dir:{folder}"


def tinted(labels, size=16, seed=0):
    """Noisy uint8 [N, 3, size, size] images; a class is a colour and a direction of stripes."""
    rng, labels = np.random.default_rng(seed), np.asarray(labels)
    colours = np.stack([np.random.default_rng(label + 5).uniform(60, 190, 3) for label in labels])
    stripes = np.indices((size, size))[labels % 2] // 2 % 2 * 50 - 25
    pixels = colours[..., None, None] + stripes[:, None] + rng.normal(0, 25, (len(labels), 3, size, size))
    return pixels.clip(0, 255).astype(np.uint8)


def write_classes(folder, classes=("ant", "bee", "cat"), count=20, seed=0):
    """Class folders of `count` images each."""
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for i, pixels in enumerate(tinted([label] * count, seed=1000 * seed + label)):
            Image.fromarray(pixels.transpose(1, 2, 0)).save(folder / name / f"{i}.png")
    return folder


@pytest.fixture(autouse=True)
def _private_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("VPET_CACHE", str(tmp_path / "default-cache"))


@pytest.fixture(scope="session", params=["bf16", "fp32-int8"])
def rounding(request):
    """A runtime that passes gradients as integers."""
    if not (runtime := Runtime.on("cpu", request.param)).rounds:
        pytest.skip(f"this CPU has no {request.param}")
    return runtime


@pytest.fixture(scope="session")
def compiler(rounding):
    """The same, where it can compile that."""
    if not rounding.fuses:
        pytest.skip("needs a C++ compiler")
    return rounding


@pytest.fixture(scope="session")
def tiny_dino(tmp_path_factory):
    """Registers, layer scale, and positions for the patches only."""
    return write_backbone(tmp_path_factory.mktemp("dino"), "vit_small_patch14_reg4_dinov2.lvd142m")


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """A norm before the blocks, QuickGELU, and no bias in the patch embedding."""
    return write_backbone(tmp_path_factory.mktemp("clip"), "vit_base_patch16_clip_quickgelu_224.openai")


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """Gives the backbone name of a family in OTHERS."""
    return functools.cache(lambda family: write_other(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def class_folders(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data") / "insects")


@pytest.fixture(scope="session")
def tiny_settings(tiny_dino, tiny_clip):
    """Keyword arguments for a sweep of about a second."""
    short = {"epochs": 3, "full_epochs": 3, "batch": 8, "lr": 1e-2, "full_lr": 1e-3, "probe_lr": 1e-2}
    return {
        "preset": "paper",
        "backbones": [tiny_dino, tiny_clip],
        "image_size": 16,
        "precision": "fp32",
        "teachers": short | {"epochs": 6, "lr": [1e-2, 1e-4], "rank": 4, "drop_path": 0.0, "augment": "weak"},
        "students": short,
        "ssl": short,
    }
