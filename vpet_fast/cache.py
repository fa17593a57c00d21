"""Immutable HDF5 entries, one file each: CACHE/entries/KIND/KEY.h5.

An entry is written under a scratch name and then linked, so it exists whole or not at all, and nothing needs
a lock. It holds contiguous arrays, which are read by memory map, and a JSON manifest with a hash of each.
"""

import contextlib
import io
import json
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np
import psutil
import xxhash

from vpet_fast.errors import VPetError

FORMAT = 1
STALE_SECONDS = 3600  # without a write, after which a scratch file's writer is taken for dead
_RECHECKED_BYTES = 2**24  # a larger array is verified once a process, a smaller one at every read
_HASH_BYTES = 2**20


class Entry(NamedTuple):
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]


class Listing(NamedTuple):
    kind: str
    key: str
    bytes: int
    used: float  # when it was last read or written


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


class Writer:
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
        """Room for up to shape[0] rows."""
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
        """A whole array. To HDF5, one without axes has one."""
        if not array.ndim:
            self._scalars.add(name)
        array = np.atleast_1d(array)
        self.reserve(name, array.shape, array.dtype)
        self.append(name, array)

    @_uninterrupted()
    def _finish(self) -> None:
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
        os.fsync(self._file.fileno())

    @_uninterrupted()
    def close(self) -> None:
        self._layout.close()
        self._file.close()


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
            entry, opened = self._parse(file, key, prefixes), os.fstat(file.fileno())
        with contextlib.suppress(OSError):  # it may be pruned by now, or on read-only storage
            if entry:
                os.utime(path)
            elif os.path.samestat(path.stat(), opened):  # not yet rebuilt by another
                path.unlink()
        return entry

    def _parse(self, file: BinaryIO, key: str, prefixes: tuple[str, ...]) -> Entry | None:
        try:
            with _uninterrupted(), h5py.File(file) as stored:  # checks the length and the metadata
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
                if array.nbytes > _RECHECKED_BYTES:
                    self._verified.add(mark)
        return Entry(manifest["meta"], arrays)

    @contextlib.contextmanager
    def write(self, kind: str, key: str, replace: bool = False) -> Iterator[Writer]:
        """An entry that appears when the block ends well. Of two writers the first wins, unless `replace`."""
        path = self.path(kind, key)
        scratch = path.with_name(f".{_host()}.{os.getpid()}.{uuid.uuid4().hex}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(Writer(scratch)) as writer:
                yield writer
                writer._finish()
            with contextlib.suppress(FileNotFoundError):  # tidied away: as if the entry were pruned at once
                scratch.replace(path) if replace else _publish(scratch, path)
        except OSError as error:
            raise VPetError(
                f"cannot write to the cache {self.root}: {error.strerror or error}. "
                "Finished work is kept; make room (vpet-fast cache prune) or choose another --cache"
            ) from error
        finally:
            with contextlib.suppress(OSError):
                scratch.unlink()

    def remove(self, kind: str, key: str) -> None:
        try:
            self.path(kind, key).unlink(missing_ok=True)
        except OSError as error:
            raise VPetError(f"cannot remove the cache entry {error.filename}: {error.strerror}") from error

    def tidy(self) -> None:
        """Removes the scratch files of dead writers: this host's at once, another's when they are stale."""
        for scratch in self.root.glob("entries/*/.*.*.*.tmp"):
            with contextlib.suppress(OSError, ValueError):
                _, host, pid, _, _ = scratch.name.split(".")
                dead = host == _host() and not psutil.pid_exists(int(pid))
                if dead or time.time() - scratch.stat().st_mtime > STALE_SECONDS:
                    scratch.unlink()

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
            self.tidy()
        return removed


def _host() -> str:
    return xxhash.xxh32_hexdigest(socket.gethostname().encode())


def _publish(scratch: Path, path: Path) -> None:
    """Never replaces: a GPU's results differ in their last bits, and later entries rest on the first."""
    try:
        path.hardlink_to(scratch)
    except OSError:
        if not path.exists():  # a file system without hard links
            scratch.replace(path)


def _hash(file: BinaryIO, offset: int, size: int) -> str:
    hasher = xxhash.xxh3_64()
    file.seek(offset)
    for start in range(0, size, _HASH_BYTES):
        hasher.update(file.read(min(_HASH_BYTES, size - start)))
    return hasher.hexdigest()
