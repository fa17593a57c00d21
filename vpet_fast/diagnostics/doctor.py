"""What this machine runs, and whether it runs it right."""

from pathlib import Path
from typing import Any

from vpet_fast.devices import Runtime, selection
from vpet_fast.devices.versions import versions
from vpet_fast.diagnostics import guard, verdicts
from vpet_fast.diagnostics.verdicts import Verdict


def diagnose(cache: Path | None = None, device: str | None = None) -> dict[str, Any]:
    """Runs the self-test afresh, and replaces a GPU's remembered verdicts.

    Args:
        cache: the cache folder that holds the verdicts, if not the default one.
        device: the one device to test. The default is every usable GPU, or else the CPU.
    """
    gpus = {} if device else selection.survey()
    names = [device] if device else [name for name, obstacle in gpus.items() if not obstacle] or ["cpu"]
    devices = [_examine(Runtime.on(name), cache) for name in names]
    unusable = {name: obstacle for name, obstacle in gpus.items() if obstacle}
    states = {path["state"] for each in devices for path in each["paths"].values()}
    ok = not unusable and states <= {"passed", "unavailable"}
    return {"ok": ok, "versions": versions(), "unusable": unusable, "devices": devices}


def _examine(runtime: Runtime, cache: Path | None) -> dict[str, Any]:
    tested = verdicts.self_test(runtime, [path for path in runtime.allowed if path not in runtime.obstacles])
    if guard.needs_proof(runtime):
        verdicts.remember(runtime, cache, tested)
    found = {path: Verdict("unavailable", reason) for path, reason in runtime.obstacles.items()} | tested
    return {
        "device": str(runtime.device),
        "description": runtime.description,
        "paths": {
            path: found[path]._asdict()
            | {"checks": [check._asdict() | {"ok": check.ok} for check in found[path].checks]}
            for path in runtime.allowed
        },
    }
