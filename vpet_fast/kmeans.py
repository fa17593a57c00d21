"""k-means of a stack of trials: greedy k-means++ centres in one batch, then FAISS's Lloyd iterations."""

import math
from typing import Literal

import torch
from torch import Tensor

from vpet_fast.errors import VPetError
from vpet_kernels import noise

_RADIUS = 2000  # of the integer grid: squared distances stay below 2^24, and coordinates exact even in TF32
_CENTRES_A_PASS = 32
_TOLERANCE = 1e-4  # iterations end when the inertia falls by less than this share


def location(device: torch.device | str) -> Literal["gpu", "cpu"]:
    """Where FAISS clusters features that lie on `device`."""
    import faiss

    device = torch.device(device)
    usable = device.type == "cuda" and faiss.get_num_gpus() > 0
    # On a card that its wheel has no code for, FAISS aborts the process.
    return "gpu" if usable and (7, 0) <= torch.cuda.get_device_capability(device) <= (9, 0) else "cpu"


def cluster(features: Tensor, k: int, seed: int) -> Tensor:
    """[T, N, D] -> [T, N] int64 labels in [0, k). A trial's labels do not depend on the other trials."""
    import faiss

    if features.ndim != 3 or 0 in features.shape:
        raise VPetError(f"k-means needs features of shape [trials, rows, width], not {list(features.shape)}")
    _, rows, width = features.shape
    if not 1 <= k <= rows:
        raise VPetError(f"k-means cannot make {k} clusters of {rows} rows")

    grid = features.new_empty(features.shape, dtype=torch.float32)
    for trial, points in enumerate(features):
        torch.round(_standardise(points).mul_(_RADIUS), out=grid[trial])
    starts = _seed(grid, k, seed).cpu()
    del grid

    index = faiss.IndexFlatL2(width)
    if location(features.device) == "gpu":
        torch.cuda.empty_cache()  # FAISS has an allocator of its own
        resources = faiss.StandardGpuResources()
        resources.setTempMemory(2**28)  # instead of 1.5 GiB
        index = faiss.index_cpu_to_gpu(resources, features.device.index, index)
    labels = []
    for points, start in zip(features, starts, strict=True):
        x = _standardise(points).cpu().numpy()
        lloyd = faiss.Clustering(width, k)
        lloyd.niter, lloyd.early_stop_threshold = 300, _TOLERANCE
        lloyd.min_points_per_centroid, lloyd.max_points_per_centroid = 1, rows  # no warning, no subsample
        faiss.copy_array_to_vector(x[start.numpy()].ravel(), lloyd.centroids)
        lloyd.train(x, index)  # leaves the final centres, and no others, in the index
        labels.append(torch.from_numpy(index.search(x, 1)[1][:, 0]))
    return torch.stack(labels).to(features.device)


def _standardise(points: Tensor) -> Tensor:
    """[N, D] -> float32, centred and inside the unit ball: |x|^2 - 2 x.y + |y|^2 then loses few digits."""
    x = points.detach().to(torch.promote_types(points.dtype, torch.float32), copy=True)
    radius = x.sub_(x.mean(0)).norm(dim=1).max().item()
    if not math.isfinite(radius):
        raise VPetError("k-means needs finite features")
    return x.div_(radius or 1).float()


def _seed(grid: Tensor, k: int, seed: int) -> Tensor:
    """[T, N, D] whole numbers -> [T, k] rows to start from, by greedy k-means++.

    Each centre is the best of a few candidates drawn in proportion to `nearest`, the squared distance to the
    centres so far. Measuring each centre's candidates apart would read all the data k times. Here one product
    measures a pool that serves several centres, and candidates are redrawn from the pool with the importance
    weight (nearest now) / (nearest when the pool was drawn).

    On whole numbers every product and sum is exact, so no choice depends on the order of summation, which
    varies with the number of trials and threads.
    """
    trials, rows, _ = grid.shape
    tries = 2 * (2 + int(math.log(k)))
    key = torch.tensor(seed % 2**32)
    each = torch.arange(trials, device=grid.device)[:, None]
    norms = torch.stack([points.square().sum(1) for points in grid])  # [T, N]

    def distances(picks: Tensor) -> Tensor:  # [T, M] -> [T, M, N]
        return torch.baddbmm(norms[:, None], grid[each, picks], grid.mT, alpha=-2).add_(
            norms[each, picks, None]
        )

    centres = [(noise.fold(key, 0) % rows).to(grid.device).expand(trials, 1)]
    nearest = distances(centres[0])[:, 0]  # [T, N]
    while (done := len(centres)) < k:
        # `nearest` changes fastest with the first centres and, if clusters are tight, with the last.
        steps = min(_CENTRES_A_PASS, 1 + min(done, k - done) // 4)
        size = tries + 4 * (steps - 1)
        draws = noise.uniform(noise.fold(noise.fold(key, done), torch.arange(1 + steps)), size)
        mass = nearest.long().cumsum(1)
        targets = (draws[0].to(grid.device, torch.float64) * mass[:, -1:]).long()
        pool = torch.searchsorted(mass, targets, right=True).clamp_(max=rows - 1)  # [T, size]
        to_pool, at_draw = distances(pool), nearest.gather(1, pool).clamp_(min=1)
        # The smallest of exponential draws over weights are a weighted sample without replacement.
        for race in (-draws[1:].log()).to(grid.device):
            tried = (nearest.gather(1, pool) / (at_draw * race)).argsort(descending=True, stable=True)[
                :, :tries
            ]
            outcomes = to_pool[each, tried].clamp_(max=nearest[:, None])  # [T, tries, N]
            best = outcomes.sum(2, dtype=torch.float64).argmin(1, keepdim=True)
            nearest = outcomes[each, best][:, 0]
            centres.append(pool.gather(1, tried.gather(1, best)))
    return torch.cat(centres, 1)
