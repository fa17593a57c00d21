"""Runs the self-test in a subprocess, and remembers its verdicts in CACHE/self-test/."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from vpet_fast import atomic
from vpet_fast.cache import default_cache
from vpet_fast.config import digest
from vpet_fast.devices import Runtime
from vpet_fast.devices.versions import versions
from vpet_kernels import dispatch

COMMAND = [sys.executable, "-m", "vpet_fast.diagnostics.selftest"]
SECONDS = 300  # that one path may take before it counts as hung
_DRIVER = Path("/proc/driver/nvidia/version")
_FROM_OUTSIDE = (2, 9, 15)  # SIGINT, SIGKILL and SIGTERM, which say nothing about a path


class Check(NamedTuple):
    """One comparison with plain PyTorch or with float64."""

    name: str
    error: float
    limit: float

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


class Verdict(NamedTuple):
    """What is known of one fast path. "untested" means that the test could not decide, and is not kept."""

    state: Literal["passed", "failed", "unavailable", "untested"]
    reason: str = ""
    checks: Sequence[Check] = ()

    @staticmethod
    def from_json(fields: list[Any]) -> "Verdict":
        state, reason, checks = fields
        return Verdict(state, reason, [Check(*check) for check in checks])


def self_test(runtime: Runtime, paths: Sequence[str], passed: Sequence[str] = ()) -> dict[str, Verdict]:
    """Tests these paths on top of the `passed` ones. After a failure, a new process takes the rest."""
    verdicts: dict[str, Verdict] = {}
    while waiting := [path for path in paths if path not in verdicts]:
        good = [*passed, *(path for path, verdict in verdicts.items() if verdict.state == "passed")]
        found = _launch(runtime, waiting, good)
        if (plain := found.pop("plain")).state != "passed":
            found = dict.fromkeys(waiting, Verdict("untested", f"the self-test cannot run: {plain.reason}"))
        verdicts |= found
    return verdicts


def _launch(runtime: Runtime, paths: list[str], passed: list[str]) -> dict[str, Verdict]:
    """The verdicts of one process. If it dies, the last is for the path that it was testing."""
    steps = ["plain", *paths]
    # Files, because a pipe would stay open for as long as any compiler that the process had started.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        out, log = Path(folder, "verdicts"), Path(folder, "log")
        out.touch()
        request: dict[str, Any] = {
            "device": str(runtime.device),
            "precision": runtime.precision,
            "paths": paths,
        }
        request |= {"passed": passed, "seconds": SECONDS, "out": str(out)}
        try:
            with log.open("wb") as file:
                status = subprocess.run(
                    [*COMMAND, json.dumps(request)],
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    # The checkout need not be installed, and a file in the current folder shadows nothing.
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
                    timeout=SECONDS * (len(steps) + 1),
                ).returncode
        except subprocess.TimeoutExpired:
            status = None
        except OSError as error:
            return {"plain": Verdict("untested", str(error))}
        found = {path: Verdict.from_json(v) for path, v in map(json.loads, out.read_text().splitlines())}
        output = log.read_text(errors="replace")
    if len(found) < len(steps) and all(v.state in ("passed", "unavailable") for v in found.values()):
        found[steps[len(found)]] = _death(status, output)
    return found


def _death(status: int | None, output: str) -> Verdict:
    if status is None or "Timeout (" in output:  # faulthandler's first line
        return Verdict("failed", f"it hung for {SECONDS} s")
    how = signal.strsignal(-status) if status < 0 else f"status {status}"
    last = output.strip().rpartition("\n")[2][:200]
    reason = f"it crashed ({how}{': ' * bool(last)}{last})"
    return Verdict("untested" if -status in _FROM_OUTSIDE else "failed", reason)


def _identity(runtime: Runtime) -> dict[str, Any]:
    """All that a verdict depends on. Cards of one model share theirs, in a machine or across a cluster."""
    return versions() | {
        "card": runtime.description,  # with the precision
        "cuda": torch.version.cuda,
        "driver": _DRIVER.read_text().partition("\n")[0] if os.access(_DRIVER, os.R_OK) else None,
        "compiler": dispatch.c_compiler(),
    }


def _file(runtime: Runtime, cache: Path | None) -> Path:
    return (cache or default_cache()).expanduser() / "self-test" / f"{digest(_identity(runtime))}.json"


def recall(runtime: Runtime, cache: Path | None) -> dict[str, Verdict]:
    """The remembered verdicts, by path. A missing or damaged file gives none."""
    try:
        stored = json.loads(_file(runtime, cache).read_text())["verdicts"]
        return {path: Verdict.from_json(fields) for path, fields in stored.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def remember(runtime: Runtime, cache: Path | None, verdicts: Mapping[str, Verdict]) -> None:
    """Adds the verdicts that are decided. No lock is needed: a lost update only repeats a test."""
    if decided := {path: verdict for path, verdict in verdicts.items() if verdict.state != "untested"}:
        content = {"identity": _identity(runtime), "verdicts": recall(runtime, cache) | decided}
        with contextlib.suppress(OSError), atomic.replacing(_file(runtime, cache)) as scratch:
            scratch.write_text(json.dumps(content, indent=1))
