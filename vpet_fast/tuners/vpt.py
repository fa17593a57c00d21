"""VPT-deep (Jia et al. 2022): fresh prompt tokens in every block."""

import math

import torch
from torch import Tensor

from vpet_fast.encoders import Backbone, Weights
from vpet_fast.encoders.block import Block
from vpet_fast.tuners.base import Tuner, per_block

PROMPTS = 10


class VPTDeep(Tuner):
    """Appends PROMPTS trained tokens to each block's input."""

    def init(self, backbone: Backbone, rank: int, rng: torch.Generator) -> Weights:
        arch = backbone.arch
        bound = math.sqrt(6 / (3 * arch.patch**2 + arch.width))  # Xavier's, for a patch embedding
        return per_block(
            backbone,
            lambda: {"prompts": torch.empty(PROMPTS, arch.width).uniform_(-bound, bound, generator=rng)},
        )

    def enter(self, block: Block, x: Tensor) -> Tensor:
        prompts = block["prompts"][:, None].expand(-1, x.shape[1], -1, -1)
        return torch.cat([x, block.dropout(prompts)], 2)
