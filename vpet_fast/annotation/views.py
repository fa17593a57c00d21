"""Which images each view of the labelling page shows, and the guesses that go with them."""

from functools import cached_property

import numpy as np

from vpet_fast.annotation.background import Snapshot
from vpet_fast.annotation.labels import Labelled
from vpet_fast.annotation.suggestions import copies
from vpet_fast.data.splits import TEST, TRAIN, UNLABELED
from vpet_fast.labeling.guessing import Guesses, guess

EXAMPLES = 256  # of a class, that "more like these" compares with
LEAST_DOUBT = 0.1  # by which another class must lead, for a label to look wrong


class Views:
    """What follows from the labels of one moment. Images are rows of the pool, and classes are numbers.

    Test labels are read only by `score`, and listed by `labelled`.

    Args:
        labels: the labels.
        snapshot: the images that are embedded, or None if there are none yet.
        unreadable: the images that cannot be read.
    """

    def __init__(self, labels: Labelled, snapshot: Snapshot | None, unreadable: frozenset[int]) -> None:
        self.labels, self.snapshot, self.unreadable = labels, snapshot, unreadable
        self._free = labels.free()
        self._free[list(unreadable)] = False
        self._places = snapshot.places if snapshot else np.full(len(self._free), -1)
        self._taught = self._embedded(labels.rows(TRAIN))

    def suggested(self, count: int) -> np.ndarray:
        """The `count` images that are most worth a label; random ones if none is embedded."""
        if not self.snapshot or not self._free[self.snapshot.rows].any():
            return np.flatnonzero(self._free)[:count]
        rows = self.snapshot.rows
        skipped = self._embedded(np.fromiter(self.labels.skipped, int))
        taken = self._places[np.union1d(self._taught, skipped)]
        return rows[self.snapshot.picker.pick(count, taken, ~self._free[rows] | self._copies)]

    def random(self) -> np.ndarray:
        """The unlabelled images in the pool's random order, from the end that suggestions reach last."""
        free = self._free.copy()
        if self.snapshot:  # A copy of a labelled image would be too easy.
            free[self.snapshot.rows] &= ~self._copies
        return np.flatnonzero(free)[::-1]

    def labelled(self, label: int | None) -> np.ndarray:
        """The training images of the class `label`, or of all classes, and then the test images."""
        rows = np.concatenate([self.labels.rows(TRAIN), self.labels.rows(TEST)])
        if label is None:
            return rows[np.argsort(self.labels.labels[rows], kind="stable")]
        return rows[self.labels.labels[rows] == label]

    def by_certainty(self, label: int | None) -> np.ndarray:
        """The unlabelled images with the guess `label`, or any guess, the least certain first."""
        if not self.snapshot or not self._guesses:
            return np.empty(0, int)
        rows, (classes, margin, *_) = self.snapshot.rows, self._guesses
        places = np.flatnonzero(self._free[rows] & (label is None or classes[:, 0] == label))
        return rows[places[np.argsort(margin[places], kind="stable")]]

    def doubtful(self, label: int | None) -> np.ndarray:
        """The images with the `label`, or any, that the other labels speak against, the worst first."""
        if not self._guesses:
            return np.empty(0, int)
        doubt = self._guesses.doubt * (label is None or self.labels.labels[self._taught] == label)
        return self._taught[np.argsort(-doubt, kind="stable")[: (doubt > LEAST_DOUBT).sum()]]

    def similar(self, label: int | None, image: int | None) -> np.ndarray:
        """The unlabelled images, the nearest first to one `image`, or else to those of the class `label`."""
        rows = self._taught[self.labels.labels[self._taught] == label] if image is None else np.array([image])
        examples = self._embedded(rows[self.labels.parts[rows] != TEST])[:EXAMPLES]
        if not self.snapshot or not len(examples):
            return np.empty(0, int)
        likeness = self.snapshot.points.likeness(self._places[examples])
        rows = self.snapshot.rows[np.argsort(-likeness, kind="stable")]
        return rows[self._free[rows] & (rows != image)]

    def guesses(self, row: int) -> list[int]:
        """The likeliest classes of the image at `row`. A labelled one has only a rival that is ahead."""
        if not self._guesses or self._places[row] < 0 or self.labels.parts[row] != TRAIN:
            return []
        if self.labels.labels[row] == UNLABELED:
            return self._guesses.classes[self._places[row]].tolist()
        at = np.searchsorted(self._taught, row)
        return [int(self._guesses.rival[at])] if self._guesses.doubt[at] > LEAST_DOUBT else []

    def mix(self) -> np.ndarray:
        """[classes]: how many unlabelled images are guessed to be of each class."""
        first = (
            self._guesses.classes[self._free[self.snapshot.rows], 0]
            if self.snapshot and self._guesses
            else []
        )
        return np.bincount(np.asarray(first, int), minlength=len(self.labels.classes))

    def score(self) -> tuple[int, int]:
        """How many test images are guessed right, and how many are guessed."""
        rows = self._embedded(self.labels.rows(TEST))
        if not self.snapshot or not self._guesses:
            return 0, 0
        hashes = self.snapshot.contents
        tested, taught = self._places[rows], self._places[self._taught]
        fresh = ~np.isin(hashes[tested], hashes[taught])
        right = self._guesses.classes[tested, 0] == self.labels.labels[rows]
        return int((right & fresh).sum()), int(fresh.sum())

    def _embedded(self, rows: np.ndarray) -> np.ndarray:
        return rows[self._places[rows] >= 0]

    @cached_property
    def _copies(self) -> np.ndarray:
        assert self.snapshot
        return copies(
            self.snapshot.contents, np.flatnonzero(self.labels.labels[self.snapshot.rows] != UNLABELED)
        )

    @cached_property
    def _guesses(self) -> Guesses | None:
        """None until two classes have a label, since a guess among one class says nothing."""
        labels = self.labels.labels[self._taught]
        if not self.snapshot or len(set(labels.tolist())) < 2:
            return None
        return guess(self.snapshot.points.smooth, self._places[self._taught], labels)
