"""An image file's pixels, as a viewer shows them. The jobs run this file too, without okazu."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, UnidentifiedImageError

MOST_PIXELS = 64_000_000
"""That are ever decoded. A page of A4 at 600 dpi has 35 million, and a usual photo 12 to 50."""
MOST_JPEG_PIXELS = 4 * MOST_PIXELS
"""A phone's largest has 200 million. A baseline JPEG can be decoded at half its size."""
_MOST_ASPECT = 200
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)

if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit is lower than ours.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_JPEG_PIXELS)


class BadImage(ValueError):
    """Its text says what the image is or has, and the fix."""


def size_of(source: bytes | Path) -> tuple[int, int]:
    """That of `rgb`'s result. It decodes nothing."""
    with _opened(source) as (image, orientation):
        return (image.height, image.width) if orientation in _SIDEWAYS else image.size


def rgb(source: bytes | Path) -> Image.Image:
    """Upright, and on white where it is transparent."""
    with _opened(source) as (image, orientation):
        image.load()
        shown = _opaque(image)
        if shown is not image:
            image.close()  # Before the next copy is made.
        return shown.transpose(_TURNS[orientation]) if orientation in _TURNS else shown


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # A plain conversion would cut 16 bits off at 255.
        return image.point(lambda value: value / 256).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    clear = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(clear, mask=clear)
    return white


@contextmanager
def _opened(source: bytes | Path) -> Iterator[tuple[Image.Image, object]]:
    too_large = f"is over {MOST_PIXELS // 10**6} megapixels. Make it smaller"
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=("PNG", "JPEG", "WEBP")) as image:
            if image.width * image.height > MOST_PIXELS and not image.info.get("progressive"):
                image.draft(None, (image.width // 2, image.height // 2))
            if image.width * image.height > MOST_PIXELS:
                raise BadImage(too_large)
            if max(image.size) > _MOST_ASPECT * min(image.size):
                raise BadImage(f"is over {_MOST_ASPECT} times as long as wide. Cut it in parts")
            # A PNG's own method would decode it, to look behind the pixels too.
            yield image, Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("is no PNG, JPEG or WebP. Save it as one of these") from None
    except Image.DecompressionBombError:
        raise BadImage(too_large) from None
    except MemoryError:
        raise BadImage("needs more memory than is free. Make it smaller") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise BadImage(f"is damaged or cut short ({str(error)[:100]}). Save it again") from None
