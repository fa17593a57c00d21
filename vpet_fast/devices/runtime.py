"""A device, a precision, and the fastest way to run there."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor

from vpet_fast.devices import heap
from vpet_fast.errors import VPetError
from vpet_kernels import dispatch, rounding
from vpet_kernels.packed import in_integers

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp32-int8": torch.float32}


def parse_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, checked; by default the first GPU, or else the CPU."""
    kind, _, index = str(name or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    if kind == "cuda" and (index or "0").isdigit() and int(index or 0) < torch.cuda.device_count():
        return torch.device("cuda", int(index or 0))
    present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    raise VPetError(f"no device {str(name)!r} here: choose from {', '.join(present)}")


def best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    # Without bf16 instructions, bf16 is slower than fp32.
    return next((name for name in ("bf16", "fp32-int8") if in_integers(DTYPES[name])), "fp32")


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    compiled: bool  # torch.compile

    @staticmethod
    @functools.cache
    def on(name: str | torch.device | None = None, precision: str = "auto") -> "Runtime":
        device = parse_device(name)
        if device.type == "cpu":
            heap.keep_freed_memory()
        elif not dispatch.use_triton(device):
            _say_once("Triton or a C compiler is missing: running uncompiled, without the fused kernels")
        # On a CPU, compiling whole blocks gains less than `fuses` does.
        compiled = device.type == "cuda" and dispatch.use_triton(device)
        return Runtime(device, best_precision(device) if precision == "auto" else precision, compiled)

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
        """Whether gradients pass through frozen layers as integers."""
        return self.device.type == "cpu" and self.precision != "fp32" and in_integers(self.dtype)

    @property
    def fuses(self) -> bool:
        """Whether that rounding can be compiled. Asking may take seconds."""
        return self.rounds and rounding.compiles(self.dtype)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _compile(function) if self.compiled else function

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """Makes this the current GPU, which Triton and CUDA graphs launch on."""
        return torch.cuda.device(self.device if self.gpu else -1)

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Around a training step."""
        return heap.for_all_sizes() if self.device.type == "cpu" else contextlib.nullcontext()

    def synchronize(self) -> None:
        if self.gpu:
            torch.cuda.synchronize(self.device)

    def free_memory(self) -> int:
        if not self.gpu:
            return psutil.virtual_memory().available
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        return int(min(free, allowed - torch.cuda.memory_reserved(self.device)))

    def product_rate(self) -> float:
        """FLOP/s of a large matrix product, measured now."""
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
def _say_once(message: str) -> None:
    logging.getLogger("vpet_fast").warning(message)


@functools.cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """One compiled function for all blocks, trials and stages, with a variant for each shape and tuner."""
    from torch._dynamo import config

    compiled = torch.compile(function, dynamic=False)
    return config.patch(recompile_limit=1024, accumulated_recompile_limit=4096)(compiled)


class GraphRunner:
    """Runs a function of fixed-shape tensors; on a GPU, from its third call on, as one CUDA graph."""

    WARM_UP = 2  # real calls, in which compilation and lazy allocation happen

    def __init__(self, runtime: Runtime) -> None:
        self.stream = torch.cuda.Stream(runtime.device) if runtime.gpu else None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []
        self.calls = 0

    def __call__(self, function: Callable[..., None], *inputs: Tensor) -> None:
        self.calls += 1
        if self.stream is None:
            function(*inputs)
        elif self.calls <= self.WARM_UP:
            with _aside(self.stream):
                function(*inputs)
        else:
            if self.graph is None:
                self.inputs, self.graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=self.stream):
                    function(*self.inputs)
            for static, x in zip(self.inputs, inputs, strict=True):
                static.copy_(x)
            self.graph.replay()


@contextlib.contextmanager
def _aside(stream: torch.cuda.Stream) -> Iterator[None]:
    """Warm-up must run on the side stream that capture will use."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:  # also after running out of memory: queued work may still use tensors that are then freed
        torch.cuda.current_stream().wait_stream(stream)
