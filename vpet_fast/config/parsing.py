"""Changes to settings, from keyword arguments and TOML files."""

import dataclasses
import logging
import re
import tomllib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vpet_fast.config.settings import Grid, Settings, choose, require
from vpet_fast.errors import VPetError

MAX_FILE_BYTES = 2**20
RETIRED = ("heads", "balance")  # settings that runs of format 1 store, and that no recipe has


def read_toml(path: str | Path) -> dict[str, Any]:
    """The values of a config file. The caller's error names the file."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        require(len(content) <= MAX_FILE_BYTES, f"a config file may have {MAX_FILE_BYTES:,} bytes")
        return tomllib.loads(content.decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise VPetError(getattr(error, "strerror", None) or str(error)) from error


def override[Table: (Settings, Grid)](table: Table, values: Mapping[str, Any]) -> Table:
    """A copy of `table` with some fields changed. The changes to a grid come as a mapping of their own."""
    kinds = typing.get_type_hints(type(table))
    changes = {}
    for key, value in values.items():
        if key in RETIRED and isinstance(table, Settings):
            logging.getLogger("vpet_fast").warning("The setting %s has no effect any more: remove it", key)
            continue
        name = choose("setting", key.replace("-", "_"), kinds)
        if dataclasses.is_dataclass(kinds[name]):
            require(isinstance(value, Mapping), f"{name} must be a table of settings")
            changes[name] = override(getattr(table, name), value)
        elif name == "class_shares":
            changes[name] = _shares(value)
        else:
            changes[name] = _convert(name, value, kinds[name])
    return dataclasses.replace(table, **changes)


def _shares(value: Any) -> dict[str, float]:
    """Class shares from a mapping, or from text such as "Free=0.7,Crack=0.1". A name may hold commas."""
    if isinstance(value, str):
        pair = r"(.+?)=\s*(\d*\.?\d+)\s*(?:,|$)"
        require(not re.sub(pair, "", value), f"give the class shares as NAME=0.7,OTHER=0.1, not {value!r}")
        pairs = [(name.strip(), float(share)) for name, share in re.findall(pair, value)]
        require(len(value := dict(pairs)) == len(pairs), "a class may have only one share")
    require(isinstance(value, Mapping), "class_shares must be a table of names and shares")
    return {str(name): _convert("a class's share", share, float) for name, share in value.items()}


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
