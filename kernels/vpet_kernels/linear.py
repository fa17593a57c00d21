"""Matrix products over a stack of trials, with weights that are shared or each trial's own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_kernels.cpu.packed import Packed
from vpet_kernels.dispatch import may_branch


class Linear(NamedTuple):
    """A linear layer that is frozen and shared by the stack, or that each trial trains."""

    weight: Tensor  # [O, I] if frozen, else [T, O, I]
    bias: Tensor | None = None  # [O] if frozen, else [T, O]
    packed: Packed | None = None  # a frozen weight's CPU layouts, from `pack`


class _OneByOne(torch.autograd.Function):
    """x weight^T for heads on a CPU. A batched product's last bits would depend on the size of the stack."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _products(weight, x.mT).mT.contiguous()  # the faster way round for few rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        return _products(grad, weight) if ctx.needs_input_grad[0] else None, _products(grad.mT, x)


def _products(left: Tensor, right: Tensor) -> Tensor:
    out = left.new_empty(*left.shape[:2], right.shape[2])
    for t in range(len(out)):
        torch.mm(left[t], right[t], out=out[t])
    return out


def linear(x: Tensor, layer: Linear) -> Tensor:
    """[T, ..., I] -> [T, ..., O]."""
    weight, bias, packed = layer
    if x.dtype == torch.float32 and x.ndim == weight.ndim == 3 and may_branch(x):
        y = _OneByOne.apply(x, weight)
        return y if bias is None else y + per_trial(bias, 3)
    if len(x) == 1:  # a stack of one needs no batched product and no separate pass for its bias
        weight = weight.squeeze(0) if weight.ndim == 3 else weight
        bias = bias.squeeze(0) if bias is not None and bias.ndim == 2 else bias
    shared_bias = bias if bias is not None and bias.ndim == 1 and weight.ndim == 2 else None
    if weight.ndim == 3:
        y = (x.flatten(1, -2) @ weight.mT).unflatten(1, x.shape[1:-1])
    elif packed is not None:
        y = packed(x, shared_bias)
    else:
        y = F.linear(x, weight, shared_bias)
    return y if bias is None or shared_bias is not None else y + per_trial(bias, y.ndim)


def per_trial(vector: Tensor, ndim: int) -> Tensor:
    """A shared [D] or stacked [T, D] vector, shaped to broadcast over a [T, ..., D] tensor of `ndim` axes."""
    return vector.view(-1, *[1] * (ndim - 2), vector.shape[-1])
