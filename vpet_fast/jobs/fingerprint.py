"""Ties a tuner or objective to its code and constants, so that an edit is never answered from the cache."""

import sys
import types
from collections.abc import Mapping
from typing import Any


def fingerprint(method: object) -> Any:
    """JSON that changes with the instance's attributes and with what its classes compute.

    For a user's class that is its code and all that the code refers to. For a built-in one it is the numeric
    constants of its module; `Train.version` stands for its code, so that keys outlast a new Python.
    """
    modules = {cls.__module__ for cls in type(method).__mro__ if cls.__module__.startswith("vpet_fast.")}
    constants = {
        f"{module.rpartition('.')[2]}.{name}": value
        for module in modules
        for name, value in vars(sys.modules[module]).items()
        if name.isupper() and isinstance(value, int | float)
    }
    return _describe(method, type(method).__module__, set()), constants


def _describe(value: Any, home: str, seen: set[int]) -> Any:
    def again(part: Any) -> Any:
        return _describe(part, home, seen)

    if value is None or isinstance(value, bool | int | float | complex | str | bytes):
        return repr(value)
    if isinstance(value, Mapping):
        return {str(name): again(part) for name, part in value.items() if not _is_bookkeeping(name)}
    if isinstance(value, list | tuple):
        return [again(part) for part in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tolist") and not isinstance(value, type | types.ModuleType):
        return again(value.tolist())
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_names, again(value.co_consts)]
    if isinstance(value, staticmethod | classmethod | property):
        return again(value.fget if isinstance(value, property) else value.__func__)
    named = hasattr(value, "__name__")
    # Only the user's module is followed: a library, this one included, is known by name.
    if id(value) in seen or (
        named and (home.startswith("vpet_fast.") or getattr(value, "__module__", "") != home)
    ):
        return getattr(value, "__name__", "")
    seen.add(id(value))
    if isinstance(value, type):
        return [again(vars(value)), again(value.__bases__)]
    if isinstance(value, types.FunctionType):
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return again([value.__code__, value.__defaults__, value.__kwdefaults__, cells, used])
    return [again(type(value)), again(getattr(value, "__dict__", None))]


def _is_bookkeeping(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name not in ("__init__", "__call__")


def _names(code: types.CodeType) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names(part))
    return [*code.co_names, *inner]
