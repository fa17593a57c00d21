"""Changes to settings, from keyword arguments and TOML files."""

import dataclasses
import tomllib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from vpet_fast.config.settings import Head, Schedule, Settings, choose, require
from vpet_fast.errors import VPetError

Table = TypeVar("Table", bound=Settings | Schedule)
MAX_FILE_BYTES = 2**20


def read_toml(path: str | Path) -> dict[str, Any]:
    """The values of a config file. The caller's error names the file."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        require(len(content) <= MAX_FILE_BYTES, f"a config file may have {MAX_FILE_BYTES:,} bytes")
        return tomllib.loads(content.decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise VPetError(getattr(error, "strerror", None) or str(error)) from error


def override(table: Table, values: Mapping[str, Any]) -> Table:
    """A copy of `table` with some fields changed. The changes to a grid come as a mapping of their own."""
    kinds = typing.get_type_hints(type(table))
    changes = {}
    for key, value in values.items():
        if key == "heads" and isinstance(value, Mapping):
            key, value = "head", _migrate_heads(value)
        name = choose("setting", key.replace("-", "_"), kinds)
        if dataclasses.is_dataclass(kinds[name]):
            require(isinstance(value, Mapping), f"{name} must be a table of settings")
            changes[name] = override(getattr(table, name), value)
        else:
            changes[name] = _convert(name, value, kinds[name])
    return dataclasses.replace(table, **changes)


def _migrate_heads(grid: Mapping[str, Any]) -> dict[str, Any]:
    """Runs of format 1 store the head's settings as a grid, of which only the first `probe_lr` was used."""
    kept = {field.name for field in dataclasses.fields(Head)} - {"lr"}
    head = {name: value for name, value in grid.items() if name.replace("-", "_") in kept}
    rates = _convert("probe_lr", grid.get("probe_lr", ()), tuple[float, ...])
    return head | ({"lr": rates[0]} if rates else {})


def _convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as the annotated type `kind`. A list may be one value, or text with commas."""
    if isinstance(kind, types.UnionType):
        return None if value is None else _convert(name, value, typing.get_args(kind)[0])
    if typing.get_origin(kind) is tuple:
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        return tuple(_convert(name, item, typing.get_args(kind)[0]) for item in items)
    if {type(value), kind} == {int, float} and abs(value) < 2**1000 and value == int(value):
        return kind(value)  # such as 1 for a rate, or 1e3 for a count
    require(type(value) is kind, f"{name} must be of type {kind.__name__}, not {value!r:.60}")
    return value
