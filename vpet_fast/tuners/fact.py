"""FacT-TT (Jie and Deng 2023): every D x D tile of a block's weights gains V core U, with U and V shared."""

import torch
from torch import Tensor

from vpet_fast.encoders import Backbone, Weights
from vpet_fast.encoders.block import Block
from vpet_fast.errors import VPetError
from vpet_fast.tuners.base import Tuner, per_block, xavier
from vpet_kernels.linear import Linear, linear

RANK = 8


class FacTTT(Tuner):
    """The tensor-train form of FacT, of rank RANK."""

    def init(self, backbone: Backbone, rank: int, rng: torch.Generator) -> Weights:
        d = backbone.arch.width
        if backbone.arch.hidden % d:
            raise VPetError("fact-tt needs a backbone whose MLP is a whole multiple of its width")

        def cores(name: str) -> Tensor:
            """A layer's cores, tiled as its weight is: [r x output tiles, r x input tiles]."""
            rows, columns = (side // d for side in backbone.state[f"blocks.0.{name}.weight"].shape)
            return torch.cat([xavier(RANK, RANK, rng) for _ in range(rows * columns)], int(columns > 1))

        shared = {"shared.u": xavier(RANK, d, rng), "shared.v": torch.zeros(d, RANK)}
        return shared | per_block(
            backbone, lambda: {f"{name}.core": cores(name) for name in backbone.arch.layers}
        )

    def linear(self, block: Block, name: str, x: Tensor) -> Tensor:
        trials, d = len(x), block.arch.width
        low = linear(x.unflatten(-1, (-1, d)), Linear(block["shared.u"])).flatten(-2)
        low = block.dropout(linear(low, Linear(block[f"{name}.core"])))
        y = block.linear(name, x)
        return y.view(trials, -1, d).baddbmm(low.view(trials, -1, RANK), block["shared.v"].mT).view(y.shape)

    def merge(self, backbone: Backbone, params: Weights) -> Weights:
        merged = {}
        for layer in (
            f"blocks.{i}.{name}" for i in range(backbone.arch.depth) for name in backbone.arch.layers
        ):
            cores = params[f"{layer}.core"].unflatten(1, (-1, RANK)).unflatten(0, (-1, RANK))
            change = torch.einsum("dr,oris,se->odie", params["shared.v"], cores, params["shared.u"])
            merged[f"{layer}.weight"] = backbone.state[f"{layer}.weight"] + change.flatten(2).flatten(0, 1)
        return merged
