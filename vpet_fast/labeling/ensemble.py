"""Rules that turn K teachers' logits [K, N, C] into a student's targets [N, C]."""

from collections.abc import Callable

import torch
from torch import Tensor


def votes(logits: Tensor) -> Tensor:
    """How many teachers choose each class."""
    choices = logits.argmax(-1).T
    return torch.zeros(logits.shape[1:]).scatter_add_(1, choices, torch.ones(choices.shape))


RULES: dict[str, Callable[[Tensor], Tensor]] = {
    "mean-labels": lambda logits: votes(logits) / len(logits),
    "vote-softmax": lambda logits: votes(logits).softmax(-1),
    "mean-probs": lambda logits: logits.softmax(-1).mean(0),
    "mean-logits": lambda logits: logits.mean(0).softmax(-1),
}
