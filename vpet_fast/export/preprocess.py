"""The package that goes with an export, so that its users read images as `predict` does."""

import json
import shutil
from pathlib import Path

from vpet_fast.data import decoding
from vpet_fast.runs.model_file import StoredModel

NAME = "preprocess"


def _settings(model: StoredModel) -> bytes:
    steps = {name: model.preprocessing[name] for name in ("image_size", "value_range", "strict")}
    return json.dumps(steps).encode()


def write(model: StoredModel, folder: Path) -> None:
    """Copies this package's own decoder, with the model's image size and value range."""
    (folder / "decoding").mkdir(parents=True)
    for module in Path(decoding.__file__).parent.glob("*.py"):
        shutil.copyfile(module, folder / "decoding" / module.name)
    shutil.copyfile(Path(__file__).with_name("preprocess_template.py"), folder / "__init__.py")
    (folder / "settings.json").write_bytes(_settings(model))


def is_written(model: StoredModel, folder: Path) -> bool:
    """True if an earlier export put a package with the same settings in `folder`."""
    return (file := folder / "settings.json").is_file() and file.read_bytes() == _settings(model)
