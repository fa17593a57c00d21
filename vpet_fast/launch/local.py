"""Runs tasks in this process."""

from collections.abc import Callable, Sequence

from vpet_fast.cache import Cache
from vpet_fast.devices import Runtime
from vpet_fast.jobs import Job, JobContext

Task = Sequence[Job]  # jobs of one kind and group
Report = Callable[[str, float], None]


class Launcher:
    """Runs tasks one after another in this process. Its subclasses send them to other processes."""

    slots = 1  # tasks that run at once

    def __init__(self, cache: Cache, device: str | None = None) -> None:
        self.context = JobContext(cache, device)  # this process's own, which also reads the results
        self.runtime = Runtime.on(device)  # of the devices that run the tasks

    def product_rate(self) -> float:
        """One device's FLOP/s."""
        return self.runtime.product_rate()

    def run(self, tasks: Sequence[Task], report: Report) -> None:
        """Returns when all are done, with the digests of those that it computed in `context.computed`."""
        self.context.cache.tidy()
        self.context.report = report
        for task in tasks:
            self.context.run(task)

    def close(self) -> None:
        """Stops any processes that it has started."""
