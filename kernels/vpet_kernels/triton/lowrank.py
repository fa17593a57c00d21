"""What LoRA and the adapter share: their tiles, and the backward pass of a down and an up projection.

Both are bound by memory, so each large matrix is read once, in tiles of BM rows by BN columns, with the
rank padded to R inside a tile. A sum that spans programs is written out in float32 parts and added up in a
fixed order. No tile or part depends on the number of trials, and none holds two trials.

A program finds its first row in 64 bits; only offsets from that row are 32-bit.
"""

# A kernel's arguments take their types from each launch.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vpet_kernels.noise import threshold

MAX_RANK = 64  # above it the accumulators outgrow the registers, and plain products are no longer thin
_SPLIT = 256  # rows in one part of a parameter's gradient: 150 programs for 32 images of ViT-B/16


def tiling(x: Tensor, rank: int) -> dict[str, Any]:
    """The launch constants. Without tensor cores a product's operands sit in registers, so tiles shrink."""
    padded = max(16, triton.next_power_of_2(rank))  # the shortest side that tl.dot takes
    tensor_cores = x.element_size() == 2
    rows, cols = (32, 128) if tensor_cores else (16, 32)
    stages, warps = (4, 4) if padded == 16 else (3, 8)
    return {"RANK": rank, "R": padded, "BM": rows, "BN": cols, "STAGES": stages, "num_warps": warps}


def stacked(w: Tensor) -> tuple[Tensor, int]:
    """A [T, ...] trainable as the kernels take it: contiguous within a trial, and its stride over trials."""
    w = w if w[0].is_contiguous() else w.contiguous()
    return w, w.stride(0)


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


@triton.jit
def load_tile(ptr, i, j, rows, cols, stride):
    """Elements (i, j) of a row-major matrix; zero outside its `rows` x `cols`."""
    inside = (i < rows)[:, None] & (j < cols)[None, :]
    return tl.load(ptr + (i[:, None] * stride + j[None, :]), inside, other=0.0)


@triton.jit
def store_tile(ptr, i, j, rows, cols, stride, tile):
    inside = (i < rows)[:, None] & (j < cols)[None, :]
    tl.store(ptr + (i[:, None] * stride + j[None, :]), tile.to(ptr.dtype.element_ty), inside)


@triton.jit
def dot(a, b, acc):
    return tl.dot(a, b, acc, input_precision="ieee")  # the default would round float32 to TF32


@triton.jit
def kept(row_codes, col_codes, i, j, rows, cols, THRESHOLD: tl.constexpr):
    """Elements (i, j) of a `noise.Mask`. The product is meant to wrap."""
    row = tl.load(row_codes + i, i < rows, other=0)
    col = tl.load(col_codes + j, j < cols, other=0)
    return tl.mul(row[:, None], col[None, :], sanitize_overflow=False) >= THRESHOLD


@triton.jit
def locate(M, AXIS: tl.constexpr, ROWS: tl.constexpr):
    """This program's trial (grid axis 2), its first row among all T x M, and the trial's rows from there."""
    trial = tl.program_id(2).to(tl.int64)
    start = tl.program_id(AXIS) * ROWS
    return trial, trial * M + start, M - start


@triton.jit(do_not_specialize=["M"])
def _up_backward(
    grad, hidden, up, up_stride, row_scale, col_scale, d_hidden, d_up, d_bias, M,
    N: tl.constexpr, HIDDEN_STRIDE: tl.constexpr, PART: tl.constexpr, SPLIT: tl.constexpr,
    RANK: tl.constexpr, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """With g = grad x scales, over SPLIT rows and BN columns: parts of g up, g^T hidden and sum(g)."""
    trial, first, rows = locate(M, 1, SPLIT)
    n, k = tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, R)
    grad += first * N
    hidden += first * HIDDEN_STRIDE
    d_hidden += ((trial * tl.num_programs(0) + tl.program_id(0)) * M + tl.program_id(1) * SPLIT) * RANK

    # The scales go on the small operands: scaling grad itself would take longer than reading it.
    w = load_tile(up + trial * up_stride, n, k, N, RANK, RANK)  # [BN, R]
    by_col, peak = tl.full((BN,), 1.0, tl.float32), 1.0
    if col_scale is not None:
        by_col = tl.load(col_scale + n, n < N, other=0.0).to(tl.float32)
        # The largest scale is applied afterwards in float32, since a small one would underflow float16.
        peak = tl.maximum(tl.max(tl.abs(by_col)), 1e-30)
        w = (w * (by_col / peak)[:, None]).to(w.dtype)
    sum_up = tl.zeros((R, BN), tl.float32)
    sum_bias = tl.zeros((16, BN), tl.float32)  # a product too, of which only the first row is not zero
    for start in tl.range(0, SPLIT, BM, num_stages=STAGES):
        i = start + tl.arange(0, BM)
        g = load_tile(grad, i, n, rows, N, N)
        h = load_tile(hidden, i, k, rows, RANK, HIDDEN_STRIDE)
        by_row = tl.full((BM,), 1.0, tl.float32)
        if row_scale is not None:
            by_row = tl.load(row_scale + first + i, i < rows, other=0.0)
            h = (h * by_row[:, None]).to(h.dtype)
        store_tile(d_hidden, i, k, rows, RANK, RANK, dot(g, w, None) * (by_row * peak)[:, None])
        sum_up = dot(tl.trans(h), g, sum_up)
        if d_bias is not None:
            ones = tl.where(tl.arange(0, 16)[:, None] == 0, by_row[None, :], 0.0)
            sum_bias = dot(ones.to(g.dtype), g, sum_bias)

    part = (trial * tl.num_programs(1) + tl.program_id(1)) * PART
    store_tile(d_up + part, n, k, N, RANK, RANK, tl.trans(sum_up) * by_col[:, None])
    if d_bias is not None:
        tl.store(d_bias + part + n, tl.sum(sum_bias, 0) * by_col, n < N)


@triton.jit(do_not_specialize=["M"])
def _down_backward(
    d_hidden, x, down, down_stride, row_codes, col_codes, dx, d_down, d_bias, M,
    D: tl.constexpr, X_STRIDE: tl.constexpr, THRESHOLD: tl.constexpr, ADD: tl.constexpr,
    PART: tl.constexpr, SPLIT: tl.constexpr,
    RANK: tl.constexpr, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """On SPLIT rows and BN columns: dx = mask(g down), parts of g^T mask(x) and sum(g); g = d_hidden."""
    trial, first, rows = locate(M, 1, SPLIT)
    n, k = tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, R)
    d_hidden += first * RANK
    x += first * X_STRIDE

    if dx is not None:
        w = load_tile(down + trial * down_stride, k, n, RANK, D, D)  # [R, BN]
    sum_down = tl.zeros((R, BN), tl.float32)
    sum_bias = tl.zeros((BM, R), tl.float32)
    for start in tl.range(0, SPLIT, BM, num_stages=STAGES):
        i = start + tl.arange(0, BM)
        g = load_tile(d_hidden, i, k, rows, RANK, RANK)
        tile = load_tile(x, i, n, rows, D, X_STRIDE)
        if row_codes is not None:
            keep = kept(row_codes + first, col_codes + trial * D, i, n, rows, D, THRESHOLD)
            tile = tl.where(keep, tile, tl.zeros_like(tile))
        sum_down = dot(tl.trans(g), tile, sum_down)
        if d_bias is not None:
            sum_bias += g.to(tl.float32)
        if dx is not None:
            back = dot(g, w, None)
            if row_codes is not None:
                back = tl.where(keep, back, 0.0)
            if ADD:
                back += load_tile(dx + first * D, i, n, rows, D, D).to(tl.float32)
            store_tile(dx + first * D, i, n, rows, D, D, back)

    part = (trial * tl.num_programs(1) + tl.program_id(1)) * PART
    store_tile(d_down + part, k, n, RANK, D, D, sum_down)
    if d_bias is not None:
        tl.store(d_bias + part + k, tl.sum(sum_bias, 0), k < tl.where(tl.program_id(0) == 0, RANK, 0))


@triton.jit
def _add_parts(parts, gate, out, size, PARTS: tl.constexpr, GAIN: tl.constexpr, BLOCK: tl.constexpr):
    trial = tl.program_id(1).to(tl.int64)
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.range(0, PARTS, loop_unroll_factor=8):  # eight loads in flight
        total += tl.load(parts + (trial * PARTS + part) * size + i, i < size, other=0.0)
    if gate is not None:
        total = tl.where(tl.load(gate + trial * size + i, i < size, other=0.0) > 0, total, 0.0)
    tl.store(out + trial * size + i, (total * GAIN).to(out.dtype.element_ty), i < size)


def _total(parts: Tensor, dtype: torch.dtype, gain: float = 1.0, gate: Tensor | None = None) -> Tensor:
    """[T, parts, size] -> gain x their sum, zero where `gate` is. Tensor.sum's order would vary with T."""
    trials, count, size = parts.shape
    out = parts.new_empty(trials, size, dtype=dtype)
    _add_parts[triton.cdiv(size, 512), trials](parts, gate, out, size, PARTS=count, GAIN=gain, BLOCK=512)
    return out


def gradient_sizes(down: Tensor, up: Tensor, biases: bool) -> list[int]:
    """How `backward` packs the gradients of down, up and, if they have them, of up's bias and down's."""
    (_, rank, width), outputs = down.shape, up.shape[1]
    return [rank * width, outputs * rank] + ([outputs, rank] if biases else [])


def backward(
    grad: Tensor,  # [T, M, N], contiguous
    x: Tensor,  # [T, M, D], rows evenly spaced
    hidden: Tensor,  # [T, M, r], likewise: what `up` was applied to
    down: Tensor,  # [T, r, D]
    up: Tensor,  # [T, N, r]
    dx: Tensor | None,  # [T, M, D]
    p: float,
    *,
    adapter: bool,
    scales: tuple[Tensor | None, Tensor | None] = (None, None),
    codes: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """The parameters' gradients, packed side by side so that one launch adds up all their parts.

    LoRA adds its share to `dx`, and drops elements of x by `codes`. The adapter overwrites `dx`, has biases,
    and passes a gradient only where `hidden` is positive: that is its ReLU and its dropout at once.
    """
    (trials, rows, outputs), (_, rank, width) = grad.shape, down.shape
    tiles = tiling(grad, rank)
    split = min(_SPLIT, triton.cdiv(rows, tiles["BM"]) * tiles["BM"])
    splits = triton.cdiv(rows, split)
    sizes = gradient_sizes(down, up, adapter)
    parts = grad.new_empty(trials, splits, sum(sizes), dtype=torch.float32)
    d_down, d_up, *d_biases = parts.split(sizes, -1)
    d_up_bias, d_down_bias = d_biases or (None, None)

    # Each block of columns writes its own part of d_hidden, so take wider blocks where there are plenty.
    up_tiles = tiles | {"BN": 2 * tiles["BN"]} if outputs >= 2048 and tiles["R"] == 16 else tiles
    blocks = triton.cdiv(outputs, up_tiles["BN"])
    d_hidden = parts.new_empty(trials, blocks, rows * rank)
    _up_backward[blocks, splits, trials](
        grad, hidden, *stacked(up), *map(dense, scales), d_hidden, d_up, d_up_bias, M=rows,
        N=outputs, HIDDEN_STRIDE=hidden.flatten(0, 1).stride(0), PART=sum(sizes), SPLIT=split, **up_tiles,
    )  # fmt: skip
    d_hidden = _total(d_hidden, grad.dtype, 1 / (1 - p), hidden if adapter else None)
    _down_backward[triton.cdiv(width, tiles["BN"]), splits, trials](
        d_hidden, x, *stacked(down), *map(dense, codes), dx, d_down, d_down_bias, M=rows,
        D=width, X_STRIDE=x.flatten(0, 1).stride(0), THRESHOLD=threshold(p), ADD=not adapter,
        PART=sum(sizes), SPLIT=split, **tiles,
    )  # fmt: skip
    return _total(parts, grad.dtype)


def fake_backward(
    grad: Tensor, down: Tensor, up: Tensor, needs_dx: bool, adapter: bool
) -> tuple[Tensor, Tensor]:
    """What a backward operator returns, unfilled: dx, empty unless needed, and the packed gradients."""
    trials, rows, _ = grad.shape
    dx = grad.new_empty((trials, rows, down.shape[2]) if needs_dx else 0)
    return dx, grad.new_empty(trials, sum(gradient_sizes(down, up, adapter)))
