"""From a backbone's name to its architecture and weights, and the reference by which jobs know it."""

import contextlib
import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash

from vpet_fast import hub
from vpet_fast.config import digest
from vpet_fast.encoders import sources, vit_shape, weights, wrapper
from vpet_fast.encoders.architecture import ROPE, Architecture, Backbone
from vpet_fast.encoders.sources import ModelSource
from vpet_fast.errors import VPetError
from vpet_fast.hub import HubError

IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
SMALLEST_SIDE = 32  # that a ConvNet's five halvings leave a pixel of
LARGEST_OWN_SIDE = 384  # a model pretrained on larger images, as DINOv2 was, runs at 224


def load(
    name: str, image_size: int | None = 224, normalization: str = "backbone", weights: bool = True
) -> Backbone:
    """Loads a backbone.

    Args:
        name: MODEL, MODEL@FILE.safetensors or MODEL@random.
        image_size: the side to run at. A ViT takes the nearest multiple of its patch size, so that no image
            is cropped, and a model whose weights fit only one size takes that.
            None is the size of its pretraining.
        normalization: "backbone" for its own mean and deviation, or "imagenet".
        weights: if false, only the architecture is read.
    """
    model_name, file = _parts(name)
    try:
        with torch.random.fork_rng(devices=[]):
            source = sources.find(model_name)
            own = source.fixed_size or source.pretrained_size
            image_size = image_size or (own if own <= LARGEST_OWN_SIDE else 224)
            source, arch = _describe(
                replace(source, **IMAGENET) if normalization == "imagenet" else source, image_size
            )
            return Backbone(arch, _state(source, arch, file) if weights else {})
    except HubError as error:
        on_disk = sources.downloaded()
        others = f", or choose one that is on disk: {', '.join(on_disk)}" if on_disk else ""
        raise VPetError(
            f"cannot load backbone {name!r}: {error}. "
            f"You can also give a local file as {model_name}@FILE.safetensors{others}"
        ) from error
    except VPetError:
        raise
    except Exception as error:  # timm's constructors raise almost anything
        cause = " ".join(str(error).split())[:240] or type(error).__name__
        size = f" at {image_size} px" if image_size else ""
        raise VPetError(f"cannot load backbone {name!r}{size}: {cause}") from error


def _parts(name: str) -> tuple[str, str]:
    """The model, and what follows its @. A folder's own path may hold an @."""
    if name.startswith("local-dir:") and Path(name.removeprefix("local-dir:")).is_dir():
        return name, ""
    return name.partition("@")[::2]


def short_name(name: str) -> str:
    """A backbone's name without the folders of this computer, for files that are passed on."""
    return re.sub(r"(local-dir:|@)[^@]*[/\\](?=[^@])", r"\1", name.rstrip("/\\"))


def _describe(source: ModelSource, image_size: int) -> tuple[ModelSource, Architecture]:
    """The source fitted to the image size, and the architecture of the fastest encoder that can run it."""
    from timm.layers import PatchEmbed
    from timm.models import Beit, Eva, VisionTransformer

    model = _skeleton(source)
    if isinstance(model, VisionTransformer | Eva | Beit) and type(model.patch_embed) is PatchEmbed:
        patch = model.patch_embed.patch_size[0]
        image_size = max(1, round(image_size / patch)) * patch
        source = replace(source, arguments=source.arguments | {"img_size": image_size})
        if arch := vit_shape.describe(source, _skeleton(source)):
            return source, arch
    else:
        image_size = source.fixed_size or max(image_size, SMALLEST_SIDE)
    return source, wrapper.describe(source, image_size)


def _skeleton(source: ModelSource) -> Any:
    """The model without memory for its weights, unless its constructor reads a tensor's values."""
    with contextlib.suppress(RuntimeError), torch.device("meta"):
        return source.build()
    return source.build()


def _state(source: ModelSource, arch: Any, file: str) -> dict[str, torch.Tensor]:
    if file == "random":
        model = weights.random(source, arch.image_size)
    elif file:
        model = weights.from_file(source, Path(file).expanduser())
    else:
        model = weights.published(source)
    state = model.state_dict()
    if arch.fused and arch.rotary:
        state[ROPE] = model.eval().rope.get_embed(shape=(arch.grid, arch.grid))
    return {name: (w.float() if w.is_floating_point() else w).contiguous() for name, w in state.items()}


@dataclass(frozen=True)
class BackboneRef:
    """What a job knows of its backbone. It is small enough to send to a worker, which loads the weights."""

    name: str
    normalization: str
    arch: Architecture
    digest: str  # of the architecture and the weights, whatever their name
    size: int = 0  # the number of weights, if they were loaded

    def load(self) -> Backbone:
        if self.digest not in _loaded and refer(self.name, self.arch.image_size, self.normalization) != self:
            raise VPetError(f"the weights of backbone {self.name!r} changed while the sweep was running")
        return _loaded[self.digest]


_loaded: dict[str, Backbone] = {}


def refer(name: str, image_size: int | None, normalization: str, weights: bool = True) -> BackboneRef:
    """Loads a backbone and fingerprints it. The arguments are those of `load`.

    Without `weights`, they are read only if they are on disk, so that a plan finds the work that is cached.
    """
    weights = weights or _is_on_disk(name)
    local = weights and ("@" in name or "local-dir:" in name)  # a file may be rewritten: read it every time
    return (_refer if local else _refer_once)(name, image_size, normalization, weights)


def _is_on_disk(name: str) -> bool:
    model, file = _parts(name)
    if file:
        return file == "random" or Path(file).expanduser().is_file()
    with contextlib.suppress(Exception):  # `load` says why
        source = sources.find(model)
        if source.folder:
            return (source.folder / "model.safetensors").is_file()
        return bool(source.repository and hub.cached_file(source.repository, source.files))
    return False


def _refer(name: str, image_size: int | None, normalization: str, weights: bool) -> BackboneRef:
    backbone = load(name, image_size, normalization, weights)
    hashes = {key: xxhash.xxh3_128_hexdigest(value.numpy().data) for key, value in backbone.state.items()}
    key = digest(backbone.arch, hashes or name)
    _loaded[key] = backbone
    return BackboneRef(
        name, normalization, backbone.arch, key, sum(w.numel() for w in backbone.state.values())
    )


_refer_once = functools.cache(_refer)
