"""AdaptFormer's branch in one kernel, which reads x and base once and writes the result once.

A program takes BM whole rows down to rank r and up again. It also stores that rank-r activation, which is
positive exactly where both the ReLU and the dropout let a gradient through.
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


@triton.jit(do_not_specialize=["M"])
def _adapt(
    x, base, down, down_stride, down_bias, down_bias_stride, up, up_stride, up_bias, up_bias_stride,
    row_scale, col_scale, row_codes, col_codes, out, hidden, M,
    D: tl.constexpr, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    RANK: tl.constexpr, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    trial, first, rows = locate(M, 0, BM)
    i, k = tl.arange(0, BM), tl.arange(0, R)

    pre = tl.zeros((BM, R), tl.float32)
    for start in tl.range(0, D, BN, num_stages=STAGES):
        n = start + tl.arange(0, BN)
        w = load_tile(down + trial * down_stride, k, n, RANK, D, D)
        pre = dot(load_tile(x + first * D, i, n, rows, D, D), tl.trans(w), pre)
    pre += tl.load(down_bias + trial * down_bias_stride + k, k < RANK, other=0.0).to(tl.float32)[None, :]
    h = tl.where(pre < 0, 0.0, pre * GAIN)  # unlike tl.maximum, this keeps a diverged trial's NaN
    if row_codes is not None:
        h = tl.where(kept(row_codes + first, col_codes + trial * RANK, i, k, rows, RANK, THRESHOLD), h, 0.0)
    h = h.to(hidden.dtype.element_ty)
    store_tile(hidden + first * RANK, i, k, rows, RANK, RANK, h)

    if row_scale is not None:
        by_row = tl.load(row_scale + first + i, i < rows, other=0.0)
    for start in tl.range(0, D, BN, num_stages=STAGES):
        n = start + tl.arange(0, BN)
        y = dot(h, tl.trans(load_tile(up + trial * up_stride, n, k, D, RANK, RANK)), None)
        y += tl.load(up_bias + trial * up_bias_stride + n, n < D, other=0.0).to(tl.float32)[None, :]
        if row_scale is not None:
            y *= by_row[:, None]
        if col_scale is not None:
            y *= tl.load(col_scale + n, n < D, other=0.0).to(tl.float32)[None, :]
        y += load_tile(base + first * D, i, n, rows, D, D).to(tl.float32)
        store_tile(out + first * D, i, n, rows, D, D, y)


def _forward_outputs(x: Tensor, base: Tensor, down: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return base.new_empty(base.shape), x.new_empty(*x.shape[:2], down.shape[1])


@torch.library.custom_op("vpet::adapter", mutates_args=())
def _forward(
    x: Tensor, base: Tensor, down: Tensor, down_bias: Tensor, up: Tensor, up_bias: Tensor,
    row_scale: Tensor | None, col_scale: Tensor | None,
    row_codes: Tensor | None, col_codes: Tensor | None, p: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and the rank-r activation after dropout."""
    out, hidden = _forward_outputs(x, base, down)
    trials, rows, width = x.shape
    tiles = lowrank.tiling(x, down.shape[1])
    with launching(x):
        _adapt[triton.cdiv(rows, tiles["BM"]), 1, trials](
            dense(x), dense(base), *stacked(down), *stacked(down_bias), *stacked(up), *stacked(up_bias),
            *map(dense, (row_scale, col_scale, row_codes, col_codes)), out, hidden, M=rows,
            D=width, THRESHOLD=threshold(p), GAIN=1 / (1 - p), **tiles,
        )  # fmt: skip
    return out, hidden


@torch.library.custom_op("vpet::adapter_backward", mutates_args=())
def _backward(
    grad: Tensor, x: Tensor, hidden: Tensor, down: Tensor, up: Tensor,
    row_scale: Tensor | None, col_scale: Tensor | None, p: float, needs_dx: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """dx (empty unless needed) and the packed gradients of the four trainables."""
    dx = grad.new_empty(x.shape if needs_dx else 0)
    with launching(grad):
        return dx, lowrank.backward(
            grad.contiguous(), x.contiguous(), hidden.contiguous(), down, up, dx if needs_dx else None, p,
            adapter=True, scales=(row_scale, col_scale),
        )  # fmt: skip


@_backward.register_fake
def _(grad: Tensor, x: Tensor, hidden: Tensor, down: Tensor, up: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return lowrank.fake_backward(grad, down, up, needs_dx=rest[-1], adapter=True)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, _, down, _, up, _, row_scale, col_scale, _, _, ctx.p = inputs
    ctx.save_for_backward(x, output[1], down, up, row_scale, col_scale)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    x, hidden, down, up, *scales = ctx.saved_tensors
    needs_dx = ctx.needs_input_grad[0]
    dx, packed = _backward(grad, x, hidden, down, up, *scales, ctx.p, needs_dx)
    d_down, d_up, d_up_bias, d_down_bias = packed.split(lowrank.gradient_sizes(down, up, biases=True), 1)
    trainables = d_down.view_as(down), d_down_bias, d_up.view_as(up), d_up_bias
    return dx if needs_dx else None, grad, *trainables, None, None, None, None, None


_forward.register_fake(_forward_outputs)
_forward.register_autograd(_gradients, setup_context=_save)


def fused(
    x: Tensor, base: Tensor, down: Tensor, down_bias: Tensor, up: Tensor, up_bias: Tensor,
    row_scale: Tensor | None, col_scale: Tensor | None, mask: Mask | None,
) -> Tensor:  # fmt: skip
    """base + scales x (dropout(relu(x down^T + down_bias)) up^T + up_bias)."""
    if down.shape[1] > lowrank.MAX_RANK:
        from vpet_kernels.adapter import reference

        return reference(x, base, down, down_bias, up, up_bias, row_scale, col_scale, mask)
    codes = mask or (None, None, 0.0)
    return _forward(x, base, down, down_bias, up, up_bias, row_scale, col_scale, *codes)[0]
