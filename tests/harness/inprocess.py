"""A server in the tests' own process: no `bentoml serve` to wait for.

The functions take OKAZU_* and FAKE_* variables as `serving` does, and change no environment.
"""

import asyncio
import socket
import threading
from contextlib import asynccontextmanager, contextmanager

import psutil
import uvicorn
from starlette.responses import Response

from okazu.api.access import AccessLog
from okazu.api.app import add_admin_routes, create_app
from okazu.api.auth import RequireKey
from okazu.api.cors import with_cors
from okazu.project.start import ready_to_serve
from okazu.runner.opening import open_runner
from okazu.settings import load_settings
from tests.harness.processes import Server, until
from tests.harness.stubs import fake_program


def fake_runner(project, *names, **env):
    """Prepared, and not yet started: `async with fake_runner(stub).running() as runner`."""
    faults = {name: env.pop(name) for name in list(env) if name.startswith("FAKE_")}
    fake = {"OKAZU_ENGINE": "llamacpp", "OKAZU_LLAMA_SERVER": fake_program(project, **faults)}
    return _runner(project, names, env | fake)


def _runner(project, names, env):
    given = {name.removeprefix("OKAZU_").lower(): str(value) for name, value in env.items()}
    settings = load_settings(**given)
    return open_runner(ready_to_serve(project, settings, names), settings)


def engines_of(runner):
    """The runner's engine processes."""
    program, found = str(runner.settings.llama_server), []
    for each in psutil.Process().children(recursive=True):
        try:
            if each.name() == "llama-server" and program in each.cmdline():
                found.append(each)
        except psutil.NoSuchProcess:
            continue
    return found


class Hosted(Server):
    """It has no process or log of its own. pytest's `caplog` has the log's lines."""

    def __init__(self, runner, project, port):
        super().__init__(None, port, None, next(iter(runner.settings.api_key), "none"))
        self.runner, self.project, self.engine_name = runner, project, "llamacpp"

    def engine(self):
        return engines_of(self.runner)[0]


def hosting(project, *names, **env):
    """On the fake engine."""
    return _hosted(fake_runner(project, *names, **env), project)


def really_hosting(project, *names, **env):
    """On the engines that okazu chooses. pytest's `capsys` has what the preparing printed."""
    return _hosted(_runner(project, names, env), project, seconds=900)


@contextmanager
def _hosted(runner, project, seconds=30):
    """okazu's ASGI app on a port of this process, so that streams and disconnects are real."""
    config = uvicorn.Config(
        _app(runner), log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        hosted = Hosted(runner, project, listener.getsockname()[1])
        thread = threading.Thread(target=asyncio.run, args=[server.serve([listener])])
        thread.start()
        try:
            until(lambda: server.started or not thread.is_alive(), seconds)
            assert server.started, "the engine did not start"
            yield hosted
        finally:
            hosted.close()
            server.should_exit = True
            thread.join()


def _app(runner):
    """With the two routes that BentoML would add."""

    @asynccontextmanager
    async def lifespan(app):
        async with runner.running() as app.state.runner:
            yield

    async def ready(_):
        return Response(status_code=200 if runner.ready else 503)

    async def metrics(_):
        return Response(runner.metrics())

    app = create_app(lifespan)
    app.add_route("/readyz", ready)
    app.add_route("/metrics", metrics)
    if runner.settings.admin_key:
        add_admin_routes(app)
    return AccessLog(with_cors(RequireKey(app, runner.settings, ""), runner.settings), "")
