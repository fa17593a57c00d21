"""Methods that train the backbone's own weights: BitFit (Ben Zaken et al. 2022) and full fine-tuning."""

import torch

from vpet_fast.encoders import Backbone
from vpet_fast.tuners.base import Tuner
from vpet_fast.tuners.block import Weights


class _Selective(Tuner):
    suffix: str  # of the names of the weights that train

    def init(self, backbone: Backbone, rank: int, rng: torch.Generator) -> Weights:
        return {name: weight for name, weight in backbone.state.items() if name.endswith(self.suffix)}

    def merge(self, backbone: Backbone, params: Weights) -> Weights:
        return {name: weight for name, weight in params.items() if name in backbone.state}


class BitFit(_Selective):
    suffix = ".bias"
    lr = 3e-3
    augment = "mild"


class Full(_Selective):
    kind = "full"
    suffix = ""
