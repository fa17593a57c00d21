"""Samples of more than 8 bits, signed or float ("deep" samples), and how a value range makes them 8-bit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from .color import deep_to_srgb, to_srgb

ValueRange = tuple[float, float]  # the sample values that become black and white
Box = tuple[int, int, int, int]  # left, top, right, bottom
_MEASURED = 1 << 16  # about this many pixels of an image are enough to tell its extent
_STRAY_SHARE = 0.002  # at either end of an image's values, this share may be hot or dead pixels


class Extent(NamedTuple):
    """Where an image's values lie, apart from stray pixels and fill values."""

    low: float
    median: float
    high: float

    def is_clipped(self, value_range: ValueRange) -> bool:
        """True if the image has detail, but most or all of it lies outside `value_range`."""
        black, white = value_range
        outside = self.high <= black or self.low >= white or self.median > white + (white - black)
        return self.low < self.high and outside

    def is_flat(self, value_range: ValueRange) -> bool:
        """True if the image has detail, but `value_range` turns all of it into one shade."""
        return 0 < self.high - self.low <= (value_range[1] - value_range[0]) / 255

    def fills(self, white: float) -> bool:
        """True if the values lie between 0 and `white`, and span over half of that."""
        return self.low >= 0 and self.high <= white and self.high - self.low > white / 2

    def is_faint(self, own_range: ValueRange) -> bool:
        """True if a file whose `own_range` is 16 bits may hold fewer: it uses 14 at most, or a narrow band.

        An image that is nearly black at every depth, or nearly white at 16 bits, leaves no such doubt.
        """
        if own_range[1] != 65535 or self.high < 2**5 or self.low >= 2**16 - 2**12:
            return False
        return self.low < self.high and (self.high < 2**14 or self.high - self.low < 2**12)


@dataclass(frozen=True)
class Samples:
    """A decoded image as an array, with what its file says about the meaning of the values."""

    color: np.ndarray  # [H, W, 1 or 3], or [H, W, 4] for CMYK
    own_range: ValueRange | None  # the range of the file or its sample type, used where none is given
    alpha: np.ndarray | None = None  # [H, W]
    premultiplied: bool = False
    white_is_zero: bool = False
    rescaled: Callable[[], "Image.Image | Samples"] | None = (
        None  # how Pillow applies `own_range`, if it does
    )

    @classmethod
    def of(cls, array: np.ndarray, own_range: ValueRange | None) -> "Samples":
        """From an `array` [H, W] or [H, W, C] in which a second or fourth channel is alpha."""
        array = np.atleast_3d(array)
        if array.shape[2] in (2, 4):
            return cls(array[..., :-1], own_range, array[..., -1])
        return cls(array, own_range)

    @property
    def size(self) -> tuple[int, int]:
        return self.color.shape[1], self.color.shape[0]

    @property
    def mode(self) -> str:
        """Pillow's name for these colour channels."""
        return {1: "L", 3: "RGB", 4: "CMYK"}[self.color.shape[2]]

    @property
    def is_deep(self) -> bool:
        return self.color.dtype != np.uint8

    def check_finite(self) -> None:
        """Refuses NaN and infinity, which have no shade."""
        if self.color.dtype.kind == "f" and not np.isfinite([self.color.min(), self.color.max()]).all():
            found = "NaN" if np.isnan(self.color.min()) else "infinite"
            raise ValueError(f"has {found} values; replace them with numbers")

    def resolve(self, value_range: ValueRange | None) -> ValueRange:
        """The range to apply: `value_range`, or else the image's own if that holds all its values."""
        self.check_finite()
        if not self.is_deep:
            return self.own_range or (0, 255)
        if value_range is not None:
            return value_range
        low, high = self.color.min(), self.color.max()
        if self.own_range is None:
            cause = f"{self.color.dtype} values"
        elif low < self.own_range[0]:
            cause = "negative values"
        elif high > self.own_range[1]:
            cause = f"values outside {span(self.own_range)}"
        else:
            return self.own_range
        raise ValueError(f"has {cause} ({span((low, high))}), so it needs a value range")

    def extent(self) -> Extent:
        """Measured on evenly spread pixels. Only values far from the bulk of the image are left out."""
        step = max(1, int((self.color[..., 0].size / _MEASURED) ** 0.5))
        values = np.sort(self.color[::step, ::step], axis=None).astype(np.float64)
        median = values[len(values) // 2]
        # A fill value, such as 0 around a thermal image or -9999, is an extreme that may be common.
        inner = values[(values > values[0]) & (values < values[-1])]
        if len(inner) >= len(values) / 4:
            values = _near(values, inner, reach=8)
        values = _near(values, values, reach=0.5)
        return Extent(float(values[0]), float(median), float(values[-1]))

    def crop(self, box: Box, value_range: ValueRange, profile: bytes | None) -> Image.Image:
        """The part in `box` as an 8-bit image, after `value_range` and then the ICC `profile`."""
        part = np.s_[box[1] : box[3], box[0] : box[2]]
        mode = self.mode
        transform = to_srgb(profile, mode) if profile else None
        precise = transform is not None and mode != "CMYK"
        color = quantize(self.color[part], value_range, np.uint16 if precise else np.uint8)
        if self.white_is_zero:
            color = ~color
        if precise and profile:
            color, mode, transform = deep_to_srgb(color, profile), "RGB", None
        image = Image.frombytes(mode, color.shape[1::-1], color.tobytes())
        if transform:
            image = transform(image)
        if self.alpha is None:
            return image
        alpha = Image.fromarray(quantize(self.alpha[part], self._alpha_range(value_range), np.uint8))
        return Image.merge("RGBa" if self.premultiplied else "RGBA", [*image.convert("RGB").split(), alpha])

    def _alpha_range(self, value_range: ValueRange) -> ValueRange:
        """Alpha spans its type's range, unless it has the scale of the colours, such as 12 bits in 16."""
        assert self.alpha is not None
        own = type_range(self.alpha.dtype) if self.alpha.dtype == np.uint8 else self.own_range
        peak, white = self._alpha_peak, value_range[1]
        if own is None or peak > own[1] or (self.alpha.dtype != np.uint8 and peak <= white < own[1]):
            return 0, max(white, peak, 1)
        return own

    @cached_property
    def _alpha_peak(self) -> float:
        return 0.0 if self.alpha is None else float(self.alpha.max())


def type_range(dtype: np.dtype) -> ValueRange:
    """The range of a file with samples of `dtype` that states no other."""
    if dtype.kind == "f":
        return 0, 1
    if dtype.itemsize == 1:
        return (-128, 127) if dtype.kind == "i" else (0, 255)
    return 0, 65535


def quantize(values: np.ndarray, value_range: ValueRange, dtype: type[np.uint8 | np.uint16]) -> np.ndarray:
    """`values` with `value_range` spread over all of `dtype`, and those outside it clipped."""
    (low, high), top = value_range, np.iinfo(dtype).max
    if values.dtype.kind == "f" or high - low < top:
        exact = np.result_type(values, np.float32) if value_range == (0, 1) else np.float64
        scaled = np.rint((values.astype(exact) - low) * (top / (high - low)))
    elif values.dtype.kind == "u" and low == 0 and (bits := np.log2(high + 1)).is_integer():
        scaled = values >> (int(bits) - np.iinfo(dtype).bits)  # the same as below, but faster
    else:  # each level takes an equal share of the integers, so 16 bits give their high byte
        scaled = (values.astype(np.float64) - low) * (top + 1) / (high - low + 1)
    return scaled.clip(0, top).astype(dtype)


def span(value_range: ValueRange) -> str:
    """`value_range` as a message shows it."""
    return " to ".join(f"{float(value):.7g}" for value in value_range)


def _near(values: np.ndarray, bulk: np.ndarray, reach: float) -> np.ndarray:
    """Those of the `values` within `reach` times its width of the sorted `bulk`, its strays aside."""
    strays = int(len(bulk) * _STRAY_SHARE) + (len(bulk) >= 64)
    low, high = bulk[strays], bulk[-1 - strays]
    margin = reach * (high - low)
    return values[(values >= low - margin) & (values <= high + margin)] if margin else values
