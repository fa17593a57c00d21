"""A folder of immutable entries, one file each: CACHE/entries/KIND/KEY.h5.

An entry is written under a scratch name and then linked, so it exists whole or not at all, and nothing needs
a lock. Listing loads neither HDF5 nor NumPy.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vpet_fast import atomic
from vpet_fast.errors import VPetError

if TYPE_CHECKING:
    from vpet_fast.cache.hdf5 import CacheEntry, EntryWriter

KINDS = ("pixels", "features", "trained", "checkpoint", "outputs", "scores", "pseudo-labels")
_KEY = re.compile("[0-9a-f]{32}")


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

    def path(self, kind: str, key: str) -> Path:
        return self.root / "entries" / kind / f"{key}.h5"

    def read(self, kind: str, key: str, *prefixes: str) -> "CacheEntry | None":
        """The entry with the arrays whose names have these prefixes, or None. It removes a damaged one."""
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
        try:
            with atomic.scratch_in(path.parent) as scratch:
                with contextlib.closing(EntryWriter(scratch)) as writer:
                    yield writer
                    writer.finish()
                with contextlib.suppress(FileNotFoundError):  # tidied away, as if it were pruned at once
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

    def tidy(self) -> None:
        """Removes the scratch files of dead writers."""
        for kind in KINDS:
            atomic.remove_abandoned(self.root / "entries" / kind)

    def listing(self) -> list[EntryInfo]:
        """Every file that is named like an entry, the most recently used first."""
        found = []
        for kind in KINDS:
            for path in (self.root / "entries" / kind).glob("*.h5"):
                with contextlib.suppress(FileNotFoundError):
                    if _KEY.fullmatch(path.stem) and stat.S_ISREG((status := path.stat()).st_mode):
                        found.append(EntryInfo(kind, path.stem, status.st_size, status.st_mtime))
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


def _publish(scratch: Path, path: Path) -> None:
    """Keeps an existing entry: a GPU's results vary in their last bits, and later entries rest on it."""
    try:
        path.hardlink_to(scratch)
    except OSError:
        if not path.exists():  # a file system without hard links
            scratch.replace(path)
