"""The numbers of a report."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vpet_fast.jobs import JobContext
from vpet_fast.recipes.stages import SweepResult

_VALUES = 2**22  # logits in memory at once


class Choices(NamedTuple):
    label: np.ndarray  # [N]; -1 where the model has diverged
    doubt: np.ndarray  # [N]: 1 - confidence, which unlike the confidence does not round to a constant


def choices(logits: np.ndarray) -> Choices:
    labels, doubts, rows = [], [], max(1, _VALUES // logits.shape[1])
    for start in range(0, len(logits), rows):
        part = logits[start : start + rows].astype(float)
        top = part.max(1, keepdims=True)
        labels.append(np.where(np.isfinite(top[:, 0]), part.argmax(1), -1))
        with np.errstate(invalid="ignore"):
            doubts.append(1 - 1 / np.exp(part - top).sum(1))
    return Choices(np.concatenate(labels), np.concatenate(doubts))


class Collapse(NamedTuple):
    top: int  # the most predicted class
    share: float  # its share of the predictions
    effective: float  # exp(entropy): the number of equally frequent classes with the same spread


def collapse(counts: np.ndarray) -> Collapse | None:
    """If one class takes 90% of the predictions, or they spread over under half of the classes in effect."""
    shares = counts[counts > 0] / counts.sum()
    found = Collapse(int(counts.argmax()), float(shares.max()), math.exp(-(shares * np.log(shares)).sum()))
    return found if found.share >= 0.9 or found.effective < len(counts) / 2 else None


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
        """[C]; NaN for a class without test images."""
        right = np.bincount(self.truth, labels == self.truth, self.classes)
        return right / np.where(self.sizes, self.sizes, np.nan)

    @cached_property
    def fixed(self) -> int:
        return int(((self.final == self.truth) & (self.baseline != self.truth)).sum())

    @cached_property
    def broken(self) -> int:
        return int(((self.final != self.truth) & (self.baseline == self.truth)).sum())

    @property
    def p_value(self) -> float:
        """McNemar's exact test: if the models are equally good, a coin decides each disputed image."""
        n, log_factorial = self.fixed + self.broken, lambda k: math.lgamma(k + 1)
        tail = (
            math.exp(log_factorial(n) - log_factorial(k) - log_factorial(n - k) - n * math.log(2))
            for k in range(min(self.fixed, self.broken) + 1)
        )
        return min(1.0, 2 * sum(tail))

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


def grids(trials: list[dict[str, Any]], outcome: SweepResult, context: JobContext) -> list[list[dict[str, Any]]]:
    """The trials of results.json by grid, the best first, each with its "loss" and validator "ranks"."""
    searches = (*outcome.teachers.values(), outcome.final)
    jobs = {job.digest: job for search in searches for job in search.trials}
    found: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for trial in sorted(trials, key=lambda trial: trial["role"] == "teacher"):
        loss = context.read(jobs[trial["key"]], "loss").arrays["loss"]
        found.setdefault((trial["role"], trial["backbone"], trial["peft"]), []).append(trial | {"loss": loss})
    for grid in found.values():
        grid.sort(key=lambda trial: (not trial["selected"], trial["mean_rank"]))
        sound = [trial["scores"] for trial in grid if None not in trial["scores"].values()]
        for trial in grid:
            scores = trial["scores"]
            ranks = {
                name: 1 + sum(s[name] > scores[name] for s in sound) for name in scores if scores in sound
            }
            trial["ranks"] = ranks  # empty if it diverged
    return list(found.values())
