"""Matrix products over a stack of trials, with weights that are shared or each trial's own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Packed = tuple[Tensor, Tensor]


class Linear(NamedTuple):
    weight: Tensor  # [O, I] if frozen, else [T, O, I]
    bias: Tensor | None = None  # [O] if frozen, else [T, O]
    packed: Packed | None = None  # of a frozen weight, from `pack`


def pack(weight: Tensor) -> Packed | None:
    """A frozen weight and its transpose in oneDNN's layout, or None where that does not apply.

    An ordinary CPU product reorders its weight on every call, which costs a fifth of its time.
    """
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return None
    if weight.dtype != torch.float32 and not (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        return None
    reorder = torch.ops.mkldnn._reorder_linear_weight
    return reorder(weight, 4096), reorder(weight.T.contiguous(), 4096)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, packed: Packed) -> Tensor:
        ctx.transposed = packed[1]
        return _product(x, packed[0], bias).detach()  # as a view, it could not be added to in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x_needs, bias_needs, _ = ctx.needs_input_grad
        grad_x = _product(grad.contiguous(), ctx.transposed, None) if x_needs else None
        return grad_x, grad.flatten(0, -2).sum(0) if bias_needs else None, None


def linear(x: Tensor, layer: Linear) -> Tensor:
    """[T, ..., I] -> [T, ..., O]."""
    weight, bias, packed = layer
    if len(x) == 1:  # a stack of one needs no batched product and no separate pass for its bias
        weight = weight.squeeze(0) if weight.ndim == 3 else weight
        bias = bias.squeeze(0) if bias is not None and bias.ndim == 2 else bias
    shared_bias = bias if bias is not None and bias.ndim == 1 and weight.ndim == 2 else None
    if weight.ndim == 3:
        y = (x.flatten(1, -2) @ weight.mT).unflatten(1, x.shape[1:-1])
    elif packed is not None:
        y = _PackedProduct.apply(x.contiguous(), shared_bias, packed)
    else:
        y = F.linear(x, weight, shared_bias)
    return y if bias is None or shared_bias is not None else y + per_trial(bias, y.ndim)


def per_trial(vector: Tensor, ndim: int) -> Tensor:
    """A shared [D] or stacked [T, D] vector, shaped to broadcast over a [T, ..., D] tensor of `ndim` axes."""
    return vector.view(-1, *[1] * (ndim - 2), vector.shape[-1])
