"""The ViT's forward pass over a stack of T trials. Activations are [T, B, N, D]."""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_fast.devices.runtime import Runtime
from vpet_fast.encoders import ACTIVATIONS, Architecture, Backbone
from vpet_fast.tuners import Block, Tuner, Weights
from vpet_kernels.attention import attention, class_attention
from vpet_kernels.linear import Linear, linear, per_trial
from vpet_kernels.mlp import frozen_mlp, is_fused
from vpet_kernels.packed import Packed, pack

# The forward pass up to its first trainable: pixels, tokens, or the arguments of the first `beside_mlp`.
FrozenPrefix = tuple[Tensor, ...]


def _norm(block: Block, name: str, x: Tensor) -> Tensor:
    weight, bias, _ = block.layer(name)
    shape, eps = x.shape[-1:], block.arch.eps
    if bias is None or weight.ndim == bias.ndim == 1:
        return F.layer_norm(x, shape, weight, bias, eps)
    if len(x) == 1:
        return F.layer_norm(x, shape, weight.flatten(), bias.flatten(), eps)
    return torch.addcmul(per_trial(bias, x.ndim), F.layer_norm(x, shape, eps=eps), per_trial(weight, x.ndim))


def _cast(params: Weights, dtype: torch.dtype) -> Weights:
    return {name: p.to(dtype) for name, p in params.items()}


def run_stem(pixels: Tensor, arch: Architecture, frozen: Weights, params: Weights) -> Tensor:
    """uint8 [T, B, 3, S, S] -> tokens."""
    stem = Block(arch, frozen | _cast(params, frozen["pos_embed"].dtype), {})
    trials, batch, width = *pixels.shape[:2], arch.width
    patches = pixels.view(trials, batch, 3, arch.grid, arch.patch, arch.grid, arch.patch)
    patches = patches.permute(0, 1, 3, 5, 2, 4, 6).reshape(trials, batch, arch.grid**2, -1)
    patches = torch.addcmul(stem["pixel_shift"], patches.float(), stem["pixel_scale"])
    weight, bias, _ = stem.layer("patch_embed.proj")
    x = linear(patches.to(weight.dtype), Linear(weight.flatten(-3), bias))

    def tokens(name: str) -> Tensor:
        return stem[name].view(-1, 1, stem[name].shape[-2], width).expand(trials, batch, -1, -1)

    prefix = [tokens(name) for name in ("cls_token", "reg_token") if name in frozen]
    if frozen["pos_embed"].shape[1] == arch.tokens:
        x = torch.cat([*prefix, x], 2) + tokens("pos_embed")
    else:  # only the patches have positions
        x = torch.cat([*prefix, x + tokens("pos_embed")], 2)
    return _norm(stem, "norm_pre", x) if "norm_pre.weight" in frozen else x


def run_block(
    x: Tensor,
    arch: Architecture,
    tuner: Tuner,
    frozen: Weights,
    params: Weights,
    packed: dict[str, Packed],
    key: Tensor | None,
    drop_path: Tensor | None,
    last: bool,
) -> Tensor:
    block = Block(arch, frozen | _cast(params, x.dtype), packed, key, drop_path)
    return tuner.beside_mlp(block, *_through_mlp(x, block, tuner, last))


def _through_mlp(x: Tensor, block: Block, tuner: Tuner, last: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The residual stream before the MLP, the MLP's input, and the stream after it."""
    arch = block.arch
    keep = 1 if last else arch.tokens  # after the last attention, only the class token matters

    def attend(x: Tensor) -> Tensor:
        if last and not tuner.wraps("attn.qkv"):
            mixed = class_attention(x, block.layer("attn.qkv"), arch.heads)
        else:
            qkv = tuner.linear(block, "attn.qkv", x)
            mixed = attention(qkv.flatten(0, 1), arch.heads, last).unflatten(0, x.shape[:2])
        return tuner.linear(block, "attn.proj", _first(mixed, keep).contiguous())

    def mlp(x: Tensor) -> Tensor:
        activation = ACTIVATIONS[arch.activation]
        if all(is_fused(block.layer(name)) and not tuner.wraps(name) for name in ("mlp.fc1", "mlp.fc2")):
            return frozen_mlp(x, block.layer("mlp.fc1"), activation, block.layer("mlp.fc2"))
        return tuner.linear(block, "mlp.fc2", activation(tuner.linear(block, "mlp.fc1", x)))

    tokens = tuner.enter(block, x)
    x, normed = _first(tokens, keep), _norm(block, "norm1", tokens)
    x = tuner.beside_attention(block, x, _first(normed, keep), block.run_branch(x, attend, normed, "ls1"))
    normed = _norm(block, "norm2", x)
    return x, normed, block.run_branch(x, mlp, normed, "ls2")


def _first(x: Tensor, tokens: int) -> Tensor:
    return x[:, :, :tokens] if tokens < x.shape[2] else x


def _split(weights: Weights, depth: int) -> tuple[Weights, list[Weights]]:
    """Those outside the blocks, and each block's under their local names."""
    outer: Weights = {}
    blocks: list[Weights] = [{} for _ in range(depth)]
    for name, weight in weights.items():
        if name.startswith("blocks."):
            _, index, local = name.split(".", 2)
            blocks[int(index)][local] = weight
        elif name.startswith("shared."):
            for block in blocks:
                block[name] = weight
        else:
            outer[name] = weight
    return outer, blocks


class Network:
    """A backbone on a device, in the compute precision. Trainables are arguments, never attributes."""

    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        self.backbone, self.arch, self.runtime = backbone, backbone.arch, runtime
        mean, std = torch.tensor([self.arch.mean, self.arch.std]).repeat_interleave(self.arch.patch**2, 1)
        self.outer = {"pixel_scale": 1 / (255 * std), "pixel_shift": -mean / std}
        self.outer = {name: value.to(runtime.device) for name, value in self.outer.items()}
        self.blocks: list[Weights] = [{} for _ in range(self.arch.depth)]
        self.packed: list[dict[str, Packed]] = [{} for _ in range(self.arch.depth)]
        self._put(backbone.state)

    def _put(self, state: Weights) -> None:
        device, dtype = self.runtime.device, self.runtime.dtype
        # The final norm is one token an image: it and the head run in float32.
        state = {n: w.to(device, torch.float32 if n.startswith("norm.") else dtype) for n, w in state.items()}
        outer, blocks = _split(state, self.arch.depth)
        self.outer = self.outer | outer
        self.blocks = [old | new for old, new in zip(self.blocks, blocks, strict=True)]
        self.packed = [old | self._pack(new) for old, new in zip(self.packed, blocks, strict=True)]

    def _pack(self, block: Weights) -> dict[str, Packed]:
        matrices = {name.removesuffix(".weight"): w for name, w in block.items() if w.ndim == 2}
        return {name: p for name, w in matrices.items() if (p := pack(w, self.runtime.rounds))}

    def replaced(self, state: Weights) -> "Network":
        """This network with some frozen weights changed; the others are shared."""
        network = copy.copy(self)
        network._put(state)
        return network

    def fused(self) -> "Network":
        """This network with a CPU's compiled backward pass."""
        network = copy.copy(self)
        network.packed = [{name: layer.fused for name, layer in block.items()} for block in self.packed]
        return network

    @torch.no_grad()
    def frozen_prefix(
        self, pixels: Tensor, tuner: Tuner, params: Weights, compiled: bool = False
    ) -> FrozenPrefix:
        """All that is the same for every trial that sees these pixels. The first block drops no paths."""
        outer, blocks = _split(params, self.arch.depth)
        if outer.keys() & self.outer.keys():
            return (pixels,)
        x = (self.runtime.compile(run_stem) if compiled else run_stem)(pixels, self.arch, self.outer, {})
        hooked = any(map(tuner.overrides, ("enter", "linear", "beside_attention")))
        if hooked or blocks[0].keys() & self.blocks[0].keys():
            return (x,)
        return _through_mlp(x, Block(self.arch, self.blocks[0], self.packed[0]), tuner, self.arch.depth == 1)

    def features(
        self,
        inputs: Tensor | FrozenPrefix,  # uint8 [T, B, 3, S, S] pixels, or their opening
        tuner: Tuner,
        params: Weights,  # [T, ...] each
        keys: Tensor | None = None,  # [depth + 1, T]: each block's, then the head's; None at inference
        drop_path: Tensor | None = None,  # [depth, T]
        compiled: bool = False,
    ) -> Tensor:
        """The class token after the final norm: float32 [T, B, D]."""
        outer, blocks = _split(params, self.arch.depth)
        outer = {name: p for name, p in outer.items() if name in self.outer}
        x, *opened = inputs if isinstance(inputs, tuple) else (inputs,)
        if x.dtype == torch.uint8:
            x = (self.runtime.compile(run_stem) if compiled else run_stem)(x, self.arch, self.outer, outer)
        if compiled and torch.is_grad_enabled() and blocks[0] and not opened and not x.requires_grad:
            # One spare product, so that the first block needs no compilation of its own.
            x = x.requires_grad_()
        for i, frozen in enumerate(self.blocks):
            last = i == self.arch.depth - 1  # mostly one token an image: not worth compiling
            block = self.runtime.compile(run_block) if compiled and not last else run_block
            packed = {n: p for n, p in self.packed[i].items() if f"{n}.weight" not in blocks[i]}
            key, rate = (None if values is None else values[i] for values in (keys, drop_path))
            if opened and i == 0:
                first = Block(self.arch, frozen | _cast(blocks[0], x.dtype), packed, key, rate)
                x = tuner.beside_mlp(first, x, *opened)
            else:
                x = block(x, self.arch, tuner, frozen, blocks[i], packed, key, rate, last)
        return _norm(Block(self.arch, self.outer | outer, {}), "norm", x[:, :, 0].float())

    def logits(self, features: Tensor, tuner: Tuner, params: Weights, keys: Tensor | None = None) -> Tensor:
        return tuner.head(Block(self.arch, params, {}, None if keys is None else keys[-1]), features)
