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


def pytest_collection_modifyitems(config, items):
    """transformers takes no tools or schemas. test_errors.py has its refusal."""

    def cannot_run(item):
        engine = item.callspec.params.get("server") if hasattr(item, "callspec") else None
        if engine == "fake":
            return not item.get_closest_marker("fake_too")
        return engine == "transformers" and item.get_closest_marker("structured")

    refused = [item for item in items if item.path.parent == HERE and cannot_run(item)]
    if not config.getoption("--full"):
        refused += [
            item for item in items if item.get_closest_marker("long") and "vllm" in item.name
        ]
    config.hook.pytest_deselected(items=refused)
    items[:] = [item for item in items if item not in refused]


def on_the_fake_engine(folder):
    """Under the example project's names, for the tests that are marked `fake_too`."""
    project = stub_project(folder, "smollm2")
    append(project / "models/smollm2.yaml", "context_length: 512")
    for name, text in DECLARED.items():
        add_adapter(project, name, text, base="smollm2")
    (project / "filters.py").write_text(FILTERS)
    return hosting(project, **SETTINGS)


@pytest.fixture(
    scope="package",
    params=[
        "fake",
        *(pytest.param(each, marks=pytest.mark.real) for each in ("llamacpp", "vllm")),
        *(pytest.param(each, marks=pytest.mark.full) for each in ("transformers", "ray")),
    ],
)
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
