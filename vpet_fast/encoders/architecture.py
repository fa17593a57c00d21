"""The shape of a backbone, as jobs, recipes and the model file know it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional as F

Weights = dict[str, Tensor]
ROPE = "rope"  # a fused ViT's table of rotary positions, which is stored among its weights

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What every backbone states. A field that is None is left out of cache keys and checksums."""

    fused: ClassVar[bool] = False  # whether the fused ViT runs it, and so whether tuners can hook its blocks
    image_size: int
    width: int  # of the features
    depth: int  # the number of blocks that tuners can hook
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # How timm builds it. A classic ViT needs neither, since its other fields say everything.
    timm_model: str | None = None
    timm_arguments: dict[str, Any] | None = field(default=None, hash=False)

    @property
    def flops(self) -> int:
        """The FLOPs of one image's forward pass."""
        raise NotImplementedError

    @property
    def saved_values(self) -> int:
        """Roughly how many activations one image keeps for the backward pass."""
        raise NotImplementedError

    @property
    def peak_values(self) -> int:
        """The size of one image's largest activation."""
        raise NotImplementedError

    @property
    def lora_layers(self) -> dict[str, str]:
        """The attention layers that LoRA adapts, by the prefix of their trainables' names."""
        raise NotImplementedError

    @property
    def buffers(self) -> tuple[str, ...]:
        """The names of the stored tensors that never train."""
        raise NotImplementedError

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Architecture":
        """The inverse of `dataclasses.asdict`."""
        values: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
        return (ViTArchitecture if "patch" in values else TimmArchitecture)(**values)


@dataclass(frozen=True, kw_only=True)
class ViTArchitecture(Architecture):
    """A ViT that the fused encoder runs."""

    fused = True
    patch: int
    heads: int
    hidden: int  # the width of the input of the MLP's last layer
    registers: int
    # One of ACTIVATIONS; "swiglu", with fc1 giving the gate and then the value; or "split_swiglu", in which
    # fc1_g and fc1_x give them.
    activation: str
    eps: float
    rotary: bool | None = None  # whether queries and keys are rotated by their patch's position
    mean_pooled: bool | None = None  # whether the features are the patches' mean instead of the class token

    @property
    def grid(self) -> int:
        return self.image_size // self.patch

    @property
    def prefix(self) -> int:
        """The number of tokens before the patches: the class token, then the registers."""
        return 1 + self.registers

    @property
    def tokens(self) -> int:
        return self.prefix + self.grid**2

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of a block's linear layers."""
        first = ("mlp.fc1_g", "mlp.fc1_x") if self.activation == "split_swiglu" else ("mlp.fc1",)
        return "attn.qkv", "attn.proj", *first, "mlp.fc2"

    @property
    def _expanded(self) -> int:
        """The width of what the MLP's activation takes."""
        return self.hidden * (1 if self.activation in ACTIVATIONS else 2)

    @property
    def flops(self) -> int:
        n, d = self.tokens, self.width
        block = 2 * n * d * (4 * d + self._expanded + self.hidden + 2 * n)
        last = block if self.mean_pooled else 6 * n * d * d  # the class token needs only keys and values
        return (self.depth - 1) * block + last + 6 * self.image_size**2 * d

    @property
    def saved_values(self) -> int:
        return self.tokens * (self.depth + 2) * (9 * self.width + self._expanded)

    @property
    def peak_values(self) -> int:
        return self.tokens * self._expanded

    @property
    def lora_layers(self) -> dict[str, str]:
        return {f"blocks.{i}": f"blocks.{i}.attn.qkv" for i in range(self.depth)}

    @property
    def buffers(self) -> tuple[str, ...]:
        return (ROPE,) if self.rotary else ()


@dataclass(frozen=True, kw_only=True)
class TimmArchitecture(Architecture):
    """Any other timm model. Its figures are measured on one forward pass."""

    depth: int = 0
    measured: tuple[int, int, int]  # flops, saved_values and peak_values
    attention_layers: tuple[str, ...]
    buffer_names: tuple[str, ...]

    @property
    def flops(self) -> int:
        return self.measured[0]

    @property
    def saved_values(self) -> int:
        return self.measured[1]

    @property
    def peak_values(self) -> int:
        return self.measured[2]

    @property
    def lora_layers(self) -> dict[str, str]:
        return {name: name for name in self.attention_layers}

    @property
    def buffers(self) -> tuple[str, ...]:
        return self.buffer_names


@dataclass(frozen=True)
class Backbone:
    """A pretrained model without its head."""

    arch: Any  # an Architecture; tuners that hook blocks always get a ViTArchitecture
    state: Weights  # float32 on the CPU, under timm's names; empty if it was loaded without weights

    @property
    def parameters(self) -> Weights:
        """The weights that may train."""
        buffers = set(self.arch.buffers)
        return {name: weight for name, weight in self.state.items() if name not in buffers}
