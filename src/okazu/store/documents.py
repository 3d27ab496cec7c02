"""Versioned JSON documents that are written whole or not at all."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from okazu.errors import OkazuError
from okazu.store import migrations

FORMAT_VERSION = 2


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


@contextmanager
def explained(where: object, fix: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise OkazuError(f"{where} is damaged. {fix}") from None


def loaded(text: str | bytes, where: object) -> dict[str, Any]:
    if (values := dict(json.loads(text)))["format_version"] > FORMAT_VERSION:
        raise NewerFormat(f"{where} was written by a newer okazu. Upgrade okazu to read it.")
    return values


class Document(Record):
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path, *, fix: str) -> Self:
        return cls.parse(path.read_bytes(), path, fix=fix)

    @classmethod
    def parse(cls, text: str | bytes, where: object, *, fix: str) -> Self:
        with explained(where, fix):
            if (values := loaded(text, where))["format_version"] == 1:
                values = migrations.upgraded(cls.__name__, values)
            return cls.model_validate(values)

    def text(self) -> str:
        return self.model_dump_json(indent=2, exclude_none=True) + "\n"
