"""LoRA (Hu et al. 2021) on the packed qkv projection: qkv += B A dropout(x)."""

import torch
from torch import Tensor

from vpet_fast.encoders import Backbone
from vpet_fast.tuners.base import Tuner, kaiming, per_block
from vpet_fast.tuners.block import Block, Weights
from vpet_kernels.lora import lora


class LoRA(Tuner):
    rank = 4
    augment = "mild"

    def init(self, backbone: Backbone, rank: int, rng: torch.Generator) -> Weights:
        d = backbone.arch.width
        return per_block(
            backbone, lambda: {"lora.a": kaiming(rank, d, rng), "lora.b": torch.zeros(3 * d, rank)}
        )

    def linear(self, block: Block, name: str, x: Tensor) -> Tensor:
        if name != "attn.qkv":
            return block.linear(name, x)
        rows, (weight, bias, packed) = x.flatten(1, 2), block.layer(name)
        mask = block.mask(*rows.shape[1:])
        qkv = lora(rows, weight, bias, block["lora.a"], block["lora.b"], mask, packed)
        return qkv.unflatten(1, x.shape[1:3])

    def wraps(self, name: str) -> bool:
        return name == "attn.qkv" or self.overrides("linear", LoRA)

    def merge(self, backbone: Backbone, params: Weights) -> Weights:
        merged = {}
        for i in range(backbone.arch.depth):
            name, a, b = (
                f"blocks.{i}.attn.qkv.weight",
                params[f"blocks.{i}.lora.a"],
                params[f"blocks.{i}.lora.b"],
            )
            merged[name] = torch.addmm(backbone.state[name], b, a)
        return merged
