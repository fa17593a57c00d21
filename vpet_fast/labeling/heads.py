"""Linear classifiers that are fitted directly, without a learning rate or a schedule."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.labeling.blocks import Rows, Top, reader, row_blocks

Shares = tuple[tuple[int, float], ...]  # some classes, each with its known share of the images
_SAMPLE = 4096  # images that a head's temperature is fitted on
_SHARE_STEPS = 50


class Discriminant(NamedTuple):
    """The log-likelihoods of Gaussian classes with one covariance, as a linear layer."""

    weight: Tensor
    bias: Tensor
    sizes: Tensor  # [C]: each class's total weight
    distance: float  # an image's mean squared Mahalanobis distance from its class's mean


def class_means(points: Rows, members: Rows, count: int) -> tuple[Tensor, Tensor]:
    """The classes' [C, d] means and [C] total weights, from `count` points and their [n, C] weights."""
    sums, sizes = torch.zeros(()), torch.zeros(())
    for rows in row_blocks(count):
        weights = members(rows)
        sums, sizes = sums + weights.T @ points(rows), sizes + weights.sum(0)
    sizes = sizes.clamp(min=1e-6)
    return sums / sizes[:, None], sizes


def discriminant(points: Rows, members: Rows, count: int, ridge: float) -> Discriminant:
    """Linear discriminant analysis of weighted points. `ridge` is a multiple of their mean variance."""
    means, sizes = class_means(points, members, count)
    shares = sizes / sizes.sum()
    centre = shares @ means
    means = means - centre
    scaled = (
        (points(rows) - centre) * members(rows).sum(1, keepdim=True).sqrt() for rows in row_blocks(count)
    )
    within = sum(x.T @ x for x in scaled) / sizes.sum() - (means.T * shares) @ means
    variance = within.diagonal().mean().abs() + 1e-3 * (shares @ means.square()).mean() + 1e-12
    inverse = torch.linalg.inv(within.double() + (ridge * variance).expand(len(within)).diag())
    weight = (means.double() @ inverse).float()
    return Discriminant(
        weight, -(weight * (centre + means / 2)).sum(1), sizes, (inverse * within).sum().item()
    )


def share_offsets(logits: Top, classes: int, shares: Shares, steps: int = _SHARE_STEPS) -> Tensor:
    """The [C] offsets of the logits that give the named classes their shares. The others move as one."""
    named, wanted = zip(*shares, strict=True)
    group = logits.classes.new_full((classes,), len(named))
    group[list(named)] = torch.arange(len(named), device=group.device)
    target = logits.values.new_tensor([*wanted, 1 - sum(wanted)]).clamp(min=1e-6)
    offsets, groups = torch.zeros_like(target), group[logits.classes]
    for _ in range(steps):
        found = Top(logits.values + offsets[groups], groups).softmax().mix(len(target))
        offsets += (target / found.clamp(min=1e-6)).log().clamp(-1, 1)
    return offsets[group]


def fit_to_pool(
    features: np.ndarray, targets: np.ndarray, ridge: float, shares: Shares, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a head for a pool's [N, D] features and [N, C] targets.

    It is their discriminant, with the pool's class mix as the prior, or the known `shares`.
    """
    (count, classes), points, members = targets.shape, reader(features, device), reader(targets, device)
    weight, bias, sizes, distance = discriminant(points, members, count, ridge)
    # The mean of few images is noisy, so new images seem too far from it. The last term takes that off again.
    sizes = sizes.clamp(min=1)
    bias = bias + sizes.log() + distance / (2 * sizes)
    if shares:
        logits = Top.by_rows(lambda rows: F.linear(points(rows), weight, bias), count, 10)
        bias = bias + share_offsets(logits, classes, shares, 4 * _SHARE_STEPS)
    # Gaussians are too sure of themselves, so take the temperature that best fits a sample of the targets.
    sample = slice(None, None, math.ceil(count / _SAMPLE))
    found, wanted = F.linear(points(sample), weight, bias), members(sample)
    scale = min((2 ** (-i / 2) for i in range(16)), key=lambda s: F.cross_entropy(s * found, wanted).item())
    return scale * weight, scale * (bias - bias.mean())


@torch.enable_grad()
def fit_to_labels(
    features: np.ndarray, labels: np.ndarray, classes: int, ridge: float, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a logistic regression on [n, D] features. `ridge` is scikit-learn's 1 / C."""
    x, y = reader(features, device)(slice(None)), torch.tensor(labels, device=device)
    centre = x.mean(0)
    x -= centre
    weight, bias = x.new_zeros(classes, x.shape[1]).requires_grad_(), x.new_zeros(classes).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(F.linear(x, weight, bias), y) + ridge * weight.square().sum() / (2 * len(x))
        value.backward()
        return value

    optimizer.step(loss)
    return weight.detach(), (bias - weight @ centre).detach()
