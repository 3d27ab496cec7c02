"""A hosted model's logs, as records. The calls are written for these tests."""

import csv
import json

import pytest

from okazu.errors import OkazuError
from okazu.records.columns import Columns
from okazu.records.reading import read_records, read_training_records
from tests.harness.host import completion, error

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
OPENAI = {"model": "large", "messages": ASKED, "temperature": 0}
ANTHROPIC = {
    "model": "large",
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": ASKED[1:],
}
RESPONSES = {"model": "large", "instructions": "Be brief.", "input": "Hi"}
SCHEMA = {"type": "object", "properties": {}}


def message(text="Hello", reason="end_turn", more=()):
    content = [{"type": "text", "text": text}, *more]
    return {"type": "message", "role": "assistant", "content": content, "stop_reason": reason}


def response(status="completed", *items):
    said = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "Hello"}],
    }
    output = [{"type": "reasoning", "summary": []}, *(items or [said])]
    return {"object": "response", "status": status, "error": None, "output": output}


GOOD = [
    (OPENAI, completion("Hello")),
    (
        {"url": "/v1/chat/completions", "body": OPENAI},
        {"status_code": 200, "body": completion("Hello")},
    ),
    (ANTHROPIC, message()),
    (ANTHROPIC | {"messages": [ASKED[1], {"role": "assistant", "content": "Hel"}]}, message("lo")),
    (RESPONSES, response()),
]
BAD = [
    (OPENAI, error("Rate limit reached")),
    (OPENAI, {"status_code": 502, "body": "Bad Gateway"}),
    (OPENAI, None),
    (OPENAI, completion("Hel", "length")),
    (OPENAI, completion(None, "content_filter")),
    (OPENAI, completion("")),
    (OPENAI, 'data: {"choices": []}'),
    (OPENAI, "Request timed out."),
    (OPENAI, json.dumps(completion("Hello"))[:60]),
    (json.dumps(OPENAI)[:30], completion("Hello")),
    (None, completion("Hello")),
    (ANTHROPIC, {"type": "error", "error": {"type": "overloaded_error"}}),
    (ANTHROPIC, message("Hel", "max_tokens")),
    (ANTHROPIC, message("No.", "refusal")),
    (RESPONSES, response("incomplete")),
    (RESPONSES | {"previous_response_id": "resp_1"}, response()),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        completion("A cat"),
    ),
]


def written(file, calls, names=("request", "response")):
    if file.suffix == ".csv":
        with file.open("w", newline="", encoding="utf-8-sig") as opened:
            rows = [
                [c if isinstance(c, str | None) else json.dumps(c) for c in call] for call in calls
            ]
            csv.writer(opened, delimiter=";").writerows([names, *rows])
    else:
        file.write_text("\n".join(json.dumps(dict(zip(names, c, strict=True))) for c in calls))
    return file


@pytest.mark.parametrize("read", [read_records, read_training_records])
@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
@pytest.mark.parametrize(
    ("names", "is_named"),
    [(("Request", "Response"), False), (("request", "response"), True), (("sent", "got"), True)],
)
def test_the_chats_are_read_and_errors_and_cut_answers_are_not(
    tmp_path, capsys, read, name, names, is_named
):
    records = read(written(tmp_path / name, GOOD + BAD, names), Columns(*names * is_named))
    assert [[m.content for m in r.messages] for r in records] == [
        ["Be brief.", "Hi", "Hello"]
    ] * len(GOOD)
    said = capsys.readouterr().err
    assert "4 of 22 calls, which failed" in said and "4 of 22 calls, which were cut short" in said


def test_tool_calls_are_kept_and_earlier_answers_are_only_context(tmp_path):
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {"n": 1}}
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": '{"n": 1}'}
    result = {"type": "function_call_output", "call_id": "a", "output": "7"}
    tools = [{"type": "function", "name": "look", "parameters": SCHEMA}, {"type": "web_search"}]
    calls = [
        (
            ANTHROPIC | {"tools": [{"name": "look", "input_schema": SCHEMA}]},
            message("So", "tool_use", [use]),
        ),
        (RESPONSES | {"tools": tools}, response("completed", call)),
        (RESPONSES | {"tools": tools, "input": [ASKED[1], call, result]}, response()),
    ]
    records = read_records(written(tmp_path / "log.jsonl", calls))
    assert [[tool.name for tool in each.tools] for each in records] == [["look"]] * 3
    assert [each.messages[2].tool_calls[0].arguments for each in records] == ['{"n": 1}'] * 3
    assert records[2].bad == {2} and records[2].messages[3].tool_call_id == "a"


def test_a_log_of_errors_alone_says_so_and_json_to_be_learnt_is_no_log(tmp_path):
    with pytest.raises(OkazuError, match=r"No call has a whole answer\. Most failed"):
        read_records(written(tmp_path / "log.jsonl", BAD[:3]))
    calls = [(json.dumps({"messages": []}), json.dumps({"error": "empty"}))]
    [record] = read_records(written(tmp_path / "own.jsonl", calls, ("prompt", "completion")))
    assert record.messages[1].content == '{"error": "empty"}'


SAID = {"role": "assistant", "content": "Hello"}


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"messages": ASKED, "response": completion("Hello")}, {"messages": ASKED, "response": {}}),
        (
            {"messages": ASKED, **completion("Hello")},
            {"messages": ASKED, **completion("H", "length")},
        ),
        (
            {"input": {"messages": ASKED}, "output": SAID},
            {"input": {"messages": ASKED}, "output": "Oops"},
        ),
        (
            {"input": ASKED, "output": SAID, "level": "DEFAULT"},
            {"input": ASKED, "output": "429", "level": "ERROR"},
        ),
        (
            {"request": OPENAI, "response": "Hello"},
            {"request": OPENAI, "response": "Slow", "response_status": 429},
        ),
        (
            {"request": OPENAI, "response": "Hello"},
            {"request": OPENAI, "response": "H", "finish_reason": "length"},
        ),
        (
            {"request": repr(OPENAI), "response": repr(completion("Hello"))},
            {"request": repr(OPENAI), "response": repr(error("No"))},
        ),
        (
            {"request": OPENAI, "response": SAID},
            {"request": OPENAI, "response": SAID, "train": False},
        ),
        (
            {"params": ANTHROPIC, "result": {"type": "succeeded", "message": message()}},
            {"params": ANTHROPIC, "result": {"type": "expired"}},
        ),
    ],
)
def test_loggers_shapes_are_read_even_if_the_first_call_failed(tmp_path, good, bad):
    (file := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, (bad, good, bad))))
    [record] = read_records(file)
    assert [each.content for each in record.messages] == ["Be brief.", "Hi", "Hello"]


def test_a_named_column_of_the_users_own_json_is_no_log(tmp_path):
    calls = [({"messages": [{"from": "bob", "text": "Hi"}]}, "sales")]
    [record] = read_records(
        written(tmp_path / "a.jsonl", calls, ("sms", "team")), Columns("sms", "team")
    )
    assert "bob" in record.messages[0].content
