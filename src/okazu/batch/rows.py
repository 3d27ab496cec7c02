"""What a batch expects of a file of prompts."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from okazu.api.bodies import MAX_BODY_BYTES
from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.records.images import IMAGE_NAMES, column_images, found, with_images
from okazu.records.reading import as_json
from okazu.records.row import Row
from okazu.records.rows import Layout, read_rows
from okazu.records.shapes import HALF_A_CHARACTER, chat_of

PROMPTS = ("prompt", "instruction", "question", "query", "text", "input")
_LAYOUT = Layout(
    lambda names: not names.isdisjoint((*PROMPTS, "messages", "body")),
    "No header names the prompt column. Name that column `prompt` in the first line, as in "
    "`prompt` or `id,prompt`. If each line is one prompt, end the file's name in .txt.",
    text_lines=True,
    max_row=MAX_BODY_BYTES,
)
_WITH_IMAGES = replace(
    _LAYOUT, fits=lambda names: _LAYOUT.fits(names) or not names.isdisjoint(IMAGE_NAMES)
)


def read_prompts(path: Path, *, images: bool = False) -> Iterator[Row]:
    """With `images`, a column such as `image` holds some."""
    if not path.is_file():
        raise OkazuError(f"{path} is not a file. Give the path of a file of prompts.")
    for row in read_rows(path, _WITH_IMAGES if images else _LAYOUT):
        try:
            json.dumps(row.given, ensure_ascii=False).encode()  # Any cell may go to the output.
        except UnicodeEncodeError:
            row = replace(row, fields={}, given={}, problem=HALF_A_CHARACTER)
        yield _with_images(row, path.parent) if images and "body" not in row.fields else row


def _with_images(row: Row, folder: Path) -> Row:
    """A path is copied to the output, and an image's bytes are not."""

    def light(cells: dict[str, Any]) -> dict[str, Any]:
        heavy = {k for k in cells if key_spelling(k) in IMAGE_NAMES and "base64," in str(cells[k])}
        paths = {k: cells[k].get("path") if isinstance(cells[k], dict) else None for k in heavy}
        return {k: paths.get(k, cell) for k, cell in cells.items() if paths.get(k, True)}

    lighter = replace(row, fields=light(row.fields), given=light(row.given))
    try:
        images = tuple(found(image, folder) for image in column_images(row.given))
        if not images and _names_a_file(messages := row.fields.get("messages")):
            lighter.fields["messages"] = as_json(with_images(chat_of(messages), (), folder))
        return replace(lighter, images=images)
    except OkazuError as error:
        return replace(lighter, problem=str(error))


def _names_a_file(messages: object) -> bool:
    with suppress(OkazuError):  # As a request, it gets the API's own message.
        images = (image for message in chat_of(messages) for image in message.images)
        return any(isinstance(image.source, Path) for image in images)
    return False
