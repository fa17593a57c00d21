"""A small picture, and ways to encode it that are easy to misread."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile
from PIL import Image


def scene(seed=0, width=48, height=40):
    """uint8 [H, W, 3]: smooth colours, with a black and a white patch."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    pixels = np.array(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))
    pixels[:4, :6], pixels[-4:, :6] = 0, 255
    return pixels


def grey_of(pixels):
    return np.asarray(Image.fromarray(pixels).convert("L"))


def encoded(image, kind="PNG", **options):
    """The file that Pillow writes of an image or array."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def tiff(array, **options):
    if array.ndim == 3 and array.shape[2] in (3, 4):
        options.setdefault("photometric", "rgb")
    tifffile.imwrite(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


def png16(array, **chunks):
    """A 16-bit PNG with these further chunks after its header."""
    return with_chunks(imagecodecs.png_encode(np.ascontiguousarray(array, np.uint16)), 33, **chunks)


def with_chunks(png, offset, **chunks):
    named = [name.encode() + data for name, data in chunks.items()]
    packed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in named)
    return png[:offset] + b"".join(packed) + png[offset:]


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def linear_light(pixels):
    """sRGB values as linear light in 0 to 1, by the standard's formula."""
    values = pixels / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def linear_profile(grey=False):
    white = (0.3127, 0.3290, 1.0)
    if grey:
        return imagecodecs.cms_profile("gray", whitepoint=white, gamma=1.0)
    primaries = (0.64, 0.33, 1.0, 0.30, 0.60, 1.0, 0.15, 0.06, 1.0)
    return imagecodecs.cms_profile("rgb", whitepoint=white, primaries=primaries, gamma=1.0)


def black_ink_profile():
    """The profile of a press on which only the black ink shows."""
    identity = b"".join(struct.pack(">i", 65536 * (n % 4 == 0)) for n in range(9))
    ramp = bytes(range(256))
    corners = b"".join(bytes([0 if n & 1 else 255, 128, 128]) for n in range(16))  # L*, a*, b*
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def write(root, files):
    """Writes each file's bytes at its path under `root`."""
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root
