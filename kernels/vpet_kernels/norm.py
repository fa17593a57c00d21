"""LayerNorm of the residual stream, which goes on beside it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_kernels.dispatch import HAS_TRITON, use_triton

if HAS_TRITON:
    from vpet_kernels.triton.norm import fused


def reference(
    x: Tensor,  # [..., D]
    weight: Tensor,  # [D], frozen
    bias: Tensor | None,  # [D], frozen
    eps: float,
) -> tuple[Tensor, Tensor]:
    """`norm` in plain PyTorch."""
    return x, F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """x and its LayerNorm. If the caller goes on with the x returned, one kernel sums both gradients."""
    run = fused if use_triton(x.device) and not torch.compiler.is_compiling() else reference
    return run(x, weight, bias, eps)
