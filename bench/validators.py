"""The seven validators, k-means included, against scikit-learn and an SVD."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vpet_fast import validators


def synthetic(rows: int, width: int, classes: int, seed: int) -> tuple[Tensor, Tensor]:
    """[rows, width] features and [rows, classes] logits shaped like a tuned ViT's.

    Classes are uneven and come in families that overlap. The spectrum decays, and all rows share an offset.
    """
    generator = torch.Generator().manual_seed(seed)

    def spread(count: int) -> Tensor:
        return torch.randn(count, width, generator=generator) * torch.arange(8, width + 8) ** -0.6

    families = 1 + classes // 8
    centres = 0.6 * spread(families)[torch.arange(classes) % families] + 0.45 * spread(classes)
    frequency = (0.6 * torch.randn(classes, generator=generator)).exp()
    labels = frequency.multinomial(rows, replacement=True, generator=generator)
    difficulty = (0.3 * torch.randn(rows, 1, generator=generator)).exp()
    features = centres[labels] + difficulty * spread(rows)
    logits = 20 * F.normalize(features) @ F.normalize(centres + 0.5 * spread(classes)).T
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    return (features + 0.7 * spread(1)) @ rotation, logits


def peer(features: Tensor, logits: Tensor) -> dict[str, float]:
    """One trial, in float32. The SVDs run on the tensors' device."""
    from sklearn import metrics
    from sklearn.cluster import KMeans

    z = F.normalize(features)
    points, predictions = z.cpu().numpy(), logits.argmax(1).cpu().numpy()
    clusters = KMeans(logits.shape[1], n_init=1, random_state=0).fit_predict(points)
    spectrum = torch.linalg.svdvals(z).cpu().numpy()
    p = spectrum / spectrum.sum() + 1e-7
    return {
        "rankme": float(np.exp(-(p * np.log(p)).sum())),
        "ami": metrics.adjusted_mutual_info_score(predictions, clusters),
        "ari": metrics.adjusted_rand_score(predictions, clusters),
        "v_measure": metrics.v_measure_score(predictions, clusters),
        "fmi": metrics.fowlkes_mallows_score(predictions, clusters),
        "chi": metrics.calinski_harabasz_score(points, clusters),
        "bnm": torch.linalg.svdvals(logits.softmax(1)).sum().item() / len(logits),
    }


def contenders(
    trials: int, device: torch.device, rows: int = 17401, width: int = 768, classes: int = 397
) -> dict[str, Callable[[], object]]:
    """Each callable scores all the trials, from tensors on `device` to numbers on the host."""
    made = [synthetic(rows, width, classes, seed) for seed in range(trials)]
    features, logits = (torch.stack(parts).to(device) for parts in zip(*made, strict=True))
    return {
        "ours": lambda: {name: x.tolist() for name, x in validators.score(features, logits).items()},
        "peer": lambda: [peer(*trial) for trial in zip(features, logits, strict=True)],
    }
