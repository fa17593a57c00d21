"""Content hashes of files, remembered for as long as a file's path, size and times stay the same."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG

import numpy as np

from vpet_fast.atomic import replacing
from vpet_fast.data.decode import parallel_map

Arrays = dict[str, np.ndarray]

VERSION = 1
HASH = np.dtype("S32")  # 128 bits of SHA-256, in hex
NO_CONTENT = b""  # the hash of a file that is missing, empty or closed to us
# A file can change again within one tick of the file system's clock (2 s on FAT) and keep its times,
# so a younger file is hashed but not remembered.
SETTLED_NS = 2_000_000_000


def hash_bytes(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest()[: HASH.itemsize].encode() if data else NO_CONTENT


def hash_files(paths: Sequence[str], root: Path, cache_dir: Path) -> tuple[np.ndarray, np.ndarray]:
    """The hash and stamp of each file of the data set at `root`, reading only those that have changed."""
    stored = load(cache_dir, os.fsencode(root))
    known = dict(zip(stored["stamps"].tolist(), stored["hashes"].tolist(), strict=True)) if stored else {}
    stamps = np.array([stamp(path) for path in paths], HASH)
    hashes = np.array([known.get(mark, NO_CONTENT) for mark in stamps.tolist()], HASH)
    unknown = np.flatnonzero(hashes == NO_CONTENT)
    batches = [unknown[start : start + 64] for start in range(0, len(unknown), 64)]
    found = parallel_map(lambda rows: [_hash_file(paths[row]) for row in rows], batches)
    for rows, batch in zip(batches, found, strict=True):
        hashes[rows] = batch
    keep = (stamps != NO_CONTENT) & (hashes != NO_CONTENT)
    if keep[unknown].any():
        save(cache_dir, os.fsencode(root), {"stamps": stamps[keep], "hashes": hashes[keep]})
    return hashes, stamps


def scan_once(file: Path, scan: Callable[[Path], Arrays], cache_dir: Path) -> Arrays:
    """`scan(file)`, for a file that holds many images, computed again only if the file changes."""
    key = stamp(str(file))
    if key == NO_CONTENT:
        return scan(file)
    if not (arrays := load(cache_dir, key)):
        save(cache_dir, key, arrays := scan(file))
    return arrays


def load(cache_dir: Path, key: bytes) -> Arrays:
    """Nothing, if the entry is absent or damaged: the zip format checks each array's CRC."""
    with (
        suppress(Exception),
        _entry(cache_dir, key).open("rb") as file,
        np.load(file, allow_pickle=False) as arrays,
    ):
        return {name: arrays[name] for name in arrays["fields"].tolist()}
    return {}


def save(cache_dir: Path, key: bytes, arrays: Arrays) -> None:
    # The index only saves time, so a read-only cache is no reason to stop.
    with suppress(OSError), replacing(_entry(cache_dir, key)) as scratch, scratch.open("wb") as file:
        np.savez(file, fields=list(arrays), **arrays)  # type: ignore[arg-type]


def _entry(cache_dir: Path, key: bytes) -> Path:
    return cache_dir / "index" / f"v{VERSION}-{hash_bytes(key).decode()}.npz"


def stamp(path: str) -> bytes:
    """Changes whenever the file does (a copying tool can set back mtime, not ctime), or is NO_CONTENT."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time)
    except OSError:
        return NO_CONTENT
    if abs(time.time_ns() - stat.st_ctime_ns) < SETTLED_NS:
        return NO_CONTENT
    return hash_bytes(
        os.fsencode(f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
    )


def _hash_file(path: str) -> bytes:
    with suppress(OSError):  # reported, with its cause, when the image is read
        stat = os.stat(path)  # noqa: PTH116
        if S_ISREG(stat.st_mode) and stat.st_size:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                return hashlib.file_digest(file, "sha256").hexdigest()[: HASH.itemsize].encode()
    return NO_CONTENT
