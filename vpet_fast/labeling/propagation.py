"""Label propagation over the pool's nearest-neighbour graph, in memory linear in the pool."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.devices.neighbours import neighbours

_ROWS = 2**14
_VALUES = 2**26  # scores in memory at once


@dataclass(frozen=True)
class Propagation:
    """The values of label propagation."""

    neighbours: int
    alpha: float  # the neighbours' weight against an image's own label
    iterations: int
    sharpen: int  # the power that the scores are raised to
    top: int  # the number of classes that a target keeps


def _pieces(array: np.ndarray, device: torch.device) -> Iterator[Tensor]:
    for start in range(0, len(array), _ROWS):
        yield F.normalize(torch.tensor(array[start : start + _ROWS], device=device).float())


def embed(features: Sequence[np.ndarray], classes: int, device: torch.device) -> np.ndarray:
    """Models' [N, D] features -> float16 unit rows: each one's whitened main components, side by side.

    Whitening stops a few strong directions, such as colour, from choosing every neighbour.
    """
    count = len(features[0])
    wanted = max(2, min(max(64, 3 * classes // 2), 256, count // 8))
    widths = [min(wanted, array.shape[1]) for array in features]
    points = np.empty((count, sum(widths)), np.float16)
    for array, part in zip(features, np.split(points, np.cumsum(widths)[:-1], 1), strict=True):
        mean = torch.stack([x.sum(0) for x in _pieces(array, device)]).sum(0) / count
        scatter = sum(((x - mean).T @ (x - mean)).double() for x in _pieces(array, device))
        values, vectors = torch.linalg.eigh(scatter)
        scale = values[-wanted:].clamp(min=1e-6 * values[-1].item() + 1e-12).rsqrt()
        project = (vectors[:, -wanted:] * scale).float()
        for i, x in enumerate(_pieces(array, device)):
            part[i * _ROWS : (i + 1) * _ROWS] = F.normalize((x - mean) @ project).cpu().numpy()
    points /= math.sqrt(len(features))
    return points


def smooth(
    targets: np.ndarray,
    points: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    balance: float,
    values: Propagation,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """[N, C] targets, of which `rows` have true `labels` -> each image's top probabilities and their classes.

    Iterates P = alpha S P + (1 - alpha) Y, with S = D^-1/2 (A + A^T) D^-1/2 (Zhou et al. 2004). A class's
    scores are then divided by their total to the power `balance`; 1 would assume classes of equal size.
    """
    count, classes = targets.shape
    nearest = neighbours(points, max(1, min(values.neighbours, count // (2 * classes))), device)
    ends = torch.stack([(nearest >= 0).nonzero()[:, 0], nearest[nearest >= 0]])
    source, target = torch.cat([ends, ends.flip(0)], 1)
    degree = source.bincount(minlength=count)
    order, offsets = source.argsort(stable=True), degree.cumsum(0) - degree
    source, target = source[order], target[order]
    weight = values.alpha * (degree[source] * degree[target]).rsqrt()

    best, chosen = (
        torch.empty(count, 0, device=device),
        torch.empty(count, 0, dtype=torch.int64, device=device),
    )
    for columns in np.array_split(np.arange(classes), math.ceil(classes / max(1, _VALUES // count))):
        own = np.array(targets[:, columns[0] : columns[-1] + 1])  # classes propagate independently
        own[rows] = labels[:, None] == columns
        scores = start = torch.from_numpy(own).to(device)
        for _ in range(values.iterations):
            scores = F.embedding_bag(target, scores, offsets, mode="sum", per_sample_weights=weight)
            scores.add_(start, alpha=1 - values.alpha)
        scores /= scores.sum(0).clamp(min=1e-6) ** balance
        scores[rows] = start[rows]
        top, place = scores.topk(min(values.top, len(columns)))
        best, order = torch.cat([best, top], 1).topk(min(values.top, columns[-1] + 1))
        chosen = torch.cat([chosen, place + columns[0]], 1).gather(1, order)
    return F.normalize((best / best[:, :1]) ** values.sharpen, p=1).cpu(), chosen.cpu()
