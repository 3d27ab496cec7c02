from pathlib import Path

import pytest

from tests.harness.cluster import ray_cluster
from tests.harness.processes import okazu, serving
from tests.harness.projects import append, example_project

SETTINGS = {"OKAZU_ADMIN_KEY": "admin", "OKAZU_HANG_TIMEOUT": 8, "OKAZU_QUEUE_TIMEOUT": 600}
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
    refused = [
        item
        for item in items
        if item.get_closest_marker("structured")
        and item.callspec.params["server"] == "transformers"
    ]
    if not config.getoption("--full"):
        refused += [
            item for item in items if item.get_closest_marker("long") and "vllm" in item.name
        ]
    config.hook.pytest_deselected(items=refused)
    items[:] = [item for item in items if item not in refused]


@pytest.fixture(
    scope="package",
    params=[
        "llamacpp",
        "vllm",
        *(pytest.param(each, marks=pytest.mark.full) for each in ("transformers", "ray")),
    ],
)
def server(request, tmp_path_factory, entries):
    """The example project in float32. Without tools, its template writes what SmolLM2's does."""
    project = example_project(tmp_path_factory.mktemp("api"))
    template = Path(__file__).with_name("tools_template.jinja")
    options = f"dtype: float32\ncontext_length: 512\nslots: 8\nchat_template: {template}"
    append(project / "models/smollm2.yaml", options)
    for name, text in DECLARED.items():
        (project / f"adapters/{name}.yaml").write_text(f"base: smollm2\nsource: ./cron\n{text}")
    (project / "filters.py").write_text("def shout(text):\n    return f'<{text}>'\n")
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
