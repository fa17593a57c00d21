"""Self-attention over short sequences."""

from torch import Tensor
from torch.nn import functional as F

from vpet_kernels.cpu.attention import by_products
from vpet_kernels.dispatch import HAS_TRITON, allows, may_branch, use_hopper_tiles
from vpet_kernels.linear import Linear, linear

if HAS_TRITON:
    from vpet_kernels.triton.attention import fused

_SHORT = 512  # tokens; a library wastes little on padding longer sequences


def _split(qkv: Tensor, heads: int) -> list[Tensor]:
    """Packed [B, N, 3D] -> queries, keys and values, [B, H, N, d] each."""
    return [part.transpose(1, 2) for part in qkv.unflatten(-1, (3, heads, -1)).unbind(2)]


def reference(qkv: Tensor, heads: int) -> Tensor:
    """`attention` in plain PyTorch."""
    q, k, v = _split(qkv, heads)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def attention(qkv: Tensor, heads: int, class_only: bool = False) -> Tensor:
    """Packed [B, N, 3D] -> [B, N, D], or [B, 1, D] if only the class token's result is needed."""
    if class_only:  # plain products: cuDNN has been reported to give NaN gradients for a single query
        q, k, v = _split(qkv, heads)
        return (((q[:, :, :1] * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)
    if use_hopper_tiles(qkv) and qkv.shape[1] <= _SHORT and qkv.shape[2] // (3 * heads) in (16, 32, 64):
        return fused(qkv, heads)
    if may_branch(qkv) and allows("cpu-attention"):
        return by_products(qkv.unflatten(-1, (3, heads, -1))).flatten(2)
    return reference(qkv, heads)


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
