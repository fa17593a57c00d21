"""One transformer block as a PEFT method sees it: its weights, its random draws and its residual sums."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vpet_fast.encoders.architecture import Weights
from vpet_kernels import noise
from vpet_kernels.cpu.packed import Packed
from vpet_kernels.dispatch import may_branch
from vpet_kernels.linear import Linear, linear

DROPOUT = 0.1
_DRAW = 2**22  # positions of a key's stream between draws


def _survival(key: Tensor, rate: Tensor, batch: int, first: int) -> Tensor:
    """[..., T] keys and rates -> [..., T, batch] factors, each 0 or 1 / (1 - rate)."""
    return (noise.uniform(key, batch, first) >= rate[..., None]) / (1 - rate[..., None])


class SharedDraws:
    """Makes a draw for every block when the first one asks for it, in the operations that one would take.

    Each block gets the numbers that it would draw alone. Compiled blocks do draw alone, which fuses.
    """

    def __init__(self, keys: Tensor, drop_path: Tensor | None) -> None:
        """Both are [depth, T]."""
        self.masks = cache(partial(noise.draw_mask, keys))
        self.survival = cache(partial(_survival, keys, drop_path))  # type: ignore[arg-type]


@dataclass
class Block:
    """The state of one pass through a block. Tuners read its weights and draw their masks from it."""

    arch: Any  # the backbone's Architecture
    # Frozen weights under timm's names ("attn.qkv.weight"), and a stack's trainables with a leading T.
    weights: Weights
    packed: dict[str, Packed]
    key: Tensor | None = None  # [T] random keys for this step and block; None at inference
    drop_path: Tensor | None = None  # [T] rates
    class_only: bool = False  # whether only the class token is needed after the attention
    shared: tuple[SharedDraws, int] | None = None  # the pass's draws, and this block's place in them
    # Masks and drop paths are counted apart, so that a trial's masks do not depend on its stack's drop paths.
    masks: int = 0
    paths: int = 0
    present: Tensor | None = None  # [B] bool, while a branch runs on only some of the images

    def start(self, dtype: torch.dtype) -> "Block":
        """A copy for one pass, with the trainables in the activations' type and nothing drawn yet."""
        weights = {name: w if w.dtype == dtype else w.to(dtype) for name, w in self.weights.items()}
        return Block(self.arch, weights, self.packed, self.key, self.drop_path, self.class_only, self.shared)

    def __getitem__(self, name: str) -> Tensor:
        return self.weights[name]

    def layer(self, name: str) -> Linear:
        """The weight and bias of a layer such as "attn.qkv"."""
        return Linear(self[f"{name}.weight"], self.weights.get(f"{name}.bias"), self.packed.get(name))

    def linear(self, name: str, x: Tensor) -> Tensor:
        """Applies that layer to a [T, ..., I] tensor."""
        return linear(x, self.layer(name))

    def layer_scale(self, name: str) -> Tensor | None:
        """The block's layer scale "ls1" or "ls2", under either of timm's names, if it has one."""
        return self.weights.get(f"{name}.gamma", self.weights.get(f"gamma_{name[-1]}"))

    def _whole(self, rows: int) -> tuple[int, Tensor | slice]:
        """How many rows there would be with every image present, and which of those these are."""
        if self.present is None:
            return rows, slice(None)
        chosen = self.present.repeat_interleave(rows // int(self.present.sum()))
        return len(chosen), chosen

    def mask(self, rows: int, columns: int, p: float = DROPOUT) -> noise.Mask | None:
        """A fresh dropout mask for a [T, rows, columns] tensor, or None at inference."""
        if self.key is None:
            return None
        rows, chosen = self._whole(rows)
        first = 2 * self.masks * _DRAW
        self.masks += 1
        if self.shared is None:
            mask = noise.draw_mask(self.key, rows, columns, p, first)
        else:
            draws, i = self.shared
            every = draws.masks(rows, columns, p, first)
            mask = noise.Mask(every.rows[i], every.cols[i], p)
        return mask._replace(rows=mask.rows[:, chosen])

    def dropout(self, x: Tensor, p: float = DROPOUT) -> Tensor:
        """Applies dropout to any [T, ..., W] tensor, with a fresh mask at each call."""
        rows = x.reshape(len(x), -1, x.shape[-1])
        return noise.dropout(rows, self.mask(rows.shape[1], rows.shape[2], p)).view(x.shape)

    def survival(self, batch: int) -> Tensor | None:
        """A fresh drop-path draw: [T, B] float32, 0 or 1 / (1 - rate). None if no trial drops paths."""
        if self.key is None or self.drop_path is None:
            return None
        (batch, chosen), first = self._whole(batch), (2 * self.paths + 1) * _DRAW
        self.paths += 1
        if self.shared is None:
            return _survival(self.key, self.drop_path, batch, first)[:, chosen]
        draws, i = self.shared
        return draws.survival(batch, first)[i][:, chosen]

    def _scale(self, layer_scale: str, alive: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        scale = self.layer_scale(layer_scale)
        scale = None if scale is None else scale.view(-1, 1, 1, scale.shape[-1])
        if alive is None:
            return scale
        return (alive[..., None, None] if scale is None else alive[..., None, None] * scale).to(dtype)

    def add_branch(self, x: Tensor, branch: Tensor, layer_scale: str) -> Tensor:
        """x + branch, both [T, B, N, D], through the layer scale "ls1" or "ls2" and a drop-path draw."""
        return _add(x, branch, self._scale(layer_scale, self.survival(x.shape[1]), x.dtype))

    def run_branch(
        self, x: Tensor, layers: Callable[[Tensor], Tensor], inputs: Tensor, layer_scale: str
    ) -> Tensor:
        """Adds `layers(inputs)` as `add_branch` would. A CPU skips the images whose path is dropped."""
        alive = self.survival(x.shape[1])
        scale = self._scale(layer_scale, alive, x.dtype)
        if alive is not None and scale is not None and may_branch(x):
            present = alive.any(0)
            if 0 < len(images := present.nonzero()[:, 0]) < len(present):
                self.present = present
                branch = layers(inputs.index_select(1, images))
                self.present = None
                return x.index_add(1, images, branch * scale[:, images])
        return _add(x, layers(inputs), scale)


def _add(x: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    return x + branch if scale is None else torch.addcmul(x, branch, scale)
