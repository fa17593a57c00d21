"""The images of a data set that may have no labels yet."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import xxhash

from vpet_fast.data import Images
from vpet_fast.data.decode import ValueRange
from vpet_fast.data.given import range_of
from vpet_fast.data.sources import lists, own
from vpet_fast.data.sources.benchmark import BENCHMARK
from vpet_fast.data.sources.catalog import read_source
from vpet_fast.data.sources.label_tables import Columns
from vpet_fast.data.sources.listing import ListedImage, class_names
from vpet_fast.data.splits import TRAIN, UNLABELED
from vpet_fast.data.tables import path_cell
from vpet_fast.data.walk import absolute
from vpet_fast.errors import VPetError, exists


@dataclass(frozen=True)
class Pool:
    """A data set's images in random order, so that the first few are a fair sample. No file is opened yet."""

    root: Path  # its folder or table
    entries: list[ListedImage]
    notes: list[str]
    tables: tuple[Path, ...] = ()  # the label tables that were read
    images: Images | None = None  # of a built-in or published set, whose images are no files of their own

    @classmethod
    def of(cls, dataset: str | Path, columns: Columns, cache_dir: Path, seed: int) -> Self:
        """Any data set. Its labels are ignored if it is not the user's own and has no image without one.

        Args:
            dataset: a folder, a table, a built-in name or hf:OWNER/NAME.
            columns: the columns that the user named.
            cache_dir: holds the index of file hashes.
            seed: orders the images.
        """
        if root := own_root(dataset):
            return cls.at(root, columns, seed)
        splits, _ = read_source(
            dataset, shots=1, cache_dir=cache_dir, path_column=columns.path, label_column=columns.label
        )
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(splits.parts == TRAIN))
        hide = bool((splits.labels[rows] != UNLABELED).all())
        labels = [
            None if hide or label == UNLABELED else splits.classes[label] for label in splits.labels[rows]
        ]
        images = splits.images.take(rows)
        entries = [ListedImage(name, label, TRAIN) for name, label in zip(images.names, labels, strict=True)]
        notes = [f"Every image of {splits.name} has a label, so its labels are ignored."] * hide
        return cls(Path(splits.name), entries, notes, images=images)

    @classmethod
    def at(cls, root: Path, columns: Columns, seed: int, without: Path | None = None) -> Self:
        """The user's own data set.

        Args:
            root: its folder or table.
            columns: the columns that the user named.
            seed: orders the images.
            without: a label table in the folder that is not to be read.
        """
        listing = (
            own.list_table(root, columns) if root.is_file() else own.list_images(root, columns, True, without)
        )
        names = class_names(root, {entry.label for entry in listing.entries if entry.label})
        entries = (
            ListedImage(path, names.get(label or ""), TRAIN if label and label not in names else part)
            for path, label, part in listing.entries
        )
        return cls(root, [], listing.notes, listing.tables).including(entries, seed)

    @property
    def folder(self) -> Path:
        """The folder that holds the images, or their table."""
        return self.root.parent if self.root.is_file() else self.root

    def including(self, entries: Iterable[ListedImage], seed: int) -> Self:
        """With these `entries` too, unless it has their images. Added files leave the order of the others."""
        by_path = {entry.path: entry for entry in (*entries, *self.entries)}
        folder = self.folder
        order = sorted(
            by_path, key=lambda path: xxhash.xxh64_intdigest(os.fsencode(path_cell(path, folder)), seed)
        )
        return replace(self, entries=[by_path[path] for path in order])

    def open(
        self, rows: Sequence[int] | np.ndarray, cache_dir: Path, value_range: ValueRange | None
    ) -> Images:
        """Hashes the images at `rows`, and chooses their range as a sweep does unless `value_range` is given.

        What is found out is kept in `cache_dir`.
        """
        if self.images is not None:
            images = self.images.take(rows)
        else:  # The index holds one list a root, and a part must not take the place of the whole.
            key = self.root if len(rows) == len(self.entries) else self.root / ".part"
            paths = [self.entries[row].path for row in rows]
            images = replace(Images.from_files(paths, key, cache_dir), root=self.root)
        if value_range is None:
            parts = np.array([self.entries[row].part for row in rows])
            value_range = range_of(images, cache_dir, self.root.name, parts)
        return replace(images, value_range=value_range)


def own_root(dataset: str | Path) -> Path | None:
    """The absolute path of `dataset` if it is the user's own folder or table, and otherwise None."""
    if not isinstance(dataset, str | os.PathLike) or os.fspath(dataset) in ("digits", *BENCHMARK):
        return None
    path = absolute(dataset)
    return path if exists(path) and not lists.layout_of(path) else None


def check_seed(seed: int) -> None:
    """Refuses a `seed` that no sweep would take."""
    if not 0 <= seed < 2**31:
        raise VPetError(f"seed must be from 0 to {2**31 - 1:,}")
