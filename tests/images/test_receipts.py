"""The commands of docs/images.md, on SmolVLM. RECEIPTS_STORE keeps a training for later runs."""

import base64
import json
import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from okazu.store.lock import Lock
from tests.harness.images import chat, gap, peft_steps, served_steps
from tests.harness.processes import BENTOML, okazu, run, serving
from tests.harness.projects import ROOT, declare

pytestmark = pytest.mark.suite("receipts")
PROMPT = "Read this receipt."
SERVED = {"llamacpp": "smolvlm-q8_0", "vllm": "smolvlm"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("receipts")
    project, env = (
        folder / "project",
        {"BENTOML_HOME": os.getenv("RECEIPTS_STORE", folder / "home")},
    )
    okazu(folder, "init", "--empty", project)
    run(project, sys.executable, ROOT / "scripts/examples/receipts.py", "receipts")
    page = (ROOT / "docs/images.md").read_text()
    for line in re.findall(r"^okazu ((?:add|train) .*)", page, re.MULTILINE):
        print(okazu(project, *shlex.split(line, comments=True), **env).stdout)
    return project, env


def records(project):
    lines = map(json.loads, (project / "receipts/test.jsonl").read_text().splitlines())
    return [
        (project / "receipts" / each["image"], json.loads(each["completion"])) for each in lines
    ]


def read(server, model, file):
    fields = {"model": model, "messages": chat(file, PROMPT), "temperature": 0, "max_tokens": 50}
    return server.client.chat.completions.create(**fields).choices[0].message.content


def share_right(server, model, cases):
    def marks(case):
        try:
            found = dict(json.loads(read(server, model, case[0])))
        except (ValueError, TypeError):
            found = {}
        return [found.get(name) == value for name, value in case[1].items()]

    with ThreadPoolExecutor(4) as pool:
        every = [mark for each in pool.map(marks, cases) for mark in each]
    print(model, sum(every), "of", len(every))
    return sum(every) / len(every)


@pytest.mark.parametrize("engine", SERVED)
def test_it_is_verified(job, engine):
    project, env = job
    print(verified := okazu(project, "verify", SERVED[engine], OKAZU_ENGINE=engine, **env).stdout)
    assert f"{SERVED[engine]}:receipts: passed" in verified
    assert "its LoRA on the image encoder is applied" in verified


@pytest.mark.parametrize("engine", SERVED)
def test_a_bento_reads_receipts_in_an_empty_home(job, engine, tmp_path):
    (project, env), model, cases = job, SERVED[engine], records(job[0])
    built = okazu(project, "build", model, "--json", OKAZU_ENGINE=engine, **env)
    tag, empty = json.loads(built.stdout)["tag"], {"BENTOML_HOME": tmp_path / "home"}
    run(tmp_path, BENTOML, "export", tag, tmp_path / "a.tar", **env)
    run(tmp_path, BENTOML, "import", tmp_path / "a.tar", **empty)
    with serving(tmp_path, tag, program=BENTOML, **empty) as server:
        assert f"{model} is ready on {engine}" in server.log
        assert share_right(server, "receipts", cases) >= 0.9
        assert share_right(server, model, cases[:2]) <= 0.5
        data = base64.b64encode((file := cases[0][0]).read_bytes()).decode()
        source = {"type": "base64", "media_type": "image/jpeg", "data": data}
        content = [{"type": "image", "source": source}, {"type": "text", "text": PROMPT}]
        with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
            fields = {"model": "receipts", "max_tokens": 50, "extra_body": {"temperature": 0}}
            reply = client.messages.create(
                messages=[{"role": "user", "content": content}], **fields
            )
        assert reply.content[0].text == read(server, "receipts", file)


@pytest.mark.parametrize("engine", SERVED)
def test_in_float32_it_agrees_with_peft(job, engine):
    (project, env), name = job, f"exact-{engine}"
    declare(project, **{f"models_{name}": f"base: smolvlm\ndtype: float32\nengine: {engine}"})
    asked = [(file, PROMPT) for file, _ in records(project)[:2]]
    with serving(project, program=BENTOML, OKAZU_MODELS=name, **env) as server:
        found = [served_steps(server, "receipts", parts) for parts in asked]
    locked = Lock.of(project).models[name]
    base, adapter = (
        f"{env['BENTOML_HOME']}/models/{ref.tag.replace(':', '/')}"
        for ref in (locked.root, locked.versions()[0].weights)
    )
    print(gaps := list(map(gap, found, peft_steps(base, [(adapter, each) for each in asked]))))
    assert max(gaps) < 0.05
