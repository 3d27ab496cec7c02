"""Each dialect's exact replies, on the fake engine, whose answer is known: "base ", the prompt's
end, then dots. The other modules here show the same features on the real engines."""

import json

import pytest

from tests.api.test_dialects import events
from tests.harness.inprocess import hosting
from tests.harness.stubs import add_adapter, stub_project

DECLARED = {
    "asked": "prompt_template: '<{prompt}>'\ngeneration: {max_new_tokens: 3}",
    "hidden": "output: [{redact: '\\d+', with: '#'}, {cut: END}, {block: bad}]",
}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project = stub_project(tmp_path_factory.mktemp("dialects"))
    for name, text in DECLARED.items():
        add_adapter(project, name, text)
    with hosting(project, "stub", "stub-q4") as server:
        yield server


def after_name(text):
    return text.partition(" ")[2]


def test_an_openai_chat_has_its_whole_and_its_streamed_shape(server):
    body = {"messages": HI, "max_tokens": 3, "n": 2}
    reply = server.post("/v1/chat/completions", **body).json()
    assert (reply["object"], reply["model"]) == ("chat.completion", "stub")
    assert [
        (c["index"], c["message"]["content"], c["finish_reason"]) for c in reply["choices"]
    ] == [
        (0, "base Hi.", "length"),
        (1, "base Hi.", "length"),
    ]
    assert reply["usage"] == {"prompt_tokens": 1, "completion_tokens": 6, "total_tokens": 7}
    options = {"stream": True, "stream_options": {"include_usage": True}}
    streamed = server.post("/v1/chat/completions", **body, **options)
    assert streamed.headers["Content-Type"].startswith("text/event-stream")
    assert streamed.text.endswith("data: [DONE]\n\n")
    *chunks, last = events(streamed)
    assert (last["choices"], last["usage"]) == ([], reply["usage"])
    assert {(each["object"], each["id"]) for each in chunks} == {
        ("chat.completion.chunk", last["id"])
    }


def test_an_openai_completion_echoes_each_prompt_and_gives_logprobs(server):
    create = server.client.completions.create
    reply = create(model="stub", prompt=["a", "b"], n=2, max_tokens=2, echo=True)
    assert [each.text for each in reply.choices] == ["abase a"] * 2 + ["bbase b"] * 2
    report = create(model="stub", prompt="a", max_tokens=3, logprobs=2).choices[0].logprobs
    assert (report.tokens, report.text_offset) == (["base ", "a", "."], [0, 5, 6])
    assert [max(top.values()) for top in report.top_logprobs] == report.token_logprobs


@pytest.mark.parametrize(
    ("route", "field"),
    [
        *((each, "model") for each in ("/v1/completions", "/generate", "/completion", "/prompt")),
        *((each, "adapter_name") for each in ("/generate", "/v1/generate", "/v1/generate_stream")),
    ],
)
def test_every_dialect_reaches_the_adapter_and_the_variant_that_it_names(server, route, field):
    before = server.metric("okazu_requests_total", model="stub-q4", adapter="support")
    assert "support:" in server.post(route, prompt="Hi", **{field: "Stub-Q4:Support"}).text
    assert server.metric("okazu_requests_total", model="stub-q4", adapter="support") == before + 1
    refused = server.call("POST", route, {"prompt": "Hi", field: "suport"})
    assert refused.status_code == 404 and "Did you mean support?" in refused.text


def test_generate_gives_both_shapes_and_streams_all_the_text_so_far(server):
    body = {"prompts": ["a", "b"], "n": 2, "max_new_tokens": 2}
    whole = {"completion": ["base a", "base b"], "text": ["abase a"] * 2 + ["bbase b"] * 2}
    assert server.post("/generate", **body).json() == whole
    assert json.loads(server.post("/generate", **body, stream=True).text.splitlines()[-1]) == whole
    assert server.post("/generate", prompt="a").json()["completion"] == "base a" + "." * 14


def test_llama_servers_reply_has_its_counts_and_how_it_stopped(server):
    reply = server.post("/completion", prompt="a b", n_predict=3, return_tokens=True).json()
    assert len(reply.pop("tokens")) == 3
    assert reply == {
        **{"index": 0, "content": "base a b.", "stop": True, "model": "stub", "truncated": False},
        **{"stop_type": "limit", "tokens_evaluated": 2, "tokens_predicted": 3},
        "stopping_word": "",
    }
    both = server.post("/completions", prompt=["a", "b"], n_predict=9, stop=["."]).json()
    assert [(each["content"], each["stop_type"]) for each in both] == [
        ("base a", "word"),
        ("base b", "word"),
    ]
    chunks = events(server.post("/completion", prompt="a", n_predict=2, stream=True))
    assert [each["stop"] for each in chunks] == [False, False, True]
    assert server.call("GET", "/health").json() == {"status": "ok"}


def test_openllms_stream_adds_up_to_its_whole_reply(server):
    body = {"prompt": "a b", "llm_config": {"max_new_tokens": 3}}
    whole = server.post("/v1/generate", **body).json()
    [output] = whole["outputs"]
    assert (output["text"], output["finish_reason"]) == ("base a b.", "length")
    assert (len(whole["prompt_token_ids"]), whole["finished"]) == (2, True)
    chunks = events(server.post("/v1/generate_stream", **body))
    assert [each["finished"] for each in chunks] == [False, False, True]
    assert [each["outputs"][0]["token_ids"][0] for each in chunks] == output["token_ids"]
    total = chunks[-1]["outputs"][0]["cumulative_logprob"]
    assert total == pytest.approx(output["cumulative_logprob"]) and total < 0
    assert server.post("/v1/metadata").json()["model_id"] == "stub"
    assert server.post("/v1/helpers/messages", messages=HI).text == "user: Hi\n"


def test_a_declared_template_and_length_hold_until_a_request_says_otherwise(server):
    def asked(**body):
        return after_name(server.post("/prompt", model="asked", **body).text)

    assert asked(prompt="Hi") == "<Hi>."
    assert asked(prompt="Hi", raw=True, max_tokens=2) == asked(messages=HI, max_tokens=2) == "Hi"
    echoed = json.loads(server.post("/v1/metadata").json()["configuration"])
    reply = server.post("/v1/generate", adapter_name="asked", prompt="Hi", llm_config=echoed)
    assert after_name(reply.json()["outputs"][0]["text"]) == "<Hi>."


@pytest.mark.parametrize(
    ("prompt", "text", "reason"),
    [
        ("pin 1234", "pin #.", "length"),
        ("a END b", "a ", "stop"),
        ("a bad b", "a ", "content_filter"),
    ],
)
def test_a_filter_rewrites_or_ends_a_stream(server, prompt, text, reason):
    chunks = [each.choices[0] for each in server.ask("hidden", prompt, max_tokens=3, stream=True)]
    assert after_name("".join(each.delta.content or "" for each in chunks)) == text
    assert chunks[-1].finish_reason == reason


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        ("/v1/completions", {"prompt": [1000]}, "has no token 1000"),
        ("/v1/completions", {"model": "hidden", "logprobs": 1}, "would show"),
        ("/generate", {"prompt": ["a"] * 65, "n": 2}, "over 128"),
        ("/generate", {"best_of": 3}, "use_beam_search"),
        ("/generate", {"use_beam_search": True, "n": 2}, "vllm"),
        ("/generate", {"min_tokens": 5}, "min_tokens"),
        ("/completion", {"mirostat": 2}, "mirostat"),
        ("/completion", {"lora": [{"id": 0}]}, "In place of lora"),
        ("/completion", {"logit_bias": [["a", 1]]}, "token id"),
        ("/completion", {"model": "hidden", "n_probs": 1}, "would show"),
        ("/v1/generate", {"prompt": ""}, "prompt"),
        ("/v1/generate", {"llm_config": {"num_beams": 4}}, "num_beams"),
        ("/v1/generate_stream", {"stop_token_ids": [2]}, "stop_token_ids"),
        ("/prompt", {"messages": HI}, "either a prompt"),
        ("/prompt", {"raw": True, "system": "S"}, "no place for a system prompt"),
        ("/prompt", {"temprature": 0}, "Did you mean temperature?"),
    ],
)
def test_what_a_dialect_cannot_follow_gets_a_400_that_names_it(server, route, fields, message):
    reply = server.call("POST", route, {"prompt": "Hi"} | fields)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"], reply.text


def test_tools_are_refused_where_the_template_has_none(server):
    body = {"messages": HI, "tools": [{"type": "function", "function": {"name": "clock"}}]}
    reply = server.call("POST", "/v1/chat/completions", body)
    assert reply.status_code == 400 and "has no place for tools" in reply.text
