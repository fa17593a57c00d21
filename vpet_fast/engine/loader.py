"""Brings batches to the device: from a resident copy where that fits, else streamed ahead of the GPU."""

import collections
import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vpet_fast.devices.runtime import Runtime

RESIDENT_SHARE = 0.25  # of the free device memory
UPLOAD_BYTES = 2**26
AHEAD = 3  # batches that the host may prepare before the GPU has started on them


def shuffled(count: int, batch: int, seed: Sequence[int], start: int = 0) -> Iterator[np.ndarray]:
    """Endless full batches of row numbers from batch `start` on, cut from one permutation after another."""
    first, skip = divmod(start * batch, count)
    rows = np.empty(0, np.int64)
    for turn in itertools.count(first):
        rows = np.concatenate([rows, np.random.default_rng([*seed, turn]).permutation(count)[skip:]])
        skip = 0
        while len(rows) >= batch:
            yield rows[:batch]
            rows = rows[batch:]


class BatchLoader:
    """Reads rows of equally long arrays, which may be on disk, into device tensors.

    GPU work is asynchronous, so the host gathers and a side stream copies the next batches during this one.
    """

    def __init__(self, arrays: Sequence[np.ndarray], runtime: Runtime, random_reads: int = 0) -> None:
        """`random_reads` is the number of rows that will be read in random order; 0 for one pass in order."""
        self.arrays, self.runtime, self.shuffled = arrays, runtime, random_reads > 0
        self.resident: list[Tensor] | None = None
        if runtime.gpu:
            self.stream = torch.cuda.Stream(runtime.device)
            self.reached: collections.deque[torch.cuda.Event] = collections.deque()
            if worth_uploading(arrays, random_reads, runtime):
                self.resident = [self._upload(array) for array in arrays]

    def _upload(self, array: np.ndarray) -> Tensor:
        out = _like(array, array.shape, device=self.runtime.device)
        rows = max(1, UPLOAD_BYTES // array[:1].nbytes)
        for start in range(0, len(array), rows):
            out[start : start + rows] = torch.from_numpy(np.array(array[start : start + rows]))
        return out

    def __call__(self, rows: np.ndarray) -> list[Tensor]:
        """The row numbers themselves, then those rows of each array."""
        host = [torch.from_numpy(rows)]
        for array in self.arrays if self.resident is None else ():
            if self.shuffled:
                _prefetch(array, rows)
            host.append(_like(array, rows.shape + array.shape[1:], pin_memory=self.runtime.gpu))
            if isinstance(array, np.ndarray):
                np.take(array, rows, axis=0, out=host[-1].numpy(), mode="clip")  # "raise" would copy twice
            else:
                host[-1].numpy()[:] = array[rows]
        if not self.runtime.gpu:
            return host
        with torch.cuda.stream(self.stream):
            batch = [x.pin_memory().to(self.runtime.device, non_blocking=True) for x in host]
        current = torch.cuda.current_stream()
        current.wait_stream(self.stream)
        for x in batch:
            x.record_stream(current)
        self.reached.append(current.record_event())
        if len(self.reached) > AHEAD:
            self.reached.popleft().synchronize()
        return batch + [array[batch[0]] for array in self.resident or ()]


def worth_uploading(arrays: Sequence[np.ndarray], reads: int, runtime: Runtime) -> bool:
    """True if the arrays fit on the device, and streaming `reads` rows would copy more than all of them."""
    size = sum(array.nbytes for array in arrays)
    return reads > len(arrays[0]) and size <= RESIDENT_SHARE * runtime.free_memory()


def mapping_of(array: Any) -> mmap.mmap | None:
    """The memory map that an array is a view of, if any."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


def _prefetch(array: Any, rows: np.ndarray) -> None:
    """Asks the disk for all these rows at once. Page faults would read them in turn, and their neighbours."""
    if not isinstance(array, np.ndarray):
        array.prefetch(rows)
    elif (mapping := mapping_of(array)) and hasattr(mapping, "madvise"):  # Windows has none
        first = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        for start in (first + rows.ravel() * array.strides[0]).tolist():
            slack = start % mmap.PAGESIZE
            mapping.madvise(mmap.MADV_WILLNEED, start - slack, array.strides[0] + slack)


def _like(array: np.ndarray, shape: tuple[int, ...], **where: object) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, array.dtype.name), **where)  # type: ignore[call-overload]
