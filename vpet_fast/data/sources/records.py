"""Reads a table of any supported format as rows of text: CSV, JSON, JSON Lines or parquet."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vpet_fast.data.sources import label_studio
from vpet_fast.data.tables import MAX_COLUMNS, read_csv, read_lines
from vpet_fast.data.walk import is_image
from vpet_fast.errors import VPetError

NAMED_CELLS = (".json", ".jsonl", ".ndjson", ".parquet")  # These formats have no header row.
SUFFIXES = (".csv", ".tsv", *NAMED_CELLS)
MAX_JSON_BYTES = 32_000_000  # JSON is parsed whole, and may take 25 times its size in memory.

# Numbers keep their spelling, so that the label 1.10 is not 1.1. NaN is how pandas writes no value.
parse_json = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode


class Records(NamedTuple):
    """The contents of a table.

    Attributes:
        header: The names of the columns.
        rows: Each row's place in the file, such as "line 7", and its cells by the number of their column.
            A cell of a JSON or parquet file may also be None, a list or a dict.
    """

    header: list[str]
    rows: Iterator[tuple[str, Callable[[int], Any]]]


def read_records(file: Path, is_header: Callable[[list[str]], bool]) -> Records:
    """Read a table in the format that its suffix gives. Any unknown suffix means CSV.

    Args:
        file: The table.
        is_header: Recognises the header of a CSV among its title rows.
    """
    match file.suffix.lower():
        case ".json":
            return _from_objects(file, "item", enumerate(_json_items(file), 1))
        case ".jsonl" | ".ndjson":
            lines = ((number, line) for number, line in enumerate(read_lines(file), 1) if line.strip())
            return _from_objects(file, "line", ((n, _parse(file, line, n)) for n, line in lines))
        case ".parquet":
            return _from_objects(file, "row", enumerate(_parquet_rows(file), 1))
    header, rows = read_csv(file, is_header)
    return Records(header, ((f"line {number}", cells.__getitem__) for number, cells in rows))


def _from_objects(file: Path, unit: str, items: Iterable[tuple[int, Any]]) -> Records:
    """Take every key of any object as a column, since exports leave out the keys that have no value."""
    objects: list[tuple[int, dict[str, Any]]] = []
    keys: dict[str, Any] = {}
    questions: set[str] = set()
    for number, item in items:
        if not isinstance(item, dict) or not item:
            raise VPetError(f'{file}, {unit} {number}: expected an object such as {{"path": …, "label": …}}')
        if label_studio.is_task(item):
            questions.update(answers := label_studio.answers_of(item))
            # A label that was imported with the task is not an annotator's answer.
            item = {key: value for key, value in item["data"].items() if key != "label"} | answers
        objects.append((number, item))
        keys.update(item)
        if len(keys) > MAX_COLUMNS:
            raise VPetError(f"{file}, {unit} {number}: more than the limit of {MAX_COLUMNS:,} columns")
    header, names = list(keys), list(keys)
    if len(questions) == 1 and "label" not in keys:  # A project's only question is its label, by any name.
        header, names = [*header, "label"], [*names, *questions]

    def cells(item: dict[str, Any]) -> Callable[[int], Any]:
        return lambda column: item.get(names[column])

    return Records(header, ((f"{unit} {number}", cells(item)) for number, item in objects))


def _json_items(file: Path) -> list[Any]:
    """The items of a list, of a mapping from images to labels, or of an object that wraps one list."""
    if file.stat().st_size > MAX_JSON_BYTES:
        raise VPetError(
            f"{file} is over the limit of {MAX_JSON_BYTES // 10**6} MB for JSON; export CSV or JSON Lines"
        )
    content = _parse(file, "".join(read_lines(file, MAX_JSON_BYTES)), 1)
    if isinstance(content, dict) and content and all(map(is_image, content)):
        return [{"path": path, "label": label} for path, label in content.items()]
    if isinstance(content, dict) and len(content) == 1:
        (content,) = content.values()
    if not isinstance(content, list):
        raise VPetError(f'{file} is not a list of objects such as {{"path": …, "label": …}}')
    return content


def _parse(file: Path, text: str, line: int) -> Any:
    try:
        return parse_json(text.rstrip())
    except json.JSONDecodeError as error:
        raise VPetError(f"{file}, line {line + error.lineno - 1}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise VPetError(f"{file}, line {line}: the JSON is nested too deeply") from error


def _parquet_rows(file: Path) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with file.open("rb") as stream:
            table = pq.ParquetFile(stream)
            if any(pa.types.is_binary(c.type) or pa.types.is_struct(c.type) for c in table.schema_arrow):
                raise VPetError(
                    f"{file} holds images, not their paths; for a copy of a Hugging Face repository in "
                    "DIR/NAME, pass --dataset hf:OWNER/NAME --data-dir DIR --shots N"
                )
            yield from itertools.chain.from_iterable(batch.to_pylist() for batch in table.iter_batches())
    except (OSError, ValueError, pa.ArrowException) as error:
        raise VPetError(f"cannot read {file}: {' '.join(str(error).split())}") from error
