"""Any timm image model as an encoder."""

import copy
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from vpet_fast.devices import Runtime
from vpet_fast.encoders.architecture import Backbone, TimmArchitecture, Weights
from vpet_fast.encoders.base import Encoder, FrozenPrefix
from vpet_fast.encoders.block import Block
from vpet_fast.encoders.sources import ModelSource

if TYPE_CHECKING:
    from vpet_fast.tuners import Tuner

# timm's names for the layers that make queries, keys and values.
_ATTENTION = re.compile(r"(.*\.)?(qkv?|kv|[qkv](_proj)?|query|key|value)(\.(proj|conv|linear))?")


def _prepare(model: nn.Module) -> nn.Module:
    """Freezes the model in inference mode, so BatchNorm keeps its pretrained statistics and nothing drops."""
    for module in model.modules():
        if hasattr(module, "qkv_bias_separate"):  # or EVA and BEiT read qkv's weight and bypass its adapter
            module.qkv_bias_separate = True  # type: ignore[assignment]
    return model.eval().requires_grad_(False)


def describe(source: ModelSource, image_size: int) -> TimmArchitecture:
    """Measures the model on one blank image."""
    from torch.utils.flop_counter import FlopCounterMode

    model, sizes, attention = _prepare(source.build()), [], []

    def record(name: str, layer: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel())
        pointwise = type(layer) is nn.Conv2d and (layer.kernel_size, layer.groups) == ((1, 1), 1)
        if _ATTENTION.fullmatch(name) and (pointwise or type(layer) is nn.Linear):
            attention.append(name)

    for name, layer in model.named_modules():
        if next(layer.parameters(recurse=False), None) is not None:
            layer.register_forward_hook(partial(record, name))
    with FlopCounterMode(display=False) as counter:
        features = model(torch.zeros(1, 3, image_size, image_size))
    if not isinstance(features, Tensor) or features.ndim != 2:
        raise ValueError("it does not pool an image into one feature vector")
    parameters = dict(model.named_parameters())
    return TimmArchitecture(
        image_size=image_size,
        width=features.shape[1],
        mean=source.mean,
        std=source.std,
        timm_model=source.model,
        timm_arguments=source.arguments,
        measured=(counter.get_total_flops(), 2 * sum(sizes), max(sizes)),
        attention_layers=tuple(dict.fromkeys(attention)),
        buffer_names=tuple(name for name in model.state_dict() if name not in parameters),
    )


class _KeyedDropout(nn.Module):
    """Stands in for peft's dropout, so that masks follow the trial's seed and step and not a generator."""

    draw: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor) -> Tensor:
        return self.draw(x[None])[0]


class TimmEncoder(Encoder):
    """Runs timm's own forward pass under autocast, for one trial of a stack after another.

    A trainable replaces the weight of its name, and LoRA's go into peft's layers.
    """

    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        super().__init__(backbone, runtime)
        moments = 255 * torch.tensor([self.arch.mean, self.arch.std], device=runtime.device)
        self.mean, self.std = moments[..., None, None]
        with torch.random.fork_rng(devices=[]):
            self.model = _prepare(ModelSource(self.arch.timm_model, self.arch.timm_arguments).build())
        self.model.load_state_dict(backbone.state, assign=True)
        self.model.requires_grad_(False).to(runtime.device)
        self.dropout = _KeyedDropout()

    def _copy_model(self) -> nn.Module:
        """New modules that share this model's weights."""
        return copy.deepcopy(self.model, {id(weight): weight for weight in self.model.parameters()})

    @cached_property
    def _with_lora(self) -> nn.Module:
        """The model with peft's adapters. Their own weights are never used, so any rank will do."""
        from peft import LoraConfig, inject_adapter_in_model

        layers = self.arch.attention_layers
        config = LoraConfig(r=1, lora_alpha=1, target_modules="|".join(map(re.escape, layers)))
        with torch.random.fork_rng(devices=[]):
            model: Any = inject_adapter_in_model(config, self._copy_model())
        for name in layers:
            model.get_submodule(name).lora_dropout["default"] = self.dropout
        return _prepare(model)

    def replaced(self, state: Weights) -> Self:
        encoder = copy.copy(self)
        vars(encoder).pop("_with_lora", None)
        encoder.model = self._copy_model()
        changed = {name: weight.to(self.runtime.device) for name, weight in state.items()}
        encoder.model.load_state_dict(changed, strict=False, assign=True)
        return encoder

    def _forward(self, pixels: Tensor, params: Weights, key: Tensor | None) -> Tensor:
        """One trial: [B, 3, S, S] -> [B, D]."""
        x = ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        own = {name: p for name, p in params.items() if name in self.backbone.state}
        adapters = {
            f"{layer}.lora_{side.upper()}.default.weight": p.view(
                *p.shape, *self.backbone.state[f"{layer}.weight"].shape[2:]
            )
            for layer in self.arch.attention_layers
            for side in "ab"
            if (p := params.get(f"{layer}.lora.{side}")) is not None
        }
        if not own and not adapters:
            return self.model(x)
        self.dropout.draw = Block(self.arch, {}, {}, key).dropout
        return torch.func.functional_call(self._with_lora if adapters else self.model, own | adapters, x)

    def features(
        self,
        inputs: Tensor | FrozenPrefix,
        tuner: "Tuner",
        params: Weights,
        keys: Tensor | None = None,
        drop_path: Tensor | None = None,
        compiled: bool = False,
    ) -> Tensor:
        (pixels,) = inputs if isinstance(inputs, tuple) else (inputs,)
        device, dtype, found = self.runtime.device.type, self.runtime.dtype, []
        for t in range(len(pixels)):
            own, key = {name: p[t] for name, p in params.items()}, None if keys is None else keys[0, t, None]
            if dtype == torch.float32:
                found.append(self._forward(pixels[t], own, key))
            else:
                with torch.autocast(device, dtype, cache_enabled=False):  # a CUDA graph cannot use the cache
                    found.append(self._forward(pixels[t], own, key).float())
        return torch.stack(found)
