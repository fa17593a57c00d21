"""The space in which images are picked and guessed while they are being labelled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.labeling.graph import Graph, embed

SAMPLE = 4096  # images that are ever compared each with each
COMPONENTS = 128
NEIGHBOURS, POWER = 8, 3.0
ALPHA, STEPS = 0.9, 10


class Points(NamedTuple):
    """N images as float16 unit rows. The images must be in random order, since the first stand for all."""

    plain: Tensor  # their whitened features
    smooth: Tensor  # those spread over the neighbour graph, which draws each cluster together

    @classmethod
    def of(cls, features: Sequence[np.ndarray]) -> "Points":
        """The points of each backbone's [N, D] `features`, in time and memory that are linear in N."""
        count = len(features[0])
        plain = embed(features, max(2, min(COMPONENTS, count // 8)), torch.device("cpu"))
        if count <= NEIGHBOURS:
            return cls(plain, plain)
        sample = plain[:SAMPLE].float()
        spread = Graph(plain[:SAMPLE], NEIGHBOURS, POWER).spread(sample, ALPHA, STEPS)
        parts = [F.normalize(spread).half()]
        for start in range(SAMPLE, count, SAMPLE):  # Any other image takes one step from the sample.
            own = plain[start : start + SAMPLE].float()
            similarity, nearest = (own @ sample.T).topk(NEIGHBOURS)
            weights = F.normalize(similarity.clamp(min=1e-3) ** POWER, p=1)
            around = F.embedding_bag(nearest, spread, mode="sum", per_sample_weights=weights)
            parts.append(F.normalize(ALPHA * around + (1 - ALPHA) * own).half())
        return cls(plain, torch.cat(parts))

    def likeness(self, rows: np.ndarray) -> np.ndarray:
        """[N]: each image's cosine to the nearest of the images at `rows`."""
        examples = self.plain[rows].float().T
        return torch.cat([(block.float() @ examples).amax(1) for block in self.plain.split(SAMPLE)]).numpy()


def kernel(a: Tensor, b: Tensor) -> Tensor:
    """[len(a), len(b)]: exp(-|a - b|^2 / 2) of unit rows."""
    return (a.float() @ b.float().T).sub_(1).exp_()
