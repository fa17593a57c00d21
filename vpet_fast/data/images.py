"""An ordered collection of images, whatever holds them."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vpet_fast.data.decode import Unreadable, decode, parallel_map
from vpet_fast.data.index import HASH, NO_CONTENT, hash_bytes, hash_files, stamp
from vpet_fast.errors import VPetError


class File(NamedTuple):
    path: str
    stamp: bytes  # when it was hashed


class TarMember(NamedTuple):
    file: str
    offset: int
    length: int


class ParquetCell(NamedTuple):
    file: str
    column: str
    group: int
    row: int  # within the row group

    @staticmethod
    def content(cell: Any) -> bytes:
        return (cell.as_py() or {}).get("bytes") or b""


Location = File | TarMember | ParquetCell | np.ndarray | None  # None in a placeholder


@dataclass(frozen=True, eq=False, repr=False)
class Images:
    """Immutable and picklable. Holds where each image is and its content hash; only `read` decodes."""

    names: tuple[str, ...]
    locations: tuple[Location, ...]
    hashes: np.ndarray  # [N] of HASH

    @classmethod
    def from_files(cls, paths: Sequence[str], root: Path, cache_dir: Path) -> "Images":
        """The files of the data set at `root`, by absolute path."""
        hashes, stamps = hash_files(paths, root, cache_dir)
        return cls(tuple(paths), tuple(map(File, paths, stamps.tolist())), hashes)

    @classmethod
    def from_arrays(cls, arrays: Iterable[np.ndarray], tag: str) -> "Images":
        copies = tuple(np.array(array) for array in arrays)
        hashes = [hash_bytes(f"{array.dtype}{array.shape}".encode() + array.tobytes()) for array in copies]
        return cls(tuple(f"{tag}/{row}" for row in range(len(copies))), copies, np.array(hashes, HASH))

    @classmethod
    def placeholder(cls, count: int, tag: str) -> "Images":
        """A length and a digest without pixels, for planning."""
        noise = hashlib.shake_128(tag.encode()).hexdigest(count * HASH.itemsize // 2)
        return cls((tag,) * count, (None,) * count, np.frombuffer(noise.encode(), HASH))

    @classmethod
    def join(cls, parts: Sequence["Images"]) -> "Images":
        return cls(
            tuple(chain.from_iterable(part.names for part in parts)),
            tuple(chain.from_iterable(part.locations for part in parts)),
            np.concatenate([part.hashes for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Images({len(self)}, digest={self.digest[:12]})"

    @cached_property
    def digest(self) -> str:
        """Determined by the contents and their order alone."""
        return hashlib.sha256(self.hashes.tobytes()).hexdigest()

    def take(self, indices: Sequence[int] | np.ndarray) -> "Images":
        """The images at these rows, or where this mask is true."""
        rows = np.arange(len(self))[np.asarray(indices)].tolist() if len(indices) else []
        return Images(
            tuple(self.names[row] for row in rows),
            tuple(self.locations[row] for row in rows),
            self.hashes[rows],
        )

    def read(self, size: int) -> Iterator[np.ndarray | Unreadable]:
        """uint8 [3, size, size] for each image, in order, decoded on all cores."""
        items = zip(self.names, _fetch_cells(self.locations), self.hashes, strict=True)
        return parallel_map(lambda item: _read(*item, size), items)


def _fetch_cells(locations: Iterable[Location]) -> Iterator[Location | bytes]:
    """Replace parquet cells by their bytes. A row group is read whole, so once for a run of its cells."""
    held = None
    for location in locations:
        if not isinstance(location, ParquetCell):
            yield location
            continue
        if held != location[:3]:
            import pyarrow as pa
            import pyarrow.parquet as pq

            held = location[:3]
            try:
                with pq.ParquetFile(location.file) as file:
                    cells = file.read_row_group(location.group, [location.column]).column(0)
            except (OSError, pa.ArrowException) as error:
                raise VPetError(f"cannot read {location.file}: {error}") from error
        yield ParquetCell.content(cells[location.row])


def _read(name: str, location: Location | bytes, expected: bytes, size: int) -> np.ndarray | Unreadable:
    """What is made of the pixels is cached under the digest, so they must be the ones that it stands for."""
    match location:
        case np.ndarray():
            return decode(location, size, name)
        case File(path) if expected == NO_CONTENT and not os.path.isfile(path):  # noqa: PTH113
            return Unreadable(name, "no such file")
        case File(path, then) if NO_CONTENT not in (expected, then) and stamp(path) == then:
            return decode(path, size, name)
    try:
        data = _content(name, location)
    except OSError as error:
        if expected == NO_CONTENT:
            return Unreadable(name, error.strerror or str(error))
        raise VPetError(f"{name} can no longer be read ({error.strerror}); run again") from error
    if hash_bytes(data) != expected:
        raise VPetError(f"{name} has changed since the data set was opened; run again")
    return decode(data, size, name) if data else Unreadable(name, "empty file")


def _content(name: str, location: Location | bytes) -> bytes:
    match location:
        case bytes():
            return location
        case File(path):
            return Path(path).read_bytes()
        case TarMember(file, offset, length):
            with Path(file).open("rb") as archive:
                archive.seek(offset)
                return archive.read(length)
    raise VPetError(f"{name} is a placeholder for a dry run and has no pixels")
