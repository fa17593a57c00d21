"""One long-lived worker process a device."""

import collections
import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Any

import torch

from vpet_fast.cache import Cache
from vpet_fast.devices import Runtime
from vpet_fast.errors import VPetError
from vpet_fast.launch.local import Task
from vpet_fast.launch.remote import ATTEMPTS, RemoteLauncher, work

_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
_news: Connection  # in a worker: the pipe to its parent


class WorkerPool(RemoteLauncher):
    """Hands each task to the next free worker, and retries it if that worker dies."""

    def __init__(self, cache: Cache, devices: Sequence[str]) -> None:
        runtimes = [Runtime.on(device) for device in devices]
        if len({runtime.gpu for runtime in runtimes}) > 1:
            raise VPetError(f"the devices {','.join(devices)} mix GPUs and the CPU: choose one kind")
        # A CPU's sums depend on the number of threads, so there each worker gets as many as a lone process.
        threads = max(1, torch.get_num_threads() // (len(devices) if runtimes[0].gpu else 1))
        super().__init__(cache, devices[0], threads)
        # The oldest GPU decides the precision.
        self.runtime = min(runtimes, key=lambda runtime: runtime.precision == "bf16")
        self.slots = len(devices)
        # Messages this short are written atomically, so workers share the pipe and may die at any moment.
        self._news, sender = _SPAWN.Pipe(duplex=False)
        self._slots = [_Slot(device, sender) for device in devices]

    def product_rate(self) -> float:
        """A worker measures a GPU's rate, because this process would keep a CUDA context afterwards."""
        if not self.runtime.gpu:
            return super().product_rate()
        slot = self._slots[0]
        try:
            return slot.submit(Runtime.on(slot.device).product_rate).result()
        except BrokenProcessPool as error:
            raise VPetError(slot.stop()) from error

    def _run(self, tasks: Sequence[Task]) -> None:
        waiting = collections.deque((task, 1) for task in tasks)
        running: dict[futures.Future[None], tuple[_Slot, Task, int]] = {}
        while waiting or running:
            busy = [slot for slot, _, _ in running.values()]
            for slot in self._slots:
                if waiting and slot not in busy:
                    task, attempt = waiting.popleft()
                    running[slot.submit(_work, self.setup, slot.device, task)] = slot, task, attempt
            done, _ = futures.wait(running, 0.1, futures.FIRST_COMPLETED)
            while self._news.poll():
                self._hear(self._news.recv())
            for future in done:
                slot, task, attempt = running.pop(future)
                try:
                    future.result()
                except BrokenProcessPool:
                    death = f"{slot.stop()} in a {task[0].kind!r} job"
                    if attempt == ATTEMPTS:
                        raise VPetError(f"{death}, {ATTEMPTS} times over. Finished work is kept") from None
                    logging.getLogger("vpet_fast").warning("%s: trying again", death)
                    waiting.appendleft((task, attempt + 1))

    def _stop(self) -> None:
        for slot in self._slots:
            slot.stop()
        self.context.cache.tidy()


class _Slot:
    """One device's worker, started at first use. It has a pool to itself, since a death breaks a pool."""

    def __init__(self, device: str, news: Connection) -> None:
        self.device, self.news = device, news
        self.executor: futures.ProcessPoolExecutor | None = None
        self.processes: set[multiprocessing.process.BaseProcess] = set()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> futures.Future[Any]:
        if self.executor:
            try:
                return self.executor.submit(function, *arguments)
            except BrokenProcessPool:  # it died while idle
                self.stop()
        self.executor = futures.ProcessPoolExecutor(1, _SPAWN, _start, (self.news,))
        others, main, policy = multiprocessing.active_children(), sys.modules["__main__"], "OMP_WAIT_POLICY"
        added = policy not in os.environ
        # The child's threads must sleep rather than spin on shared cores, and an empty __main__ stops it from
        # running the user's script again.
        os.environ.setdefault(policy, "PASSIVE")
        sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            with _ctrl_c_blocked():
                return self.executor.submit(function, *arguments)
        finally:
            self.processes = set(multiprocessing.active_children()).difference(others)
            sys.modules["__main__"] = main
            if added:
                del os.environ[policy]

    def stop(self) -> str:
        """Kills the worker, and says how it ended."""
        for process in self.processes:
            process.kill()
        if self.executor:
            self.executor.shutdown(cancel_futures=True)
        code = next((process.exitcode for process in self.processes), None) or 0
        self.executor, self.processes = None, set()
        return (
            f"the worker on {self.device} died ({signal.strsignal(-code) if code < 0 else f'status {code}'})"
        )


@contextlib.contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A child started meanwhile never sees Ctrl-C, which its parent handles. Windows has no signal masks."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start(news: Connection) -> None:
    global _news
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # for Windows, where no mask is inherited
    _news = news
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(setup: bytes, device: str, task: Task) -> None:
    work(setup, device, task, _news.send)
