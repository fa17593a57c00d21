"""A frozen linear layer on a CPU, with its weight laid out once for oneDNN.

An ordinary product reorders its weight on every call, which costs a fifth of its time.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_kernels import dispatch
from vpet_kernels.cpu.rounding import Rounded, round_compiled, round_eagerly

_ROWS = 4096  # the rows of a typical input, which is a hint for the layout
_MKL_ROWS = 256  # from this many rows on, MKL is a tenth faster than oneDNN on a CPU with only AVX2


def _product(weight: Tensor) -> Callable[..., Tensor]:
    """Returns the function activation(x weight^T + bias), whose activation is "none" or "gelu"."""
    laid_out = cache(lambda: torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), batch_size=_ROWS))
    mkl = weight.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"

    def product(x: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
        dispatch.used().add("onednn")
        if not mkl or x.shape[:-1].numel() < _MKL_ROWS:
            return torch.ops.mkldnn._linear_pointwise.default(
                X=x, W=laid_out(), B=bias, attr=activation, scalars=[], algorithm="none"
            )
        y = F.linear(x, weight, bias)
        return torch.ops.aten.gelu_(y) if activation == "gelu" else y

    return product


class IntegerWeight:
    """A weight as signed bytes in oneDNN's layout, with a scale for each output."""

    def __init__(self, weight: Tensor, levels: int = 127) -> None:
        """`levels` is the code of each output's largest weight."""
        self.steps = (weight.float().abs().amax(1) / levels).clamp(min=1e-30)
        codes = (weight / self.steps[:, None]).round().to(torch.int8).contiguous()
        self.laid_out = torch.ops.onednn.qlinear_prepack(weight=codes, x_shape=[_ROWS, weight.shape[1]])
        self.offsets = torch.zeros(len(weight), dtype=torch.int64)

    def multiply(
        self,
        codes: Tensor,
        scale: float,
        zero: int,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        activation: str = "none",
        into: tuple[float, int] = (1.0, 0),
    ) -> Tensor:
        """activation(scale (codes - zero) weight^T + bias), for uint8 codes. That is "none" or "gelu".

        If `dtype` is uint8, the result is codes too, with the scale and zero `into`, clipped at 0 and 255.
        """
        return torch.ops.onednn.qlinear_pointwise.default(
            qx=codes,
            x_scale=scale,
            x_zero_point=zero,
            qw=self.laid_out,
            w_scale=self.steps,
            w_zero_point=self.offsets,
            bias=bias,
            output_scale=into[0],
            output_zero_point=into[1],
            output_dtype=None if dtype == torch.uint8 else dtype,
            post_op_name=activation,
            post_op_args=[],
            post_op_algorithm="none" if activation == "gelu" else "",
        )


def _integer_product(weight: Tensor) -> Callable[[Rounded], Tensor]:
    """Returns a function for about x weight^T / x.largest, in 8-bit integers at twice the rate of floats."""
    integers = IntegerWeight(weight)
    return lambda x: integers.multiply(x.codes, 1 / x.levels, x.levels + 1, weight.dtype)


def in_integers(dtype: torch.dtype) -> bool:
    """True if this CPU can pass gradients of `dtype` as integers, which blur them about as much as bf16."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float32:
        return torch.cpu._is_avx2_supported()
    return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


class Packed:
    """A frozen weight in oneDNN's layouts. Each is made at first use, so inference makes only one."""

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
        """The same layer, with its gradient rounded by compiled code. It needs `in_integers`."""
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
    """A packed layer under autograd. Its weight gets no gradient."""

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
    """Packs a frozen weight. Returns None off the CPU, and for types that oneDNN cannot multiply here.

    If `rounds`, its input's gradient is computed in integers, which needs `in_integers`.
    """
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return None
    bf16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return Packed(weight, rounds) if bf16 or weight.dtype == torch.float32 else None
