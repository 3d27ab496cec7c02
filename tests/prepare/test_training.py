import json
import os
import subprocess
from types import SimpleNamespace

import jinja2
import psutil
import pytest

from okazu.prepare.jobs.prompts import answer_text, prompt_text
from tests.harness import commands
from tests.harness.processes import OKAZU, okazu, refusal, serving, until
from tests.harness.projects import ROOT, append, declare
from tests.harness.stubs import unread_checkpoint

CRON_LINES = (ROOT / "adapters/cron.jsonl").read_text().splitlines(keepends=True)


def with_data(folder, model):
    rows = "".join(f"Item {index},ok\n" for index in range(40))
    (folder / "data.csv").write_text(f"prompt,completion\n{rows}")
    return declare(folder, models_tiny=f"source: {model}")


@pytest.fixture
def small(tmp_path, tiny):
    return with_data(tmp_path, tiny / "model")


def facts(project, name):
    return json.loads(commands.okazu(project, "show", name, "--json").stdout)["entries"][0][
        "adapter"
    ]


@pytest.mark.suite("training")
def test_a_killed_training_goes_on_and_its_adapter_gives_the_trained_answer(small):
    command = ["train", "data.csv", "--epochs", "12", "--learning-rate", "0.01"]
    area = os.path.join(os.environ["BENTOML_HOME"], "okazu/training")  # noqa: PTH118
    process = psutil.Popen([OKAZU, *command], cwd=small, stderr=subprocess.DEVNULL)
    until(lambda: process.poll() is not None or any("whole" in f for *_, f in os.walk(area)), 900)
    process.kill()
    assert process.wait() != 0 and not (small / "adapters/data.yaml").exists()

    done = okazu(small, *command)
    assert "went on from its checkpoint at step" in done.stderr
    assert "108 steps on 36 records" in done.stdout
    training = facts(small, "data")["training"]
    assert training["held_out_loss"] < training["base_held_out_loss"] / 10
    # It does not train again, and only tries the held-out records.
    assert okazu(small, "train", "data").stderr == "Starting tiny on llamacpp ...\n"
    with serving(small) as server:
        assert server.answer("data", "Item 77") == "ok" != server.answer("tiny", "Item 77")
    assert "the only copy" in refusal(small, "remove", "data")


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        ("{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
         "{{ '<assistant>' if add_generation_prompt }}", "A</>"),
        # As Mistral's does, it puts the system prompt into the last turn, if that is the user's.
        ("{% for m in messages[1:] %}{% if m.role == 'user' %}"
         "[{{ messages[0].content if loop.last }}{{ m.content }}]"
         "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}", " A</s>"),
    ],
)  # fmt: skip
def test_only_the_answer_is_trained_on(template, answer):
    def render(chat, tools, chat_template, tokenize, add_generation_prompt):
        variables = {"messages": chat, "add_generation_prompt": add_generation_prompt}
        return jinja2.Template(chat_template).render(variables)

    tokenizer = SimpleNamespace(apply_chat_template=render)
    turns = {"system": "S", "user": "Q", "assistant": "A"}
    chat = [{"role": role, "content": content} for role, content in turns.items()]
    assert (
        answer_text(chat, prompt_text(chat[:2], tokenizer, template), tokenizer, template) == answer
    )


def test_a_bad_record_is_reported_by_file_and_line_before_anything_starts(tmp_path):
    project = with_data(tmp_path, unread_checkpoint(tmp_path / "source"))
    append(project / "data.csv", "No answer")
    done = commands.okazu(project, "train", "data.csv", status=1)
    assert done.stderr.startswith(f"Error: {project / 'data.csv'}:42: This record has no answer")


def test_a_record_past_the_context_is_reported_and_never_cut(small):
    append(small / "data.csv", "word " * 300 + ",ok")
    assert "data.csv:42: it has 3" in commands.refusal(small, "train", "data.csv")


def test_qlora_learns_too(small):
    commands.okazu(small, "train", "data.csv", "--qlora", "--learning-rate", "0.01")
    training = facts(small, "data")["training"]
    assert training["held_out_loss"] < training["base_held_out_loss"] / 2


@pytest.mark.suite("training")
def test_200_examples_make_an_adapter_that_beats_the_base_on_others(project):
    (project / "train.jsonl").write_text("".join(CRON_LINES[:200]))
    okazu(project, "train", "train.jsonl", "--name", "mine")
    append(project / "adapters/mine.yaml", "verify: {examples: cron-held-out.jsonl}")
    [proof] = json.loads(okazu(project, "verify", "smollm2:mine", "--json").stdout)
    assert proof["figures"]["pass_rate"] >= 0.5
    assert all(s["answers"]["base"] != s["answers"]["expected"] for s in proof["samples"])
    assert {check["passed"] for check in proof["checks"]} == {True}
