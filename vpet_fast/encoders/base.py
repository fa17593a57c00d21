"""The interface between a backbone and the training loop, inference and the exports."""

from typing import TYPE_CHECKING, Self

from torch import Tensor

from vpet_fast.devices import Runtime
from vpet_fast.encoders.architecture import Backbone, Weights
from vpet_fast.encoders.block import Block

if TYPE_CHECKING:
    from vpet_fast.tuners import Tuner

# The forward pass up to its first trainable: pixels, tokens, or the arguments of the first `beside_mlp`.
FrozenPrefix = tuple[Tensor, ...]


class Encoder:
    """A backbone on a device, which turns pixels into features for a stack of T trials.

    It holds only frozen weights. Trainables are arguments, each with a leading T.
    """

    def __init__(self, backbone: Backbone, runtime: Runtime) -> None:
        self.backbone, self.arch, self.runtime = backbone, backbone.arch, runtime

    def frozen_prefix(
        self, pixels: Tensor, tuner: "Tuner", params: Weights, compiled: bool = False
    ) -> FrozenPrefix:
        """The part of the forward pass that is the same for every trial that sees these pixels."""
        return (pixels,)

    def features(
        self,
        inputs: Tensor | FrozenPrefix,
        tuner: "Tuner",
        params: Weights,
        keys: Tensor | None = None,
        drop_path: Tensor | None = None,
        compiled: bool = False,
    ) -> Tensor:
        """Returns float32 [T, B, D] features.

        Args:
            inputs: uint8 [T, B, 3, S, S] pixels, or their frozen prefix.
            tuner: the PEFT method.
            params: its trainables, [T, ...] each.
            keys: [depth + 1, T] random keys for each block and then the head, or None at inference.
            drop_path: [depth, T] rates.
            compiled: whether to use torch.compile where the runtime allows it.
        """
        raise NotImplementedError

    def logits(self, features: Tensor, tuner: "Tuner", params: Weights, keys: Tensor | None = None) -> Tensor:
        """The tuner's head on [T, B, D] features."""
        return tuner.head(Block(self.arch, params, {}, None if keys is None else keys[-1]), features)

    def replaced(self, state: Weights) -> Self:
        """A copy in which these frozen weights are changed. The others are shared."""
        raise NotImplementedError

    def with_compiled_backward(self) -> Self:
        """A copy that uses a CPU's compiled backward pass, if this encoder has one."""
        return self

    def traceable(self) -> Self:
        """A copy that uses only operators which ONNX has."""
        return self
