"""Work on a pool in blocks, so that no [N, C] array is ever whole in memory."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ROWS = 2**14  # in a block of images
VALUES = 2**26  # in a block of classes

Rows = Callable[[slice], Tensor]  # gives these rows of an [N, ...] array, as float32 on the device


def row_blocks(count: int) -> Iterator[slice]:
    """Slices that cover `count` rows."""
    return (slice(start, start + ROWS) for start in range(0, count, ROWS))


def reader(array: np.ndarray, device: torch.device) -> Rows:
    """Reads rows of `array`, which may be memory-mapped."""
    return lambda rows: torch.tensor(array[rows], device=device).float()


class Top(NamedTuple):
    """Each image's K best classes, the best first, with their scores or probabilities: [N, K] each."""

    values: Tensor
    classes: Tensor

    @classmethod
    def by_rows(cls, scores: Rows, count: int, k: int) -> "Top":
        """The best of [count, C] scores, which `scores` gives a block of rows at a time."""
        parts = [block.topk(min(k, block.shape[1])) for block in map(scores, row_blocks(count))]
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @classmethod
    def by_classes(cls, scores: Callable[[slice], Tensor], count: int, classes: int, k: int) -> "Top":
        """The best of [count, classes] scores, which `scores` gives a block of columns at a time."""
        step, top = max(1, VALUES // count), None
        for first in range(0, classes, step):
            block = scores(slice(first, min(first + step, classes)))
            values, place = block.topk(min(k, block.shape[1]))
            place += first
            if top:
                values, place = torch.cat([top.values, values], 1), torch.cat([top.classes, place], 1)
                values, order = values.topk(min(k, values.shape[1]))
                place = place.gather(1, order)
            top = cls(values, place)
        assert top
        return top

    def shifted(self, offsets: Tensor) -> "Top":
        """These scores with each class's offset added, in their new order."""
        values, order = (self.values + offsets[self.classes]).sort(descending=True)
        return Top(values, self.classes.gather(1, order))

    def softmax(self) -> "Top":
        return Top(self.values.softmax(1), self.classes)

    def dense(self, rows: slice, columns: slice) -> Tensor:
        """A block of the [N, C] array that has these values and otherwise zeros."""
        place, width = self.classes[rows] - columns.start, columns.stop - columns.start
        values = self.values[rows] * ((place >= 0) & (place < width))
        return values.new_zeros(len(values), width).scatter_add_(1, place.clamp(0, width - 1), values)

    def mix(self, classes: int) -> Tensor:
        """Each class's share of these probabilities, [classes]."""
        totals = self.values.new_zeros(classes).index_add_(0, self.classes.flatten(), self.values.flatten())
        return totals / len(self.values)
