"""A data set as its source gives it, with every label. Only this package sees it."""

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
    """All the images of a data set, each with its label and the part that it belongs to."""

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
    pixel_digests: np.ndarray | None = None  # [N, K]: images that share one, other than 0, are identical

    def conflicts(self) -> list[list[int]]:
        """The rows of each group of identical images with different labels."""
        return [rows for rows in self.twins if len(set(self.labels[rows]) - {UNLABELED}) > 1]

    def overlaps(self) -> list[list[int]]:
        """The rows of each group of identical images that are both in and outside the test data."""
        return [rows for rows in self.twins if len(set(self.parts[rows] == TEST)) > 1]

    @cached_property
    def twins(self) -> list[list[int]]:
        """The rows of each group of images with the same bytes, or with a pixel digest in common."""
        keys: list[tuple[int, object]] = [*enumerate(self.images.hashes.tolist())]
        if self.pixel_digests is not None:
            rows, columns = np.nonzero(self.pixel_digests)
            keys += zip(rows.tolist(), self.pixel_digests[rows, columns].tolist(), strict=True)
        first: dict[object, int] = {}
        group_of: dict[int, list[int]] = {}
        for row, key in keys:
            if (original := first.setdefault(key, row)) != row and key != NO_CONTENT:
                small, large = sorted((group_of.setdefault(n, [n]) for n in (row, original)), key=len)
                if small is not large:
                    large += small
                    group_of.update(dict.fromkeys(small, large))
        return sorted(sorted(group) for row, group in group_of.items() if row == group[0])

    def has_twin_in(self, mask: np.ndarray) -> np.ndarray:
        """[N] bool: true for an image that is in `mask`, or is identical to one that is."""
        found = mask.copy()
        for rows in self.twins:
            found[rows] = mask[rows].any()
        return found

    def names(self, rows: Sequence[int] | np.ndarray) -> tuple[str, ...]:
        """The names of the images at `rows`."""
        return tuple(self.images.names[row] for row in rows)

    def relative_names(self, rows: Sequence[int] | np.ndarray) -> tuple[str, ...]:
        """The names of the images at `rows`, as paths from the data set's folder."""
        return tuple(map(self.images.relative, self.names(rows)))


def rank_in_class(labels: np.ndarray) -> np.ndarray:
    """[N]: for each of the `labels`, how many earlier ones are the same."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def cut(hashes: np.ndarray, labels: np.ndarray, percents: Sequence[int]) -> np.ndarray:
    """[N]: the part of each image. The parts hold these `percents` of all images, and nearly of each class.

    `labels` are the classes. The content `hashes` do the shuffling,
    so the cut depends on no seed, file name or library version.
    """
    shuffled = np.argsort(hashes, kind="stable")
    labels = labels[shuffled]
    quantile = (rank_in_class(labels) + 0.5) / np.bincount(labels)[labels]
    order = shuffled[np.argsort(quantile, kind="stable")]
    ends = np.cumsum(percents) * len(order) // 100
    parts = np.empty(len(order), np.int64)
    parts[order] = np.searchsorted(ends, np.arange(len(order)), side="right")
    return parts


def some(items: Sequence[object], limit: int = 3, total: int | None = None) -> str:
    """The first `limit` of the `items` for a message of one line. `total` counts them, if more exist."""
    hidden = (len(items) if total is None else total) - limit
    return ", ".join(map(str, items[:limit])) + (f" and {hidden:,} more" if hidden > 0 else "")
