"""From an image to the tokens and the pixels that its model's own processor makes of it.

Engines resize with code of their own, and so would show the model other pixels than it was trained
on. `okazu verify` compares this with the processor itself.
"""

import asyncio
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import PIL.Image

from okazu.generation import RequestError
from okazu.images import Image, Tiling
from okazu.pixels import BadImage, rgb

Size = tuple[int, int]
_LONGEST_FOR_TILES = 4096
# Decoding takes up to 16 bytes a pixel, so large images take turns, and hold up no small one.
_LARGE, _DECODERS = 16_000_000, (ThreadPoolExecutor(2), ThreadPoolExecutor(1))


@dataclass(frozen=True)
class Tile:
    """What the encoder reads at once."""

    width: int
    height: int
    tokens: int


def resizings(tiling: Tiling, image: Image) -> list[Size]:
    """Each size that it passes through."""
    size, unit = (image.width, image.height), tiling.unit
    if tiling.layout == "square":
        return [(unit, unit)]
    if tiling.layout == "grid":
        return [_in_grid(size, tiling)]
    if tiling.layout == "rows":
        ratio = max(1, *(side / tiling.most for side in size))
        width, height = (_up(max(1, math.floor(side / ratio)), unit) for side in size)
        return [(width, height)]
    width, height = _with_longest(size, tiling.most)
    size = width + width % 2 * (width < height), height + height % 2 * (width >= height)
    if max(size) > _LONGEST_FOR_TILES:
        size = _with_longest(size, _LONGEST_FOR_TILES)
    size = max(size[0], 1), max(size[1], 1)
    width, height = _with_longest(size, _up(max(size), unit))
    return [size, (_up(width, unit), _up(height, unit)) if tiling.splits else (unit, unit)]


def _up(side: int, unit: int) -> int:
    return max(1, math.ceil(side / unit)) * unit


def _with_longest(size: Size, longest: int) -> Size:
    """The processor's own arithmetic decides which way a side is rounded."""
    aspect = size[0] / size[1]
    return (longest, int(longest / aspect)) if aspect >= 1 else (int(longest * aspect), longest)


def _in_grid(size: Size, tiling: Tiling) -> Size:
    unit, area = tiling.unit, size[0] * size[1]
    cells = [round(side / unit) for side in size]
    if math.prod(cells) * unit**2 > tiling.most:
        shrink = math.sqrt(area / tiling.most)
        cells = [max(1, math.floor(side / shrink / unit)) for side in size]
    elif math.prod(cells) * unit**2 < tiling.least:
        grow = math.sqrt(tiling.least / area)
        cells = [math.ceil(side * grow / unit) for side in size]
    return cells[0] * unit, cells[1] * unit


def _cells(tiling: Tiling, image: Image) -> Size:
    width, height = resizings(tiling, image)[-1]
    return width // tiling.unit, height // tiling.unit


def tiles_of(tiling: Tiling, image: Image) -> list[Tile]:
    (columns, rows), unit = _cells(tiling, image), tiling.unit
    if tiling.layout in ("tiles", "square"):  # Several tiles are followed by a view of the whole.
        return [Tile(unit, unit, tiling.tokens)] * (columns * rows + (columns * rows > 1))
    breaks = rows - 1 if tiling.layout == "rows" else 0
    return [Tile(columns * unit, rows * unit, columns * rows + breaks)]


def written(tiling: Tiling) -> str:
    """What a chat template writes for an image."""
    opens, closes = tiling.marks if tiling.layout == "grid" else ("", "")
    return opens + tiling.placeholder + closes


def expanded(text: str, tiling: Tiling, images: Sequence[Image]) -> str:
    first, *rest = text.split(tiling.placeholder)
    if len(rest) != len(images):
        raise RequestError(
            f"The chat has {len(images)} image(s), but its template makes a place for "
            f"{len(rest)}. Take {tiling.placeholder} out of the system prompt, or use a "
            "chat_template that shows images.",
            param="messages",
        )
    pairs = zip(images, rest, strict=True)
    return first + "".join(_tokens_text(tiling, image) + after for image, after in pairs)


def _tokens_text(tiling: Tiling, image: Image) -> str:
    (columns, rows), unit = _cells(tiling, image), tiling.token * tiling.tokens
    one, other = tiling.marks
    if tiling.layout == "grid":
        return unit * columns * rows
    if tiling.layout == "square":
        return f"\n\n{one}{unit}{other}\n\n"
    if tiling.layout == "rows":
        return one.join([unit * columns] * rows) + other
    lines = [
        "".join(f"{one}<row_{row + 1}_col_{column + 1}>{unit}" for column in range(columns))
        for row in range(rows)
    ]
    return "\n".join([*lines, "", ""] if columns * rows > 1 else []) + one + other + unit + one


async def resized(tiling: Tiling, images: Sequence[Image]) -> list[PIL.Image.Image]:
    def work(image: Image) -> PIL.Image.Image:
        pixels = rgb(image.source)
        for size in resizings(tiling, image):
            pixels = pixels.resize(size, tiling.resample)
        return pixels

    done, run = list[PIL.Image.Image](), asyncio.get_running_loop().run_in_executor
    for image in images:
        try:
            done.append(await run(_DECODERS[image.width * image.height > _LARGE], work, image))
        except BadImage as error:
            raise RequestError(f"Image {len(done) + 1} {error}.", param="messages") from None
    return done


def cut(tiling: Tiling, pixels: PIL.Image.Image) -> Iterator[PIL.Image.Image]:
    """An image that was `resized`, in the order of `tiles_of`."""
    unit = tiling.unit
    if tiling.layout == "tiles" and pixels.size != (unit, unit):
        for top in range(0, pixels.height, unit):
            for left in range(0, pixels.width, unit):
                yield pixels.crop((left, top, left + unit, top + unit))
        pixels = pixels.resize((unit, unit), tiling.resample)
    yield pixels
