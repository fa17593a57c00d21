"""The job that decodes and resizes images, and the stream of chunks that it gives to a pass."""

import contextlib
import itertools
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from vpet_fast.cache.segments import Places, SegmentGone
from vpet_fast.data import Images, Unreadable
from vpet_fast.data.decode import cores
from vpet_fast.jobs.by_image import ByImage, Chunk, Layout
from vpet_fast.jobs.context import JobContext


@dataclass(frozen=True, eq=False)
class Pixels(ByImage):
    """Array "inputs", uint8 [N, 3, size, size].

    A pass over them does not wait for this job. It decodes what it must, and stores that only with `keep`.
    """

    kind = "pixels"
    version = 2
    images: Images
    size: int
    keep: bool = False
    share: float = 1.0  # of the images that it was cut from

    def _fields(self) -> dict[str, Any]:
        return {"images": self.images, "size": self.size}

    @property
    def layout(self) -> Layout:
        return {"inputs": ((3, self.size, self.size), np.uint8)}

    def on(self, images: Images) -> Self:
        return replace(self, images=images, share=min(1.0, self.share * len(images) / max(1, self.count)))

    @property
    def host_seconds(self) -> float:
        return self.count * (self.size / 224) ** 2 * 2e-3 / cores()

    def spare_bytes(self, context: JobContext) -> float:
        """How much more of these pixels may be stored if no training needs them."""
        taken = sum(segment.bytes for segment in self.locate(context).used)
        return context.cache.spare_bytes(taken, self.share)

    def run(self, context: JobContext) -> None:
        chunks = self.chunks(self.lacking(context))
        with contextlib.closing(self.stream(context, chunks, np.inf)) as stream:
            for done, _ in enumerate(stream, 1):
                context.report(self.digest, done / len(chunks))

    def run_ahead(self, context: JobContext, stop: threading.Event) -> None:
        """Stores what there is spare room for, until `stop` is set. It is for a thread beside other work."""
        chunks, room = self.chunks(self.lacking(context)), self.spare_bytes(context)
        fitting = np.cumsum([len(rows) for rows in chunks]) * 3 * self.size**2 <= room
        for _ in self._chunks(context, chunks[: fitting.sum()], room, stop):
            pass

    def stream(
        self, context: JobContext, chunks: Sequence[np.ndarray], room: float
    ) -> Generator[Chunk, None, None]:
        """The pixels of each chunk of rows, in any order. The next is made while the caller uses one.

        What has to be decoded is stored, for as long as it fits in `room` bytes.
        """
        stop = threading.Event()
        source = self._chunks(context, chunks, room, stop)
        with contextlib.closing(source), ThreadPoolExecutor(1) as thread:
            try:
                coming = thread.submit(next, source, None)
                while chunk := coming.result():
                    coming = thread.submit(next, source, None)
                    yield chunk
            finally:
                stop.set()

    def _chunks(
        self, context: JobContext, chunks: Sequence[np.ndarray], room: float, stop: threading.Event
    ) -> Generator[Chunk, None, None]:
        places = self.locate(context)
        found = places.found
        chunks = _interleaved(chunks, [found[rows].all() for rows in chunks])
        fresh = self.images.take([row for rows in chunks for row in rows[~found[rows]].tolist()])
        with contextlib.closing(fresh.read(self.size)) as decoded:
            until_stopped = itertools.takewhile(lambda _: not stop.is_set(), decoded)
            for rows in chunks:
                new = self._collect(rows[~found[rows]], until_stopped)
                if len(new.rows) + len(new.reasons) and (room := room - new.pixels.nbytes) >= 0:
                    self.store(context, new, {"inputs": new.pixels})
                if stop.is_set():
                    return
                yield _joined(new, self._stored(rows[found[rows]], places))
        self.table(context).merge_small()

    def _collect(self, rows: np.ndarray, decoded: Iterator[np.ndarray | Unreadable]) -> Chunk:
        pixels, reasons = np.empty((len(rows), 3, self.size, self.size), np.uint8), {}
        kept: list[int] = []
        for row, image in zip(rows.tolist(), decoded, strict=False):
            if isinstance(image, Unreadable):
                reasons[row] = image.reason
            else:
                pixels[len(kept)] = image
                kept.append(row)
        return Chunk(np.array(kept, int), pixels[: len(kept)], reasons)

    def _stored(self, rows: np.ndarray, places: Places) -> Chunk:
        some = places.take(rows)
        readable, reasons = some.readable, {int(rows[i]): reason for i, reason in some.reasons().items()}
        pixels = np.empty((readable.sum(), 3, self.size, self.size), np.uint8)
        try:
            return Chunk(rows[readable], some.take(readable).read("inputs", pixels), reasons)
        except SegmentGone:
            return self._collect(rows, self.images.take(rows).read(self.size))


def _interleaved(chunks: Sequence[np.ndarray], stored: list[bool]) -> list[np.ndarray]:
    """Spreads the stored chunks evenly among the others, so that the decoders work while those are run."""
    position, flags = np.empty(len(chunks)), np.array(stored, bool)
    for kind in (flags, ~flags):
        position[kind] = np.linspace(0, 1, kind.sum(), endpoint=False)
    return [chunks[i] for i in np.lexsort((~flags, position))]


def _joined(first: Chunk, second: Chunk) -> Chunk:
    """Both in the order of their rows, so that batches do not depend on what was cached."""
    reasons = dict(sorted((first.reasons | second.reasons).items()))
    if not len(first.rows) or not len(second.rows):
        return replace(first if len(first.rows) else second, reasons=reasons)
    rows = np.union1d(first.rows, second.rows)
    pixels = np.empty((len(rows), *first.pixels.shape[1:]), np.uint8)
    for part in (first, second):
        pixels[np.searchsorted(rows, part.rows)] = part.pixels
    return Chunk(rows, pixels, reasons)
