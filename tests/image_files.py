"""Small images and folders for the data tests."""

import io
import zlib

import numpy as np
from PIL import Image


def picture(key, width=12, height=9):
    """RGB noise that is the same for the same key."""
    random = np.random.default_rng(zlib.crc32(str(key).encode()))
    return Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))


def png(key):
    picture(key).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def put(path, key):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(png(key))
    return path


def fill(root, counts):
    """For each folder, that many different images, named 0.png, 1.png and so on."""
    for folder, count in counts.items():
        for number in range(count):
            put(root / folder / f"{number}.png", (folder.lower(), number))
    return root


def resized(image, size):
    """The oracle: Pillow's bicubic resize as [3, size, size]."""
    return np.asarray(image.convert("RGB").resize((size, size), Image.BICUBIC)).transpose(2, 0, 1)
