"""The interface between the training loop and a loss."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.config import Trial

Tensors = dict[str, Tensor]


class View(NamedTuple):
    """A batch that an objective wants each step. Views of one source show the same images."""

    source: Literal["labeled", "unlabeled"]
    augment: str
    grad: bool = True  # without it the view runs as at inference: no dropout, and no backward pass


class Batch(NamedTuple):
    """The model's outputs for one view, with what is known of its images."""

    logits: Tensor  # [T, B, C] float32
    features: Tensor  # [T, B, D] float32
    rows: Tensor  # [T, B]: the images' places in their source
    targets: Tensor | None  # [T, B] labels or [T, B, C] probabilities; None for unlabelled images


class Sizes(NamedTuple):
    """The sizes that an objective's trainables and state may depend on."""

    classes: int
    width: int
    pool: int  # unlabelled images
    memory: int | None = None  # how many of those a short schedule builds its statistics from


@dataclass
class Step:
    """What a loss is computed from."""

    views: dict[str, Batch]
    state: Tensors  # [T, ...] each; update them in place
    params: Tensors  # [T, ...] each
    new_epoch: Tensor  # 0-d bool
    memory: int | None = None  # the steps that a short schedule's statistics should average over


class Objective:
    """A loss over a stack of T trials. It runs inside a CUDA graph: fixed shapes and no host reads."""

    optimizer: ClassVar[Literal["adamw", "sgd"]] = "adamw"

    def views(self, trial: Trial) -> dict[str, View]:
        """The batches that each step of `trial` needs, by name."""
        raise NotImplementedError

    def init_params(self, sizes: Sizes) -> Tensors:
        """One trial's trainables beyond the model's."""
        return {}

    def init_state(self, sizes: Sizes) -> Tensors:
        """The tensors that one trial keeps from step to step."""
        return {}

    def loss(self, step: Step) -> Tensor:
        """Returns each trial's loss, [T]. No trial's loss may depend on another's."""
        raise NotImplementedError


def cross_entropy(logits: Tensor, targets: Tensor | None, smoothing: float = 0.0) -> Tensor:
    """[T, B, C] against [T, B] labels or [T, B, C] probabilities -> [T, B]."""
    assert targets is not None, "an unlabelled view has no targets"
    flat = F.cross_entropy(
        logits.flatten(0, 1), targets.flatten(0, 1), reduction="none", label_smoothing=smoothing
    )
    return flat.view(logits.shape[:2])


class Consistency(Objective):
    """FixMatch's frame: the weak view's hard pseudo-label trains the strong view, with some weight."""

    def views(self, trial: Trial) -> dict[str, View]:
        return {
            "labeled": View("labeled", trial.augment),
            "weak": View("unlabeled", "weak", grad=False),
            "strong": View("unlabeled", "strong"),
        }

    def weight(self, probabilities: Tensor, step: Step) -> Tensor:
        """Returns each image's [T, B] weight, from the weak view's [T, B, C] probabilities."""
        raise NotImplementedError

    def loss(self, step: Step) -> Tensor:
        labeled, weak, strong = step.views["labeled"], step.views["weak"], step.views["strong"]
        weight = self.weight(weak.logits.softmax(-1), step)
        unlabeled = weight * cross_entropy(strong.logits, weak.logits.argmax(-1))
        return cross_entropy(labeled.logits, labeled.targets).mean(1) + unlabeled.mean(1)


def count(labels: Tensor, chosen: Tensor, classes: int) -> Tensor:
    """How many of the `chosen` among [T, B] `labels` fall in each class: [T, classes] float32."""
    return torch.zeros(len(labels), classes, device=labels.device).scatter_add_(1, labels, chosen.float())
