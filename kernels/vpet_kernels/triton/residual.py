"""x + scale * branch, where the scale is the same for all tokens of an image."""

# A kernel's arguments take their types from each launch.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpet_kernels.dispatch import launching
from vpet_kernels.triton.tiles import dense

_BLOCK = 2048


@triton.jit
def _scale_and_add(
    x, branch, scale, out, IMAGE_STRIDE: tl.constexpr, PER_COLUMN: tl.constexpr,
    SIZE: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """An image has SIZE values."""
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    image, i = (
        (tl.program_id(0) // blocks).to(tl.int64),
        tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK),
    )
    scale += image * IMAGE_STRIDE
    factor = tl.load(scale + i % D) if PER_COLUMN else tl.load(scale)
    total = tl.load(branch + image * SIZE + i, i < SIZE).to(tl.float32) * factor.to(tl.float32)
    if x is not None:
        total += tl.load(x + image * SIZE + i, i < SIZE).to(tl.float32)
    tl.store(out + image * SIZE + i, total.to(out.dtype.element_ty), i < SIZE)


def _launch(x: Tensor | None, branch: Tensor, scale: Tensor) -> Tensor:
    (trials, batch, tokens, width), out = branch.shape, branch.new_empty(branch.shape)
    scale = scale.contiguous().expand(trials, batch, 1, -1).flatten(0, 2)
    with launching(branch):
        _scale_and_add[(trials * batch * triton.cdiv(tokens * width, _BLOCK),)](
            dense(x), dense(branch), scale, out, IMAGE_STRIDE=scale.stride(0), PER_COLUMN=scale.shape[1] > 1,
            SIZE=tokens * width, D=width, BLOCK=_BLOCK,
        )  # fmt: skip
    return out


class _Residual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(scale)
        return _launch(x, branch, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, _launch(None, grad, *ctx.saved_tensors), None


def fused(x: Tensor, branch: Tensor, scale: Tensor) -> Tensor:
    """x + scale * branch, for a frozen `scale`."""
    return _Residual.apply(x, branch, scale)
