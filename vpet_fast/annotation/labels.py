"""The labels of a pool, and the changes that a user can make to them."""

import itertools
import threading
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vpet_fast.annotation.history import Change, Entries, Entry, changed
from vpet_fast.annotation.label_file import LabelFile
from vpet_fast.annotation.pool import Pool
from vpet_fast.data.sources.label_tables import parse_row
from vpet_fast.data.sources.listing import class_names
from vpet_fast.data.splits import TEST, TRAIN, UNLABELED
from vpet_fast.errors import VPetError

MAX_NAME = 200  # characters


class Labelled(NamedTuple):
    """The labels at one moment."""

    classes: tuple[str, ...]  # in the order in which they appeared
    labels: np.ndarray  # [N]: an index of `classes`, or UNLABELED
    parts: np.ndarray  # [N]: TRAIN, VALIDATION or TEST
    skipped: frozenset[int]

    def rows(self, part: int) -> np.ndarray:
        """The images of that `part` that have a label."""
        return np.flatnonzero((self.parts == part) & (self.labels != UNLABELED))

    def free(self) -> np.ndarray:
        """[N] bool: true for an image that is still to be offered."""
        free = (self.parts == TRAIN) & (self.labels == UNLABELED)
        free[list(self.skipped)] = False
        return free

    def name(self, row: int) -> str:
        """The label of the image at `row`; empty if it has none."""
        return "" if self.labels[row] == UNLABELED else self.classes[self.labels[row]]


class _Action(NamedTuple):
    """What it takes to undo something."""

    before: Change
    after: Change
    added: tuple[str, ...] = ()  # classes
    removed: tuple[tuple[int, str], ...] = ()  # classes, with their places
    skipped: frozenset[int] = frozenset()


class Labels:
    """Keeps a pool's labels in a label file. Each action returns a number by which it can be undone.

    Args:
        pool: the images. A label that they have from a folder or another table cannot be changed here.
        file: where labels are saved.
        classes: the names of classes to offer, even if no image has them.
    """

    def __init__(self, pool: Pool, file: LabelFile, classes: Iterable[str] = ()) -> None:
        self.pool, self.file = pool, file
        self.keys = [file.key(entry.path) for entry in pool.entries]
        self._rows = {key: row for row, key in enumerate(self.keys)}
        self._fixed = {
            key: Entry(e.label, e.part) for key, e in zip(self.keys, pool.entries, strict=True) if e.label
        }
        self._parts = np.array([entry.part for entry in pool.entries])
        self._classes = list(
            dict.fromkeys([*map(_clean, classes), *sorted({e.label for e in self._fixed.values()})])
        )
        self._skipped: frozenset[int] = frozenset()
        self._actions: dict[int, _Action] = {}
        self._numbers, self._lock = itertools.count(1), threading.RLock()
        self._last: tuple[Entries, Labelled] | None = None

    def now(self) -> Labelled:
        """The present labels, with whatever others have written to the file."""
        with self._lock:
            self.file.update()
            if self._last is None or self._last[0] is not self.file.entries:
                self._last = self.file.entries, self._labelled(self.file.entries)
            return self._last[1]

    def give(self, labels: Mapping[int, str], seen: Mapping[int, str], test: bool = False) -> int:
        """Labels images. Raises VPetError, and saves nothing, if one has got another label meanwhile.

        Args:
            labels: the class of each row, which may be a new one. An empty name takes the label away.
            seen: the label that the user saw on each row.
            test: whether images that had no label become test images.
        """
        wanted = {
            row: _clean(name) if name and name not in self._classes else name for row, name in labels.items()
        }

        def decide(entries: Entries) -> Change:
            now, change = self._labelled(entries), Change()
            for row, name in wanted.items():
                key, has = self.keys[row], now.name(row)
                if has == name:
                    continue
                if has != seen[row]:
                    state = f"has been labelled {has!r}" if has else "has lost its label"
                    raise VPetError(f"{key} {state} elsewhere meanwhile, so nothing was changed")
                part = int(now.parts[row]) if has else TEST if test else TRAIN
                change[key] = Entry(name, part if name else TRAIN)
            return change

        return self._act(decide)

    def rename(self, old: str, new: str) -> int:
        """Gives the class `old` the name `new`. If that is another class, the two are merged."""

        def decide(entries: Entries) -> Change:
            if old not in self._labelled(entries).classes:
                raise VPetError(f"there is no class {old!r} any more")
            rows = entries | self._fixed
            return {key: e._replace(label=new) for key, e in rows.items() if _composed(e.label) == old != new}

        with self._lock:
            new = new if new in self._classes else _clean(new)
            return self._act(decide, old, new)

    def add(self, name: str) -> int:
        """Offers a class of that `name`. It is saved with its first label."""
        return self._act(lambda entries: {}, new=_clean(name))

    def skip(self, rows: Iterable[int]) -> int:
        """Stops offering the images at `rows`, until the next start."""
        with self._lock:
            skipped = frozenset(rows) - self._skipped
            self._skipped |= skipped
            return self._record(_Action({}, {}, skipped=skipped))

    def undo(self, number: int) -> None:
        """Takes back the action with that `number`, for the images whose label has not changed since."""
        with self._lock:
            if (action := self._actions.get(number)) is None:
                raise VPetError("that has been undone already")
            self.file.update(
                lambda now: {k: e for k, e in action.before.items() if now.get(k) == action.after[k]}
            )
            used = {entry.label for entry in (self.file.entries | self._fixed).values()}
            self._classes = [name for name in self._classes if name in used or name not in action.added]
            for place, name in action.removed:
                self._classes[place:place] = [name] * (name not in self._classes)
            self._skipped, self._last = self._skipped - action.skipped, None
            del self._actions[number]

    def _act(
        self, decide: Callable[[Entries], Change], old: str | None = None, new: str | None = None
    ) -> int:
        """Saves a change if a sweep can read the result. The class `new` takes the place of `old`."""
        after, classes = Change(), list[str]()

        def checked(entries: Entries) -> Change:
            nonlocal after, classes
            after, classes = decide(entries), [*self._classes]
            if key := next((key for key in after if key in self._fixed), None):
                where = "its folder or another table" if self.pool.tables else "its folder"
                raise VPetError(f"{key} is {self._fixed[key].label!r} by {where}; change that there")
            given = {e.label for e in after.values() if e and e.label} | ({new} if new else set())
            used = {entry.label for entry in (changed(entries, after) | self._fixed).values() if entry.label}
            if marks := given - class_names(self.file.path, used | given).keys():
                raise VPetError(f'{marks.pop()!r} means "no label" in a table; choose another name')
            return after

        with self._lock:
            classes = [*self._classes]
            before = self.file.update(checked)
            names = [
                new if name == old else name
                for name in classes
                if name != old or new not in {*classes} - {old}
            ]
            given = [entry.label for entry in after.values() if entry]
            self._classes = list(dict.fromkeys(filter(None, [*names, new, *given])))
            added = tuple(name for name in self._classes if name not in classes)
            removed = tuple((place, name) for place, name in enumerate(classes) if name not in self._classes)
            return self._record(_Action(before, after, added, removed))

    def _record(self, action: _Action) -> int:
        number, self._last = next(self._numbers), None
        self._actions[number] = action
        return number

    def _labelled(self, entries: Entries) -> Labelled:
        """What the file's `entries` make of the pool. Classes that are new in them join the list."""
        given = self._fixed | {
            key: entry for key, entry in entries.items() if entry.label or entry.part != TRAIN
        }
        names = class_names(self.file.path, {entry.label for entry in given.values() if entry.label})
        found = (names[entry.label] for entry in given.values() if entry.label in names)
        self._classes = list(dict.fromkeys([*self._classes, *found]))
        numbers = {name: number for number, name in enumerate(self._classes)}
        labels, parts = np.full(len(self.keys), UNLABELED), self._parts.copy()
        for key, (label, part) in given.items():
            if (row := self._rows.get(key)) is not None and (label in names or not label):
                labels[row], parts[row] = numbers[names[label]] if label else UNLABELED, part
        return Labelled(tuple(self._classes), labels, parts, self._skipped)


def split_names(classes: str | Sequence[str] | None) -> list[str]:
    """The names in `classes`, which may be one text with commas."""
    return [
        name for name in (classes.split(",") if isinstance(classes, str) else classes or ()) if name.strip()
    ]


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _clean(name: str) -> str:
    """A typed class `name` as a table gives it back."""
    clean = _composed(" ".join(name.split()))
    if not 0 < len(clean) <= MAX_NAME or any(unicodedata.category(c) in ("Cc", "Cs") for c in clean):
        raise VPetError(f"a class needs a name of 1 to {MAX_NAME} characters, without control characters")
    try:
        plain = parse_row("", "image", clean, None).label == clean
    except ValueError:
        plain = False
    if not plain:
        raise VPetError(f"{clean!r} would be read as a list of labels; choose another name")
    return clean
