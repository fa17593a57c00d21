"""A branch added to the residual stream, through a layer scale or a drop-path draw."""

import torch
from torch import Tensor

from vpet_kernels.dispatch import HAS_TRITON, use_triton

if HAS_TRITON:
    from vpet_kernels.triton.residual import fused


def reference(
    x: Tensor,  # [T, B, N, D]
    branch: Tensor,  # [T, B, N, D]
    scale: Tensor | None,  # broadcasts to [T, B, 1, D]
) -> Tensor:
    """`residual` in plain PyTorch."""
    return x + branch if scale is None else torch.addcmul(x, branch, scale)


def residual(x: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    """x + scale * branch. PyTorch is as fast without a scale, and when it compiles."""
    if scale is None or scale.requires_grad or x.shape != branch.shape or torch.compiler.is_compiling():
        return reference(x, branch, scale)
    return (fused if use_triton(x.device) else reference)(x, branch, scale)
