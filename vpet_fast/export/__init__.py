"""A trained model in formats that load without this package."""

import contextlib
import importlib.util
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vpet_fast.config import choose
from vpet_fast.devices import Runtime
from vpet_fast.engine import InferenceModel, Network
from vpet_fast.errors import VPetError
from vpet_fast.runs.files import MODEL, check_output
from vpet_fast.runs.model_file import StoredModel, read_model, save_tensors
from vpet_fast.tuners import Tuner, Weights
from vpet_fast.tuners.block import DROPOUT

# timm's config.json can set everything about a plain ViT but its norms' epsilon. That comes with the name.
_TIMM_NAMES = {1e-6: "vit_base_patch16_224", 1e-5: "vit_base_patch16_clip_224"}
_OPSET = 18


class Exported(NamedTuple):
    written: dict[str, Path]
    skipped: dict[str, str]  # the formats that do not apply, and why


def export(
    source: str | os.PathLike[str],
    formats: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Exported:
    """Writes the model of a run folder or safetensors file in these formats; by default, in all that apply.

    `out` is a folder, by default RUN/export, or the name of one .safetensors or .onnx file.
    """
    model, source = read_model(source), Path(source).expanduser()
    out = Path(out).expanduser() if out else (source if source.is_dir() else source.parent) / "export"
    targets = {name: out / FORMATS[choose("format", name, FORMATS)].name for name in formats or FORMATS}
    if single := (kind := out.suffix[1:].lower()) in ("safetensors", "onnx"):
        if set(formats) - {kind}:
            raise VPetError(f"{out} can hold only the format {kind}: give a folder as --out")
        targets = {kind: out}
    skipped = {name: why for name in targets if (why := FORMATS[name].obstacle(model))}
    if skipped and (formats or single):
        raise VPetError("; ".join(f"cannot export to {name}: {why}" for name, why in skipped.items()))
    targets = {name: target for name, target in targets.items() if name not in skipped}
    for name, target in targets.items():
        check_output(target, force, is_folder=name in ("timm", "peft"))
    for name, target in targets.items():
        with _staged(target, force) as scratch:
            FORMATS[name].write(model, scratch)
    return Exported(targets, skipped)


@contextlib.contextmanager
def _staged(target: Path, force: bool) -> Iterator[Path]:
    """A place for `target` and any files beside it, which are moved in once all are whole."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".tmp", ".", target.parent) as scratch:
            yield Path(scratch, target.name)
            moves = {made: target.parent / made.name for made in Path(scratch).iterdir()}
            for made, place in moves.items():
                check_output(place, force, made.is_dir())
            for made, place in moves.items():
                _move(made, place)
    except OSError as error:
        raise VPetError(f"cannot write {target}: {error.strerror or error}") from error


def _move(made: Path, place: Path) -> None:
    if made.is_dir() and place.exists():  # whatever else the folder holds stays
        for part in list(made.iterdir()):
            _move(part, place / part.name)
    else:
        made.replace(place)


def _onnx_obstacle(model: StoredModel) -> str | None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        return "it needs the extra, pip install 'vpet-fast[onnx]'"
    return None


def _write_onnx(stored: StoredModel, path: Path) -> None:
    """The engine's own forward pass, traced."""
    from onnxscript import optimizer
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    model = InferenceModel(Network(stored.backbone, Runtime.on("cpu", "fp32")), stored.tuner, stored.params)
    model.network.packed = [{} for _ in model.network.packed]  # ONNX has no such products

    class Graph(torch.nn.Module):
        def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
            logits = model(pixels)[1]
            assert logits is not None
            return logits, logits.softmax(-1)

    size = stored.backbone.arch.image_size
    with _tracing(stored.peft):
        program = torch.onnx.export(
            Graph().eval(),
            (torch.zeros(2, 3, size, size, dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=["logits", "probabilities"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=_OPSET,
            verbose=False,
            optimize=False,  # its rewrites take a third of the time, and a runtime makes its own
        )
    assert program is not None
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with the paths of this computer
    # The graph scales and normalises its input itself.
    steps = {name: value for name, value in stored.preprocessing.items() if name not in ("mean", "std")}
    program.model.metadata_props.update(classes=json.dumps(stored.classes), preprocessing=json.dumps(steps))
    program.save(path)


@contextlib.contextmanager
def _tracing(peft: str) -> Iterator[None]:
    """Hides the exporter's warnings, which are about PyTorch's internals. A user's own tuner may fail."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise VPetError(f"cannot export to onnx: PyTorch cannot trace {peft} ({cause})") from error
    finally:
        logger.setLevel(level)


def _timm_obstacle(model: StoredModel) -> str | None:
    if type(model.tuner).head is not Tuner.head:
        return f"timm's ViT has a linear head, and {model.peft} has another"
    if model.tuner.merge(model.backbone, model.params) is None:
        return f"{model.peft} cannot be merged into the backbone's weights"
    if (eps := model.backbone.arch.eps) not in _TIMM_NAMES:
        return f"timm has no plain ViT whose norms have epsilon {eps}"
    return None


def _head(model: StoredModel) -> Weights:
    return {name: model.params[name] for name in ("head.weight", "head.bias")}


def _write_timm(model: StoredModel, folder: Path) -> None:
    _timm_folder(model, (model.tuner.merge(model.backbone, model.params) or {}) | _head(model), folder)


def _timm_folder(model: StoredModel, changes: Weights, folder: Path) -> None:
    """The backbone with these weights changed or added, for timm.create_model("local-dir:FOLDER")."""
    arch, state = model.backbone.arch, model.backbone.state | changes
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
    config = {
        "architecture": _TIMM_NAMES[arch.eps],
        "num_classes": len(model.classes),
        "label_names": model.classes,
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": (3, arch.image_size, arch.image_size),
            "fixed_input_size": True,
            "interpolation": "bicubic",
            "crop_mode": "squash",
            "crop_pct": 1.0,
            "mean": arch.mean,
            "std": arch.std,
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
    }
    folder.mkdir(parents=True)
    save_tensors({name: weight.contiguous() for name, weight in state.items()}, folder / MODEL)
    (folder / "config.json").write_text(json.dumps(config, indent=1), "utf-8")


def _peft_obstacle(model: StoredModel) -> str | None:
    return (
        _timm_obstacle(model) if model.peft == "lora" else f"it is for lora, and this model is {model.peft}"
    )


def _write_peft(model: StoredModel, folder: Path) -> None:
    """The adapter, and in base/ the backbone that it fits: at this image size, with a blank head."""
    from peft import LoraConfig

    _timm_folder(model, {name: torch.zeros_like(w) for name, w in _head(model).items()}, folder / "base")
    adapter = _head(model) | {
        f"blocks.{i}.attn.qkv.lora_{side.upper()}.weight": model.params[f"blocks.{i}.lora.{side}"]
        for i in range(model.backbone.arch.depth)
        for side in "ab"
    }
    rank = len(model.params["blocks.0.lora.a"])
    settings: dict[str, Any] = {"lora_alpha": rank, "lora_dropout": DROPOUT, "inference_mode": True}
    LoraConfig(r=rank, target_modules=["qkv"], modules_to_save=["head"], **settings).save_pretrained(
        str(folder)
    )
    named = {f"base_model.model.{name}": weight for name, weight in adapter.items()}
    save_tensors(named, folder / "adapter_model.safetensors", {"format": "pt"})


class Format(NamedTuple):
    name: str  # of its file or folder
    write: Callable[[StoredModel, Path], None]
    obstacle: Callable[[StoredModel], str | None] = lambda model: None


FORMATS = {
    "safetensors": Format(MODEL, StoredModel.save),
    "onnx": Format("model.onnx", _write_onnx, _onnx_obstacle),
    "timm": Format("timm", _write_timm, _timm_obstacle),
    "peft": Format("peft", _write_peft, _peft_obstacle),
}
