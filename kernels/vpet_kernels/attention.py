"""Self-attention over short sequences."""

from torch import Tensor
from torch.nn import functional as F

from vpet_kernels.cpu.attention import by_products
from vpet_kernels.dispatch import allows, may_branch
from vpet_kernels.linear import Linear, linear


def attention(qkv: Tensor, heads: int, class_only: bool) -> Tensor:
    """Packed [B, N, 3D] -> [B, N, D], or [B, 1, D] if only the class token's result is needed."""
    packed = qkv.unflatten(-1, (3, heads, -1))  # [B, N, 3, H, d]
    if may_branch(qkv) and not class_only and allows("cpu-attention"):
        return by_products(packed).flatten(2)
    q, k, v = (part.transpose(1, 2) for part in packed.unbind(2))
    if class_only:  # plain products: cuDNN has been reported to give NaN gradients for a single query
        out = ((q[:, :, :1] * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v
    else:
        out = F.scaled_dot_product_attention(q, k, v)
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
