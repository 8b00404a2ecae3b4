"""Image files into pixels, as a person sees them. A file that cannot be used raises ValueError.

Pillow is imported late, since it comes only with the `vision` extra.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 32_000_000
MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # for some others, Pillow would start a program

Size = tuple[int, int]
"""Width and height."""

_ORIENTATION = 0x0112  # the EXIF tag
_SIDEWAYS = (5, 6, 7, 8)  # its values that swap width and height


def check_length(length: int) -> None:
    if length > MAX_BYTES:
        raise ValueError(f"has {length:,} bytes, and the limit is {MAX_BYTES:,}")


def checked_size(data: bytes) -> Size:
    """Read the file to its end, and return the width and height that `decode` will give."""
    with _opened(data) as image:
        width, height = image.size
        if image.format == "TIFF":  # Pillow turns these itself
            image.load()
            return image.size
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()
        return (height, width) if image.getexif().get(_ORIENTATION) in _SIDEWAYS else (width, height)


def decode(data: bytes) -> "Image":
    """Return the image upright and in 8-bit RGB, with white behind what is transparent."""
    with _opened(data) as image:
        return _as_seen(image)


def thumbnail(data: bytes, side: int) -> bytes:
    """Return a JPEG file of the image that fits in a square with this side."""
    with _opened(data) as image:
        image.draft(None, (side, side))
        small = _as_seen(image)
    small.thumbnail((side, side))
    small.info.clear()
    small.save(file := io.BytesIO(), "JPEG", quality=80, optimize=True)
    return file.getvalue()


def _as_seen(image: "Image") -> "Image":
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255, which leaves nearly all white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    """Open a file, and refuse it by its header if it is too large. Only the first frame of an animation is read."""
    from PIL import Image, UnidentifiedImageError

    check_length(len(data))
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(f"has more pixels than the limit of {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise ValueError(f"is damaged, or is none of {', '.join(FORMATS)}") from None
    except Exception as error:
        raise ValueError(f"is damaged ({error})") from error
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"has {image.width:,} x {image.height:,} pixels, and the limit is {MAX_PIXELS:,}")
    if image.mode in ("I", "F"):
        raise ValueError("has signed or 32-bit samples, in which black and white are not defined: save it with 8 or 16")
    try:
        yield image
    except Exception as error:  # Pillow's decoders raise errors of many types
        raise ValueError(f"is damaged ({error})") from error
