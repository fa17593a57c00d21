"""Expected mutual information: a program sums one row's terms for a block of columns, in registers."""

import triton
import triton.language as tl
from torch import Tensor

from vpet_kernels.dispatch import launching
from vpet_kernels.expected_mi import log_factorials

_BLOCK_K, _BLOCK_N = 32, 16


@triton.jit
def _sum_terms(
    row_sums: tl.tensor, col_sums: tl.tensor, lf: tl.tensor, partial: tl.tensor,
    total: int, rows: int, cols: int, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)  # into the flattened [T, R]
    col = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    a = tl.load(row_sums + row)
    sizes = tl.load(col_sums + row // rows * cols + col, col < cols, other=0)
    last = tl.minimum(a, tl.max(sizes))
    b = sizes[:, None]
    margins = tl.load(lf + a) + tl.load(lf + total - a) - tl.load(lf + total)
    margins = margins + tl.load(lf + b) + tl.load(lf + total - b)  # [BLOCK_K, 1]
    log_chance = tl.log(tl.maximum(a * b, 1).to(tl.float64) / total)  # log(a b / N)

    terms = tl.zeros((BLOCK_K, BLOCK_N), tl.float64)
    done = tl.zeros_like(last)
    while done < last:
        n = done + 1 + tl.arange(0, BLOCK_N)[None, :]
        neither = total - a - b + n
        live = (n <= a) & (n <= b) & (neither >= 0)
        cells = tl.load(lf + n, n <= a, other=0) + tl.load(lf + a - n, n <= a, other=0)
        cells = cells + tl.load(lf + b - n, live, other=0) + tl.load(lf + neither, live, other=0)
        p = tl.exp(tl.where(live, margins - cells, -float("inf")))
        overlap = n.to(tl.float64)
        terms += p * overlap * (tl.log(overlap) - log_chance)
        done += BLOCK_N
    tl.store(partial + row * tl.num_programs(1) + tl.program_id(1), tl.sum(terms))


def fused(row_sums: Tensor, col_sums: Tensor, total: int) -> Tensor:
    """`vpet_kernels.expected_mi.expected_mi` in Triton."""
    (trials, rows), cols = row_sums.shape, col_sums.shape[1]
    lf = log_factorials(total, row_sums.device)
    partial = lf.new_empty(trials * rows, triton.cdiv(cols, _BLOCK_K))
    with launching(row_sums):
        _sum_terms[tuple(partial.shape)](
            row_sums.contiguous(), col_sums.contiguous(), lf, partial, total, rows, cols,
            BLOCK_K=_BLOCK_K, BLOCK_N=_BLOCK_N,
        )  # fmt: skip
    return partial.view(trials, -1).sum(1) / total
