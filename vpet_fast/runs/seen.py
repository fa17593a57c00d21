"""Which images a model was trained on, so that `evaluate` can name them without the training data."""

from typing import NamedTuple, Self

import numpy as np

from vpet_fast.data import Dataset

MAX_POOL = 50_000  # images; a larger pool is not recorded, to keep the model file small


class Seen(NamedTuple):
    """The first 64 bits of each training image's content hash, as int64."""

    labeled: np.ndarray
    pool: np.ndarray

    @classmethod
    def of(cls, data: Dataset, uses_pool: bool) -> Self:
        """The images of `data` that a method trains on."""
        pool = data.pool.hashes[: len(data.pool) * (uses_pool and len(data.pool) <= MAX_POOL)]
        return cls(np.unique(_shorten(data.labeled.hashes)), np.unique(_shorten(pool)))

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[N] bool each: true for the images that were trained on with a label, and without one."""
        short = _shorten(hashes)
        labeled = np.isin(short, self.labeled)
        return labeled, np.isin(short, self.pool) & ~labeled


def _shorten(hashes: np.ndarray) -> np.ndarray:
    return np.array([int(text[:16] or b"0", 16) for text in hashes.tolist()], np.uint64).view(np.int64)
