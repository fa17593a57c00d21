"""A frozen linear layer with a LoRA update for each trial: x W^T + bias + dropout(x) A^T B^T."""

import torch
from torch import Tensor

from vpet_kernels.cpu.packed import Packed
from vpet_kernels.dispatch import HAS_TRITON, use_triton
from vpet_kernels.linear import Linear, linear
from vpet_kernels.noise import Mask, kept

if HAS_TRITON:
    from vpet_kernels.triton.lora import fused


def reference(
    x: Tensor,  # [T, M, D]
    weight: Tensor,  # [O, D]
    bias: Tensor | None,  # [O]
    a: Tensor,  # [T, r, D]
    b: Tensor,  # [T, O, r]
    mask: Mask | None,  # [T, M, D]
    packed: Packed | None = None,
) -> Tensor:
    """`lora` in plain PyTorch."""
    # Dropout's scale goes on the rank-r tensor, which is a hundredth the size of x.
    low = linear(x, Linear(a)) if mask is None else linear(x * kept(mask, x.dtype), Linear(a)) / (1 - mask.p)
    # In this layout, MKL takes the gradient of `low` up to five times as fast.
    up = b.mT.contiguous() if x.dtype == torch.float32 else b.mT
    return linear(x, Linear(weight, bias, packed)).baddbmm_(low, up)


def lora(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    mask: Mask | None,
    packed: Packed | None = None,
) -> Tensor:
    """Runs the fastest version in use. The arguments are those of `reference`."""
    if use_triton(x.device):
        return fused(x, weight, bias, a, b, mask)
    return reference(x, weight, bias, a, b, mask, packed)
