"""A frozen MLP on a CPU. Its backward pass goes from one integer product to the next in one compiled loop."""

from typing import Any

import torch
from torch import Tensor

from vpet_kernels.linear import Linear
from vpet_kernels.rounding import Activation, round_compiled


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Linear, activation: Activation, second: Linear) -> Tensor:
        assert first.packed and second.packed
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
    """Whether `frozen_mlp` takes this layer."""
    return layer.packed is not None and layer.packed.compiled and (layer.bias is None or layer.bias.ndim == 1)


def frozen_mlp(x: Tensor, first: Linear, activation: Activation, second: Linear) -> Tensor:
    """[..., D] -> the same."""
    return _Frozen.apply(x.flatten(0, -2).contiguous(), first, activation, second).view(x.shape)
