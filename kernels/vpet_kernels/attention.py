"""Self-attention over short sequences."""

from torch import Tensor
from torch.nn import functional as F


def attention(qkv: Tensor, heads: int, class_only: bool) -> Tensor:
    """Packed [B, N, 3D] -> [B, N, D], or [B, 1, D] if only the class token asks."""
    packed = qkv.unflatten(-1, (3, heads, -1))  # [B, N, 3, H, d]
    if qkv.is_cuda and not class_only:
        q, k, v = (part.transpose(1, 2) for part in packed.unbind(2))
        out = F.scaled_dot_product_attention(q, k, v)
    else:
        # Plain products: the fused CPU kernel takes 2.5 times as long at these lengths, and cuDNN's has
        # been reported to give NaN gradients for a single query.
        q, k, v = packed.permute(2, 0, 3, 1, 4).contiguous().unbind()
        q = q[:, :, :1] if class_only else q
        out = ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v
    return out.transpose(1, 2).flatten(2)
