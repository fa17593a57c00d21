"""What the process pool and Slurm share: how tasks reach another process, and what comes back."""

import functools
import logging
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vpet_fast.cache import Cache
from vpet_fast.devices.selection import say_once
from vpet_fast.errors import VPetError
from vpet_fast.jobs import JobContext
from vpet_fast.labeling.ensemble import RULES
from vpet_fast.launch.local import Launcher, Report, Task
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.tuners import TUNERS

ATTEMPTS = 3  # a task is tried this often if its process dies
_REGISTRIES: tuple[dict[str, Any], ...] = (TUNERS, OBJECTIVES, RULES)

# A warning for the user; or a job's digest, the share done, and whether its entry is written.
News = str | tuple[str, float, bool]
in_worker = False


class RemoteLauncher(Launcher):
    """A launcher whose own process only plans and reads."""

    def __init__(self, cache: Cache, device: str | None, threads: int | None) -> None:
        super().__init__(cache, device)
        self.context = _ParentContext(self)
        self._threads = threads
        # SIGTERM would end this process without stopping the others.
        self._trapped = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        )
        if self._trapped:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    @functools.cached_property
    def setup(self) -> bytes:
        """All that a worker must know. Classes of a script or a notebook travel as code."""
        import cloudpickle

        try:
            return cloudpickle.dumps((self.context.cache.root, self._threads, _REGISTRIES))
        except (pickle.PicklingError, TypeError) as error:
            raise VPetError(f"a registered tuner or objective cannot be sent to workers: {error}") from error

    def run(self, tasks: Sequence[Task], report: Report) -> None:
        self.context.cache.tidy()
        self.context.report = report
        try:
            self._run(tasks)
        except BaseException:
            self._stop()
            raise

    def _run(self, tasks: Sequence[Task]) -> None:
        raise NotImplementedError

    def _stop(self) -> None:
        """Ends all that runs elsewhere."""
        raise NotImplementedError

    def _hear(self, news: News) -> None:
        if isinstance(news, str):
            return say_once(news)  # many workers may find the same fault
        key, share, written = news
        if written:
            self.context.computed.add(key)
        self.context.report(key, share)

    def close(self) -> None:
        self._stop()
        if self._trapped:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _ParentContext(JobContext):
    """Has the launcher remake an entry that it finds pruned or damaged."""

    def __init__(self, launcher: Launcher) -> None:
        super().__init__(launcher.context.cache, launcher.context.device)
        self.launcher = launcher

    def run(self, jobs: Task) -> None:
        if missing := self.missing(jobs):
            self.launcher.run([missing], self.report)


def work(setup: bytes, device: str, task: Task, tell: Callable[[News], None]) -> None:
    """Runs a task in the other process."""
    context = _worker(setup, device)
    context.computed.clear()
    context.report = lambda key, share: tell((key, share, key in context.computed))
    logger, relay = logging.getLogger("vpet_fast"), _Relay(tell)
    logger.addHandler(relay)
    try:
        context.run(task)
    finally:
        logger.removeHandler(relay)


class _Relay(logging.Handler):
    """Sends a worker's warnings to the parent, since nobody reads a Slurm job's log while it succeeds."""

    def __init__(self, tell: Callable[[News], None]) -> None:
        super().__init__(logging.WARNING)
        self.tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(record.getMessage()[:500])  # short enough for a pipe to write it atomically


@functools.cache
def _worker(setup: bytes, device: str) -> JobContext:
    """A context for the life of the process, so that loaded backbones and compiled code serve every task."""
    global in_worker
    in_worker = True
    try:
        root, threads, registries = pickle.loads(setup)
    except (ImportError, AttributeError) as error:
        raise VPetError(f"a worker cannot import a registered tuner or objective: {error}") from error
    for mine, theirs in zip(_REGISTRIES, registries, strict=True):
        mine.update(theirs)
    if threads:
        torch.set_num_threads(threads)
    return JobContext(Cache(root), device)
