"""Pixels to features: the fused ViT, a wrapper for any other timm model, and their weights."""

from vpet_fast.devices import Runtime
from vpet_fast.encoders.architecture import ACTIVATIONS, Architecture, Backbone, ViTArchitecture, Weights
from vpet_fast.encoders.base import Encoder, FrozenPrefix
from vpet_fast.encoders.integer import IntegerViT
from vpet_fast.encoders.loading import BackboneRef, load, refer, short_name
from vpet_fast.encoders.sources import ALIASES
from vpet_fast.encoders.vit import FusedViT
from vpet_fast.encoders.wrapper import TimmEncoder

__all__ = [
    "ACTIVATIONS",
    "ALIASES",
    "Architecture",
    "Backbone",
    "BackboneRef",
    "Encoder",
    "FrozenPrefix",
    "IntegerViT",
    "ViTArchitecture",
    "Weights",
    "create_encoder",
    "load",
    "refer",
    "short_name",
]


def create_encoder(backbone: Backbone, runtime: Runtime) -> Encoder:
    """The fastest encoder that can run `backbone` on the device of `runtime`."""
    return (FusedViT if backbone.arch.fused else TimmEncoder)(backbone, runtime)
