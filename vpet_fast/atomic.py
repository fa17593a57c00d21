"""Files and folders that appear whole or not at all."""

import contextlib
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import xxhash

STALE_SECONDS = 3600  # without a write, after which another host's writer is taken for dead
_SCRATCH = re.compile(r"\.(?P<host>[0-9a-f]{8})\.(?P<pid>\d{1,9})\.[0-9a-f]{32}\.tmp")


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An unused hidden name in `folder` that says who is writing. What is made there goes with the block."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / f".{_host()}.{os.getpid()}.{uuid.uuid4().hex}.tmp"
    try:
        yield scratch
    finally:
        _remove(scratch)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` if the block ends well."""
    remove_abandoned(path.parent)
    with scratch_in(path.parent) as scratch:
        yield scratch
        scratch.replace(path)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty scratch folder in which to make the files that `move` then puts into `folder`."""
    remove_abandoned(folder)
    with scratch_in(folder) as scratch:
        scratch.mkdir()
        yield scratch


def flush(folder: Path) -> None:
    """Waits until every file under `folder` is on disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def move(made: Path, place: Path) -> None:
    """Renames a file or a folder. If a folder is already there, its other files stay."""
    if made.is_dir() and place.exists():
        for part in list(made.iterdir()):
            move(part, place / part.name)
    else:
        made.replace(place)


def remove_abandoned(folder: Path) -> None:
    """Removes the scratch files of dead writers: this host's at once, and another's when they are stale."""
    for scratch in folder.glob(".*.tmp"):
        with contextlib.suppress(OSError):
            if writer := _SCRATCH.fullmatch(scratch.name):
                written = scratch.stat().st_mtime
                dead = writer["host"] == _host() and not _was_running(int(writer["pid"]), written)
                if dead or time.time() - written > STALE_SECONDS:
                    _remove(scratch)


def _was_running(pid: int, moment: float) -> bool:
    """True if the process has run since `moment`. A restarted container reuses process numbers."""
    import psutil

    try:
        return psutil.Process(pid).create_time() < moment + 5  # the two clocks differ a little
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _host() -> str:
    return xxhash.xxh32_hexdigest(socket.gethostname().encode())


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
