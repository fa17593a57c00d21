"""Recognises the ways in which a device runs out of memory, and retries with less work at once."""

import gc
import re
from collections.abc import Callable

import torch

from vpet_fast.devices import paths
from vpet_fast.devices.selection import first_line
from vpet_fast.errors import VPetError

# cuBLAS, cuDNN, cuSOLVER and the driver allocate outside PyTorch's pool, and raise plain RuntimeErrors.
_MESSAGES = re.compile(
    "out of memory|_ALLOC_FAILED|_ALLOCATION_FAILED|CUBLAS_STATUS_NOT_INITIALIZED|can't allocate memory"
)


def ran_out(error: BaseException) -> bool:
    """True if the error, or one that led to it, means that memory ran out."""
    return any(
        isinstance(cause, torch.OutOfMemoryError)
        or (isinstance(cause, RuntimeError) and _MESSAGES.search(str(cause)))
        for cause in paths.causes(error)
    )


def release() -> None:
    """Returns dead tensors and CUDA graphs to the driver, where other allocators can have their memory."""
    gc.collect()
    torch.cuda.empty_cache()


def halving[Result](
    attempt: Callable[[int], Result], size: int, what: str, advice: str
) -> tuple[Result, int]:
    """Calls `attempt(size)`, and again with half the size for as long as memory runs out.

    Args:
        attempt: the work. It must be safe to repeat after a failure.
        size: how much to try at once, such as a batch size.
        what: names the work in the error that is raised if a size of 1 does not fit.
        advice: ends that error.

    Returns:
        The result and the size that fitted.
    """
    while True:
        try:
            return attempt(size), size
        except Exception as error:
            # FAISS has an allocator of its own, and the cure for its failure is to do without it.
            if isinstance(error, VPetError) or not ran_out(error) or paths.culprit(error, ["faiss"]):
                raise
            if size == 1:
                cause = first_line(error).partition(". ")[0]
                raise VPetError(f"{what} does not fit the device's memory ({cause}): {advice}") from error
        release()  # only here, where the traceback no longer holds the attempt's tensors
        size //= 2
