"""Jobs whose results are cached by image, so that any list of images costs only those that are new."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from vpet_fast.cache import segments
from vpet_fast.cache.hdf5 import CacheEntry
from vpet_fast.cache.segments import Places, StoredRows, Table
from vpet_fast.config import digest
from vpet_fast.data import Images, Unreadable
from vpet_fast.data.index import NO_CONTENT
from vpet_fast.jobs.base import Job
from vpet_fast.jobs.context import JobContext

Layout = dict[str, tuple[tuple[int, ...], Any]]  # the shape and type of one image's row in each array


@dataclass(frozen=True)
class Chunk:
    """Images that are decoded, run and stored together."""

    rows: np.ndarray  # the readable ones, as rows of a job's images
    pixels: np.ndarray
    reasons: dict[int, str]  # why each of the others could not be read


class ByImage(Job):
    """Its arrays have a row for each readable image. meta["skipped"] has the others, as (row, reason)."""

    images: Images
    size: int  # the side that they are resized to

    @property
    def layout(self) -> Layout:
        raise NotImplementedError

    def on(self, images: Images) -> Self:
        """The same job for other images."""
        raise NotImplementedError

    @property
    def count(self) -> int:
        return len(self.images)

    @property
    def bytes(self) -> int:
        return self.count * (16 + sum(np.empty(*row).nbytes for row in self.layout.values()))

    @cached_property
    def _table_key(self) -> str:
        return digest("by image", self.on(self.images.take([])))

    def table(self, context: JobContext) -> Table:
        return context.cache.table(self.kind, self._table_key)

    def locate(self, context: JobContext) -> Places:
        """Where its images are. Their segments count as used, so that eviction spares them."""
        places = self.table(context).locate(self.images.hashes)
        for segment in places.used:
            context.cache.touch(self.kind, segment.key)
        return places

    def lacking(self, context: JobContext) -> np.ndarray:
        """[N] bool: the images that have no result yet. A file without content never gets one."""
        return ~self.locate(context).found & (self.images.hashes != NO_CONTENT)

    def share_left(self, context: JobContext, planned: dict[str, Any] | None = None) -> float:
        # The start of a hash is enough for an estimate, and copies cost nothing.
        marks = np.sort(self.images.hashes[self.lacking(context)].astype("S8").view(np.uint64))
        marks = marks[np.diff(marks, prepend=~marks[:1]) != 0]  # many times as fast as np.unique's hash table
        if planned is not None:
            before = planned.get(self._table_key, marks[:0])
            marks = marks[~np.isin(marks, before, assume_unique=True)]
            planned[self._table_key] = np.concatenate([before, marks])
        return len(marks) / self.count

    def peek(self, context: JobContext, *prefixes: str) -> CacheEntry | None:
        places, empty = self.locate(context), self.images.hashes == NO_CONTENT
        if not (places.found | empty).all():
            return None
        # These files share one hash, so each is asked for its own reason.
        failures = zip(np.flatnonzero(empty).tolist(), self.images.take(empty).read(self.size), strict=True)
        reasons = places.reasons() | {
            row: each.reason for row, each in failures if isinstance(each, Unreadable)
        }
        readable = places.readable

        def remake() -> Places:
            while not (places := self.table(context).locate(self.images.hashes[readable])).found.all():
                context.read(self)
            return places

        arrays = {
            name: StoredRows(name, *row, places.take(readable), remake)
            for name, row in self.layout.items()
            if name.startswith(prefixes)
        }
        paths = sorted({path for segment in places.used for path in segment.meta["paths"]})
        return CacheEntry({"skipped": sorted(reasons.items()), "paths": paths}, arrays)

    @property
    def block(self) -> int:
        """The most images in a chunk. It is a power of two, like a batch."""
        return min(segments.ROWS, 2 ** int(math.log2(segments.BYTES / (3 * self.size**2))))

    def chunks(self, wanted: np.ndarray) -> list[np.ndarray]:
        """The rows of the `wanted` images in chunks, without copies.

        Chunks end at fixed places in the list, so a pass that resumes makes the batches of an unbroken one.
        """
        rows = np.flatnonzero(wanted)
        rows = rows[np.sort(np.unique(self.images.hashes[rows], return_index=True)[1])]
        chunks: list[np.ndarray] = []
        for part in np.split(rows, np.flatnonzero(np.diff(rows // self.block)) + 1) if len(rows) else ():
            if chunks and len(chunks[-1]) + len(part) <= self.block // 2:
                part = np.concatenate([chunks.pop(), part])
            chunks.append(part)
        return chunks

    def store(
        self, context: JobContext, chunk: Chunk, arrays: dict[str, np.ndarray], paths: Sequence[str] = ()
    ) -> None:
        """Writes the segment of a chunk."""
        hashes = self.images.hashes
        reasons = {hashes[row]: reason for row, reason in chunk.reasons.items()}
        self.table(context).add(hashes[chunk.rows], arrays, reasons, paths)

    @classmethod
    def divide(cls, jobs: Sequence[Self], count: int, context: JobContext) -> list[dict[Job, Job]]:
        """Gives each task a share of the images if there are enough, and otherwise a share of the jobs."""
        first, block = jobs[0], np.arange(jobs[0].count) // jobs[0].block
        if count == 1:
            return super().divide(jobs, count, context)
        left = np.unique(block[np.any([job.lacking(context) for job in jobs], 0)])
        if len(left) <= min(count - 1, len(jobs)):
            return super().divide(jobs, count, context)
        shares = (
            first.images.take(np.isin(block, some)) for some in np.array_split(left, min(count, len(left)))
        )
        return [{job.on(images): job for job in jobs} for images in shares]
