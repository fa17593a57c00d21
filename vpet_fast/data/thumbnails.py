"""Images for people to look at: in the colours that a model sees, but in their own proportions."""

import io

from PIL import Image

from vpet_fast.data.decoding import ImageSource, ValueRange
from vpet_fast.data.decoding.formats import with_picture
from vpet_fast.data.decoding.picture import Picture
from vpet_fast.data.decoding.render import resize


def thumbnail(source: ImageSource, side: int, value_range: ValueRange | None, quality: int = 85) -> bytes:
    """The whole image as a JPEG, upright and never enlarged. It suits `Images.map`.

    Args:
        source: a path, an encoded file's bytes, a PIL image or an array.
        side: the most pixels along its longer side.
        value_range: the sample values that become black and white in an image of more than 8 bits.
        quality: the JPEG's, from 1 to 95.

    Raises:
        ValueError: the image cannot be read.
    """

    def render(picture: Picture) -> Image.Image:
        decoded = picture.decode()
        sideways = decoded.orientation in (5, 6, 7, 8)
        size = decoded.data.size[::-1] if sideways else decoded.data.size
        longer = min(side, max(size))
        width, height = (max(1, round(length * longer / max(size))) for length in size)
        square = Image.fromarray(resize(decoded, longer, value_range).transpose(1, 2, 0))
        return square.resize((width, height), Image.Resampling.BICUBIC)

    encoded = io.BytesIO()
    with_picture(source, side, render).save(encoded, "jpeg", quality=quality)
    return encoded.getvalue()
