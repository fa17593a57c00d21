"""The parts of `python -m bench gpu` that check results instead of timing them."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import vpet_fast
from bench import ROOT
from vpet_fast.devices import Runtime
from vpet_fast.diagnostics.doctor import diagnose

Results = Iterator[tuple[str, dict[str, Any]]]
_SHORT = {"epochs": 3, "lr": [1e-3, 1e-4], "rank": 4, "drop_path": 0.1, "augment": "strong"}
_SWEEPS: dict[str, dict[str, Any]] = {
    "small": {},
    "paper": {"teachers": _SHORT, "students": _SHORT | {"epochs": 1, "lr": 1e-3}},
}
# The tests that use a GPU where there is one: a file, and the names to select in it.
_TESTS = {
    "test_augment.py": "cuda or device_path",
    "test_engine.py": "gpu_path or (cuda and not every_method)",
    "kernel_cases.py": "",
}


def self_test(runtime: Runtime) -> Results:
    """Each fast path's verdict, with its check that came closest to the limit."""
    for name, path in diagnose(device=str(runtime.device))["devices"][0]["paths"].items():
        result = {"state": path["state"], "ok": path["state"] in ("passed", "unavailable")}
        if worst := max(path["checks"], key=lambda check: check["error"] / check["limit"], default=None):
            result["closest"] = "{name} {error:.1e} of {limit:.1e}".format(**worst)
        yield name, result | ({"reason": path["reason"]} if path["reason"] else {})


def engines(runtime: Runtime, backbone: str, image_size: int, max_pool: int | None) -> Results:
    """Accuracy on the digits under each engine, for the default recipe and a short run of the paper's."""
    for preset, settings in _SWEEPS.items():
        for engine in ("auto", "plain"):
            with tempfile.TemporaryDirectory() as folder:
                run = vpet_fast.sweep(
                    "digits", preset=preset, engine=engine, backbones=backbone, image_size=image_size,
                    max_pool=max_pool, devices=str(runtime.device), out=Path(folder, "run"), progress=False,
                    **settings,
                )  # fmt: skip
            accuracy = {name: round(value, 1) for name, value in run["accuracy"].items()}
            yield (
                f"{preset}, {engine}",
                accuracy | {"seconds": run["seconds"], "paths": " ".join(run["paths"]) or "none"},
            )


def tests(runtime: Runtime) -> Results:
    """pytest's summary for each file of GPU tests. A CPU runs only the first."""
    for file, names in list(_TESTS.items())[: None if runtime.gpu else 1]:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-n0",
            "-p",
            "no:cacheprovider",
            f"tests/{file}",
            "-k",
            names,
        ]
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        *lines, summary = done.stdout.strip().split("\n")
        failures = [line[:200] for line in lines if line.startswith(("FAILED", "ERROR"))]
        yield file, {"summary": "; ".join([summary, *failures[:3]]), "ok": not done.returncode}
