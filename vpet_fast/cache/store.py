"""A folder of immutable entries, one file each: CACHE/entries/KIND/KEY.h5.

The key of a segment, which holds results by image, is TABLE/SEGMENT.

An entry is written under a scratch name and then linked, so it exists whole or not at all, and nothing needs
a lock. Listing loads neither HDF5 nor NumPy.
"""

import contextlib
import functools
import os
import re
import shutil
import stat
import time
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from vpet_fast import atomic
from vpet_fast.errors import VPetError

if TYPE_CHECKING:
    from vpet_fast.cache.hdf5 import CacheEntry, EntryWriter
    from vpet_fast.cache.segments import Table

KINDS = ("pixels", "features", "trained", "checkpoint", "outputs", "scores", "pseudo-labels")
# What may go without being asked, in that order: the cheapest to remake for its size comes first.
EVICTABLE = (("pixels",), ("features", "outputs"))
DEFAULT_GB = 50.0
IN_USE_SECONDS = 3600  # an entry that was used more recently may be a running sweep's, and is not evicted
RESERVE_BYTES = 2 * 10**9  # of the disk, which optional pixels leave free
_TABLES = 64  # whose index stays in memory
_KEY = re.compile("[0-9a-f]{32}(/[0-9a-f]{32})?")


def default_cache() -> Path:
    """$VPET_CACHE, or else a folder that only its owner can open, since it holds the pixels of images."""
    if named := os.environ.get("VPET_CACHE"):
        return Path(named)
    folder = Path.home() / ".cache" / "vpet-fast"
    with contextlib.suppress(OSError):  # the first write reports a folder that cannot be made
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not (mode := folder.stat().st_mode) & stat.S_ISGID and mode & 0o077:  # setgid marks a shared one
            folder.chmod(0o700)
    return folder


class EntryInfo(NamedTuple):
    """One line of a listing."""

    kind: str
    key: str
    bytes: int
    used: float  # when it was last read or written


class Cache:
    """The entries under one folder. Any number of processes may use it at once."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().absolute()
        self._verified: set[Hashable] = set()
        self.promised = 0.0  # bytes that this command must store, and optional pixels leave free
        self.table = functools.lru_cache(_TABLES)(self._table)

    def path(self, kind: str, key: str) -> Path:
        return self.root / "entries" / kind / f"{key}.h5"

    def _table(self, kind: str, key: str) -> "Table":
        """The results by image that are stored under this key."""
        from vpet_fast.cache.segments import Table

        return Table(self, kind, key)

    def open(self, kind: str, key: str) -> BinaryIO | None:
        """An entry's file, or None if there is none."""
        try:
            return self.path(kind, key).open("rb")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise VPetError(f"cannot read the cache entry {error.filename}: {error.strerror}") from error

    def read(self, kind: str, key: str, *prefixes: str) -> "CacheEntry | None":
        """The entry with the arrays whose names have these prefixes, or None. It removes a damaged one."""
        from vpet_fast.cache import hdf5

        if not (file := self.open(kind, key)):
            return None
        with file:
            entry, opened = hdf5.read(file, prefixes, self._verified), os.fstat(file.fileno())
        self.touch(kind, key) if entry else self.discard(kind, key, opened)
        return entry

    def touch(self, kind: str, key: str) -> None:
        """Marks an entry as used now."""
        with contextlib.suppress(OSError):  # it may be pruned by now, or on read-only storage
            os.utime(self.path(kind, key))

    def discard(self, kind: str, key: str, damaged: os.stat_result) -> None:
        """Removes the `damaged` file of an entry, unless another process has rebuilt it meanwhile."""
        with contextlib.suppress(OSError):
            if os.path.samestat(self.path(kind, key).stat(), damaged):
                self.path(kind, key).unlink()

    @contextlib.contextmanager
    def write(self, kind: str, key: str, replace: bool = False) -> Iterator["EntryWriter"]:
        """An entry that appears when the block ends well. Of two writers the first wins, unless `replace`."""
        from vpet_fast.cache.hdf5 import EntryWriter

        path = self.path(kind, key)
        try:
            with atomic.scratch_in(self.root / "entries" / kind) as scratch:
                with contextlib.closing(EntryWriter(scratch)) as writer:
                    yield writer
                    writer.finish(durable="/" not in key)  # checksums catch a segment that a power cut harms
                with contextlib.suppress(FileNotFoundError):  # tidied away, as if it were pruned at once
                    path.parent.mkdir(exist_ok=True)
                    scratch.replace(path) if replace else _publish(scratch, path)
        except OSError as error:
            raise VPetError(
                f"cannot write to the cache {self.root}: {error.strerror or error}. "
                "Finished work is kept; make room (vpet-fast cache prune) or choose another --cache"
            ) from error

    def remove(self, kind: str, key: str) -> None:
        try:
            self.path(kind, key).unlink(missing_ok=True)
        except OSError as error:
            raise VPetError(f"cannot remove the cache entry {error.filename}: {error.strerror}") from error
        if "/" in key:
            with contextlib.suppress(OSError):  # the table has other segments
                self.path(kind, key).parent.rmdir()

    def tidy(self) -> None:
        """Removes the scratch files of dead writers."""
        for kind in KINDS:
            atomic.remove_abandoned(self.root / "entries" / kind)

    def listing(self) -> list[EntryInfo]:
        """Every file that is named like an entry, the most recently used first."""
        found = []
        for kind in KINDS:
            folder = self.root / "entries" / kind
            for path in (*folder.glob("*.h5"), *folder.glob("*/*.h5")):
                key = path.stem if path.parent == folder else f"{path.parent.name}/{path.stem}"
                with contextlib.suppress(FileNotFoundError):
                    if _KEY.fullmatch(key) and stat.S_ISREG((status := path.stat()).st_mode):
                        found.append(EntryInfo(kind, key, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: -entry.used)

    def _is_foreign(self, entry: EntryInfo) -> bool:
        from vpet_fast.cache import hdf5

        return hdf5.is_foreign(self.path(entry.kind, entry.key))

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
                and not self._is_foreign(entry)
            ):
                total -= entry.bytes
                removed.append(entry)
        if not dry_run:
            for entry in removed:
                self.remove(entry.kind, entry.key)
            self.tidy()
        return removed

    @property
    def limit(self) -> float:
        """The bytes above which entries are evicted."""
        text = os.environ.get("VPET_CACHE_GB") or DEFAULT_GB
        with contextlib.suppress(ValueError):
            if float(text) >= 0:
                return float(text) * 1e9
        raise VPetError(f"VPET_CACHE_GB must be a number of gigabytes, or inf, not {text!r}")

    def free_bytes(self) -> int:
        """The free space of the disk that the cache is, or would be, on."""
        return shutil.disk_usage(next(filter(os.path.exists, (self.root, *self.root.parents)))).free

    def spare_bytes(self, taken: float, share: float = 1.0) -> float:
        """The room left for pixels that could be decoded again, of which `taken` bytes are stored.

        A task that has a `share` of the images gets that share of the room, since the others write meanwhile.
        """
        free = self.free_bytes() - RESERVE_BYTES - self.promised
        return max(0.0, min(share * self.limit / 2 - taken, share * free)) if share else 0.0

    def make_room(self, wanted: float, needed: float) -> None:
        """Evicts what is cheap to remake, so that `wanted` more bytes fit the limit and `needed` the disk.

        It raises VPetError, and evicts nothing, if the disk would be too small even so.
        """
        entries, free, now = self.listing() if wanted else [], self.free_bytes(), time.time()
        total, kinds = sum(entry.bytes for entry in entries), sum(EVICTABLE, ())
        spare = [e for e in entries if e.kind in kinds and now - e.used >= IN_USE_SECONDS]
        if needed > (room := free + sum(entry.bytes for entry in spare)):
            raise VPetError(
                f"this run stores {needed / 1e6:,.1f} MB in the cache {self.root}, whose disk has room for "
                f"{room / 1e6:,.1f} MB: make room (vpet-fast cache prune) or choose another --cache"
            )
        self.promised = needed
        keep = min(self.limit - wanted, total + free - needed)
        for entry in (e for kinds in EVICTABLE for e in reversed(spare) if e.kind in kinds):
            if total > keep and not self._is_foreign(entry):
                with contextlib.suppress(VPetError):  # it may be another user's
                    self.remove(entry.kind, entry.key)
                    total -= entry.bytes


def _publish(scratch: Path, path: Path) -> None:
    """Keeps an existing entry: a GPU's results vary in their last bits, and later entries rest on it."""
    try:
        path.hardlink_to(scratch)
    except OSError:
        if not path.exists():  # a file system without hard links
            scratch.replace(path)
