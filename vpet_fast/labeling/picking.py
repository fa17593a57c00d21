"""Picks the images to label next: those that best stand for the images that no label stands for yet."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vpet_fast.labeling.similarity import SAMPLE, kernel

PICKS = SAMPLE // 8  # from one sample, before the next takes its turn
RARITY = 0.5  # an image counts as its density to minus this power, so that small clusters get a label too
_BAND = 256  # rows of the kernel in the processor's cache at once


class _Sample(NamedTuple):
    """Some consecutive images of the pool."""

    start: int
    kernel: Tensor  # [n, n]
    weights: Tensor  # [n]


class Picker:
    """Greedy kernel herding, as in MaxHerding (Bae et al., 2024), with more weight on sparse regions.

    Each pick most raises the coverage: the sum over images i of weight_i x max over taken j of kernel_ij.

    Args:
        points: the pool's [N, d] unit rows, in random order.
    """

    def __init__(self, points: Tensor) -> None:
        self.points, self.samples = points, math.ceil(len(points) / SAMPLE)
        self._last: _Sample | None = None

    def pick(self, count: int, taken: np.ndarray, barred: np.ndarray) -> list[int]:
        """The rows of up to `count` images, the most useful first.

        Args:
            count: how many are wanted.
            taken: the rows of the images that need no more attention, and so cover their surroundings.
            barred: [N] bool, true for other images that must not be picked.
        """
        free, picked = ~barred, list[int]()
        free[taken] = False
        count = min(count, int(free.sum()))
        while len(picked) < count:
            turn, done = divmod(len(taken) + len(picked), PICKS)
            starts = ((turn + step) % self.samples * SAMPLE for step in range(self.samples))
            # The last sample is moved back to be as large as the others.
            start = min(next(s for s in starts if free[s : s + SAMPLE].any()), max(0, len(free) - SAMPLE))
            covering = np.concatenate([taken, picked]).astype(int)
            picked += self._herd(start, min(count - len(picked), PICKS - done), covering, free)
        return picked

    def _herd(self, start: int, count: int, taken: np.ndarray, free: np.ndarray) -> list[int]:
        """Picks within the sample from `start`, and marks the picks in `free`."""
        points, picked = self.points[start : start + SAMPLE], list[int]()
        if self._last is None or self._last.start != start:
            matrix = kernel(points, points)
            self._last = _Sample(start, matrix, density(matrix) ** -RARITY)
        _, matrix, weights = self._last
        covered = torch.zeros(len(points))
        for first in range(0, len(taken), SAMPLE):
            covered = covered.maximum(kernel(points, self.points[taken[first : first + SAMPLE]]).amax(1))
        gains = torch.zeros(len(points), dtype=torch.float64)
        for rows in torch.arange(len(points)).split(_BAND):
            gains += weights[rows] @ matrix[rows].sub_(covered[rows, None]).relu_()
        gains[~free[start : start + SAMPLE]] = -math.inf
        while len(picked) < count and gains[best := int(gains.argmax())].isfinite():
            # Only the images that this pick covers better change what other picks would gain.
            for rows in (matrix[best] > covered).nonzero()[:, 0].split(_BAND):
                old, new = covered[rows, None], matrix[best, rows, None]
                gains -= weights[rows] @ matrix[rows].clamp_(old, new).sub_(old)
            covered, gains[best], free[start + best] = covered.maximum(matrix[best]), -math.inf, False
            picked.append(start + best)
        return picked


def density(matrix: Tensor) -> Tensor:
    """[n]: about how many images lie close to each, itself included, from their [n, n] kernel."""
    # The fourth power narrows the kernel. Unrelated images, at a cosine of 0, add nothing.
    sums = [band.square().square_().sub_(math.exp(-4)).relu_().sum(1) for band in matrix.split(_BAND)]
    return torch.cat(sums).clamp(min=0.5)


def images_needed(labels: int) -> int:
    """The number of images that a `Picker` looks at until there are this many `labels`."""
    return SAMPLE * max(1, math.ceil(labels / PICKS))
