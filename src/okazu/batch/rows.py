"""What a batch expects of a file of prompts."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from okazu.api.bodies import MAX_BODY_BYTES
from okazu.errors import OkazuError
from okazu.records.row import Row
from okazu.records.rows import Layout, read_rows
from okazu.records.shapes import HALF_A_CHARACTER

PROMPTS = ("prompt", "instruction", "question", "query", "text", "input")
_LAYOUT = Layout(
    lambda names: not names.isdisjoint((*PROMPTS, "messages", "body")),
    "No header names the prompt column. Name that column `prompt` in the first line, as in "
    "`prompt` or `id,prompt`. If each line is one prompt, end the file's name in .txt.",
    text_lines=True,
    max_row=MAX_BODY_BYTES,
)


def read_prompts(path: Path) -> Iterator[Row]:
    if not path.is_file():
        raise OkazuError(f"{path} is not a file. Give the path of a file of prompts.")
    for row in read_rows(path, _LAYOUT):
        try:
            json.dumps(row.given, ensure_ascii=False).encode()  # Any cell may go to the output.
        except UnicodeEncodeError:
            row = replace(row, fields={}, given={}, problem=HALF_A_CHARACTER)
        yield row
