"""Label tables: which columns name the image, its label and its split, and what their cells mean."""

import ast
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vpet_fast.data.sources.records import NAMED_CELLS, parse_json, read_records
from vpet_fast.data.sources.roles import ROLES
from vpet_fast.data.splits import some
from vpet_fast.data.walk import is_image
from vpet_fast.errors import VPetError

# The usual names of each column, in order of preference. Case, spaces, `_` and `-` do not count.
IDS = ("imageid", "imgid", "idcode", "id")
PATHS = (
    *("path", "filepath", "imagepath", "file", "filename", "image"),
    *("imagename", "imagefile", "imageurl", "img", "imgpath", "fname", *IDS),
)
LABELS = ("label", "class", "classname", "category", "labels", "choice", "target")
SPLITS = ("split", "subset")
OWN_HEADER = ["path", "label", "split"]  # of the tables that `suggest` and `label` write


class Columns(NamedTuple):
    """The columns that the user named with --path-column and --label-column. None means a usual name."""

    path: str | None = None
    label: str | None = None


class Row(NamedTuple):
    """One row of a label table.

    Attributes:
        place: Where it is in the file, such as "line 7".
        written: The image's path, id or address, as the table has it.
        label: The class, or None.
        role: The split, or None if the table has no such column.
    """

    place: str
    written: str
    label: str | None
    role: str | None


@dataclass(frozen=True)
class LabelTable:
    """A label table's file, the names of all its columns and of those in use, and its rows."""

    file: Path
    header: list[str]
    used: Columns
    rows: list[Row]
    split: str | None = None


class UnknownColumns(VPetError):
    """The table does not have both a column of images and a column of labels under the expected names."""


def read_label_table(file: Path, columns: Columns) -> LabelTable:
    """Read a label table.

    Args:
        file: A CSV, JSON, JSON Lines or parquet file.
        columns: The columns that the user named.
    """
    paths = [columns.path] if columns.path else PATHS
    labels = [columns.label] if columns.label else LABELS
    header, records = read_records(
        file, lambda row: None not in (find_column(row, paths), find_column(row, labels))
    )
    path, label, split = (find_column(header, names) for names in (paths, labels, SPLITS))
    first = list(itertools.islice(records, 1)) if path is not None and label is not None else []
    if first and path is not None and not columns.path and _key(header[path]) in IDS:
        # An id beside a column of file names may be a row number, which could match another image.
        named = [is_image(str(first[0][1](column))) for column in range(len(header))]
        path = path if named[path] or not any(named) else None
    if path is None or label is None or path == label:
        wanted = f"{columns.path or 'path'!r} and {columns.label or 'label'!r}"
        where = "" if file.suffix.lower() in NAMED_CELLS else "a header row with "
        raise UnknownColumns(
            f"{file} needs {where}the columns {wanted}; found "
            f"{some([repr(name[:40]) for name in header if name], 20) or 'none'}: "
            "name the two to use with --path-column and --label-column"
        )
    for column in (path, label, split):
        if column is not None and [*map(_key, header)].count(_key(header[column])) > 1:
            exact = header[column] in columns and header.count(header[column]) == 1
            if not exact:
                raise VPetError(f"{file} has more than one column named {header[column]!r}")
    rows = []
    for place, cell in itertools.chain(first, records):
        try:
            rows.append(
                parse_row(place, cell(path), cell(label), None if split is None else cell(split) or "")
            )
        except ValueError as error:
            raise VPetError(f"{file}, {place}: {error}") from error
    used = Columns(header[path], header[label])
    return LabelTable(file, header, used, rows, None if split is None else header[split])


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def find_column(header: list[str], names: Sequence[str]) -> int | None:
    """The number of the column that has the earliest of these names."""
    if len(names) == 1 and names[0] in header:
        return header.index(names[0])
    keys = [*map(_key, header)]
    return next((keys.index(key) for key in map(_key, names) if key in keys), None)


def parse_row(place: str, path: Any, cell: Any, split: Any) -> Row:
    """The row with these cells. `split` is None without such a column. A bad cell raises ValueError."""
    written = "" if path is None or isinstance(path, list | dict) else str(path)
    if not written or "\0" in written:
        raise ValueError("the path is empty, is not text or has a NUL in it")
    role = None if split is None else ROLES.get(str(split).strip().lower() or "train")
    if split is not None and role is None:
        raise ValueError(f"split {split!r:.80} is not train, unlabeled, val or test")
    labels = list(dict.fromkeys(filter(None, _labels(cell))))
    if len(labels) > 1:
        raise ValueError(f"{written!r} has several labels ({some([*map(repr, labels)])}); keep one an image")
    return Row(place, written, labels[0] if labels else None, role)


def _labels(cell: Any) -> list[str]:
    """The labels in a cell: plain text, a list, or Label Studio's {"choices": [...]}."""
    if isinstance(cell, str) and re.match(r"""\[\s*(["'{\]]|\d+\s*,)|\{\s*["']""", cell):
        # Exports put JSON in a cell and pandas puts a Python list. Other text in brackets stays text.
        for parse in (parse_json, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell)
                break
    if isinstance(cell, dict) and "choices" in cell:
        cell = cell["choices"]
    items = cell if isinstance(cell, list) else [cell]
    if any(isinstance(item, list | dict) for item in items):
        raise ValueError(f"the label {cell!r:.80} is not one class; name another column with --label-column")
    return [" ".join(str(item).split()) for item in items if item is not None]  # Any space is one space.
