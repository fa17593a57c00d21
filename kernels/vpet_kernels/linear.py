"""Matrix products over a stack of trials, with weights that are shared or each trial's own."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_kernels.packed import Packed


class Linear(NamedTuple):
    weight: Tensor  # [O, I] if frozen, else [T, O, I]
    bias: Tensor | None = None  # [O] if frozen, else [T, O]
    packed: Packed | None = None  # of a frozen weight, from `pack`


def linear(x: Tensor, layer: Linear) -> Tensor:
    """[T, ..., I] -> [T, ..., O]."""
    weight, bias, packed = layer
    if x.is_cpu and len(x) > 1 and x.ndim == weight.ndim == 3 and bias is not None and bias.ndim == 2:
        # Probes go one by one: a batched product's last bits would depend on the size of the stack.
        return torch.stack(list(map(F.linear, x, weight, bias)))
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
