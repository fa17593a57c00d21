"""Everything that a first run on a card should check and time, as one Markdown table."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench import SOURCES

TINY = "--backbone test_vit@random --image-size 16 --classes 10 --rounds 1"
_MACHINE = ("device", "backbone", "versions")


class Part(NamedTuple):
    """One `python -m bench` command."""

    command: str
    weight: float  # its share of the time
    target: str
    quick: str | None = ""  # options that make it short on a CPU; None if nothing does


PARTS = {
    "self-test": Part("self-test", 5, "every path passes"),
    "engines": Part("engines --backbone dinov2-s", 3, "the same accuracy, within noise", "--max-pool 40"),
    "fidelity": Part("fidelity --backbone dinov2-s", 2, "as close as autocast", "--steps 4"),
    "train": Part("train --batch 32 --peft lora", 2, "2x the peer, 10x fp32"),
    "student": Part("student --peft adaptformer", 2, "1.5x the peer"),
    "infer": Part("infer --peft lora", 2, "1.3x the peer"),
    "kernels": Part("kernels", 2, "over 1x the peer; 0.75x a copy"),
    "validators": Part("validators", 2, "20x the peer", "--shape 500 32 10"),
    "tests": Part("tests", 2, "all pass"),
    "default-sweep": Part("sweep --dataset sun397 --preset fast --run --no-project", 2, "", None),
    "paper-sweep": Part("sweep --dataset dtd --run --no-project --memory 16", 2, "fits 16 GiB", None),
    "projection": Part("sweep --dataset sun397 --no-run", 2, "2x the peer", None),
}


class Row(NamedTuple):
    """One line of the table."""

    part: str
    measure: str
    result: str
    target: str = ""
    ok: bool = True


def measure(
    names: Sequence[str], options: Sequence[str], minutes: float, quick: bool, out: Path
) -> list[Row]:
    """Runs the parts in turn, and rewrites the table after each.

    Args:
        names: keys of PARTS.
        options: options for every part, such as its device.
        minutes: the limit for them all. A part may take twice its share of the time that is left.
        quick: whether to use a tiny model and compile nothing, which only shows that the parts run.
        out: the Markdown file.
    """
    waiting = [name for name in names if not quick or PARTS[name].quick is not None]
    deadline, rows = time.monotonic() + 60 * minutes, []
    machine: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # The parts share the self-test's verdict, and what a stopped part leaves behind goes with the folder.
        variables = {"PYTHONPATH": os.pathsep.join(SOURCES), "VPET_CACHE": scratch, "TMPDIR": scratch}
        variables |= {"TORCH_COMPILE_DISABLE": "1"} if quick else {}
        for i, name in enumerate(waiting):
            part, start = PARTS[name], time.monotonic()
            share = min(1, 2 * part.weight / sum(PARTS[later].weight for later in waiting[i:]))
            arguments = [*f"{part.command} {f'{part.quick} {TINY}' if quick else ''}".split(), *options]
            print(f"{name}: python -m bench {' '.join(arguments)}", file=sys.stderr, flush=True)
            results, failure = run(arguments, variables, Path(scratch, name), share * (deadline - start))
            machine = machine or next(iter(results), {})
            rows += [_row(name, result) for result in results]
            ending = f"{failure or 'finished'} after {time.monotonic() - start:.0f} s"
            rows.append(Row(name, "", ending, ok=not failure))
            out.write_text(markdown(machine, options, rows), encoding="utf-8")
    return rows


def run(
    arguments: Sequence[str], variables: dict[str, str], stem: Path, seconds: float
) -> tuple[list[dict[str, Any]], str | None]:
    """Runs one command in its own process. Returns what it measured, and why it ended early if it did."""
    results, log = stem.with_suffix(".jsonl"), stem.with_suffix(".log")
    results.touch()
    command = [sys.executable, "-m", "bench", *arguments, "--out", str(results)]
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | variables)
    try:
        status = process.wait(max(0, seconds))
        last = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
        failure = f"failed with status {status} ({last})" if status else None
    except subprocess.TimeoutExpired:
        failure = "stopped at its time limit"
    finally:
        if process.poll() is None:
            for each in _family(process.pid):
                with contextlib.suppress(psutil.Error):
                    each.kill()
            process.wait()
    lines = results.read_text().split("\n")[:-1]  # without a line that was cut off
    return [json.loads(line) for line in lines], failure


def _family(pid: int) -> Iterator[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        yield from [process, *process.children(recursive=True)]


def _row(part: str, result: dict[str, Any]) -> Row:
    figures = {key: value for key, value in result.items() if key not in ("name", "details", "ok", *_MACHINE)}
    ours = result.get("details", {}).get("ours", {})
    figures |= {key: ours[key] for key in ("compile_seconds", "peak_mib", "stack") if key in ours}
    text = ", ".join(f"{key} {value}" for key, value in figures.items())
    return Row(part, result["name"], text, PARTS[part].target, result.get("ok", True))


def markdown(machine: dict[str, Any], options: Sequence[str], rows: Sequence[Row]) -> str:
    """The table, under a line that names the device, the libraries and the options."""
    libraries = ", ".join(f"{name} {version}" for name, version in machine.get("versions", {}).items())
    cells = [
        (row.part, row.measure, row.result if row.ok else f"**{row.result}**", row.target) for row in rows
    ]
    lines = [("part", "measure", "result", "target"), ("---",) * 4, *cells]
    table = "".join(f"| {' | '.join(cell.replace('|', '/') for cell in line)} |\n" for line in lines)
    return f"{machine.get('device', 'Unknown device')}; {libraries}; `{' '.join(options)}`\n\n{table}"
