import json

import bentoml
import pytest

from tests.harness.processes import okazu
from tests.harness.projects import CRON_PROMPT, TICKET_PROMPT, example_project

QUESTIONS = [["cron", CRON_PROMPT], ["support", TICKET_PROMPT], ["smollm2-q4", TICKET_PROMPT]]


def built(project, *arguments, **env):
    return bentoml.get(
        json.loads(okazu(project, "build", *arguments, "--json", **env).stdout)["tag"]
    )


def names_in(bento):
    return sorted(model.tag.name for model in bento.info.all_models)


@pytest.fixture(scope="package")
def shipped(tmp_path_factory, entries):
    """A project, and its Bento of the q4_0 variant."""
    project = example_project(tmp_path_factory.mktemp("shipped"))
    return project, built(project, "smollm2-q4")


@pytest.fixture(scope="package")
def for_gpu(tmp_path_factory, entries):
    return built(example_project(tmp_path_factory.mktemp("gpu")), "--engine", "vllm")
