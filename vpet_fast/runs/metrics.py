"""Figures of a model's predictions, which results.json and the report share."""

from typing import NamedTuple

import numpy as np

_VALUES = 2**22  # logits in memory at once


class Choices(NamedTuple):
    """A model's label for each of N images, and how unsure it is."""

    label: np.ndarray  # [N]; -1 where the model has diverged
    doubt: np.ndarray  # [N]: 1 - confidence, which unlike the confidence does not round to a constant


def choices(logits: np.ndarray, temperature: float = 1.0) -> Choices:
    """The choices of [N, C] logits, which are first divided by `temperature`."""
    labels, doubts, rows = [], [], max(1, _VALUES // logits.shape[1])
    for start in range(0, len(logits), rows):
        part = logits[start : start + rows].astype(float) / temperature
        top = part.max(1, keepdims=True)
        labels.append(np.where(np.isfinite(top[:, 0]), part.argmax(1), -1))
        with np.errstate(invalid="ignore"):
            doubts.append(1 - 1 / np.exp(part - top).sum(1))
    return Choices(np.concatenate(labels), np.concatenate(doubts))


def recall(truth: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """The share of each class's images that got its label, or NaN for a class without images."""
    sizes = np.bincount(truth, minlength=classes)
    return np.bincount(truth, labels == truth, classes) / np.where(sizes, sizes, np.nan)


def effective_classes(counts: np.ndarray) -> float:
    """exp(entropy): the number of equally frequent classes that would be as spread out as these counts."""
    shares = counts[counts > 0] / counts.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


def is_concentrated(counts: np.ndarray) -> bool:
    """True if one class takes 90% of the predictions, or they cover under half of the classes in effect."""
    return bool(counts.max() >= 0.9 * counts.sum() or effective_classes(counts) < len(counts) / 2)


def has_lost_classes(recalls: np.ndarray) -> bool:
    """True if half of the classes have a recall under 10%, which a right model of uneven data does not."""
    return bool(np.mean(recalls[~np.isnan(recalls)] < 0.1) >= 0.5)


def mcnemar(fixed: int, broken: int) -> float:
    """McNemar's exact p-value: between equally good models, a coin decides each disputed image."""
    from scipy.special import bdtr  # the binomial distribution

    return min(1.0, 2 * float(bdtr(min(fixed, broken), fixed + broken, 0.5)))


def interval(right: int, total: int) -> tuple[float, float]:
    """The 95% interval of an accuracy, as shares from 0 to 1. Clopper and Pearson's never covers less.

    Args:
        right: the number of images that got the right label.
        total: the number of images, drawn at random.
    """
    from scipy.special import betaincinv  # scipy.stats takes a second to import

    low = betaincinv(right, total - right + 1, 0.025) if right else 0.0
    high = betaincinv(right + 1, total - right, 0.975) if right < total else 1.0
    return float(low), float(high)
