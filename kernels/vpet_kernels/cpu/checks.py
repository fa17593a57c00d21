"""Checks of the CPU's fast paths against float64."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_kernels.checks import Result, evaluate, relative_error
from vpet_kernels.cpu.attention import by_products
from vpet_kernels.cpu.mlp import frozen_mlp
from vpet_kernels.cpu.packed import Packed
from vpet_kernels.linear import Linear

_LIMITS = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_INTEGER_LIMIT = 4e-2  # for a gradient that has passed through codes of 7 or 8 bits


def _normal(dtype: torch.dtype, *shape: int, scale: float = 1) -> Tensor:
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))).to(dtype)


def _compare(
    name: str, path: str, ours: Callable[..., Tensor], exact: Callable[..., Tensor], x: Tensor, integers: bool
) -> Iterator[Result]:
    found = evaluate(ours, {"x": x.clone().requires_grad_()})
    for key, expected in evaluate(exact, {"x": x.double().requires_grad_()}).items():
        limit = _INTEGER_LIMIT if integers and key != "output" else _LIMITS[x.dtype]
        yield Result(name, path, key, relative_error(found[key], expected), limit)


def product(dtype: torch.dtype, rounds: bool) -> Iterator[Result]:
    """A packed layer and its gradient, which is computed in integers if `rounds`."""
    weight, bias = _normal(dtype, 192, 64, scale=1 / 8), _normal(dtype, 192)
    return _compare(
        "int8 product" if rounds else "product",
        "onednn",
        lambda x: Packed(weight, rounds)(x, bias),
        lambda x: F.linear(x, weight.double(), bias.double()),
        _normal(dtype, 100, 64),
        rounds,
    )


def attention(dtype: torch.dtype) -> Iterator[Result]:
    """Attention by products, and its gradient."""
    return _compare(
        "attention",
        "cpu-attention",
        lambda x: by_products(x),
        lambda x: F.scaled_dot_product_attention(*x.permute(2, 0, 3, 1, 4)).transpose(1, 2),
        _normal(dtype, 3, 50, 3, 2, 64),
        integers=False,
    )


def compiled_mlp(dtype: torch.dtype) -> Iterator[Result]:
    """The frozen MLP, whose gradient is rounded by compiled code."""
    first, second = _normal(dtype, 256, 64, scale=1 / 8), _normal(dtype, 64, 256, scale=1 / 16).flip(0)
    up, down = (Linear(weight, None, Packed(weight, rounds=True).fused) for weight in (first, second))
    return _compare(
        "int8 MLP",
        "cpu-compile",
        lambda x: frozen_mlp(x, up, F.gelu, down),
        lambda x: F.gelu(x @ first.double().T) @ second.double().T,
        _normal(dtype, 100, 64),
        integers=True,
    )
