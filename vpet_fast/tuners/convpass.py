"""ConvPass (Jie and Deng 2022): a convolutional bottleneck beside the attention and beside the MLP."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.encoders import ACTIVATIONS, Backbone, Weights
from vpet_fast.encoders.block import Block
from vpet_fast.tuners.base import Tuner, per_block, xavier
from vpet_kernels.linear import Linear, linear

WIDTH = 8
SCALE = 10.0
quick_gelu = ACTIVATIONS["quick_gelu"]


class ConvPass(Tuner):
    """Adds two bypasses of width WIDTH to each block."""

    def init(self, backbone: Backbone, rank: int, rng: torch.Generator) -> Weights:
        d = backbone.arch.width

        def bypass(side: str) -> Weights:
            return {
                f"{side}.down.weight": xavier(WIDTH, d, rng),
                f"{side}.down.bias": torch.zeros(WIDTH),
                f"{side}.conv.weight": torch.nn.init.dirac_(torch.empty(WIDTH, WIDTH, 3, 3)),
                f"{side}.conv.bias": torch.zeros(WIDTH),
                f"{side}.up.weight": torch.zeros(d, WIDTH),
                f"{side}.up.bias": torch.zeros(d),
            }

        return per_block(backbone, lambda: bypass("pass1") | bypass("pass2"))

    def beside_attention(self, block: Block, x: Tensor, normed: Tensor, out: Tensor) -> Tensor:
        return block.add_branch(out, self._bypass(block, "pass1", normed), "ls1")

    def beside_mlp(self, block: Block, x: Tensor, normed: Tensor, out: Tensor) -> Tensor:
        return block.add_branch(out, self._bypass(block, "pass2", normed), "ls2")

    def _bypass(self, block: Block, side: str, x: Tensor) -> Tensor:
        prefix, grid = block.arch.prefix, block.arch.grid
        kernel, bias = block[f"{side}.conv.weight"], block[f"{side}.conv.bias"]  # [T, 8, 8, 3, 3], [T, 8]
        low = quick_gelu(block.linear(f"{side}.down", x))
        # A token that is a 1 x 1 image meets only the kernel's centre.
        mixed = linear(low[:, :, :prefix], Linear(kernel[..., 1, 1], bias))
        if x.shape[2] > 1:
            # The convolution as a product of 3 x 3 neighbourhoods, which batches over trials.
            padded = F.pad(low[:, :, prefix:].unflatten(2, (grid, grid)), (0, 0, 1, 1, 1, 1))
            around = torch.cat(
                [padded[:, :, i : i + grid, j : j + grid] for i in range(3) for j in range(3)], -1
            )
            patches = linear(around.flatten(2, 3), Linear(kernel.permute(0, 1, 3, 4, 2).flatten(2), bias))
            mixed = torch.cat([mixed, patches], 2)
        up = Linear(SCALE * block[f"{side}.up.weight"], SCALE * block[f"{side}.up.bias"])
        return linear(block.dropout(quick_gelu(mixed)), up)
