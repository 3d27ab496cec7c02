"""The fields of a request that okazu does not know, and how a client and an operator learn of them.

Clients add fields every month, so an unknown one is accepted, unless it looks like a known one.
"""

import difflib
import logging
import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote

from pydantic import ValidationInfo
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADER, SCOPE_KEY = "X-Okazu-Ignored", "okazu.ignored"
MAX_IGNORED, MOST_REMEMBERED = 128, 1024
# A proxy such as nginx has 4 kB for all of a reply's headers.
_LONGEST_NAME, _LONGEST_LIST = 64, 1024
_log = logging.getLogger("bentoml.okazu")
_logged: set[str] = set()

Ignored = dict[tuple[str | None, str], None]


class Validation(Ignored):
    """The context of one. Its keys are each ignored name, after that of the field that holds it."""

    images = 0


def _near_miss(name: str, known: Iterable[str]) -> str | None:
    """The known name that this is a slip for, in its case, its separators or a letter or two."""
    given = _letters(name[:_LONGEST_NAME])
    alike = {_letters(each): each for each in known if abs(len(_letters(each)) - len(given)) <= 2}
    close = difflib.get_close_matches(given, alike, n=1, cutoff=0.8)
    swapped = (each for each in alike if sorted(each) == sorted(given))
    return alike.get(next(iter(close), None) or next(swapped, ""))


def ignore(
    name: str, known: Iterable[str], info: ValidationInfo, refused: Iterable[str] = ()
) -> None:
    """Note that the request's `name` has no effect, or refuse it as a slip for a known one.

    A `refused` name counts only with the very same letters, or n_keep would pass for min_keep.
    """
    ignored: Ignored = {} if info.context is None else info.context
    if (info.field_name, name) in ignored:
        return
    if meant := _near_miss(name, known):
        raise ValueError(f"{name[:100]} is not supported. Did you mean {meant}?")
    given = _letters(name[:_LONGEST_NAME])
    if same := next((each for each in refused if _letters(each) == given), None):
        raise ValueError(f"{name[:100]} is not supported, and nor is {same}. Leave it out")
    if len(ignored) >= MAX_IGNORED:
        raise ValueError(f"the body has over {MAX_IGNORED} unknown fields. Leave them out")
    ignored[info.field_name, name] = None


def names_of(ignored: Ignored) -> list[str]:
    """Percent-encoded, so that no name can break out of a header or a line of the log."""
    paths = (f"{holder}.{name}" if holder else name for holder, name in ignored)
    return sorted({quote(path[:_LONGEST_NAME], safe="") or '""' for path in paths})


def log_once(names: Iterable[str]) -> None:
    """When it has no room for more names, only the header tells of them."""
    room = max(MOST_REMEMBERED - len(_logged), 0)
    if new := [name for name in names if name not in _logged][:room]:
        _logged.update(new)
        _log.warning("A request has fields that okazu ignores: %s", _listed(new))


def naming_ignored(app: ASGIApp) -> ASGIApp:
    """Add the header to the reply, whether that is whole, a stream or an error."""

    async def named(scope: Scope, receive: Receive, send: Send) -> None:
        async def answer(message: Message) -> None:
            if message["type"] == "http.response.start" and (names := scope.get(SCOPE_KEY)):
                MutableHeaders(scope=message)[HEADER] = _listed(names)
            await send(message)

        await app(scope, receive, answer)

    return named


@lru_cache(maxsize=1024)
def _letters(name: str) -> str:
    return re.sub(r"[-_. ]", "", name).lower()


def _listed(names: Iterable[str]) -> str:
    text = ", ".join(names)
    if len(text) <= _LONGEST_LIST:
        return text
    return text[:_LONGEST_LIST].rpartition(", ")[0] + ", ..."
