"""Heads on a frozen backbone."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.encoders import Backbone, Weights
from vpet_fast.encoders.block import Block
from vpet_fast.tuners.base import Tuner, kaiming


class LinearProbe(Tuner):
    """Trains only the linear head."""

    kind = "probe"

    def merge(self, backbone: Backbone, params: Weights) -> Weights:
        return {}


class MLPProbe(LinearProbe):
    """Trains only a head with one hidden layer."""

    def __init__(self, hidden: int) -> None:
        self.hidden = hidden

    def init_head(self, width: int, classes: int, rng: torch.Generator) -> Weights:
        first = {
            "head.hidden.weight": kaiming(self.hidden, width, rng),
            "head.hidden.bias": torch.zeros(self.hidden),
        }
        return first | super().init_head(self.hidden, classes, rng)

    def head(self, block: Block, features: Tensor) -> Tensor:
        return block.linear("head", block.dropout(F.gelu(block.linear("head.hidden", features))))
