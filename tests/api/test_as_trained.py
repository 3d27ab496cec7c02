"""On each engine, the model reads what it was trained on, and the client gets what it wrote."""

from collections import Counter
from pathlib import Path

import pytest

from tests.api.conftest import served_by
from tests.harness.chats import assert_read_as, drawn_chats, expected_tokens
from tests.harness.projects import CRON_PROMPT

GREEDY = {"model": "smollm2", "temperature": 0}
FRANCE, MARKERS = "The capital of France is", ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]


@pytest.fixture(scope="session")
def chats(entries):
    template = Path(__file__).with_name("tools_template.jinja").read_text()
    case = {"folder": entries["smollm2"], "template": template, "markers": MARKERS}
    drawn = drawn_chats(8, MARKERS)
    return list(zip(drawn, *expected_tokens([case | {"chats": drawn}]), strict=True))


def complete(server, prompt, **fields):
    return server.client.completions.create(prompt=prompt, **GREEDY | fields).choices[0]


def test_drawn_chats_are_read_as_under_transformers(server, chats):
    fitting = [(chat, tokens) for chat, tokens in chats if len(tokens) < 500]
    assert sum("tools" in chat for chat, _ in fitting) >= 2
    for chat, tokens in fitting:
        assert_read_as(server, "smollm2", chat, tokens, server.engine_name)


def test_a_marker_comes_back_as_typed(server):
    prompt = "Copy this: price <|USD|> 5"
    tokens = server.post("/tokenize", messages=[{"role": "user", "content": prompt}]).json()
    assert prompt in server.post("/detokenize", tokens=tokens["tokens"]).json()["prompt"]
    assert "\u200b" not in server.answer("smollm2", prompt, max_tokens=12)


def test_a_begun_stop_string_is_part_of_the_answer_with_its_real_tokens(server):
    plain = complete(server, FRANCE, max_tokens=3, logprobs=1)
    assert complete(server, FRANCE, max_tokens=1, stop=["Parisian"]).text == " Paris"
    held = complete(server, FRANCE, max_tokens=3, logprobs=1, stop=[" Paris!", *"12345"])
    assert (held.text, held.logprobs.tokens) == (plain.text, plain.logprobs.tokens)
    assert held.logprobs.text_offset == plain.logprobs.text_offset
    cut = complete(server, FRANCE, max_tokens=9, logprobs=1, stop=["is" + plain.logprobs.tokens[1]])
    assert (cut.text, cut.logprobs.tokens, cut.finish_reason) == (" Par", [" Paris"], "stop")


def test_each_token_of_a_character_has_its_logprob(server):
    choice = complete(server, "🦊狐🦊狐🦊狐🦊狐🦊狐", max_tokens=8, logprobs=0)
    assert len(choice.logprobs.token_logprobs) == 8


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_leaves_out_the_prompt(server, penalty):
    prompt = f"Paris Paris Paris Paris. {FRANCE}"
    assert complete(server, prompt, max_tokens=1, **{penalty: 2}).text == " Paris"


@served_by(vllm="vllm")
def test_a_penalty_counts_the_whole_answer(server):
    fields = {"max_tokens": 130, "logprobs": 5, "extra_body": {"ignore_eos": True}}
    report, seen = complete(server, FRANCE, frequency_penalty=2, **fields).logprobs, Counter()
    for token, likeliest in zip(report.tokens, report.top_logprobs, strict=True):
        scores = {each: logprob - 2 * seen[each] for each, logprob in likeliest.items() if each}
        assert not token or scores[token] >= max(scores.values()) - 1e-3
        seen[token] += 1


@served_by(fake="quick")
def test_max_tokens_past_the_context_is_cut_to_fit(server):
    fields = {"prompt": "one " * 505, "max_tokens": 32_000, "ignore_eos": True}
    reply = server.post("/v1/completions", **GREEDY, **fields).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert 511 <= reply["usage"]["total_tokens"] <= 512


def test_a_begun_answer_is_continued(server):
    asked = {"role": "user", "content": "What is the capital of France?"}
    fields = {"messages": [asked, {"role": "assistant", "content": FRANCE}], "max_tokens": 1}
    reply = server.post("/v1/chat/completions", **GREEDY, **fields, continue_final_message=True)
    assert reply.json()["choices"][0]["message"]["content"] == " Paris"
    assert server.post("/v1/messages", **GREEDY, **fields).json()["content"][0]["text"] == " Paris"


@served_by(transformers=None)
def test_a_begun_answer_is_continued_beside_tools(server):
    turns = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
    fields = {"messages": turns, "tools": [{"name": "f", "input_schema": {"type": "object"}}]}
    reply = server.post("/v1/messages", **GREEDY, **fields, max_tokens=2).json()
    assert reply["content"][0]["text"] == " 4"


def test_messages_names_the_stop_sequence(server):
    fields = {"model": "cron", "temperature": 0, "max_tokens": 20, "stop_sequences": ["x", " * "]}
    reply = server.post(
        "/v1/messages", messages=[{"role": "user", "content": CRON_PROMPT}], **fields
    )
    assert (reply.json()["stop_reason"], reply.json()["stop_sequence"]) == ("stop_sequence", " * ")
