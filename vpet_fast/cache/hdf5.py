"""One cache entry as an HDF5 file: contiguous arrays, read by memory map, and a manifest of their hashes."""

import contextlib
import io
import json
import math
import mmap
import os
import signal
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np
import xxhash

from vpet_fast.errors import VPetError

FORMAT = 1
_RECHECKED_BYTES = 2**24  # a larger array is verified once a process, a smaller one at every read
_HASH_BYTES = 2**20


class CacheEntry(NamedTuple):
    """A job's result: JSON values and read-only arrays."""

    meta: dict[str, Any]
    arrays: dict[str, Any]  # NumPy's, or `Rows` for a job that is cached by image


class _Scratch(io.FileIO):
    """A file that keeps its first error for `check`: HDF5 crashes the process after a failed write."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0

    def check(self) -> None:
        if self.error:
            raise self.error


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back from HDF5, which would take it for a failed read or write."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


class EntryWriter:
    """Fills one entry. Arrays larger than memory are reserved first and then appended to.

    HDF5 only lays the file out. Rows go straight to their place, so that a full disk stops the job at once.
    """

    @_uninterrupted()
    def __init__(self, path: Path) -> None:
        self.meta: dict[str, Any] = {}
        self._file = _Scratch(path, "w+")
        self._layout = h5py.File(self._file, "w", libver="v110", alignment_interval=64)
        self._filled: dict[str, tuple[h5py.Dataset, int, xxhash.xxh3_64]] = {}
        self._scalars: set[str] = set()

    @_uninterrupted()
    def reserve(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        """Makes room for up to shape[0] rows."""
        early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        dataset = self._layout.create_dataset(name, shape, dtype, dcpl=early, fill_time="never")
        self._filled[name] = dataset, 0, xxhash.xxh3_64()

    def append(self, name: str, rows: np.ndarray) -> None:
        dataset, count, hasher = self._filled[name]
        rows = np.ascontiguousarray(rows, dataset.dtype)
        assert rows.shape[1:] == dataset.shape[1:] and count + len(rows) <= len(dataset)
        if rows.size:
            self._file.seek(dataset.id.get_offset() + count * rows[0].nbytes)
            self._file.write(rows.reshape(-1).view(np.uint8))
            self._file.check()
        hasher.update(rows.data)
        self._filled[name] = dataset, count + len(rows), hasher

    def add(self, name: str, array: np.ndarray) -> None:
        """Writes a whole array. A scalar is stored with one axis."""
        if not array.ndim:
            self._scalars.add(name)
        array = np.atleast_1d(array)
        self.reserve(name, array.shape, array.dtype)
        self.append(name, array)

    @_uninterrupted()
    def finish(self, durable: bool = True) -> None:
        """Completes the file, and if it must be `durable`, waits until it is on the disk."""
        arrays = {
            name: {
                "shape": [] if name in self._scalars else [count, *dataset.shape[1:]],
                "dtype": dataset.dtype.str,
                "offset": dataset.id.get_offset() or 0,
                "xxh3": hasher.hexdigest(),
            }
            for name, (dataset, count, hasher) in self._filled.items()
        }
        manifest = np.frombuffer(json.dumps({"meta": self.meta, "arrays": arrays}).encode(), np.uint8)
        self._layout.create_dataset("manifest", data=manifest, fletcher32=True)
        self._layout.attrs["format"] = FORMAT
        self._layout.close()
        self._file.check()
        if durable:
            os.fsync(self._file.fileno())

    @_uninterrupted()
    def close(self) -> None:
        self._layout.close()
        self._file.close()


def read_manifest(file: BinaryIO) -> dict[str, Any] | None:
    """The entry's "meta", and under "arrays" each one's place and hash. None if it is damaged."""
    try:
        with _uninterrupted(), h5py.File(file) as stored:  # checks the length and the metadata
            if (version := int(stored.attrs["format"])) > FORMAT:
                raise VPetError(
                    f"the cache entry {file.name} has format {version}, and this vpet-fast reads up to "
                    f"{FORMAT}: upgrade it, or use another cache"
                )
            return json.loads(stored["manifest"][()].tobytes())
    except (OSError, KeyError, ValueError, RuntimeError, OverflowError):
        return None


def read(file: BinaryIO, prefixes: tuple[str, ...], verified: set[Hashable]) -> CacheEntry | None:
    """The entry with the arrays whose names have these prefixes, or None if it is damaged.

    `verified` remembers the large arrays that this process has already checked.
    """
    if not (manifest := read_manifest(file)):
        return None
    wanted = {name: spec for name, spec in manifest["arrays"].items() if name.startswith(prefixes)}
    arrays = dict(zip(wanted, mapped(file, *wanted.values()), strict=True))
    for name, spec in wanted.items():
        if (mark := (file.name, os.fstat(file.fileno()).st_ino, name)) not in verified:
            if not is_sound(file, spec):
                return None
            if arrays[name].nbytes > _RECHECKED_BYTES:
                verified.add(mark)
    return CacheEntry(manifest["meta"], arrays)


def mapped(file: BinaryIO, *specs: dict[str, Any]) -> list[np.ndarray]:
    """The arrays that these parts of a manifest describe, on one memory map."""
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if specs else b""
    return [np.ndarray(spec["shape"], spec["dtype"], content, spec["offset"]) for spec in specs]


def is_sound(file: BinaryIO, spec: dict[str, Any]) -> bool:
    """True if the array that this part of a manifest describes still has its hash."""
    hasher, size = xxhash.xxh3_64(), math.prod(spec["shape"]) * np.dtype(spec["dtype"]).itemsize
    file.seek(spec["offset"])
    for start in range(0, size, _HASH_BYTES):
        hasher.update(file.read(min(_HASH_BYTES, size - start)))
    return hasher.hexdigest() == spec["xxh3"]


def is_foreign(path: Path) -> bool:
    """True for a sound HDF5 file that is not a cache entry."""
    with (
        contextlib.suppress(OSError, RuntimeError),
        path.open("rb") as file,
        _uninterrupted(),
        h5py.File(file) as stored,
    ):
        return "format" not in stored.attrs or "manifest" not in stored
    return False
