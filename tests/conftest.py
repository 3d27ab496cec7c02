import gc
import os
import shutil
import tempfile
from functools import partial

import pytest
from huggingface_hub import constants as hub_constants
from hypothesis import settings

from tests.suites import CHECKS, TESTS

# Before BentoML is imported: no test may touch the user's store, or follow the user's settings.
_KEPT = ("_HOME", "_LLAMA_SERVER", "_PYTHON")
for _name in [name for name in os.environ if name.startswith(("OKAZU_", "BENTOML_"))]:
    if not _name.endswith(_KEPT):
        del os.environ[_name]
_HOME = os.environ["BENTOML_HOME"] = tempfile.mkdtemp(prefix="okazu-tests-")
os.environ["BENTOML_DO_NOT_TRACK"] = "True"
_OFFLINE_NOTE = "This test ran offline with nothing installed. If it needs more, give it a suite."
# The others have the time to install an engine first.
_LIMIT_SECONDS = {"quick": 120, "slow": 600, "gpu": 3600}

pytest.register_assert_rewrite("tests.harness")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    choices, text = [*TESTS, *CHECKS], "run these suites, and not those of scripts/test"
    parser.addoption("--suite", action="append", choices=choices, help=text)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave little garbage, and each later search for it would walk all their objects."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("--suite") or TESTS
    config.hook.pytest_deselected(items=[item for item in items if _suite(item) not in wanted])
    items[:] = [item for item in items if _suite(item) in wanted]
    for item in items:
        item.add_marker(pytest.mark.timeout(_LIMIT_SECONDS.get(_suite(item), 1500)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A quick test finds nothing installed or to fetch."""
    with pytest.MonkeyPatch.context() as patch:
        if _suite(item) == "quick":
            for name in list(os.environ):
                if name.endswith("_FIND_LINKS") or (
                    name.startswith("OKAZU_") and name.endswith(_KEPT)
                ):
                    patch.delenv(name)
            for name in ("OKAZU_HOME", "HF_HUB_CACHE", "UV_CACHE_DIR"):
                patch.setenv(name, f"{_HOME}/quick/{name.lower()}")
            for name in ("HF_HUB_OFFLINE", "UV_OFFLINE", "PIP_NO_INDEX"):
                patch.setenv(name, "1")
            patch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
            item.add_report_section("setup", "note", _OFFLINE_NOTE)
        else:
            from tests.harness.warm import WarmJobs

            patch.setattr("okazu.prepare.context.JobRunner", WarmJobs)
        return (yield)


def pytest_unconfigure():
    shutil.rmtree(_HOME)


def _suite(item):
    [name] = item.get_closest_marker("suite", pytest.mark.suite("quick").mark).args
    if name not in TESTS | CHECKS:
        raise pytest.UsageError(f"{item.nodeid}: tests/suites.py has no suite {name}.")
    return "engines" if name in TESTS and "entries" in item.fixturenames else name


@pytest.fixture
def anyio_backend():
    """For `async def` tests, which carry the marker `anyio`."""
    return "asyncio"


@pytest.fixture(scope="session")
def entries(tmp_path_factory):
    """The example project's folder in the store for each name, and for `smollm2.gguf`."""
    from okazu.store.entries import Store
    from okazu.store.lock import Lock
    from tests.harness.kept import kept
    from tests.harness.processes import okazu, run
    from tests.harness.projects import example_project

    project = example_project(tmp_path_factory.mktemp("examples"))
    prepare = partial(okazu, project, "prepare", "--engine", "llamacpp")
    sources = ["models/*", "adapters/*/*", "src/okazu/engines/installs/**/*"]
    sources += [f"src/okazu/{each}/**/*.py" for each in ("prepare", "store")]
    home = kept("entries", sources, lambda home: prepare(BENTOML_HOME=home))
    run(home, "cp", "-a", "--remove-destination", "models", _HOME)
    prepare()
    models = Lock.of(project).models
    refs = [models["smollm2"].served, *(model.weights for model in models.values())]
    refs += [ref for each in models["smollm2"].versions() for ref in (each.weights, each.served)]
    return {ref.tag.partition(":")[0]: Store.open().find(ref).weights for ref in refs}


@pytest.fixture
def project(tmp_path, entries):
    """A copy of the example project. What it declares is in the store already."""
    from tests.harness.projects import example_project

    return example_project(tmp_path / "project")


@pytest.fixture(scope="session")
def tiny(entries):
    """A folder of tiny random-weight models and adapters: see harness/torch_adapters.py."""
    from tests.harness.kept import kept
    from tests.harness.warm import with_torch

    def make(folder):
        with_torch("torch_tiny.py", entries["smollm2"], folder, "model", "tied", "wide")
        with_torch("torch_adapters.py", folder)

    scripts = [f"tests/harness/torch_{each}.py" for each in ("tiny", "adapters")]
    others = ["tests/conftest.py", "models/smollm2.yaml", "src/okazu/engines/installs/pins/tools.*"]
    return kept("tiny", scripts + others, make)


@pytest.fixture(scope="session")
def fake(tmp_path_factory):
    """The variables that put harness/fake_engine.py in llama-server's place."""
    from tests.harness.stubs import fake_program

    program = fake_program(tmp_path_factory.mktemp("fake"))
    return {"OKAZU_LLAMA_SERVER": program, "OKAZU_ENGINE": "llamacpp"}


@pytest.fixture
def stub(tmp_path):
    """A project for the fake engine that needs no download: see harness/stubs.py."""
    from tests.harness.stubs import stub_project

    return stub_project(tmp_path / "stub")


@pytest.fixture(scope="session")
def stub_bento(tmp_path_factory, fake):
    """A project that needs no model, and its Bento."""
    from tests.bundle.conftest import built
    from tests.harness.stubs import stub_project

    project = stub_project(tmp_path_factory.mktemp("stub-bento"))
    return project, built(project, **fake)


@pytest.fixture
def context(tmp_path):
    """For several jobs in a row, with one start of the tools."""
    from okazu.prepare.context import open_context
    from okazu.settings import load_settings

    with open_context(tmp_path, load_settings()) as context:
        yield context


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty store. Call it to move to another machine's."""
    import bentoml

    from okazu.runner import following
    from okazu.store import entries as store

    def move(name):
        (folder := tmp_path / name / "models").mkdir(parents=True, exist_ok=True)
        monkeypatch.setattr(store, "model_store_folder", lambda: folder)

    monkeypatch.setattr(following, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(bentoml, "list", list)  # Other tests' Bentos hold the same tags.
    move("home")
    return move
