"""Nearest-neighbour search on a device: by FAISS where it runs there, and otherwise by PyTorch."""

import math

import numpy as np
import torch
from torch import Tensor

from vpet_fast.devices import faiss_index

EXACT_SEARCH = 100_000  # points; beyond that, FAISS uses an inverted index
_ROWS = 2**14  # points converted to float32 at once
_SCORES = 2**26  # inner products in memory at once


def neighbours(points: np.ndarray, k: int, device: torch.device) -> Tensor:
    """The [N, k] other rows that are nearest to each row by inner product; -1 where too few were found."""
    found = (_with_faiss if faiss_index.usable(device) else _with_torch)(points, k + 1, device)
    # Among copies a point need not come first, or at all: move it to the end, and cut that off.
    order = (found == torch.arange(len(points), device=device)[:, None]).byte().argsort(dim=1, stable=True)
    return found.gather(1, order[:, :k])


def _with_faiss(points: np.ndarray, k: int, device: torch.device) -> Tensor:
    import faiss

    count, width = points.shape
    lists = int(math.sqrt(count))
    index = faiss.index_factory(
        width, "Flat" if count <= EXACT_SEARCH else f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT
    )
    if count > EXACT_SEARCH:
        faiss.extract_index_ivf(index).nprobe = 16
    index = faiss_index.place(index, device)
    index.train(points[np.random.default_rng(0).permutation(count)[: 64 * lists]].astype(np.float32))
    starts = range(0, count, _ROWS)
    for start in starts:
        index.add(points[start : start + _ROWS].astype(np.float32))
    found = [index.search(points[start : start + _ROWS].astype(np.float32), k)[1] for start in starts]
    return torch.from_numpy(np.concatenate(found)).to(device)


def _with_torch(points: np.ndarray, k: int, device: torch.device) -> Tensor:
    """An exact search, whatever the number of points."""
    x = torch.tensor(points, device=device).float()
    found = torch.full((len(x), k), -1, device=device)
    rows, k = max(1, _SCORES // len(x)), min(k, len(x))
    for queries, out in zip(x.split(rows), found.split(rows), strict=True):
        out[:, :k] = (queries @ x.T).topk(k).indices
    return found
