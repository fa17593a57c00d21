"""Self-attention over short sequences."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from vpet_kernels.dispatch import may_branch
from vpet_kernels.linear import Linear, linear

# Scores grow with the square of the tokens. Beyond this many, a CPU's backward pass makes them again.
KEPT_SCORES = 2**27


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=q.shape[-1] ** -0.5)


class _ByProducts(torch.autograd.Function):
    """[B, N, 3, H, d] -> [B, H, N, d] on a CPU, whose fused kernel takes 2.5 times as long."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor) -> Tensor:
        q, k, v = packed.permute(2, 0, 3, 1, 4).contiguous().flatten(1, 2)
        # Subtracting each row's largest score is a third of a softmax, and few heads need it.
        p = _scores(q, k).exp_()
        total = p.sum(-1, keepdim=True)
        p.div_(total)
        # A total within this limit has not overflowed, and is too large to miss any terms that vanished.
        kind = torch.finfo(p.dtype)
        limit = math.log(kind.eps / kind.tiny / p.shape[-1])
        if not (size := total.log_().abs_()).max().item() < limit:
            extreme = ~(size < limit).all(1)[:, 0]
            p[extreme] = _scores(q[extreme], k[extreme]).softmax(-1)
        ctx.save_for_backward(q, k, v, p)
        return (p @ v).unflatten(0, (len(packed), -1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        q, k, v, p = ctx.saved_tensors
        flat = grad.flatten(0, 1)
        d_scores = torch._softmax_backward_data(_scores(flat, v), p, -1, p.dtype)
        d_packed = grad.new_empty(len(grad), grad.shape[2], 3, grad.shape[1], grad.shape[3])
        for part, (left, right) in zip(
            d_packed.permute(2, 0, 3, 1, 4), ((d_scores, k), (d_scores.mT, q), (p.mT, flat)), strict=True
        ):
            part.copy_((left @ right).view(grad.shape))
        return d_packed


def attention(qkv: Tensor, heads: int, class_only: bool) -> Tensor:
    """Packed [B, N, 3D] -> [B, N, D], or [B, 1, D] if only the class token asks."""
    packed = qkv.unflatten(-1, (3, heads, -1))  # [B, N, 3, H, d]
    q, k, v = (part.transpose(1, 2) for part in packed.unbind(2))
    if class_only:  # plain products: cuDNN has been reported to give NaN gradients for a single query
        out = ((q[:, :, :1] * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v
    elif not may_branch(qkv):
        out = F.scaled_dot_product_attention(q, k, v)
    elif len(qkv) * heads * qkv.shape[1] ** 2 <= KEPT_SCORES:
        out = _ByProducts.apply(packed)
    else:
        out = torch.cat([checkpoint(_ByProducts.apply, one, use_reentrant=False) for one in packed.split(1)])
    return out.transpose(1, 2).flatten(2)


def class_attention(x: Tensor, qkv: Linear, heads: int) -> Tensor:
    """[T, B, N, D] -> the class token's attention, [T, B, 1, D], without making any key or value.

    A score q . (K x + b) is (K^T q) . x, less a constant, and the mix of V x + b is V (the mix of x) + b.
    """
    own = linear(x[:, :, 0], qkv)  # [T, B, 3D]
    _, keys, values = qkv.weight.view(-1, 3, heads, x.shape[-1] // heads, x.shape[-1]).unbind(1)
    q = own.unflatten(-1, (3, heads, -1))[:, :, 0].transpose(1, 2)  # [T, H, B, d]
    probes = ((q * q.shape[-1] ** -0.5) @ keys).transpose(1, 2)  # [T, B, H, D]
    mixed = (probes @ x.mT).softmax(-1) @ x
    out = (mixed.transpose(1, 2) @ values.mT).transpose(1, 2).flatten(2)
    return (out if qkv.bias is None else out + qkv.bias[..., None, -x.shape[-1] :])[:, :, None]
