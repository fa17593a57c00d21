"""Attention as plain products over as many heads as stay in a CPU's cache."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from vpet_kernels import dispatch

# Scores grow with the square of the tokens. Beyond this many, a CPU's backward pass makes them again.
KEPT_SCORES = 2**27
CACHED_SCORES = 3 * 2**18  # for each thread, at a time; a lone thread takes two shares, in fewer calls


def _groups(images: int, heads: int, tokens: int) -> list[tuple[slice, slice]]:
    """Equal parts of the images and the heads whose scores stay in cache: a single head where possible."""

    def parts(count: int, most: int) -> list[slice]:
        size = math.ceil(count / math.ceil(count / max(1, most)))
        return [slice(start, start + size) for start in range(0, count, size)]

    fit = CACHED_SCORES * max(2, torch.get_num_threads()) // tokens**2
    return list(itertools.product(parts(images, fit), parts(heads, fit // images)))


def _scores(q: Tensor, k: Tensor, scratch: Tensor, scale: float = 1) -> Tensor:
    """Writes scale x q k^T / sqrt(d) over `scratch`, which the last group has left in cache."""
    out = scratch.resize_(len(q), q.shape[1], k.shape[1])
    return out.baddbmm_(q, k.mT, beta=0, alpha=scale * q.shape[-1] ** -0.5)


def _softmax(q: Tensor, k: Tensor, scratch: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax's numerators and denominators. Only heads that need it subtract each row's maximum."""
    p = _scores(q, k, scratch, math.log2(math.e)).exp2()
    total = p.sum(-1, keepdim=True)
    # Within this limit nothing overflows, and no term that matters vanishes, even when mixing the values.
    kind = torch.finfo(p.dtype)
    limit = math.log(kind.eps / kind.tiny / p.shape[-1] / 2**12)
    if not (size := total.log().abs_()).max().item() < limit:
        extreme = ~(size < limit).all(1)[:, 0]
        p[extreme], total[extreme] = _scores(q[extreme], k[extreme], scratch).softmax(-1), 1
    return p, total


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    """[B x H, ...] factors -> [B, H, N, d]. oneDNN writes a single image or head straight to its place."""
    if 1 in out.shape[:2] and out.dtype == torch.bfloat16:
        torch.bmm(left, right, out=out.flatten(0, 1))
    else:
        out.copy_(torch.bmm(left, right).view(out.shape))


class _ByProducts(torch.autograd.Function):
    """Attention and its backward pass. PyTorch's fused CPU kernel takes three times as long."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor) -> Tensor:
        images, tokens, _, heads, width = packed.shape
        out = packed.new_empty(images, tokens, heads, width)
        saved: list[Tensor | None] = []
        sources, targets = packed.permute(2, 0, 3, 1, 4), out.transpose(1, 2)
        ctx.groups, scratch = _groups(images, heads, tokens), packed.new_empty(0)
        for group in ctx.groups:
            q, k, v = sources[:, *group].contiguous().flatten(1, 2)
            p, total = _softmax(q, k, scratch)
            if packed.requires_grad and images * heads * tokens**2 <= KEPT_SCORES:
                _multiply(p.div_(total), v, targets[group])
                saved += q, k, v, p
            else:  # dividing the result is cheaper, since it is smaller than the scores
                shape = targets[group].shape[:2]
                torch.div(torch.bmm(p, v).unflatten(0, shape), total.unflatten(0, shape), out=targets[group])
                saved += (q, k, v, None) if packed.requires_grad else ()
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        d_packed, saved = grad.new_empty(*grad.shape[:2], 3, *grad.shape[2:]), iter(ctx.saved_tensors)
        sources, targets = grad.transpose(1, 2), d_packed.permute(2, 0, 3, 1, 4)
        scratch = grad.new_empty(0)
        for group in ctx.groups:
            q, k, v, p = itertools.islice(saved, 4)
            p = Tensor.div_(*_softmax(q, k, scratch)) if p is None else p
            d_out, (d_q, d_k, d_v) = sources[group].contiguous().flatten(0, 1), targets[:, *group]
            d_scores = _scores(d_out, v, scratch)
            torch._softmax_backward_data(d_scores, p, -1, p.dtype, grad_input=d_scores)
            _multiply(p.mT, d_out, d_v)
            _multiply(d_scores, k, d_q)
            _multiply(d_scores.mT, q, d_k)
        return d_packed


def by_products(packed: Tensor) -> Tensor:
    """[B, N, 3, H, d] queries, keys and values -> [B, N, H, d]."""
    dispatch.used().add("cpu-attention")
    return _ByProducts.apply(packed)
