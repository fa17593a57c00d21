"""Runs work on proven fast paths, and repeats it without a path that fails all the same."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from vpet_fast.devices import Runtime, memory, paths
from vpet_fast.devices.selection import first_line, say_once
from vpet_fast.diagnostics import verdicts
from vpet_fast.diagnostics.verdicts import Verdict
from vpet_fast.errors import VPetError
from vpet_kernels import dispatch


def needs_proof(runtime: Runtime) -> bool:
    """True for a GPU. A CPU's paths are covered by the test suite, so it starts at once."""
    return paths.offered(runtime.device) == paths.GPU


@functools.cache
def prove(runtime: Runtime, cache: Path | None) -> None:
    """Switches off each of a GPU's paths that has not passed the self-test, which runs if it must."""
    if not needs_proof(runtime) or not runtime.allowed:
        return
    paths.switch_off(runtime.device, runtime.obstacles)
    if runtime.uses("compile"):
        paths.compile_test[runtime.device] = functools.partial(_prove, runtime, cache, ["compile"])
    _prove(runtime, cache, [path for path in runtime.allowed if runtime.uses(path) and path != "compile"])


def _prove(runtime: Runtime, cache: Path | None, wanted: list[str]) -> None:
    known = verdicts.recall(runtime, cache)
    if new := [path for path in wanted if path not in known]:
        say_once(f"Testing {', '.join(new)} on {runtime.description}. The result is remembered.")
        passed = [path for path, verdict in known.items() if verdict.state == "passed" and runtime.uses(path)]
        known |= verdicts.self_test(runtime, new, passed)
        verdicts.remember(runtime, cache, {path: known[path] for path in new})
    advice = " (vpet-fast doctor tests it again)"
    paths.switch_off(
        runtime.device,
        {path: known[path].reason + advice for path in wanted if known[path].state != "passed"},
    )


def guarded[Result](runtime: Runtime, work: Callable[[], Result], cache: Path | None = None) -> Result:
    """Returns `work()`, run with the runtime active.

    Args:
        runtime: the device and the fast paths that it may use.
        work: it is called again after each fast path that raises, so it must be safe to repeat.
        cache: the cache folder that holds the self-test's verdicts, if not the default one.
    """
    prove(runtime, cache)
    blamed: list[str] = []
    while True:
        with runtime.active():
            try:
                return work()
            except VPetError:
                raise
            except Exception as error:
                if not _responds(runtime):
                    _give_up(runtime, cache, error)
                path = paths.culprit(error, [path for path in runtime.allowed if runtime.uses(path)])
                if memory.ran_out(error) and path != "faiss":
                    raise VPetError(f"{runtime.device} ran out of memory: {first_line(error)}") from error
                if path is None:  # so the paths that were blamed before were not at fault either
                    paths.switched_off[runtime.device].difference_update(blamed)
                    raise
                paths.switch_off(runtime.device, {path: first_line(error)})
                blamed.append(path)
        memory.release()


def _responds(runtime: Runtime) -> bool:
    """False after an error such as an illegal address, which fails every later CUDA call of the process."""
    try:
        runtime.synchronize()
    except RuntimeError:
        return False
    return True


def _give_up(runtime: Runtime, cache: Path | None, error: Exception) -> NoReturn:
    """Such an error surfaces later than its cause, so every path that the work had used is suspect."""
    line = f"{runtime.device} stopped responding ({first_line(error)})"
    if suspects := sorted(dispatch.used()):
        verdicts.remember(runtime, cache, dict.fromkeys(suspects, Verdict("failed", f"a run failed: {line}")))
        line += f". Run the command again: it keeps finished work and does without {', '.join(suspects)}"
    raise VPetError(line) from error
