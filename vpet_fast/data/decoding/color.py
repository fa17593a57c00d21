"""Colour profiles and transparency: from an 8-bit image in any mode to opaque grey or sRGB."""

from collections.abc import Callable
from functools import lru_cache
from io import BytesIO

import numpy as np
from PIL import Image

Transform = Callable[[Image.Image], Image.Image]
_SRGB_TOLERANCE = 2  # grey levels; the many sRGB profiles in use differ from each other by rounding


def flatten(image: Image.Image, profile: bytes | None) -> Image.Image:
    """`image` in mode L or RGB: converted from the ICC `profile` to sRGB, then laid over white."""
    transform = to_srgb(profile, color_mode(image)) if profile else None
    if image.has_transparency_data:
        mode, image = color_mode(image), with_alpha(image)
        if transform:
            alpha, image = image.getchannel("A"), transform(image.convert(mode)).convert("RGB")
            image.putalpha(alpha)
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if transform:
        return transform(image.convert(color_mode(image)))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def with_alpha(image: Image.Image) -> Image.Image:
    """`image` in mode RGBA, however it holds its transparency."""
    return (image.convert("LA") if image.mode == "La" else image).convert("RGBA")


def color_mode(image: Image.Image) -> str:
    """The mode of the colours that a profile of `image` describes."""
    if image.mode in ("CMYK", "LAB"):
        return image.mode
    return "L" if image.mode in ("1", "L", "LA", "La") else "RGB"


@lru_cache(maxsize=32)
def to_srgb(profile: bytes, mode: str) -> Transform | None:
    """The conversion of images in `mode` from the ICC `profile` to sRGB.

    None if the profile is sRGB already. As in a browser, also if it is damaged or is for another mode.
    """
    from PIL import ImageCms

    if mode == "LAB":
        return None
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE  # the shortcut blurs dark greys
    try:
        transform = ImageCms.buildTransform(
            BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform.apply
    ramp = np.arange(256, dtype=np.uint8)[None]
    if mode == "L":
        table = np.asarray(transform.apply(Image.fromarray(ramp)))[0, :, 1]
        return None if _close(table, ramp) else lambda image: image.point(table.tolist())
    cube = (np.indices((6, 6, 6)).reshape(3, 1, -1).T.reshape(1, -1, 3) * 51).astype(np.uint8)
    colors = np.concatenate([cube, np.dstack([ramp] * 3)], axis=1)
    return None if _close(np.asarray(transform.apply(Image.fromarray(colors))), colors) else transform.apply


def deep_to_srgb(values: np.ndarray, profile: bytes) -> np.ndarray:
    """uint16 [H, W, 1 or 3] `values` in the ICC `profile`, as uint8 [H, W, 3] in sRGB.

    Pillow converts only 8-bit samples, and linear light in 8 bits has lost its shadows.
    """
    import imagecodecs

    grey = values.shape[2] == 1
    return imagecodecs.cms_transform(
        np.ascontiguousarray(values[..., 0] if grey else values),
        profile,
        imagecodecs.cms_profile("srgb"),
        colorspace="gray" if grey else "rgb",
        outcolorspace="rgb",
        outdtype=np.uint8,
        flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE,
    )


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.abs(first.astype(int) - second).max() <= _SRGB_TOLERANCE)
