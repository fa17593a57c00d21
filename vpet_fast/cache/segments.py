"""Results that are found by image: a table is a folder of immutable segments, each an ordinary entry.

A segment's array "images" holds content hashes, and its other arrays have a row for each. The images that
could not be read come last and have no row; meta["reasons"] says why.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import xxhash

from vpet_fast.cache import hdf5
from vpet_fast.cache.store import Cache
from vpet_fast.errors import VPetError

ROWS = 1024  # the most images in a segment
BYTES = 160 * 2**20  # and the most pixels
MOST_SMALL = 16  # segments of under a quarter of that, before they are merged
ATTEMPTS = 8


class SegmentGone(Exception):
    """A segment was pruned, merged or found damaged after it had been listed."""


def _words(hashes: np.ndarray) -> np.ndarray:
    """[N] hashes of 32 hex digits -> [N, 2] uint64, which sort ten times as fast."""
    digits = hashes.tobytes().replace(b"\0", b"0").decode()
    return np.frombuffer(bytes.fromhex(digits), "<u8").reshape(-1, 2)


class Segment:
    """One file of a table. It is opened anew for each read, so a table of any size holds no file open."""

    def __init__(self, cache: Cache, kind: str, key: str) -> None:
        self.cache, self.kind, self.key = cache, kind, key
        self._status: os.stat_result | None = None
        self._verified: set[str] = set()
        with self._open() as file:
            manifest = hdf5.read_manifest(file)
        if not manifest:
            raise self._damaged()
        self.meta, self.specs = manifest["meta"], manifest["arrays"]
        self.images = np.array(self.array("images"))
        self.count = len(self.images) - len(self.meta["reasons"])  # of its rows

    @property
    def bytes(self) -> int:
        return self._status.st_size if self._status else 0

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        if not (file := self.cache.open(self.kind, self.key)):
            raise SegmentGone
        with file:
            status = os.fstat(file.fileno())
            self._status = self._status or status
            if (status.st_ino, status.st_size) != (self._status.st_ino, self._status.st_size):
                raise self._gone()
            yield file

    def _gone(self) -> SegmentGone:
        self.cache.table(self.kind, self.key.partition("/")[0]).forget(self)
        return SegmentGone()

    def _damaged(self) -> SegmentGone:
        assert self._status
        self.cache.discard(self.kind, self.key, self._status)
        return self._gone()

    def array(self, name: str) -> np.ndarray:
        """One of its arrays by memory map. The first call checks its hash."""
        with self._open() as file:
            if name not in self._verified and not hdf5.is_sound(file, self.specs[name]):
                raise self._damaged()
            self._verified.add(name)
            return hdf5.mapped(file, self.specs[name])[0]

    def prefetch(self, name: str, rows: np.ndarray, row_bytes: int) -> None:
        """Asks the disk for these rows of an array, without waiting."""
        with contextlib.suppress(SegmentGone), self._open() as file:
            for start in (self.specs[name]["offset"] + rows * row_bytes).tolist():
                os.posix_fadvise(file.fileno(), start, row_bytes, os.POSIX_FADV_WILLNEED)


@dataclass(frozen=True)
class Places:
    """Where each of N images is in a table."""

    segments: Sequence[Segment]
    which: np.ndarray  # [N]: its segment, or -1 if it is in none
    rows: np.ndarray  # [N]: its place there

    @property
    def found(self) -> np.ndarray:
        return self.which >= 0

    @property
    def used(self) -> list[Segment]:
        return [self.segments[i] for i in np.flatnonzero(np.bincount(self.which[self.found])).tolist()]

    @property
    def readable(self) -> np.ndarray:
        """[N] bool: true for an image that has a row."""
        return self.rows < np.array([*(segment.count for segment in self.segments), -1])[self.which]

    def reasons(self) -> dict[int, str]:
        """Why each image that was found without a row could not be read."""
        reasons = {}
        for i in np.flatnonzero(self.found & ~self.readable).tolist():
            segment = self.segments[self.which[i]]
            reasons[i] = segment.meta["reasons"][self.rows[i] - segment.count]
        return reasons

    def take(self, images: np.ndarray | slice) -> "Places":
        return Places(self.segments, self.which[images], self.rows[images])

    def by_segment(self) -> Iterator[tuple[Segment, np.ndarray]]:
        """Each segment, with those of the images that are in it."""
        order = self.which.argsort(kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(self.which[order])) + 1) if len(order) else ():
            yield self.segments[self.which[group[0]]], group

    def read(self, name: str, out: np.ndarray) -> np.ndarray:
        """Fills `out` with the images' rows of an array. They must all be readable."""
        for segment, group in self.by_segment():
            array, rows, first, last = segment.array(name), self.rows[group], int(group[0]), int(group[-1])
            if last - first == len(group) - 1:  # this saves a copy
                array.take(rows, 0, out[first : last + 1], "clip")
            else:
                out[group] = array[rows]
        return out


class Table:
    """The segments under one key. Any number of processes may read and add to it at once."""

    def __init__(self, cache: Cache, kind: str, key: str) -> None:
        self.cache, self.kind, self.key = cache, kind, key
        self._segments: dict[str, Segment] = {}
        self._lock = threading.RLock()
        # The listed segments; their images in the order of the hashes; and each image's segment and row.
        self._index: tuple[list[Segment], np.ndarray, np.ndarray, np.ndarray] | None = None

    def segments(self) -> list[Segment]:
        """The sound segments that are on the disk now."""
        folder = self.cache.root / "entries" / self.kind / self.key
        with self._lock:
            known, self._segments = self._segments, {}
            for key in sorted(f"{self.key}/{path.stem}" for path in folder.glob("[0-9a-f]" * 32 + ".h5")):
                with contextlib.suppress(SegmentGone):
                    self._segments[key] = known.get(key) or Segment(self.cache, self.kind, key)
            return list(self._segments.values())

    def forget(self, segment: Segment) -> None:
        """Makes the next listing open the segment's file anew."""
        with self._lock:
            self._segments.pop(segment.key, None)

    def locate(self, hashes: np.ndarray) -> Places:
        """Finds the images with these content hashes."""
        with self._lock:
            if not (segments := self.segments()):
                return Places([], np.full(len(hashes), -1), np.zeros(len(hashes), int))
            if not self._index or self._index[0] != segments:
                images = np.concatenate([s.images for s in segments])
                sizes = [len(s.images) for s in segments]
                which = np.repeat(np.arange(len(segments), dtype=np.int32), sizes)
                rows = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
                order = images[:, 0].argsort(kind="stable")
                self._index = segments, images[order].T.copy(), which[order], rows[order]
            _, (first, second), which, rows = self._index
        wanted = _words(hashes)
        at = np.searchsorted(first, wanted[:, 0]).clip(max=len(first) - 1)
        found = (first[at] == wanted[:, 0]) & (second[at] == wanted[:, 1])
        return Places(segments, np.where(found, which[at], -1), np.where(found, rows[at], 0))

    def add(
        self,
        hashes: np.ndarray,
        arrays: Mapping[str, np.ndarray],
        reasons: Mapping[bytes, str],
        paths: Sequence[str] = (),
    ) -> None:
        """Writes a segment.

        Args:
            hashes: the content hashes of the images that have a row.
            arrays: those rows.
            reasons: why other images could not be read, by their hashes.
            paths: the fast paths that made the rows.
        """
        images = _words(np.concatenate([hashes, np.array(list(reasons), hashes.dtype)]))
        self._write(images, arrays, {"reasons": list(reasons.values()), "paths": list(paths)})

    def _write(self, images: np.ndarray, arrays: Mapping[str, np.ndarray], meta: dict[str, Any]) -> str:
        key = f"{self.key}/{xxhash.xxh3_128_hexdigest(images.tobytes())}"
        with self.cache.write(self.kind, key) as entry:
            entry.meta = meta
            for name, array in {"images": images, **arrays}.items():
                entry.add(name, array)
        return key

    def merge_small(self) -> None:
        """Merges the segments of many small additions, since each file costs a pass a millisecond."""
        small = [s for s in self.segments() if len(s.images) < ROWS // 4 and s.bytes < BYTES // 4]
        while len(small) > MOST_SMALL:
            rows, sizes = np.cumsum([(len(s.images), s.bytes) for s in small], 0).T
            count = int(((rows <= ROWS) & (sizes <= BYTES)).sum())
            with contextlib.suppress(SegmentGone):  # another process has got there first
                self._merge(small[:count])
            del small[:count]

    def _merge(self, parts: list[Segment]) -> None:
        names = parts[0].specs.keys() - {"images"}
        merged = self._write(
            np.concatenate([s.images[: s.count] for s in parts] + [s.images[s.count :] for s in parts]),
            {name: np.concatenate([np.array(s.array(name)) for s in parts]) for name in sorted(names)},
            {
                "reasons": [reason for s in parts for reason in s.meta["reasons"]],
                "paths": sorted({path for s in parts for path in s.meta["paths"]}),
            },
        )
        for key in {s.key for s in parts} - {merged}:
            self.cache.remove(self.kind, key)


class Rows:
    """A read-only array that is made a few rows at a time, so it need never be whole in memory.

    Subclasses fill in `_read`. An index is a slice, a row number or an array of those.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)

    def _read(self, rows: np.ndarray | slice) -> np.ndarray:
        raise NotImplementedError

    def prefetch(self, rows: np.ndarray) -> None:
        """Says that these scattered rows are about to be read."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, slice):
            return self._read(index)
        return self._read(np.ravel(index)).reshape(*np.shape(index), *self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class StoredRows(Rows):
    """One array of a table, for the images at `places`. If a segment goes, `remake` finds them again."""

    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: Any, places: Places, remake: Callable[[], Places]
    ) -> None:
        super().__init__((len(places.which), *shape), dtype)
        self.name, self.places, self.remake = name, places, remake

    def _read(self, rows: np.ndarray | slice) -> np.ndarray:
        for _ in range(ATTEMPTS + len(self.places.segments)):  # each damaged one is found on its own
            some = self.places.take(rows)
            with contextlib.suppress(SegmentGone):
                return some.read(self.name, np.empty((len(some.which), *self.shape[1:]), self.dtype))
            self.places = self.remake()
        raise VPetError("the cache's segments are removed or damaged as soon as they are written")

    def prefetch(self, rows: np.ndarray) -> None:
        if hasattr(os, "posix_fadvise"):  # macOS and Windows have none
            some = self.places.take(rows.ravel())
            for segment, group in some.by_segment():
                segment.prefetch(self.name, some.rows[group].astype(int), self.nbytes // len(self))
