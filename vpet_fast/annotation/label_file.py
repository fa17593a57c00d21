"""The CSV that labels are saved in. Other tabs, processes and spreadsheets may write it at the same time."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from vpet_fast.annotation.history import Change, Entries, Entry, History, Step, changed
from vpet_fast.atomic import replacing
from vpet_fast.data.sources.discovery import FoundTable
from vpet_fast.data.sources.label_tables import OWN_HEADER, Columns, read_label_table
from vpet_fast.data.sources.locating import ImageFinder
from vpet_fast.data.sources.own import listed_in, paths_of
from vpet_fast.data.splits import TEST, TRAIN, VALIDATION
from vpet_fast.data.tables import path_cell, read_csv, title_rows, write_rows
from vpet_fast.errors import VPetError, exists

SPLIT_CELLS = {TRAIN: "", VALIDATION: "val", TEST: "test"}
LOCK_SECONDS = 20
QUIET_SECONDS = 0.2  # A file that was written this recently may still be in the middle of a save.
ATTEMPTS = 20


class _Overtaken(Exception):
    """Another program wrote the file while we were reading or replacing it."""


class LabelFile:
    """A label table that is changed row by row. Its other rows and columns stay as they are.

    Args:
        path: the CSV, which need not exist yet.
        finder: matches its rows with the data set's images.
        columns: the columns that the user named.

    Attributes:
        entries: its rows as last seen, by `key` of their images. The dict is replaced, never changed.
        restored: how many rows have been put back after another program saved an older copy.
    """

    def __init__(self, path: Path, finder: ImageFinder, columns: Columns) -> None:
        self.path, self._finder, self._columns = path, finder, columns
        self._real = Path(os.path.realpath(path))
        self._history_file = self._real.with_name(f".{self._real.name}.history")
        self._file_lock = FileLock(self._real.with_name(f".{self._real.name}.lock"), LOCK_SECONDS)
        self._thread_lock = threading.Lock()
        self._content: bytes | None = None  # of the file, when the fields below were true of it
        self._history, self._history_size = History([]), 0
        self._header = [columns.path or OWN_HEADER[0], columns.label or OWN_HEADER[1], OWN_HEADER[2]]
        self._titles: list[list[str]] = []  # the rows above the header
        self._places = 0, 1, 2  # of the path, the label and the split
        self._rows: dict[str, list[list[str]]] = {}  # the cells of the rows that name each image
        self.entries: Entries = {}
        self.restored = 0
        with self._locked():
            if not exists(path):  # The user has started again.
                self._history_file.unlink(missing_ok=True)
        self.update()

    def key(self, image: str) -> str:
        """The absolute path `image` as the file spells it."""
        return path_cell(image, self.path.parent)

    def update(self, decide: Callable[[Entries], Change] = lambda entries: {}) -> Change:
        """Takes in what others have written, and makes a change. It is on disk when this returns.

        Args:
            decide: gives the change, from the file's present rows.

        Returns:
            The change that would undo it.
        """
        with self._locked():
            for _ in range(ATTEMPTS):
                with contextlib.suppress(_Overtaken):
                    self._read()
                    change = {p: e for p, e in decide(self.entries).items() if e != self.entries.get(p)}
                    before = {path: self.entries.get(path) for path in change}
                    if change:
                        self._write(change)
                        self._history.append(self._history_file, Step(change, True))
                        self._history_size = self._history_file.stat().st_size
                    return before
        raise VPetError(f"another program keeps writing {self.path}")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._thread_lock, self._file_lock:
                yield
        except Timeout as error:
            raise VPetError(f"another process has held {self.path} for {LOCK_SECONDS} s") from error
        except OSError as error:
            raise VPetError(f"cannot write {self.path}: {error.strerror}") from error

    def _read(self) -> None:
        """Brings the fields up to date, and puts back the rows that a save of an older copy has dropped."""
        content = _bytes(self._real)
        size = self._history_file.stat().st_size if exists(self._history_file) else 0
        if (content, size) == (self._content, self._history_size):
            return
        if content and abs(time.time() - self._real.stat().st_mtime) < QUIET_SECONDS:
            time.sleep(QUIET_SECONDS)
        self._content = None
        try:
            found, self._rows = self._parse() if content.strip() else ({}, {})
        finally:
            if _bytes(self._real) != content:
                raise _Overtaken
        history = History.parse(_bytes(self._history_file)) if size else History([*self._history.steps])
        missing = history.merge(found)
        if missing:
            self._write(missing, found, content)
            self.restored += len(missing)
        else:
            self.entries = found
        if history.steps:
            history.save(self._history_file)
            size = self._history_file.stat().st_size
        self._content, self._history, self._history_size = self._content or content, history, size

    def _parse(self) -> tuple[Entries, dict[str, list[list[str]]]]:
        table = read_label_table(self.path, self._columns)
        located = FoundTable(table, self._finder.find(table))
        entries = {self.key(e.path): Entry(e.label or "", e.part) for e in listed_in([located], self._finder)}
        header, rows = [*table.header], dict[str, list[list[str]]]()
        _, lines = read_csv(self.path, table.header.__eq__)
        for image, (_, cells) in zip(paths_of(located, self._finder), lines, strict=False):
            key = self.key(image)
            added = [] if table.split else [SPLIT_CELLS[entries[key].part]]
            rows.setdefault(key, []).append(cells + added)
        self._titles = title_rows(self.path, header)
        self._header = header if table.split else [*header, OWN_HEADER[2]]
        path, label = (self._header.index(name or "") for name in table.used)
        self._places = path, label, self._header.index(table.split or OWN_HEADER[2])
        return entries, rows

    def _write(self, change: Change, entries: Entries | None = None, content: bytes | None = None) -> None:
        """Makes a `change` to the file, unless that no longer has the `content` that `entries` came from."""
        entries, content = (self.entries, self._content) if entries is None else (entries, content)
        rows, (path, label, split) = dict(self._rows), self._places
        for key, entry in change.items():
            if entry is None:
                rows.pop(key, None)
                continue
            cells = [*rows[key][0]] if key in rows else [""] * len(self._header)
            cells[path], cells[label], cells[split] = cells[path] or key, entry.label, SPLIT_CELLS[entry.part]
            rows[key] = [cells]
        with replacing(self._real) as scratch:
            write_rows(scratch, chain(self._titles, [self._header], *rows.values()))
            written = scratch.read_bytes()
            _sync(scratch)
            if _bytes(self._real) != content:
                raise _Overtaken
            if content:
                shutil.copymode(self._real, scratch)
        with contextlib.suppress(OSError):  # Not every system can sync a folder.
            _sync(self._real.parent)
        self._rows, self._content, self.entries = rows, written, changed(entries, change)


def _bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
