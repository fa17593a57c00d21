"""The pool as whitened points, and the graph that links each to its nearest neighbours."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.devices.neighbours import neighbours
from vpet_fast.labeling.blocks import reader, row_blocks


def embed(features: Sequence[np.ndarray], components: int, device: torch.device) -> Tensor:
    """Sets the whitened main components of each model's [N, D] features side by side, as float16 unit rows.

    Whitening stops a few strong directions, such as colour, from choosing every neighbour.
    """
    return torch.cat([_whiten(array, components, device) for array in features], 1).div_(
        math.sqrt(len(features))
    )


def _whiten(features: np.ndarray, components: int, device: torch.device) -> Tensor:
    read, blocks = reader(features, device), list(row_blocks(len(features)))
    mean = torch.stack([F.normalize(read(rows)).sum(0) for rows in blocks]).sum(0) / len(features)

    def centred(rows: slice) -> Tensor:
        return F.normalize(read(rows)) - mean

    values, vectors = torch.linalg.eigh(sum((x.T @ x).double() for x in map(centred, blocks)))
    scale = values[-components:].clamp(min=1e-6 * values[-1].item() + 1e-12).rsqrt()
    project = (vectors[:, -components:] * scale).float()
    return torch.cat([F.normalize(centred(rows) @ project).half() for rows in blocks])


class Graph:
    """The matrix S = D^-1/2 (A + A^T) D^-1/2 of Zhou et al. (2004), stored row by row.

    A links each of the `points` to its `k` nearest, with their similarity to the `power` as the weight.
    """

    def __init__(self, points: Tensor, k: int, power: float) -> None:
        count, nearest = len(points), neighbours(points.cpu().numpy(), k, points.device)
        similarity = torch.cat(
            [
                torch.linalg.vecdot(points[rows, None].float(), points[nearest[rows]].float())
                for rows in row_blocks(count)
            ]
        )
        found = nearest >= 0
        ends = torch.stack([found.nonzero()[:, 0], nearest[found]])
        source, target = torch.cat([ends, ends.flip(0)], 1)
        weights = similarity[found].clamp(min=1e-3).pow(power).repeat(2)
        scale = weights.new_zeros(count).index_add_(0, source, weights).rsqrt()
        order, self.degrees = source.argsort(stable=True), source.bincount(minlength=count)
        self.ends, self.weights = target[order], (weights * scale[source] * scale[target])[order]

    def spread(self, start: Tensor, alpha: float, steps: int) -> Tensor:
        """Iterates P = alpha S P + (1 - alpha) start on [N, c] scores."""
        scores, weights, offsets = start, alpha * self.weights, self.degrees.cumsum(0) - self.degrees
        for _ in range(steps):
            scores = F.embedding_bag(self.ends, scores, offsets, mode="sum", per_sample_weights=weights)
            scores.add_(start, alpha=1 - alpha)
        return scores

    def cohesion(self, labels: Tensor, classes: int) -> float:
        """How much more often than by chance a link stays in its class, up to 1. All classes count alike."""
        own = labels.repeat_interleave(self.degrees)
        links = own.bincount(minlength=classes).clamp(min=1)
        inside, chance = own[own == labels[self.ends]].bincount(minlength=classes) / links, links / len(own)
        return ((inside - chance) / (1 - chance).clamp(min=1e-6)).mean().item()
