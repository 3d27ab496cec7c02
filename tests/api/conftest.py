from pathlib import Path

import pytest

from tests.harness.cluster import ray_cluster
from tests.harness.inprocess import hosting
from tests.harness.processes import okazu, serving
from tests.harness.projects import append, example_project
from tests.harness.stubs import add_adapter, stub_project

HERE = Path(__file__).parent
SETTINGS = {"OKAZU_ADMIN_KEY": "admin", "OKAZU_HANG_TIMEOUT": 8, "OKAZU_QUEUE_TIMEOUT": 600}
FILTERS = "def shout(text):\n    return f'<{text}>'\n"
DECLARED = {
    "asked": "prompt_template: chat\ngeneration: {temperature: 0, max_new_tokens: 4}",
    "filtered": """
output:
  - trim
  - redact: '狐🦊|\\d\\d+'
    with: '#'
  - cut: '\\* \\*'
  - block: '猫{2}'
""",
    "shouted": "prompt_template: chat\noutput: [{function: 'filters.py:shout'}]",
}


SUITES = {"fake": None, "llamacpp": "engines", "vllm": "engines"}
SUITES |= {"transformers": "families", "ray": "ray"}
"""The suite in which a test runs on each server, unless it says otherwise. None is never."""


def _servers(**changes):
    suites = (SUITES | changes).items()
    return [pytest.param(name, marks=pytest.mark.suite(suite)) for name, suite in suites if suite]


def served_by(**changes):
    return pytest.mark.parametrize("server", _servers(**changes), indirect=True)


def pytest_collection_modifyitems(items):
    """Each server starts once."""

    def server_of(item):
        return getattr(item, "callspec", None) and item.callspec.params.get("server")

    places = [at for at, item in enumerate(items) if item.path.parent == HERE and server_of(item)]
    ordered = sorted((items[at] for at in places), key=server_of)
    for at, item in zip(places, ordered, strict=True):
        items[at] = item


def on_the_fake_engine(folder):
    """Under the example project's names, for the tests that need no real answer."""
    project = stub_project(folder, "smollm2")
    append(project / "models/smollm2.yaml", "context_length: 512")
    for name, text in DECLARED.items():
        add_adapter(project, name, text, base="smollm2")
    (project / "filters.py").write_text(FILTERS)
    return hosting(project, **SETTINGS)


@pytest.fixture(scope="package", params=_servers())
def server(request, tmp_path_factory):
    """The example project in float32. Without tools, its template writes what SmolLM2's does."""
    if request.param == "fake":
        with on_the_fake_engine(tmp_path_factory.mktemp("api")) as server:
            yield server
        return
    request.getfixturevalue("entries")
    project = example_project(tmp_path_factory.mktemp("api"))
    template = HERE / "tools_template.jinja"
    options = f"dtype: float32\ncontext_length: 512\nslots: 8\nchat_template: {template}"
    append(project / "models/smollm2.yaml", options)
    for name, text in DECLARED.items():
        (project / f"adapters/{name}.yaml").write_text(f"base: smollm2\nsource: ./cron\n{text}")
    (project / "filters.py").write_text(FILTERS)
    if request.param == "ray":
        append(project / "models/smollm2.yaml", "threads: 1")
        okazu(project, "build", "--engine", "llamacpp")
        with ray_cluster(2, 2) as cluster:
            cluster.deploy(project, "--replicas", 2, "--max-replicas", 2, **SETTINGS)
            cluster.engine_name, cluster.project, cluster.replicas = "llamacpp", project, 2
            yield cluster
        return
    with serving(project, "--engine", request.param, **SETTINGS) as server:
        server.engine_name, server.project = request.param, project
        yield server
