"""The one error that users see, and the phrases that its messages share."""

import difflib
import errno
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click

DISK_FIX = (
    "Free some space, or move BENTOML_HOME (models) or OKAZU_HOME (engines) to a larger disk, "
    "then run the command again."
)


class OkazuError(Exception):
    """A failure whose message names the cause and the fix. It is shown without a traceback."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists the first few."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(word[:100], known, n=1):
        return f"Did you mean {nearest[0]}?"
    if not known:
        return "There are none yet."
    more = f" and {len(known) - 40} more" if len(known) > 40 else ""
    return f"Choose from: {', '.join(known[:40])}{more}."


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Start the message of any OkazuError raised inside with the file or name that it concerns."""
    try:
        yield
    except OkazuError as error:
        raise OkazuError(f"{subject}: {error}") from error


@contextmanager
def file_errors_explained() -> Iterator[None]:
    """Turn a full disk, a missing permission and their kind into an OkazuError."""
    try:
        yield
    except BrokenPipeError:
        raise
    except shutil.Error as error:  # It holds the errors of a copied tree as text.
        cause = error.args[0][0][2] if isinstance(error.args[0], list) else error
        raise OkazuError(f"A copy failed: {cause}. Check the free space, in TMPDIR too.") from error
    except OSError as error:
        path = error.filename2 or error.filename
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            where = f" at {path}" if path else ""
            raise OkazuError(f"The disk is full{where}. {DISK_FIX}") from error
        if path is None:
            raise
        raise OkazuError(
            f"{path}: {error.strerror}. Check the path and its permissions."
        ) from error


@contextmanager
def shown_plainly() -> Iterator[None]:
    """Within a command, okazu's or BentoML's, end it with the message alone."""
    try:
        with file_errors_explained():
            yield
    except OkazuError as error:
        if not click.get_current_context(silent=True):
            raise
        raise click.ClickException(str(error)) from None
