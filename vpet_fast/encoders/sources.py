"""Where backbones come from: timm, open_clip and local files all end as a timm model."""

import contextlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from vpet_fast.config import choose
from vpet_fast.errors import VPetError

ALIASES = {
    "clip": "vit_base_patch16_clip_quickgelu_224.openai",
    "dinov2": "vit_base_patch14_reg4_dinov2.lvd142m",
    "openclip": "vit_base_patch16_clip_224.laion2b",
    "in21k": "vit_base_patch16_224.augreg_in21k",
    "clip-l": "vit_large_patch14_clip_quickgelu_224.openai",
    "dinov2-l": "vit_large_patch14_reg4_dinov2.lvd142m",
    "dinov2-s": "vit_small_patch14_reg4_dinov2.lvd142m",
    "in21k-s": "vit_small_patch16_224.augreg_in21k",
}


class ModelSource(NamedTuple):
    build: Callable[..., Any]  # takes img_size; gives a headless timm model with random weights
    pretrained: Callable[..., Any]  # likewise, with the published weights
    mean: tuple[float, ...]
    std: tuple[float, ...]


def find(name: str) -> ModelSource:
    if name.startswith("open_clip:"):
        return _open_clip(name.removeprefix("open_clip:"))
    return _timm(ALIASES.get(name, name))


def _from_hub(fetch: Callable[[], Any]) -> Any:
    """Earlier downloads are used as they are: a repeated run needs no network and keeps its weights."""
    import huggingface_hub as hub

    with contextlib.suppress(FileNotFoundError), mock.patch.object(hub.constants, "HF_HUB_OFFLINE", True):
        return fetch()
    hub.get_session().head(hub.constants.ENDPOINT, timeout=20)  # the client would retry for a minute
    return fetch()


def _timm(name: str) -> ModelSource:
    import timm

    if not name.startswith(("hf-hub:", "local-dir:")):
        if not timm.is_model(name):
            choose(
                "backbone",
                name,
                [*ALIASES, *timm.list_models("vit_*")][: None if "_" in name else len(ALIASES)],
            )
        if "." in name:
            choose("backbone", name, timm.list_models(name.split(".")[0] + ".*", pretrained=True))
        # timm runs OpenAI's weights with the wrong activation unless the name says quickgelu.
        if name.endswith(".openai") and timm.is_model(quick := name.replace("_clip_", "_clip_quickgelu_")):
            name = quick
    build: Callable[..., Any] = partial(timm.create_model, name, num_classes=0)
    with torch.device("meta"):
        config = (_from_hub(build) if name.startswith("hf-hub:") else build()).pretrained_cfg

    def pretrained(**options: Any) -> Any:
        if name.startswith("local-dir:"):  # never timm's own loader, which would also take a pickle
            return from_file(build(**options), Path(name.removeprefix("local-dir:"), "model.safetensors"))
        return _from_hub(partial(build, pretrained=True, **options))

    return ModelSource(build, pretrained, config["mean"], config["std"])


def _open_clip(name: str) -> ModelSource:
    """`name` is MODEL.TAG, MODEL (for a local file) or hf-hub:OWNER/NAME."""
    import open_clip
    from huggingface_hub import hf_hub_download
    from timm.models.vision_transformer import VisionTransformer

    if name.startswith("hf-hub:"):
        repository = name.removeprefix("hf-hub:")
        stored = json.loads(
            Path(_from_hub(partial(hf_hub_download, repository, "open_clip_config.json"))).read_bytes()
        )
        config, weights = (
            stored["model_cfg"],
            {**stored.get("preprocess_cfg", {}), "hf_hub": repository + "/"},
        )
    else:
        model, _, tag = name.partition(".")
        config = open_clip.get_model_config(choose("open_clip model", model, open_clip.list_models()))
        tags = open_clip.list_pretrained_tags_by_model(model)
        weights = open_clip.get_pretrained_cfg(model, choose(f"tag of {model}", tag, tags)) if tag else {}
    vision = config["vision_cfg"]
    plain = {"image_size", "patch_size", "layers", "width", "head_width", "mlp_ratio", "patch_dropout"}
    if extra := ", ".join(sorted(vision.keys() - plain) if vision.get("patch_size") else ["no patches"]):
        raise VPetError(f"backbone 'open_clip:{name}' is not a plain ViT: its vision tower has {extra}")
    build = partial(
        VisionTransformer,
        patch_size=vision["patch_size"],
        embed_dim=vision["width"],
        depth=vision["layers"],
        num_heads=vision["width"] // vision.get("head_width", 64),
        mlp_ratio=vision.get("mlp_ratio", 4.0),
        act_layer="quick_gelu" if config.get("quick_gelu") or weights.get("quick_gelu") else "gelu",
        norm_layer=nn.LayerNorm,
        pre_norm=True,
        num_classes=0,
    )

    def pretrained(**options: Any) -> Any:
        if not weights:
            raise VPetError(f"backbone 'open_clip:{name}' names no weights: add .TAG or @FILE.safetensors")
        path = _from_hub(partial(open_clip.pretrained.download_pretrained, weights))
        return _fill(build(**options), open_clip.factory.load_state_dict(path), path)

    mean = weights.get("mean") or open_clip.OPENAI_DATASET_MEAN
    return ModelSource(build, pretrained, mean, weights.get("std") or open_clip.OPENAI_DATASET_STD)


def from_file(model: Any, path: Path) -> Any:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if not path.is_file():
        raise VPetError(f"{path}: no such weights file")
    try:
        return _fill(model, load_file(path), path)
    except SafetensorError as error:
        raise VPetError(f"{path}: not a safetensors file; a pickle is never loaded ({error})") from error


def _fill(model: Any, state: dict[str, Tensor], origin: str | Path) -> Any:
    """Loads timm's, OpenAI's, open_clip's or DINOv2's names. Only a head may be left over."""
    from timm.models.vision_transformer import checkpoint_filter_fn

    try:
        state = checkpoint_filter_fn({name: value.float() for name, value in state.items()}, model)
        model.load_state_dict({name: value for name, value in state.items() if not name.startswith("head")})
    except (RuntimeError, ValueError, KeyError) as error:
        cause = " ".join(str(error).split())[:240]
        raise VPetError(f"{origin}: these weights do not fit the architecture ({cause})") from error
    return model
