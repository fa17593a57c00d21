"""Decides which of the files in a data set's folder are its label tables."""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vpet_fast.data.sources import records
from vpet_fast.data.sources.folders import FolderLayout
from vpet_fast.data.sources.label_tables import Columns, LabelTable, UnknownColumns, read_label_table
from vpet_fast.data.sources.locating import ImageFinder
from vpet_fast.data.sources.roles import ROLES, role_of
from vpet_fast.data.walk import SUFFIXES, is_image, unsupported
from vpet_fast.errors import VPetError

# A folder with more tables than this has one for each image, and those are not label tables.
MAX_TABLES = 20
# This much of a table with unknown columns is examined. The rows are drawn from its first READ_ROWS.
SAMPLE_ROWS, SAMPLE_COLUMNS, READ_ROWS, FEW_ROWS = 1000, 100, 200_000, 20
_USUAL_NAME = re.compile(r"labels?|metadata|annotations?", re.IGNORECASE)
_IMAGE_NAME = re.compile("|".join(rf"\w{re.escape(suffix)}\b" for suffix in SUFFIXES).encode(), re.IGNORECASE)
_LIST_LINE = re.compile(rb"^\S*(?:%b)[ \t,;|]+\S" % _IMAGE_NAME.pattern, re.IGNORECASE | re.MULTILINE)
# `predict` and `pseudo-labels` start their headers like this.
_GUESSES = (["path", "label", "confidence"], ["path", "label", "agreement"])


class FoundTable(NamedTuple):
    """A label table, and the image file of each of its rows or None."""

    table: LabelTable
    files: list[str | None]


def find_tables(
    layout: FolderLayout, finder: ImageFinder, columns: Columns, without: Path | None = None
) -> tuple[list[FoundTable], dict[str, str]]:
    """Find the label tables in a folder, and stop at a file that may be one but cannot be used.

    Args:
        layout: The folder.
        finder: Matches rows with the folder's images.
        columns: The columns that the user named.
        without: A table to pass over.

    Returns:
        The tables that label some of the images, and why each other table is not used.
    """
    found, reasons, doubts = [], {}, []
    # Class folders inside train/ or labeled/ leave little doubt, so fewer files can stop such a layout.
    settled = "labeled" in layout.splits and len(layout.classes) > 1 and not any(columns)
    for file in _candidates(layout):
        if file == without:
            continue
        reason, suspect = "it labels none of these images", _has_usual_name(file) or not settled
        try:
            if "submission" in file.name.lower():
                reason = "a sample submission"
            elif kind := unsupported(file.name):
                reason = f"{kind[0]}: {kind[1]}"
                doubts += [VPetError(f"{file} may hold the labels ({reason})")] * (not settled)
            elif _is_guesses(table := read_label_table(file, columns), layout):
                reason = "it holds a model's guesses"
            elif any(row.label for row in table.rows):
                if any(files := finder.find(table)):
                    found.append(FoundTable(table, files))
                    continue
                if not settled and (_has_usual_name(file) or is_image(table.rows[0].written)):
                    doubts.append(names_no_image(table))
        except UnknownColumns as error:
            reason = "no columns of paths and labels; see --path-column and --label-column"
            if any(columns) or (suspect and _may_hold_labels(file, layout, finder)):
                doubts.append(error)
        except VPetError as error:
            reason = "it cannot be read as a label table"
            if suspect and _looks_like_labels(file):
                raise _or_folders(error, layout) from error
        reasons[str(file)] = reason
    if not found and doubts:
        raise _or_folders(doubts[0], layout)
    if not found and any(columns) and not without:
        raise VPetError(f"{layout.root} has no label table for --path-column and --label-column to apply to")
    return found, reasons


def names_no_image(table: LabelTable) -> VPetError:
    """The error for a `table` none of whose rows leads to an image."""
    return VPetError(
        f"{table.file}: its column {table.used.path!r} names no image in {table.file.parent} "
        f"({table.rows[0].place} has {table.rows[0].written[:200]!r}); "
        "put the table beside the images, or name another column with --path-column"
    )


def is_renaming(pairs: Collection[tuple[str, str]]) -> bool:
    """True if these distinct `pairs` of a folder and a label give each of several folders its own label."""
    return 1 < len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})


def _or_folders(error: VPetError, layout: FolderLayout) -> VPetError:
    """Name the other reading too, if the folders could be the classes."""
    if len(layout.classes) < 2:
        return error
    return VPetError(f"{error}. If the folders are the classes instead, move that file out of {layout.root}")


def _candidates(layout: FolderLayout) -> list[Path]:
    """The tables in the top two levels, and those with a usual name at any depth."""
    by_folder = defaultdict(list)
    for name in layout.other_files:
        if name.lower().endswith((*records.SUFFIXES, ".xlsx", ".xls", ".ods")) or _is_label_list(name):
            by_folder[Path(name).parent].append(Path(name))
    candidates = []
    for folder, files in by_folder.items():
        if len(files) > MAX_TABLES:
            candidates += [f for f in files if _USUAL_NAME.fullmatch(f.stem) or f.stem.lower() in ROLES]
        else:
            near = layout.root in (folder, folder.parent)
            candidates += [f for f in files if _has_usual_name(f) or (near and not unsupported(f.name))]
    return sorted(candidates)


def _has_usual_name(file: Path) -> bool:
    return bool(_USUAL_NAME.fullmatch(file.stem) or role_of(file.stem))


def _is_label_list(name: str) -> bool:
    """True for a text file such as labels.txt whose lines start with an image's name and go on."""
    if name.lower().endswith(".txt") and _has_usual_name(file := Path(name)):
        with suppress(OSError), file.open("rb") as stream:
            return bool(_LIST_LINE.search(stream.read(2**12)))
    return False


def _is_guesses(table: LabelTable, layout: FolderLayout) -> bool:
    """True for our own predictions, unless they are named labels.csv and the folders give no classes."""
    has_classes = "labeled" in layout.splits and layout.classes
    in_folders = {row.label for row in table.rows} & set(layout.classes)
    return table.header[:3] in _GUESSES and bool(table.file.stem != "labels" or has_classes or in_folders)


def _looks_like_labels(file: Path) -> bool:
    """True if a file that cannot be read seems meant as a label table, by its name or its first bytes."""
    try:
        with file.open("rb") as stream:
            start = stream.read(2**16).replace(b"\0", b"")
    except OSError:
        return _has_usual_name(file)
    if file.suffix.lower() != ".json":
        return _has_usual_name(file) or bool(_IMAGE_NAME.search(start))
    # Most JSON objects are settings, results or lists of classes, and may mention an image in passing.
    if (first_key := re.match(rb'[^["]*"[^"]*"', start)) and not _has_usual_name(file):
        start = first_key[0]
    return bool(_IMAGE_NAME.search(start))


def _may_hold_labels(file: Path, layout: FolderLayout, finder: ImageFinder) -> bool:
    """True if a table with unknown columns names these images, and may give them other classes."""
    header, rows = records.read_records(file, lambda row: False)
    try:
        cells = [cell for _, cell in itertools.islice(rows, READ_ROWS)]
    except VPetError:
        return _looks_like_labels(file)
    cells = random.Random(0).sample(cells, min(len(cells), SAMPLE_ROWS))  # A table is often sorted by class.
    columns = [[str(cell(at) or "") for cell in cells] for at in range(min(len(header), SAMPLE_COLUMNS))]

    def names_images(column: list[str]) -> bool:
        return len({value for value in column if finder.by_path(value)}) > len(column) / 2

    paths = max(filter(names_images, columns), key=lambda column: is_image(column[0]), default=None)
    others = [column for column in columns if column is not paths]
    if paths is None or not others:
        return False
    if len(layout.classes) < 2:
        return True
    folders = [Path(files[0]).parent.name if (files := finder.by_path(path)) else "" for path in paths]
    for column in others:
        pairs = {pair for pair in zip(folders, column, strict=True) if all(pair)}
        same = pairs and all(folder == value for folder, value in pairs)
        if same or (is_renaming(pairs) and len(pairs) < len(paths)):
            return False  # This column only repeats the folders.
    # Classes repeat, whereas captions and measurements hardly do. A few rows cannot show which it is.
    most = len(paths) if len(paths) <= FEW_ROWS else len(paths) / 2
    return any(1 < len(set(column)) <= most for column in others)
