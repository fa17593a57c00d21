"""FineSSL (Gan and Wei 2024): larger margins for the classes that lag, and weights from a smoothed head."""

import torch
from torch import Tensor

from vpet_fast.objectives.base import Consistency, Sizes, Step, Tensors, count, cross_entropy
from vpet_kernels.linear import Linear, linear

THRESHOLD = 0.7
MARGIN = 8.0
SMOOTHING = 0.5
UNLABELED_WEIGHT = 3.0


class _Margins(Consistency):
    """The margin loss that both forms of FineSSL share."""

    def init_state(self, sizes: Sizes) -> Tensors:
        return {"counts": torch.zeros(sizes.classes)}

    def loss(self, step: Step) -> Tensor:
        labeled, weak, strong = step.views["labeled"], step.views["weak"], step.views["strong"]
        probabilities = weak.logits.softmax(-1)
        confidence, label = probabilities.max(-1)
        counts = step.state["counts"].mul_(~step.new_epoch)
        counts += count(label, confidence >= THRESHOLD, counts.shape[1])
        progress = counts / counts.amax(1, keepdim=True).clamp(min=1)
        gap = progress.amax(1, keepdim=True) - progress.amin(1, keepdim=True)
        margins = MARGIN * gap * (1 - progress) / (1 + progress)  # [T, C]

        def with_margin(logits: Tensor, target: Tensor) -> Tensor:
            # Raising every other logit is the same as lowering the target's.
            index = target[..., None]
            return cross_entropy(logits.scatter_add(2, index, -margins[..., None].gather(1, index)), target)

        assert labeled.targets is not None
        unlabeled = self.weight(probabilities, step) * with_margin(strong.logits, label)
        return with_margin(labeled.logits, labeled.targets).mean(1) + UNLABELED_WEIGHT * unlabeled.mean(1)


class OneHeadFineSSL(_Margins):
    """As in the V-PET authors' code: the main head's own confidence is the weight."""

    optimizer = "sgd"

    def weight(self, probabilities: Tensor, step: Step) -> Tensor:
        confidence = probabilities.amax(-1)
        return confidence * (confidence >= THRESHOLD)


class FineSSL(_Margins):
    """As published: a second head on detached features gives each pseudo-label its weight."""

    def init_params(self, sizes: Sizes) -> Tensors:
        return {
            "second.weight": torch.zeros(sizes.classes, sizes.width),
            "second.bias": torch.zeros(sizes.classes),
        }

    def _second(self, step: Step, view: str) -> Tensor:
        head = Linear(step.params["second.weight"], step.params["second.bias"])
        return linear(step.views[view].features.detach(), head)

    def weight(self, probabilities: Tensor, step: Step) -> Tensor:
        return self._second(step, "weak").detach().softmax(-1).amax(-1)

    def loss(self, step: Step) -> Tensor:
        confidence, label = step.views["weak"].logits.softmax(-1).max(-1)
        labeled = cross_entropy(self._second(step, "labeled"), step.views["labeled"].targets)
        unlabeled = (confidence >= THRESHOLD) * cross_entropy(self._second(step, "strong"), label, SMOOTHING)
        return super().loss(step) + labeled.mean(1) + unlabeled.mean(1)
