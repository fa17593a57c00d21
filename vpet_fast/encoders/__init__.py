"""Frozen backbones: their names, their shapes and their weights."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from vpet_fast.config import digest
from vpet_fast.encoders import sources
from vpet_fast.encoders.architecture import ACTIVATIONS, Architecture, Backbone, describe
from vpet_fast.encoders.sources import ALIASES
from vpet_fast.errors import VPetError

__all__ = ["ACTIVATIONS", "ALIASES", "Architecture", "Backbone", "BackboneRef", "load", "refer"]

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load(name: str, image_size: int = 224, normalization: str = "backbone", weights: bool = True) -> Backbone:
    """The backbone MODEL, MODEL@FILE.safetensors or MODEL@random.

    It runs at the multiple of its patch size nearest `image_size`, so that no image is cropped.
    """
    folder = name.startswith("local-dir:") and Path(name.removeprefix("local-dir:")).is_dir()
    model_name, _, file = (name, "", "") if folder else name.partition("@")  # a folder's path may hold an @
    try:
        source = sources.find(model_name)
        mean, std = IMAGENET if normalization == "imagenet" else (source.mean, source.std)
        with torch.device("meta"):
            patch = describe(name, source.build(), mean, std).patch
            size = max(1, round(image_size / patch)) * patch
            arch = describe(name, source.build(img_size=size), mean, std)
        if not weights:
            return Backbone(arch, {})
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            if file == "random":
                model = source.build(img_size=size)
            elif file:
                model = sources.from_file(source.build(img_size=size), Path(file).expanduser())
            else:
                model = source.pretrained(img_size=size)
    except VPetError:
        raise
    except Exception as error:  # the hub's clients share no base class
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise VPetError(
            f"cannot load backbone {name!r}: {cause}. If the model hub is out of reach, "
            f"give a local file as {model_name}@FILE.safetensors"
        ) from error
    return Backbone(arch, {key: value.float().contiguous() for key, value in model.state_dict().items()})


@dataclass(frozen=True)
class BackboneRef:
    """What a job knows of its backbone: small enough to send to a worker, which loads the weights."""

    name: str
    normalization: str
    arch: Architecture
    digest: str  # of the architecture and the weights, whatever their name

    def load(self) -> Backbone:
        if self.digest not in _loaded and refer(self.name, self.arch.image_size, self.normalization) != self:
            raise VPetError(f"the weights of backbone {self.name!r} changed while the sweep was running")
        return _loaded[self.digest]


_loaded: dict[str, Backbone] = {}


def refer(name: str, image_size: int, normalization: str, weights: bool = True) -> BackboneRef:
    """Loads a backbone and fingerprints it. A dry run can do without the weights."""
    local = weights and ("@" in name or "local-dir:" in name)  # a file may be rewritten: read it every time
    return (_refer if local else _refer_once)(name, image_size, normalization, weights)


def _refer(name: str, image_size: int, normalization: str, weights: bool) -> BackboneRef:
    backbone = load(name, image_size, normalization, weights)
    hashes = {key: xxhash.xxh3_128_hexdigest(value.numpy().data) for key, value in backbone.state.items()}
    key = digest(backbone.arch, hashes or name)
    _loaded[key] = backbone
    return BackboneRef(name, normalization, backbone.arch, key)


_refer_once = functools.cache(_refer)
