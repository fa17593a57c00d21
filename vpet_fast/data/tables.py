"""CSV files that survive a spreadsheet, both ways."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from vpet_fast.atomic import replacing
from vpet_fast.errors import VPetError

# A spreadsheet keeps a cell as text if it starts with an apostrophe. Cells that only look escaped
# are escaped too, so that reading can undo it. A plain negative number is no formula.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)'*(\s*[=+\-@]|[\t\r])")


def write_csv(path: str | os.PathLike[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Stream rows to a UTF-8 file that appears only when it is complete."""
    try:
        with (
            replacing(Path(os.path.realpath(path))) as scratch,
            scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(map(_escape, header))
            writer.writerows(map(_escape, row) for row in rows)
    except OSError as error:
        raise VPetError(f"cannot write {path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise VPetError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise VPetError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_csv(
    path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and cells of each row that is not blank. `columns` gives each column's spellings.

    The header is the first row that has the required columns, and the delimiter is the one that parts them.
    """
    text = io.StringIO(read_text(path))
    start, delimiter, header = _find_header(path, text, columns, required)
    places = {
        column: next(header.index(name) for name in names if name in header)
        for column, names in columns.items()
        if set(names) & set(header)
    }
    for place in places.values():
        if header.count(header[place]) > 1:
            raise VPetError(f"{path} has more than one column named {header[place]!r}")
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * len(header)
            if any(cells[len(header) :]):
                raise csv.Error(f"more cells than the header has; quote a cell that holds {delimiter!r}")
            if any(cells):
                yield start + reader.line_num, {name: _unescape(cells[at]) for name, at in places.items()}
    except csv.Error as error:
        raise VPetError(f"{path}, line {start + reader.line_num}: {error}") from error


def _find_header(
    path: Path, lines: Iterable[str], columns: Mapping[str, Sequence[str]], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    for number, line in zip(range(1, 21), lines, strict=False):
        for delimiter in ",;\t|":
            cells = next(
                csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
            )
            header = [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]
            if all(set(columns[column]) & set(header) for column in required):
                return number, delimiter, header
    raise VPetError(f"{path} needs a header row with the columns {' and '.join(required)}")


def _escape(cell: object) -> object:
    text = os.fspath(cell) if isinstance(cell, os.PathLike) else cell
    return f"'{text}" if isinstance(text, str) and _FORMULA.match(text) else text


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
