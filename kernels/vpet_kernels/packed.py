"""A frozen linear layer on a CPU, with its weight laid out once for oneDNN.

An ordinary product reorders its weight on every call, which costs a fifth of its time.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

_ROWS = 4096  # of a typical input; a hint for the layout
_LEVELS = 63  # on each side of zero, of a gradient


def _product(weight: Tensor) -> Callable[..., Tensor]:
    """x, bias -> x weight^T + bias."""
    laid_out = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _ROWS)
    return lambda x, bias=None: torch.ops.mkldnn._linear_pointwise(x, laid_out, bias, "none", [], "")


def _integer_product(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """bf16 x -> about x weight^T, in 8-bit integers at twice bf16's rate. Each row has its own scale."""
    steps = (weight.float().abs().amax(1) / 127).clamp(min=1e-30)
    laid_out = torch.ops.onednn.qlinear_prepack(
        (weight / steps[:, None]).round().to(torch.int8).contiguous(), [_ROWS, weight.shape[1]]
    )
    offsets = torch.zeros(len(weight), dtype=torch.int64)
    middle, levels = weight.new_full(weight.shape[1:], 192), weight.new_tensor(_LEVELS)

    def product(x: Tensor) -> Tensor:
        # Magnitudes are ordered as their bits are, and integers compare eight times as fast.
        scratch = x.abs()
        largest = scratch.view(torch.int16).amax(-1, keepdim=True).view(x.dtype).clamp_(min=1e-30)
        # From 128 to 255 a bf16 is a whole number, 128 plus its low byte. So one pass scales and rounds.
        codes = torch.addcmul(middle, x, levels / largest, out=scratch).view(torch.int16).to(torch.uint8)
        y = torch.ops.onednn.qlinear_pointwise(
            codes, 1 / _LEVELS, 192 - 128, laid_out, steps, offsets, None, 1.0, 0, x.dtype, "none", [], ""
        )
        return y.mul_(largest)

    return product


class Packed:
    """Each layout is made when first needed, so inference pays for no backward pass."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    @cached_property
    def forward(self) -> Callable[..., Tensor]:
        return _product(self.weight)

    @cached_property
    def backward(self) -> Callable[[Tensor], Tensor]:
        """In bf16 the forward pass has already blurred the gradient by more than integers do."""
        integers = self.weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        return (_integer_product if integers else _product)(self.weight.T)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return _Product.apply(x.contiguous(), bias, self)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, packed: Packed) -> Tensor:
        ctx.packed = packed
        return packed.forward(x, bias).detach()  # as a view, it could not be added to in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x_needs, bias_needs, _ = ctx.needs_input_grad
        grad_x = ctx.packed.backward(grad.contiguous()) if x_needs else None
        return grad_x, grad.flatten(0, -2).sum(0) if bias_needs else None, None


def pack(weight: Tensor) -> Packed | None:
    """None on other devices, and for types that oneDNN cannot multiply here."""
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return None
    bf16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return Packed(weight) if bf16 or weight.dtype == torch.float32 else None
