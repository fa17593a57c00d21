"""Contingency tables in one pass. Integer additions commute, so the atomics are deterministic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpet_kernels.dispatch import launching

_BLOCK = 512


@triton.jit
def _count(
    first: tl.tensor, second: tl.tensor, table: tl.tensor, total: int, n: int, rows: int, cols: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)  # into the flattened [T, N]
    live = point < total
    row = tl.load(first + point, live, other=0)
    col = tl.load(second + point, live, other=0)
    cell = (point // n * rows + row) * cols + col
    tl.atomic_add(table + cell, tl.full((BLOCK,), 1, tl.int64), live, sem="relaxed")


def fused(first: Tensor, second: Tensor, rows: int, cols: int) -> Tensor:
    """`vpet_kernels.contingency.contingency` in Triton."""
    trials, n = first.shape
    table = first.new_zeros((trials, rows, cols), dtype=torch.int64)
    with launching(first):
        _count[(triton.cdiv(trials * n, _BLOCK),)](
            first.contiguous(), second.contiguous(), table, total=trials * n, n=n, rows=rows, cols=cols,
            BLOCK=_BLOCK,
        )  # fmt: skip
    return table
