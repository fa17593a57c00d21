"""Sums of squares between and within clusters, for a stack of trials."""

import torch
from torch import Tensor

from vpet_kernels import dispatch


def between(means: Tensor, sizes: Tensor) -> Tensor:
    """[..., K, D] cluster means and [..., K] sizes -> [...] size-weighted scatter about the grand mean."""
    sizes = sizes[..., None]
    centre = (means * sizes).sum(-2, keepdim=True) / sizes.sum(-2, keepdim=True)
    return ((means - centre).square_() * sizes).sum((-2, -1))


def reference(points: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    result = points.new_empty((2, len(points)), dtype=torch.float64)
    for trial, label in enumerate(labels):  # a trial at a time bounds the float64 copies
        x = points[trial].double()
        sizes = label.bincount(minlength=k)
        means = x.new_zeros(k, x.shape[1]).index_add_(0, label, x) / sizes.clamp(min=1)[:, None]
        result[0, trial] = between(means, sizes)
        result[1, trial] = means[label].sub_(x).square_().sum()
    return result[0], result[1]


def dispersion(points: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """[T, N, D] float32 points and [T, N] int64 labels in [0, k) -> between and within, each [T] float64."""
    if dispatch.use_triton(points.device):
        from vpet_kernels.triton.dispersion import fused

        return fused(points, labels, k)
    return reference(points, labels, k)
