"""The fused ViT: its forward pass over a stack of T trials. Activations are [T, B, N, D]."""

import copy
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.devices import Runtime
from vpet_fast.encoders.architecture import ACTIVATIONS, ROPE, Backbone, ViTArchitecture, Weights
from vpet_fast.encoders.base import Encoder, FrozenPrefix
from vpet_fast.encoders.block import Block, SharedDraws
from vpet_kernels.attention import attention, class_attention
from vpet_kernels.cpu.mlp import frozen_mlp, is_fused
from vpet_kernels.cpu.packed import Packed, pack
from vpet_kernels.linear import Linear, linear, per_trial

if TYPE_CHECKING:
    from vpet_fast.tuners import Tuner


def _norm(block: Block, name: str, x: Tensor) -> Tensor:
    weight, bias, _ = block.layer(name)
    shape, eps = x.shape[-1:], block.arch.eps
    if bias is None or weight.ndim == bias.ndim == 1:
        return F.layer_norm(x, shape, weight, bias, eps)
    if len(x) == 1:
        return F.layer_norm(x, shape, weight.flatten(), bias.flatten(), eps)
    return torch.addcmul(per_trial(bias, x.ndim), F.layer_norm(x, shape, eps=eps), per_trial(weight, x.ndim))


def run_stem(pixels: Tensor, arch: ViTArchitecture, frozen: Weights, params: Weights) -> Tensor:
    """Embeds uint8 [T, B, 3, S, S] pixels as [T, B, N, D] tokens."""
    dtype = frozen["cls_token"].dtype
    stem = Block(arch, frozen | {name: p.to(dtype) for name, p in params.items()}, {})
    trials, batch, width = *pixels.shape[:2], arch.width
    patches = pixels.view(trials, batch, 3, arch.grid, arch.patch, arch.grid, arch.patch)
    patches = patches.permute(0, 1, 3, 5, 2, 4, 6).reshape(trials, batch, arch.grid**2, -1)
    patches = torch.addcmul(stem["pixel_shift"], patches.float(), stem["pixel_scale"])
    weight, bias, _ = stem.layer("patch_embed.proj")
    x = linear(patches.to(dtype), Linear(weight.flatten(-3), bias))

    def tokens(name: str) -> Tensor:
        return stem[name].view(-1, 1, stem[name].shape[-2], width).expand(trials, batch, -1, -1)

    positions = frozen["pos_embed"].shape[1] if "pos_embed" in frozen else 0
    x = x + tokens("pos_embed") if positions == arch.grid**2 else x
    x = torch.cat([*(tokens(name) for name in ("cls_token", "reg_token") if name in frozen), x], 2)
    x = x + tokens("pos_embed") if positions == arch.tokens else x
    return _norm(stem, "norm_pre", x) if "norm_pre.weight" in frozen else x


def run_block(x: Tensor, block: Block, tuner: "Tuner") -> Tensor:
    """One transformer block."""
    block = block.start(x.dtype)
    return tuner.beside_mlp(block, *_through_mlp(x, block, tuner))


def _through_mlp(x: Tensor, block: Block, tuner: "Tuner") -> tuple[Tensor, Tensor, Tensor]:
    """The residual stream before the MLP, the MLP's input, and the stream after it."""
    tokens = tuner.enter(block, x)
    x, normed = _kept(block, tokens), _norm(block, "norm1", tokens)
    attended = block.run_branch(x, lambda y: _attention(y, block, tuner), normed, "ls1")
    x = tuner.beside_attention(block, x, _kept(block, normed), attended)
    normed = _norm(block, "norm2", x)
    return x, normed, block.run_branch(x, lambda y: _mlp(y, block, tuner), normed, "ls2")


def _kept(block: Block, x: Tensor) -> Tensor:
    """Drops the tokens that a tuner has added, and in the last block all but the class token."""
    count = 1 if block.class_only else block.arch.tokens
    return x[:, :, :count] if count < x.shape[2] else x


def _attention(x: Tensor, block: Block, tuner: "Tuner") -> Tensor:
    arch = block.arch
    if block.class_only and not arch.rotary and not tuner.wraps("attn.qkv"):
        mixed = class_attention(x, block.layer("attn.qkv"), arch.heads)
    else:
        qkv = tuner.linear(block, "attn.qkv", x).flatten(0, 1)
        qkv = _rotate(qkv, block[ROPE].to(qkv.dtype), arch) if arch.rotary else qkv
        mixed = attention(qkv, arch.heads, block.class_only).unflatten(0, x.shape[:2])
    return tuner.linear(block, "attn.proj", _kept(block, mixed).contiguous())


def _rotate(qkv: Tensor, table: Tensor, arch: ViTArchitecture) -> Tensor:
    """Turns each pair (u, v) of a query or key into (u cos - v sin, v cos + u sin).

    `qkv` is [B, N, 3D], and u and v are the halves of a head. `table` holds each patch's sines and then its
    cosines. Other tokens have no position and stay as they are.
    """
    others = (0, 0, arch.prefix, qkv.shape[1] - arch.tokens)
    sin, cos = (
        F.pad(t, others, value=fill)[:, None] for t, fill in zip(table.chunk(2, 1), (0, 1), strict=True)
    )
    pairs, values = qkv.unflatten(-1, (3 * arch.heads, -1)).split([2 * arch.heads, arch.heads], 2)
    u, v = pairs.chunk(2, -1)
    return torch.cat([torch.addcmul(pairs * cos, torch.cat([-v, u], -1), sin), values], 2).flatten(2)


def _mlp(x: Tensor, block: Block, tuner: "Tuner") -> Tensor:
    if block.arch.activation == "split_swiglu":
        hidden = F.silu(tuner.linear(block, "mlp.fc1_g", x)) * tuner.linear(block, "mlp.fc1_x", x)
    elif block.arch.activation == "swiglu":
        gate, value = tuner.linear(block, "mlp.fc1", x).chunk(2, -1)
        hidden = F.silu(gate) * value
    else:
        activation = ACTIVATIONS[block.arch.activation]
        if all(is_fused(block.layer(name)) and not tuner.wraps(name) for name in ("mlp.fc1", "mlp.fc2")):
            return frozen_mlp(x, block.layer("mlp.fc1"), activation, block.layer("mlp.fc2"))
        hidden = activation(tuner.linear(block, "mlp.fc1", x))
    return tuner.linear(block, "mlp.fc2", hidden)


def _split(weights: Weights, depth: int) -> tuple[Weights, list[Weights]]:
    """The weights outside the blocks, and each block's under their local names."""
    outer: Weights = {}
    blocks: list[Weights] = [{} for _ in range(depth)]
    for name, weight in weights.items():
        if name.startswith("blocks."):
            _, index, local = name.split(".", 2)
            blocks[int(index)][local] = weight
        elif name.startswith("shared.") or name == ROPE:
            for block in blocks:
                block[name] = weight
        else:
            outer[name] = weight
    return outer, blocks


class FusedViT(Encoder):
    """A ViT whose frozen weights are stored in the compute precision, and whose blocks tuners can hook."""

    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        super().__init__(backbone, runtime)
        mean, std = torch.tensor([self.arch.mean, self.arch.std]).repeat_interleave(self.arch.patch**2, 1)
        self.outer = {"pixel_scale": 1 / (255 * std), "pixel_shift": -mean / std}
        self.outer = {name: value.to(runtime.device) for name, value in self.outer.items()}
        self.blocks: list[Weights] = [{} for _ in range(self.arch.depth)]
        self.packed: list[dict[str, Packed]] = [{} for _ in range(self.arch.depth)]
        self._put(backbone.state)

    def _put(self, state: Weights) -> None:
        device, dtype = self.runtime.device, self.runtime.dtype
        outer, blocks = _split(state, self.arch.depth)
        # The final norm and the head cost little, and run in float32.
        outer = {n: w.to(device, torch.float32 if n.startswith("norm.") else dtype) for n, w in outer.items()}
        self.outer, self.blocks, self.packed = self.outer | outer, [*self.blocks], [*self.packed]
        for i, block in enumerate(blocks):
            self._put_block(i, block)

    def _put_block(self, i: int, state: Weights) -> None:
        state = {name: w.to(self.runtime.device, self.runtime.dtype) for name, w in state.items()}
        matrices = {name: state[f"{name}.weight"] for name in self.arch.layers if f"{name}.weight" in state}
        packed = {name: p for name, w in matrices.items() if (p := pack(w, self.runtime.rounds))}
        self.blocks[i], self.packed[i] = self.blocks[i] | state, self.packed[i] | packed

    def replaced(self, state: Weights) -> Self:
        encoder = copy.copy(self)
        encoder._put(state)
        return encoder

    def with_compiled_backward(self) -> Self:
        encoder = copy.copy(self)
        encoder.packed = [{name: layer.fused for name, layer in block.items()} for block in self.packed]
        return encoder

    def traceable(self) -> Self:
        encoder = copy.copy(self)
        encoder.packed = [{} for _ in self.packed]
        return encoder

    def _block(
        self, i: int, params: Weights, keys: Tensor | None = None, drop_path: Tensor | None = None
    ) -> Block:
        layers = self.packed[i] if self.runtime.uses("onednn") else {}  # it may have failed since packing
        packed = {name: p for name, p in layers.items() if f"{name}.weight" not in params}
        key, rate = (None if values is None else values[i] for values in (keys, drop_path))
        class_only = i == self.arch.depth - 1 and not self.arch.mean_pooled
        return Block(self.arch, self.blocks[i] | params, packed, key, rate, class_only)

    def _stem(self, pixels: Tensor, params: Weights, compiled: bool) -> Tensor:
        return (self.runtime.compile(run_stem) if compiled else run_stem)(
            pixels, self.arch, self.outer, params
        )

    @torch.no_grad()
    def frozen_prefix(
        self, pixels: Tensor, tuner: "Tuner", params: Weights, compiled: bool = False
    ) -> FrozenPrefix:
        outer, blocks = _split(params, self.arch.depth)
        if outer.keys() & self.outer.keys():
            return (pixels,)
        x = self._stem(pixels, {}, compiled)
        hooked = any(map(tuner.overrides, ("enter", "linear", "beside_attention")))
        if hooked or blocks[0].keys() & self.blocks[0].keys():
            return (x,)
        return _through_mlp(x, self._block(0, {}), tuner)  # the first block drops no paths

    def features(
        self,
        inputs: Tensor | FrozenPrefix,
        tuner: "Tuner",
        params: Weights,
        keys: Tensor | None = None,
        drop_path: Tensor | None = None,
        compiled: bool = False,
    ) -> Tensor:
        outer, blocks = _split(params, self.arch.depth)
        outer = {name: p for name, p in outer.items() if name in self.outer}
        x, *begun = inputs if isinstance(inputs, tuple) else (inputs,)
        if x.dtype == torch.uint8:
            x = self._stem(x, outer, compiled)
        if compiled and torch.is_grad_enabled() and blocks[0] and not begun and not x.requires_grad:
            # This costs one spare matmul, and lets the first block use the other blocks' compiled code.
            x = x.requires_grad_()
        draws = None if keys is None or compiled else SharedDraws(keys[: self.arch.depth], drop_path)
        for i, own in enumerate(blocks):
            block = self._block(i, own, keys, drop_path)
            block.shared = None if draws is None else (draws, i)
            if begun and i == 0:
                x = tuner.beside_mlp(block.start(x.dtype), x, *begun)
            else:
                x = self._run_block(x, block, tuner, compiled)
        return self._pool(x, outer)

    def _run_block(self, x: Tensor, block: Block, tuner: "Tuner", compiled: bool) -> Tensor:
        if compiled and not block.class_only:  # one token an image is not worth compiling
            return self.runtime.compile(run_block)(x, block, tuner)
        return run_block(x, block, tuner)

    def _pool(self, x: Tensor, params: Weights) -> Tensor:
        final = Block(self.arch, self.outer | params, {})
        if self.arch.mean_pooled:
            return _norm(final, "norm", x[:, :, self.arch.prefix :].float()).mean(2)
        return _norm(final, "norm", x[:, :, 0].float())
