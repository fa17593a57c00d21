"""Rounds a gradient to bytes on a CPU, with a scale for each row: eagerly, or in one compiled pass."""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_kernels import dispatch

Activation = Callable[[Tensor], Tensor]
_SMALLEST = 1e-30  # a row of zeros needs a scale too
# The minimax fit of (gelu'(x) - 1/2) / x in x^2 that reaches 0 and 1 at -4 and 4. It errs by 0.0012 at most,
# which is less than rounding the slope to bf16 would.
_GELU_SLOPE = (0.79315166, -0.25330896, 0.04984616, -5.8444378e-3, 4.0237833e-4, -1.4935106e-5, 2.2967578e-7)
# A CPU without bf16 may lack VNNI too. It then sums pairs of products in 16 bits, which 8-bit codes overflow.
_LEVELS = {torch.bfloat16: 127, torch.float32: 63}
_BITS = {torch.bfloat16: torch.int16, torch.float32: torch.int32}
_OPTIONS = {
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.dynamic_threads": True,  # rather than as many as there are while compiling
}


class Rounded(NamedTuple):
    """A matrix in bytes. Its values are (codes - levels - 1) / levels * largest."""

    codes: Tensor  # [M, W] uint8
    largest: Tensor  # [M, 1]
    levels: int  # on each side of zero


def round_eagerly(x: Tensor) -> Rounded:
    """Rounds an [M, W] matrix to 7 bits with ordinary operators."""
    # Magnitudes are ordered as their bits are, and integers compare eight times as fast as bf16.
    scratch = x.abs()
    bits = scratch.view(_BITS[x.dtype])
    largest = bits.amax(-1, keepdim=True).view(x.dtype).clamp_(min=_SMALLEST)
    # Just above 1 / eps a float is a whole number: that plus its low byte. So one pass scales and rounds.
    zero = x.new_full(x.shape[1:], 1 / torch.finfo(x.dtype).eps + 64)
    torch.addcmul(zero, x, torch.div(63, largest), out=scratch)
    return Rounded(bits.to(torch.uint8), largest, 63)


def _slope(activation: Activation, x: Tensor) -> Tensor:
    if activation is not F.gelu:
        return torch.func.grad(lambda x: activation(x).sum())(x)
    x = x.clamp(-4, 4)
    total = torch.zeros_like(x)
    for term in reversed(_GELU_SLOPE):
        total = total * (x * x) + term
    return 0.5 + x * total


def _round(grad: Tensor, activation: Activation | None, inputs: Tensor) -> tuple[Tensor, Tensor]:
    x = grad.float() if activation is None else grad * _slope(activation, inputs.float())
    largest = x.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST).to(grad.dtype)
    levels = _LEVELS[grad.dtype]
    # Rounding may have lowered `largest` by 2^-8 of itself, which half a level still holds.
    return (x * (levels / largest.float()) + (levels + 1.5)).to(torch.uint8), largest


@functools.cache
def _compiled(activation: Activation | None, dtype: torch.dtype) -> Callable[..., tuple[Tensor, Tensor]]:
    """Compiles `_round` for contiguous matrices of any size. torch.compile's guards would add a fifth."""
    from torch._inductor import standalone_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    trace = make_fx(lambda grad, inputs: _round(grad, activation, inputs), tracing_mode="symbolic")
    graph = trace(*(torch.empty(4096, 384, dtype=dtype) for _ in range(2)))
    symbolic = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    return standalone_compile(
        graph, symbolic, dynamic_shapes="from_graph", options={"config_patches": _OPTIONS}
    )


def round_compiled(
    grad: Tensor, activation: Activation | None = None, inputs: Tensor | None = None
) -> Rounded:
    """Rounds `grad`, after it has gone back through `activation(inputs)` if there is one."""
    dispatch.used().add("cpu-compile")
    codes, largest = _compiled(activation, grad.dtype)(grad, grad if inputs is None else inputs)
    return Rounded(codes, largest, _LEVELS[grad.dtype])


@functools.cache
def compiles(dtype: torch.dtype) -> bool:
    """True if compiling works, and otherwise says so once. A compiler may be too old or lack Python.h."""
    from torch._dynamo import config, exc

    if config.disable:  # by TORCH_COMPILE_DISABLE
        return False
    try:
        _compiled(None, dtype)
    except exc.BackendCompilerFailed as error:
        cause = str(error.inner_exception).strip().partition("\n")[0]
        logging.getLogger("vpet_fast").warning("No working C++ compiler: running uncompiled (%s)", cause)
        return False
    return True
