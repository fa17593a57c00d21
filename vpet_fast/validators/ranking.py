"""Ranks of trials, or of anything else that has scores."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from vpet_fast.errors import VPetError


def ranks(scores: ArrayLike) -> np.ndarray:
    """Ranks `scores` along the first axis: 1 + the number that are higher, so ties share the better rank.

    A score that is not finite beats none, and takes the last rank.
    """
    values = np.asarray(scores, dtype=float)
    values = np.where(np.isfinite(values), values, np.nan)
    return np.where(np.isnan(values), len(values), 1 + (values > values[:, None]).sum(1))


def mean_rank(scores: Mapping[str, ArrayLike], power: float = 1) -> np.ndarray:
    """Returns each of T trials' mean of rank ** power over the validators. Lower is better.

    Args:
        scores: each validator's T scores. A trial with any score that is not finite has diverged, and takes
            the last rank from every validator.
        power: 1 for the mean rank, and more to punish a single bad rank.
    """
    columns = [np.asarray(values, dtype=float) for values in scores.values()]
    if len({column.shape for column in columns}) != 1 or columns[0].ndim != 1:
        shapes = dict(zip(scores, (column.shape for column in columns), strict=True))
        raise VPetError(f"ranking needs one score a trial from each validator, not the shapes {shapes}")
    table = np.stack(columns, 1)  # [T, validators]
    table[~np.isfinite(table).all(1)] = np.nan
    return np.power(ranks(table), power, dtype=float).mean(1)


def select(scores: Mapping[str, ArrayLike], power: float = 1, reserves: int = 0) -> int:
    """Returns the trial with the lowest `mean_rank`.

    The last `reserves` trials are other kinds of model, which the validators compare less reliably. One of
    those is selected only if every validator prefers it to the best of the rest.
    """
    table = np.array([*scores.values()], dtype=float)  # [validators, T]
    table[:, ~np.isfinite(table).all(0)] = -np.inf
    regular = dict(zip(scores, table[:, : table.shape[1] - reserves], strict=True))
    best = int(mean_rank(regular, power).argmin())
    better = np.flatnonzero((table > table[:, [best]]).all(0))
    return int(better[mean_rank(scores, power)[better].argmin()]) if len(better) else best
