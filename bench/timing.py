"""Contenders take turns, so that they share whatever else the machine is doing."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from vpet_fast.devices import Runtime

WARM_UP = 3  # calls; the third captures a CUDA graph


@dataclass
class Contender:
    """One side of a race: a call to time, and how much work that call does."""

    call: Callable[[], object]
    work: float = 1  # images, or bytes, in one call
    warm_up: int = WARM_UP
    details: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0  # roughly what a warm call takes; 0 until `warm` has run

    def time(self, runtime: Runtime, calls: int = 1) -> float:
        runtime.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            self.call()
        runtime.synchronize()
        return (time.perf_counter() - start) / calls

    def warm(self, runtime: Runtime) -> "Contender":
        """Makes the first calls, which compile and capture, and notes their extra time and peak memory."""
        if self.seconds:
            return self
        gc.collect()
        if runtime.gpu:
            torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated() if runtime.gpu else 0
        first = [self.time(runtime) for _ in range(self.warm_up if runtime.gpu else min(1, self.warm_up))]
        self.seconds = self.time(runtime)
        if self.seconds < 0.1:
            self.seconds = self.time(runtime, min(100, int(0.2 / self.seconds)))
        self.details["compile_seconds"] = round(max(0, sum(first) - len(first) * self.seconds), 1)
        if runtime.gpu:
            self.details["peak_mib"] = round((torch.cuda.max_memory_allocated() - held) / 2**20)
        return self


def cpu_peak_mib(contender: Contender) -> int:
    """The most tensor memory that one call holds beyond what was held before it."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        contender.call()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = torch.tensor([0, *(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))])
    return round(sizes.cumsum(0).max().item() / 2**20)


def take_turns(
    contenders: Sequence[Contender], runtime: Runtime, rounds: int, seconds: float
) -> list[list[float]]:
    """Each warm contender's work a second, in each of its turns of about `seconds` or one call."""
    rates: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for each, found in zip(contenders, rates, strict=True):
            found.append(each.work / each.time(runtime, max(1, round(seconds / each.seconds))))
    return rates


def race(
    contenders: Mapping[str, Contender], runtime: Runtime, rounds: int, flops: float = 0, memory: bool = False
) -> dict[str, Any]:
    """Each one's median work a second, and the ratio of "ours" to it. `flops` are of a unit of work."""
    for contender in contenders.values():
        contender.warm(runtime)
    turn = min(max(0.4, contenders["ours"].seconds), 3)  # as long as ours, so that noise evens out as much
    rates = dict(zip(contenders, take_turns(list(contenders.values()), runtime, rounds, turn), strict=True))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    if memory and not runtime.gpu:  # afterwards, since profiling fragments the heap
        for contender in contenders.values():
            contender.details["peak_mib"] = cpu_peak_mib(contender)
    ceiling = flops and runtime.product_rate()
    details = {
        name: {"min": _round(min(rates[name])), "max": _round(max(rates[name]))}
        | ({"share_of_product_rate": round(medians[name] * flops / ceiling, 2)} if flops else {})
        | each.details
        for name, each in contenders.items()
    }
    ratios = {
        f"over_{name}": round(medians["ours"] / rate, 2) for name, rate in medians.items() if name != "ours"
    }
    return {name: _round(rate) for name, rate in medians.items()} | ratios | {"details": details}


def _round(value: float) -> float:
    return float(f"{value:.4g}")
