"""The temperature that makes a model's confidence match its accuracy. It changes no label."""

import numpy as np
import torch

from vpet_fast.tuners import Tuner, Weights
from vpet_fast.tuners.probes import MLPProbe

LIMIT = 64.0  # a temperature lies between 1 / LIMIT and LIMIT
_VALUES = 2**20  # logits that are enough for a mean


def temperature(logits: np.ndarray, accuracy: float) -> float:
    """The temperature at which the mean confidence of [N, C] logits equals `accuracy`, a share.

    Unlike a fit of the likelihood, this is not swayed by a few confident mistakes.
    """
    sample = torch.tensor(logits[:: max(1, logits.size // _VALUES)]).double()
    low, high = 1 / LIMIT, LIMIT
    for _ in range(20):
        middle = (low * high) ** 0.5
        too_sure = (sample / middle).softmax(1).amax(1).nanmean().item() > accuracy
        low, high = (middle, high) if too_sure else (low, middle)
    return float(f"{(low * high) ** 0.5:.4g}")


def expected(right: np.ndarray) -> float:
    """The accuracy to expect after [N] outcomes from 0 to 1. By Laplace's rule it is never 0 or 1."""
    return float((right.sum() + 1) / (len(right) + 2))


def can_fold(tuner: Tuner) -> bool:
    """True if the tuner's logits are known to come straight from the linear layer "head"."""
    return not tuner.overrides("head") or (
        isinstance(tuner, MLPProbe) and not tuner.overrides("head", MLPProbe)
    )


def fold(params: Weights, temperature: float) -> Weights:
    """The trainables whose logits are those of `params` over `temperature`."""
    head = ("head.weight", "head.bias")
    return {name: value / temperature if name in head else value for name, value in params.items()}
