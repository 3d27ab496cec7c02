"""Agents, refusals and faults, on an engine that is scripted to reason and to call tools."""

import json

import anthropic
import openai
import pytest

from tests.api.test_agents import ASK, STRICT
from tests.clients.test_clients import printed
from tests.engines.test_families import REASONING
from tests.harness.inprocess import hosting
from tests.harness.processes import run
from tests.harness.projects import append
from tests.harness.stubs import stub_project
from tests.harness.tools import GATEWAYS, node_modules, program

PAGE = "https://app.example.com"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CHAT, THINK = "/v1/chat/completions", [{"role": "user", "content": "think"}]
FRAMEWORKS = ("openai-agents==0.28.0", "pydantic-ai-slim[openai,anthropic]==2.82.0")
VERCEL = ("ai@7.1.5", "@ai-sdk/openai@4.0.133", "zod@4.6.7")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project = stub_project(tmp_path_factory.mktemp("scripted"))
    append(project / "models/stub.yaml", f"chat_template: {json.dumps(REASONING)}")
    with hosting(project, OKAZU_API_KEY="key", OKAZU_CORS_ORIGINS=f"{PAGE}/, http://b") as server:
        yield server


def claude(server, key="key"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, **STRICT).messages


def shaped(server, answer, schema, **fields):
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    messages = fields.pop("messages", [{"role": "user", "content": answer}])
    return server.call("POST", CHAT, {"messages": messages, "response_format": shape, **fields})


def test_reasoning_is_a_block_of_its_own_and_can_be_sent_back(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", **STRICT).responses
    last = list(client.create(model="stub", input="think", stream=True))[-1].response
    assert [each.content[0].text for each in last.output] == ["Hm yes", "base think"]
    assert last.usage.output_tokens_details.reasoning_tokens == 2
    again = client.create(
        model="stub", input=[*THINK, *last.output, *THINK], reasoning={"effort": "none"}
    )
    assert [each.type for each in again.output] == ["message"]

    fields = {"model": "stub", "max_tokens": 2}
    with claude(server).stream(messages=THINK, **fields) as stream:
        thought, text = blocks = stream.get_final_message().content
    assert (thought.thinking, text.text) == ("Hm yes", "base think")
    turns, short = (
        [*THINK, {"role": "assistant", "content": blocks}, *THINK],
        {"type": "enabled", "budget_tokens": 1},
    )
    assert (
        claude(server).create(messages=turns, thinking=short, **fields).content[0].thinking == "Hm"
    )


def test_anthropics_client_gets_errors_in_its_own_shape(server):
    for key, model, kind in (
        ("no", "stub", "authentication_error"),
        ("key", "x", "not_found_error"),
    ):
        with pytest.raises(anthropic.APIStatusError) as caught:
            claude(server, key).create(model=model, messages=THINK, max_tokens=1)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_a_stream_that_fails_midway_raises_in_both_clients(server):
    shape = {"type": "json_schema", "schema": CITY}
    with pytest.raises(openai.APIError, match="not valid JSON"):
        list(
            server.client.responses.create(
                model="stub", input="{", text={"format": shape}, stream=True
            )
        )
    with pytest.raises(anthropic.APIError, match="not valid JSON"):
        fields = {"messages": [ASK], "max_tokens": 9, "output_config": {"format": shape}}
        list(claude(server).create(model="stub", stream=True, **fields))


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("/v1/responses", {"input": "Hi", "previous_response_id": "r"}, "previous_response_id is"),
        ("/v1/responses", {"input": "Hi", "tools": [{"type": "local_shell"}]}, "tool local_shell"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "store to false"),
        ("/v1/responses", {"input": "Hi", "background": True}, "background is not"),
        ("/v1/messages", {"messages": [ASK], "tools": [{"type": "bash_1", "name": "b"}]}, "bash_1"),
        ("/v1/messages", {"messages": [ASK | {"content": [{"type": "document"}]}]}, "only text"),
        ("/v1/messages", {"messages": [ASK | {"content": []}]}, "has no content"),
        ("/v1/responses", {"input": []}, "input"),
        (CHAT, {"messages": []}, "messages"),
        ("/tokenize", {"messages": []}, "messages"),
        (CHAT, {"messages": [ASK], "chat_template_kwargs": {"a": [10**400]}}, "too large"),
        ("/tokenize", {}, "either prompt or messages"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(server, route, fields, cause):
    reply = server.call("POST", route, fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("content", ["", []])
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
@pytest.mark.parametrize(
    "route", [CHAT, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"]
)
def test_a_chat_of_one_empty_message_is_answered_or_refused(server, route, role, content):
    field = "input" if route == "/v1/responses" else "messages"
    reply = server.call("POST", route, {field: [{"role": role, "content": content}]})
    assert reply.status_code in (200, 400)


def test_what_real_clients_add_is_accepted_and_a_broken_call_can_be_recovered_from(server):
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Par'}}
    earlier = {"role": "assistant", "id": "m", "provider_specific_fields": {}, "tool_calls": [call]}
    messages = [ASK, earlier, {"role": "tool", "tool_call_id": "a", "content": "Bad JSON"}]
    more = {"reasoning_effort": "high", "verbosity": "low", "temperature": 1e-40}
    assert "Bad JSON" in server.post(CHAT, messages=messages, tools=[TOOL], **more).text


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "multipleOf": 5}, "10", "7"),
        ({"type": "integer", "not": {"const": 1}}, "2", "1"),
        ({"pattern": r"^\d{4}$"}, '"2026"', '"a"'),
        ({"properties": {"a": {"$ref": "#"}}, "type": "object"}, '{"a": {}}', '{"a": 1}'),
    ],
)
def test_an_answer_that_the_engine_let_out_of_its_schema_is_an_error(server, schema, good, bad):
    assert shaped(server, good, schema).json()["choices"][0]["message"]["content"] == good
    assert shaped(server, bad, schema).json()["error"]["code"] == "invalid_answer"


def test_a_strict_tools_arguments_are_checked_too(server):
    other = {"type": "object", "required": ["town"]}
    for strict, status in ((False, 200), (True, 500)):
        tool = {"function": {"name": "weather", "parameters": other, "strict": strict}}
        assert server.call("POST", CHAT, {"messages": [ASK], "tools": [tool]}).status_code == status


@pytest.mark.parametrize("what", ["Length", "Items"])
def test_a_range_that_holds_nothing_never_reaches_the_engine(server, what):
    reply = shaped(server, "1", {"properties": {"a": {f"min{what}": 5, f"max{what}": 2}}})
    assert reply.status_code == 400 and f"min{what} is above its max{what}" in reply.text


def test_with_tools_and_a_schema_the_model_calls_and_then_answers_in_the_schema(server):
    [first] = shaped(server, "Hi", CITY, tools=[TOOL]).json()["choices"]
    assert first["message"]["tool_calls"][0]["function"]["name"] == "weather"
    turns = [ASK, first["message"], {"role": "tool", "tool_call_id": "call_1", "content": "Snow"}]
    [last] = shaped(server, None, CITY, tools=[TOOL], messages=turns).json()["choices"]
    assert last["message"] == {"role": "assistant", "content": '{"city": "Oslo"}'}
    assert last["finish_reason"] == "stop"


def test_only_the_named_origins_may_call_from_a_browser(server, stub):
    def allowed(server, origin):
        asked = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        return server.call("OPTIONS", CHAT, headers=asked).headers.get(
            "access-control-allow-origin"
        )

    assert (allowed(server, PAGE), allowed(server, "https://other.example")) == (PAGE, None)
    with hosting(stub) as closed:
        assert allowed(closed, PAGE) is None


@pytest.mark.suite("slow")
def test_agent_frameworks_make_a_round_trip_through_a_tool(server):
    code = """
import asyncio, os
os.environ |= {"OPENAI_BASE_URL": "http://localhost:3000/v1", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
os.environ |= {"ANTHROPIC_BASE_URL": "http://localhost:3000", "ANTHROPIC_API_KEY": "key"}
import agents, pydantic, pydantic_ai

def weather(city: str) -> str:
    "The weather in a city."
    return f"Snow in {city}"

class Place(pydantic.BaseModel):
    city: str

async def main():
    tools = [agents.function_tool(weather)]
    agent = agents.Agent("a", instructions="Help.", model="stub", tools=tools)
    print((await agents.Runner.run(agent, "Oslo?")).final_output)
    streamed = agents.Runner.run_streamed(agent.clone(output_type=Place), "Oslo?")
    async for _ in streamed.stream_events():
        pass
    print(streamed.final_output)
    for model in ("openai-responses:stub", "openai-chat:stub", "anthropic:stub"):
        print((await pydantic_ai.Agent(model, tools=[weather]).run("Oslo?")).output)

asyncio.run(main())
"""
    answer = "base Snow in Oslo"
    assert printed(server, FRAMEWORKS, code)[-5:] == [answer, "city='Oslo'", *[answer] * 3]


@pytest.mark.suite("slow")
def test_litellm_and_langchain_make_a_round_trip_through_a_tool(server):
    code = """
import os
os.environ["OPENAI_BASE_URL"] = "http://localhost:3000/v1"
import litellm
litellm.suppress_debug_info = True
from langchain.agents import create_agent
from langchain_core.utils.function_calling import convert_to_openai_tool

def weather(city: str) -> str:
    "The weather in a city."
    return f"Snow in {city}"

ask = [{"role": "user", "content": "Oslo?"}]
for model, base in (("openai/stub", "/v1"), ("anthropic/stub", "")):
    fields = dict(model=model, api_base="http://localhost:3000" + base, api_key="key")
    fields["tools"] = [convert_to_openai_tool(weather)]
    first = litellm.completion(messages=ask, **fields).choices[0].message
    result = dict(role="tool", tool_call_id=first.tool_calls[0].id, content=weather("Oslo"))
    chunks = litellm.completion(messages=[*ask, first, result], stream=True, **fields)
    print("".join(each.choices[0].delta.content or "" for each in chunks))
print(create_agent("openai:stub", [weather]).invoke({"messages": ask})["messages"][-1].content)
"""
    assert printed(server, GATEWAYS, code)[-3:] == ["base Snow in Oslo"] * 3


@pytest.mark.suite("slow")
def test_vercels_sdk_makes_a_round_trip_through_a_tool(server):
    code = """
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const openai = createOpenAI({ baseURL: process.env.URL, apiKey: "key" });
const inputSchema = z.object({ city: z.string() });
const tools = { weather: tool({ inputSchema, execute: async ({ city }) => `Snow in ${city}` }) };
for (const model of [openai("stub"), openai.chat("stub")]) {
  const asked = { model, tools, stopWhen: stepCountIs(2), prompt: "Oslo?" };
  console.log((await generateText(asked)).text);
  console.log(await streamText(asked).text);
  const user = { role: "user", content: "think" };
  const first = streamText({ model, messages: [user], maxOutputTokens: 16 });
  const messages = [user, ...(await first.response).messages, { role: "user", content: "Bye" }];
  const providerOptions = { openai: { store: false } };
  console.log((await generateText({ model, messages, providerOptions })).text);
}
"""
    command = [program("node"), "--input-type=module", "-e", code]
    lines = run(node_modules(*VERCEL), *command, URL=f"{server.url}/v1").stdout.splitlines()
    assert lines == ["base Snow in Oslo", "base Snow in Oslo", "base Bye"] * 2
