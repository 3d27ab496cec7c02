"""A record's images: paths beside its file, or their bytes, as in the Hub's Parquet files."""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.generation import Message
from okazu.images import IMAGE_MARK, MOST_IMAGES, Image, is_inline
from okazu.pixels import BadImage

IMAGE_NAMES = (
    "image",
    "images",
    "image_path",
    "image_paths",
    "image_file",
    "image_url",
    "file_name",
)
FROM_A_COLUMN = Image(b"", 0, 0)
"""For a part that only marks an image's place."""
_HOLDERS = ("bytes", "data", "imageurl", "image", "source", "inlinedata", "url", "path")
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|webp|tiff?|gif|bmp|heic)\b", re.IGNORECASE)
_NO_IMAGE = "If its column holds no images, rename that."
_TAG = re.compile(r"\n?<image>\n?")


class ImageGone(OkazuError):
    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path


def named_image(given: object) -> Image:
    """Of a part or a cell. A path is not looked at until `found` knows where it starts."""
    while isinstance(given, dict):
        fields = {str(name).replace("_", "").lower(): value for name, value in given.items()}
        given = next(filter(None, map(fields.get, _HOLDERS)), None)
    if given is None:
        return FROM_A_COLUMN
    if not isinstance(given, str) or re.match(r"(?!file:)\w\w+://", given := given.strip()):
        raise OkazuError(
            "This record's image is no path and no data, and okazu fetches no URL. Save the image "
            f"beside the file, and give its path. {_NO_IMAGE}"
        )
    if given.startswith(("b'", 'b"')):  # A table's bytes that are none of ours.
        raise OkazuError("This record's image is no PNG, JPEG or WebP. Save it as one of these.")
    if not is_inline(given):
        path = unquote(given.removeprefix("file://")) if given.startswith("file://") else given
        return Image(Path(path.replace("\\", "/")), 0, 0)
    try:
        return Image.of_text(given)
    except BadImage as error:
        raise OkazuError(f"This record's image {error}.") from None


def file_image(path: Path) -> Image:
    try:
        return Image.of(path)
    except (BadImage, OSError, ValueError) as error:
        message = f"The image {str(path)[:300]} {error}."
        if os.path.lexists(path):
            raise OkazuError(message) from None
        raise ImageGone(message if path.suffix else f"{message} {_NO_IMAGE}", path) from None


def found(image: Image, folder: Path | None) -> Image:
    """Without a `folder`, the record is a log of what some client sent, and may name no file."""
    if isinstance(image.source, bytes):
        return image
    if not folder:
        raise OkazuError("This record has an image that is not given as data. Leave it out.")
    path = image.source.expanduser() if image.source.parts[:1] == ("~",) else image.source
    return file_image(folder / path)


def column_images(record: Mapping[str, Any]) -> list[Image]:
    """From the first such column that has any. The Hub's `file_name` may stand beside the bytes."""
    cells = {key_spelling(name): cell for name, cell in record.items()}
    if not _IMAGE_FILE.search(str(cells.get("file_name"))):  # It may name a document.
        cells.pop("file_name", None)
    cell: Any = next(filter(_has_any, map(cells.get, IMAGE_NAMES)), [])
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip())
    listed = cell if isinstance(cell, list) else [cell]
    return [image for image in map(named_image, listed) if image is not FROM_A_COLUMN]


def _has_any(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else isinstance(cell, list | dict)


def with_images(
    messages: Sequence[Message], column: Sequence[Image], folder: Path | None
) -> tuple[Message, ...]:
    """A column's images go to the parts or the <image> tags that wait for them, or else first."""
    if not column and not any(message.images for message in messages):
        return tuple(messages)
    if column and not any(message.images for message in messages):
        messages = list(_with_places(messages, len(column)))
    places = sum(message.images.count(FROM_A_COLUMN) for message in messages)
    if places and places != len(column):
        raise OkazuError(
            f"This record has places for {places} image(s), but its image column has "
            f"{len(column)}. Make the two agree, and set `images: true` for the model."
        )
    if sum(len(message.images) for message in messages) > MOST_IMAGES:
        raise OkazuError(f"This record has over {MOST_IMAGES} images. Split it.")
    if any(each.images and each.role not in ("user", "tool") for each in messages):
        raise OkazuError("This record has an image in an answer or a system prompt. Move it.")
    waiting = iter(column)

    def filled(message: Message) -> Message:
        images = (next(waiting) if each == FROM_A_COLUMN else each for each in message.images)
        return replace(message, images=tuple(found(image, folder) for image in images))

    return tuple(map(filled, messages))


def _with_places(messages: Sequence[Message], count: int) -> Iterator[Message]:
    asked = [index for index, each in enumerate(messages) if each.role in ("user", "tool")]
    has_tags = any(_TAG.search(messages[index].content) for index in asked)
    for index, message in enumerate(messages):
        text = message.content.replace(IMAGE_MARK, "")
        if has_tags and index in asked:
            text = _TAG.sub(IMAGE_MARK, text)
        elif index == asked[0]:
            text = IMAGE_MARK * count + text
        yield replace(message, content=text, images=(FROM_A_COLUMN,) * text.count(IMAGE_MARK))
