"""Helper processes that decode images. Threads queue for Python's lock if files are small or cores many.

A helper reads pickled requests from a pipe and ends when the pipe closes, however its parent ends.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from vpet_fast.data.decode import cores
from vpet_fast.data.decoding import limits
from vpet_fast.errors import VPetError

_PIPE_BYTES = 2**20
MOST = 24  # helpers of one process: each costs memory, and Linux gives a user 64 MiB for pipes
_READY = b"ready to decode\n"  # what comes before this is the chatter of Python's start-up


class Decoders:
    """One helper process for each of the first threads that call it. Closing it ends them."""

    def __init__(self) -> None:
        self._helpers: dict[int, subprocess.Popen[bytes] | None] = {}

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)` from this thread's helper.

        What a helper cannot do runs here: errors then arise as they would without one, and huge images share
        this process's memory budget.
        """
        if (thread := threading.get_ident()) not in self._helpers:
            self._helpers[thread] = None
            with contextlib.suppress(OSError):
                self._helpers[thread] = _start() if len(self._helpers) <= MOST else None
        if helper := self._helpers[thread]:
            assert helper.stdin and helper.stdout
            try:
                pickle.dump((function, arguments), helper.stdin, pickle.HIGHEST_PROTOCOL)
                helper.stdin.flush()
                if (result := pickle.load(helper.stdout)) is not None:
                    return result
            except (OSError, EOFError, pickle.UnpicklingError):
                self._helpers[thread] = None  # its next answer might be to this request
                _end(helper)
        return function(*arguments)

    def close(self) -> None:
        for helper in filter(None, self._helpers.values()):
            _end(helper)


def _start() -> subprocess.Popen[bytes]:
    # The checkout need not be installed, and a file in the current folder shadows nothing.
    folders = os.pathsep.join(folder for folder in sys.path if isinstance(folder, str))
    helper = subprocess.Popen(
        [sys.executable, "-c", f"import {__name__} as decoders; decoders.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": folders, "PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": "1"},
        pipesize=_PIPE_BYTES,
    )
    for line in helper.stdout or ():
        if line.endswith(_READY):
            break
    return helper


def _end(helper: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), helper:
        helper.kill()


def serve() -> None:
    """A helper's own loop."""
    limits.BUDGET.largest = limits.MAX_BYTES // cores()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that a library's message cannot get between the answers
    answers.write(_READY)
    while True:
        answers.flush()
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = function(*arguments)
        except VPetError:
            result = None
        pickle.dump(result, answers, pickle.HIGHEST_PROTOCOL)
