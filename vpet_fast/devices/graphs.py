"""Replays a training step as one CUDA graph."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from vpet_fast.devices.runtime import Runtime
from vpet_kernels import dispatch


class GraphRunner:
    """Runs a function of fixed-shape tensors, from the third call on as a CUDA graph if the runtime allows.

    An error in one of the private methods counts as a failure of CUDA graphs.
    """

    WARM_UP = 2  # ordinary calls, in which compilation and lazy allocation happen

    def __init__(self, runtime: Runtime) -> None:
        self.device = runtime.device
        self.stream = torch.cuda.Stream(runtime.device) if runtime.uses("graphs") else None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []
        self.calls = 0

    def __call__(self, function: Callable[..., None], *inputs: Tensor) -> None:
        self.calls += 1
        if self.stream is None:
            function(*inputs)
        elif self.calls <= self.WARM_UP:
            with _on_side_stream(self.stream):
                function(*inputs)
        else:
            self.graph = self.graph or self._capture(self.stream, function, inputs)
            self._replay(self.graph, inputs)

    def _capture(
        self, stream: torch.cuda.Stream, function: Callable[..., None], inputs: tuple[Tensor, ...]
    ) -> torch.cuda.CUDAGraph:
        self.inputs = [x.clone() for x in inputs]
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        try:
            # If ending the capture raises, `torch.cuda.graph` leaves its stream current. Ours restores it.
            with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream):
                function(*self.inputs)
        except Exception:
            # It may also leave the allocator serving the graph's pool. This call raises if it did not.
            with contextlib.suppress(RuntimeError, TypeError):
                torch._C._cuda_endAllocateToPool(self.device.index, pool)
            raise
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph, inputs: tuple[Tensor, ...]) -> None:
        for static, x in zip(self.inputs, inputs, strict=True):
            static.copy_(x)
        graph.replay()
        dispatch.used().add("graphs")


@contextlib.contextmanager
def _on_side_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """The warm-up must run on the side stream that the capture will use."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:  # also after running out of memory: queued work may still use tensors that are then freed
        torch.cuda.current_stream().wait_stream(stream)
