import asyncio
import socket

import pytest
import uvicorn
from starlette.responses import Response

from okazu.api.holding import within_memory
from okazu.service import connections
from tests.runner.driving import until


@pytest.mark.anyio
async def test_an_unread_reply_keeps_its_request_open_until_its_connection_is_dropped(monkeypatch):
    monkeypatch.setattr(connections, "_LOOK_SECONDS", 0.05)
    app = within_memory(Response(bytes(32 * 2**20)))
    config = uvicorn.Config(
        app,
        http=connections.WatchedProtocol,
        lifespan="off",
        log_config=None,
        interface="asgi3",
        ws="none",
    )
    state = (server := uvicorn.Server(config)).server_state
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        with socket.create_connection(listener.getsockname()) as idle:
            idle.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await until(lambda: any(c.transport.get_write_buffer_size() for c in state.connections))
            assert state.tasks, "the reply no longer counts against the memory"
            monkeypatch.setattr(connections, "SLOW_CLIENT_SECONDS", 0.1)
            await until(lambda: not state.connections and not state.tasks)
        server.should_exit = True
        await serving
