"""Data for the accuracy benchmark: a generated counting task, and sets made uneven, small or polluted."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from vpet_fast.data import Dataset, Images

COUNTS = range(3, 11)
POLLUTION = 0.2


def write_counting(folder: Path, per_class: int = 250, size: int = 112) -> Path:
    """Class folders of 3 to 10 shapes. Colours and shapes vary more than the count, and mislead features."""
    if (folder / f"{COUNTS[-1]:02}" / f"{per_class - 1}.png").exists():
        return folder
    rng = np.random.default_rng(0)
    cell = size // 4
    for count in COUNTS:
        (folder / f"{count:02}").mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            image = Image.new("RGB", (size, size), tuple(rng.integers(0, 110, 3)))
            draw = ImageDraw.Draw(image)
            for place in rng.choice(16, count, replace=False):
                radius = rng.uniform(0.22, 0.45) * cell
                x, y = np.array(divmod(place, 4)) * cell + rng.uniform(radius, cell - radius, 2)
                sides, turn, colour = rng.choice([3, 4, 24]), rng.uniform(0, 360), rng.integers(120, 256, 3)
                draw.regular_polygon((x, y, radius), int(sides), turn, fill=tuple(colour))
            image.save(folder / f"{count:02}" / f"{index}.png")
    return folder


def hidden_labels(data: Dataset, images: Images) -> np.ndarray:
    """The labels that a sweep never sees, from the class folders' names; -1 for an image of no class."""
    if data.name == "digits":
        from sklearn.datasets import load_digits

        return load_digits().target[[int(name.rpartition("/")[2]) for name in images.names]]
    index = {name: label for label, name in enumerate(data.classes)}
    return np.array([index.get(Path(name).parent.name, -1) for name in images.names])


def class_weights(classes: int, ratio: float) -> np.ndarray:
    """Falling geometrically from 1 to 1 / `ratio`."""
    return ratio ** -np.linspace(0, 1, classes)


def _keep(data: Dataset, pool: np.ndarray, validation: np.ndarray) -> Dataset:
    """With only the masked unlabelled images."""
    pool[data.labeled_rows] = True
    rows = (np.cumsum(pool) - 1)[data.labeled_rows]
    return replace(
        data, pool=data.pool.take(pool), labeled_rows=rows, validation=data.validation.take(validation)
    )


def skewed(data: Dataset, ratio: float) -> Dataset:
    """Each class keeps the share of its unlabelled images that `class_weights` gives it."""
    rng, weights = np.random.default_rng(0), class_weights(len(data.classes), ratio)
    masks = (
        rng.random(len(part)) < weights[hidden_labels(data, part)] for part in (data.pool, data.validation)
    )
    return _keep(data, *masks)


def small_pool(data: Dataset, size: int) -> Dataset:
    """With `size` unlabelled images in the pool, and at most as many for validation."""
    rng = np.random.default_rng(0)
    pool = np.zeros(len(data.pool), bool)
    pool[rng.permutation(np.delete(np.arange(len(pool)), data.labeled_rows))[:size]] = True
    return _keep(data, pool, rng.permutation(len(data.validation)) < size)


def uneven_labels(data: Dataset) -> Dataset:
    """The classes have 1 and 20 labels by turns."""
    rng, truth = np.random.default_rng(0), hidden_labels(data, data.pool)
    draws = [rng.permutation(np.flatnonzero(truth == c))[: (1, 20)[c % 2]] for c in range(len(data.classes))]
    rows = np.sort(np.concatenate(draws))
    return replace(data, labeled=data.pool.take(rows), labeled_rows=rows, labels=truth[rows])


def polluted(data: Dataset, outliers: Images) -> Dataset:
    """A share of the unlabelled images is replaced by `outliers`, which belong to no class."""
    rng = np.random.default_rng(0)
    clean = _keep(data, *(rng.random(len(part)) >= POLLUTION for part in (data.pool, data.validation)))
    order, missing = rng.permutation(len(outliers)), len(data.pool) - len(clean.pool)
    extra = order[missing : missing + len(data.validation) - len(clean.validation)]
    return replace(
        clean,
        pool=Images.join([clean.pool, outliers.take(order[:missing])]),
        validation=Images.join([clean.validation, outliers.take(extra)]),
    )
