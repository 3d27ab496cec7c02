"""Keep a user's text from opening a turn. Every engine reads special tokens in a rendered chat."""

import re
from dataclasses import replace

from okazu.generation import Chat

_MARKER = re.compile(r"<<?/?[\w|\uff5c\u2581:.-]{1,60}>>?|\[/?[A-Z_]{3,40}\]")
_WITH_BARS = re.compile(r"<[|\uff5c].*|.*[|\uff5c]>")
_ENDS = ("<s>", "</s>", "<bos>", "<eos>")
# These open no turn, and clients that write tool calls themselves send them on purpose.
_WITHIN_A_TURN = re.compile(r"</?(think|tool|function|param|arg).*")
_ZERO_WIDTH_SPACE = "\u200b"


def as_plain_text(chat: Chat, template: str) -> Chat:
    """Each marker in a user's message or a tool's result is split, and so is no longer a token."""

    def split(found: re.Match[str]) -> str:
        text = found[0]
        marker = text if text in template else re.sub("^<<", "<", re.sub(">>$", ">", text))
        is_own = marker in template or (marker in _ENDS and "os_token" in template)
        if not _WITH_BARS.fullmatch(marker) and (not is_own or _WITHIN_A_TURN.match(marker)):
            return text
        at = len(text) - len(text.lstrip("<["))
        return text[:at] + _ZERO_WIDTH_SPACE + text[at:]

    messages = (
        replace(
            each,
            content=_MARKER.sub(split, each.content),
            name=each.name and _MARKER.sub(split, each.name),
        )
        if each.role in ("user", "tool")
        else each
        for each in chat.messages
    )
    return replace(chat, messages=tuple(messages))
