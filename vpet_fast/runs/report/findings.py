"""The numbers of a report."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vpet_fast import validators
from vpet_fast.jobs import JobContext
from vpet_fast.recipes.stages import SweepResult
from vpet_fast.runs import metrics


def agreement(shares: np.ndarray) -> list[tuple[float, int]]:
    """Each level of agreement among the teachers, the highest first, and its count of images."""
    levels, counts = np.unique(shares, return_counts=True)
    return list(zip(levels[::-1].tolist(), counts[::-1].tolist(), strict=True))


@dataclass(frozen=True)
class Test:
    """The test images' labels, and those that the final and the labelled-only model give them: [N] each."""

    classes: int
    truth: np.ndarray
    final: np.ndarray
    baseline: np.ndarray

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.truth, minlength=self.classes)

    def recall(self, labels: np.ndarray) -> np.ndarray:
        return metrics.recall(self.truth, labels, self.classes)

    @cached_property
    def fixed(self) -> int:
        return int(((self.final == self.truth) & (self.baseline != self.truth)).sum())

    @cached_property
    def broken(self) -> int:
        return int(((self.final != self.truth) & (self.baseline == self.truth)).sum())

    @property
    def p_value(self) -> float:
        """McNemar's exact test: if the models are equally good, a coin decides each disputed image."""
        from scipy.special import bdtr  # the binomial distribution; scipy.stats takes a second to import

        return min(1.0, 2 * float(bdtr(min(self.fixed, self.broken), self.fixed + self.broken, 0.5)))

    @cached_property
    def confusion(self) -> dict[tuple[int, int], int]:
        """The cells that are not zero, by true and predicted class, the fullest first."""
        cells, counts = np.unique(
            (self.truth * self.classes + self.final)[self.final >= 0], return_counts=True
        )
        return {
            divmod(int(cells[i]), self.classes): int(counts[i]) for i in np.argsort(-counts, kind="stable")
        }

    def mistakes(self, limit: int) -> list[tuple[int, int, int]]:
        wrong = ((true, given, count) for (true, given), count in self.confusion.items() if true != given)
        return list(itertools.islice(wrong, limit))


def grids(
    trials: list[dict[str, Any]], outcome: SweepResult, context: JobContext
) -> list[list[dict[str, Any]]]:
    """The trials of results.json by grid, the best first, each with its "loss" and validator "ranks"."""
    searches = (*outcome.teachers.values(), outcome.final)
    jobs = {job.digest: job for search in searches for job in search.trials}
    found: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for trial in sorted(trials, key=lambda trial: trial["role"] == "teacher"):
        loss = context.read(jobs[trial["key"]], "loss").arrays["loss"]
        found.setdefault((trial["role"], trial["backbone"], trial["peft"]), []).append(trial | {"loss": loss})
    for grid in found.values():
        grid.sort(key=lambda trial: (not trial["selected"], trial["mean_rank"]))
        scores = np.array([[*trial["scores"].values()] for trial in grid], float)
        scores[np.isnan(scores).any(1)] = np.nan
        for trial, own, ranks in zip(grid, scores, validators.ranks(scores).tolist(), strict=True):
            trial["ranks"] = {} if np.isnan(own).any() else dict(zip(trial["scores"], ranks, strict=True))
    return list(found.values())
