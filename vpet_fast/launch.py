"""Where jobs run."""

from collections.abc import Callable, Sequence

from vpet_fast.cache import Cache
from vpet_fast.engine import Runtime
from vpet_fast.jobs import Job, Worker

Report = Callable[[str, float], None]


class Launcher:
    """Runs tasks in this process. A task is a list of jobs of one kind and group."""

    slots = 1  # tasks that run at once

    def __init__(self, cache: Cache, device: str | None = None) -> None:
        self.worker = Worker(cache, device)  # this process's own, which also reads the results
        self.runtime = Runtime.on(device)

    def run(self, tasks: Sequence[Sequence[Job]], report: Report) -> None:
        """Returns when all are done, with their digests in `worker.computed`."""
        self.worker.report = report
        for task in tasks:
            self.worker.run(task)

    def close(self) -> None:
        pass


def open_launcher(cache: Cache, devices: str | Sequence[str] | None = None) -> Launcher:
    names = devices.split(",") if isinstance(devices, str) else devices
    return Launcher(cache, names[0] if names else None)
