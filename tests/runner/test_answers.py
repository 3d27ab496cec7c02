"""Declared labels and schemas, on the fake engine. It favours a label that the prompt names."""

import json
import math

import anthropic
import openai
import pytest

from okazu.store.captures import read_captured
from tests.harness.commands import okazu, refusal
from tests.harness.inprocess import hosting
from tests.harness.processes import until
from tests.harness.stubs import add_adapter, stub_project, write_adapter

TEAMS = ["billing", "card lost", "card late", "other"]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project = stub_project(tmp_path_factory.mktemp("answers"))
    add_adapter(project, "router", f"labels: {', '.join(TEAMS)}")
    add_adapter(project, "zcut", f"labels: {', '.join(TEAMS)}\noutput: [{{cut: ' '}}]")
    add_adapter(project, "form", "json_schema: form.json")
    (project / "adapters/form.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    with hosting(project, OKAZU_CAPTURE=project / "captures") as server:
        yield server


def test_classify_has_vllms_shape_for_one_text_or_many(server):
    reply = server.post("/classify", model="router", input=["my card is late", "billing"]).json()
    assert (reply["object"], reply["model"]) == ("list", "router")
    assert [(each["index"], each["label"]) for each in reply["data"]] == [
        (0, "card late"),
        (1, "billing"),
    ]
    for each in reply["data"]:
        assert (each["labels"], each["num_classes"]) == (TEAMS, 4)
        assert sum(each["probs"]) == pytest.approx(1) and max(each["probs"]) > 0.9
    assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] > 5
    [alone] = server.post("/classify", input="billing").json()["data"]
    assert alone["probs"] == reply["data"][1]["probs"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"model": "cron", "input": "a"}, "cron has no labels.* one of router"),
        ({"model": "router"}, "Give input"),
        ({"model": "router", "input": ["a", ""]}, "input"),
        ({"model": "router", "input": ["a"] * 129}, "128"),
        ({"model": "router", "input": "a " * 9000}, "context"),
    ],
)
def test_a_bad_classification_names_its_cause(server, body, cause):
    import re

    reply = server.call("POST", "/classify", body)
    assert reply.status_code == 400 and re.search(cause, reply.json()["error"]["message"])


def test_every_dialect_answers_with_one_bare_label(server):
    text, probs = (
        "card lost",
        server.post("/classify", input="card lost").json()["data"][0]["probs"],
    )
    wild = {"temperature": 2, "max_tokens": 1, "n": 2, "stop": "card", "tools": [TOOL]}
    for choice in server.ask("router", text, **wild, logprobs=True, top_logprobs=2).choices:
        assert (choice.message.content, choice.finish_reason) == (text, "stop")
        [token] = choice.logprobs.content
        assert choice.probability == probs[1] == pytest.approx(math.exp(token.logprob))
        assert len(token.top_logprobs) == 2 and token.top_logprobs[1].token in TEAMS
    first, last = (chunk.choices[0] for chunk in server.ask("router", text, stream=True))
    assert (first.delta.content, last.probability) == (text, probs[1])
    assert server.client.completions.create(model="router", prompt=text).choices[0].text == text
    assert server.client.responses.create(model="router", input=text).output_text == text
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        chat = [{"role": "user", "content": text}]
        assert (
            client.messages.create(model="router", messages=chat, max_tokens=9).content[0].text
            == text
        )
    assert server.post("/prompt", model="router", prompt=text).text == text
    generated = server.post("/v1/generate", prompt=text, adapter_name="router").json()
    assert generated["outputs"][0]["text"] == text


def test_a_clients_schema_of_one_text_gets_the_label_in_it(server):
    def answer(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return json.loads(server.answer("router", "card lost", response_format=wanted))

    assert answer({"enum": TEAMS}) == "card lost"
    assert answer({"enum": ["billing", "card late"]}) == "card late"
    assert answer(SCHEMA | {"properties": {"a": {"type": "string"}}}) == {"a": "card lost"}
    named = {"$defs": {"Team": {"enum": TEAMS, "type": "string"}}}
    assert answer(SCHEMA | named | {"properties": {"a": {"$ref": "#/$defs/Team"}}}) == {
        "a": "card lost"
    }
    with pytest.raises(openai.BadRequestError, match="one of its labels"):
        answer(SCHEMA)
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        server.ask("router", "a", tools=[TOOL], tool_choice="required")


def test_query_shows_the_probability_apart_from_the_label(server):
    done = okazu(server.project, "query", "-m", "router", "--url", server.url, "billing")
    assert done.stdout == "billing\n" and done.stderr.startswith("(probability 0.9")


def test_a_classification_is_captured_and_can_be_corrected(server, tmp_path):
    reply = server.post("/classify", model="router", input=["other", "billing please"]).json()
    server.post("/v1/feedback", id=reply["id"], index=1, correction="card late")
    until(lambda: list(read_captured(server.project / "captures", "corrections")))
    file, captures = tmp_path / "next.jsonl", server.project / "captures"
    okazu(server.project, "dataset", "router", file, "--reviewed", OKAZU_CAPTURE=captures)
    [record] = map(json.loads, file.read_text().splitlines())
    assert [each["content"] for each in record["messages"]] == ["billing please", "card late"]


def test_a_declared_schema_holds_for_a_request_that_gives_none(server):
    """With a schema, the fake engine answers with the prompt itself."""
    for wanted in ({}, *({"response_format": {"type": t}} for t in ("text", "json_object"))):
        assert server.answer("form", '{"a": 1}', **wanted) == '{"a": 1}'
        with pytest.raises(openai.InternalServerError, match="keyword required"):
            server.answer("form", "{}", **wanted)
    own = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "array"}}}
    assert server.answer("form", "[]", response_format=own) == "[]"
    assert server.answer("cron", "{}").startswith("cron")


@pytest.mark.parametrize("prompt", ["a b a", [5, 6, 5]])
@pytest.mark.parametrize("model", ["cron", "router", "form"])
def test_echo_scores_the_prompt_whatever_is_declared(server, model, prompt):
    given = {"model": model, "prompt": prompt, "echo": True, "logprobs": 1}
    [choice] = server.client.completions.create(**given, max_tokens=1).choices
    report = choice.logprobs
    assert choice.text.startswith("a b a" if isinstance(prompt, str) else "<5><6><5>")
    assert report.token_logprobs[0] is report.top_logprobs[0] is None and len(report.tokens) == 4
    assert report.token_logprobs[1] < -5 and report.token_logprobs[2] == -0.1
    reply = server.client.completions.create(**given, max_tokens=0)
    assert reply.choices[0].logprobs.token_logprobs == report.token_logprobs[:3]
    assert reply.usage.completion_tokens == 0


def test_each_version_keeps_its_own_labels_during_a_canary(stub, fake):
    add_adapter(stub, "router", "labels: [a, b]")
    okazu(stub, "promote", "router", **fake)
    add_adapter(stub, "router", "labels: [a, b, c]")
    write_adapter(stub / "adapters/router.gguf", seed=2)
    okazu(stub, "promote", "router", "--share", "50%", **fake)
    with hosting(stub) as server:
        replies = [server.post("/classify", model="router", input="c") for _ in range(40)]
    found = {(r.headers["x-okazu-version"], r.json()["data"][0]["num_classes"]) for r in replies}
    assert found == {("router@1", 2), ("router@2", 3)}


def test_batch_and_python_give_the_probability(stub, fake, tmp_path, monkeypatch):
    import okazu as package

    add_adapter(stub, "router", "labels: [yes, no]")
    (rows := tmp_path / "in.txt").write_text("say no\n")
    okazu(stub, "batch", rows, out := tmp_path / "out.jsonl", "--model", "router", **fake)
    line = json.loads(out.read_text())
    for name, value in fake.items():
        monkeypatch.setenv(name, str(value))
    with package.LLM("router", project=stub) as llm:
        answer = llm.generate("say no")
    assert (answer.text, answer.probability) == (line["text"], line["probability"])
    assert answer.probabilities == {
        "yes": pytest.approx(1 - answer.probability),
        "no": answer.probability,
    }


def test_compare_shows_the_confusions_and_what_can_go_unreviewed(stub, fake, tmp_path):
    add_adapter(stub, "router", "labels: [yes, no]")
    rows = ["prompt,completion", *["say yes,YES"] * 6, "yes or no,maybe", "hm,maybe"]
    (examples := tmp_path / "a.csv").write_text("\n".join(rows))
    arguments = "compare", "cron", "router", "--examples", examples, "--report", tmp_path / "a.html"
    printed = okazu(stub, *arguments, **fake).stdout
    assert "75% at 95% accuracy (probability 0.99" in printed and " maybe as " in printed
    assert "75% at 99% accuracy" in (tmp_path / "a.html").read_text()
    [side] = json.loads(okazu(stub, *arguments, "--json", **fake).stdout)["confidence"]
    assert (side["name"], side["unreviewed_99"]) == ("router@1", 0.75)


@pytest.mark.parametrize(
    ("declared", "file", "cause"),
    [
        ("labels: [a]", "", "from 2 to 1000"),
        ("labels: a, b, a", "", "a is there twice"),
        ("labels: [a, b]\njson_schema: s.json", "{}", "Keep one of the two"),
        ("json_schema: absent.json", "", "cannot read the json_schema absent.json"),
        ("json_schema: {type: object}", "", "it names a file"),
        ("json_schema: s.json", "[1]", "holds no JSON Schema"),
        ("json_schema: s.json", '{"type": "thing"}', "not a valid JSON Schema"),
        ("json_schema: s.json", '{"$ref": "https://example.invalid/a"}', "points outside"),
    ],
)
def test_a_bad_declaration_names_its_file_and_its_cause(stub, fake, declared, file, cause):
    add_adapter(stub, "bad", declared)
    (stub / "adapters/s.json").write_text(file)
    error = refusal(stub, "prepare", **fake)
    assert "adapters/bad.yaml" in error and cause in error


def test_a_filter_cuts_no_label(server):
    [found] = server.post("/classify", model="zcut", input="card lost").json()["data"]
    assert found["label"] == server.answer("zcut", "card lost") == "card lost"


def test_edited_labels_go_before_an_earlier_decision_in_storage(home, stub, fake, tmp_path):
    (storage := tmp_path / "storage").mkdir()
    add_adapter(stub, "router", "labels: [a, b]")
    okazu(stub, "promote", "router", OKAZU_STORAGE=storage, **fake)
    add_adapter(stub, "router", "labels: [a, b, c]")
    with hosting(stub, OKAZU_STORAGE=storage) as server:
        assert server.post("/classify", input="c").json()["data"][0]["labels"] == ["a", "b", "c"]
