"""k-means of a stack of trials: greedy k-means++ centres in one batch, then Lloyd's iterations."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vpet_fast.devices import faiss_index
from vpet_fast.errors import VPetError
from vpet_kernels import dispatch, noise
from vpet_kernels.cpu.packed import in_integers

_CENTRES_A_PASS, _POOL_A_CENTRE = 32, 8
_ITERATIONS = 300
_ROUGH_WORK = 10**9  # rows x width x clusters, from which a CPU with bf16 takes most iterations in that

# [N, D] points and the [k, D] centres to start from -> the inertia and [N] labels
Lloyd = Callable[[Tensor, Tensor], tuple[float, Tensor]]


def cluster(features: Tensor, k: int, seed: int) -> Tensor:
    """[T, N, D] -> [T, N] int64 labels in [0, k). A trial's labels do not depend on the other trials."""
    if features.ndim != 3 or 0 in features.shape:
        raise VPetError(f"k-means needs features of shape [trials, rows, width], not {list(features.shape)}")
    _, rows, width = features.shape
    if not 1 <= k <= rows:
        raise VPetError(f"k-means cannot make {k} clusters of {rows} rows")

    # A small problem's inertia varies most with the start, and is cheap: it gets several, run to the end.
    # A large one stops once an iteration gains less than 0.05%.
    work = rows * width * k
    restarts, tolerance = min(5, 1 + 50_000_000 // work), min(5e-4, 1e-13 * work)
    grid, norms = _quantise(features)
    keys = noise.bits(torch.tensor(seed % 2**32), restarts)
    starts = torch.stack([_seed(grid, norms, k, key) for key in keys], 1)  # [T, restarts, k]
    del grid

    if faiss_index.usable(features.device):
        lloyd, device = _with_faiss(width, features.device, tolerance), torch.device("cpu")  # it reads NumPy
    else:
        lloyd, device = partial(_with_torch, tolerance=tolerance), features.device
    rough = (
        work >= _ROUGH_WORK and features.is_cpu and dispatch.allows("onednn") and in_integers(torch.bfloat16)
    )
    labels = []
    for points, options in zip(features, starts.to(device), strict=True):
        x = _standardise(points).to(device)
        centres = (_approach(x, x[start], tolerance) if rough else x[start] for start in options)
        labels.append(min((lloyd(x, start) for start in centres), key=lambda result: result[0])[1])
    return torch.stack(labels).to(features.device)


def _approach(x: Tensor, centres: Tensor, tolerance: float) -> Tensor:
    """The centres after Lloyd's iterations with bf16 products, which leave the exact ones little to do."""
    low, sums, labels = x.bfloat16(), torch.zeros_like(centres), None
    total, inertia = x.square().sum().item(), math.inf
    for _ in range(_ITERATIONS):
        # 2 + x.c - |c|^2 / 2 is positive, so its bits have its order, and the low ones can hold the index.
        scores = torch.add(2 - centres.square().sum(1) / 2, low @ centres.bfloat16().T)
        marked = scores.view(torch.int32).bitwise_and_(-(mask := 2 ** len(centres).bit_length()))
        before, labels = labels, marked.add_(torch.arange(len(centres), dtype=torch.int32)).amax(1) % mask
        moved = slice(None) if before is None else (labels != before).nonzero()[:, 0]
        sums.index_add_(0, labels[moved], x[moved])
        if before is not None:
            sums.index_add_(0, before[moved], x[moved], alpha=-1)
        sizes = labels.bincount(minlength=len(centres))[:, None]
        centres = torch.where(sizes > 0, sums / sizes, centres)
        last, inertia = inertia, total - (sums * centres).sum().item()
        if inertia >= last * (1 - tolerance):
            break
    return centres


def _with_faiss(width: int, device: torch.device, tolerance: float) -> Lloyd:
    """Lloyd's iterations on one FAISS index, which every call reuses."""
    import faiss

    index = faiss_index.place(faiss.IndexFlatL2(width), device)

    def descend(points: Tensor, start: Tensor) -> tuple[float, Tensor]:
        x, lloyd = points.numpy(), faiss.Clustering(width, len(start))
        lloyd.niter, lloyd.early_stop_threshold = _ITERATIONS, tolerance
        lloyd.min_points_per_centroid, lloyd.max_points_per_centroid = 1, len(x)  # no warning, no subsample
        faiss.copy_array_to_vector(start.numpy().ravel(), lloyd.centroids)
        lloyd.train(x, index)  # leaves the final centres, and no others, in the index
        distances, nearest = index.search(x, 1)
        return distances.sum(), torch.from_numpy(nearest[:, 0])

    return descend


def _with_torch(x: Tensor, start: Tensor, tolerance: float) -> tuple[float, Tensor]:
    """Lloyd's iterations in plain PyTorch. An empty cluster keeps its centre."""
    centres, norms, inertia = start, x.square().sum(1), math.inf
    for _ in range(_ITERATIONS):
        distances, labels = torch.addmm(centres.square().sum(1), x, centres.T, alpha=-2).min(1)
        before, inertia = inertia, (distances + norms).clamp_(min=0).sum(dtype=torch.float64).item()
        if inertia >= before * (1 - tolerance):
            break
        # A product adds in a fixed order, which `index_add` on a GPU does not.
        members = x.new_zeros(len(centres), len(x)).scatter_(0, labels[None], 1)
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ x / sizes, centres)
    return inertia, labels


def _standardise(points: Tensor) -> Tensor:
    """[N, D] -> float32, centred and inside the unit ball: |x|^2 - 2 x.y + |y|^2 then loses few digits."""
    x = points.detach().to(torch.promote_types(points.dtype, torch.float32), copy=True)
    radius = x.sub_(x.mean(0)).norm(dim=1).max().item()
    if not math.isfinite(radius):
        raise VPetError("k-means needs finite features")
    return x.div_(radius or 1).float()


def _quantise(features: Tensor) -> tuple[Tensor, Tensor]:
    """[T, N, D] -> the same rounded to 8-bit whole numbers, and their [T, N] int32 squared norms.

    Products and sums of these are exact, so no choice made from them depends on the order of summation, which
    varies with the number of trials and threads. A CPU with VNNI also multiplies them several times as fast.
    """
    onednn = features.is_cpu and dispatch.allows("onednn") and torch.backends.mkldnn.is_available()
    as_bytes = onednn and torch.cpu._is_vnni_supported()
    grid = features.new_empty(features.shape, dtype=torch.int8 if as_bytes else torch.float32)
    norms = features.new_empty(features.shape[:2], dtype=torch.int32)
    for trial, points in enumerate(features):
        x = _standardise(points)
        largest = max(x.max().item(), -x.min().item(), 1 / 16)  # so that dot products stay below 2^24
        grid[trial] = x.mul_(127 / largest).round_()
        norms[trial] = x.square_().sum(1)
    return grid, norms


def _seed(grid: Tensor, norms: Tensor, k: int, key: Tensor) -> Tensor:
    """[T, k] rows to start from, by greedy k-means++.

    Each centre is the best of a few candidates drawn in proportion to `nearest`, the squared distance to the
    centres so far. Measuring each centre's candidates apart would read all the data k times. Here one product
    measures a pool that serves several centres, and candidates are redrawn from the pool with the importance
    weight (nearest now) / (nearest when the pool was drawn).
    """
    (trials, rows), device = norms.shape, norms.device
    tries = 2 * (2 + int(math.log(k)))  # twice the usual number, since the pool's candidates are reused
    each = torch.arange(trials, device=device)[:, None]

    def pick(x: Tensor, index: Tensor) -> Tensor:  # x[each, index], by whole rows: [T, M] -> [T, M, ...]
        return (
            x.flatten(0, 1).index_select(0, (each * x.shape[1] + index).flatten()).unflatten(0, index.shape)
        )

    def distances(picks: Tensor) -> Tensor:  # [T, M] -> [T, M, N] int32
        if grid.dtype == torch.int8 and grid.shape[2] > 1:  # _int_mm misreads the strides of one column
            dots = torch.stack([torch._int_mm(x[i], x.T) for x, i in zip(grid, picks, strict=True)])
        else:
            dots = (pick(grid, picks).float() @ grid.mT.float()).int()
        return torch.add(norms[:, None], dots, alpha=-2, out=dots).add_(norms.gather(1, picks)[..., None])

    centres = [(noise.fold(key, 0) % rows).to(device).expand(trials, 1)]
    nearest = distances(centres[0])[:, 0]  # [T, N]
    while (done := len(centres)) < k:
        # `nearest` changes fastest with the first centres and, if clusters are tight, with the last.
        steps = min(_CENTRES_A_PASS, 1 + min(done, k - done) // 4)
        size = tries + _POOL_A_CENTRE * (steps - 1)
        draws = noise.uniform(noise.fold(noise.fold(key, done), torch.arange(1 + steps)), size)
        mass = nearest.cumsum(1)
        targets = (draws[0].to(device, torch.float64) * mass[:, -1:]).long()
        pool = torch.searchsorted(mass, targets, right=True).clamp_(max=rows - 1)  # [T, size]
        to_pool, at_draw = distances(pool), nearest.gather(1, pool).clamp_(min=1)
        # The largest weights over exponential draws are a weighted sample without replacement.
        for exponential in (-draws[1:].log()).to(device):
            priority = nearest.gather(1, pool) / (at_draw * exponential)
            tried = priority.argsort(descending=True, stable=True)[:, :tries]
            outcomes = pick(to_pool, tried).clamp_(max=nearest[:, None])  # [T, tries, N]
            best = outcomes.sum(2).argmin(1, keepdim=True)
            nearest = pick(outcomes, best)[:, 0]
            centres.append(pool.gather(1, tried.gather(1, best)))
    return torch.cat(centres, 1)
