"""A caller's images: one or many, as paths, folders, bytes, PIL images, arrays or tensors."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vpet_fast.data.decode import ImageSource, ValueRange, parse_value_range
from vpet_fast.data.decoding.formats import unread_file
from vpet_fast.data.images import Images, as_source
from vpet_fast.data.ranges import choose_range
from vpet_fast.data.splits import TRAIN, UNLABELED, Splits
from vpet_fast.data.survey import Survey
from vpet_fast.data.walk import find_images


def is_one(images: Any) -> bool:
    """True unless `images` is a folder, a batch or another collection."""
    if isinstance(images, str | os.PathLike):
        return not os.path.isdir(images)  # noqa: PTH112 (for which "" is no folder)
    if hasattr(images, "ndim"):  # a column of paths has one axis
        return images.ndim in (0, 2, 3)
    return isinstance(images, bytes | Image.Image) or not isinstance(images, Iterable)


def each_image(images: Any) -> Iterator[ImageSource]:
    """The images one by one, with those at any depth of a folder in its place."""
    images = [images] if is_one(images) or isinstance(images, str | os.PathLike) else images
    lasting = isinstance(images, Sequence) or hasattr(images, "ndim")
    for image in images:
        if isinstance(image, str | os.PathLike) and not is_one(image):
            yield from find_images([image])
        else:
            yield as_source(image) if lasting else _snapshot(as_source(image))


def _snapshot(image: ImageSource) -> ImageSource:
    """The image as it is now. An iterator may show each frame of a video or a stack in the same object."""
    if isinstance(image, np.ndarray):
        return image.copy() if image.flags.writeable else image
    if not isinstance(image, Image.Image):
        return image
    if file := unread_file(image):
        if not getattr(image, "is_animated", False):
            return image
        if image.format == "MPO":  # a phone's photo, which is too large to copy
            return file
    try:
        frame = image.copy()
    except (OSError, ValueError):  # whoever reads it says why
        return image
    frame.getexif()  # now, or Pillow would look for it in the TIFF's file
    frame.format = image.format
    if hasattr(image, "tag_v2"):
        vars(frame)["tag_v2"] = dict(image.tag_v2)
    return frame


def open_images(images: Any, cache_dir: Path, value_range: str | Iterable[float] | None = None) -> Images:
    """`each_image` as a list with hashes. Unless it is given, the value range is chosen from these images."""
    opened = Images.from_sources(each_image(images), cache_dir)
    return replace(opened, value_range=parse_value_range(value_range) or range_of(opened, cache_dir))


def range_of(
    images: Images, cache_dir: Path, name: str = "this list of images", parts: np.ndarray | None = None
) -> ValueRange | None:
    """The value range that a sweep would choose for `images` without labels, all for training by default."""
    parts = np.full(len(images), TRAIN) if parts is None else parts
    splits = Splits(name, "", (), images, np.full(len(images), UNLABELED), parts)
    return choose_range(splits, Survey(images, name, cache_dir).facts(compare=False), parts == TRAIN)
