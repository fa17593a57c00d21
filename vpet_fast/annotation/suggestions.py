"""`suggest`: the images to label next."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vpet_fast.annotation.pool import Pool, check_seed
from vpet_fast.cache import default_cache
from vpet_fast.data import write_csv
from vpet_fast.data.decode import parse_value_range
from vpet_fast.data.sources.label_tables import OWN_HEADER, Columns
from vpet_fast.data.splits import TRAIN, some
from vpet_fast.data.tables import path_cell
from vpet_fast.data.walk import absolute
from vpet_fast.errors import VPetError
from vpet_fast.runs.files import check_output

if TYPE_CHECKING:
    from vpet_fast.data import Images
    from vpet_fast.embedding import Embedder

PRESET = "small"  # Its backbones are quick enough on any machine.


def suggest(
    dataset: str | Path,
    count: int = 20,
    *,
    out: str | Path | None = None,
    random: bool = False,
    preset: str | None = None,
    backbones: str | Sequence[str] | None = None,
    image_size: int | None = None,
    seed: int = 0,
    path_column: str | None = None,
    label_column: str | None = None,
    value_range: str | Iterable[float] | None = None,
    cache: str | Path | None = None,
    devices: str | Sequence[str] | None = None,
    force: bool = False,
    progress: bool = True,
    on_note: Callable[[str], None] = lambda note: None,
) -> list[str]:
    """Returns the paths of the unlabelled images that are most worth a label, the most useful first.

    Args:
        dataset: a folder, with or without labels, a table, a built-in name or hf:OWNER/NAME.
        count: how many images to list, if there are that many.
        out: a CSV to write them to, as rows `path,label` to fill in.
        random: if true, draw them at random, as rows of the `test` split. That needs no backbone.
        preset: the preset whose frozen backbones compare the images; by default `small`.
        backbones: other backbones than the preset's.
        image_size: another size than the preset's, in pixels a side.
        seed: draws the random images, and the sample that stands for a large pool.
        path_column: the column of a label table that names the images, if its header is unusual.
        label_column: the column that holds the labels, likewise.
        value_range: the sample values that become black and white in images of more than 8 bits.
        cache: the cache folder; by default $VPET_CACHE or ~/.cache/vpet-fast.
        devices: such as "cuda:0,cuda:2" or "cpu"; by default every GPU, or else the CPU.
        force: whether to replace an existing `out`, unless it holds labels of this data set.
        progress: whether to show a progress bar.
        on_note: a function that is called with each remark on the data set.
    """
    if count < 1:
        raise VPetError(f"the count must be at least 1, not {count}")
    check_seed(seed)
    value_range, cache = parse_value_range(value_range), Path(cache or default_cache())
    out = absolute(out) if out else None
    if out:
        check_output(out, force)
    pool = Pool.of(dataset, Columns(path_column, label_column), cache, seed)
    if out and out.exists() and any(map(out.samefile, pool.tables)):
        raise VPetError(f"{out} holds labels of this data set, which would be lost: choose another --out")
    for note in pool.notes:
        on_note(note)
    training = [(row, entry.label) for row, entry in enumerate(pool.entries) if entry.part == TRAIN]
    labelled, free = ([row for row, label in training if bool(label) == has] for has in (True, False))
    if not free:
        raise VPetError(f"{pool.root} has no unlabelled images")

    if random:  # Suggestions come from the start of a large pool, so these come from its end.
        paths = [pool.entries[row].path for row in free[::-1][:count]]
    else:
        from vpet_fast.embedding import Embedder
        from vpet_fast.labeling.picking import images_needed
        from vpet_fast.recipes import resolve

        settings = resolve(default=PRESET, preset=preset, backbones=backbones, image_size=image_size)
        with contextlib.closing(Embedder(settings, cache, devices, progress)) as embedder:
            rows = np.union1d(free[: images_needed(len(labelled) + count)], labelled).astype(int)
            images = pool.open(rows, cache, value_range)
            paths = _pick(images, np.isin(rows, labelled), count, embedder, on_note)
    if len(paths) < count:
        on_note(f"There are only {len(paths):,} images to list.")
    if out:
        blanks = ["", "test"] if random else [""]
        header = [path_column or OWN_HEADER[0], label_column or OWN_HEADER[1], OWN_HEADER[2]]
        # From elsewhere the paths are absolute, so that the rows can be moved into the images' folder.
        cells = [path_cell(path, out.parent) for path in paths] if out.parent == pool.folder else paths
        write_csv(out, header[: 1 + len(blanks)], ([cell, *blanks] for cell in cells))
    return paths


def _pick(
    images: "Images", labelled: np.ndarray, count: int, embedder: "Embedder", on_note: Callable[[str], None]
) -> list[str]:
    from vpet_fast.labeling.picking import Picker
    from vpet_fast.labeling.similarity import Points

    features, rows, skipped = embedder(images)
    unreadable = some([f"{images.relative(images.names[row])} ({cause})" for row, cause in skipped])
    if not (~labelled[rows]).any():
        raise VPetError(f"no unlabelled image can be read: {unreadable}")
    if skipped:
        on_note(f"Unreadable, so not used: {unreadable}.")
    taken = np.flatnonzero(labelled[rows])
    picks = Picker(Points.of(features).smooth).pick(count, taken, copies(images.hashes[rows], taken))
    return [images.names[row] for row in rows[picks]]


def copies(hashes: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """[N] bool: true where the content `hashes` repeat an earlier one, or that of a `taken` row."""
    repeated = np.ones(len(hashes), bool)
    repeated[np.unique(hashes, return_index=True)[1]] = False
    return repeated | np.isin(hashes, hashes[taken])
