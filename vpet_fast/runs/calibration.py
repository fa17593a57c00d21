"""The temperature that makes a model's confidence match its accuracy. It changes no label."""

import numpy as np
import torch

from vpet_fast.tuners import Tuner, Weights
from vpet_fast.tuners.probes import MLPProbe

LIMIT = 64.0  # a temperature lies between 1 / LIMIT and LIMIT
_VALUES = 2**20  # logits that are enough for a mean


def temperature(logits: np.ndarray, right: np.ndarray) -> float:
    """The temperature at which the mean confidence equals the accuracy.

    Unlike a fit of the likelihood, this is not swayed by a few confident mistakes.

    Args:
        logits: [N, C].
        right: [N], whether each image's top class is right, or how probable that is.
    """
    accuracy = (right.sum() + 1) / (len(right) + 2)  # by Laplace's rule, a few right answers are no certainty
    sample = torch.tensor(logits[:: max(1, logits.size // _VALUES)]).double()
    low, high = 1 / LIMIT, LIMIT
    for _ in range(20):
        middle = (low * high) ** 0.5
        too_sure = (sample / middle).softmax(1).amax(1).nanmean().item() > accuracy
        low, high = (middle, high) if too_sure else (low, middle)
    return float(f"{(low * high) ** 0.5:.4g}")


def can_fold(tuner: Tuner) -> bool:
    """True if the tuner's logits are known to come straight from the linear layer "head"."""
    return not tuner.overrides("head") or (
        isinstance(tuner, MLPProbe) and not tuner.overrides("head", MLPProbe)
    )


def fold(params: Weights, temperature: float) -> Weights:
    """The trainables whose logits are those of `params` over `temperature`."""
    head = ("head.weight", "head.bias")
    return {name: value / temperature if name in head else value for name, value in params.items()}
