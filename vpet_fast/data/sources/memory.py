"""Data sets that a program holds: a pandas DataFrame, a Hugging Face data set, or images with labels."""

import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vpet_fast.data.images import Images
from vpet_fast.data.sources.label_tables import LABELS, PATHS, SPLITS, Columns, find_column, parse_row
from vpet_fast.data.sources.listing import ListedImage, build
from vpet_fast.data.sources.roles import PARTS
from vpet_fast.data.splits import TRAIN, Splits, some
from vpet_fast.errors import VPetError

MAX_CHANNELS = 4


class InMemory(NamedTuple):
    """Images with the name of each one's class, or None. All are for training unless `parts` is given."""

    name: str
    images: Images
    labels: Sequence[str | None]
    parts: Sequence[int] | None = None


def read_memory(data: Any, columns: Columns, cache_dir: Path) -> Splits:
    """Read a data set that is not on disk.

    Args:
        data: A pandas DataFrame, a `datasets.Dataset` or `DatasetDict`, or an `InMemory`.
        columns: The columns that the user named.
        cache_dir: The folder that holds the index of file hashes.
    """
    if not isinstance(data, InMemory):
        data = _from_table(data, columns, cache_dir)
    name, images, labels, parts = data
    if not any(labels):
        raise VPetError(f"{name} has {len(images):,} images and no labels: label a few of each class")
    entries = list(map(ListedImage, images.names, labels, parts or [TRAIN] * len(images)))
    return build(Path(name), f"{name} in memory", entries, [], cache_dir, images)


def image_sources(name: str, images: Any) -> list[Any]:
    """Each of `images` as a path, a file's bytes, a PIL image, or an array [H, W] or [H, W, C].

    Args:
        name: What an error calls them.
        images: A list or a column of images, or an array or a tensor whose first axis counts them.
            Their channels may come first or last.
    """
    if hasattr(images, "__array__"):
        images = _as_array(images)
    expected = "a list of paths or images, or an array [N, H, W], [N, H, W, C] or [N, C, H, W]"
    if isinstance(images, np.ndarray) and images.ndim < 3:
        if images.dtype.kind not in "OU" or images.shape[1:] not in ((), (1,)):
            raise VPetError(f"{name} must be {expected}, not an array of shape {images.shape}")
        images = images.ravel().tolist()
    one = isinstance(images, str | bytes | Mapping | Set | Image.Image) or _is(images, "datasets", "Dataset")
    if _is(images, "scipy.sparse", "sparray", "spmatrix"):
        raise VPetError(f"{name} must be {expected}, not a sparse matrix")
    if one or not isinstance(images, Iterable):
        raise VPetError(f"{name} must be {expected}, not of type {type(images).__name__}")
    return [_source(f"{name}, row {row}", image) for row, image in enumerate(images)]


def is_missing(value: Any) -> bool:
    """True for None, and for what NumPy and pandas put in an empty cell."""
    is_nan = isinstance(value, Real) and math.isnan(value)
    return value is None or is_nan or value is getattr(sys.modules.get("pandas"), "NA", None)


def label_text(value: Any) -> str:
    """The name of the class `value`. A column with empty cells holds whole numbers as floats."""
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if whole else value)


def _is(value: Any, library: str, *types: str) -> bool:
    """`isinstance` without an import: nobody can hold a value of a library that is not loaded."""
    return isinstance(value, tuple(getattr(sys.modules.get(library), name, ()) for name in types))


def _as_array(values: Any) -> np.ndarray:
    if not _is(values, "torch", "Tensor"):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).numpy(force=True)  # NumPy has no bf16


def _source(place: str, image: Any) -> Any:
    if isinstance(image, dict) and image.keys() == {"bytes", "path"}:  # as Hugging Face stores an image
        image = image["bytes"] or image["path"]
    if isinstance(image, str | os.PathLike):
        if "\0" in (path := os.fsdecode(image)) or not path or os.path.isdir(path):  # noqa: PTH112
            raise VPetError(f"{place}: {path!r} is not the path of an image")
        return path
    if isinstance(image, bytes | Image.Image):
        return image
    if not (isinstance(image, np.ndarray) or _is(image, "torch", "Tensor")):
        found = "an empty cell" if is_missing(image) else type(image).__name__
        raise VPetError(f"{place}: an image must be a path, bytes, a PIL image or an array, not {found}")
    array = _as_array(image)
    if array.ndim == 3 and array.shape[0] <= MAX_CHANNELS < array.shape[2]:
        array = array.transpose(1, 2, 0)
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3) or array.shape[2:] > (MAX_CHANNELS,):
        raise VPetError(
            f"{place}: an image must be [H, W], [H, W, C] or [C, H, W] numbers with up to {MAX_CHANNELS} "
            f"channels, not {array.dtype} of shape {array.shape}"
        )
    return array


class _Cells(NamedTuple):
    """The columns of a table that matter. Without a column of splits, each of those is None."""

    images: list[Any]
    labels: list[Any]
    splits: list[Any]


def _from_table(table: Any, columns: Columns, cache_dir: Path) -> InMemory:
    name = type(table).__name__
    if _is(table, "pandas", "DataFrame"):
        cells = _frame_cells(name, table, columns)
    elif _is(table, "datasets", "Dataset"):
        cells = _dataset_cells(name, table, columns)
    elif _is(table, "datasets", "DatasetDict"):
        cells = _Cells([], [], [])
        for split, part in table.items():
            images, labels, _ = _dataset_cells(f"{name}[{split!r}]", part, columns)
            cells = _Cells(cells.images + images, cells.labels + labels, cells.splits + [split] * len(part))
    else:
        raise VPetError(
            "a data set must be a folder, a label table, a name, a pandas DataFrame or a datasets.Dataset, "
            f"not of type {name}; for images and labels in lists or arrays, use VPETClassifier().fit(X, y)"
        )
    opened = Images.from_sources(image_sources(name, cells.images), cache_dir, "row")
    named = any(isinstance(label, str) for label in cells.labels)
    labels, parts = [], []
    for row, (image, cell, split) in enumerate(zip(opened.names, cells.labels, cells.splits, strict=True)):
        cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
        if is_missing(cell) or (named and cell == -1):  # The number -1 among names is no class.
            cell = None
        elif isinstance(cell, Real):
            cell = label_text(cell)
        try:
            _, _, label, role = parse_row(f"row {row}", image, cell, split)
        except ValueError as error:
            raise VPetError(f"{name}, row {row}: {error}") from error
        labels.append(None if role in ("unlabeled", "validation") else label)
        parts.append(PARTS[role] if role and (label or role != "test") else TRAIN)
    return InMemory(name, opened, labels, parts)


def _frame_cells(name: str, frame: Any, columns: Columns) -> _Cells:
    image, label, split = _choose_columns(name, [*map(str, frame.columns)], columns)
    splits = [None] * len(frame) if split is None else frame.iloc[:, split].tolist()
    splits = splits if split is None else ["" if is_missing(cell) else cell for cell in splits]
    return _Cells(frame.iloc[:, image].tolist(), frame.iloc[:, label].tolist(), splits)


def _dataset_cells(name: str, dataset: Any, columns: Columns) -> _Cells:
    """Images are left encoded, so that they count as their files and take little memory."""
    import datasets

    header, features = dataset.column_names, dataset.features
    pictures = [column for column in header if isinstance(features[column], datasets.Image)]
    if len(pictures) == 1 and not columns.path:
        columns = columns._replace(path=pictures[0])
    image, label, split = _choose_columns(name, header, columns)

    def column(number: int) -> list[Any]:
        return dataset.with_format("arrow", [header[number]])[:].column(0).to_pylist()

    labels = column(label)
    if isinstance(kind := features[header[label]], datasets.ClassLabel):
        labels = [None if number is None or number < 0 else kind.names[number] for number in labels]
    splits = [None] * len(dataset) if split is None else [cell or "" for cell in column(split)]
    return _Cells(column(image), labels, splits)


def _choose_columns(name: str, header: list[str], columns: Columns) -> tuple[int, int, int | None]:
    """The numbers of the columns that hold the images, the labels and the splits."""
    image = find_column(header, [columns.path] if columns.path else PATHS)
    label = find_column(header, [columns.label] if columns.label else LABELS)
    if image is None or label is None or image == label:
        raise VPetError(
            f"{name} needs the columns {columns.path or 'image'!r} and {columns.label or 'label'!r}; found "
            f"{some([repr(column[:40]) for column in header], 20) or 'none'}: "
            "name the two to use with path_column and label_column"
        )
    split = find_column(header, SPLITS)
    for column in (image, label, split):
        if column is not None and header.count(header[column]) > 1:
            raise VPetError(f"{name} has more than one column named {header[column]!r}")
    return image, label, split
