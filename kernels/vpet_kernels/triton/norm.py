"""LayerNorm with frozen weights: y = weight * z + bias, where z = (x - mean(x)) / deviation.

With g = weight * dy, the gradient of x is (g - mean(g) - z mean(g z)) / deviation. The same kernel adds that
to the gradient which comes down the residual stream.
"""

# A kernel's arguments take their types from each launch.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpet_kernels.dispatch import launching
from vpet_kernels.triton.tiles import dense, load_tile, load_vector, store_tile

TILE = {"values": 2048, "warps": 4}


@triton.jit
def _standardise(x, n, D: tl.constexpr, EPS: tl.constexpr):
    """z, and 1 / deviation."""
    centred = tl.where((n < D)[None, :], x - (tl.sum(x, 1) / D)[:, None], 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1) / D + EPS)[:, None]
    return centred * inverse, inverse


@triton.jit(do_not_specialize=["M"])
def _normalise(
    x, weight, bias, out, M, D: tl.constexpr, EPS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    first = tl.program_id(0).to(tl.int64) * BM
    i, n, rows = tl.arange(0, BM), tl.arange(0, BN), M - first
    z, _ = _standardise(load_tile(x + first * D, i, n, rows, D, D).to(tl.float32), n, D, EPS)
    y = z * load_vector(weight, n, D)
    if bias is not None:
        y += load_vector(bias, n, D)
    store_tile(out + first * D, i, n, rows, D, D, y)


@triton.jit(do_not_specialize=["M"])
def _norm_backward(
    x, weight, d_stream, d_out, dx, M, D: tl.constexpr, EPS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    first = tl.program_id(0).to(tl.int64) * BM
    i, n, rows = tl.arange(0, BM), tl.arange(0, BN), M - first
    tile = load_tile(x + first * D, i, n, rows, D, D).to(tl.float32)
    g = load_tile(d_out + first * D, i, n, rows, D, D).to(tl.float32) * load_vector(weight, n, D)
    total = load_tile(d_stream + first * D, i, n, rows, D, D).to(tl.float32)
    z, inverse = _standardise(tile, n, D, EPS)
    total += (g - (tl.sum(g, 1) / D)[:, None] - z * (tl.sum(g * z, 1) / D)[:, None]) * inverse
    store_tile(dx + first * D, i, n, rows, D, D, total)


def _launch(kernel: Any, eps: float, x: Tensor, *others: Tensor | None) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[-1]
    rows, padded = x.numel() // width, triton.next_power_of_2(width)
    block = max(1, TILE["values"] // padded)
    with launching(x):
        kernel[(triton.cdiv(rows, block),)](
            *map(dense, (x, *others)), out, M=rows, D=width, EPS=eps, BM=block, BN=padded,
            num_warps=TILE["warps"],
        )  # fmt: skip
    return out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return x, _launch(_normalise, eps, x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_stream: Tensor, d_out: Tensor) -> tuple[Tensor, None, None, None]:
        return _launch(_norm_backward, ctx.eps, *ctx.saved_tensors, d_stream, d_out), None, None, None


def fused(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """x, and its LayerNorm."""
    return _Norm.apply(x, weight, bias, eps)
