"""One run of `label`: a pool, its label file and its features, and the answers that the page asks for."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vpet_fast.annotation.background import BackgroundEmbedding
from vpet_fast.annotation.command import sweep_command
from vpet_fast.annotation.history import Entry
from vpet_fast.annotation.label_file import LabelFile
from vpet_fast.annotation.labels import Labels, split_names
from vpet_fast.annotation.pool import Pool, check_seed, own_root
from vpet_fast.annotation.suggestions import PRESET
from vpet_fast.annotation.views import Views
from vpet_fast.cache import default_cache
from vpet_fast.config import choose
from vpet_fast.data.decode import parse_value_range
from vpet_fast.data.sources.label_tables import Columns
from vpet_fast.data.sources.listing import ListedImage
from vpet_fast.data.sources.locating import ImageFinder
from vpet_fast.data.splits import TEST, TRAIN
from vpet_fast.data.tables import escape_bytes, path_cell
from vpet_fast.data.thumbnails import thumbnail
from vpet_fast.data.walk import absolute, is_image
from vpet_fast.devices.selection import default_devices
from vpet_fast.embedding import Embedder
from vpet_fast.errors import VPetError
from vpet_fast.recipes import resolve
from vpet_fast.runs.files import check_writable
from vpet_fast.runs.metrics import interval

LABELS = "labels.csv"
VIEWS = ("next", "check", "labelled", "certain", "uncertain", "wrong", "similar")
BATCH = 12  # images in a view of suggestions or checks
PAGE = 20  # images in any other view


class Session:
    """Labels a folder. Images are numbered by their rows in the pool. Any thread may call any method.

    Args:
        dataset: a folder of images, or a CSV that lists them.
        labels: the CSV to save labels in, instead of the folder's labels.csv. It gets a row for every image,
            so that a sweep can read it alone.
        classes: the names of classes to offer from the start.

    The other arguments are those of `suggest`.
    """

    def __init__(
        self,
        dataset: str | Path,
        *,
        labels: str | Path | None = None,
        classes: str | Sequence[str] | None = None,
        preset: str | None = None,
        backbones: str | None = None,
        image_size: int | None = None,
        seed: int = 0,
        path_column: str | None = None,
        label_column: str | None = None,
        value_range: str | None = None,
        cache: str | Path | None = None,
        devices: str | None = None,
        on_note: Callable[[str], None] = lambda note: None,
    ) -> None:
        check_seed(seed)
        settings = resolve(default=PRESET, preset=preset, backbones=backbones, image_size=image_size)
        if (root := own_root(Path(dataset).absolute() if Path(dataset).exists() else dataset)) is None:
            raise VPetError(f"{dataset} is not a folder of your own images, or a table of them")
        path = absolute(labels) if labels else root if root.is_file() else root / LABELS
        self._columns, self._on_note = Columns(path_column, label_column), on_note
        self._dataset = root if path == root / LABELS else path
        self.labels = _open_labels(root, path, self._columns, seed, split_names(classes))
        self.pool = self.labels.pool
        self._options: dict[str, object] = {
            "preset": preset or (PRESET if "cpu" in (devices or default_devices()) else None),
            "backbones": backbones,
            "image-size": image_size,
            "value-range": value_range,
            "devices": devices,
            "cache": cache and absolute(cache),
        }
        self.embedding = BackgroundEmbedding(
            self.pool,
            lambda: Embedder(settings, cache, devices),
            Path(cache or default_cache()),
            parse_value_range(value_range),
            on_note,
        )
        self._lock, self._last = threading.Lock(), Views(self.labels.now(), None, frozenset())
        self._views()
        for note in self.pool.notes:
            on_note(note)
        self.embedding.thread.start()

    def close(self) -> None:
        """Stops embedding, and puts back any labels that another program has just dropped from the file."""
        self.embedding.stop()
        self.labels.now()
        if restored := self.labels.file.restored:
            self._on_note(f"Put back {restored:,} rows that an older copy of {self.labels.file.path} lacked.")

    def status(self, images: Iterable[int] = ()) -> dict[str, Any]:
        """The classes, the progress and the accuracy, with the present state of some `images`."""
        with self._lock:
            return self._status(self._views(), images)

    def view(
        self, name: str, label: str | None = None, image: int | None = None, start: int = 0
    ) -> dict[str, Any]:
        """The `status` of the images in a view, and their "total".

        Args:
            name: one of VIEWS.
            label: the class that it is about, or None for all.
            image: the image that "similar" compares with, instead of the class's.
            start: how many of the view's images to pass over.
        """
        choose("view", name, VIEWS)
        with self._lock:
            views = self._views()
            classes = views.labels.classes
            number = classes.index(label) if label in classes else None
            rows = {
                "next": lambda: views.suggested(BATCH),
                "check": lambda: views.random()[:BATCH],
                "labelled": lambda: views.labelled(number),
                "certain": lambda: views.by_certainty(number)[::-1],
                "uncertain": lambda: views.by_certainty(number),
                "wrong": lambda: views.doubtful(number),
                "similar": lambda: views.similar(number, image),
            }[name]()
            status = self._status(views, rows[start : start + PAGE].tolist())
        for shown in status["images"] if name == "check" else ():
            shown["guesses"] = []
        return status | {"total": len(rows), "page": PAGE}

    def picture(self, image: int, side: int) -> bytes:
        """The `image` as a JPEG in its own proportions, with at most `side` pixels along each side."""
        try:
            return thumbnail(self.pool.entries[image].path, side, self.embedding.value_range, 90)
        except ValueError as error:
            raise VPetError(f"cannot read {self.labels.keys[image]}: {error}") from error

    def command(self) -> str:
        """The sweep that trains on the labels. Raises VPetError, which says what is missing, if none can."""
        return sweep_command(self._dataset, self.pool, self.labels.now(), self._columns, self._options)

    def _views(self) -> Views:
        labels, last, embedding = self.labels.now(), self._last, self.embedding
        embedding.urgent = np.concatenate([labels.rows(TRAIN), labels.rows(TEST)])
        snapshot, unreadable = embedding.snapshot, embedding.unreadable
        if labels is not last.labels or snapshot is not last.snapshot or unreadable != last.unreadable:
            self._last = Views(labels, snapshot, unreadable)
        return self._last

    def _status(self, views: Views, images: Iterable[int]) -> dict[str, Any]:
        labels, embedding, (right, checked) = views.labels, self.embedding, views.score()
        classes = labels.classes
        counts = [np.bincount(labels.labels[labels.rows(p)], minlength=len(classes)) for p in (TRAIN, TEST)]
        fields = "name", "labelled", "checked", "guessed"
        columns = classes, *(column.tolist() for column in (*counts, views.mix()))
        return {
            "name": escape_bytes(self.pool.root.name),
            "file": escape_bytes(str(self.labels.file.path)),
            "count": len(self.pool.entries),
            "read": int(embedding.seen.sum()),
            "reading": embedding.thread.is_alive(),
            "ready": views.snapshot is not None,
            "unreadable": len(embedding.unreadable),
            "error": embedding.error,
            "restored": self.labels.file.restored,
            "classes": [dict(zip(fields, values, strict=True)) for values in zip(*columns, strict=True)],
            "accuracy": {"right": right, "total": checked, "interval": interval(right, checked)}
            if checked
            else None,
            "images": [
                {
                    "id": row,
                    "path": escape_bytes(path_cell(self.pool.entries[row].path, self.pool.folder)),
                    "label": labels.name(row),
                    "test": bool(labels.parts[row] == TEST),
                    "skipped": row in labels.skipped,
                    "guesses": [classes[number] for number in views.guesses(row)],
                }
                for row in images
            ],
        }


def _open_labels(root: Path, path: Path, columns: Columns, seed: int, classes: list[str]) -> Labels:
    """The labels of the data set at `root`, saved at `path`."""
    if path.suffix.lower() != ".csv":
        raise VPetError(f"labels are saved as CSV, not in {path}: name a .csv file with --labels")
    try:
        check_writable(path.parent)
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise VPetError(f"cannot write {path}")
    except VPetError as error:
        raise VPetError(f"{error}; name another file with --labels FILE.csv") from error
    pool = Pool.at(root, columns, seed, without=path)
    file = LabelFile(path, ImageFinder(pool.folder, lambda: (entry.path for entry in pool.entries)), columns)
    if path != root / LABELS:  # The file stands alone, so it takes over every image and label.
        rows = {file.key(image): Entry(label or "", part) for image, label, part in pool.entries}
        file.update(lambda known: {k: e for k, e in rows.items() if k not in known})
        pool = replace(pool, entries=[ListedImage(entry.path, None, TRAIN) for entry in pool.entries])
    known = {file.key(entry.path) for entry in pool.entries}
    others = (os.path.normpath(path.parent / key) for key in file.entries if key not in known)
    listed = (
        ListedImage(image, None, TRAIN) for image in others if is_image(image) and Path(image).is_file()
    )
    return Labels(pool.including(listed, seed), file, classes)
