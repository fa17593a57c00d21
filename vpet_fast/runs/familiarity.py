"""Tells images that are unlike a model's training images, by the cosine distances of their features."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

if TYPE_CHECKING:
    from vpet_fast.cache.segments import Rows

NEAREST = 3  # centres that an image's distance is averaged over
FALSE_ALARMS = 0.015  # the share of the model's own images that the threshold marks
ROUNDING = 0.004  # the distance between an image's features in int8, as a sweep has them, and in floats
SIZE = 0.025  # the centres' values as a share of the backbone's; in float16 they take half as many bytes
CENTRES = 256, 2048  # the fewest and the most
_ROUNDS = 3  # of k-means; more change nothing that matters here
_STEPPING_STONES = 2048  # pool images that a chain may pass through, and likewise labelled ones
_ROWS = 4096  # images in memory at once


class Familiar(NamedTuple):
    """A summary of the training images' features, and how far from it an image may lie."""

    centres: Tensor  # [K, D] unit rows
    threshold: float

    def distance(self, features: Tensor) -> Tensor:
        """[N, D] -> [N]: the mean cosine distance to the nearest centres."""
        similarity = F.linear(F.normalize(features), self.centres.float())
        return 1 - similarity.topk(min(NEAREST, len(self.centres))).values.mean(1)

    def marks(self, features: Tensor) -> Tensor:
        """[N, D] -> [N] int64: 1 for an unfamiliar image, and otherwise 0."""
        return (self.distance(features) > self.threshold).long()


def centre_count(backbone_values: int, width: int) -> int:
    """How many centres of `width` values a model of this size gets."""
    return int(np.clip(SIZE * backbone_values / width, *CENTRES))


def summarise(sample: np.ndarray, held_out: np.ndarray, shared: np.ndarray, count: int) -> Familiar:
    """Clusters a sample of features, and sets the threshold on images that the clusters have not seen.

    Args:
        sample: [N, D] features of training images, in random order.
        held_out: [M, D] features of other images of the same kind.
        shared: [N] bool, true for the images of the sample that are among the held-out ones too.
        count: the most centres.
    """
    points, queries = _unit(sample), _unit(held_out)
    others = _cluster(points[torch.from_numpy(~shared)], count)
    distances = Familiar(others, 0.0).distance(queries).sort(descending=True).values
    # A new image lies beyond the k-th furthest of M with probability k / (M + 1).
    place = max(1, math.floor(FALSE_ALARMS * (len(distances) + 1)))
    threshold = distances[place - 1].item() + ROUNDING
    return Familiar(_cluster(points, count) if shared.any() else others, threshold)


def _unit(features: np.ndarray) -> Tensor:
    return F.normalize(torch.tensor(features).float().nan_to_num(0, 0, 0))


def _cluster(points: Tensor, count: int) -> Tensor:
    """The float16 centres of spherical k-means. They cover rare kinds of image far better than a sample."""
    centres = points[:count]
    for _ in range(_ROUNDS * (len(points) > count)):
        nearest = torch.cat([(block @ centres.T).argmax(1) for block in points.split(_ROWS)])
        centres = F.normalize((1e-3 * centres).index_add_(0, nearest, points))
    return centres.half()


def strays(features: "np.ndarray | Rows", labeled: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The rows of the images that seem to belong to no class, the furthest first.

    An image's gap is the longest step on its best chain of similar images to a labelled one. Unlike the
    distance to its neighbours, that is also large in a whole cluster of foreign images.

    Args:
        features: [N, D] features of the pool.
        labeled: [n], the rows of the labelled images, with the classes in turn.
        order: [N], the rows in random order.
    """
    sources, stones = (_unit(features[np.sort(rows[:_STEPPING_STONES])]) for rows in (labeled, order))

    def to_labeled(points: Tensor) -> Tensor:
        return 1 - (points @ sources.T).amax(1)

    # This is Prim's algorithm, from all labelled images at once.
    steps, gaps = (1 - stones @ stones.T).numpy(), to_labeled(stones).numpy()
    waiting = np.ones(len(stones), bool)
    for _ in range(len(stones)):
        stone = np.where(waiting, gaps, np.inf).argmin()
        waiting[stone] = False
        by_way_of_it: np.ndarray = steps[stone].clip(min=gaps[stone])
        np.minimum(gaps, by_way_of_it, out=gaps)

    def gaps_of_all() -> Iterator[Tensor]:
        for start in range(0, len(features), _ROWS):
            points = _unit(features[start : start + _ROWS])
            through = (1 - points @ stones.T).clamp_(min=torch.from_numpy(gaps)).amin(1)
            yield torch.minimum(through, to_labeled(points))

    found = gaps if len(stones) == len(features) else torch.cat(list(gaps_of_all())).numpy()
    if not (unlabeled := found > 1e-3).any():  # the rest are the labelled images and their copies
        return np.empty(0, np.int64)
    low, middle, high = np.quantile(found[unlabeled], [0.25, 0.5, 0.75])
    rows = np.flatnonzero(found > max(high + 3 * (high - low), 2 * middle))  # Tukey's "far out"
    return rows[np.argsort(-found[rows], kind="stable")]
