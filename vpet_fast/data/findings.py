"""What the user is told about the pixels of a data set: its value range, and the images that look wrong."""

import numpy as np

from vpet_fast.data.decoding import ValueRange
from vpet_fast.data.decoding.render import BLANK
from vpet_fast.data.decoding.samples import Extent, span
from vpet_fast.data.splits import Splits, some
from vpet_fast.errors import VPetError

_SET_RANGE = "--value-range LOW,HIGH"
_NOTES = {
    "blank": "Blank when laid over white, so the picture is in the alpha channel or is hidden by it",
    "translucent": "No pixel is opaque, or hardly any, so the alpha channel may be a band such as infrared; "
    "laid over white all the same",
    "partial": "Only the first page and its grey or colour bands are read",
}


def pixel_notes(
    splits: Splits, facts: np.ndarray, train: np.ndarray, value_range: ValueRange | None
) -> tuple[str, ...]:
    """Notes on the images of `splits`. Raises VPetError where training or testing would see blanks.

    Args:
        splits: The data set.
        facts: [N] of `survey.FACTS`.
        train: [N] bool, true for the training images.
        value_range: The range that the images are read with.
    """

    def names(rows: np.ndarray | list[int]) -> str:
        return some(splits.relative_names(rows[:3]), total=len(rows))

    blank = np.flatnonzero(facts["blank"] & train)
    if len(blank) > train.sum() / 2:
        raise VPetError(f"{splits.name}: most training images are unusable; each of {names(blank)} {BLANK}")
    notes = [
        f"{text}: {names(rows)}." for flag, text in _NOTES.items() if len(rows := np.flatnonzero(facts[flag]))
    ]

    deep = np.flatnonzero(facts["deep"])
    extents = dict(
        zip(deep.tolist(), map(Extent._make, facts[["low", "median", "high"]][deep].tolist()), strict=True)
    )
    if value_range is not None:
        black, white = value_range
        notes.append(
            f"The value range is {span(value_range)}: these are black and white in images of more than "
            f"8 bits, signed or float ({len(deep):,} here). {_SET_RANGE} sets it."
        )
        dark = black + (white - black) / 15
        lost = [
            row
            for row, e in extents.items()
            if e.is_clipped(value_range) or e.is_flat(value_range) or e.low < e.high <= dark
        ]
        if lost:
            notes.append(f"Nearly all black or all white in this value range: {names(lost)}.")
    elif train[deep].any():
        notes.append("The images have several sample types, and each is read in its type's own value range.")
    elif faint := [row for row, e in extents.items() if e.is_faint(facts[["black", "white"]][row].tolist())]:
        raise VPetError(
            f"{splits.name}: the training images have 8 bits, so they give no value range for "
            f"{names(faint)}, which would be nearly blank; set it with {_SET_RANGE}"
        )
    return tuple(notes)
