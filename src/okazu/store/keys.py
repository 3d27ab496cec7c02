"""The file of named keys. It holds their hashes alone."""

import hashlib
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator

from okazu.errors import OkazuError, did_you_mean
from okazu.settings import parse_rate
from okazu.store.documents import Document, Record, write_atomically
from okazu.store.locking import exclusive

MARK = b'"okazu_keys"'
"""By which a build knows such a file, whatever its name."""


def _checked_rate(text: str) -> str:
    parse_rate(text)
    return text


class Key(Record):
    sha256: str
    """A key is 256 random bits, so a slow hash would add nothing."""
    added: str
    models: tuple[str, ...] | None = None
    rate: Annotated[str, AfterValidator(_checked_rate)] | None = None


class Keys(Document):
    format_version: int = 1
    """Its shape is that of version 1, so a server in an earlier Bento reads it too."""
    okazu_keys: dict[str, Key]

    @classmethod
    def of(cls, file: Path) -> Self:
        if not file.exists():
            raise OkazuError(
                f"OKAZU_KEYS_FILE is {file}, which does not exist. Run `okazu keys add NAME`."
            )
        return cls.read(file, fix="Restore it, or delete it and add the keys again.")


def hash_of(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def add_key(file: Path, name: str, models: Sequence[str] | None, rate: str | None) -> str:
    """Return the key itself, which nothing keeps."""
    if not re.fullmatch(r"[a-z][-._a-z0-9]{0,55}", name):
        raise OkazuError(
            f"{name!r} cannot name a key. Start with a letter, and use up to 56 letters, digits, "
            "'-', '_' and '.'."
        )
    try:
        parse_rate(rate)
    except ValueError as error:
        raise OkazuError(f"--rate: {error}.") from None
    secret, today = f"okazu-{secrets.token_urlsafe(32)}", datetime.now(UTC).date().isoformat()
    with _changing(file) as keys:
        if name in keys:
            raise OkazuError(f"There is a key named {name}. Revoke it first, or give another name.")
        limits = None if models is None else tuple(models)
        keys[name] = Key(sha256=hash_of(secret.encode()), added=today, models=limits, rate=rate)
    return secret


def revoke_key(file: Path, name: str) -> None:
    with _changing(file) as keys:
        if not keys.pop(name, None):
            raise OkazuError(f"There is no key named {name}. {did_you_mean(name, keys)}")


@contextmanager
def _changing(file: Path) -> Iterator[dict[str, Key]]:
    with exclusive(file.with_name(f".{file.name}.lock"), "changing the keys"):
        keys = dict(Keys.of(file).okazu_keys) if file.exists() else {}
        yield keys
        write_atomically(file, Keys(okazu_keys=keys).text())
