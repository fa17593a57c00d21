"""Reads and writes CSV files so that they survive a spreadsheet, and reads text within stated limits."""

import csv
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from vpet_fast.atomic import replacing
from vpet_fast.errors import VPetError

MAX_ROW_CHARACTERS = 1_000_000
MAX_COLUMNS = 16_384  # This is as many as a spreadsheet has.
MAX_BLANK_ROWS = 1_100_000  # A spreadsheet may save all of its 1,048,576 rows.
HEADER_LINES = 20  # The header must be among the first lines.
_DELIMITERS = ",;\t|"

# A spreadsheet keeps a cell as text if it starts with an apostrophe. Cells that only look escaped
# are escaped too, so that reading can undo it. A plain negative number is no formula.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)'*(\s*[=+\-@]|[\t\r])")
# Python holds a byte of a file name that is not UTF-8 as a lone surrogate, which we write as \udcXX.
# A backslash that only looks like the start of such an escape is escaped too.
_CODE = r"u(?:dc[89a-f][0-9a-f]|005c)"
_TO_ESCAPE, _ESCAPED = re.compile(rf"[\ud800-\udfff]|\\(?={_CODE})"), re.compile(rf"\\{_CODE}")


def write_csv(path: str | os.PathLike[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Stream rows to a UTF-8 file that appears only when it is complete.

    Args:
        path: The file to write or replace.
        header: The names of the columns.
        rows: The cells of each row. `read_csv` gives back the same text for each.
    """
    try:
        with replacing(Path(os.path.realpath(path))) as scratch:
            write_rows(scratch, itertools.chain([header], rows))
    except OSError as error:
        raise VPetError(f"cannot write {path}: {error.strerror}") from error


def write_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` as `write_csv` does, but straight into the file at `path`."""
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(_escape, row) for row in rows)


def path_cell(image: str, folder: Path) -> str:
    """Spell the absolute path `image` for a table in `folder`: from there, if the image is inside it."""
    inside = image.removeprefix(os.path.join(folder, ""))  # noqa: PTH118
    inside = inside if inside == image else inside.replace(os.sep, "/")
    return f"./{inside}" if inside[:1].isspace() else inside  # A reader strips a leading space.


def escape_bytes(text: str) -> str:
    """Make `text` valid UTF-8, although it may hold a file name that is not."""
    return _TO_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def unescape_bytes(text: str) -> str:
    """The original of a `text` that `escape_bytes` returned."""
    return _ESCAPED.sub(lambda match: chr(int(match[0][2:], 16)), text) if "\\" in text else text


def read_lines(path: Path, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Yield the lines of a UTF-8 file with their endings.

    Args:
        path: The file.
        limit: The most characters that a line may have.
    """
    blank = 0
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise VPetError(f"{path}, line {number}: longer than the limit of {limit:,} characters")
                if not line.strip(' \t\r\n,;|"') and (blank := blank + 1) > MAX_BLANK_ROWS:
                    raise VPetError(f"{path} has more than the limit of {MAX_BLANK_ROWS:,} blank rows")
                yield line
    except OSError as error:
        raise VPetError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise VPetError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_csv(
    path: Path, is_header: Callable[[list[str]], bool]
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """Read a table that may have title rows, and commas, semicolons, tabs or bars between its cells.

    In a .txt file they may also be spaces.

    Args:
        path: The file.
        is_header: Recognises the header by its cells. If it accepts no row, the widest one is taken.

    Returns:
        The header, and the line number and cells of each row that is not blank.
    """
    splittings = []
    for number, line in enumerate(itertools.islice(read_lines(path), HEADER_LINES), 1):
        for delimiter in f"{_DELIMITERS} " if path.suffix.lower() == ".txt" else _DELIMITERS:
            cells = _cells(line, delimiter)
            if len(cells) > MAX_COLUMNS:
                raise VPetError(f"{path}, line {number}: more than the limit of {MAX_COLUMNS:,} columns")
            if is_header(cells):
                return cells, _rows(path, number, delimiter, len(cells))
            splittings.append((cells, number, delimiter))
    cells, number, delimiter = max(splittings, key=lambda it: sum(map(bool, it[0])), default=([], 0, ","))
    return cells, _rows(path, number, delimiter, len(cells))


def title_rows(path: Path, header: list[str]) -> list[list[str]]:
    """The rows above the `header` of the table at `path`, except Excel's note on the delimiter."""
    titles: list[list[str]] = []
    for line in itertools.islice(read_lines(path), HEADER_LINES):
        if any(_cells(line, delimiter) == header for delimiter in _DELIMITERS):
            break
        titles += [_cells(line, ",")] * (not line.startswith("sep="))
    return titles


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [_unescape(cell.strip()) for cell in next(reader)]


def _rows(path: Path, start: int, delimiter: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows after line `start`, each with `width` cells."""
    length = 0

    def lines() -> Iterator[str]:
        nonlocal length  # Quoted line breaks let one row span any number of lines.
        for line in itertools.islice(read_lines(path), start, None):
            if (length := length + len(line)) > MAX_ROW_CHARACTERS:
                raise csv.Error(f"a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
            yield line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            length = 0
            if len(row) > MAX_COLUMNS:
                raise csv.Error(f"more than the limit of {MAX_COLUMNS:,} columns")
            if "".join(row[width:]).strip():
                raise csv.Error(f"more cells than the header has; quote a cell that holds {delimiter!r}")
            if "".join(row).strip():
                cells = [_unescape(cell.strip()) for cell in row[:width]]
                yield start + reader.line_num, cells + [""] * (width - len(cells))
    except csv.Error as error:
        raise VPetError(f"{path}, line {start + reader.line_num}: {error}") from error


def _escape(cell: object) -> object:
    text = os.fspath(cell) if isinstance(cell, os.PathLike) else cell
    if not isinstance(text, str):
        return text
    return escape_bytes(f"'{text}" if _FORMULA.match(text) else text)


def _unescape(cell: str) -> str:
    return unescape_bytes(cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell)
