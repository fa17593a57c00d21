"""Cluster dispersion that reads each point once, without atomics.

A program walks one cluster's members for a block of coordinates. With y = x - (the first member), the mean
is that member + sum(y) / n and the scatter is sum(y^2) - sum(y)^2 / n. The shift keeps the subtraction from
cancelling, and makes the scatter of identical points exactly zero.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpet_kernels.dispatch import launching
from vpet_kernels.dispersion import between

_BLOCK_N, _BLOCK_D = 16, 128


@triton.jit
def _moments(
    points: tl.tensor, order: tl.tensor, bounds: tl.tensor, means: tl.tensor, within: tl.tensor,
    n: int, width: int, k: int, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    cluster = tl.program_id(0).to(tl.int64)  # into the flattened [T, K]
    trial = cluster // k
    dim = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    start = tl.load(bounds + cluster + trial)  # a trial has k + 1 bounds
    end = tl.load(bounds + cluster + trial + 1)
    size = tl.maximum(end - start, 1).to(tl.float64)
    members = order + trial * n
    columns = points + trial * n * width + dim

    first = tl.load(members + start, start < end, other=0)
    origin = tl.load(columns + first * width, dim < width, other=0).to(tl.float64)
    sums = tl.zeros((BLOCK_N, BLOCK_D), tl.float64)
    squares = tl.zeros((BLOCK_N, BLOCK_D), tl.float64)
    while start < end:
        place = start + tl.arange(0, BLOCK_N)
        member = tl.load(members + place, place < end, other=0)
        live = (place < end)[:, None] & (dim < width)[None, :]
        x = tl.load(columns[None, :] + member[:, None] * width, live, other=0).to(tl.float64)
        y = tl.where(live, x - origin[None, :], 0)
        sums += y
        squares += y * y
        start += BLOCK_N
    offset = tl.sum(sums, 0) / size
    tl.store(means + cluster * width + dim, origin + offset, dim < width)
    scatter = tl.sum(tl.sum(squares, 0) - size * offset * offset)
    tl.store(within + cluster * tl.num_programs(1) + tl.program_id(1), scatter)


def fused(points: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`vpet_kernels.dispersion.dispersion` in Triton."""
    trials, n, width = points.shape
    ranked, order = labels.contiguous().sort(stable=True)
    bounds = torch.searchsorted(ranked, torch.arange(k + 1, device=labels.device).repeat(trials, 1))
    means = points.new_empty((trials, k, width), dtype=torch.float64)
    within = means.new_empty(trials * k, triton.cdiv(width, _BLOCK_D))
    with launching(points):
        _moments[tuple(within.shape)](
            points.contiguous(), order, bounds, means, within, n, width, k, BLOCK_N=_BLOCK_N, BLOCK_D=_BLOCK_D
        )
    return between(means, bounds.diff()), within.view(trials, -1).sum(1)
