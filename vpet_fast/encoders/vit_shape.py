"""Decides whether the fused ViT computes exactly what a timm model does, and reads that model's shape."""

from dataclasses import replace
from typing import Any

from torch import nn

from vpet_fast.encoders.architecture import ViTArchitecture
from vpet_fast.encoders.sources import ModelSource

_STEM = {"cls_token", "reg_token", "pos_embed", "patch_embed.proj", "norm_pre", "norm"}
_BLOCK = {"norm1", "attn.qkv", "attn.proj", "ls1", "gamma_1", "norm2", "ls2", "gamma_2"}
_BLOCK |= {"mlp.fc1", "mlp.fc1_g", "mlp.fc1_x", "mlp.fc2"}


def _activation(mlp: Any) -> str | None:
    from timm import layers

    plain = {nn.GELU: "gelu", layers.GELU: "gelu", layers.GELUTanh: "gelu_tanh"}
    plain[layers.get_act_layer("quick_gelu")] = "quick_gelu"
    if type(mlp) is layers.Mlp:
        return plain.get(type(mlp.act))
    if type(mlp) is layers.GluMlp and type(mlp.act) is nn.SiLU and not mlp.gate_last:
        return "swiglu"
    return "split_swiglu" if type(mlp) is layers.SwiGLU and type(mlp.act) is nn.SiLU else None


def _has_only_known_parts(model: Any) -> bool:
    from timm import layers
    from timm.models import eva
    from timm.models import vision_transformer as vit

    if type(model) not in (vit.VisionTransformer, eva.Eva):
        return False
    norms, mlp = (nn.LayerNorm, layers.LayerNorm), getattr(model.blocks[0], "mlp", None)
    if type(model.norm) not in norms or not _activation(mlp):
        return False
    known = {type(model), layers.PatchEmbed, layers.RotaryEmbeddingDinoV3, type(mlp), type(mlp.act), *norms}  # type: ignore[union-attr]
    known |= {vit.Block, vit.Attention, vit.LayerScale, eva.EvaBlock, eva.EvaAttention, layers.DropPath}
    known |= {nn.Sequential, nn.ModuleList, nn.Linear, nn.Conv2d, nn.Identity, nn.Dropout}
    for module in model.modules():
        if type(module) not in known:
            return False
        if isinstance(module, norms) and not (module.elementwise_affine and module.eps == model.norm.eps):
            return False
    owners = (
        key.removesuffix(".weight").removesuffix(".bias").removesuffix(".gamma") for key in model.state_dict()
    )
    return all(o.split(".", 2)[2] in _BLOCK if o.startswith("blocks.") else o in _STEM for o in owners)


def describe(source: ModelSource, model: Any) -> ViTArchitecture | None:
    """The shape of `model`, which `source` built, or None if it has a part that the fused ViT lacks."""
    if not _has_only_known_parts(model):
        return None
    block, stem = model.blocks[0], model.patch_embed.proj
    rotary = getattr(model, "rope", None) is not None
    if not (
        model.global_pool in ("token", "avg")
        and not getattr(model, "pool_include_prefix", False)
        and model.cls_token is not None
        and stem.kernel_size[0] == stem.kernel_size[1] == stem.stride[0]
        and stem.in_channels == 3
        and block.attn.qkv.out_features == 3 * model.embed_dim
        and (not rotary or block.attn.rotate_half)
    ):
        return None
    arch = ViTArchitecture(
        image_size=model.patch_embed.img_size[0],
        patch=stem.kernel_size[0],
        width=model.embed_dim,
        depth=len(model.blocks),
        heads=block.attn.num_heads,
        hidden=block.mlp.fc2.in_features,
        registers=model.num_prefix_tokens - 1,
        activation=str(_activation(block.mlp)),
        eps=model.norm.eps,
        mean=source.mean,
        std=source.std,
        rotary=rotary or None,
        mean_pooled=model.global_pool == "avg" or None,
    )
    classic = type(model).__name__ == "VisionTransformer" and model.pos_embed is not None
    if classic and "swiglu" not in arch.activation and not arch.mean_pooled:
        return arch
    return replace(arch, timm_model=source.model, timm_arguments=source.arguments)
