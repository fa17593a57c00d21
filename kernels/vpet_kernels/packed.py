"""A frozen linear layer on a CPU, with its weight laid out once for oneDNN.

An ordinary product reorders its weight on every call, which costs a fifth of its time.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_kernels.rounding import Rounded, round_compiled, round_eagerly

_ROWS = 4096  # of a typical input; a hint for the layout
_MKL_ROWS = 256  # from which MKL is a tenth faster than oneDNN, on a CPU with only AVX2


def _product(weight: Tensor) -> Callable[..., Tensor]:
    """x, bias, "none" or "gelu" -> that of x weight^T + bias."""
    laid_out = cache(lambda: torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _ROWS))
    mkl = weight.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"

    def product(x: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
        if not mkl or x.shape[:-1].numel() < _MKL_ROWS:
            return torch.ops.mkldnn._linear_pointwise(x, laid_out(), bias, then, [], "none")
        y = F.linear(x, weight, bias)
        return torch.ops.aten.gelu_(y) if then == "gelu" else y

    return product


def _integer_product(weight: Tensor) -> Callable[[Rounded], Tensor]:
    """x -> about x weight^T / x.largest, in 8-bit integers at twice the rate of floats."""
    steps = (weight.float().abs().amax(1) / 127).clamp(min=1e-30)
    laid_out = torch.ops.onednn.qlinear_prepack(
        (weight / steps[:, None]).round().to(torch.int8).contiguous(), [_ROWS, weight.shape[1]]
    )
    offsets = torch.zeros(len(weight), dtype=torch.int64)
    return lambda x: torch.ops.onednn.qlinear_pointwise(
        x.codes,
        1 / x.levels,
        x.levels + 1,
        laid_out,
        steps,
        offsets,
        None,
        1.0,
        0,
        weight.dtype,
        "none",
        [],
        "",
    )


def in_integers(dtype: torch.dtype) -> bool:
    """Whether this CPU can pass such gradients as integers, which blur them about as much as bf16 does."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float32:
        return torch.cpu._is_avx2_supported()
    return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


class Packed:
    """Each layout is made when first needed, so inference pays for no backward pass."""

    compiled = False

    def __init__(self, weight: Tensor, rounds: bool) -> None:
        self.weight, self.rounds = weight, rounds

    @cached_property
    def forward(self) -> Callable[..., Tensor]:
        return _product(self.weight)

    @cached_property
    def integers(self) -> Callable[[Rounded], Tensor]:
        return _integer_product(self.weight.T)

    @cached_property
    def _transposed(self) -> Callable[..., Tensor]:
        return _product(self.weight.T)

    @cached_property
    def fused(self) -> "Packed":
        """The same layer, with its gradient rounded by compiled code. Only if it `rounds`."""
        twin = Packed(self.weight, rounds=True)
        vars(twin).update(compiled=True, forward=self.forward, integers=self.integers)
        return twin

    def backward(self, grad: Tensor) -> Tensor:
        if not self.rounds:
            return self._transposed(grad)
        rounded = (round_compiled if self.compiled else round_eagerly)(grad.flatten(0, -2))
        return self.integers(rounded).mul_(rounded.largest).unflatten(0, grad.shape[:-1])

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return _Product.apply(x.contiguous(), bias, self)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, packed: Packed) -> Tensor:
        ctx.packed = packed
        return packed.forward(x, bias).detach()  # as a view, it could not be added to in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x_needs, bias_needs, _ = ctx.needs_input_grad
        grad_x = ctx.packed.backward(grad.contiguous()) if x_needs else None
        return grad_x, grad.flatten(0, -2).sum(0) if bias_needs else None, None


def pack(weight: Tensor, rounds: bool = False) -> Packed | None:
    """None on other devices, and for types that oneDNN cannot multiply here. `rounds` needs `in_integers`."""
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return None
    bf16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return Packed(weight, rounds) if bf16 or weight.dtype == torch.float32 else None
