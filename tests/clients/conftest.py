import re

import pytest

from tests.harness.commands import okazu
from tests.harness.processes import serving
from tests.harness.projects import ROOT, append, example_project


def examples(page):
    """The language and the code of each block."""
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture(scope="package")
def server(tmp_path_factory, entries):
    """With a key, the docs' service.py, and evidence for one adapter."""
    project = example_project(tmp_path_factory.mktemp("clients"))
    (project / "service.py").write_text(examples("python.md")[1][1])
    (project / "adapters/plain.yaml").write_text(
        "base: smollm2\nsource: ./cron\nprompt_template: chat"
    )
    (project / "filters.py").write_text(
        "def html(_):\n    return '<img src=x onerror=alert(1)><b>a</b>'"
    )
    (project / "adapters/html.yaml").write_text(
        "base: smollm2\nsource: ./cron\noutput: {function: filters:html}"
    )
    append(project / "adapters/cron.yaml", "prompt_template: chat")
    append(project / "models/smollm2-q8.yaml", "slots: 2")
    okazu(project, "verify", "smollm2-q8:plain", "--engine", "llamacpp")
    with serving(project, "smollm2-q8", "--engine", "llamacpp", OKAZU_API_KEY="key") as server:
        server.project = project
        yield server
