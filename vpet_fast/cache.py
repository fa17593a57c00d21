"""Immutable HDF5 entries, one file each: CACHE/entries/KIND/KEY.h5.

An entry is written under a scratch name and renamed, so it exists whole or not at all, and nothing needs a
lock. It holds contiguous arrays, which are read by memory map, and a JSON manifest with a hash of each.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np
import xxhash

from vpet_fast.data.atomic import replacing
from vpet_fast.errors import VPetError

FORMAT = 1
STALE_SECONDS = 24 * 3600  # after which a scratch file's writer is taken for dead
_HASH_BYTES = 2**20


class Entry(NamedTuple):
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]


class Listing(NamedTuple):
    kind: str
    key: str
    bytes: int
    used: float  # when it was last read or written


class Writer:
    """Fills one entry. Arrays larger than memory are reserved first and then appended to."""

    def __init__(self, file: h5py.File) -> None:
        self.meta: dict[str, Any] = {}
        self._file = file
        self._filled: dict[str, tuple[h5py.Dataset, int, xxhash.xxh3_64]] = {}

    def reserve(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        """Room for up to shape[0] rows."""
        dataset = self._file.create_dataset(name, shape, dtype, fill_time="never")
        self._filled[name] = dataset, 0, xxhash.xxh3_64()

    def append(self, name: str, rows: np.ndarray) -> None:
        dataset, count, hasher = self._filled[name]
        rows = np.ascontiguousarray(rows, dataset.dtype)
        dataset[count : count + len(rows)] = rows
        hasher.update(rows.data)
        self._filled[name] = dataset, count + len(rows), hasher

    def add(self, name: str, array: np.ndarray) -> None:
        """A whole array; one without axes is stored with one."""
        array = np.atleast_1d(array)
        self.reserve(name, array.shape, array.dtype)
        self.append(name, array)

    def _finish(self) -> None:
        arrays = {
            name: {
                "shape": [count, *dataset.shape[1:]],
                "dtype": dataset.dtype.str,
                "offset": dataset.id.get_offset() or 0,
                "xxh3": hasher.hexdigest(),
            }
            for name, (dataset, count, hasher) in self._filled.items()
        }
        manifest = np.frombuffer(json.dumps({"meta": self.meta, "arrays": arrays}).encode(), np.uint8)
        self._file.create_dataset("manifest", data=manifest, fletcher32=True)
        self._file.attrs["format"] = FORMAT


class Cache:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().absolute()
        self._verified: set[tuple[str, int, str]] = set()

    def path(self, kind: str, key: str) -> Path:
        return self.root / "entries" / kind / f"{key}.h5"

    def read(self, kind: str, key: str, *prefixes: str) -> Entry | None:
        """The entry, with the arrays whose names have these prefixes. A damaged one is removed: None."""
        path = self.path(kind, key)
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise VPetError(f"cannot read the cache entry {path}: {error.strerror}") from error
        with file:
            entry = self._parse(file, key, prefixes)
        with contextlib.suppress(OSError):  # it may be pruned by now, or on read-only storage
            path.unlink() if entry is None else os.utime(path)
        return entry

    def _parse(self, file: BinaryIO, key: str, prefixes: tuple[str, ...]) -> Entry | None:
        try:
            with h5py.File(file) as stored:  # checks the file's length and its metadata's checksums
                if (version := int(stored.attrs["format"])) > FORMAT:
                    raise VPetError(
                        f"the cache entry {file.name} has format {version}, and this vpet-fast reads up to "
                        f"{FORMAT}: upgrade it, or use another cache"
                    )
                manifest = json.loads(stored["manifest"][()].tobytes())
        except (OSError, KeyError, ValueError, RuntimeError, OverflowError):
            return None
        wanted = {name: spec for name, spec in manifest["arrays"].items() if name.startswith(prefixes)}
        content = np.asarray(np.memmap(file, mode="r")) if wanted else b""
        arrays = {}
        for name, spec in wanted.items():
            array = arrays[name] = np.ndarray(spec["shape"], spec["dtype"], content, spec["offset"])
            if (mark := (key, os.fstat(file.fileno()).st_ino, name)) not in self._verified:
                if _hash(file, spec["offset"], array.nbytes) != spec["xxh3"]:
                    return None
                self._verified.add(mark)
        return Entry(manifest["meta"], arrays)

    @contextlib.contextmanager
    def write(self, kind: str, key: str) -> Iterator[Writer]:
        """An entry that appears when the block ends well."""
        path = self.path(kind, key)
        try:
            with replacing(path) as scratch, scratch.open("w+b") as file:
                with h5py.File(file, "w", libver="v110", alignment_interval=64) as stored:
                    writer = Writer(stored)
                    yield writer
                    writer._finish()
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise VPetError(
                f"cannot write to the cache {self.root}: {error.strerror or error}. "
                "Finished work is kept; make room (vpet-fast cache prune) or choose another --cache"
            ) from error

    def remove(self, kind: str, key: str) -> None:
        self.path(kind, key).unlink(missing_ok=True)

    def listing(self) -> list[Listing]:
        """Every entry, the most recently used first."""
        found = []
        for path in self.root.glob("entries/*/*.h5"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found.append(Listing(path.parent.name, path.stem, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: -entry.used)

    def prune(
        self, kinds: tuple[str, ...] = (), older_than: float = 0, keep_bytes: float = 0, dry_run: bool = False
    ) -> list[Listing]:
        """Removes entries of these kinds (default: all) unused for `older_than` seconds, the least recently
        used first, until the cache fits `keep_bytes`. A running sweep remakes what it still needs."""
        entries, now, removed = self.listing(), time.time(), []
        total = sum(entry.bytes for entry in entries)
        for entry in reversed(entries):
            if (
                total > keep_bytes
                and entry.kind in (kinds or [entry.kind])
                and now - entry.used >= older_than
            ):
                total -= entry.bytes
                removed.append(entry)
        if not dry_run:
            for entry in removed:
                self.remove(entry.kind, entry.key)
            for scratch in self.root.glob("entries/*/.*.tmp"):
                with contextlib.suppress(FileNotFoundError):
                    if now - scratch.stat().st_mtime > STALE_SECONDS:
                        scratch.unlink()
        return removed


def _hash(file: BinaryIO, offset: int, size: int) -> str:
    hasher = xxhash.xxh3_64()
    file.seek(offset)
    for start in range(0, size, _HASH_BYTES):
        hasher.update(file.read(min(_HASH_BYTES, size - start)))
    return hasher.hexdigest()
