"""Counter-based random numbers: a draw is a pure function of a key and a position.

No generator state exists, so a trial draws the same numbers alone or in a stack, on any device,
inside a CUDA graph and after a restart. Keys are int64 tensors that hold 32-bit values.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit values with full avalanche. No product leaves int64."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW
    return x ^ (x >> 15)


def fold(key: Tensor, value: Tensor | int) -> Tensor:
    """The child of `key` named `value`; the two broadcast."""
    # Without the inner mask, Inductor folds the product of an arange into its 32-bit index arithmetic.
    return _mix((_mix(key) + 0x61C88647 * ((value + 1) & _LOW)) & _LOW)


def bits(key: Tensor, count: int, first: int = 0) -> Tensor:
    """[...] keys -> [..., count] 32-bit values, from position `first` on."""
    return fold(key[..., None], torch.arange(first, first + count, device=key.device))


def uniform(key: Tensor, count: int, first: int = 0) -> Tensor:
    """[...] keys -> [..., count] float32 in [0, 1)."""
    return (bits(key, count, first) >> 8).float() / 2**24


class Mask(NamedTuple):
    """A [T, M, W] dropout mask in factored form.

    Element (t, i, j) is kept where the wrapping int32 product rows[t, i] * cols[t, j] reaches
    `threshold(p)`. The codes are random and odd, and multiplying by an odd number is a bijection, so the
    products within any row or column are independent and uniform. That costs one multiplication an element.
    """

    rows: Tensor  # [T, M] int32
    cols: Tensor  # [T, W] int32
    p: float


def draw_mask(key: Tensor, rows: int, cols: int, p: float, first: int = 0) -> Mask:
    """[..., T] keys -> masks that drop each of [T, rows, cols] elements with probability `p`."""
    codes = ((bits(key, rows + cols, first) | 1) - 2**31).int()
    return Mask(codes[..., :rows].contiguous(), codes[..., rows:].contiguous(), p)


def threshold(p: float) -> int:
    """The int32 that a share `p` of all values lie below."""
    return round(p * 2**32) - 2**31


def kept(mask: Mask, dtype: torch.dtype = torch.bool) -> Tensor:
    """The mask written out: [T, M, W] ones and zeros."""
    # Comparing in place stays in int32, which a CPU does five times as fast as making booleans.
    return (mask.rows[:, :, None] * mask.cols[:, None, :]).ge_(threshold(mask.p)).to(dtype)


def dropout(x: Tensor, mask: Mask | None) -> Tensor:
    """[T, M, W] with the dropped elements zeroed and the rest scaled up."""
    return x if mask is None else x * kept(mask, x.dtype) / (1 - mask.p)
