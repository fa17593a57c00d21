"""A frozen MLP: a product, an activation, and a second product."""

from torch import Tensor
from torch.nn import functional as F

from vpet_kernels.dispatch import HAS_TRITON, use_hopper_tiles
from vpet_kernels.linear import Linear

if HAS_TRITON:
    from vpet_kernels.triton.mlp import fused

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


def reference(
    x: Tensor,  # [..., D]
    first: Tensor,  # [H, D]
    first_bias: Tensor | None,  # [H]
    second: Tensor,  # [D, H]
    second_bias: Tensor | None,  # [D]
    activation: str,
) -> Tensor:
    """`mlp` in plain PyTorch."""
    return F.linear(ACTIVATIONS[activation](F.linear(x, first, first_bias)), second, second_bias)


def has_kernel(x: Tensor, *layers: Linear) -> bool:
    """True if a kernel takes these layers: they are frozen, and their rows start on 16 bytes."""
    return use_hopper_tiles(x) and all(layer.frozen and layer.weight.shape[1] % 8 == 0 for layer in layers)


def mlp(
    x: Tensor,
    first: Tensor,
    first_bias: Tensor | None,
    second: Tensor,
    second_bias: Tensor | None,
    activation: str,
) -> Tensor:
    """Runs the fastest version in use. The arguments are those of `reference`."""
    run = fused if has_kernel(x, Linear(first, first_bias), Linear(second, second_bias)) else reference
    return run(x, first, first_bias, second, second_bias, activation)
