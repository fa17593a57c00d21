"""A data set as its source gives it, with every label. Never leaves this package."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vpet_fast.data.images import Images
from vpet_fast.data.index import NO_CONTENT

UNLABELED = -1
TRAIN, VALIDATION, TEST = range(3)


@dataclass(frozen=True)
class Splits:
    name: str
    source: str
    classes: tuple[str, ...]
    images: Images
    labels: np.ndarray  # [N] int64: an index of `classes`, or UNLABELED
    parts: np.ndarray  # [N]: TRAIN, VALIDATION or TEST
    published: bool = False  # others report results on this split, so no image may be dropped
    chosen: np.ndarray | None = None  # the labelled rows, where the source fixes them
    flip: bool = True
    notes: tuple[str, ...] = ()

    def conflicts(self) -> list[tuple[str, ...]]:
        """The names of each group of byte-identical images with different labels."""
        return [self.names(rows) for rows in self.twins if len(set(self.labels[rows]) - {UNLABELED}) > 1]

    def overlaps(self) -> list[tuple[str, ...]]:
        """The names of each group of byte-identical images both in and outside the test data."""
        return [self.names(rows) for rows in self.twins if len(set(self.parts[rows] == TEST)) > 1]

    @cached_property
    def twins(self) -> list[list[int]]:
        """The rows of each group of byte-identical images."""
        hashes = self.images.hashes.tolist()
        first: dict[bytes, int] = {}
        groups: dict[int, list[int]] = {}
        for row, content in enumerate(hashes):
            if (original := first.setdefault(content, row)) != row and content != NO_CONTENT:
                groups.setdefault(original, [original]).append(row)
        return list(groups.values())

    def has_twin_in(self, mask: np.ndarray) -> np.ndarray:
        """[N] bool: is in `mask`, or byte-identical to an image that is."""
        found = mask.copy()
        for rows in self.twins:
            found[rows] = mask[rows].any()
        return found

    def names(self, rows: Sequence[int]) -> tuple[str, ...]:
        return tuple(self.images.names[row] for row in rows)


def rank_in_class(labels: np.ndarray) -> np.ndarray:
    """[N]: how many earlier entries have the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def cut(hashes: np.ndarray, labels: np.ndarray, percents: Sequence[int]) -> np.ndarray:
    """[N]: the part of each image, the parts having these shares of the whole and, nearly, of each class.

    Content hashes do the shuffling, so the cut depends on no seed, file name or library version.
    """
    shuffled = np.argsort(hashes, kind="stable")
    labels = labels[shuffled]
    quantile = (rank_in_class(labels) + 0.5) / np.bincount(labels)[labels]
    order = shuffled[np.argsort(quantile, kind="stable")]
    ends = np.cumsum(percents) * len(order) // 100
    parts = np.empty(len(order), np.int64)
    parts[order] = np.searchsorted(ends, np.arange(len(order)), side="right")
    return parts


def some(items: Sequence[object], limit: int = 3) -> str:
    """The first few items, for a message of one line."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more
