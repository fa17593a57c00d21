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


class Decoders:
    """One helper process for each thread that calls it. Closing it ends them."""

    def __init__(self) -> None:
        self._helpers: dict[int, subprocess.Popen[bytes]] = {}

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)` from this thread's helper.

        What a helper cannot do runs here: errors then arise as they would without one, and huge images share
        this process's memory budget.
        """
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            helper = self._helper()
            assert helper.stdin and helper.stdout
            pickle.dump((function, arguments), helper.stdin, pickle.HIGHEST_PROTOCOL)
            helper.stdin.flush()
            if (result := pickle.load(helper.stdout)) is not None:
                return result
        return function(*arguments)

    def _helper(self) -> subprocess.Popen[bytes]:
        if (thread := threading.get_ident()) not in self._helpers:
            # The checkout need not be installed, and a file in the current folder shadows nothing.
            settings = {
                "PYTHONPATH": os.pathsep.join(sys.path),
                "PYTHONSAFEPATH": "1",
                "OMP_NUM_THREADS": "1",
            }
            self._helpers[thread] = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as decoders; decoders.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | settings,
                pipesize=_PIPE_BYTES,
            )
        return self._helpers[thread]

    def close(self) -> None:
        for helper in self._helpers.values():
            with contextlib.suppress(OSError), helper:
                helper.kill()


def serve() -> None:
    """A helper's own loop."""
    limits.BUDGET.largest = limits.MAX_BYTES // cores()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that a library's message cannot get between the answers
    while True:
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = function(*arguments)
        except VPetError:
            result = None
        pickle.dump(result, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
