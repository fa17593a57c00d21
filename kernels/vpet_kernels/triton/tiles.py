"""Reading and writing the tiles of row-major matrices."""

# A kernel's arguments take their types from each launch.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor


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
def load_vector(ptr, j, size):
    """Elements j of a vector, as one float32 row; zero past its `size`."""
    return tl.load(ptr + j, j < size, other=0.0).to(tl.float32)[None, :]
