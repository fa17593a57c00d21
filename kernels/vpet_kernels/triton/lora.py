"""LoRA with its rank-r product folded into the frozen one.

With u = dropout(x) a^T, the result is one product for cuBLAS, slightly deeper than the frozen one:

    x weight^T + u b^T + bias = [x | u | 1 | 0] [weight | b | bias | 0]^T

So the output, three times the size of x, is written once and never read back. The backward pass has to read
the output's gradient for db, and takes du in the same pass; its large product is the plain frozen one.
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
from vpet_kernels.noise import Mask, threshold
from vpet_kernels.triton import lowrank
from vpet_kernels.triton.lowrank import dense, dot, kept, load_tile, locate, stacked, store_tile

_ALIGN = tl.constexpr(64)  # widened rows start on 128 bytes and fill whole steps of cuBLAS's inner loop


@triton.jit
def _store_tail(wide, i, rows, low, last, D: tl.constexpr, RANK: tl.constexpr, WIDE: tl.constexpr):
    """Writes [low | last | 0] after the first D columns."""
    store_tile(wide + D, i, tl.arange(0, low.shape[1]), rows, RANK, WIDE, low)
    j = tl.arange(0, _ALIGN)
    store_tile(wide + (D + RANK), i, j, rows, WIDE - D - RANK, WIDE, tl.where(j == 0, last[:, None], 0.0))


@triton.jit(do_not_specialize=["M"])
def _widen_input(
    x, a, a_stride, row_codes, col_codes, wide, M,
    D: tl.constexpr, WIDE: tl.constexpr, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    RANK: tl.constexpr, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    trial, first, rows = locate(M, 0, BM)
    i, k = tl.arange(0, BM), tl.arange(0, R)
    wide += first * WIDE
    u = tl.zeros((R, BM), tl.float32)  # transposed, so that no two warps have to mask the same rows of x
    for start in tl.range(0, D, BN, num_stages=STAGES):
        n = start + tl.arange(0, BN)
        tile = load_tile(x + first * D, i, n, rows, D, D)
        store_tile(wide, i, n, rows, D, WIDE, tile)
        if row_codes is not None:
            keep = kept(row_codes + first, col_codes + trial * D, i, n, rows, D, THRESHOLD)
            tile = tl.where(keep, tile, tl.zeros_like(tile))
        u = dot(load_tile(a + trial * a_stride, k, n, RANK, D, D), tl.trans(tile), u)
    _store_tail(wide, i, rows, tl.trans(u) * GAIN, tl.full((BM,), 1.0, tl.float32), D, RANK, WIDE)


@triton.jit(do_not_specialize=["N"])
def _widen_weight(
    weight, b, b_stride, bias, wide, N,
    D: tl.constexpr, WIDE: tl.constexpr,
    RANK: tl.constexpr, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    trial, first, rows = locate(N, 0, BM)
    i, own = tl.arange(0, BM), first - trial * N
    wide += first * WIDE
    for start in tl.range(0, D, BN, num_stages=STAGES):
        n = start + tl.arange(0, BN)
        store_tile(wide, i, n, rows, D, WIDE, load_tile(weight + own * D, i, n, rows, D, D))
    last = tl.zeros((BM,), tl.float32)
    if bias is not None:
        last += tl.load(bias + own + i, i < rows, other=0.0).to(tl.float32)
    low = load_tile(b + trial * b_stride + own * RANK, i, tl.arange(0, R), rows, RANK, RANK)
    _store_tail(wide, i, rows, low, last, D, RANK, WIDE)


def _forward_outputs(x: Tensor, weight: Tensor, bias: Any, a: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    (trials, rows, width), step = x.shape, _ALIGN.value
    wide = (width + a.shape[1] + step) // step * step
    return x.new_empty(trials, rows, weight.shape[0]), x.new_empty(trials, rows, wide)


@torch.library.custom_op("vpet::lora", mutates_args=())
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor,
    row_codes: Tensor | None, col_codes: Tensor | None, p: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and the widened input: the only activation that the backward pass needs."""
    out, wide = _forward_outputs(x, weight, bias, a)
    (trials, rows, width), outputs, depth = x.shape, len(weight), wide.shape[2]
    wide_weight = x.new_empty(trials, outputs, depth)
    tiles = lowrank.tiling(x, a.shape[1])
    with launching(x):
        _widen_input[triton.cdiv(rows, tiles["BM"]), 1, trials](
            dense(x), *stacked(a), dense(row_codes), dense(col_codes), wide, M=rows,
            D=width, WIDE=depth, THRESHOLD=threshold(p), GAIN=1 / (1 - p), **tiles,
        )  # fmt: skip
        tiles["BM"] = 16  # few rows, and no product to feed
        _widen_weight[triton.cdiv(outputs, tiles["BM"]), 1, trials](
            dense(weight), *stacked(b), dense(bias), wide_weight, N=outputs, D=width, WIDE=depth, **tiles
        )
    return torch.bmm(wide, wide_weight.mT, out=out), wide


@torch.library.custom_op("vpet::lora_backward", mutates_args=())
def _backward(
    grad: Tensor, wide: Tensor, weight: Tensor, a: Tensor, b: Tensor,
    row_codes: Tensor | None, col_codes: Tensor | None, p: float, needs_dx: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """dx (empty unless needed) and the packed gradients of a and b."""
    (_, rank, width), grad, wide = a.shape, grad.contiguous(), wide.contiguous()
    x, u = wide[..., :width], wide[..., width : width + rank]
    dx = grad.new_empty(x.shape if needs_dx else 0)
    if needs_dx:
        torch.mm(grad.flatten(0, 1), weight, out=dx.flatten(0, 1))
    with launching(grad):
        return dx, lowrank.backward(
            grad, x, u, a, b, dx if needs_dx else None, p, adapter=False, codes=(row_codes, col_codes)
        )


@_backward.register_fake
def _(grad: Tensor, wide: Tensor, weight: Tensor, a: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return lowrank.fake_backward(grad, a, b, needs_dx=rest[-1], adapter=False)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    _, weight, _, a, b, row_codes, col_codes, ctx.p = inputs
    ctx.save_for_backward(output[1], weight, a, b, row_codes, col_codes)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    wide, weight, a, b, *codes = ctx.saved_tensors
    needs_dx = ctx.needs_input_grad[0]
    dx, packed = _backward(grad, wide, weight, a, b, *codes, ctx.p, needs_dx)
    da, db = packed.split(lowrank.gradient_sizes(a, b, biases=False), 1)
    return dx if needs_dx else None, None, None, da.view_as(a), db.view_as(b), None, None, None


_forward.register_fake(_forward_outputs)
_forward.register_autograd(_gradients, setup_context=_save)


def fused(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, mask: Mask | None) -> Tensor:
    """x weight^T + bias + dropout(x) a^T b^T, for frozen `weight` and `bias`."""
    if a.shape[1] > lowrank.MAX_RANK:
        from vpet_kernels.lora import reference

        return reference(x, weight, bias, a, b, mask)
    return _forward(x, weight, bias, a, b, *(mask or (None, None, 0.0)))[0]
