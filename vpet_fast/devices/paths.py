"""The fast paths: which a device offers, which are switched off, and which one an error came from."""

import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

import torch

from vpet_fast.devices import faiss_index
from vpet_fast.devices.selection import say_once
from vpet_kernels import dispatch
from vpet_kernels.cpu import quantized

# In the order of the self-test, which tries each on top of those that passed before it.
GPU = ("triton", "compile", "graphs", "faiss")
CPU = ("onednn", "cpu-attention", "cpu-compile", "cpu-int8", "faiss")
ALL = tuple(dict.fromkeys(CPU[:-1] + GPU))

# An error is a path's if its traceback runs through one of these modules or functions.
_CODE = {
    "triton": ("vpet_kernels.triton.", "torch._native."),
    "compile": ("vpet_fast.devices.runtime._compile.", "torch._inductor.", "torch._functorch._aot_autograd."),
    "graphs": ("vpet_fast.devices.graphs.GraphRunner._",),
    "faiss": ("faiss.", "vpet_fast.devices.faiss_index."),
    "onednn": ("vpet_kernels.cpu.packed.", "vpet_kernels.cpu.mlp."),
    "cpu-int8": ("vpet_kernels.cpu.quantized.", "vpet_fast.encoders.integer."),
    "cpu-attention": ("vpet_kernels.cpu.attention.",),
    "cpu-compile": ("vpet_kernels.cpu.rounding.round_compiled", "vpet_kernels.cpu.rounding.compiles"),
}

switched_off: dict[torch.device, set[str]] = defaultdict(set)  # for the life of this process
# Testing `compile` takes longer than many a sweep, so that waits until a job wants it.
compile_test: dict[torch.device, Callable[[], None]] = {}


def offered(device: torch.device) -> tuple[str, ...]:
    """The fast paths that exist for this kind of device."""
    return GPU if device.type == "cuda" else CPU


def obstacles(device: torch.device) -> dict[str, str]:
    """The offered paths that are known not to work here, each with the reason."""
    found = {"faiss": faiss_index.obstacle(device)}
    if device.type == "cuda":
        found["triton"] = found["compile"] = dispatch.triton_obstacle(device)  # Inductor writes Triton
    elif not torch.backends.mkldnn.is_available():
        found["onednn"] = found["cpu-compile"] = found["cpu-int8"] = "this PyTorch has no oneDNN"
    elif not quantized.is_supported():
        found["cpu-int8"] = "this CPU has no AVX2"
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        found["compile"] = found["cpu-compile"] = "TORCH_COMPILE_DISABLE is set"
    return {path: reason for path in offered(device) if (reason := found.get(path))}


def switch_off(device: torch.device, reasons: Mapping[str, str]) -> None:
    """Stops using these paths on the device, with one line for each distinct reason."""
    fresh = {path: reason for path, reason in reasons.items() if path not in switched_off[device]}
    switched_off[device].update(fresh)
    for reason in dict.fromkeys(fresh.values()):
        names = " and ".join(path for path in fresh if fresh[path] == reason)
        say_once(f"{device}: going on without {names}: {reason}")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def culprit(error: BaseException, suspects: Collection[str]) -> str | None:
    """The suspect whose code is innermost in the error's traceback, if any is in it."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        place = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        if found := [path for path in suspects if place.startswith(_CODE[path])]:
            return found[0]
    return None
