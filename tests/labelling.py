"""An unlabelled folder, and sessions on it."""

import numpy as np
from PIL import Image

from conftest import tinted
from vpet_fast.annotation.session import Session

CLASSES = ("ant", "bee", "cat")


def write_flat(folder, sizes=(30, 30, 30)):
    """Images of 24 x 16 px, without class folders. Returns the class of each file's name."""
    folder.mkdir(parents=True)
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    for number, pixels in enumerate(tinted(labels, 24)):
        Image.fromarray(pixels[:, :16].transpose(1, 2, 0)).save(folder / f"{number}.png")
    return {f"{number}.png": CLASSES[label] for number, label in enumerate(labels)}


def embedded(folder, backbone, **options):
    """A session that has read all of its images."""
    session = Session(folder, preset="instant", backbones=backbone, image_size=16, **options)
    session.embedding.thread.join()
    assert session.embedding.error is None
    return session
