"""Runs independent batches on a CPU with one core each.

Threads that split every operation wait for each other hundreds of times a pass, and all stall when one loses
its core. Threads with a batch each never wait.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from vpet_kernels import dispatch

MOST_THREADS = 16  # beyond this they queue for Python's lock, so each gets several cores instead


def count() -> int:
    """How many batches run at once."""
    cores = torch.get_num_threads()
    return cores // -(-cores // MOST_THREADS)


def side_by_side[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each of the `items`. If there are too few to go round, each takes all the cores."""
    if count() == 1 or len(items) < count():
        return [function(item) for item in items]
    return list(_pool(count(), torch.get_num_threads(), os.getpid()).map(dispatch.carried(function), items))


@functools.cache
def _pool(threads: int, cores: int, process: int) -> ThreadPoolExecutor:
    """Threads that live on, and so keep oneDNN's kernels. A forked `process` needs its own."""
    started = threading.Barrier(threads)

    def limit(_: int) -> None:
        torch.get_num_threads()  # a thread's first call takes the process's default, so make that call now
        torch.set_num_threads(cores // threads)
        started.wait()

    pool = ThreadPoolExecutor(threads, "vpet-fast")
    try:
        list(pool.map(limit, range(threads)))
    finally:
        started.abort()  # after Ctrl-C, a thread that still waited would keep the process alive
        torch.set_num_threads(cores)  # the default of threads that start later
    return pool
