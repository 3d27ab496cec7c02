import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import bentoml
import pytest

from okazu.bundle.sizing import needs_of
from okazu.store.lock import Lock
from tests.bundle.conftest import QUESTIONS, built, names_in
from tests.engines.sizes import GIB, model
from tests.harness.evidence import judge
from tests.harness.hub import hub
from tests.harness.processes import BENTOML, free_port, offline, okazu, refusal, run, serving
from tests.harness.projects import CRON, append

PROXIES = ["HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"]


def test_a_bento_pins_what_it_serves_and_nothing_else(shipped):
    bento = shipped[1]
    assert names_in(bento) == ["cron.gguf", "smollm2-q4", "smollm2.tokenizer", "support.gguf"]
    assert list(Lock.of(Path(bento.path, "src")).models) == ["smollm2-q4"]
    assert not Path(bento.path, "src/adapters").exists()
    requirements = bento.info.image.python_requirements
    assert "bentoml==" in requirements and not re.search("torch|peft|okazu|://", requirements)
    assert "build-essential" not in Path(bento.path, "env/docker/Dockerfile").read_text()


def test_a_cpu_machine_builds_the_gpu_bento(for_gpu):
    assert names_in(for_gpu) == ["cron.plain", "smollm2", "smollm2.tokenizer", "support.plain"]
    assert for_gpu.info.services[0].config["resources"]["gpu"] == 1
    assert "vllm==" in Path(for_gpu.path, "env/docker/okazu/vllm-cuda.txt").read_text()
    assert "vllm-cuda" in for_gpu.info.image.commands[0]


def test_only_the_gpu_image_looks_for_a_driver(shipped, for_gpu, tmp_path):
    program = tmp_path / "docker"
    program.write_text('#!/bin/sh\nfor context; do :; done\ncat "$context/Dockerfile"')
    program.chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    on_cpu, on_gpu = (
        okazu(tmp_path, "containerize", bento.tag, PATH=path).stderr
        for bento in (shipped[1], for_gpu)
    )
    assert "HEALTHCHECK" in on_cpu and "nvidia" not in on_cpu
    assert "ENV PATH=${PATH}:/usr/local/nvidia/bin\n" in on_gpu
    for text in (on_gpu, Path(for_gpu.path, "env/docker/Dockerfile").read_text()):
        assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64\n" in text


class TestInAnEmptyHome:
    @pytest.fixture(scope="class")
    @staticmethod
    def moved(shipped, tmp_path_factory):
        project, bento = shipped
        with serving(project, "smollm2-q4") as server:
            before = [server.answer(*question) for question in QUESTIONS]
        folder = tmp_path_factory.mktemp("elsewhere")
        env = {"BENTOML_HOME": folder / "home"}
        run(folder, BENTOML, "export", bento.tag, folder / "a.tar")
        run(folder, BENTOML, "import", folder / "a.tar", **env)
        return folder, bento.tag, env, before

    def test_it_gives_the_same_answers_and_asks_nothing_of_the_network(self, moved):
        folder, tag, env, before = moved
        with hub({}) as (url, requests):
            env = env | dict.fromkeys(PROXIES, url) | {"BENTOML_DO_NOT_TRACK": ""}
            with serving(folder, tag, program=BENTOML, **env) as server:
                assert [server.answer(*question) for question in QUESTIONS] == before
        assert before[0] == CRON and len(set(before)) == 3
        assert requests == []

    def test_it_gives_the_same_answers_with_no_network(self, moved):
        folder, tag, env, before = moved
        assert offline(folder, QUESTIONS, BENTOML, "serve", tag, **env)["answers"] == before

    @pytest.mark.parametrize("damage", ["missing", "altered"])
    def test_a_damaged_weight_file_stops_the_start_and_is_named(self, moved, damage):
        folder, tag, env, _ = moved
        [file] = folder.glob("home/models/cron.gguf/*/adapter.gguf")
        content = file.read_bytes()
        file.unlink()
        if damage == "altered":
            file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        address = ["--host", "127.0.0.1", "--port", free_port()]
        try:
            error = run(folder, BENTOML, "serve", tag, *address, status=1, **env).stderr
        finally:
            file.write_bytes(content)
        assert f"Error: {file} " in error and damage in error


def test_a_stale_lock_is_refused_unless_allowed(project):
    okazu(project, "prepare", "smollm2", "--engine", "llamacpp")
    append(project / "models/smollm2.yaml", "context_length: 256")
    assert "stale: smollm2 changed" in run(project, BENTOML, "build", status=1).stderr
    bento = built(project, "--allow-stale")
    assert Lock.of(Path(bento.path, "src")).models["smollm2"].options.context_length is None
    shutil.copy(project / "adapters/support/adapter_model.safetensors", project / "adapters/cron")
    assert re.match(
        r"okazu.lock is stale: smollm2, cron .*okazu prepare", refusal(project, "build")
    )


def test_evidence_goes_along_and_a_failure_is_refused_unless_allowed(project):
    append(project / "adapters/cron.yaml", "  min_pass_rate: 0.99")
    okazu(project, "prepare", "smollm2", "--engine", "llamacpp")
    proof = judge(project, "cron@1", False, "smollm2")
    refused = refusal(project, "build", "--engine", "vllm")
    assert "cron@1 failed `okazu verify` on smollm2" in refused
    done = run(project, BENTOML, "build", "-o", "tag", OKAZU_ALLOW_FAILED=1)
    bento = bentoml.get(done.stdout.strip().rpartition("__tag__:")[2])
    shipped = Lock.of(Path(bento.path, "src")).models["smollm2"].adapters["cron"].stable.evidence
    assert (shipped.tag, shipped.result) == (proof.tag, "failed")


def test_the_users_own_image_and_resources_stay_and_a_secret_is_refused(project):
    image = 'bentoml.images.Image(base_image="own", lock_python_packages=False)'
    image += '.system_packages("jq").python_packages("six")'
    service = project / "service.py"
    text = service.read_text().replace("name=", f'image={image}, resources={{"cpu": 7}}, name=')
    service.write_text(text)
    info = built(project, "--engine", "llamacpp").info
    assert (info.image.base_image, info.services[0].config["resources"]["cpu"]) == ("own", 7)
    assert info.image.commands[-1].endswith("jq") and "six" in info.image.python_requirements
    append(project / "bentofile.yaml", "envs: [{name: OKAZU_API_KEY, value: hunter2}]")
    assert "envs gives OKAZU_API_KEY a value" in refusal(project, "build")


def test_a_replica_is_sized_from_the_model():
    on_cpu, on_gpu = (needs_of([(engine, model())]) for engine in ("llamacpp", "vllm"))
    assert (on_cpu.gpus, on_cpu.memory_gib, on_cpu.concurrency) == (0, 21, 4)
    assert (on_gpu.gpus, on_gpu.gpu_gib, on_gpu.concurrency) == (1, 22, 12)
    large = needs_of([("vllm", replace(model(tensor_parallel=4), size=140 * GIB))])
    assert (large.gpus, large.gpu_gib) == (4, 42) and large.start_seconds > on_gpu.start_seconds
