"""Drives procedures, which are generators of stages: to a plan, or through a launcher to their results."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from vpet_fast.cache.hdf5 import CacheEntry
from vpet_fast.jobs import Job
from vpet_fast.launch import Launcher

T = TypeVar("T")
EFFICIENCY = {"cpu": 0.75, "cuda": 0.5}  # of the measured product rate; only the CPU's share was measured


class Stage(NamedTuple):
    """Jobs that must all finish before a procedure goes on, and the title of their progress bar."""

    title: str
    jobs: Sequence[Job]


Stages = Generator[Stage, None, T]
# How a procedure sees the result of a job that it has yielded: None, if planning and not cached.
ResultLookup = Callable[[Job], CacheEntry | None]


def together(procedures: Sequence[Stages[T]]) -> Stages[list[T]]:
    """Advances procedures in step, so that their jobs are shared, stacked and spread over workers."""
    results: dict[int, T] = {}
    while len(results) < len(procedures):
        stages = []
        for i, procedure in enumerate(procedures):
            try:
                stages += [] if i in results else [next(procedure)]
            except StopIteration as stop:
                results[i] = stop.value
        if stages:
            titles = list(dict.fromkeys(stage.title for stage in stages))
            yield Stage(
                titles[0] + ", ..." * (len(titles) > 1), [job for stage in stages for job in stage.jobs]
            )
    return [results[i] for i in range(len(procedures))]


class Scheduler:
    """Finds the jobs that a procedure needs and the cache lacks, and plans or launches them."""

    def __init__(self, launcher: Launcher, progress: bool = True) -> None:
        self.launcher, self.context, self.progress = launcher, launcher.context, progress
        self.cached: set[str] = set()
        self.seconds: dict[str, float] = defaultdict(float)
        self._rate = 0.0
        self._asked: list[Job] = []

    @property
    def counts(self) -> dict[str, int]:
        return {"computed": len(self.context.computed), "cached": len(self.cached - self.context.computed)}

    def paths(self) -> list[str]:
        """The fast paths that made the results of `run`, in whichever process or earlier sweep that was."""
        jobs, waiting = {}, list(self._asked)
        while waiting:
            if (job := waiting.pop()).digest not in jobs:
                jobs[job.digest] = job
                waiting += job.needs
        entries = filter(None, map(self.context.peek, jobs.values()))
        return sorted({path for entry in entries for path in entry.meta.get("paths", ())})

    def estimate(self, job: Job) -> float:
        """The job's seconds on one device."""
        if job.flops and not self._rate:
            self._rate = self.launcher.product_rate() * EFFICIENCY[self.launcher.runtime.device.type]
        return job.host_seconds + (job.flops and job.flops / self._rate)

    def _missing(self, jobs: Iterable[Job], known: set[str], found: set[str]) -> list[list[Job]]:
        """The jobs neither `known` nor cached, with what they need, in waves that can run at once."""
        depth: dict[str, int] = {}
        waves: dict[int, list[Job]] = defaultdict(list)

        def visit(job: Job) -> int:
            if job.digest not in depth:
                if job.digest in known:
                    depth[job.digest] = 0
                elif self.context.peek(job):
                    depth[job.digest] = 0
                    found.add(job.digest)
                else:
                    depth[job.digest] = 1 + max(map(visit, job.needs), default=0)
                    waves[depth[job.digest]].append(job)
            return depth[job.digest]

        for job in jobs:
            visit(job)
        known.update(depth)
        return [waves[level] for level in sorted(waves)]

    def plan(self, procedure: Callable[[ResultLookup], Stages[Any]]) -> dict[str, Any]:
        """What running it would compute. Where a winner is not known yet, a grid's first trial stands in."""
        known: set[str] = set()
        found: set[str] = set()
        stages: list[dict[str, Any]] = []
        for title, jobs in procedure(self.context.peek):
            missing = [job for wave in self._missing(jobs, known, found) for job in wave]
            stages.append(
                {
                    "stage": title,
                    "jobs": len(missing),
                    "backbone_flops": sum(job.flops for job in missing),
                    "seconds": round(sum(map(self.estimate, missing)) / self.launcher.slots, 1),
                }
            )
        return {
            "device": self.launcher.runtime.description,
            "workers": self.launcher.slots,
            "stages": stages,
            "jobs": {"total": len(known), "cached": len(found), "to_compute": len(known) - len(found)},
            "backbone_flops": sum(stage["backbone_flops"] for stage in stages),
            "estimated_seconds": round(sum(stage["seconds"] for stage in stages), 1),
        }

    def run(self, procedure: Callable[[ResultLookup], Stages[T]]) -> T:
        """Runs the procedure's stages in turn, and returns its result."""
        known: set[str] = set()
        stages = procedure(self.context.read)
        while True:
            try:
                title, jobs = next(stages)
            except StopIteration as stop:
                return stop.value
            start = time.perf_counter()
            self._asked += jobs
            if waves := self._missing(jobs, known, self.cached):
                self._launch(title, waves)
            self.seconds[title] += time.perf_counter() - start

    def _launch(self, title: str, waves: list[list[Job]]) -> None:
        cost = {job.digest: self.estimate(job) for wave in waves for job in wave}
        total, shares = sum(cost.values()), dict.fromkeys(cost, 0.0)
        layout = "{desc:<24}{percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"
        with tqdm(
            desc=title, total=total, bar_format=layout, mininterval=0.5, disable=not self.progress
        ) as bar:

            def report(key: str, share: float) -> None:
                if share > shares.get(key, 1.0):
                    bar.update(min(cost[key] * (share - shares[key]), max(0.0, total * (1 - 1e-9) - bar.n)))
                    shares[key] = share

            for wave in waves:
                self.launcher.run(self._tasks(wave, cost), report)
        self.cached.update(cost)  # those that this sweep did not compute, another did

    def _tasks(self, jobs: list[Job], cost: dict[str, float]) -> list[list[Job]]:
        """Groups the jobs into tasks of at most one worker's share, the longest first."""
        groups: dict[Hashable, list[Job]] = defaultdict(list)
        for job in jobs:
            groups[job.kind, job.group].append(job)
        share = sum(cost[job.digest] for job in jobs) / self.launcher.slots
        tasks = []
        for group in groups.values():
            pieces = min(len(group), math.ceil(sum(cost[job.digest] for job in group) / share - 1e-6)) or 1
            tasks += [group[piece::pieces] for piece in range(pieces)]
        return sorted(tasks, key=lambda task: -sum(cost[job.digest] for job in task))
