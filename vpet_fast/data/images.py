"""An ordered collection of images, whatever holds them."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vpet_fast.data.decode import Unreadable, cores, parallel_map
from vpet_fast.data.decoders import Decoders
from vpet_fast.data.decoding import ImageSource, ValueRange, load_image
from vpet_fast.data.decoding.formats import unread_file
from vpet_fast.data.decoding.limits import OutOfMemory
from vpet_fast.data.index import HASH, NO_CONTENT, hash_bytes, hash_files, stamp
from vpet_fast.errors import VPetError

MANY = 2000  # images, which repay the start of helper processes
_PIECE = 16  # images that a helper decodes at a time


class File(NamedTuple):
    """An image in a file of its own."""

    path: str
    stamp: bytes  # the file's `index.stamp` when it was hashed


class TarMember(NamedTuple):
    """An image inside an uncompressed tar file."""

    file: str
    offset: int
    length: int


class ParquetCell(NamedTuple):
    """An image in a cell of a parquet file."""

    file: str
    column: str
    group: int
    row: int  # within the row group

    @staticmethod
    def content(cell: Any) -> bytes:
        """The encoded image in a pyarrow `cell`; empty if it has none."""
        return (cell.as_py() or {}).get("bytes") or b""


# An encoded file's bytes, a PIL image or an array is held in memory. A placeholder has None.
Location = File | TarMember | ParquetCell | bytes | Image.Image | np.ndarray | None


@dataclass(frozen=True, eq=False, repr=False)
class Images:
    """An immutable, picklable list of images. It holds each one's place and content hash, not its pixels."""

    names: tuple[str, ...]
    locations: tuple[Location, ...]
    hashes: np.ndarray  # [N] of HASH
    value_range: ValueRange | None = None  # the data set's, which `read` applies
    root: Path | None = None  # the data set's folder or table, if the names are paths

    @classmethod
    def from_files(cls, paths: Sequence[str], root: Path, cache_dir: Path) -> "Images":
        """The files at the absolute `paths`, of the data set at `root`, with hashes kept in `cache_dir`."""
        hashes, stamps = hash_files(paths, root, cache_dir)
        return cls(tuple(paths), tuple(map(File, paths, stamps.tolist())), hashes, root=root)

    @classmethod
    def from_arrays(cls, arrays: Iterable[np.ndarray], tag: str) -> "Images":
        """Copies of the `arrays`, named `tag`/0, `tag`/1 and so on."""
        copies = tuple(np.array(array) for array in arrays)
        hashes = np.array([_hash_in_memory(array) for array in copies], HASH)
        return cls(tuple(f"{tag}/{row}" for row in range(len(copies))), copies, hashes)

    @classmethod
    def from_sources(cls, sources: Iterable[Any], cache_dir: Path, tag: str = "image") -> "Images":
        """Paths, encoded files' bytes, PIL images, and arrays or tensors [H, W] or [H, W, C], in any mix.

        A file is named by its absolute path, and its hash is kept in `cache_dir`. An image in memory is not
        copied, and is named `tag`/ROW.
        """
        items = [_held(source) for source in sources]
        paths = [item for item in items if isinstance(item, str)]
        root = Path(os.path.commonpath([path.rpartition(os.sep)[0] + os.sep for path in paths] or [""]))
        files = cls.from_files(paths, root, cache_dir)
        found = zip(files.names, files.locations, files.hashes, strict=True)
        rows = [
            next(found) if isinstance(item, str) else (f"{tag}/{row}", item, _hash_in_memory(item))
            for row, item in enumerate(items)
        ]
        names, locations, hashes = zip(*rows, strict=True) if rows else ((), (), ())
        return cls(names, locations, np.array(hashes, HASH), root=root if paths else None)

    @classmethod
    def placeholder(cls, count: int, tag: str) -> "Images":
        """`count` images without pixels, for planning. Their digest follows from `tag`."""
        noise = hashlib.shake_128(tag.encode()).hexdigest(count * HASH.itemsize // 2)
        return cls((tag,) * count, (None,) * count, np.frombuffer(noise.encode(), HASH))

    @classmethod
    def join(cls, parts: Sequence["Images"]) -> "Images":
        """The images of all `parts`, which belong to one data set, in order."""
        return cls(
            tuple(chain.from_iterable(part.names for part in parts)),
            tuple(chain.from_iterable(part.locations for part in parts)),
            np.concatenate([part.hashes for part in parts]),
            parts[0].value_range,
            parts[0].root,
        )

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Images({len(self)}, digest={self.digest[:12]})"

    @cached_property
    def digest(self) -> str:
        """A hash of the images' contents, their order and the value range. Names play no part."""
        scale = b"" if self.value_range is None else repr([*map(float, self.value_range)]).encode()
        return hashlib.sha256(self.hashes.tobytes() + scale).hexdigest()

    def take(self, indices: Sequence[int] | np.ndarray) -> "Images":
        """The images at the rows `indices`, or where `indices` is true if it is a mask."""
        indices = np.asarray(indices)
        rows = (np.flatnonzero(indices) if indices.dtype == bool else indices).tolist()
        return replace(
            self,
            names=tuple(self.names[row] for row in rows),
            locations=tuple(self.locations[row] for row in rows),
            hashes=self.hashes[rows],
        )

    @cached_property
    def folder(self) -> Path | None:
        """The folder that relative names start from: the data set's own, or the one that holds its table."""
        return self.root.parent if self.root and self.root.is_file() else self.root

    def relative(self, name: str) -> str:
        """`name` as a path from the data set's folder, with forward slashes. Other names stay as they are."""
        if self.folder is None or not os.path.isabs(name):  # noqa: PTH117
            return name
        try:
            return os.path.relpath(name, self.folder).replace(os.sep, "/")
        except ValueError:  # on another Windows drive
            return Path(name).name

    def read(self, size: int) -> Generator[np.ndarray | Unreadable, None, None]:
        """uint8 [3, size, size] for each image, in order, decoded on all cores."""
        load = partial(load_image, size=size, value_range=self.value_range)
        held = (isinstance(location, np.ndarray | Image.Image) for location in self.locations)
        if len(self) < MANY or cores() == 1 or any(held):
            yield from self.map(load, batch=min(1 + len(self) // 256, _PIECE))
            return
        with contextlib.closing(Decoders()) as decoders:
            pieces = parallel_map(partial(decoders, _apply_all, load), self._batches(_PIECE))
            with contextlib.closing(pieces):
                yield from chain.from_iterable(pieces)

    def map[T](self, function: Callable[[ImageSource], T], batch: int = 1) -> Iterator[T | Unreadable]:
        """`function` of each image, in order and on all cores, or `Unreadable` where it raises ValueError.

        A thread takes `batch` images at a time, which pays if `function` is quick.
        """
        return chain.from_iterable(parallel_map(partial(_apply_all, function), self._batches(batch)))

    def _batches(self, size: int) -> Iterator[list[tuple[str, Location, bytes]]]:
        items = zip(self.names, _fetch_cells(self.locations), self.hashes.tolist(), strict=True)
        return iter(lambda: list(islice(items, size)), [])


def as_source(image: Any) -> ImageSource:
    """`image` in a form that can be decoded. A tensor becomes an array."""
    if isinstance(image, str | os.PathLike | bytes | Image.Image | np.ndarray):
        return image
    if type(image).__module__.partition(".")[0] in ("torch", "torchvision") and hasattr(image, "numpy"):
        return (image.float() if str(image.dtype) == "torch.bfloat16" else image).numpy(force=True)
    raise VPetError(f"an image must be a path, bytes, a PIL image or an array, not {type(image).__name__}")


def _held(image: Any) -> str | bytes | Image.Image | np.ndarray:
    """An absolute path, or else the image in memory. An opened image that is still unread is its file."""
    source = (unread_file(image) or image) if isinstance(image, Image.Image) else as_source(image)
    return os.path.abspath(source) if isinstance(source, str | os.PathLike) else source  # noqa: PTH100


def _hash_in_memory(image: bytes | Image.Image | np.ndarray) -> bytes:
    """A hash of all that decides how the image shows."""
    if isinstance(image, bytes):
        return hash_bytes(image)
    if isinstance(image, np.ndarray):
        return hash_bytes(f"{image.dtype}{image.shape}".encode() + image.tobytes())
    try:
        pixels = image.tobytes()
    except (OSError, ValueError) as error:  # it is closed, or its file is damaged
        raise VPetError(f"cannot read a PIL image: {error}") from error
    shown = [image.info.get(name) for name in ("icc_profile", "transparency")]
    facts = (
        image.mode,
        image.size,
        image.format,
        image.getpalette(None),
        sorted(image.getexif().items()),
        shown,
    )
    return hash_bytes(repr(facts).encode() + pixels)


def _fetch_cells(locations: Iterable[Location]) -> Iterator[Location]:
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


def _apply_all[T](
    function: Callable[[ImageSource], T], items: list[tuple[str, Location, bytes]]
) -> list[T | Unreadable]:
    return [_apply(function, *item) for item in items]


def _apply[T](
    function: Callable[[ImageSource], T], name: str, location: Location, expected: bytes
) -> T | Unreadable:
    try:
        return function(_source(name, location, expected))
    except OutOfMemory as error:  # no fault of the image, so it must not be cached as unreadable
        raise VPetError(f"{name} {error}; shrink the image or allow more memory") from None
    except ValueError as error:
        if expected != NO_CONTENT and _is_passing(error.__cause__):
            raise VPetError(f"{name} cannot be read just now ({error}); mend that and run again") from error
        return Unreadable(name, str(error))


def _is_passing(error: BaseException | None) -> bool:
    """True for a fault of the system, which must not be cached under an image's content.

    A damaged file can cause a seek to a place that cannot exist, and so the errors that are left out here.
    """
    harmless = None, errno.EINVAL, errno.EOVERFLOW
    return isinstance(error, ImportError) or (isinstance(error, OSError) and error.errno not in harmless)


def _source(name: str, location: Location, expected: bytes) -> ImageSource:
    """The image to decode. It must still have the `expected` hash, since results are cached under that."""
    match location:
        case np.ndarray() | Image.Image():
            return location
        case File(path) if expected == NO_CONTENT and not os.path.isfile(path):  # noqa: PTH113
            raise ValueError("no such file")
        case File(path, then) if NO_CONTENT not in (expected, then) and stamp(path) == then:
            return path
    try:
        data = _content(name, location)
    except OSError as error:
        if expected == NO_CONTENT:
            raise ValueError(error.strerror or str(error)) from error
        raise VPetError(f"{name} can no longer be read ({error.strerror}); run again") from error
    if hash_bytes(data) != expected:
        raise VPetError(f"{name} has changed since the data set was opened; run again")
    return data


def _content(name: str, location: Location) -> bytes:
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
