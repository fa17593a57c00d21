"""Compiles the kernels for a GPU that is not there, exactly as their launchers would have them compiled."""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vpet_kernels import dispatch


@contextlib.contextmanager
def compiling(capability):
    """Inside, CPU tensors go to Triton, and a launch only compiles its kernel into the yielded list."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # Triton keeps its compiled kernels by device
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    kernels, run = [], JITFunction.run

    def record(kernel, *args, warmup, **options):
        kernels.append(run(kernel, *args, warmup=True, **options))

    with (
        mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)),
        mock.patch.object(JITFunction, "run", record),
        mock.patch.object(dispatch, "INTERPRETED", True),
    ):
        yield kernels


def resources(kernel):
    """What the binary takes: REG registers a thread, STACK bytes of spills, and so on."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", report)}
