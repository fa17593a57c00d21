"""A frozen MLP whose wide activations never make an extra trip to memory.

The first product applies the activation, and in training also stores its slope. Backward, the product with
the second weight multiplies by that slope. The two products that narrow are left to cuBLAS.

Every activation is y sigmoid(y (a + b y^2 + c y^4)). That is exact for QuickGELU and for GELU's tanh form.
For GELU itself, a minimax fit is within 3e-5, and its slope within 2e-4, which 16 bits cannot show.
"""

# A kernel's arguments take their types from each launch.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from vpet_kernels.dispatch import launching
from vpet_kernels.triton.tiles import dense, load_vector

_COEFFICIENTS = {
    "gelu": (1.59501577, 0.0740112923, -7.03033603e-4),
    "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0.0),
    "quick_gelu": (1.702, 0.0, 0.0),
}
TILES = {"BM": 128, "BN": 128, "BK": 64, "num_warps": 8, "num_stages": 3}
_TO_EXP2 = tl.constexpr(-1 / math.log(2))


@triton.jit
def _multiply(
    left, right, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The corner of this program's tile, and the product there. Neighbouring programs share their rows."""
    across: tl.constexpr = (N + BN - 1) // BN
    m, n = tl.program_id(0) // across * BM, tl.program_id(0) % across * BN
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        total = tl.dot(left.load([m, k]), right.load([n, k]).T if TRANSPOSED else right.load([k, n]), total)
    return m, n, total


@triton.jit
def _expand(
    x, weight, hidden, slope, bias, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    m, n, y = _multiply(x, weight, N, K, True, BM, BN, BK)
    if bias is not None:
        y += load_vector(bias, n + tl.arange(0, BN), N)
    rate, steepness = A * _TO_EXP2, A
    if B != 0:
        square = tl.minimum(y * y, 49.0)  # beyond this the gate is 0 or 1, and the fit would turn back
        rate += square * (B * _TO_EXP2 + square * (C * _TO_EXP2))
        steepness += square * (3 * B + square * (5 * C))
    gate = 1 / (1 + tl.exp2(y * rate))
    out = y * gate
    hidden.store([m, n], out.to(hidden.dtype))
    if slope is not None:
        slope.store([m, n], (gate + (out - out * gate) * steepness).to(slope.dtype))


@triton.jit
def _hidden_backward(
    grad, weight, d_hidden, slope,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    m, n, total = _multiply(grad, weight, N, K, False, BM, BN, BK)
    d_hidden.store([m, n], (total * slope.load([m, n]).to(tl.float32)).to(d_hidden.dtype))


def _launch(kernel: Any, x: Tensor, weight: Tensor, out: Tensor, slope: Tensor | None, *others: Any) -> None:
    """The operands go as descriptors for the tensor memory accelerator, which also handles ragged edges."""
    rows, cols, depth = TILES["BM"], TILES["BN"], TILES["BK"]
    blocks = [rows, depth], [cols, depth] if kernel is _expand else [depth, cols], [rows, cols], [rows, cols]
    operands = [
        None if matrix is None else TensorDescriptor.from_tensor(_aligned(matrix), block)
        for matrix, block in zip((x, weight, out, slope), blocks, strict=True)
    ]
    with launching(x):
        kernel[(triton.cdiv(len(out), rows) * triton.cdiv(out.shape[1], cols),)](
            *operands, *others, N=out.shape[1], K=x.shape[1], **TILES
        )


def _aligned(x: Tensor) -> Tensor:
    return (
        x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    )


def _forward_outputs(x: Tensor, first: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    needs_dx = rest[-1]
    return x.new_empty(x.shape), x.new_empty(len(x) if needs_dx else 0, len(first))


@torch.library.custom_op("vpet::mlp", mutates_args=())
def _forward(
    x: Tensor, first: Tensor, first_bias: Tensor | None, second: Tensor, second_bias: Tensor | None,
    activation: str, needs_dx: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The result, and the activation's slope (empty unless needed)."""
    hidden, slope = x.new_empty(len(x), len(first)), _forward_outputs(x, first, needs_dx)[1]
    _launch(
        _expand, x, first, hidden, slope if needs_dx else None, dense(first_bias), *_COEFFICIENTS[activation]
    )
    return F.linear(hidden, second, second_bias), slope


@torch.library.custom_op("vpet::mlp_backward", mutates_args=())
def _backward(grad: Tensor, slope: Tensor, first: Tensor, second: Tensor) -> Tensor:
    _launch(_hidden_backward, grad, second, d_hidden := slope.new_empty(slope.shape), slope)
    return d_hidden @ first


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    _, first, _, second, *_ = inputs
    ctx.save_for_backward(output[1], first, second)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return _backward(grad, *ctx.saved_tensors), None, None, None, None, None, None


_backward.register_fake(lambda grad, *_: grad.new_empty(grad.shape))
_forward.register_fake(_forward_outputs)
_forward.register_autograd(_gradients, setup_context=_save)


def fused(
    x: Tensor, first: Tensor, first_bias: Tensor | None, second: Tensor, second_bias: Tensor | None,
    activation: str,
) -> Tensor:  # fmt: skip
    """activation(x first^T + first_bias) second^T + second_bias, where only the 16-bit x gets a gradient."""
    needs_dx = torch.is_grad_enabled() and x.requires_grad
    return _forward(x.flatten(0, -2), first, first_bias, second, second_bias, activation, needs_dx)[0].view(
        x.shape
    )
