"""SoftMatch (Chen et al. 2023): a truncated Gaussian of the confidence weights each pseudo-label."""

import torch
from torch import Tensor

from vpet_fast.objectives.base import Consistency, Sizes, Step, Tensors

RATE = 1 - 0.999  # of the moving averages


class SoftMatch(Consistency):
    """The weight falls off below the running mean of the confidence."""

    def init_state(self, sizes: Sizes) -> Tensors:
        chance = 1 / sizes.classes
        return {
            "marginal": torch.full((sizes.classes,), chance),
            "mean": torch.full((1,), chance),
            "variance": torch.ones(1),
        }

    def weight(self, probabilities: Tensor, step: Step) -> Tensor:
        rate = max(RATE, 1 / step.memory) if step.memory else RATE
        marginal = step.state["marginal"].lerp_(probabilities.mean(1), rate)
        aligned = probabilities / marginal[:, None]
        top = aligned.amax(-1) / aligned.sum(-1)
        mean = step.state["mean"].lerp_(top.mean(1, keepdim=True), rate)
        spread = top.var(1, keepdim=True, correction=int(top.shape[1] > 1))
        variance = step.state["variance"].lerp_(spread, rate)
        return torch.exp(-((top - mean).clamp(max=0) ** 2) / (2 * variance / 4))
