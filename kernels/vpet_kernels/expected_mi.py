"""The mutual information that two labellings share by chance (Vinh, Epps and Bailey 2010).

Under random pairing of N points, the overlap n of groups of sizes a and b is hypergeometric:

    P(n) = a! b! (N - a)! (N - b)! / (N! n! (a - n)! (b - n)! (N - a - b + n)!)
    E[MI] = sum over pairs of groups and max(1, a + b - N) <= n <= min(a, b) of P(n) n/N log(N n / (a b))

log N! is about 150,000 at N = 17,000 and cancels to a few units, hence float64.
"""

import torch
from torch import Tensor

from vpet_kernels import dispatch


def log_factorials(total: int, device: torch.device) -> Tensor:
    """log 0!, ..., log total!"""
    return torch.arange(1, total + 2, dtype=torch.float64, device=device).lgamma()


def reference(row_sums: Tensor, col_sums: Tensor, total: int) -> Tensor:
    """`expected_mi` in plain PyTorch."""
    # Groups of equal size contribute equally, and N points allow fewer than sqrt(2 N) distinct sizes.
    lf = log_factorials(total, row_sums.device)
    result = lf.new_zeros(len(row_sums))
    for trial, (rows, cols) in enumerate(zip(row_sums, col_sums, strict=True)):
        b, b_repeats = (x[:, None] for x in cols[cols > 0].unique(return_counts=True))  # [sizes, 1]
        largest = int(b[-1])
        for a, a_repeats in torch.stack(rows[rows > 0].unique(return_counts=True), 1).tolist():
            n = torch.arange(1, min(a, largest) + 1, device=lf.device)
            only_b, neither = b - n, total - a - b + n  # [sizes, overlaps]
            log_p = lf[a] + lf[total - a] - lf[total] + lf[b] + lf[total - b]
            log_p = log_p - lf[n] - lf[a - n] - lf[only_b.clamp(min=0)] - lf[neither.clamp(0, total)]
            terms = log_p.exp() * n * (n.double() * total / (a * b)).log()
            result[trial] += a_repeats * (b_repeats * terms.where((only_b >= 0) & (neither >= 0), 0)).sum()
    return result / total


def expected_mi(row_sums: Tensor, col_sums: Tensor, total: int) -> Tensor:
    """[T, R] and [T, K] int64 group sizes, each row summing to `total` -> [T] float64, in nats."""
    if dispatch.use_triton(row_sums.device):
        from vpet_kernels.triton.expected_mi import fused

        return fused(row_sums, col_sums, total)
    return reference(row_sums, col_sums, total)
