"""Gives the CPU a GPU's fast paths, as stand-ins that compute what plain PyTorch does, or that break.

`python simulated_gpu.py FAULT,... REQUEST` is the self-test's process on such a device.
"""

import contextlib
import faulthandler
import importlib
import json
import os
import resource
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop

from vpet_fast.devices import faiss_index, graphs, paths
from vpet_fast.diagnostics import selftest
from vpet_kernels import checks, dispatch


def _raise(*_, **__):
    raise RuntimeError("no good\nand a second line")


def _kernel(reference, factor):
    def fused(*arguments):
        dispatch.used().add("triton")
        out = reference(*arguments)
        return out if factor == 1 else out * factor

    return fused


def _hang(*_, **__):
    faulthandler.dump_traceback_later(0.1, exit=True)  # brings the self-test's own alarm forward
    time.sleep(60)


def _abort(*_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


@contextlib.contextmanager
def _spoilt_capture(*_):
    yield  # on a CPU the step really runs, so that the trainer is left in a wrong state
    _raise()


def install(patch, *faults):
    """Each fault is a key of the table below. FAISS is there only if a fault names it."""
    patch.setattr(paths, "offered", lambda device: paths.GPU)
    patch.setattr(dispatch, "INTERPRETED", True)
    for name in () if "launch raises" in faults else checks.OPS:  # real kernels cannot launch on the CPU
        module = importlib.import_module(f"vpet_kernels.{name}")
        home = module if hasattr(module, "fused") else importlib.import_module(f"vpet_kernels.triton.{name}")
        factor = 1.05 if name == "lora" and "kernel is wrong" in faults else 1
        patch.setattr(home, "fused", _kernel(module.reference, factor))
    if not any("faiss" in fault for fault in faults):
        patch.setattr(faiss_index, "obstacle", lambda device: "none installed")

    real_compile, real_capture = torch.compile, graphs.GraphRunner._capture
    stream = SimpleNamespace(wait_stream=lambda other: None)

    def capture(runner, stream, function, inputs):
        runner.inputs = [x.clone() for x in inputs]
        stale = "graph ignores its inputs" in faults
        return SimpleNamespace(replay=lambda: function(*(inputs if stale else runner.inputs)))

    patch.setattr(torch, "compile", lambda function, **_: function)
    patch.setattr(graphs.GraphRunner, "_capture", capture)
    cuda = SimpleNamespace(
        Stream=lambda device: stream,
        current_stream=lambda: stream,
        stream=contextlib.nullcontext,
        CUDAGraph=object,
        graph_pool_handle=lambda: (0, 1),
        graph=_spoilt_capture,
    )
    patch.setattr(
        graphs, "torch", SimpleNamespace(cuda=cuda, _C=SimpleNamespace(_cuda_endAllocateToPool=_raise))
    )
    lazy = aot_autograd(fw_compiler=nop, bw_compiler=_raise)  # fails after the compiled call has returned
    changes = {
        "compile raises": ("torch.compile", lambda f, **options: real_compile(f, backend=_raise, **options)),
        "backward raises": ("torch.compile", lambda f, **options: real_compile(f, backend=lazy, **options)),
        "compile hangs": ("torch.compile", _hang),
        "capture raises": ("vpet_fast.devices.graphs.GraphRunner._capture", real_capture),
        "capture aborts": ("vpet_fast.devices.graphs.GraphRunner._capture", _abort),
        "faiss raises": ("faiss.swigfaiss._swigfaiss.new_IndexFlatL2", _raise),
    }
    for fault in changes.keys() & faults:
        patch.setattr(*changes[fault])


if __name__ == "__main__":
    install(pytest.MonkeyPatch(), *sys.argv[1].split(","))
    selftest.main(json.loads(sys.argv[2]))
