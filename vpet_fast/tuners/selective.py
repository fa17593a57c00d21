"""Methods that train the backbone's own weights: BitFit (Ben Zaken et al. 2022) and full fine-tuning."""

import torch

from vpet_fast.encoders import Backbone, Weights
from vpet_fast.tuners.base import Tuner


class _Selective(Tuner):
    """Trains the weights whose names end in `suffix`."""

    suffix: str

    def init(self, backbone: Backbone, rank: int, rng: torch.Generator) -> Weights:
        return {name: weight for name, weight in backbone.parameters.items() if name.endswith(self.suffix)}

    def merge(self, backbone: Backbone, params: Weights) -> Weights:
        return {name: weight for name, weight in params.items() if name in backbone.state}


class BitFit(_Selective):
    """Trains every bias."""

    suffix = ".bias"


class Full(_Selective):
    """Trains every weight."""

    kind = "full"
    suffix = ""
