"""Where a FAISS index runs."""

from typing import Any, Literal

import torch


def location(device: torch.device | str) -> Literal["gpu", "cpu"]:
    """Where FAISS clusters features that lie on `device`."""
    import faiss

    device = torch.device(device)
    usable = device.type == "cuda" and faiss.get_num_gpus() > 0
    # On a card that its wheel has no code for, FAISS aborts the process.
    return "gpu" if usable and (7, 0) <= torch.cuda.get_device_capability(device) <= (9, 0) else "cpu"


def place(index: Any, device: torch.device) -> Any:
    """A FAISS index, moved to `device` if FAISS can run there."""
    import faiss

    if location(device) == "cpu":
        return index
    torch.cuda.empty_cache()  # FAISS has an allocator of its own
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(2**28)  # instead of 1.5 GiB
    return faiss.index_cpu_to_gpu(resources, device.index, index)  # which keeps the resources alive
