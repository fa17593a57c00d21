"""Contingency tables of two labellings, for a stack of trials."""

import torch
from torch import Tensor

from vpet_kernels import dispatch


def reference(first: Tensor, second: Tensor, rows: int, cols: int) -> Tensor:
    """`contingency` in plain PyTorch."""
    trials = len(first)
    cells = (torch.arange(trials, device=first.device)[:, None] * rows + first) * cols + second
    return cells.flatten().bincount(minlength=trials * rows * cols).view(trials, rows, cols)


def contingency(first: Tensor, second: Tensor, rows: int, cols: int) -> Tensor:
    """[T, N] integer labels in [0, rows) and in [0, cols) -> [T, rows, cols] int64 counts of each pair."""
    if dispatch.use_triton(first.device):
        from vpet_kernels.triton.contingency import fused

        return fused(first, second, rows, cols)
    return reference(first, second, rows, cols)
