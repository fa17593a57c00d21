"""Linear layers for inference in 8-bit integers, which an x86 CPU multiplies at twice the rate of floats.

Weights have a scale for each output. Inputs become bytes without a cast from floats, which is slow: just
above 2^23 a float32 is a whole number, and its low byte is that number less 2^23.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from vpet_kernels import dispatch
from vpet_kernels.cpu.packed import IntegerWeight, Packed
from vpet_kernels.cpu.rounding import Activation

_WHOLE = 2.0**23
_PER_DEVIATION = 30.0  # codes to one standard deviation of a Gaussian input, so it is clipped at 4.2
_GELU_ZERO = 16  # the code of 0, which leaves room for the few negative values
_GELU_LEAST = -0.171
_FITTING, _HEADROOM = 0.9, 1.2  # bytes span this quantile of the first rows' largest values, times this
_COARSEST = 10 / 240  # beyond this step, the many small values would lose too much
_HIDDEN_VALUES = 2**20  # floats at once, which stay in cache


def is_supported() -> bool:
    """True if this CPU has vector instructions for products of bytes."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


def _low_bytes(x: Tensor) -> Tensor:
    return x.view(torch.int32).to(torch.uint8)


class _Quantized(Packed):
    """A layer that keeps only its weight's codes, and has no backward pass."""

    def __init__(self, weight: Tensor) -> None:
        # Without VNNI, pairs of products are summed in 16 bits, which 2 x 255 x 64 just fits.
        self.codes = IntegerWeight(weight, 127 if torch.cpu._is_vnni_supported() else 64)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.forward(x.contiguous(), bias)


class StandardInput(_Quantized):
    """A layer whose float32 inputs are close to standard Gaussians. One scale suits them all, so oneDNN can
    add the bias and apply the GELU as it writes the product, in `dtype`."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__(weight)
        self.dtype, self.zero = dtype, torch.full(weight.shape[1:], _WHOLE + 128)
        self.step = 0.0  # of the codes of an MLP's hidden layer

    def _encode(self, x: Tensor) -> tuple[Tensor, float, int]:
        dispatch.used().add("cpu-int8")
        codes = _low_bytes(torch.add(self.zero, x, alpha=_PER_DEVIATION).clamp_(_WHOLE, _WHOLE + 255))
        return codes, 1 / _PER_DEVIATION, 128

    def forward(self, x: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
        return self.codes.multiply(*self._encode(x), self.dtype, bias, activation)

    def mlp(
        self,
        x: Tensor,
        bias: Tensor | None,
        activation: Activation,
        second: "AnyInput",
        last_bias: Tensor | None,
    ) -> Tensor:
        """second(activation(self(x))) for [M, D] inputs.

        oneDNN writes a GELU's output straight to bytes of one step, which the first call chooses. A row that
        overflows them is done again with a scale of its own, so a poor choice costs time but clips nothing.
        """

        def by_row_scales(x: Tensor) -> Tensor:
            parts = x.split(max(1, _HIDDEN_VALUES // len(self.codes.steps)))
            hidden = (
                self.forward(p, bias, "gelu") if activation is F.gelu else activation(self(p, bias))
                for p in parts
            )
            return torch.cat([second.forward(part, last_bias) for part in hidden])

        if activation is F.gelu and not self.step:
            largest = self.forward(x, bias, "gelu").amax(1).quantile(_FITTING).item()
            self.step = max(_HEADROOM * largest, 1.0) / 240
        if not 0 < self.step < _COARSEST:
            return by_row_scales(x)
        into = self.step, math.ceil(-_GELU_LEAST / self.step)
        hidden = self.codes.multiply(*self._encode(x), torch.uint8, bias, "gelu", into)
        y = second.codes.multiply(hidden, *into, torch.float32, last_bias)
        rows = (hidden.amax(1) == 255).nonzero()[:, 0]
        return y.index_copy_(0, rows, by_row_scales(x[rows])) if len(rows) else y


class AnyInput(_Quantized):
    """A layer that finds a scale for each row of its input. It gives float32, and may overwrite its input.

    After a GELU, hardly a value is negative, so nearly all the codes go to the positive ones.
    """

    def __init__(self, weight: Tensor, after_gelu: bool = False) -> None:
        super().__init__(weight)
        self.after_gelu, self.zero_code = after_gelu, _GELU_ZERO if after_gelu else 128
        self.zero = torch.full(weight.shape[1:], _WHOLE + self.zero_code)

    def forward(self, x: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
        assert activation == "none"
        # Positive floats are ordered as their bits are, and integers compare faster.
        bits = (x if self.after_gelu else x.abs()).view(torch.int32 if x.itemsize == 4 else torch.int16)
        x, largest = x.float(), bits.amax(-1, keepdim=True).view(x.dtype).float()
        levels = 255 - self.zero_code
        largest.clamp_(min=-_GELU_LEAST * levels / _GELU_ZERO if self.after_gelu else 1e-30)
        codes = _low_bytes(torch.addcmul(self.zero, x, torch.div(levels, largest), out=x))
        y = self.codes.multiply(codes, 1 / levels, self.zero_code, torch.float32)
        return y.mul_(largest) if bias is None else torch.addcmul(bias, y, largest, out=y)
