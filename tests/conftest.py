import gc
import os
import shutil
import tempfile

import pytest
from huggingface_hub import constants as hub_constants
from hypothesis import settings

# Before BentoML is imported: no test may touch the user's store, or follow the user's settings.
_KEPT = ("_HOME", "_LLAMA_SERVER", "_PYTHON")
for _name in [name for name in os.environ if name.startswith(("OKAZU_", "BENTOML_"))]:
    if not _name.endswith(_KEPT):
        del os.environ[_name]
_HOME = os.environ["BENTOML_HOME"] = tempfile.mkdtemp(prefix="okazu-tests-")
os.environ["BENTOML_DO_NOT_TRACK"] = "True"
_OFFLINE_NOTE = "This test ran offline with nothing installed. If it needs more, mark it `real`."

pytest.register_assert_rewrite("tests.harness")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slowest tests")
    parser.addoption("--quick", action="store_true", help="only what needs no model or engine")
    parser.addoption("--not-quick", action="store_true", help="all but what --quick runs")


def pytest_configure(config):
    if config.getoption("--quick") and config.getoption("--full"):
        raise pytest.UsageError("Give --quick or --full, not both.")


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
    from okazu.host.hardware import Hardware

    def wanted(item):
        is_quick = _is_offline(item) and not _is(item, "whole")
        if config.getoption("--quick"):
            return is_quick
        if config.getoption("--not-quick") and is_quick:
            return False
        return config.getoption("--full") or not _is(item, "full")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
    if not Hardware.detect().gpus:
        for item in filter(lambda item: _is(item, "gpu"), items):
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """In every kind of run, a test that needs no model finds nothing installed or to fetch."""
    with pytest.MonkeyPatch.context() as patch:
        if _is_offline(item):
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
        return (yield)


def pytest_unconfigure():
    shutil.rmtree(_HOME)


def _is(item, marker):
    return item.get_closest_marker(marker) is not None


def _is_offline(item):
    marked = any(_is(item, marker) for marker in ("real", "full", "gpu"))
    return not marked and "entries" not in item.fixturenames


@pytest.fixture
def anyio_backend():
    """For `async def` tests, which carry the marker `anyio`."""
    return "asyncio"


@pytest.fixture(scope="session")
def entries(tmp_path_factory):
    """The example project's folder in the store for each name, and for `smollm2.gguf`."""
    from okazu.store.entries import Store
    from okazu.store.lock import Lock
    from tests.harness.processes import okazu
    from tests.harness.projects import example_project

    project = example_project(tmp_path_factory.mktemp("examples"))
    okazu(project, "prepare", "--engine", "llamacpp")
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
def tiny(tmp_path_factory, entries):
    """A folder of tiny random-weight models and adapters: see harness/torch_adapters.py."""
    from tests.harness.processes import with_torch

    folder = tmp_path_factory.mktemp("tiny")
    with_torch("torch_tiny.py", entries["smollm2"], folder, "model", "tied")
    with_torch("torch_adapters.py", folder)
    return folder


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
