"""Which fields are ignored, which are refused, and who is told."""

import json

import openai
import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

import okazu
from okazu.api import ignored
from tests.api.test_agents import STRICT
from tests.engines.test_families import REASONING
from tests.harness.inprocess import hosting
from tests.harness.projects import append
from tests.harness.stubs import stub_project

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
BODIES = {
    CHAT: {"messages": [HI]},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": [HI]},
    **{route: {"prompt": "Hi"} for route in ("/v1/completions", "/generate", "/completion")},
    **{route: {"prompt": "Hi"} for route in ("/v1/generate", "/v1/generate_stream", "/tokenize")},
    "/v1/messages/count_tokens": {"messages": [HI]},
    "/v1/helpers/messages": {"messages": [HI]},
    "/detokenize": {"tokens": [1]},
}
SEARCH = {"type": "web_search"}
ANTHROPIC_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CLOCK = {"type": "function", "name": "clock"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project = stub_project(tmp_path_factory.mktemp("ignored"))
    append(project / "models/stub.yaml", f"chat_template: {json.dumps(REASONING)}")
    with hosting(project, OKAZU_ADMIN_KEY="admin") as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(ignored, "_logged", set())


def sent(server, route, fields):
    return server.call("POST", route, BODIES[route] | fields)


def named(server, route, fields):
    reply = sent(server, route, fields)
    assert reply.status_code == 200, reply.text
    return reply.headers.get("X-Okazu-Ignored")


def warnings(caplog):
    return [line for line in caplog.messages if "okazu ignores" in line]


@pytest.mark.parametrize("route", BODIES)
def test_every_dialect_accepts_a_new_field_and_names_it(server, route):
    assert named(server, route, {"next_months": {"a": 1}, "absent": None}) == "next_months"
    assert named(server, route, {}) is None


@pytest.mark.parametrize(
    ("route", "fields", "names"),
    [
        (CHAT, {"stream": True, "stream_options": {"pace": 1}}, "stream_options.pace"),
        (CHAT, {"messages": [HI | {"mood": 1}] * 200}, "messages.mood"),
        (CHAT, {"tools": [{"function": {"name": "f", "cost": 1}}]}, "function.cost"),
        (CHAT, {"messages": [HI | {"content": [{"text": "a", "lang": "en"}]}]}, "content.lang"),
        (CHAT, {"min_tokens": 0, "bad_words": [], "modalities": ["text"]}, None),
        (RESPONSES, {"tools": [SEARCH], "store": False}, "store, tools.web_search"),
        (RESPONSES, {"tools": [CLOCK | {"defer_loading": True}]}, "tools.defer_loading"),
        (RESPONSES, {"include": ["a.b"], "text": {"verbosity": 1}}, "include.a.b, text.verbosity"),
        (MESSAGES, {"context_management": {"edits": []}}, "context_management"),
        (MESSAGES, {"tools": [ANTHROPIC_SEARCH]}, "tools.web_search_20250305"),
        ("/completion", {"id_slot": 1, "n_keep": 4, "mirostat": 0}, "id_slot, n_keep"),
        ("/v1/generate", {"llm_config": {"use_cache": 1, "num_beams": 1}}, "llm_config.use_cache"),
    ],
)
def test_a_field_is_named_at_any_depth_unless_it_is_turned_off(server, route, fields, names):
    assert named(server, route, fields) == names


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (CHAT, {"maxTokens": 1}, "Did you mean max_tokens?"),
        (CHAT, {"sotp": "a"}, "Did you mean stop?"),
        (CHAT, {"modle": "cron"}, "Did you mean model?"),
        (CHAT, {"messages": [HI | {"tool_call": []}]}, "messages.0: tool_call is not supported"),
        (CHAT, {"max_output_tokens": 1}, "Use max_tokens."),
        (CHAT, {"adapter_name": "cron"}, "Use model."),
        (CHAT, {"extra_body": {"top_k": 1}}, "extra_body is not"),
        (CHAT, {"structured_outputs": {"regex": "a"}}, "structured_outputs is not"),
        (CHAT, {"skip_special_tokens": False}, "skip_special_tokens is not"),
        (CHAT, {"grammar": "root ::= [a]"}, "grammar is not"),
        (CHAT, {"web_search_options": {}}, "web_search_options is not"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "schema is not"),
        (CHAT, {"messages": [HI | {"function_call": {"name": "f"}}]}, "function_call is not"),
        (CHAT, {f"x{index}": 1 for index in range(129)}, "over 128 unknown fields"),
        ("/v1/completions", {"suffix": "end"}, "suffix is not"),
        ("/v1/generate", {"temperature": 0}, "temperature is not"),
        ("/tokenize", {"chat_template": "a"}, "chat_template is not"),
        (RESPONSES, {"previousResponseId": "r"}, "nor is previous_response_id"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "Use text."),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs is not"),
        (RESPONSES, {"tools": [CLOCK | {"type": "functon"}]}, "Did you mean function?"),
        (RESPONSES, {"tools": [SEARCH, CLOCK], "tool_choice": SEARCH}, "no hosted tool"),
        (RESPONSES, {"tools": [SEARCH], "tool_choice": "required"}, "no hosted tool"),
        (MESSAGES, {"thread": {"type": "create"}}, "thread is not"),
        (MESSAGES, {"tools": [ANTHROPIC_SEARCH], "tool_choice": {"type": "any"}}, "no hosted tool"),
        (
            MESSAGES,
            {"tools": [ANTHROPIC_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "no hosted tool",
        ),
    ],
)
def test_what_would_change_the_answer_is_refused(server, route, fields, cause):
    reply = sent(server, route, fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"], reply.text


@pytest.mark.parametrize(
    ("route", "declared"),
    [
        (CHAT, chat_params.CompletionCreateParamsBase),
        ("/v1/completions", completion_create_params.CompletionCreateParamsBase),
        (RESPONSES, response_create_params.ResponseCreateParamsBase),
        (MESSAGES, message_create_params.MessageCreateParamsBase),
    ],
)
def test_no_field_of_the_makers_own_clients_is_taken_for_a_slip(server, route, declared):
    replies = [sent(server, route, {name: 7}) for name in declared.__annotations__]
    assert len(replies) > 10 and [each.text for each in replies if "you mean" in each.text] == []


def test_a_name_is_logged_once_and_stays_text(server, caplog):
    fields = {"a\r\nSet-Cookie: b, 狐\x1b": "secret", "": 1}
    safe = '"", a%0D%0ASet-Cookie%3A%20b%2C%20%E7%8B%90%1B'
    assert named(server, CHAT, fields) == named(server, MESSAGES, fields) == safe
    assert warnings(caplog) == [f"A request has fields that okazu ignores: {safe}"]


def test_the_header_and_what_is_remembered_are_bounded(server, caplog):
    for batch in range(10):
        names = named(server, CHAT, {f"{batch}-{index}{'狐' * 999}": 1 for index in range(128)})
        assert len(names) < 1100 and names.endswith(", ...")
    assert len(ignored._logged) == ignored.MOST_REMEMBERED and len(warnings(caplog)) == 8


def test_okazus_own_interfaces_refuse_any_unknown_option(server):
    with pytest.raises(okazu.OkazuError, match="next_months is not supported"):
        okazu.LLM(project=server.project).generate("Hi", next_months=1)
    body = {"tag": f"a:{'0' * 20}", "next_months": 1}
    reply = server.call("PUT", "/admin/adapters/a", body, key="admin")
    assert reply.status_code == 400 and "next_months is not supported" in reply.text


def test_a_call_in_a_namespace_comes_back_with_both_names(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", **STRICT).responses
    space = {"type": "namespace", "name": "home", "description": "", "tools": [CLOCK]}
    fields = {"model": "stub", "input": "CALL home__clock {}", "tools": [SEARCH, space]}
    [call] = list(client.create(stream=True, **fields))[-1].response.output
    assert (call.namespace, call.name) == ("home", "clock")
    clash = sent(server, RESPONSES, {"tools": [space, CLOCK | {"name": "home__clock"}]})
    assert clash.status_code == 400 and "both be called home__clock" in clash.text
