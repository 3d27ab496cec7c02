"""Count each request against the server's memory, from its first byte to its reply's last."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from okazu.runner.callers import CALLER
from okazu.runner.memory import Budget, budget_bytes

_BYTES_PER_BYTE = 4
"""Python keeps a text that has one emoji in four bytes a character."""
_BYTES_PER_MARK = {b"{": 200, b"[": 80, b",": 40}
"""For the object that each may begin, once the JSON is parsed."""
_LARGE_REPLY = 2**16


def within_memory(app: ASGIApp) -> ASGIApp:
    """Reading a body that does not fit raises a RequestError."""
    budget = Budget(budget_bytes())

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].endswith("/admin/entries"):  # It goes to disk.
            return await app(scope, receive, send)

        async def read() -> Message:
            message = await receive()
            if body := message.get("body"):
                marks = sum(body.count(mark) * size for mark, size in _BYTES_PER_MARK.items())
                hold.take(len(body) * _BYTES_PER_BYTE + marks)
            return message

        async def write(message: Message) -> None:
            if message.get("more_body") or len(message.get("body", b"")) <= _LARGE_REPLY:
                return await send(message)
            # uvicorn buffers a part of any size, and waits for the client only before the next.
            await send({**message, "more_body": True})
            return await send({"type": "http.response.body", "body": b""})

        with budget.holding(CALLER.get().key) as hold:
            return await app(scope, read, write)

    return counted
