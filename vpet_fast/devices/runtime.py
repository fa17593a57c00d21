"""A device, a precision, and the fast paths that may be used there."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from vpet_fast.config import ENGINES, choose
from vpet_fast.devices import heap, paths
from vpet_fast.devices.selection import parse_device
from vpet_kernels import dispatch
from vpet_kernels.cpu import rounding
from vpet_kernels.cpu.packed import in_integers

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp32-int8": torch.float32}


def best_precision(device: torch.device) -> str:
    """The precision that "auto" stands for."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    # Without bf16 instructions, bf16 is slower than fp32.
    return next((name for name in ("bf16", "fp32-int8") if in_integers(DTYPES[name])), "fp32")


@dataclass(frozen=True)
class Runtime:
    """Where and how a model runs. Run it inside `active`, which tells the kernels."""

    device: torch.device
    precision: str
    allowed: tuple[str, ...] = ()  # the fast paths that it uses unless they are switched off

    @staticmethod
    @functools.cache
    def on(
        name: str | torch.device | None = None, precision: str = "auto", engine: str = "auto"
    ) -> "Runtime":
        """The runtime of a device.

        Args:
            name: such as "cpu" or "cuda:1". The default is the first usable GPU, or else the CPU.
            precision: one of DTYPES, or "auto" for the device's fastest.
            engine: "auto" for every fast path of the device, or "plain" for none.
        """
        device = parse_device(name)
        allowed = paths.offered(device) if choose("engine", engine, ENGINES) == "auto" else ()
        return Runtime(device, best_precision(device) if precision == "auto" else precision, allowed)

    def without(self, *names: str) -> "Runtime":
        """A copy that never uses these fast paths."""
        return replace(self, allowed=tuple(path for path in self.allowed if path not in names))

    @functools.cached_property
    def obstacles(self) -> dict[str, str]:
        """The allowed paths that are known not to work here, each with the reason."""
        found = paths.obstacles(self.device) if self.allowed else {}
        return {path: reason for path, reason in found.items() if path in self.allowed}

    def uses(self, path: str) -> bool:
        """True if the fast path is allowed, can work here, and has not failed."""
        return (
            path in self.allowed
            and path not in self.obstacles
            and path not in paths.switched_off[self.device]
        )

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def description(self) -> str:
        if self.gpu:
            return f"{torch.cuda.get_device_name(self.device)}, {self.precision}"
        threads = torch.get_num_threads()
        return f"CPU, {threads} thread{'s' * (threads > 1)}, {self.precision}"

    @property
    def rounds(self) -> bool:
        """True if gradients pass through frozen layers as integers."""
        return self.uses("onednn") and self.precision != "fp32" and in_integers(self.dtype)

    @property
    def quantizes(self) -> bool:
        """True if a model that need not be exact can run its forward pass in integers."""
        return self.uses("onednn") and self.uses("cpu-int8") and self.precision in ("bf16", "fp32-int8")

    @property
    def fuses(self) -> bool:
        """True if that rounding can be compiled. Finding out may take seconds."""
        return self.rounds and self.uses("cpu-compile") and rounding.compiles(self.dtype)

    @property
    def compiles(self) -> bool:
        """True if torch.compile is in use. The first answer on a card may have to wait for the self-test."""
        if self.uses("compile") and (test := paths.compile_test.pop(self.device, None)):
            test()
        return self.uses("compile")

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function under torch.compile, if that is in use."""
        return _compile(function) if self.compiles else function

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the current device, and switches off the fast paths that it does not use."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.cuda.device(self.device if self.gpu else -1))
            stack.enter_context(dispatch.without(path for path in paths.ALL if not self.uses(path)))
            # PyTorch 2.14 itself sends a bmm of inner size 1 to Triton, and does not check that it works.
            native = getattr(getattr(torch.backends, "python_native", None), "triton", None)
            if self.gpu and not self.uses("triton") and native is not None and native.enabled:
                stack.enter_context(native.disabled())
            yield

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Goes around a training step, whose large activations a CPU should reuse."""
        return heap.for_all_sizes() if self.device.type == "cpu" else contextlib.nullcontext()

    def synchronize(self) -> None:
        if self.gpu:
            torch.cuda.synchronize(self.device)

    def free_memory(self) -> int:
        """The bytes that this process may still allocate on the device."""
        if not self.gpu:
            return psutil.virtual_memory().available
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        return int(min(free, allowed - torch.cuda.memory_reserved(self.device)))

    def product_rate(self) -> float:
        """Measures the FLOP/s of a large matrix product."""
        n = 8192 if self.gpu else 1024
        a = torch.randn(n, n, device=self.device, generator=torch.Generator(self.device)).to(self.dtype)
        times = []
        for _ in range(6):
            self.synchronize()
            start = time.perf_counter()
            a @ a
            self.synchronize()
            times.append(time.perf_counter() - start)
        return 2 * n**3 / min(times)


@functools.cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """One compiled function for all blocks, trials and stages, with a variant for each shape and tuner."""
    from torch._dynamo import config

    compiled = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        dispatch.used().add("compile")
        with config.patch(recompile_limit=1024, accumulated_recompile_limit=4096):
            return compiled(*arguments)

    return call
