"""AdaptFormer (Chen et al. 2022): a bottleneck beside the MLP, fed the residual stream before its norm."""

import torch
from torch import Tensor

from vpet_fast.encoders import Backbone, Weights
from vpet_fast.encoders.block import Block
from vpet_fast.tuners.base import Tuner, kaiming, per_block
from vpet_kernels.adapter import adapter

SCALE = 0.1


class AdaptFormer(Tuner):
    """Adds SCALE * up(dropout(relu(down(x)))) to each block's output."""

    rank = 16

    def init(self, backbone: Backbone, rank: int, rng: torch.Generator) -> Weights:
        d = backbone.arch.width
        return per_block(
            backbone,
            lambda: {
                "down.weight": kaiming(rank, d, rng),
                "down.bias": torch.zeros(rank),
                "up.weight": torch.zeros(d, rank),
                "up.bias": torch.zeros(d),
            },
        )

    def beside_mlp(self, block: Block, x: Tensor, normed: Tensor, out: Tensor) -> Tensor:
        _, batch, tokens, width = x.shape
        alive, layer_scale = block.survival(batch), block.layer_scale("ls2")
        out = adapter(
            x.flatten(1, 2),
            out.flatten(1, 2),
            block["down.weight"],
            block["down.bias"],
            block["up.weight"],
            block["up.bias"],
            None if alive is None else alive[..., None].expand(-1, -1, tokens).flatten(1),
            x.new_full((width,), SCALE) if layer_scale is None else SCALE * layer_scale,
            block.mask(batch * tokens, block["down.bias"].shape[1]),
        )
        return out.view(x.shape)
