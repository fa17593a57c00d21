"""The shape of a plain ViT, read from a timm model, and the check that it is one."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from vpet_fast.errors import VPetError

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


@dataclass(frozen=True)
class Architecture:
    image_size: int
    patch: int
    width: int
    depth: int
    heads: int
    hidden: int  # the MLP's width
    registers: int
    activation: str  # timm's name for it
    eps: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def grid(self) -> int:
        return self.image_size // self.patch

    @property
    def prefix(self) -> int:
        """Tokens before the patches: the class token, then the registers."""
        return 1 + self.registers

    @property
    def tokens(self) -> int:
        return self.prefix + self.grid**2

    @property
    def flops(self) -> int:
        """Of one image's forward pass, in which the last block makes only keys and values."""
        n, d = self.tokens, self.width
        block = 2 * n * d * (4 * d + 2 * self.hidden + 2 * n)
        return (self.depth - 1) * block + 6 * n * d * d + 6 * self.image_size**2 * d


@dataclass(frozen=True)
class Backbone:
    arch: Architecture
    state: dict[str, Tensor]  # float32 on the CPU, under timm's names; empty if loaded without weights


_STEM = {"cls_token", "reg_token", "pos_embed", "patch_embed.proj", "norm_pre", "norm"}
_BLOCK = {"norm1", "attn.qkv", "attn.proj", "ls1", "norm2", "mlp.fc1", "mlp.fc2", "ls2"}


def describe(name: str, model: Any, mean: tuple[float, ...], std: tuple[float, ...]) -> Architecture:
    """Of a timm model without a head. Any part that the engine would not reproduce is refused."""
    from timm import layers
    from timm.models import vision_transformer as vit

    def require(condition: bool, fault: str) -> None:
        if not condition:
            raise VPetError(f"backbone {name!r} is not a plain ViT: {fault}")

    require(type(model) is vit.VisionTransformer, f"it is a {type(model).__name__}")
    require(model.global_pool == "token", f"it pools by {model.global_pool!r}, not by the class token")
    require(not isinstance(model.norm, nn.Identity), "it has no final norm")
    activations = {nn.GELU: "gelu", layers.GELU: "gelu", layers.GELUTanh: "gelu_tanh"}
    activations[layers.get_act_layer("quick_gelu")] = "quick_gelu"
    norms = (nn.LayerNorm, layers.LayerNorm)
    parts = (layers.PatchEmbed, vit.Block, vit.Attention, layers.Mlp, vit.LayerScale, *norms, *activations)
    inert = (nn.Sequential, nn.Linear, nn.Conv2d, nn.Identity, nn.Dropout, layers.DropPath)
    for path, module in list(model.named_modules())[1:]:
        require(type(module) in (*parts, *inert), f"its {path} is a {type(module).__name__}")
        if isinstance(module, norms):
            require(module.elementwise_affine and module.eps == model.norm.eps, f"its {path} differs")
    for key in model.state_dict():
        owner = key.removesuffix(".weight").removesuffix(".bias").removesuffix(".gamma")
        known = owner.split(".", 2)[2] in _BLOCK if key.startswith("blocks.") else owner in _STEM
        require(known, f"it has a {owner}")
    block, (rows, columns) = model.blocks[0], model.patch_embed.patch_size
    require(rows == columns and model.patch_embed.proj.in_channels == 3, "its patches are not square RGB")
    require(model.pos_embed is not None, "it has no learned positions")
    require(block.attn.qkv.out_features == 3 * model.embed_dim, "its attention changes the width")
    return Architecture(
        image_size=model.patch_embed.img_size[0],
        patch=rows,
        width=model.embed_dim,
        depth=len(model.blocks),
        heads=block.attn.num_heads,
        hidden=block.mlp.fc1.out_features,
        registers=model.num_reg_tokens,
        activation=activations[type(block.mlp.act)],
        eps=model.norm.eps,
        mean=tuple(mean),
        std=tuple(std),
    )
