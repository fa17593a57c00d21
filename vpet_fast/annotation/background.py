"""Embeds a pool on a thread of its own, so that labelling need not wait for all of it."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpet_fast.annotation.pool import Pool
from vpet_fast.data import Images
from vpet_fast.data.decode import ValueRange
from vpet_fast.embedding import Embedder
from vpet_fast.errors import VPetError
from vpet_fast.labeling.picking import Picker
from vpet_fast.labeling.similarity import Points

FIRST_IMAGES = 1024  # are opened before the others, which may take minutes to hash
FIRST_SECONDS = 5.0  # of embedding, after which the first suggestions are made
CHUNK_SECONDS = 2.0
GROWTH = 1.25  # The points are made again when there are this many times as many images.


class Snapshot(NamedTuple):
    """The images that have been embedded so far."""

    rows: np.ndarray  # [n]: their rows in the pool, in order
    places: np.ndarray  # [N]: each pool image's place among them, or -1
    contents: np.ndarray  # [n]: a number that copies of one file share
    points: Points
    picker: Picker


class BackgroundEmbedding:
    """A thread that embeds a pool chunk by chunk, and publishes what it has.

    Args:
        pool: the images.
        embedder: makes the embedder, which may have to download weights.
        cache_dir: holds the index of file hashes.
        value_range: the user's, or None to choose one.
        on_note: is told why the thread stopped, if it fails.

    Attributes:
        snapshot: the newest, or None before the first.
        urgent: the rows to embed first, which anyone may replace.
        seen: [N] bool, true for an image that is embedded or unreadable.
        unreadable: the rows that could not be read. The set is replaced, never changed.
        error: why the thread stopped early, or None.
    """

    def __init__(
        self,
        pool: Pool,
        embedder: Callable[[], Embedder],
        cache_dir: Path,
        value_range: ValueRange | None,
        on_note: Callable[[str], None],
    ) -> None:
        self.snapshot: Snapshot | None = None
        self.urgent = np.empty(0, int)
        self.seen = np.zeros(len(pool.entries), bool)
        self.unreadable: frozenset[int] = frozenset()
        self.error: str | None = None
        self.value_range = value_range
        self._open = lambda rows: pool.open(rows, cache_dir, value_range)
        self._make_embedder, self._on_note = embedder, on_note
        self._features: list[np.ndarray] = []
        self._hashes = np.zeros(len(self.seen), "S32")
        self._chunk, self._seconds, self._published = 32, 0.0, np.zeros_like(self.seen)
        self._stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name="embedding", daemon=True)

    def stop(self) -> None:
        """Ends the thread after its chunk, which stays in the cache. A download is not waited for."""
        self._stopping.set()
        if self.thread.is_alive():
            self.thread.join(10 * CHUNK_SECONDS if self._features else CHUNK_SECONDS)

    def _run(self) -> None:
        try:
            with contextlib.closing(self._make_embedder()) as embedder:
                every = np.arange(len(self.seen))
                if len(every) > FIRST_IMAGES:
                    first = np.union1d(every[:FIRST_IMAGES], self.urgent[:FIRST_IMAGES])
                    self._embed(embedder, first, until_snapshot=True)
                self._embed(embedder, every)
        except Exception as error:
            self.error = str(error) if isinstance(error, VPetError) else repr(error)
            self._on_note(f"Stopped reading the images: {self.error}")
            if not isinstance(error, VPetError):
                raise

    def _embed(self, embedder: Embedder, rows: np.ndarray, until_snapshot: bool = False) -> None:
        """Embeds the images at `rows`: the cached ones at once, then the urgent ones, then the rest."""
        if self._stopping.is_set():
            return
        images = self._open(rows)
        if images.value_range != self.value_range:  # All the images need another range than the first did.
            self.value_range, self.seen[:] = images.value_range, False
        if (cached := embedder.cached(images) & ~self.seen[rows]).any():
            self._add(embedder, images.take(cached), rows[cached])
        while len(left := np.flatnonzero(~self.seen[rows])) and not self._stopping.is_set():
            urgent = np.isin(rows[left], self.urgent)
            if self._is_due(bool(urgent.any())):
                self._publish()
                if until_snapshot and self.snapshot:
                    return
            chunk = np.sort(left[np.argsort(~urgent, kind="stable")[: self._chunk]])
            start = time.monotonic()
            self._add(embedder, images.take(chunk), rows[chunk])
            self._seconds += (seconds := time.monotonic() - start)
            self._chunk = int(np.clip(len(chunk) * CHUNK_SECONDS / seconds, 16, 4 * self._chunk))
        if not self._stopping.is_set():
            self._publish()

    def _is_due(self, urgent_left: bool) -> bool:
        """True if there is enough that is new for a snapshot."""
        if self.snapshot is None:
            return self._seconds >= FIRST_SECONDS or bool(self.seen.sum() >= FIRST_IMAGES)
        waiting = not urgent_left and not self._published[self.urgent].all()
        return waiting or bool(self.seen.sum() >= GROWTH * self._published.sum())

    def _add(self, embedder: Embedder, images: Images, rows: np.ndarray) -> None:
        features, read, skipped = embedder(images)
        if len(read):
            self._features = self._features or [
                np.empty((len(self.seen), f.shape[1]), f.dtype) for f in features
            ]
            for whole, part in zip(self._features, features, strict=True):
                whole[rows[read]] = part
        self.unreadable |= {int(rows[row]) for row, _ in skipped}
        self._hashes[rows], self.seen[rows] = images.hashes, True

    def _publish(self) -> None:
        self._published = self.seen.copy()
        if len(rows := np.setdiff1d(np.flatnonzero(self.seen), list(self.unreadable)).astype(int)):
            places = np.full(len(self.seen), -1)
            places[rows] = np.arange(len(rows))
            points = Points.of([features[rows] for features in self._features])
            _, contents = np.unique(self._hashes[rows], return_inverse=True)
            self.snapshot = Snapshot(rows, places, contents, points, Picker(points.smooth))
