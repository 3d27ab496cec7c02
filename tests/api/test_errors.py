import json

import openai
import pytest

from tests.api.conftest import served_by

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@served_by(fake="quick")
def test_an_unknown_model_is_refused_with_the_nearest_name(server):
    with pytest.raises(openai.NotFoundError, match=r"Did you mean support\?") as caught:
        server.ask("suport", "Hello")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@served_by(fake="quick")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [600, 100_000])
def test_a_prompt_past_the_context_is_refused_with_the_fix(server, stream, words):
    with pytest.raises(openai.BadRequestError, match=r"512.*Shorten the prompt") as caught:
        server.ask("cron", "word " * words, stream=stream, max_tokens=None)
    assert caught.value.code == "context_length_exceeded"


def test_an_answer_with_no_length_ends_at_the_context(server):
    reply = server.ask("smollm2", "word " * 475, max_tokens=None, extra_body={"ignore_eos": True})
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.total_tokens == 512


@served_by(fake="quick")
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 0}, "Did you mean temperature?"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages is missing"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not given as data"),
        ({"max_tokens": 2**32 + 1}, "max_tokens"),
        ({"n": 1000}, "128"),
        ({"top_logprobs": 2}, "Set logprobs to true"),
        ({"logit_bias": {"4294967329": 1}}, "has no token 4294967329"),
        ({"tool_choice": "required"}, "there are no tools"),
        (shaped({"type": "strng"}), "not a valid JSON Schema at $.type"),
        (shaped({"$ref": "other.json"}), "points outside the schema"),
        (shaped({"pattern": "a{99999999999}"}), "Lower the count"),
        ({"messages": [{"role": "user"}]}, "content is missing"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "name a tool as"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"type": "objct"}}}]},
            "not a valid JSON",
        ),
        (shaped({"pattern": "(" * 600 + ")" * 600}), "nested too deeply"),
        (shaped({"anyOf": [{}] * 6000}), "over 5000 objects"),
        ({"min_tokens": 5}, "min_tokens is not supported"),
        (shaped(nested(100)), "nested over 64 levels"),
        ({"metadata": nested(300)}, "recursion limit"),
        ({"stop": "\ud83d"}, "not valid JSON"),
        ({"temperature": float("nan")}, "not valid JSON"),
    ],
)
def test_a_bad_field_gets_a_400_that_names_it(server, fields, message):
    reply = server.call("POST", "/v1/chat/completions", content=json.dumps(HELLO | fields))
    assert reply.status_code == 400, reply.text
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert message in reply.json()["error"]["message"]


@served_by(fake="quick")
@pytest.mark.parametrize(
    ("method", "route", "body", "status"),
    [
        ("POST", "/v1/completions", b"", 400),
        ("POST", "/v1/completions", b"[]", 400),
        ("POST", "/v1/completions", b'{"prompt": "\xff"}', 400),
        ("POST", "/v1/completions", b'{"prompt": ""}', 400),
        ("POST", "/v1/completions", b'{"prompt": [1, "a"]}', 400),
        ("POST", "/v1/completions", [b" " * 2**20] * 9, 413),
        ("GET", "/v1/completions", b"", 405),
        ("POST", "/chat/completions", b"{}", 404),
    ],
    ids=range(8),
)
def test_a_bad_request_gets_openais_error_shape(server, method, route, body, status):
    reply = server.call(method, route, content=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (status, "invalid_request_error")


def test_a_schema_that_the_engine_cannot_follow_is_refused(server):
    with pytest.raises(
        openai.BadRequestError, match=r"engine refused|does not take response_format"
    ):
        server.ask("cron", "Hello", **shaped({"$ref": "#/$defs/none"}))


@served_by(fake="quick")
def test_a_bom_nulls_and_no_model_are_accepted(server):
    body = json.dumps(HELLO | {"stop": None, "audio": None, "user": "u"}).encode("utf-8-sig")
    assert server.call("POST", "/v1/chat/completions", content=body).json()["model"] == "smollm2"
