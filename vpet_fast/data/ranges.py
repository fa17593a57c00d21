"""Choosing the one value range of a data set with samples of more than 8 bits, signed or float."""

import math

import numpy as np

from vpet_fast.data.decoding import ValueRange
from vpet_fast.data.decoding.samples import span
from vpet_fast.data.splits import Splits
from vpet_fast.errors import VPetError

_ODD_IMAGES = 5  # so many images, or 5% if that is more, may differ from the rest without moving the range
_DEPTHS = [(0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)]  # what cameras and scanners give
_OVERSHOOT = 1 / 16  # resampling and calibration leave floats a little outside their range


def choose_range(splits: Splits, facts: np.ndarray, train: np.ndarray) -> ValueRange | None:
    """The range for the deep images of `splits` in the mask `train`, from all the images' `facts`.

    None if there are none, or if they are of several types that each fill their own range.
    Raises VPetError if no range suits all of the common types.
    """
    rows = np.flatnonzero(train & facts["deep"])
    if not len(facts := facts[rows]):
        return None
    owns, kinds, counts = np.unique(
        np.column_stack([facts["black"], facts["white"]]), axis=0, return_inverse=True, return_counts=True
    )
    ranges = [(int(black), int(white)) for black, white in owns]
    fitted = [_fit(facts[kinds == kind], own) for kind, own in enumerate(ranges)]
    if len(ranges) > 1 and fitted == ranges:
        return None
    common = sorted(np.flatnonzero(counts > _odd(len(facts))), key=lambda kind: np.ptp(fitted[kind]))
    ends = [common[0], common[-1]] if common else []
    if ends and np.ptp(fitted[ends[1]]) > 8 * np.ptp(fitted[ends[0]]):
        first, second = (
            f"{splits.relative_names(rows[kinds == kind][:1])[0]} need {span(fitted[kind])}" for kind in ends
        )
        raise VPetError(
            f"{splits.name} has no one value range: files like {first}, and files like {second}; "
            "save them on one scale, or choose with --value-range LOW,HIGH"
        )
    return _fit(facts, ranges[counts.argmax()])


def fit_range(low: float, high: float, own: ValueRange, integer: bool) -> ValueRange:
    """A round range that holds `low` to `high`, so that small changes to those leave it as it is.

    It is the files' `own` range or a usual bit depth, if the values fill enough of it. Otherwise its ends are
    multiples of a power of two that is an eighth to a quarter of its width. `integer` is the sample type.
    """
    for (black, white), least in [(own, 1 / 4), *((depth, 1 / 3) for depth in _DEPTHS)]:
        slack = 0 if integer else _OVERSHOOT * (white - black)
        filled = high - low > least * (white - black) or high == low
        if filled and black - slack <= low and high <= white + slack:
            return black, white
    step = 2.0 ** (math.floor(math.log2(high - low or abs(high))) - 2)
    if integer:
        step = max(int(step), 1)
        return int(low // step * step), int((high // step + 1) * step - (step > 1 or high > low))
    return math.floor(low / step) * step, math.ceil(high / step + (high == low)) * step


def _fit(facts: np.ndarray, own: ValueRange) -> ValueRange:
    """`fit_range` of these images, apart from the darkest and the brightest few."""
    odd = _odd(len(facts))
    low, high = np.sort(facts["low"])[odd], np.sort(facts["high"])[-1 - odd]
    return fit_range(float(low), float(high), own, bool(facts["integer"].mean() > 0.5))


def _odd(count: int) -> int:
    return min(max(_ODD_IMAGES, count // 20), count // 4)
