"""The fused ViT in 8-bit integers, for inference on a CPU.

A few channels of a ViT's residual stream are far larger than the rest, which would get few codes. So the
stream is turned by a fixed random rotation that is folded into the weights, as in QuaRot (arXiv 2404.00456).
Normalised tokens are then close to standard Gaussians, whatever the image. That needs none of the user's
images for calibration, so an image's features depend on no other image.
"""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.devices import Runtime
from vpet_fast.encoders.architecture import ACTIVATIONS, Backbone, Weights
from vpet_fast.encoders.block import Block
from vpet_fast.encoders.vit import FusedViT
from vpet_kernels.cpu.packed import Packed
from vpet_kernels.cpu.quantized import AnyInput, StandardInput

if TYPE_CHECKING:
    from vpet_fast.tuners import Tuner

_WRITERS = {"attn.proj": "ls1", "mlp.fc2": "ls2"}  # the layers that add to the stream, and their layer scales


@functools.cache
def rotation(width: int) -> Tensor:
    """An orthogonal matrix that keeps the direction (1, ..., 1), so that LayerNorm commutes with it."""
    draws = torch.randn(2, width, width, generator=torch.Generator().manual_seed(0))
    draws[..., 0] = 1
    first, second = torch.linalg.qr(draws).Q
    return first @ second.T


def rotated(block: Block) -> Weights:
    """The block's weights for the rotated stream, with its norms and layer scales folded into its layers."""
    weights = {n: w for n, w in block.weights.items() if not n.startswith(("ls", "gamma_"))}
    turn = rotation(block.arch.width)
    for name in block.arch.layers:
        weight, bias, _ = block.layer(name)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        if name in _WRITERS:
            scale = block.layer_scale(_WRITERS[name])
            back = turn.T if scale is None else turn.T * scale
            weight, bias = back @ weight, back @ bias
        else:
            norm = "norm1" if name == "attn.qkv" else "norm2"
            gain, shift, _ = block.layer(norm)
            weight, bias = (weight * gain) @ turn, bias if shift is None else bias + weight @ shift
            weights |= {f"{norm}.weight": torch.ones_like(gain), f"{norm}.bias": torch.zeros_like(gain)}
        if name == "attn.qkv" and not block.arch.rotary:
            # The keys' bias only adds a constant to a query's scores, and costs them digits.
            bias = bias.clone()
            bias.chunk(3)[1].zero_()
        weights |= {f"{name}.weight": weight, f"{name}.bias": bias}
    return weights


def _textures(size: int, count: int) -> Tensor:
    """uint8 [count, 3, size, size]: seeded noise with detail at every scale, as photographs have."""
    rng = torch.Generator().manual_seed(0)
    octaves = (torch.randn(count, 3, side, side, generator=rng) for side in (2, 4, 8, 16, 32, 64))
    total = torch.stack([F.interpolate(octave, size, mode="bilinear") for octave in octaves]).sum(0)
    return (128 + 30 * total).clamp(0, 255).byte()


class IntegerViT(FusedViT):
    """Runs a backbone that has no tuner's hooks in it. The stream is float32, and attention is in floats."""

    def __init__(self, backbone: Backbone, runtime: Runtime, tuner: "Tuner") -> None:
        """`tuner` is one without hooks."""
        self.turn = rotation(backbone.arch.width)
        super().__init__(backbone, runtime)
        with torch.no_grad():  # the first images set the step of each MLP's codes, so they are always these
            self.features(_textures(self.arch.image_size, 1 + 400 // self.arch.tokens)[None], tuner, {})

    def _put_block(self, i: int, state: Weights) -> None:
        weights = rotated(Block(self.arch, state, {}))
        if i == self.arch.depth - 1 and not self.arch.mean_pooled:  # one token an image gains nothing
            return super()._put_block(i, weights)
        for name in self.arch.layers:
            weight = weights[f"{name}.weight"]
            self.packed[i][name], weights[f"{name}.weight"] = self._quantize(name, weight), weight.to("meta")
        self.blocks[i] = weights

    def _quantize(self, name: str, weight: Tensor) -> Packed:
        if name in _WRITERS:
            return AnyInput(weight, after_gelu=name == "mlp.fc2" and self.arch.activation in ACTIVATIONS)
        return StandardInput(weight, self.runtime.dtype if name == "attn.qkv" else torch.float32)

    def _stem(self, pixels: Tensor, params: Weights, compiled: bool) -> Tensor:
        x = super()._stem(pixels, params, compiled)
        return (x @ self.turn.to(x.dtype)).float()

    def _run_block(self, x: Tensor, block: Block, tuner: "Tuner", compiled: bool) -> Tensor:
        return super()._run_block(x.to(self.runtime.dtype) if block.class_only else x, block, tuner, compiled)

    def _pool(self, x: Tensor, params: Weights) -> Tensor:
        return super()._pool(x.float() @ self.turn.T, params)
