"""What is remembered about a data set between runs: its files' content hashes, and what follows from them.

A hash is kept for as long as the file's path, size and times stay the same.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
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
    """The content hash of `data`, or NO_CONTENT if it is empty."""
    return hashlib.sha256(data).hexdigest()[: HASH.itemsize].encode() if data else NO_CONTENT


def hash_files(paths: Sequence[str], root: Path, cache_dir: Path) -> tuple[np.ndarray, np.ndarray]:
    """The hash and stamp of each of the `paths` of the data set at `root`.

    Only files that the index in `cache_dir` does not know in their present state are read.
    """
    stored = load(cache_dir, os.fsencode(root))
    known = dict(zip(stored["stamps"].tolist(), stored["hashes"].tolist(), strict=True)) if stored else {}
    stamps = np.array([stamp(path) for path in paths], HASH)
    hashes = np.array([known.get(mark, NO_CONTENT) for mark in stamps.tolist()], HASH)
    unknown = np.flatnonzero(hashes == NO_CONTENT)
    batches = [unknown[start : start + 64].tolist() for start in range(0, len(unknown), 64)]
    found = parallel_map(lambda rows: [_hash_file(paths[row]) for row in rows], batches)
    for rows, batch in zip(batches, found, strict=True):
        hashes[rows] = batch
    keep = (stamps != NO_CONTENT) & (hashes != NO_CONTENT)
    if keep[unknown].any():
        save(cache_dir, os.fsencode(root), {"stamps": stamps[keep], "hashes": hashes[keep]})
    return hashes, stamps


def scan_once(file: Path, scan: Callable[[Path], Arrays], cache_dir: Path) -> Arrays:
    """`scan(file)`, for a `file` that holds many images, kept in `cache_dir` until the file changes."""
    key = stamp(str(file))
    if key == NO_CONTENT:
        return scan(file)
    if not (arrays := load(cache_dir, key)):
        save(cache_dir, key, arrays := scan(file))
    return arrays


def by_content(
    cache_dir: Path | None,
    name: str,
    hashes: np.ndarray,
    dtype: np.dtype,
    compute: Callable[[np.ndarray], Iterable[object]],
) -> np.ndarray:
    """A record for each of the `hashes`, computed only for contents that have not been seen before.

    Args:
        cache_dir: Holds the index. With None, nothing is remembered.
        name: Names the table of records.
        hashes: [N] of HASH.
        dtype: The type of a record.
        compute: Gives the records of these rows. None stands for a failure, which leaves a record of zeros
            and is not remembered.
    """
    key, records = os.fsencode(name), np.zeros(len(hashes), dtype)
    table = (cache_dir and load(cache_dir, key)) or {"hashes": hashes[:0], "records": records[:0]}
    known = np.zeros(len(hashes), bool)
    if len(table["hashes"]):
        places = np.searchsorted(table["hashes"], hashes).clip(max=len(table["hashes"]) - 1)
        known = table["hashes"][places] == hashes
        records[known] = table["records"][places[known]]
    if not len(missing := np.flatnonzero(~known & (hashes != NO_CONTENT))):
        return records
    new = []
    for row, record in zip(missing.tolist(), compute(missing), strict=True):
        if record is not None:
            records[row] = record
            new.append(row)
    if new and cache_dir:
        merged, first = np.unique(np.concatenate([table["hashes"], hashes[new]]), return_index=True)
        all_records = np.concatenate([table["records"], records[new]])
        save(cache_dir, key, {"hashes": merged, "records": all_records[first]})
    return records


def load(cache_dir: Path, key: bytes) -> Arrays:
    """The arrays saved in `cache_dir` under `key`. Empty if they are absent or fail the zip format's CRC."""
    with (
        suppress(Exception),
        _entry(cache_dir, key).open("rb") as file,
        np.load(file, allow_pickle=False) as arrays,
    ):
        return {name: arrays[name] for name in arrays["fields"].tolist()}
    return {}


def save(cache_dir: Path, key: bytes, arrays: Arrays) -> None:
    """Stores `arrays` in `cache_dir` under `key`. The index only saves time, so a failure is ignored."""
    with suppress(OSError), replacing(_entry(cache_dir, key)) as scratch, scratch.open("wb") as file:
        np.savez(file, fields=list(arrays), **arrays)  # type: ignore[arg-type]


def _entry(cache_dir: Path, key: bytes) -> Path:
    return cache_dir / "index" / f"v{VERSION}-{hash_bytes(key).decode()}.npz"


def stamp(path: str) -> bytes:
    """A value that changes whenever the file at `path` does; NO_CONTENT if it is missing or too young.

    It includes the ctime, because a copying tool can set back the mtime.
    """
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
