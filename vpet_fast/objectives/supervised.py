"""Cross-entropy on given targets: a teacher's labels, or a student's soft pseudo-labels."""

import torch
from torch import Tensor

from vpet_fast.config import Trial
from vpet_fast.objectives.base import Objective, Step, View, cross_entropy


class Supervised(Objective):
    """Sums the loss over the trial's views, of which "weak+strong" names two."""

    def views(self, trial: Trial) -> dict[str, View]:
        return {f"view{i}": View("labeled", kind) for i, kind in enumerate(trial.augment.split("+"))}

    def loss(self, step: Step) -> Tensor:
        return torch.stack([cross_entropy(v.logits, v.targets).mean(1) for v in step.views.values()]).sum(0)
