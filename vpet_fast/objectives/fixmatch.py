"""FixMatch (Sohn et al. 2020): keep the confident pseudo-labels."""

from torch import Tensor

from vpet_fast.objectives.base import Consistency, Step

THRESHOLD = 0.95


class FixMatch(Consistency):
    """A pseudo-label counts if its confidence reaches THRESHOLD."""

    def weight(self, probabilities: Tensor, step: Step) -> Tensor:
        return probabilities.amax(-1) >= THRESHOLD
