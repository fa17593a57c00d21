"""The interface between a transformer block and a PEFT method."""

import math
from collections.abc import Callable
from typing import ClassVar, Literal

import torch
from torch import Tensor

from vpet_fast.encoders import Architecture, Backbone, Weights
from vpet_fast.encoders.block import Block


class Tuner:
    """A PEFT method: its trainables, and hooks that by default leave the block as it is.

    Activations are [T, B, N, D]. If the features are the class token, N is 1 from the last attention on.
    """

    # The kind chooses a grid's learning rates and epochs. A probe leaves the backbone alone.
    kind: ClassVar[Literal["peft", "full", "probe"]] = "peft"
    # The rank where a grid names none; None if the method has no rank to search. Trials of different ranks
    # share a stack by zero padding, so the padding must change no output and receive no gradient.
    rank: ClassVar[int | None] = None
    # The learning rate and the views where a grid names none, unless the recipe has others for this method.
    lr: ClassVar[float] = 1e-3
    augment: ClassVar[str] = "weak"

    def init(self, backbone: Backbone, rank: int, rng: torch.Generator) -> Weights:
        """One trial's trainables.

        "blocks.3.NAME" reaches block 3 as NAME and "shared.NAME" reaches every block. One that is named
        like a frozen weight replaces it. Those with more than one axis get weight decay.
        """
        return {}

    def suits(self, arch: Architecture) -> bool:
        """True if the method can tune this backbone. Only the fused ViT calls the block hooks."""
        return arch.fused or not any(
            map(self.overrides, ("enter", "linear", "beside_attention", "beside_mlp"))
        )

    def init_head(self, width: int, classes: int, rng: torch.Generator) -> Weights:
        """The head's trainables, for features of `width`."""
        return {"head.weight": torch.zeros(classes, width), "head.bias": torch.zeros(classes)}

    def enter(self, block: Block, x: Tensor) -> Tensor:
        """The tokens that go into the block; any beyond `block.arch.tokens` are removed after it."""
        return x

    def linear(self, block: Block, name: str, x: Tensor) -> Tensor:
        """Applies the layer `name`, which is one of `block.arch.layers`."""
        return block.linear(name, x)

    def beside_attention(self, block: Block, x: Tensor, normed: Tensor, out: Tensor) -> Tensor:
        """The residual stream after attention: `x` before it, `normed` its input, `out` after it."""
        return out

    def beside_mlp(self, block: Block, x: Tensor, normed: Tensor, out: Tensor) -> Tensor:
        """The residual stream after the MLP, with the arguments of `beside_attention`."""
        return out

    def head(self, block: Block, features: Tensor) -> Tensor:
        """[T, B, D] -> [T, B, C], in float32."""
        return block.linear("head", features)

    def overrides(self, hook: str, base: "type[Tuner] | None" = None) -> bool:
        """True if `hook` differs from that of `base`, by default `Tuner`. The encoder skips the others."""
        return hook in self.__dict__ or getattr(type(self), hook) is not getattr(base or Tuner, hook)

    def wraps(self, name: str) -> bool:
        """Whether `linear` may change that layer."""
        return self.overrides("linear")

    def merge(self, backbone: Backbone, params: Weights) -> Weights | None:
        """The backbone's weights that change when one trial is folded in, or None if it cannot be."""
        return None


def per_block(backbone: Backbone, make: Callable[[], Weights]) -> Weights:
    """The trainables of `make()`, afresh for every block."""
    return {f"blocks.{i}.{name}": w for i in range(backbone.arch.depth) for name, w in make().items()}


def kaiming(rows: int, columns: int, rng: torch.Generator) -> Tensor:
    return torch.nn.init.kaiming_uniform_(torch.empty(rows, columns), a=math.sqrt(5), generator=rng)


def xavier(rows: int, columns: int, rng: torch.Generator) -> Tensor:
    return torch.nn.init.xavier_uniform_(torch.empty(rows, columns), generator=rng)
