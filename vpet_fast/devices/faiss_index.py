"""Whether FAISS can be used on a device, and how an index gets there."""

import importlib
import os
import sys
from typing import Any

import torch

from vpet_kernels import dispatch

_OPENBLAS_CORES = {"AVX2": "Haswell", "AVX512": "SkylakeX"}


def obstacle(device: torch.device) -> str | None:
    """Why FAISS must not be tried. Both failures would end the process instead of raising."""
    if sys.platform == "darwin":
        return "on macOS, FAISS and PyTorch each bring an OpenMP runtime, and the two crash together"
    if device.type == "cuda" and not (7, 0) <= torch.cuda.get_device_capability(device) <= (9, 0):
        return "FAISS has code only for compute capabilities 7.0 to 9.0"
    return None


def usable(device: torch.device) -> bool:
    """True if FAISS runs on `device` itself. Ask before importing it; if not, use PyTorch there."""
    if not dispatch.allows("faiss") or obstacle(device):
        return False
    faiss = sys.modules.get("faiss") or _import()
    return device.type == "cpu" or faiss.get_num_gpus() > 0


def _import() -> Any:
    """FAISS's own OpenBLAS does not recognise recent CPUs, and runs at half speed unless it is told."""
    core = _OPENBLAS_CORES.get(torch.backends.cpu.get_cpu_capability())
    if not core or "OPENBLAS_CORETYPE" in os.environ:
        return importlib.import_module("faiss")
    os.environ["OPENBLAS_CORETYPE"] = core
    try:
        return importlib.import_module("faiss")
    finally:
        del os.environ["OPENBLAS_CORETYPE"]


def place(index: Any, device: torch.device) -> Any:
    """Moves a FAISS index to a device on which FAISS is `usable`."""
    import faiss

    dispatch.used().add("faiss")
    if device.type == "cpu":
        return index
    torch.cuda.empty_cache()  # FAISS has an allocator of its own
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(2**28)  # instead of 1.5 GiB
    return faiss.index_cpu_to_gpu(resources, device.index or 0, index)  # the index keeps the resources alive
