"""Drives procedures, which are generators of stages: to a plan, or through a launcher to their results."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from tqdm import tqdm

from vpet_fast.cache.hdf5 import CacheEntry
from vpet_fast.cache.store import RESERVE_BYTES
from vpet_fast.jobs import Job, Pass, Pixels
from vpet_fast.launch import Launcher

EFFICIENCY = {"cpu": 0.75, "cuda": 0.5}  # of the measured product rate; only the CPU's share was measured
INT8_GAIN = 1.4


class Stage(NamedTuple):
    """Jobs that must all finish before a procedure goes on, and the title of their progress bar."""

    title: str
    jobs: Sequence[Job]
    ahead: Sequence[Pixels] = ()  # what a later stage will read, and idle cores may decode meanwhile


type Stages[T] = Generator[Stage, None, T]
# How a procedure sees the result of a job that it has yielded: None, if planning and not cached.
ResultLookup = Callable[[Job], CacheEntry | None]


def together[T](procedures: Sequence[Stages[T]]) -> Stages[list[T]]:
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
            ahead = {job.digest: job for stage in stages for job in stage.ahead}
            jobs = [job for stage in stages for job in stage.jobs]
            yield Stage(titles[0] + ", ..." * (len(titles) > 1), jobs, [*ahead.values()])
    return [results[i] for i in range(len(procedures))]


class Scheduler:
    """Finds the jobs that a procedure needs and the cache lacks, and plans or launches them."""

    def __init__(self, launcher: Launcher, progress: bool = True) -> None:
        self.launcher, self.context, self.progress = launcher, launcher.context, progress
        self.cached: set[str] = set()
        self.seconds: dict[str, float] = defaultdict(float)
        self._decoded: set[str] = set()  # pixels that were missing, though no job of their own may store them
        self._rate = 0.0
        self._asked: list[Job] = []
        self._planned: list[float] = []  # the seconds of each stage that is still to come
        self._spent = self._expected = 5.0  # the seconds of the stages so far, from an even start

    @property
    def counts(self) -> dict[str, int]:
        computed = self.context.computed | (self.cached & self._decoded)
        return {"computed": len(computed), "cached": len(self.cached - computed)}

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
        """The seconds that the whole job takes on one device."""
        runtime = self.launcher.runtime
        if job.flops and not self._rate:
            self._rate = self.launcher.product_rate() * EFFICIENCY[runtime.device.type]
        gain = INT8_GAIN if getattr(job, "int8", False) and runtime.quantizes else 1
        return job.host_seconds + (job.flops and job.flops / self._rate / gain)

    def _missing(self, jobs: Iterable[Job], known: set[str], found: set[str]) -> list[list[Job]]:
        """The jobs neither `known` nor cached, with what they need, in waves that can run at once."""
        depth: dict[str, int] = {}
        waves: dict[int, list[Job]] = defaultdict(list)

        def visit(job: Job) -> int:
            if not job.stored:
                return max(map(visit, job.needs))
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
        planned: dict[str, Any] = {}
        needed, optional = 0.0, dict[str, float]()
        for title, jobs, _ in procedure(self.context.peek):
            left = {
                job: job.share_left(self.context, planned)
                for wave in self._missing(jobs, known, found)
                for job in wave
            }
            seconds = sum(self.estimate(job) * share for job, share in left.items()) / self.launcher.slots
            flops = sum(job.flops * share for job, share in left.items())
            stages.append(
                {"stage": title, "jobs": len(left), "backbone_flops": flops, "seconds": round(seconds, 1)}
            )
            needed += sum(job.bytes * share for job, share in left.items())
            for pixels in {job.pixels.digest: job.pixels for job in left if isinstance(job, Pass)}.values():
                if pixels.keep and pixels.digest not in optional:
                    optional[pixels.digest] = min(
                        pixels.bytes * pixels.share_left(self.context), pixels.spare_bytes(self.context)
                    )
        free = self.context.cache.free_bytes()
        spare = sum(size for key, size in optional.items() if key not in known)
        spare = min(spare, max(0.0, free - RESERVE_BYTES - needed))
        self._planned = [stage["seconds"] for stage in stages]
        return {
            "device": self.launcher.runtime.description,
            "workers": self.launcher.slots,
            "stages": stages,
            "jobs": {"total": len(known), "cached": len(found), "to_compute": len(known) - len(found)},
            "backbone_flops": sum(stage["backbone_flops"] for stage in stages),
            "disk": {
                "to_store": round(needed + spare),
                "needed": round(needed),
                "free": free,
            },
            "estimated_seconds": round(sum(stage["seconds"] for stage in stages), 1),
        }

    def run[T](self, procedure: Callable[[ResultLookup], Stages[T]]) -> T:
        """Runs the procedure's stages in turn, and returns its result."""
        known: set[str] = set()
        stages = procedure(self.context.read)
        while True:
            try:
                title, jobs, ahead = next(stages)
            except StopIteration as stop:
                return stop.value
            start = time.perf_counter()
            self._asked += jobs
            self._planned = self._planned[1:]
            self._decoded.update(job.digest for job in self.context.missing(ahead))
            if waves := self._missing(jobs, known, self.cached):
                with self.launcher.decoding(ahead):
                    self._launch(title, waves)
            self.seconds[title] += time.perf_counter() - start

    def _launch(self, title: str, waves: list[list[Job]]) -> None:
        cost = {
            job.digest: self.estimate(job) * job.share_left(self.context) for wave in waves for job in wave
        }
        total, start = sum(cost.values()), time.perf_counter()
        shares: dict[str, float] = {}
        layout = "{desc:<24}{percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}{postfix}"
        with tqdm(
            desc=title, total=total, bar_format=layout, mininterval=0.5, disable=not self.progress
        ) as bar:

            def report(key: str, share: float) -> None:
                if share > shares.get(key, 1.0):
                    bar.set_postfix_str(self._left_in_all(time.perf_counter() - start, bar.n, total), False)
                    bar.update(min(cost[key] * (share - shares[key]), max(0.0, total * (1 - 1e-9) - bar.n)))
                    shares[key] = share

            for wave in waves:
                tasks = self._tasks(wave, cost)
                parts = {part.digest: job.digest for task in tasks for part, job in task.items()}
                counts = Counter(parts.values())
                cost |= {part: cost[whole] / counts[whole] for part, whole in parts.items()}
                shares |= dict.fromkeys(parts, 0.0)
                self.launcher.run([list(task) for task in tasks], report)
                computed = self.context.computed & parts.keys()
                self.context.computed -= computed
                self.context.computed |= {parts[part] for part in computed}
                self.cached.update(counts)  # those that this sweep did not compute, another did
            bar.set_postfix_str("", False)
        self._spent += time.perf_counter() - start
        self._expected += total / self.launcher.slots

    def _left_in_all(self, elapsed: float, done: float, total: float) -> str:
        """The plan's time for all that remains, corrected by how its estimates have held so far."""
        slots = self.launcher.slots
        pace = (self._spent + elapsed) / (self._expected + done / slots)
        seconds = pace * ((total - done) / slots + sum(self._planned))
        return f"{tqdm.format_interval(seconds)} left in all" if any(self._planned) else ""

    def _tasks(self, jobs: list[Job], cost: dict[str, float]) -> list[dict[Job, Job]]:
        """Groups the jobs into tasks of at most one worker's share, the longest first."""
        groups: dict[Hashable, list[Job]] = defaultdict(list)
        for job in jobs:
            groups[job.group].append(job)
        share = sum(cost[job.digest] for job in jobs) / self.launcher.slots + 1e-9
        tasks = []
        for group in groups.values():
            seconds = sum(cost[job.digest] for job in group)
            pieces = type(group[0]).divide(group, math.ceil(seconds / share - 1e-6) or 1, self.context)
            tasks += [(seconds / len(pieces), piece) for piece in pieces]
        return [task for _, task in sorted(tasks, key=lambda task: -task[0])]
