"""Close the connections that stall, which uvicorn would keep for ever.

Its one timer runs from a reply's end to the next byte. So it does not bound a head that never
ends, the rest of a refused body, or a reply that nobody reads.
"""

import asyncio

from uvicorn.config import HTTP_PROTOCOLS
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from okazu.api.bodies import SLOW_CLIENT_SECONDS

HEAD_SECONDS, MOST_HEAD_BYTES = 10, 128 * 2**10
_LOOK_SECONDS = _FIRST_REQUEST_SECONDS = 1


def close_stalled_connections() -> None:
    """BentoML makes uvicorn's config after it has asked for the app, and names no protocol."""
    HTTP_PROTOCOLS["auto"] = f"{__name__}:{WatchedProtocol.__name__}"


class WatchedProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes = self._unsent = 0
        self._moved, self._is_stopping = self.loop.time(), False
        self._watch = self.loop.call_later(_LOOK_SECONDS, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """httptools keeps a head, or a body's trailers, of any length."""
        self._head_bytes += len(data)
        super().data_received(data)
        is_http = self in self.connections and not self.transport.is_closing()
        if is_http and self._head_bytes > MOST_HEAD_BYTES:
            self.send_400_response(f"The headers are over {MOST_HEAD_BYTES // 2**10} KB.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()
        if self._is_stopping and self.cycle:
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._moved = self.loop.time()
        super().on_response_complete()

    def shutdown(self) -> None:
        """A new connection's request is on its way, and a balancer would not send it again."""
        if self.cycle is None:
            self._is_stopping = True
            self.loop.call_later(_FIRST_REQUEST_SECONDS, super().shutdown)
        else:
            super().shutdown()

    def _look(self) -> None:
        if self not in self.connections:  # It has become a WebSocket.
            return
        now, unsent = self.loop.time(), self.transport.get_write_buffer_size()
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if unsent != self._unsent or (is_answering and not unsent):
            self._moved, self._unsent = now, unsent
        kept_alive = self.timeout_keep_alive if self.cycle else 0
        if now - self._moved > (SLOW_CLIENT_SECONDS if unsent else kept_alive + HEAD_SECONDS):
            self.transport.abort()  # `close` would wait for the client to read.
        else:
            self._watch = self.loop.call_later(_LOOK_SECONDS, self._look)
