"""A bottleneck adapter for each trial, added to a branch: base + scales * up(dropout(relu(down(x))))."""

import torch
from torch import Tensor

from vpet_kernels.dispatch import HAS_TRITON, use_triton
from vpet_kernels.linear import Linear, linear
from vpet_kernels.noise import Mask, dropout

if HAS_TRITON:
    from vpet_kernels.triton.adapter import fused


def reference(
    x: Tensor,  # [T, M, D]
    base: Tensor,  # [T, M, D]
    down: Tensor,  # [T, r, D]
    down_bias: Tensor,  # [T, r]
    up: Tensor,  # [T, D, r]
    up_bias: Tensor,  # [T, D]
    row_scale: Tensor | None,  # [T, M]
    col_scale: Tensor | None,  # [D]
    mask: Mask | None,  # [T, M, r]
) -> Tensor:
    """`adapter` in plain PyTorch."""
    hidden = dropout(linear(x, Linear(down, down_bias)).relu(), mask)
    # With the bias as one more hidden unit, both scales go on small tensors and one product does the rest.
    hidden = torch.cat([hidden, torch.ones_like(hidden[..., :1])], -1)
    weight = torch.cat([up.mT, up_bias[:, None]], 1)
    if row_scale is not None:
        hidden = (hidden * row_scale[..., None]).to(x.dtype)
    if col_scale is not None:
        weight = weight * col_scale
    return torch.baddbmm(base, hidden, weight)


def adapter(
    x: Tensor,
    base: Tensor,
    down: Tensor,
    down_bias: Tensor,
    up: Tensor,
    up_bias: Tensor,
    row_scale: Tensor | None,
    col_scale: Tensor | None,
    mask: Mask | None,
) -> Tensor:
    """Runs the fastest version in use. The arguments are those of `reference`."""
    run = fused if use_triton(x.device) else reference
    return run(x, base, down, down_bias, up, up_bias, row_scale, col_scale, mask)
