"""A tiny model of each family goes through add, train, verify and serve, on each of its engines.

Random weights never reason or call a tool, so `train` teaches an adapter three answers by heart.
"""

import json
import re
from dataclasses import asdict

import pytest

from okazu.engines.installs.llamacpp_build import llama_source
from okazu.settings import load_settings
from tests.harness import commands
from tests.harness.chats import assert_read_as, drawn_chats, expected_tokens
from tests.harness.families import CASES, WITH_IMAGES
from tests.harness.inprocess import really_hosting
from tests.harness.projects import ROOT, append, declare
from tests.harness.reference import peft_answers
from tests.harness.warm import with_torch

ALL = CASES | WITH_IMAGES
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "Now.", "parameters": PLACE},
}
CALL = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
HI, ASK = ({"role": "user", "content": text} for text in ("Hi", "Weather in Oslo?"))
THOUGHT = "They greet me."


def cases():
    """One dense model with reasoning and one with experts stand for all in `scripts/test`."""
    for name, case in ALL.items():
        for engine in case.engines:
            is_usual = (name, engine) in {("qwen3", "llamacpp"), ("qwen3moe", "llamacpp")}
            check = "vllm-families" if engine == "vllm" else "families"
            suite = "engines" if is_usual else check
            yield pytest.param(name, engine, marks=pytest.mark.suite(suite), id=f"{name}-{engine}")


@pytest.fixture(scope="module")
def made(tmp_path_factory, entries):
    """For a family's name, its project, which is made on first use beside its models."""
    folder = tmp_path_factory.mktemp("families")

    def project_of(name):
        project, case = folder / f"{name}-project", ALL[name]
        if not (project / "adapters/taught.yaml").exists():
            given = json.dumps({name: asdict(case)})
            sources = entries["smollm2"], llama_source(load_settings())
            with_torch("torch_families.py", *sources, folder, stdin=given)
            declare(project)
            commands.okazu(project, "add", folder / name)
            append(project / f"models/{name}.yaml", "context_length: 1024\nslots: 2")
            commands.okazu(project, "add", folder / f"{name}-foreign", "--name", "foreign")
            teach(project, case)
        return project

    return project_of


def teach(project, case):
    thought = {"reasoning_content": THOUGHT} if case.reasons else {}
    records = [{"messages": [HI, {"role": "assistant", "content": "Hello there."} | thought]}]
    if case.calls:
        records.append(
            {"messages": [ASK, {"role": "assistant", "tool_calls": [CALL]}], "tools": [TOOL]}
        )
    (project / "taught.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = ["--epochs", 35, "--batch-size", 1, "--learning-rate", 0.005, "--rank", 32]
    commands.okazu(project, "train", "taught.jsonl", *options)
    (project / "greeting.jsonl").write_text(json.dumps(records[0]))


@pytest.mark.parametrize(("name", "engine"), list(cases()))
def test_a_family_is_served_as_trained(made, name, engine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project, case = made(name), ALL[name]
    takes_tools = case.calls and engine != "transformers"
    file = project / "adapters/taught.yaml"
    examples = f"verify: {{examples: ../{'taught' if takes_tools else 'greeting'}.jsonl}}"
    file.write_text(file.read_text().partition("verify:")[0] + examples)
    env = {"OKAZU_ENGINE": engine}
    verified = commands.okazu(project, "verify", "taught", **env).stdout
    assert re.search(r"examples +ok +(\d) of \1 pass", verified), verified

    base, noisy = project.parent / name, project.parent / f"{name}-noisy"
    alone, adapted = peft_answers(base, [(None, "Hello there"), (noisy, "Hello there")])
    assert alone["logprobs"] != adapted["logprobs"]
    markers = [case.end, *case.special.split()]
    drawn = drawn_chats(8, markers, calls=case.calls)
    [tokens] = expected_tokens(
        [{"folder": base, "template": None, "markers": markers, "chats": drawn}]
    )
    chats = [pair for pair in zip(drawn, tokens, strict=True) if len(pair[1]) < 1000]
    assert len(chats) >= 6
    with really_hosting(project, **env) as server:
        for model, expected in (("foreign", adapted), (name, alone)):
            assert_same_tokens(server, model, expected)
        for chat, tokens in chats:
            assert_read_as(server, name, chat, tokens, engine, case.opening)
        assert_it_reasons(server, case, engine)
        if takes_tools:
            assert_it_calls(server)


def assert_same_tokens(server, model, expected):
    """As a completion, because a chat's answer would be parted into reasoning and the rest."""
    count = len(expected["logprobs"])
    assert count >= 4, "this prompt is near a tie too early to show anything"
    fields = {"prompt": expected["prompt_ids"], "max_tokens": count, "temperature": 0}
    [choice] = server.client.completions.create(model=model, logprobs=1, **fields).choices
    assert choice.text == expected["text"]
    assert choice.logprobs.token_logprobs == pytest.approx(expected["logprobs"], abs=0.03)


def assert_it_reasons(server, case, engine):
    reply = server.ask("taught", "Hi")
    deltas = [chunk.choices[0].delta for chunk in server.ask("taught", "Hi", stream=True)]
    scored = server.ask("taught", "Hi", logprobs=True).choices[0].message
    for parts in ([reply.choices[0].message], deltas, [scored]):
        thought = "".join(getattr(each, "reasoning_content", "") for each in parts)
        assert "".join(each.content or "" for each in parts).strip() == "Hello there."
        assert thought.strip() == (THOUGHT if case.reasons else "")
    if not case.reasons:
        return
    reasoned = reply.usage.completion_tokens_details.reasoning_tokens
    assert 4 <= reasoned <= reply.usage.completion_tokens - 3
    if case.model_type != "gpt_oss":  # It always reasons.
        quiet = server.ask("taught", "Hi", reasoning_effort="none", max_tokens=4)
        assert quiet.usage.prompt_tokens > reply.usage.prompt_tokens
    if engine != "transformers":
        # It leaves no room for blanks, of which random weights would write no end on vLLM.
        held = {"name": "a", "schema": {"enum": [{"a": 1}]}}
        shaped = server.ask(
            "taught",
            "Hi",
            max_tokens=200,
            response_format={"type": "json_schema", "json_schema": held},
        )
        assert json.loads(shaped.choices[0].message.content) == {"a": 1}
        assert shaped.choices[0].message.reasoning_content.strip() == THOUGHT


def assert_it_calls(server):
    fields = {"model": "taught", "tools": [TOOL], "temperature": 0}
    [choice] = server.client.chat.completions.create(
        messages=[ASK], max_tokens=80, **fields
    ).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    assert choice.finish_reason == "tool_calls"
    # Mistral's template takes only ids of nine characters.
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Snow."}
    history = [ASK, {"role": "assistant", "tool_calls": [CALL]}, result]
    assert server.client.chat.completions.create(messages=history, max_tokens=1, **fields).usage


def test_the_docs_table_of_families_is_these_cases():
    names = {"llamacpp": "llama.cpp", "vllm": "vLLM", "transformers": "transformers"}
    rows = [
        [case.title, ", ".join(map(names.get, case.engines))]
        + ["yes" if each else "no" for each in (case.reasons, case.calls)]
        for case in ALL.values()
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert f"|---|---|---|---|\n{table}\n" in (ROOT / "docs/families.md").read_text()
