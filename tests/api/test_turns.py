"""How the dialects begin a turn, and how they report its end, with no engine."""

import json
from types import SimpleNamespace

import pytest

from okazu.api import llama_server
from okazu.api.anthropic.encoder import Encoder as MessageEncoder
from okazu.api.anthropic.request import AnthropicRequest
from okazu.api.bodies import checked
from okazu.api.openai.requests import ChatRequest
from okazu.api.responses.encoder import Encoder as ResponseEncoder
from okazu.api.responses.request import ResponsesRequest
from okazu.api.tokens import TokenizeRequest
from okazu.generation import Delta, Finish, Message, RequestError, ToolCallDelta

ASK, BEGUN = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}
CONTINUE = {"messages": [ASK, BEGUN], "continue_final_message": True}
CALLED = BEGUN | {"tool_calls": [{"function": {"name": "f"}}]}
USED = BEGUN | {"content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
SHAPE = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
FORCED = {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}


class MadeUp:
    """In the place of Sequences."""

    id, route = "0", SimpleNamespace(version="stub")

    def __init__(self, *events):
        self._events, self.finished = events, {0: events[-1]}

    async def __aiter__(self):
        for event in self._events:
            yield [(0, event)]


def call(index, arguments):
    return Delta("", tool_calls=(ToolCallDelta(index, f"c{index}", "pay", arguments),))


async def whole(encoder):
    return json.loads(await anext(encoder.whole()))


async def streamed(encoder):
    lines = b"".join([part async for part in encoder.streamed()]).splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]


def response(*events):
    return ResponseEncoder(MadeUp(*events), checked({"input": "Hi"}, ResponsesRequest), "stub")


def test_each_dialect_continues_the_assistants_last_message_only_when_asked():
    chats = [
        checked(CONTINUE | {"add_generation_prompt": False}, ChatRequest).generations()[0].input,
        checked(CONTINUE, TokenizeRequest).chat(),
        checked({"messages": [ASK, BEGUN]}, AnthropicRequest).generation().input,
    ]
    assert {(c.continued, c.messages[-1]) for c in chats} == {(True, Message("assistant", "Well,"))}
    assert not checked({"messages": [ASK, BEGUN]}, ChatRequest).generations()[0].input.continued
    assert not checked({"messages": [ASK, BEGUN, ASK]}, AnthropicRequest).chat().continued


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        (ChatRequest, CONTINUE | {"messages": [ASK]}, "only the assistant's"),
        (ChatRequest, CONTINUE | {"messages": [ASK, CALLED]}, "with tool calls"),
        (ChatRequest, CONTINUE | {"response_format": {"type": "json_object"}}, "a schema"),
        (ChatRequest, CONTINUE | FORCED, "a forced call"),
        (ChatRequest, CONTINUE | {"add_generation_prompt": True}, "add_generation_prompt"),
        (ChatRequest, {"messages": [ASK], "add_generation_prompt": False}, "add_generation_prompt"),
        (TokenizeRequest, CONTINUE | {"add_generation_prompt": True}, "add_generation_prompt"),
        (TokenizeRequest, {"prompt": "Hi", "continue_final_message": True}, "only the assistant's"),
        (AnthropicRequest, {"messages": [ASK, USED]}, "with tool calls"),
        (AnthropicRequest, {"messages": [ASK, BEGUN], "output_config": SHAPE}, "a schema"),
    ],
)
def test_what_cannot_be_continued_is_refused(kind, body, cause):
    with pytest.raises(RequestError, match=cause):
        checked(body, kind)


def test_a_system_message_keeps_its_place_until_it_is_cleared():
    note = {"role": "system", "content": "Be brief."}
    brief = note | {"clear_at": "next_user_message"}
    turns = [ASK, brief, BEGUN, ASK, note, BEGUN, ASK, brief, {"role": "system"}]
    roles = [each.role for each in checked({"messages": turns}, AnthropicRequest).chat().messages]
    assert roles == ["user", "assistant", "user", "system", "assistant", "user", "system"]


def test_a_deferred_tool_is_offered_once_something_brings_it_in():
    def tool(name, **more):
        return {"name": name, "input_schema": {"type": "object"}, **more}

    def offered(*blocks, more=()):
        body = {"tools": [tool("a"), tool("b", defer_loading=True), *more]}
        body["messages"] = [{"role": "user", "content": [{"type": "text", "text": ""}, *blocks]}]
        return "".join(each.name for each in checked(body, AnthropicRequest).chat().tools)

    found = [{"type": "tool_reference", "tool_name": "b"}]
    defined = {"type": "tool_definition", "definition": tool("c")}
    assert offered() == "a"
    assert offered({"type": "tool_result", "tool_use_id": "1", "content": found}) == "ab"
    assert offered(more=[{"type": "tool_search_tool_bm25_20251119", "name": "find"}]) == "ab"
    assert offered({"type": "tool_addition", "tool": defined}) == "ac"
    assert offered({"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}}) == ""


def test_an_earlier_call_in_a_namespace_has_the_name_that_the_model_wrote():
    earlier = {"type": "function_call", "call_id": "1", "namespace": "home", "name": "clock"}
    chat = checked({"input": [ASK, earlier]}, ResponsesRequest).generation().input
    assert chat.messages[-1].tool_calls[0].name == "home__clock"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("stop", "reason", "kind"), [("END", "stop_sequence", "word"), (None, "end_turn", "eos")]
)
async def test_a_stop_string_is_told_from_the_end_of_the_turn(stop, reason, kind):
    events = Delta("Hi"), Finish("stop", 1, 1, stop=stop)
    ending = {"stop_reason": reason, "stop_sequence": stop}
    assert ending.items() <= (await whole(MessageEncoder(MadeUp(*events), "stub"))).items()
    assert (await streamed(MessageEncoder(MadeUp(*events), "stub")))[-2]["delta"] == ending
    last = llama_server._ending(events[-1], "stub")
    assert (last["stop_type"], last["stopping_word"]) == (kind, stop or "")


@pytest.mark.anyio
@pytest.mark.parametrize("begun", ['{"amount": 12', ""])
@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (Finish("length", 1, 9), "max_tokens"),
        (Finish("tool_calls", 1, 9, stop="3"), "stop_sequence"),
    ],
)
async def test_a_call_that_is_cut_short_passes_for_no_whole_one(begun, finish, reason):
    events = call(0, '{"amount": 5}'), call(1, begun), finish
    reply, stream = await whole(response(*events)), await streamed(response(*events))
    items = [(each["status"], each["arguments"]) for each in reply["output"]]
    assert items == [("completed", '{"amount": 5}'), ("incomplete", begun)]
    assert (reply["status"], stream[-1]["type"]) == ("incomplete", "response.incomplete")
    done = [each for each in stream if each["type"].endswith(".done")]
    assert [each["item"] for each in done if "item" in each] == reply["output"]
    assert [each["output_index"] for each in done if "arguments" in each] == [0]

    message = await whole(MessageEncoder(MadeUp(*events), "stub"))
    assert [each["input"] for each in message["content"]] == [{"amount": 5}, {}]
    assert message["stop_reason"] == reason


@pytest.mark.anyio
@pytest.mark.parametrize(("reason", "status"), [("length", "incomplete"), ("stop", "completed")])
async def test_a_text_that_is_cut_short_is_incomplete_too(reason, status):
    reply = await whole(response(Delta("", reasoning="Hm"), Delta("Hi"), Finish(reason, 1, 2)))
    assert [each["status"] for each in reply["output"]] == ["completed", status]
