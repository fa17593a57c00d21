"""Decides between an operation's fast path and its PyTorch reference, and records which ran."""

import contextlib
import importlib.util
import os
import shutil
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_thread = threading.local()  # "off" and "used", inside `without`


def c_compiler() -> str | None:
    """The compiler that Triton would build its launcher with."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run on this GPU, if that is known without trying."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does on Debian
    if not HAS_TRITON:
        return "Triton is not installed"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or more"
    if not c_compiler():
        return "Triton needs a C compiler, so install gcc"
    if not Path(sysconfig.get_paths(scheme)["include"], "Python.h").exists():
        return "Triton needs Python.h, so install Python's headers (python3-dev on Debian)"
    return None


@contextlib.contextmanager
def without(paths: Iterable[str]) -> Iterator[None]:
    """Switches these fast paths off for the calling thread, and starts an empty record of the used ones."""
    before = getattr(_thread, "off", ()), used()
    _thread.off, _thread.used = tuple(sorted(paths)), set()
    try:
        yield
    finally:
        _thread.off, _thread.used = before


def carried[Item, Result](function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """`function` for other threads, where it follows this thread's switches and adds to its record."""
    state = dict(vars(_thread))

    def call(item: Item) -> Result:
        vars(_thread).clear()
        vars(_thread).update(state)
        return function(item)

    return call


def allows(path: str) -> bool:
    """True unless the fast path is switched off."""
    return path not in getattr(_thread, "off", ())


def used() -> set[str]:
    """The fast paths that have run inside `without`. Each adds its own name."""
    return getattr(_thread, "used", set())


def launching(x: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Goes around a Triton launch, which uses the current device and not that of its arguments."""
    used().add("triton")
    return torch.cuda.device_of(x)


def use_triton(device: torch.device) -> bool:
    """True if tensors on `device` go to Triton: on a GPU, or anywhere under its interpreter."""
    return HAS_TRITON and (INTERPRETED or device.type == "cuda") and allows("triton")


def may_branch(x: torch.Tensor) -> bool:
    """True if code may depend on the values of `x`. That would stall a GPU, and break a graph or a trace."""
    return x.is_cpu and not torch.compiler.is_compiling()
