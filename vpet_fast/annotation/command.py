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
    if dataset.is_dir() and (problem := _misreading(dataset, pool, labels, columns)):
        # Naming a column makes the table overrule folders that are no classes.
        columns = columns._replace(label=columns.label or OWN_HEADER[1])
        if _misreading(dataset, pool, labels, columns):
            raise VPetError(problem)
    if ((labels.parts == TRAIN) & (labels.labels == UNLABELED)).sum() < len(trained):
        options = options | {"method": "labeled-only"}
    named = {"dataset": dataset, "path-column": columns.path, "label-column": columns.label} | options
    words = [word for name, value in named.items() if value is not None for word in (f"--{name}", str(value))]
    return shlex.join(["vpet-fast", "sweep", *words])


def _misreading(folder: Path, pool: Pool, labels: Labelled, columns: Columns) -> str | None:
    """Why a sweep with these `columns` would not find the `labels` in the `folder`, or None if it would."""
    try:
        entries = own.list_images(folder, columns).entries
        names = class_names(folder, {entry.label for entry in entries if entry.label})
    except VPetError as error:
        return str(error)
    found = {entry.path: names.get(entry.label or "", "") for entry in entries}
    for row, entry in enumerate(pool.entries):
        if found.get(entry.path, "") != labels.name(row):
            return f"A sweep would label {entry.path} otherwise than this page; see vpet-fast inspect."
    return None
