import shutil
from pathlib import Path

import openai
import pytest

import okazu
from tests.harness import processes
from tests.harness.projects import append

DUMMY = """
import os
from pathlib import Path

from okazu.engines.contract import Capacity, Launch
from okazu.engines.session import Session
from okazu.engines.engine import ANYWHERE, Engine
from okazu.generation import Delta, Finish

PROGRAM = Path(os.environ["DUMMY_PROGRAM"])


class Dummy(Session):
    async def generate(self, adapter, request):
        yield Delta(f"dummy {adapter and adapter.name}")
        yield Finish("stop", 1, 1)

    async def tokenize(self, text, *, opened=False):
        return tuple(text.encode())

    score = None


ENGINE = Engine(
    loads="gguf",
    runs={"GGUF": ANYWHERE, "a GGUF adapter": ANYWHERE},
    install=lambda settings, hardware: PROGRAM,
    installed=lambda settings, hardware: PROGRAM,
    version=lambda settings, hardware: "dummy 1.0",
    launch=lambda model, hardware, socket: Launch(["--host", str(socket)], Capacity(2, 2), 100),
    connect=Dummy,
    sampling=("max_tokens", "temperature"),
)
"""


@pytest.mark.suite("slow")
def test_a_new_engine_is_one_file_and_one_row(stub, fake, tmp_path):
    package = shutil.copytree(Path(okazu.__file__).parent, tmp_path / "src/okazu")
    (package / "engines/dummy.py").write_text(DUMMY)
    table, registry = "ENGINE_MODULES = {", package / "registry.py"
    registry.write_text(
        registry.read_text().replace(table, table + '"dummy": "okazu.engines.dummy",')
    )
    append(stub / "models/stub.yaml", "engine: dummy")
    env = {"PYTHONPATH": package.parent, "DUMMY_PROGRAM": fake["OKAZU_LLAMA_SERVER"]}
    with processes.serving(stub, **env) as server:
        assert server.answer("cron", "Hi") == "dummy cron"
        with pytest.raises(openai.BadRequestError, match="dummy does not take seed"):
            server.ask("cron", "Hi", seed=1)
    assert "on dummy, 2 slots" in processes.okazu(stub, "doctor", **env).stdout
