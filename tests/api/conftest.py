from pathlib import Path

import pytest

from tests.harness.processes import serving
from tests.harness.projects import append, example_project


def pytest_collection_modifyitems(config, items):
    """transformers takes no tools or schemas. test_errors.py has its refusal."""
    refused = [
        item
        for item in items
        if item.get_closest_marker("structured")
        and item.callspec.params["server"] == "transformers"
    ]
    config.hook.pytest_deselected(items=refused)
    items[:] = [item for item in items if item not in refused]


@pytest.fixture(
    scope="package",
    params=["llamacpp", "vllm", pytest.param("transformers", marks=pytest.mark.full)],
)
def server(request, tmp_path_factory, entries):
    """The example project in float32. Without tools, its template writes what SmolLM2's does."""
    project = example_project(tmp_path_factory.mktemp("api"))
    template = Path(__file__).with_name("tools_template.jinja")
    options = f"dtype: float32\ncontext_length: 512\nslots: 8\nchat_template: {template}"
    append(project / "models/smollm2.yaml", options)
    with serving(project, "--engine", request.param) as server:
        yield server
