"""Guesses every image's class from the labels so far, quickly enough to follow each keystroke."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.data.splits import rank_in_class
from vpet_fast.labeling.similarity import SAMPLE, kernel

RIDGE = 0.1
CENTRES = 768  # labelled images that the others are compared with, or one a class if that is more
TOP = 3


class Guesses(NamedTuple):
    """A kernel ridge regression's verdict on N images, of which n have a label."""

    classes: np.ndarray  # [N, up to TOP]: the likeliest first
    margin: np.ndarray  # [N]: how far the first is ahead
    rival: np.ndarray  # [n]: the best other class for a labelled image, were its own label unknown
    doubt: np.ndarray  # [n]: how far that class would be ahead of the label; 0 for a class's only label


def guess(points: Tensor, rows: np.ndarray, labels: np.ndarray) -> Guesses:
    """Fits the labels, and applies the fit to all images.

    Args:
        points: the [N, d] unit rows of all images.
        rows: the n labelled ones, at least one.
        labels: their classes, as any whole numbers.
    """
    names, numbers, counts = np.unique(labels, return_inverse=True, return_counts=True)
    centres = points[rows[np.argsort(rank_in_class(numbers), kind="stable")[: max(CENTRES, len(names))]]]
    blocks = list(zip(points[rows].split(SAMPLE), torch.tensor(numbers).split(SAMPLE), strict=True))
    # Nystrom's approximation, (K^T K + ridge K_cc) w = K^T Y, is exact while every label is a centre.
    gram = RIDGE * kernel(centres, centres).double()
    gram.diagonal().add_(1e-5)
    moments = gram.new_zeros(len(names), len(centres))
    for block, own in blocks:
        similar = kernel(block, centres).double()
        gram += similar.T @ similar
        moments.index_add_(0, own, similar)
    factor = torch.linalg.cholesky(gram)
    weights = torch.cholesky_solve(moments.T, factor)

    rivals, doubts = [], []
    for block, own in blocks:  # Leaving a label out has a closed form in its leverage.
        similar, target = kernel(block, centres).double(), F.one_hot(own, len(names))
        leverage = torch.linalg.solve_triangular(factor, similar.T, upper=False).square().sum(0)[:, None]
        scores = (similar @ weights - leverage * target) / (1 - leverage).clamp(min=1e-6)
        best, rival = scores.masked_fill(target == 1, -torch.inf).max(1)
        rivals.append(rival)
        doubts.append(best - (scores * target).sum(1))

    tops = [(kernel(b, centres) @ weights.float()).topk(min(TOP, len(names))) for b in points.split(SAMPLE)]
    scores, classes = (torch.cat(parts).numpy() for parts in zip(*tops, strict=True))
    margin = scores[:, 0] - scores[:, 1] if len(names) > 1 else scores[:, 0]
    doubt = np.where(counts[numbers] > 1, torch.cat(doubts).numpy(), 0)
    return Guesses(names[classes], margin, names[torch.cat(rivals).numpy()], doubt)
