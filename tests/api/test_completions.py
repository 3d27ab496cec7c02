import json

import pytest

from tests.api.conftest import served_by

PROMPTS = ["The capital of France is", "One, two, three,"]


@pytest.fixture
def complete(server):
    def create(prompt, **fields):
        fields = {"model": "smollm2", "temperature": 0, "max_tokens": 4} | fields
        return server.client.completions.create(prompt=prompt, **fields)

    return create


def test_a_list_of_prompts_gives_n_choices_for_each_in_order(complete):
    alone = [complete(prompt) for prompt in PROMPTS]
    first, second = (reply.choices[0].text for reply in alone)
    assert "Paris" in first
    both = complete(PROMPTS, n=2)
    assert [choice.text for choice in both.choices] == [first, first, second, second]
    assert both.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone)


@served_by(fake="quick")
def test_a_stream_of_several_prompts_adds_up_by_index(complete):
    texts = ["", ""]
    for chunk in complete(PROMPTS, stream=True, echo=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    plain = complete(PROMPTS).choices
    assert texts == [prompt + choice.text for prompt, choice in zip(PROMPTS, plain, strict=True)]


def test_token_ids_are_a_prompt(complete):
    digits = [33, 34, 35, 36]
    assert complete(digits).choices[0].text == complete("1234").choices[0].text
    assert len(complete([digits, digits[:2]]).choices) == 2


@served_by(fake="quick")
def test_the_length_is_16_tokens_unless_given(complete):
    reply = complete(PROMPTS[1], max_tokens=None, extra_body={"ignore_eos": True})
    assert reply.usage.completion_tokens == 16


@served_by(fake="quick")
def test_logprobs_come_in_the_completions_shape(complete):
    choice = complete(PROMPTS[0], logprobs=2).choices[0]
    report = choice.logprobs
    assert "".join(report.tokens) == choice.text
    assert report.text_offset[1] == len(report.tokens[0])
    assert [max(top.values()) for top in report.top_logprobs] == report.token_logprobs
    assert {len(top) for top in report.top_logprobs} == {2}


@served_by(transformers=None)
def test_a_json_schema_shapes_a_completion(complete):
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}}
    reply = complete("Is it so? ", max_tokens=20, extra_body={"response_format": shape})
    assert json.loads(reply.choices[0].text) in ("yes", "no")


def test_characters_that_span_tokens_stream_whole(complete):
    prompt = "🦊狐🦊狐🦊狐🦊狐🦊狐"
    streamed = "".join(
        chunk.choices[0].text for chunk in complete(prompt, max_tokens=10, stream=True)
    )
    assert streamed.startswith("🦊狐")
    assert streamed == complete(prompt, max_tokens=10).choices[0].text
