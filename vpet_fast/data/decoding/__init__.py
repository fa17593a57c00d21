"""The one place where pixels are made: any image in, uint8 [3, size, size] out.

This package imports nothing else of vpet-fast, because exports carry a copy of it. It needs NumPy and Pillow,
and imports tifffile, imagecodecs and pillow-heif only for the files that need them.
"""

from .formats import ImageSource
from .limits import MAX_PIXELS
from .render import load_image
from .samples import ValueRange

__all__ = ["MAX_PIXELS", "ImageSource", "ValueRange", "load_image"]
