"""Read server-sent events from a stream that arrives in pieces of any size."""

DONE = b"[DONE]"
"""The last event of an OpenAI stream."""


class EventParser:
    """OpenAI's protocol puts each event on one `data:` line, so each such line is an event here.

    It works on bytes, because a piece may end within a character, and because `str.splitlines`
    also splits at U+2028, which JSON leaves unescaped.
    """

    __slots__ = ("_unfinished",)

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that this piece completes."""
        text = self._unfinished + piece
        lines = text.splitlines()
        self._unfinished = lines.pop() if lines and text[-1] not in b"\r\n" else b""
        return [data for line in lines if line[:5] == b"data:" and (data := line[5:].strip())]
