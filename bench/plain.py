"""Each PEFT method as one would write it with timm, peft and ordinary modules."""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers import get_act_layer
from torch import Tensor, nn

from vpet_fast.encoders import Backbone, sources

DROPOUT = 0.1


class _Around(nn.Module):
    """A module that is built around one of timm's blocks."""

    def __init__(self, block: Any, prefix: int) -> None:
        super().__init__()
        self.block, self.prefix, self.width = block, prefix, block.mlp.fc1.in_features


def _zero(layer: nn.Linear) -> nn.Linear:
    for p in layer.parameters():
        nn.init.zeros_(p)
    return layer


class AdaptFormerBlock(_Around):
    """A block with a bottleneck beside its MLP."""

    def __init__(self, block: Any, prefix: int, rank: int) -> None:
        super().__init__(block, prefix)
        down, up = nn.Linear(self.width, rank), _zero(nn.Linear(rank, self.width))
        self.adapter = nn.Sequential(down, nn.ReLU(), nn.Dropout(DROPOUT), up)

    def forward(self, x: Tensor) -> Tensor:
        b = self.block
        x = x + b.drop_path1(b.ls1(b.attn(b.norm1(x))))
        return x + b.drop_path2(b.ls2(b.mlp(b.norm2(x)))) + b.drop_path2(b.ls2(0.1 * self.adapter(x)))


class _Bypass(_Around):
    """ConvPass's convolutional bottleneck."""

    def __init__(self, block: Any, prefix: int) -> None:
        super().__init__(block, prefix)
        self.down, self.conv = nn.Linear(self.width, 8), nn.Conv2d(8, 8, 3, padding=1)
        self.up = nn.Sequential(nn.Dropout(DROPOUT), _zero(nn.Linear(8, self.width)))
        self.act: Any = get_act_layer("quick_gelu")()

    def forward(self, x: Tensor) -> Tensor:
        low, grid = self.act(self.down(x)), round((x.shape[1] - self.prefix) ** 0.5)
        singles = self.conv(low[:, : self.prefix].reshape(-1, 8, 1, 1)).view(len(x), -1, 8)
        patches = self.conv(low[:, self.prefix :].mT.unflatten(2, (grid, grid))).flatten(2).mT
        return 10 * self.up(self.act(torch.cat([singles, patches], 1)))


class ConvPassBlock(_Around):
    """A block with a convolutional bypass beside each branch."""

    def __init__(self, block: Any, prefix: int, rank: int) -> None:
        super().__init__(block, prefix)
        self.first, self.second = _Bypass(block, prefix), _Bypass(block, prefix)

    def forward(self, x: Tensor) -> Tensor:
        b = self.block
        x = x + b.drop_path1(b.ls1(b.attn(normed := b.norm1(x)) + self.first(normed)))
        return x + b.drop_path2(b.ls2(b.mlp(normed := b.norm2(x)) + self.second(normed)))


class PromptedBlock(_Around):
    """A block that sees ten trainable tokens more, as in VPT-Deep."""

    def __init__(self, block: Any, prefix: int, rank: int) -> None:
        super().__init__(block, prefix)
        self.prompts, self.dropout = nn.Parameter(0.1 * torch.randn(10, self.width)), nn.Dropout(DROPOUT)

    def forward(self, x: Tensor) -> Tensor:
        return self.block(torch.cat([x, self.dropout(self.prompts.expand(len(x), -1, -1))], 1))[:, :-10]


class FacTLinear(nn.Module):
    """A frozen layer with FacT's update, whose outer factors all layers share."""

    def __init__(self, layer: nn.Linear, u: nn.Linear, v: nn.Linear) -> None:
        super().__init__()
        self.layer, self.u, self.v = layer, u, v
        sides = layer.in_features * 8 // u.in_features, layer.out_features * 8 // u.in_features
        self.cores = nn.Sequential(nn.Linear(*sides, bias=False), nn.Dropout(DROPOUT))

    def forward(self, x: Tensor) -> Tensor:
        low = self.cores(self.u(x.unflatten(-1, (-1, self.u.in_features))).flatten(-2))
        return self.layer(x) + self.v(low.unflatten(-1, (-1, 8))).flatten(-2)


_BLOCKS: dict[str, Callable[[Any, int, int], nn.Module]] = {
    "adaptformer": AdaptFormerBlock,
    "convpass": ConvPassBlock,
    "vpt-deep": PromptedBlock,
}


def _head(method: str, width: int, classes: int) -> nn.Module:
    if not method.startswith("mlp-"):
        return _zero(nn.Linear(width, classes))
    hidden = int(method.removeprefix("mlp-"))
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(DROPOUT), nn.Linear(hidden, classes))


def tuned(name: str, backbone: Backbone, method: str, rank: int, classes: int, drop_path: float = 0) -> Any:
    """A timm classifier in which only the head and the method's own parameters train."""
    source = sources.find(name.partition("@")[0])
    vit = source.build(img_size=backbone.arch.image_size, drop_path_rate=drop_path)
    vit.load_state_dict(backbone.parameters)
    for key, p in vit.named_parameters():
        p.requires_grad_(method == "full" or (method == "bitfit" and key.endswith(".bias")))
    if method == "lora":
        import peft

        config = peft.LoraConfig(r=rank, lora_alpha=rank, lora_dropout=DROPOUT, target_modules=["qkv"])
        vit = peft.inject_adapter_in_model(config, vit)
    elif method == "fact-tt":
        u, v = nn.Linear(vit.embed_dim, 8, bias=False), _zero(nn.Linear(8, vit.embed_dim, bias=False))
        for key, layer in list(vit.blocks.named_modules()):
            if isinstance(layer, nn.Linear):
                vit.blocks.set_submodule(key, FacTLinear(layer, u, v))
    elif method in _BLOCKS:
        vit.blocks = nn.Sequential(*(_BLOCKS[method](b, vit.num_prefix_tokens, rank) for b in vit.blocks))
    vit.head = _head(method, vit.embed_dim, classes)
    return vit
