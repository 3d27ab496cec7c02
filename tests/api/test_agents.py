"""The Responses and Messages APIs with their makers' clients, whose types check every event."""

import json

import anthropic
import openai
import pydantic
import pytest

from tests.api.conftest import served_by
from tests.api.test_chat import WEATHER
from tests.harness.projects import CRON, CRON_PROMPT

FUNCTION = WEATHER["function"]
TOOLS = [{"type": "function", **FUNCTION, "strict": True}]
ANTHROPIC_TOOLS = [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}]
STRICT = {"max_retries": 0, "_strict_response_validation": True}
ASK = {"role": "user", "content": "Weather in Oslo?"}


@pytest.fixture
def responses(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", **STRICT) as client:
        yield client.responses


@pytest.fixture
def messages(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", **STRICT) as client:
        yield client.messages


@served_by(fake="quick")
def test_a_response_is_the_chats_answer_streamed_or_not(server, responses):
    chat = server.ask("cron", CRON_PROMPT, max_tokens=4)
    fields = {"model": "cron", "input": CRON_PROMPT, "temperature": 0, "max_output_tokens": 4}
    whole, events = responses.create(**fields), list(responses.create(stream=True, **fields))
    pieces = [each.delta for each in events if each.type == "response.output_text.delta"]
    assert whole.output_text == "".join(pieces) == chat.choices[0].message.content
    assert events[-1].response.output_text == whole.output_text
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert whole.usage.input_tokens == chat.usage.prompt_tokens


@served_by(fake="quick")
def test_a_message_is_the_chats_answer_streamed_or_not(server, messages):
    chat = server.ask("cron", CRON_PROMPT, max_tokens=4)
    fields = {"model": "cron", "messages": [{"role": "user", "content": CRON_PROMPT}]}
    greedy = {"max_tokens": 4, "extra_body": {"temperature": 0}}
    with messages.stream(**greedy, **fields) as stream:
        replies = [stream.get_final_message(), messages.create(**greedy, **fields)]
    for reply in replies:
        assert [block.text for block in reply.content] == [chat.choices[0].message.content]
        assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 4)
        assert reply.usage.input_tokens == chat.usage.prompt_tokens


def test_tokens_are_counted_as_a_request_reads_them_and_come_back_as_text(server, messages):
    chat = [{"role": "user", "content": CRON_PROMPT}]
    read = server.ask("cron", CRON_PROMPT, max_tokens=1).usage.prompt_tokens
    assert messages.count_tokens(model="cron", messages=chat).input_tokens == read
    assert server.post("/tokenize", model="cron", messages=chat).json()["count"] == read
    found = server.post("/tokenize", prompt=f"{CRON}<|im_end|>").json()
    assert (found["count"], found["max_model_len"]) == (len(found["tokens"]), 512)
    assert server.post("/detokenize", tokens=found["tokens"]).json() == {
        "prompt": f"{CRON}<|im_end|>"
    }
    assert server.call("POST", "/detokenize", {"tokens": [2**40]}).status_code == 400


def shown_how(call):
    """Turns from which even this small model learns to call the tool."""
    turns = []
    for index, city in enumerate(["Lima", "Oslo", "Lima"]):
        turns += [{"role": "user", "content": f"Weather in {city}?"}, call(f"c{index}", city)]
    return [*turns, ASK]


@served_by(transformers=None)
def test_a_response_calls_a_tool_and_takes_its_result(responses):
    def call(name, city):
        arguments = json.dumps({"city": city})
        return {"type": "function_call", "call_id": name, "name": "weather", "arguments": arguments}

    given, fields = shown_how(call), {"model": "smollm2", "tools": TOOLS, "temperature": 0}
    with responses.stream(input=given, max_output_tokens=40, **fields) as stream:
        first = stream.get_final_response()
    [made] = first.output
    assert (made.name, json.loads(made.arguments)) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Snow."}
    second = responses.create(input=[*given, made, result], max_output_tokens=1, **fields)
    assert second.usage.input_tokens > first.usage.total_tokens


@served_by(transformers=None)
def test_a_message_calls_a_tool_and_takes_its_result(messages):
    def call(name, city):
        use = {"type": "tool_use", "id": name, "name": "weather", "input": {"city": city}}
        return {"role": "assistant", "content": [use]}

    given = shown_how(call)
    fields = {"model": "smollm2", "tools": ANTHROPIC_TOOLS, "extra_body": {"temperature": 0}}
    with messages.stream(messages=given, max_tokens=40, **fields) as stream:
        first = stream.get_final_message()
    [made] = first.content
    assert (first.stop_reason, made.name, made.input) == ("tool_use", "weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": made.id, "content": "Snow."}
    given += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = messages.create(messages=given, max_tokens=1, **fields)
    assert second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens


@served_by(transformers=None)
def test_both_parse_an_answer_in_a_schema(responses, messages):
    class Sure(pydantic.BaseModel):
        sure: bool

    asked = [{"role": "user", "content": "Are you sure? Answer in JSON."}]
    greedy = {"model": "smollm2", "extra_body": {"temperature": 0}}
    assert isinstance(responses.parse(input=asked, text_format=Sure, **greedy).output_parsed, Sure)
    reply = messages.parse(messages=asked, output_format=Sure, max_tokens=40, **greedy)
    assert isinstance(reply.parsed_output, Sure)
