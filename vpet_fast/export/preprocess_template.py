"""Reads images exactly as the model in this folder was trained on them.

It needs NumPy and Pillow, and for some files tifffile, imagecodecs or pillow-heif.
"""

import importlib
import json
from pathlib import Path
from typing import Any


def load_image(source: Any) -> Any:
    """Returns uint8 [3, size, size] for a path, a file's bytes, a PIL image or an array.

    It raises ValueError with the cause if `source` cannot be read.
    """
    steps = json.loads(Path(__file__).with_name("settings.json").read_bytes())
    decoding = importlib.import_module(".decoding", __package__)
    return decoding.load_image(source, steps["image_size"], steps["value_range"], strict=steps["strict"])
