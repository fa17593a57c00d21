"""The interface between a transformer block and a PEFT method."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from vpet_fast.backbones import Architecture, Backbone
from vpet_kernels import noise
from vpet_kernels.linear import Linear, Packed, linear

Weights = dict[str, Tensor]
DROPOUT = 0.1


@dataclass
class Block:
    """One block of a stack of T trials, as a tuner sees it."""

    arch: Architecture
    # Frozen weights under timm's names ("attn.qkv.weight"), and trainables with a leading T.
    weights: Weights
    packed: dict[str, Packed]
    key: Tensor | None = None  # [T] random keys for this step and block; None at inference
    drop_path: Tensor | None = None  # [T] rates
    draws: int = 0

    def __getitem__(self, name: str) -> Tensor:
        return self.weights[name]

    def layer(self, name: str) -> Linear:
        return Linear(self[f"{name}.weight"], self.weights.get(f"{name}.bias"), self.packed.get(name))

    def linear(self, name: str, x: Tensor) -> Tensor:
        return linear(x, self.layer(name))

    def _next_key(self, key: Tensor) -> Tensor:
        self.draws += 1
        return noise.fold(key, self.draws)

    def mask(self, rows: int, columns: int, p: float = DROPOUT) -> noise.Mask | None:
        return None if self.key is None else noise.draw_mask(self._next_key(self.key), rows, columns, p)

    def dropout(self, x: Tensor, p: float = DROPOUT) -> Tensor:
        """Of any [T, ..., W] tensor, with a fresh mask at each call."""
        rows = x.reshape(len(x), -1, x.shape[-1])
        return noise.dropout(rows, self.mask(rows.shape[1], rows.shape[2], p)).view(x.shape)

    def survival(self, batch: int) -> Tensor | None:
        """A fresh drop-path draw: [T, B] float32, 0 or 1 / (1 - rate). None if no trial drops paths."""
        if self.key is None:
            return None
        key = self._next_key(self.key)  # also when unused, so that later draws do not depend on the stack
        if self.drop_path is None:
            return None
        rate = self.drop_path[:, None]
        return (noise.uniform(key, batch) >= rate) / (1 - rate)

    def add_branch(self, x: Tensor, branch: Tensor, layer_scale: str) -> Tensor:
        """x + branch, both [T, B, N, D], through the layer scale "ls1" or "ls2" and a drop-path draw."""
        scale = self.weights.get(f"{layer_scale}.gamma")
        scale = None if scale is None else scale.view(-1, 1, 1, scale.shape[-1])
        if (alive := self.survival(x.shape[1])) is not None:
            alive = alive[..., None, None]
            scale = (alive if scale is None else alive * scale).to(x.dtype)
        return x + branch if scale is None else torch.addcmul(x, branch, scale)


class Tuner:
    """A PEFT method: its trainables, and hooks that by default leave the block as it is.

    Activations are [T, B, N, D]. In the last block, from the attention on, N is 1: the class token.
    """

    # Chooses the learning rates and epochs of a grid. A probe leaves the backbone alone.
    kind: ClassVar[Literal["peft", "full", "probe"]] = "peft"
    # The rank where a grid names none; None if the method has no rank to search. Trials of different ranks
    # share a stack by zero padding, so the padding must change no output and receive no gradient.
    rank: ClassVar[int | None] = None

    def init(self, backbone: Backbone, rank: int, rng: torch.Generator) -> Weights:
        """One trial's trainables.

        "blocks.3.NAME" reaches block 3 as NAME and "shared.NAME" reaches every block. One that is named
        like a frozen weight replaces it. Those with more than one axis get weight decay.
        """
        return {}

    def init_head(self, width: int, classes: int, rng: torch.Generator) -> Weights:
        return {"head.weight": torch.zeros(classes, width), "head.bias": torch.zeros(classes)}

    def enter(self, block: Block, x: Tensor) -> Tensor:
        """The tokens that go into the block; any beyond `block.arch.tokens` are removed after it."""
        return x

    def linear(self, block: Block, name: str, x: Tensor) -> Tensor:
        """The layer "attn.qkv", "attn.proj", "mlp.fc1" or "mlp.fc2"."""
        return block.linear(name, x)

    def beside_attention(self, block: Block, x: Tensor, normed: Tensor, out: Tensor) -> Tensor:
        """The residual stream after attention: `x` before it, `normed` its input, `out` after it."""
        return out

    def beside_mlp(self, block: Block, x: Tensor, normed: Tensor, out: Tensor) -> Tensor:
        return out

    def head(self, block: Block, features: Tensor) -> Tensor:
        """[T, B, D] -> [T, B, C], in float32."""
        return block.linear("head", features)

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
