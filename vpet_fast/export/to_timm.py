"""The timm export, with the PEFT method merged in, and the peft export of a LoRA adapter."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vpet_fast.encoders import Backbone, Weights
from vpet_fast.encoders.architecture import ROPE
from vpet_fast.encoders.block import DROPOUT
from vpet_fast.encoders.sources import ModelSource
from vpet_fast.runs.files import MODEL
from vpet_fast.runs.model_file import StoredModel, save_tensors
from vpet_fast.tuners import Tuner

# timm's config.json can set everything about a classic ViT but its norms' epsilon, which comes with the name.
_VIT_NAMES = {1e-6: "vit_base_patch16_224", 1e-5: "vit_base_patch16_clip_224"}


def _source(backbone: Backbone) -> ModelSource:
    """How timm builds the backbone."""
    arch, state = backbone.arch, backbone.state
    if arch.timm_model:
        return ModelSource(arch.timm_model, arch.timm_arguments)
    arguments = {
        "img_size": arch.image_size,
        "patch_size": arch.patch,
        "embed_dim": arch.width,
        "depth": arch.depth,
        "num_heads": arch.heads,
        "mlp_ratio": (arch.hidden + 0.5 * bool(arch.hidden % arch.width)) / arch.width,  # timm rounds down
        "reg_tokens": arch.registers,
        "act_layer": arch.activation,
        "no_embed_class": state["pos_embed"].shape[1] != arch.tokens,
        "pre_norm": "norm_pre.weight" in state,
        "qkv_bias": "blocks.0.attn.qkv.bias" in state,
        "proj_bias": "blocks.0.attn.proj.bias" in state,
        "init_values": 1.0 if "blocks.0.ls1.gamma" in state else None,
    }
    return ModelSource(_VIT_NAMES[arch.eps], arguments)


def _classifier(model: StoredModel) -> str | None:
    """The name of timm's layer that takes our head, if adding that layer changes nothing else."""
    arch = model.backbone.arch
    if arch.fused:
        return "head"
    with torch.random.fork_rng(devices=[]):
        whole = _source(model.backbone).build(num_classes=len(model.classes))
    name = next((name for name, layer in whole.named_modules() if layer is whole.get_classifier()), None)
    added = whole.state_dict().keys() ^ model.backbone.state.keys()
    fits = isinstance(layer := whole.get_classifier(), nn.Linear) and layer.in_features == arch.width
    return name if fits and added == {f"{name}.weight", f"{name}.bias"} else None


def merged_obstacle(model: StoredModel) -> str | None:
    """Why the model cannot be written for timm, if there is a reason."""
    arch = model.backbone.arch
    if type(model.tuner).head is not Tuner.head:
        return f"timm's models have a linear head, and {model.peft} has another"
    if model.tuner.merge(model.backbone, model.params) is None:
        return f"{model.peft} cannot be merged into the backbone's weights"
    if not arch.timm_model and arch.eps not in _VIT_NAMES:
        return f"timm has no plain ViT whose norms have epsilon {arch.eps}"
    return None if _classifier(model) else f"the head of timm's {arch.timm_model} is not one linear layer"


def adapter_obstacle(model: StoredModel) -> str | None:
    """Why the model cannot be written for peft, if there is a reason."""
    if model.peft != "lora":
        return f"it is for lora, and this model is {model.peft}"
    if any(name.endswith(".q_bias") for name in model.backbone.state):
        return f"timm's {model.backbone.arch.timm_model} would bypass an adapter on its attention"
    return merged_obstacle(model)


def _head(model: StoredModel, classifier: str | None) -> Weights:
    return {f"{classifier}.{part}": model.params[f"head.{part}"] for part in ("weight", "bias")}


def write_merged(model: StoredModel, folder: Path) -> None:
    """Writes a folder for timm.create_model("local-dir:FOLDER")."""
    classifier, merged = _classifier(model), model.tuner.merge(model.backbone, model.params) or {}
    _write_folder(model, merged | _head(model, classifier), classifier, folder)


def write_adapter(model: StoredModel, folder: Path) -> None:
    """Writes the adapter, and in base/ the backbone that it fits: at this image size, with a blank head."""
    from peft import LoraConfig

    classifier, layers = _classifier(model), model.backbone.arch.lora_layers
    adapter = _head(model, classifier)
    _write_folder(
        model, {name: torch.zeros_like(w) for name, w in adapter.items()}, classifier, folder / "base"
    )
    for prefix, layer in layers.items():
        kernel = model.backbone.state[f"{layer}.weight"].shape[2:]  # (1, 1) for a convolution
        a, b = (model.params[f"{prefix}.lora.{side}"] for side in "ab")
        adapter[f"{layer}.lora_A.weight"] = a.view(*a.shape, *kernel)
        adapter[f"{layer}.lora_B.weight"] = b.view(*b.shape, *kernel)
    settings: dict[str, Any] = {
        "r": len(a),
        "lora_alpha": len(a),
        "lora_dropout": DROPOUT,
        "inference_mode": True,
    }
    config = LoraConfig(target_modules=list(layers.values()), modules_to_save=[str(classifier)], **settings)
    config.save_pretrained(str(folder))
    named = {f"base_model.model.{name}": weight for name, weight in adapter.items()}
    save_tensors(named, folder / "adapter_model.safetensors", {"format": "pt"})


def _write_folder(model: StoredModel, changes: Weights, classifier: str | None, folder: Path) -> None:
    """Writes the backbone with these weights changed or added."""
    arch, source = model.backbone.arch, _source(model.backbone)
    config = {
        "architecture": source.model,
        "num_classes": len(model.classes),
        "label_names": model.classes,
        "model_args": source.arguments,
        "pretrained_cfg": {
            "input_size": (3, arch.image_size, arch.image_size),
            "fixed_input_size": "img_size" in source.arguments,
            "interpolation": "bicubic",
            "crop_mode": "squash",
            "crop_pct": 1.0,
            "mean": arch.mean,
            "std": arch.std,
            "classifier": classifier,
        },
    }
    state = {name: w.contiguous() for name, w in (model.backbone.state | changes).items() if name != ROPE}
    folder.mkdir(parents=True)
    save_tensors(state, folder / MODEL)
    (folder / "config.json").write_text(json.dumps(config, indent=1), "utf-8")
