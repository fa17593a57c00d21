"""Keeps the decoding libraries' own warnings from the user, and only while an image is being decoded."""

import logging
import re
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from PIL import Image

Undo = Callable[[], None]
_MODULES = re.compile(rf"(PIL|tifffile|imagecodecs|pillow_heif|{re.escape(__package__ or __name__)})(\.|$)")
_IGNORE = ("ignore", None, Warning, _MODULES, 0)
_LOGGERS = ("tifffile", "imagecodecs", "PIL.TiffImagePlugin")


class SharedSetting:
    """A process-wide setting that the first thread to enter makes and the last one to leave undoes.

    `warnings.catch_warnings` cannot do this: threads would restore each other's saved state.
    """

    def __init__(self, make: Callable[[], Undo]) -> None:
        self._make, self._lock, self._users = make, threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo = self._make()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo()


def _ignore_warnings() -> Undo:
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE)

    def undo() -> None:
        if _IGNORE in filters:
            filters.remove(_IGNORE)

    return undo


def _drop_messages() -> Undo:
    def drop(record: logging.LogRecord) -> bool:
        return False

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(drop)
    set_handler = _libtiff_handler_setter()
    handler = set_handler(None)

    def undo() -> None:
        set_handler(handler)
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(drop)

    return undo


@cache
def _libtiff_handler_setter() -> Callable[[int | None], int | None]:
    """TIFFSetErrorHandler of Pillow's libtiff, which by default prints each error that Pillow then raises."""
    import ctypes

    with suppress(OSError, AttributeError):  # a static build does not export it
        setter = ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler
        setter.argtypes, setter.restype = [ctypes.c_void_p], ctypes.c_void_p
        return setter
    return lambda handler: None


NO_WARNINGS = SharedSetting(_ignore_warnings)
NO_MESSAGES = SharedSetting(_drop_messages)  # log records, and libtiff's text on stderr
