"""LoRA (Hu et al. 2021) on the packed qkv projection: qkv += B A dropout(x)."""

import torch
from torch import Tensor

from vpet_fast.encoders import Architecture, Backbone, Weights
from vpet_fast.encoders.block import Block
from vpet_fast.tuners.base import Tuner, kaiming
from vpet_kernels.lora import lora


class LoRA(Tuner):
    """On a backbone that is not fused, peft applies the same update to each attention layer."""

    rank = 4

    def suits(self, arch: Architecture) -> bool:
        return arch.fused or (type(self) is LoRA and bool(arch.lora_layers))

    def init(self, backbone: Backbone, rank: int, rng: torch.Generator) -> Weights:
        params = {}
        for prefix, layer in backbone.arch.lora_layers.items():
            outputs, inputs = backbone.state[f"{layer}.weight"].shape[:2]
            params[f"{prefix}.lora.a"] = kaiming(rank, inputs, rng)
            params[f"{prefix}.lora.b"] = torch.zeros(outputs, rank)
        return params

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
        for prefix, layer in backbone.arch.lora_layers.items():
            weight = backbone.state[f"{layer}.weight"]
            a, b = (params[f"{prefix}.lora.{side}"] for side in "ab")
            merged[f"{layer}.weight"] = torch.addmm(weight.flatten(1), b, a).view(weight.shape)
        return merged
