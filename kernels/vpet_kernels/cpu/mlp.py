"""A frozen MLP on a CPU.

At inference the first product applies the GELU. Backward, one compiled loop joins the two integer products.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_kernels.cpu.quantized import AnyInput, StandardInput
from vpet_kernels.cpu.rounding import Activation, round_compiled
from vpet_kernels.linear import Linear


class _Frozen(torch.autograd.Function):
    """second(activation(first(x))) under autograd. Only x gets a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Linear, activation: Activation, second: Linear) -> Tensor:
        assert first.packed and second.packed
        if isinstance(first.packed, StandardInput) and isinstance(second.packed, AnyInput):
            return first.packed.mlp(x, first.bias, activation, second.packed, second.bias)
        if activation is F.gelu and not x.requires_grad:
            return second.packed.forward(first.packed.forward(x, first.bias, "gelu"), second.bias)
        hidden = first.packed.forward(x, first.bias)
        ctx.parts = first.packed, activation, second.packed
        ctx.save_for_backward(hidden)
        return second.packed.forward(activation(hidden), second.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        # Every step is linear in a row of the gradient, so the rows' scales can wait until the narrow end.
        first, activation, second = ctx.parts
        outer = round_compiled(grad.contiguous())
        inner = round_compiled(second.integers(outer), activation, *ctx.saved_tensors)
        return first.integers(inner).mul_(outer.largest * inner.largest), None, None, None


def is_fused(layer: Linear) -> bool:
    """True if `frozen_mlp` takes this layer: it is frozen, and compiled if there will be a backward pass."""
    _, bias, packed = layer
    if packed is None or (bias is not None and bias.ndim > 1):
        return False
    return packed.compiled or not torch.is_grad_enabled()


def frozen_mlp(x: Tensor, first: Linear, activation: Activation, second: Linear) -> Tensor:
    """second(activation(first(x))) for [..., D] inputs, if both layers pass `is_fused`."""
    return _Frozen.apply(x.flatten(0, -2).contiguous(), first, activation, second).view(x.shape)
