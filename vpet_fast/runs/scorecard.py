"""How a model's answers compare with true labels. `evaluate`, results.json and the report all use this."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vpet_fast.runs import metrics

THRESHOLDS = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)  # of confidence
CALIBRATION_BINS = 10


def percent(share: float) -> float | None:
    """`share` in percent as results hold it, or None for NaN."""
    return None if np.isnan(share) else round(100 * float(share), 4)


def accuracy_of(right: np.ndarray) -> dict[str, Any]:
    """The count of images, their accuracy and its 95% interval, from [N] bool. Empty gives no accuracy."""
    if not len(right):
        return {"images": 0, "accuracy": None, "interval": None}
    interval = [*map(percent, metrics.interval(int(right.sum()), len(right)))]
    return {"images": len(right), "accuracy": percent(right.mean()), "interval": interval}


@dataclass(frozen=True, eq=False)
class Scorecard:
    """The true labels of N images, and a model's labels and confidences: [N] each."""

    classes: Sequence[str]
    truth: np.ndarray
    labels: np.ndarray  # -1 where the model has diverged
    confidence: np.ndarray

    @cached_property
    def right(self) -> np.ndarray:
        return self.labels == self.truth

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.truth, minlength=len(self.classes))

    @cached_property
    def recall(self) -> np.ndarray:
        return metrics.recall(self.truth, self.labels, len(self.classes))

    @property
    def calibration_error(self) -> float:
        """The expected calibration error: the mean gap between confidence and accuracy, over equal bins."""
        confidence = np.nan_to_num(self.confidence)
        bins = (confidence * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
        return float(np.abs(np.bincount(bins, confidence - self.right)).sum() / len(bins))

    @cached_property
    def confusion(self) -> dict[tuple[int, int], int]:
        """The cells that are not zero, by true and predicted class."""
        cells = (self.truth * len(self.classes) + self.labels)[self.labels >= 0]
        found = zip(*(part.tolist() for part in np.unique(cells, return_counts=True)), strict=True)
        return {divmod(cell, len(self.classes)): count for cell, count in found}

    def summary(self) -> dict[str, Any]:
        """Every figure as JSON values. Shares of images are in percent, and confidences from 0 to 1."""
        answered = self.labels >= 0
        predicted = np.bincount(self.labels[answered], minlength=len(self.classes))
        precision = metrics.recall(self.labels[answered], self.truth[answered], len(self.classes))
        confusion: dict[str, dict[str, int]] = {}
        for (true, given), count in self.confusion.items():
            confusion.setdefault(self.classes[true], {})[self.classes[given]] = count
        return accuracy_of(self.right) | {
            "balanced_accuracy": percent(np.nanmean(self.recall)),
            "majority_class": self.classes[int(self.sizes.argmax())],
            "majority_share": percent(self.sizes.max() / len(self.truth)),
            "calibration_error": round(self.calibration_error, 6),
            "classes": {
                name: {
                    "images": int(self.sizes[c]),
                    "predicted": int(predicted[c]),
                    "precision": percent(precision[c]),
                    "recall": percent(self.recall[c]),
                }
                for c, name in enumerate(self.classes)
            },
            "confusion": confusion,
            "coverage": [
                {"confidence": least, "kept": percent(kept.mean())} | accuracy_of(self.right[kept])
                for least in THRESHOLDS
                for kept in [np.nan_to_num(self.confidence) >= least]
            ],
        }


def mistakes(summary: dict[str, Any]) -> list[tuple[str, str, int]]:
    """The true class, the predicted one and the count of each kind of mistake, the commonest first."""
    cells = ((true, *cell) for true, row in summary["confusion"].items() for cell in row.items())
    return sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
