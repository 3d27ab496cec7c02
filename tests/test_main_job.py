"""The job that okazu is for, at a size that people serve, with the commands that they type."""

import shutil

import pytest

from tests.harness.processes import BENTOML, okazu, serving

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEAMS = {
    "RED": ["I was charged twice.", "Send me my invoice.", "I want a refund.", "My card failed."],
    "BLUE": ["Where is my parcel?", "The delivery is late.", "Ship it faster.", "The box is torn."],
}
UNSEEN = {"My invoice is wrong.": "RED", "My parcel is late.": "BLUE"}


def write_csv(file, pairs):
    file.write_text("prompt,completion\n" + "".join(f"{text},{team}\n" for text, team in pairs))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The project, and the variable that gives it a store of its own."""
    folder = tmp_path_factory.mktemp("job")
    project, env = folder / "project", {"BENTOML_HOME": folder / "bentoml"}
    okazu(folder, "init", "--empty", project)
    added = okazu(project, "add", MODEL, "--name", "smol", **env)
    assert f"Downloading 3.4 GB from {MODEL}" in added.stderr
    write_csv(project / "teams.csv", [(text, team) for team in TEAMS for text in TEAMS[team]])
    print(okazu(project, "train", "teams.csv", "--epochs", 8, **env).stdout)
    write_csv(project / "unseen.csv", UNSEEN.items())
    with (project / "adapters/teams.yaml").open("a") as declaration:
        declaration.write("verify:\n  examples: ../unseen.csv\n  min_pass_rate: 100%\n")
    okazu(project, "add", "smol", "--quantize", "q4_k_m", **env)
    yield project, env
    shutil.rmtree(folder)


@pytest.mark.suite("main-job")
@pytest.mark.parametrize(("engine", "model"), [("llamacpp", "smol-q4_k_m"), ("vllm", "smol")])
def test_a_trained_adapter_is_verified_and_served(job, engine, model):
    project, env = job
    assert_verified_and_served(project, engine, model, env | {"OKAZU_ENGINE": engine})


@pytest.mark.suite("gpu")
def test_a_gpu_does_the_job_unasked(job):
    project, env = job
    log = assert_verified_and_served(project, "vllm", "smol", env)
    assert ", on GPU " in log


def assert_verified_and_served(project, engine, model, env):
    """Return the server's log."""
    env = env | {"OKAZU_MODELS": model}
    verified = okazu(project, "verify", model, **env).stdout
    print(verified)
    assert f"{model}:teams: passed" in verified and "2 of 2 pass (" in verified
    with serving(project, program=BENTOML, **env) as server:
        assert f"{model} is ready on {engine}" in server.log
        for prompt, team in UNSEEN.items():
            assert server.answer("teams", prompt) == team
            assert team not in server.answer(model, prompt, max_tokens=8)
        stream = server.ask(model, "What is the capital of France?", stream=True, max_tokens=12)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        return server.log
