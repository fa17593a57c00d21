"""A backbone and a data set so small that a sweep's time goes to everything but the network."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

SIZE = 16


def backbone(folder: Path) -> str:
    """The name of a two-block ViT of width 32, with random weights."""
    folder.mkdir(parents=True, exist_ok=True)
    shape = {"img_size": SIZE, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": shape, "pretrained_cfg": {}}
    (folder / "config.json").write_text(json.dumps(config))
    return f"local-dir:{folder}@random"


def images(folder: Path, classes: int, count: int) -> Path:
    """Class folders of `count` noisy images each; a class is a colour."""
    rng = np.random.default_rng(0)
    for label, colour in enumerate(rng.uniform(60, 190, (classes, 3))):
        (folder / str(label)).mkdir(parents=True)
        for i, pixels in enumerate(rng.normal(colour, 40, (count, SIZE, SIZE, 3)).clip(0, 255)):
            Image.fromarray(pixels.astype(np.uint8)).save(folder / str(label) / f"{i}.bmp")
    return folder
