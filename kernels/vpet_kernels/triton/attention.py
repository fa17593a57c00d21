"""FlashAttention (Dao et al. 2022) for a ViT's short sequences, on packed queries, keys and values.

A ViT has a few tokens more than a multiple of 64, such as 197 or 261. A last, narrow tile takes those,
where a library would pad them to 256 or 384. The gradient is written packed too, so nothing is concatenated.

With S = scale Q K^T, P = softmax(S), O = P V and delta = rowsum(dO * O):

    dV = P^T dO,    dS = P * (dO V^T - delta),    dQ = scale dS K,    dK = scale dS^T Q

One kernel sums over keys for dQ and another over queries for dK and dV, so the order of sums is fixed.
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

from vpet_kernels.dispatch import launching

# A program keeps OWN tokens, and loops over the others STEP at a time.
TILES = {
    "forward": {"OWN": 64, "STEP": 64, "num_warps": 4, "num_stages": 2},
    "queries": {"OWN": 64, "STEP": 64, "num_warps": 4, "num_stages": 2},
    "keys": {"OWN": 64, "STEP": 32, "num_warps": 4, "num_stages": 3},
}
_LN2 = tl.constexpr(math.log(2))  # scores are in base 2, so SCALE holds log2(e)


@triton.jit
def _locate(N: tl.constexpr, H: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr):
    """This program's tokens, and where its head starts in the packed input, the output and the row sums."""
    blocks: tl.constexpr = (N + OWN - 1) // OWN
    pair = (tl.program_id(0) // blocks).to(tl.int64)
    image, head = pair // H, pair % H
    own = tl.program_id(0) % blocks * OWN + tl.arange(0, OWN)
    return own, (image * (3 * N * H) + head) * D, (image * (N * H) + head) * D, pair * N


@triton.jit
def _load(head, tokens, N: tl.constexpr, STRIDE: tl.constexpr, D: tl.constexpr, RAGGED: tl.constexpr):
    place = head + (tokens[:, None] * STRIDE + tl.arange(0, D)[None, :])
    return tl.load(place, (tokens < N)[:, None], other=0.0) if RAGGED else tl.load(place)


@triton.jit
def _store(head, tokens, tile, N: tl.constexpr, STRIDE: tl.constexpr, D: tl.constexpr):
    place = head + (tokens[:, None] * STRIDE + tl.arange(0, D)[None, :])
    tl.store(place, tile.to(head.dtype.element_ty), (tokens < N)[:, None])


@triton.jit
def _mix(
    qkv, q, j, peak, total, mixed,
    N: tl.constexpr, H: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """Adds the keys j to a running softmax."""
    scores = tl.dot(q, tl.trans(_load(qkv + H * D, j, N, 3 * H * D, D, RAGGED)))
    if RAGGED:
        scores = tl.where((j < N)[None, :], scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    p, fade = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(peak - higher)
    v = _load(qkv + 2 * H * D, j, N, 3 * H * D, D, RAGGED)
    return higher, total * fade + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, mixed * fade[:, None])


@triton.jit
def _attend(
    qkv, out, log_sums, N: tl.constexpr, H: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, WHOLE: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    i, packed, single, row = _locate(N, H, D, OWN)
    qkv += packed
    q = _load(qkv, i, N, 3 * H * D, D, True)
    peak, total = tl.full((OWN,), -float("inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    mixed = tl.zeros((OWN, D), tl.float32)
    for start in range(0, WHOLE, STEP):
        j = start + tl.arange(0, STEP)
        peak, total, mixed = _mix(qkv, q, j, peak, total, mixed, N, H, D, SCALE, False)
    peak, total, mixed = _mix(qkv, q, WHOLE + tl.arange(0, LAST), peak, total, mixed, N, H, D, SCALE, True)
    _store(out + single, i, mixed * (1 / total)[:, None], N, H * D, D)
    tl.store(log_sums + row + i, peak + tl.log2(total), i < N)


@triton.jit
def _from_keys(
    qkv, q, grad, log_sum, delta, j, dq,
    N: tl.constexpr, H: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    k = _load(qkv + H * D, j, N, 3 * H * D, D, RAGGED)
    v = _load(qkv + 2 * H * D, j, N, 3 * H * D, D, RAGGED)
    p = tl.exp2(tl.dot(q, tl.trans(k)) * SCALE - log_sum[:, None])
    if RAGGED:
        p = tl.where((j < N)[None, :], p, 0.0)
    return tl.dot((p * (tl.dot(grad, tl.trans(v)) - delta[:, None])).to(k.dtype), k, dq)


@triton.jit
def _queries_backward(
    qkv, out, d_out, log_sums, deltas, d_qkv,
    N: tl.constexpr, H: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, WHOLE: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    i, packed, single, row = _locate(N, H, D, OWN)
    qkv += packed
    q, grad = _load(qkv, i, N, 3 * H * D, D, True), _load(d_out + single, i, N, H * D, D, True)
    delta = tl.sum(grad.to(tl.float32) * _load(out + single, i, N, H * D, D, True).to(tl.float32), 1)
    tl.store(deltas + row + i, delta, i < N)
    log_sum, dq = tl.load(log_sums + row + i, i < N, other=0.0), tl.zeros((OWN, D), tl.float32)
    for start in range(0, WHOLE, STEP):
        dq = _from_keys(qkv, q, grad, log_sum, delta, start + tl.arange(0, STEP), dq, N, H, D, SCALE, False)
    dq = _from_keys(qkv, q, grad, log_sum, delta, WHOLE + tl.arange(0, LAST), dq, N, H, D, SCALE, True)
    _store(d_qkv + packed, i, dq * (SCALE * _LN2), N, 3 * H * D, D)


@triton.jit
def _from_queries(
    qkv, d_out, log_sums, deltas, k, v, i, dk, dv,
    N: tl.constexpr, H: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """P and dS are transposed here. A query past the end is zero, as is its gradient, and adds nothing."""
    q, grad = _load(qkv, i, N, 3 * H * D, D, RAGGED), _load(d_out, i, N, H * D, D, RAGGED)
    log_sum, delta = tl.load(log_sums + i, i < N, other=0.0), tl.load(deltas + i, i < N, other=0.0)
    p = tl.exp2(tl.dot(k, tl.trans(q)) * SCALE - log_sum[None, :])
    d_scores = p * (tl.dot(v, tl.trans(grad)) - delta[None, :])
    return tl.dot(d_scores.to(q.dtype), q, dk), tl.dot(p.to(q.dtype), grad, dv)


@triton.jit
def _keys_backward(
    qkv, d_out, log_sums, deltas, d_qkv,
    N: tl.constexpr, H: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, WHOLE: tl.constexpr, LAST: tl.constexpr,
):  # fmt: skip
    j, packed, single, row = _locate(N, H, D, OWN)
    qkv, d_out, log_sums, deltas = qkv + packed, d_out + single, log_sums + row, deltas + row
    k, v = _load(qkv + H * D, j, N, 3 * H * D, D, True), _load(qkv + 2 * H * D, j, N, 3 * H * D, D, True)
    dk, dv = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN, D), tl.float32)
    for start in range(0, WHOLE, STEP):
        i = start + tl.arange(0, STEP)
        dk, dv = _from_queries(qkv, d_out, log_sums, deltas, k, v, i, dk, dv, N, H, D, SCALE, False)
    rest = WHOLE + tl.arange(0, LAST)
    dk, dv = _from_queries(qkv, d_out, log_sums, deltas, k, v, rest, dk, dv, N, H, D, SCALE, True)
    _store(d_qkv + packed + H * D, j, dk * (SCALE * _LN2), N, 3 * H * D, D)
    _store(d_qkv + packed + 2 * H * D, j, dv, N, 3 * H * D, D)


def _launch(kernel: Any, tiles: dict[str, int], heads: int, qkv: Tensor, *others: Tensor) -> None:
    images, tokens, width = len(qkv), qkv.shape[1], qkv.shape[2] // (3 * heads)
    whole = (tokens - 1) // tiles["STEP"] * tiles["STEP"]  # the tokens before the last tile
    with launching(qkv):
        kernel[(images * heads * triton.cdiv(tokens, tiles["OWN"]),)](
            qkv, *others, N=tokens, H=heads, D=width, SCALE=width**-0.5 / math.log(2),
            WHOLE=whole, LAST=max(16, triton.next_power_of_2(tokens - whole)), **tiles,
        )  # fmt: skip


def _forward_outputs(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    images, tokens, packed = qkv.shape
    log_sums = qkv.new_empty(images, heads, tokens, dtype=torch.float32)
    return qkv.new_empty(images, tokens, packed // 3), log_sums


@torch.library.custom_op("vpet::attention", mutates_args=())
def _forward(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each softmax's denominator."""
    outputs = _forward_outputs(qkv, heads)
    _launch(_attend, TILES["forward"], heads, qkv.contiguous(), *outputs)
    return outputs


@torch.library.custom_op("vpet::attention_backward", mutates_args=())
def _backward(grad: Tensor, qkv: Tensor, out: Tensor, log_sums: Tensor) -> Tensor:
    grad, qkv, out, log_sums = (x.contiguous() for x in (grad, qkv, out, log_sums))
    heads, deltas, d_qkv = log_sums.shape[1], torch.empty_like(log_sums), torch.empty_like(qkv)
    _launch(_queries_backward, TILES["queries"], heads, qkv, out, grad, log_sums, deltas, d_qkv)
    _launch(_keys_backward, TILES["keys"], heads, qkv, grad, log_sums, deltas, d_qkv)
    return d_qkv


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


_backward.register_fake(lambda grad, qkv, *_: qkv.new_empty(qkv.shape))
_forward.register_fake(_forward_outputs)
_forward.register_autograd(
    lambda ctx, grad, _: (_backward(grad, *ctx.saved_tensors), None), setup_context=_save
)


def fused(qkv: Tensor, heads: int) -> Tensor:
    """Packed 16-bit [B, N, 3D] -> [B, N, D]."""
    return _forward(qkv, heads)[0]
