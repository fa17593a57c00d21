"""Sums of squares between and within clusters, for a stack of trials."""

import torch
from torch import Tensor

from vpet_kernels import dispatch

_CHUNK = 512  # rows, so that their float64 copies stay in the cache


def between(means: Tensor, sizes: Tensor) -> Tensor:
    """[..., K, D] cluster means and [..., K] sizes -> [...] size-weighted scatter about the grand mean."""
    sizes = sizes[..., None]
    centre = (means * sizes).sum(-2, keepdim=True) / sizes.sum(-2, keepdim=True)
    return ((means - centre).square_() * sizes).sum((-2, -1))


def reference(points: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`dispersion` in plain PyTorch."""
    result = points.new_empty((2, len(points)), dtype=torch.float64)
    for trial, label in enumerate(labels):
        chunks = list(zip(points[trial].split(_CHUNK), label.split(_CHUNK), strict=True))
        sizes = label.bincount(minlength=k)
        sums = result.new_zeros(k, points.shape[2])
        for x, y in chunks:
            sums.index_add_(0, y, x.double())
        means = sums / sizes.clamp(min=1)[:, None]
        result[0, trial] = between(means, sizes)
        result[1, trial] = sum(means[y].sub_(x.double()).square_().sum() for x, y in chunks)
    return result[0], result[1]


def dispersion(points: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """[T, N, D] float32 points and [T, N] int64 labels in [0, k) -> between and within, each [T] float64."""
    if dispatch.use_triton(points.device):
        from vpet_kernels.triton.dispersion import fused

        return fused(points, labels, k)
    return reference(points, labels, k)
