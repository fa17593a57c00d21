"""Runs tasks in this process."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from vpet_fast.cache import Cache
from vpet_fast.devices import Runtime
from vpet_fast.errors import VPetError
from vpet_fast.jobs import Job, JobContext, Pixels

Task = Sequence[Job]  # jobs of one group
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

    @property
    def has_idle_cores(self) -> bool:
        """True if this machine's cores have little to do while tasks run."""
        return self.runtime.gpu

    @contextlib.contextmanager
    def decoding(self, ahead: Sequence[Pixels]) -> Iterator[None]:
        """Has any idle cores decode these images for as long as the block lasts."""
        stop = threading.Event()

        def decode() -> None:
            with contextlib.suppress(VPetError):  # the job that needs them will meet the same fault
                for job in ahead if self.has_idle_cores else ():
                    job.run_ahead(self.context, stop)

        (thread := threading.Thread(target=decode)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def close(self) -> None:
        """Stops any processes that it has started."""
