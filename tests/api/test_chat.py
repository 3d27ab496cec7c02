import json
import math
from typing import Literal

import pydantic
import pytest

from tests.api.conftest import served_by
from tests.harness.projects import CRON, CRON_PROMPT

STORY = "Tell me a story about a fox."
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
FORCED = {"type": "function", "function": {"name": "weather"}}


@served_by(ray="engines")
def test_a_stream_gives_the_same_text_and_usage(server):
    whole = server.ask("cron", CRON_PROMPT)
    *chunks, last = server.ask(
        "cron", CRON_PROMPT, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == CRON
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens


@served_by(fake="quick")
def test_each_chunk_has_the_usage_so_far_when_asked(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(server.ask("cron", CRON_PROMPT, stream=True, stream_options=options))
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] < counts[-1]
    assert len({chunk.usage.prompt_tokens for chunk in chunks}) == 1


@served_by(fake="quick")
def test_every_chunk_has_a_choice_unless_usage_is_asked_for(server):
    assert {len(chunk.choices) for chunk in server.ask("cron", CRON_PROMPT, stream=True)} == {1}


@served_by(fake="quick")
def test_max_completion_tokens_cuts_the_answer(server):
    reply = server.ask("smollm2", STORY, max_tokens=None, max_completion_tokens=3)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


@pytest.mark.parametrize("stop", [" * ", ["never", " * "]])
def test_a_stop_string_ends_the_answer_and_is_left_out(server, stop):
    reply = server.ask("cron", CRON_PROMPT, stop=stop)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("30 6", "stop")
    chunks = server.ask("cron", CRON_PROMPT, stop=stop, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "30 6"


def test_a_seed_repeats_its_answer(server):
    def sample(seed):
        return server.answer("smollm2", STORY, temperature=1.5, seed=seed, max_tokens=10)

    assert sample(7) == sample(7) != sample(-2) == sample(-2)
    assert sample(-1) != sample(-1)


def test_n_gives_different_choices_and_counts_the_prompt_once(server):
    one = server.ask("smollm2", STORY, max_tokens=1)
    fields = {"temperature": 1.5, "seed": 1, "max_tokens": 8, "extra_body": {"ignore_eos": True}}
    reply = server.ask("smollm2", STORY, n=3, **fields)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in reply.choices}) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        one.usage.prompt_tokens,
        24,
    )


@served_by(fake="quick")
def test_logprobs_cover_the_answer_with_the_likeliest_first(server):
    choice = server.ask("smollm2", STORY, max_tokens=5, logprobs=True, top_logprobs=3).choices[0]
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content
    for token in choice.logprobs.content:
        others = [other.logprob for other in token.top_logprobs]
        assert len(others) == 3
        assert token.logprob == others[0] > others[1] >= others[2]
        assert bytes(token.bytes).decode() == token.token


@served_by(vllm="vllm")
@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_penalty_turns_an_answer_away_from_repeating_itself(server, penalty):
    prompt, fields = STORY, {"max_tokens": 40}
    usual = server.answer("smollm2", prompt, **fields)
    assert server.answer("smollm2", prompt, extra_body={penalty: 2}, **fields) != usual


def test_the_temperature_acts_before_min_p(server):
    fields = {"temperature": 2, "max_tokens": 1, "n": 24, "seed": 1, "extra_body": {"min_p": 0.3}}
    first = server.ask("smollm2", STORY, max_tokens=1, logprobs=True, top_logprobs=20).choices[0]
    gaps = {
        t.token: first.logprobs.content[0].logprob - t.logprob
        for t in first.logprobs.content[0].top_logprobs
    }
    drawn = [gaps[each.message.content] for each in server.ask("smollm2", STORY, **fields).choices]
    assert -math.log(0.3) < max(drawn) <= -2 * math.log(0.3)


def test_logit_bias_steers_the_answer(server):
    assert server.answer("smollm2", STORY, max_tokens=3, logit_bias={"33": 100}) == "111"


@served_by(transformers=None)
@pytest.mark.parametrize("logprobs", [False, True])
def test_a_json_schema_shapes_the_answer(server, logprobs):
    class Mood(pydantic.BaseModel):
        mood: Literal["glad", "sad"]
        sure: bool

    messages = [{"role": "user", "content": "I won! Give my mood as JSON."}]
    reply = server.client.chat.completions.parse(
        model="smollm2", messages=messages, response_format=Mood, temperature=0, logprobs=logprobs
    )
    assert isinstance(reply.choices[0].message.parsed, Mood)


def test_text_parts_and_the_developer_role_mean_what_the_plain_forms_do(server):
    def ask(role, content):
        messages = [{"role": role, "content": "Be brief."}, {"role": "user", "content": content}]
        reply = server.client.chat.completions.create(
            model="smollm2", messages=messages, temperature=0, max_tokens=6
        )
        return reply.choices[0].message.content, reply.usage

    assert ask("developer", [{"type": "text", "text": STORY}]) == ask("system", STORY)


def shown_how():
    """A conversation from which even this small model learns to call the tool."""
    messages = []
    for index, city in enumerate(["Lima", "Oslo", "Lima"]):
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        call = {"id": f"call{index}", "type": "function", "function": function}
        messages.append({"role": "user", "content": f"Weather in {city}?"})
        messages.append({"role": "assistant", "tool_calls": [call]})
    return [*messages, {"role": "user", "content": "Weather in Oslo?"}]


@served_by(transformers=None)
@pytest.mark.parametrize("choice", ["auto", FORCED], ids=["auto", "forced"])
def test_a_tool_is_called_and_its_result_goes_back(server, choice):
    messages = shown_how()
    fields = {"model": "smollm2", "tools": [CLOCK, WEATHER], "temperature": 0, "max_tokens": 40}
    first = server.client.chat.completions.create(messages=messages, tool_choice=choice, **fields)
    [call] = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow, -7 degrees."}
    messages += [first.choices[0].message, result]
    second = server.client.chat.completions.create(messages=messages, **fields | {"max_tokens": 1})
    assert second.usage.prompt_tokens > first.usage.total_tokens


@served_by(transformers=None)
def test_a_streamed_tool_call_adds_up(server):
    with server.client.chat.completions.stream(
        model="smollm2", messages=shown_how(), tools=[WEATHER], temperature=0, max_tokens=40
    ) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.id
    assert (call.function.name, call.function.parsed_arguments) == ("weather", {"city": "Oslo"})
