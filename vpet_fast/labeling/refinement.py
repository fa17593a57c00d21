"""Refines the teachers' labels for a pool, by turns with its neighbour graph and a model of its classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.labeling import heads
from vpet_fast.labeling.blocks import Top, reader, row_blocks
from vpet_fast.labeling.graph import Graph, embed


@dataclass(frozen=True, kw_only=True)
class Refinement:
    """The values of the refinement, which a recipe gives."""

    components: int  # of each model's features; up to twice as many for a large pool, 256 for many classes
    neighbours: int
    top: int  # the number of classes that an image keeps
    sharpen: float  # the power of similarities, of spread labels and of an image's confidence
    label_weight: float  # a labelled image counts as this many
    # The first guess is a weighted sum of log-probabilities.
    teacher_weight: float
    nearness_weight: float  # of the cosine to the mean of a class's labelled images
    reach_alpha: float  # true labels spread far along the graph
    reach_steps: int
    reach_floor: float  # where none arrives, the other two decide
    count_weight: float  # takes back the teachers' liking for classes with many labels
    count_slope: float  # unless the pool's mix follows the labels' mix at least this steeply
    # Each round spreads the labels, and then relabels every image with a model of the classes.
    alpha: float
    steps: int
    careful_rounds: int
    ridge: float  # of their Gaussians
    anchor: float  # the first guess's weight in them
    bold_rounds: int
    bold_scale: float  # of their cosines
    settling_rounds: int  # careful ones after the bold, without the first guess
    # The guard on the bold rounds.
    least_cohesion: float  # of the careful labels; below this, clusters do not follow classes
    least_kept: float  # the share of the careful labels that must stay
    tolerance: float  # the cohesion that may be lost


class Refiner:
    """A pool with its graph, its few true labels, and the steps that label the rest.

    Args:
        features: each model's [N, D] features of the pool.
        rows: the labelled images, at least one of each class.
        labels: their labels.
        classes: the number of classes.
        shares: the classes whose share of the pool is known.
        values: the recipe's values.
        device: where to compute.
    """

    def __init__(
        self,
        features: Sequence[np.ndarray],
        rows: np.ndarray,
        labels: np.ndarray,
        classes: int,
        shares: heads.Shares,
        values: Refinement,
        device: torch.device,
    ) -> None:
        self.count, self.classes, self.shares, self.values = len(features[0]), classes, shares, values
        self.rows, self.labels = torch.tensor(rows, device=device), torch.tensor(labels, device=device)
        wanted = max(values.components, min(2 * values.components, self.count // 100), 3 * classes // 2)
        self.points = embed(features, max(2, min(wanted, 256, self.count // 8)), device)
        k = max(1, min(values.neighbours, self.count // (2 * classes)))
        self.graph = Graph(self.points, k, values.sharpen)

    def refine(self, votes: np.ndarray) -> Top:
        """Each image's top probabilities, from the teachers' [N, C] ensemble.

        Gaussians leave a small class small. Mean directions pull towards classes of one size. That frees
        misplaced clusters but can cut a large class in two, so such bold rounds stay only if they look safe.
        """
        values, first = self.values, self._first_guess(votes)
        careful = self._rounds(first, values.careful_rounds, anchor=first)
        cohesion = self.graph.cohesion(careful.classes[:, 0], self.classes)
        if cohesion < values.least_cohesion:
            return careful
        bold = self._rounds(careful, values.bold_rounds, bold=True)
        kept = (bold.classes[:, 0] == careful.classes[:, 0]).float().mean().item()
        lost = cohesion - self.graph.cohesion(bold.classes[:, 0], self.classes)
        if kept < values.least_kept or lost > values.tolerance:
            return careful
        return self._rounds(bold, values.settling_rounds)

    def _read(self, rows: slice) -> Tensor:
        return self.points[rows].float()

    def _with_labels(self, guess: Top) -> Top:
        """Writes the true labels into `guess`. Such a row names its class K times, once with weight 1."""
        guess.values[self.rows], guess.classes[self.rows] = 0.0, self.labels[:, None]
        guess.values[self.rows, 0] = 1.0
        return guess

    def _first_guess(self, votes: np.ndarray) -> Top:
        """Multiplies three opinions: the teachers', the labels that reach an image, and the nearest."""
        values, counts = self.values, self.labels.bincount(minlength=self.classes).float()
        sums = counts.new_zeros(self.classes, self.points.shape[1])
        directions = F.normalize(sums.index_add_(0, self.labels, self.points[self.rows].float()))

        def scores(columns: slice) -> Tensor:
            own = (self.labels >= columns.start) & (self.labels < columns.stop)
            seeds = counts.new_zeros(self.count, columns.stop - columns.start)
            seeds[self.rows[own], self.labels[own] - columns.start] = self.count / counts[self.labels[own]]
            total = (
                self.graph.spread(seeds, values.reach_alpha, values.reach_steps)
                .add_(values.reach_floor)
                .log_()
            )
            teachers = reader(votes[:, columns], counts.device)
            for rows in row_blocks(self.count):
                total[rows] += values.nearness_weight * self._read(rows) @ directions[columns].T
                total[rows] += values.teacher_weight * teachers(rows).add_(1e-9).log_()
            return total.sub_(values.count_weight * counts[columns].log())

        top = Top.by_classes(scores, self.count, self.classes, values.top)
        # The labels' counts are believed only as far as this guess, which ignores them, has the same mix.
        given = counts.log() - counts.log().mean()
        found = self._with_labels(Top(top.values, top.classes.clone()).softmax()).mix(self.classes).log()
        slope = (given * found).mean() / (given.square().mean() + 0.1)
        trust = (slope / values.count_slope).clamp(0, 1)
        return self._with_labels(top.shifted(trust * values.count_weight * given).softmax())

    def _spread(self, guess: Top) -> Top:
        """Mixes each image's probabilities with its neighbours', and sharpens them."""

        def scores(columns: slice) -> Tensor:
            start = guess.dense(slice(None), columns)
            start[self.rows] *= self.values.label_weight
            return self.graph.spread(start, self.values.alpha, self.values.steps)

        best, classes = Top.by_classes(scores, self.count, self.classes, self.values.top)
        return self._with_labels(Top(F.normalize((best / best[:, :1]) ** self.values.sharpen, p=1), classes))

    def _rounds(self, guess: Top, count: int, bold: bool = False, anchor: Top | None = None) -> Top:
        """Spreads the labels, then relabels the pool with Gaussians or, if `bold`, with mean directions."""
        values, every, offsets = self.values, slice(0, self.classes), guess.values.new_zeros(self.classes)

        def logits(weight: Tensor, bias: Tensor, rows: slice) -> Tensor:
            out = F.linear(self._read(rows), weight, bias)
            return out + values.anchor * anchor.dense(rows, every).add_(1e-3).log_() if anchor else out

        for _ in range(count):
            guess = self._spread(guess)
            weights = guess.values[:, :1] ** values.sharpen
            weights[self.rows] = values.label_weight
            members = partial(Top(guess.values * weights, guess.classes).dense, columns=every)
            if bold:
                means, _ = heads.class_means(self._read, members, self.count)
                weight, bias = values.bold_scale * F.normalize(means), torch.zeros_like(offsets)
            else:
                weight, bias, *_ = heads.discriminant(self._read, members, self.count, values.ridge)
            top = Top.by_rows(partial(logits, weight, bias + offsets), self.count, values.top)
            if self.shares:
                change = heads.share_offsets(top, self.classes, self.shares)
                top, offsets = top.shifted(change), offsets + change
            guess = self._with_labels(top.softmax())
        return guess
