"""The changes made to a label file, from which labels are restored when an older copy is saved over it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from vpet_fast.atomic import replacing


class Entry(NamedTuple):
    """What a row of a label file says of its image."""

    label: str  # empty if it has none
    part: int  # TRAIN, VALIDATION or TEST


Entries = dict[str, Entry]  # by the image's path
Change = dict[str, Entry | None]  # None removes the image's row


class Step(NamedTuple):
    """One change to the file."""

    change: Change
    ours: bool  # false if another program made it


class History:
    """The `steps` that lead from an empty label file to its present rows.

    A spreadsheet saves the rows that it read when it opened the file, with its user's edits. The past version
    that such a file is nearest to tells those edits from the labels that are merely missing.
    """

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps

    @classmethod
    def parse(cls, text: bytes) -> Self:
        """The history in `text`, up to any line that is damaged or was cut short."""
        steps = []
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            for change, ours in map(json.loads, text.splitlines()):
                steps.append(Step({path: _entry(cells) for path, cells in change.items()}, bool(ours)))
        return cls(steps)

    def save(self, file: Path) -> None:
        """Replaces `file` by this history, one step a line."""
        with replacing(file) as scratch:
            _write(scratch, "w", self.steps)

    def append(self, file: Path, step: Step) -> None:
        """Adds a `step`, here and to the `file` that holds the earlier ones."""
        _write(file, "a", [step])
        self.steps.append(step)

    def merge(self, found: Entries) -> Change:
        """Takes in the rows `found` in the file, and returns those of our changes that they lack."""
        count, base = self._nearest(found)
        # A row that we wrote at some later time is no edit, and gives way to any that we wrote after it.
        own = {row for change, ours in self.steps[count:] if ours for row in change.items()}
        edits = {path: found.get(path) for path in base | found if base.get(path) != found.get(path)}
        edits = dict(row for row in edits.items() if row not in own)
        later = [
            Step({path: entry for path, entry in change.items() if path not in edits}, True)
            for change, ours in self.steps[count:]
            if ours
        ]
        self.steps = [step for step in (*self.steps[:count], Step(edits, False), *later) if step.change]
        newest = {path: entry for change, _ in later for path, entry in change.items()}
        return {path: entry for path, entry in newest.items() if entry != found.get(path)}

    def _nearest(self, found: Entries) -> tuple[int, Entries]:
        """The number of steps to the version that differs from `found` in the fewest rows, and that version.

        Of equals it is the earliest, which loses no label.
        """
        rows: Change = {}
        distances = [len(found)]
        for change, _ in self.steps:
            wrong = sum((e != found.get(p)) - (rows.get(p) != found.get(p)) for p, e in change.items())
            distances.append(distances[-1] + wrong)
            rows |= change
        count = distances.index(min(distances))
        return count, changed({}, {p: e for change, _ in self.steps[:count] for p, e in change.items()})


def changed(entries: Entries, change: Mapping[str, Entry | None]) -> Entries:
    """A copy of `entries` with the `change` made."""
    return {path: entry for path, entry in {**entries, **change}.items() if entry}


def _entry(cells: list | None) -> Entry | None:
    if cells is None:
        return None
    label, part = cells
    return Entry(str(label), range(3).index(part))


def _write(file: Path, mode: str, steps: list[Step]) -> None:
    with file.open(mode, encoding="ascii") as stream:
        stream.writelines(f"{json.dumps(step)}\n" for step in steps)
        stream.flush()
        os.fsync(stream.fileno())
