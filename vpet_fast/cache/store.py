"""A folder of immutable entries, one file each: CACHE/entries/KIND/KEY.h5.

An entry is written under a scratch name and then linked, so it exists whole or not at all, and nothing needs
a lock. Listing and pruning load neither HDF5 nor NumPy.
"""

import contextlib
import os
import socket
import time
import uuid
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil
import xxhash

from vpet_fast.errors import VPetError

if TYPE_CHECKING:
    from vpet_fast.cache.hdf5 import CacheEntry, EntryWriter

STALE_SECONDS = 3600  # without a write, after which a scratch file's writer is taken for dead


class EntryInfo(NamedTuple):
    kind: str
    key: str
    bytes: int
    used: float  # when it was last read or written


class Cache:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().absolute()
        self._verified: set[Hashable] = set()

    def path(self, kind: str, key: str) -> Path:
        return self.root / "entries" / kind / f"{key}.h5"

    def read(self, kind: str, key: str, *prefixes: str) -> "CacheEntry | None":
        """The entry, with the arrays whose names have these prefixes. A damaged one is removed: None."""
        from vpet_fast.cache import hdf5

        path = self.path(kind, key)
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise VPetError(f"cannot read the cache entry {path}: {error.strerror}") from error
        with file:
            entry, opened = hdf5.read(file, prefixes, self._verified), os.fstat(file.fileno())
        with contextlib.suppress(OSError):  # it may be pruned by now, or on read-only storage
            if entry:
                os.utime(path)
            elif os.path.samestat(path.stat(), opened):  # not yet rebuilt by another
                path.unlink()
        return entry

    @contextlib.contextmanager
    def write(self, kind: str, key: str, replace: bool = False) -> Iterator["EntryWriter"]:
        """An entry that appears when the block ends well. Of two writers the first wins, unless `replace`."""
        from vpet_fast.cache.hdf5 import EntryWriter

        path = self.path(kind, key)
        scratch = path.with_name(f".{_host()}.{os.getpid()}.{uuid.uuid4().hex}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(EntryWriter(scratch)) as writer:
                yield writer
                writer.finish()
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

    def listing(self) -> list[EntryInfo]:
        """Every entry, the most recently used first."""
        found = []
        for path in self.root.glob("entries/*/*.h5"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found.append(EntryInfo(path.parent.name, path.stem, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: -entry.used)

    def prune(
        self, kinds: tuple[str, ...] = (), older_than: float = 0, keep_bytes: float = 0, dry_run: bool = False
    ) -> list[EntryInfo]:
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
