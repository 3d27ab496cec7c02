"""The servers that are compared. All load the same files from the same project."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import httpx

from okazu.engines.child import Child
from okazu.engines.hardware import Hardware
from okazu.engines.table import ENGINES
from okazu.runner.runner import served_model
from okazu.settings import load_settings
from okazu.store.entries import Store
from okazu.store.lock import Lock

ROOT = Path(__file__).parents[1]
ADAPTERS = 8


@dataclass(frozen=True)
class Server:
    url: str
    fields: Callable[[int], dict]
    """What a request needs to reach the adapter of this number."""
    socket: str | None = None

    def connector(self):
        # llama-server closes a connection after a stream, without saying so.
        if self.socket:
            return aiohttp.UnixConnector(self.socket, limit=0, force_close=True)
        return aiohttp.TCPConnector(limit=0, force_close=True)


def write_project(folder, engine):
    """The example adapters under eight names. To an engine, each name is another adapter."""
    shutil.copy(ROOT / "service.py", folder)
    for name in ("models", "adapters"):
        (folder / name).mkdir()
    weights = "quantize: q8_0" if engine == "llamacpp" else ""
    declaration = f"source: HuggingFaceTB/SmolLM2-135M-Instruct\nengine: {engine}\n{weights}\n"
    (folder / "models/base.yaml").write_text(declaration)
    for index in range(ADAPTERS):
        source = ROOT / "adapters" / ("support", "cron")[index % 2]
        (folder / f"adapters/a{index}.yaml").write_text(f"base: base\nsource: {source}\n")
    os.environ["BENTOML_HOME"] = str(folder / "bentoml")
    subprocess.run([sys.executable, "-m", "okazu", "prepare"], cwd=folder, check=True)


@contextmanager
def okazu(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "okazu", "serve", "--port", str(port)]
    with (project / "serve.log").open("w") as log:
        process = subprocess.Popen(command, cwd=project, stdout=log, stderr=log)
    server = Server(f"http://127.0.0.1:{port}", lambda adapter: {"model": f"a{adapter}"})
    try:
        _wait(server, "/readyz", lambda: process.poll() is None)
        yield server
    finally:
        process.terminate()
        process.wait()


@contextmanager
def bare(project, *, defaults=False):
    """The engine alone: with the flags that okazu gives it, or llama-server with its own."""
    locked, hardware = Lock.of(project).models["base"], Hardware.detect()
    model = served_model("base", locked, Store(project / "bentoml/models"))
    engine, path = ENGINES[locked.engine].engine, project / "engine.sock"
    launch = engine.launch(model, hardware, path)
    args = launch.args
    if defaults:
        files = ",".join(str(adapter.path) for adapter in model.adapters)
        args = ["--model", model.weights, "--lora", files, "--host", path]

    def fields(index):
        if locked.engine == "llamacpp":
            return {"lora": [{"id": index, "scale": 1}]}
        return {"model": f"a{index}-{model.adapters[index].version}"}

    path.unlink(missing_ok=True)
    program = engine.install(load_settings(), hardware)
    child = Child([program, *args], {} if defaults else launch.env)
    server = Server("http://localhost", fields, str(path))
    try:
        _wait(server, "/health", lambda: child.running)
        yield server
    finally:
        child.stop()


def _wait(server, route, running):
    with httpx.Client(transport=httpx.HTTPTransport(uds=server.socket)) as client:
        while running():
            try:
                if client.get(server.url + route).is_success:
                    return
            except httpx.TransportError:
                pass
            time.sleep(0.2)
    raise RuntimeError("the server ended before it was ready")
