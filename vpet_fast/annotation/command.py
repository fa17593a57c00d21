"""The sweep that trains on a page's labels."""

import shlex
from pathlib import Path

from vpet_fast.annotation.labels import Labelled
from vpet_fast.annotation.pool import Pool
from vpet_fast.data.sources import own
from vpet_fast.data.sources.label_tables import OWN_HEADER, Columns
from vpet_fast.data.sources.listing import class_names
from vpet_fast.data.splits import TEST, TRAIN, UNLABELED, some
from vpet_fast.errors import VPetError


def sweep_command(
    dataset: Path, pool: Pool, labels: Labelled, columns: Columns, options: dict[str, object]
) -> str:
    """A shell command that trains on exactly these labels. Raises VPetError if no sweep could yet.

    Args:
        dataset: the folder or the table that the sweep is to read.
        pool: the images.
        labels: their labels.
        columns: the columns that the user named.
        options: the command's further options, by name. Those that are None are left out.
    """
    trained, tested = ({labels.name(row) for row in labels.rows(part)} for part in (TRAIN, TEST))
    if len(trained) < 2:
        raise VPetError("A sweep needs labelled images of at least 2 classes.")
    if unknown := sorted(tested - trained):
        raise VPetError(
            f"Only checked images have the class {some([*map(repr, unknown)])}: label one more of each."
        )
    if dataset.is_dir() and not any(columns) and not _reads_alike(dataset, pool, labels):
        columns = Columns(label=OWN_HEADER[1])  # Naming a column makes the table overrule the folders.
    if ((labels.parts == TRAIN) & (labels.labels == UNLABELED)).sum() < len(trained):
        options = options | {"method": "labeled-only"}
    named = {"dataset": dataset, "path-column": columns.path, "label-column": columns.label} | options
    words = [word for name, value in named.items() if value is not None for word in (f"--{name}", str(value))]
    return shlex.join(["vpet-fast", "sweep", *words])


def _reads_alike(folder: Path, pool: Pool, labels: Labelled) -> bool:
    """True if a sweep finds these `labels` in the `folder`, and does not take its subfolders for classes."""
    try:
        entries = own.list_images(folder, Columns()).entries
    except VPetError:
        return False
    names = class_names(folder, {entry.label for entry in entries if entry.label})
    found = {entry.path: names.get(entry.label or "", "") for entry in entries}
    return all(found.get(entry.path, "") == labels.name(row) for row, entry in enumerate(pool.entries))
