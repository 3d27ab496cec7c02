"""Versioned JSON documents that are written whole or not at all."""

import json
import os
import tempfile
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from okazu.errors import OkazuError

FORMAT_VERSION = 1


class NewerFormat(OkazuError):
    """Nothing is wrong with the file, so it must not be mended."""


def write_atomically(path: Path, text: str) -> None:
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    draft = Path(name)
    try:
        with os.fdopen(handle, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(handle)
        draft.chmod(0o644)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Document(Record):
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path, *, fix: str) -> Self:
        try:
            values = json.loads(path.read_bytes())
            if values["format_version"] > FORMAT_VERSION:
                raise NewerFormat(f"{path} was written by a newer okazu. Upgrade okazu to read it.")
            return cls.model_validate(values)
        except (ValueError, KeyError, TypeError):
            raise OkazuError(f"{path} is damaged. {fix}") from None

    def text(self) -> str:
        return self.model_dump_json(indent=2, exclude_none=True) + "\n"
