import json
from dataclasses import replace

import bentoml
import pytest

from okazu.bundle.deploying import TARGETS
from okazu.bundle.exports import Export
from okazu.bundle.features import Features
from okazu.bundle.targets.contract import DeploySpec
from okazu.store.contents import Needs
from okazu.store.keys import add_key
from tests.harness.processes import okazu
from tests.harness.projects import CRON_PROMPT, TICKET_PROMPT, example_project

QUESTIONS = [["cron", CRON_PROMPT], ["support", TICKET_PROMPT], ["smollm2-q4", TICKET_PROMPT]]


def built(project, *arguments, **env):
    return bentoml.get(
        json.loads(okazu(project, "build", *arguments, "--json", **env).stdout)["tag"]
    )


def spec_for(kind, **changes):
    """For a model on a "cpu" or on a "gpu", with no Bento behind it."""
    gpus = 2 if kind == "gpu" else 0
    sizes = {"cores": 8, "memory_gib": 24, "disk_gib": 60, "concurrency": 16, "start_seconds": 700}
    needs = Needs(**sizes, gpus=gpus, gpu_gib=11 * gpus)
    spec = DeploySpec("tickets", "okazu:v1", "okazu", "example.invalid/tickets:1", needs, 2, 4)
    export = Export("s3://bucket/okazu-v1" if gpus else "/shared/okazu-v1", "0123abcd")
    return replace(spec, export=export, **changes)


@pytest.fixture(params=["cpu", "gpu"])
def written(request, tmp_path):
    """It writes a target's files for each kind of spec. Its `steps` are those of the last."""

    def write(target, **changes):
        plan = TARGETS[target].plan(spec_for(request.param, **changes))
        for name, text in plan.files.items():
            (tmp_path / name).write_text(text)
        write.steps = plan.steps
        return tmp_path

    write.on_gpu = request.param == "gpu"
    return write


@pytest.fixture
def features(tmp_path):
    """Named keys, capture, and a storage with credentials, in folders whose names need quotes."""
    add_key(keys := tmp_path / "the $keys/keys.json", "billing", None, None)
    variables = {"AWS_ACCESS_KEY_ID": "hush-id", "AWS_SECRET_ACCESS_KEY": "hush $'secret"}
    variables["AWS_REGION"] = "north-1"
    return Features(keys, tmp_path / "a $b", 50, "s3://bucket/$(a) b", variables)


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
