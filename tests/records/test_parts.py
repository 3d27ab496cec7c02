"""The records of Bedrock, Vertex and Anthropic say what OpenAI's say."""

import csv
import json

import pytest

from okazu.errors import OkazuError
from okazu.records.reading import read_records

ASK, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "billing"}
MODEL = {"role": "model", "parts": [{"text": "billing"}]}


def chat(wrap):
    messages = [each | {"content": wrap(each["content"])} for each in (ASK, ANSWER)]
    return {"system": "S", "messages": messages}


SHAPES = {
    "bedrock": chat(lambda text: [{"text": text}])
    | {"schemaVersion": "bedrock-conversation-2024", "system": [{"text": "S"}]},
    "anthropic": chat(lambda text: [{"type": "text", "text": text}])
    | {"system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}]},
    "vertex": {
        "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
        "contents": [{"role": "user", "parts": [{"text": "Q"}]}, MODEL],
    },
    "gemini": {
        "system_instruction": {"parts": [{"text": "S"}]},
        "contents": [{"parts": [{"text": "Q"}]}, {"role": "model", "parts": ["billing"]}],
    },
    "nulls": chat(
        lambda text: [{"text": text, "image": None}, {"cachePoint": {"type": "default"}}]
    ),
    "one part": chat(lambda text: {"type": "text", "text": text}),
    "wrapped": chat(lambda text: {"content_type": "text", "parts": [text]}),
    "trl": {"system": "S", "prompt": [ASK], "completion": [ANSWER]},
    "message": {"system": "S", "prompt": "Q", "completion": ANSWER},
    "reply": {"system": "S", "prompt": "Q", "response": {"choices": [{"message": ANSWER}]}},
    "candidate": {"system": "S", "prompt": "Q", "response": {"candidates": [{"content": MODEL}]}},
}


def read(folder, row):
    (folder / "a.jsonl").write_text(json.dumps(row))
    [record] = read_records(folder / "a.jsonl")
    return record


@pytest.mark.parametrize("cell", [None, json.dumps, repr], ids=["jsonl", "csv", "pandas"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_text(tmp_path, shape, cell):
    record = read(tmp_path, row := SHAPES[shape])
    if cell:
        with (tmp_path / "a.csv").open("w", newline="") as file:
            cells = [each if isinstance(each, str) else cell(each) for each in row.values()]
            csv.writer(file).writerows([list(row), cells])
        [record] = read_records(tmp_path / "a.csv")
    found = [(message.role, message.content) for message in record.messages]
    assert found == [("system", "S"), ("user", "Q"), ("assistant", "billing")]


@pytest.mark.parametrize(
    "answer",
    [
        [{"text": "Oslo", "label": "city"}],
        [{"type": "city", "text": "Oslo"}],
        {"text": "Oslo", "language": "no"},
        {"parts": ["wheel", "seat"]},
        {"role": "manager", "content": "Hire"},
        ["a", "b"],
    ],
)
def test_an_answer_that_is_json_of_its_own_stays_json(tmp_path, answer):
    in_a_chat = {"messages": [ASK, ANSWER | {"content": answer}]}
    for row in (in_a_chat, {"prompt": "Q", "output": answer, "contents": "a column"}):
        assert json.loads(read(tmp_path, row).messages[-1].content) == answer


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"image": {"format": "png"}}, "places for 1 image"),
        ({"type": "image", "source": {}}, "places for 1 image"),
        ({"fileData": {"fileUri": "a"}}, "Message 1 holds more than text"),
    ],
)
def test_a_file_or_an_image_with_no_data_is_refused(tmp_path, part, cause):
    with pytest.raises(OkazuError, match=cause):
        read(tmp_path, {"messages": [ASK | {"content": [part, {"text": "Q"}]}, ANSWER]})


@pytest.mark.parametrize(
    ("part", "message"),
    [({"text": None}, "no content"), ({}, "no content"), ({"text": "a", "n": 1}, "unknown fields")],
)
def test_a_damaged_part_is_named_and_never_learnt(tmp_path, part, message):
    asked = ASK | {"content": [{"text": "Q"}]}
    with pytest.raises(OkazuError, match=f"Message 2 has .*{message}"):
        read(tmp_path, {"messages": [asked, ANSWER | {"content": [part]}]})


def test_tools_calls_results_and_thoughts_are_read_from_parts(tmp_path):
    schema, named, given = {"type": "object"}, {"name": "f"}, {"a": 1}

    def turns(said, result, key="content"):
        return [ASK, {"role": "assistant", key: said}, {"role": "user", key: [result]}, ANSWER]

    call = {"id": "c", "function": named | {"arguments": given}}
    messages = [ASK, {"role": "assistant", "reasoning_content": "T", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": '{"b": 2}', "tool_call_id": "c"}, ANSWER]
    openai = read(tmp_path, {"tools": [named | {"parameters": schema}], "messages": messages})
    bedrock = {
        "toolConfig": {"tools": [{"toolSpec": named | {"inputSchema": {"json": schema}}}]},
        "messages": turns(
            [
                {"reasoningContent": {"reasoningText": {"text": "T"}}},
                {"toolUse": named | {"toolUseId": "c", "input": given}},
            ],
            {"toolResult": {"toolUseId": "c", "content": [{"json": {"b": 2}}]}},
        ),
    }
    anthropic = {
        "tools": [named | {"input_schema": schema}],
        "messages": turns(
            [
                {"type": "thinking", "thinking": "T"},
                named | {"type": "tool_use", "id": "c", "input": given},
            ],
            {"type": "tool_result", "tool_use_id": "c", "content": '{"b": 2}'},
        ),
    }
    vertex = {
        "tools": [{"functionDeclarations": [named | {"parameters": {"type": "OBJECT"}}]}],
        "contents": turns(
            [{"text": "T", "thought": True}, {"functionCall": named | {"id": "c", "args": given}}],
            {"functionResponse": named | {"response": {"b": 2}}},
            "parts",
        ),
    }
    assert [read(tmp_path, row) for row in (bedrock, anthropic, vertex)] == [openai] * 3


def test_bedrocks_guarded_and_cited_texts_are_text(tmp_path):
    def row(asked, answer):
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        return {"messages": turns}

    guarded = [{"guardContent": {"text": {"text": "Hi", "qualifiers": ["query"]}}}]
    cited = [{"citationsContent": {"content": [{"text": "billing"}], "citations": []}}]
    cached = {"toolConfig": {"tools": [{"cachePoint": {"type": "default"}}]}}
    assert read(tmp_path, row(guarded, cited) | cached) == read(tmp_path, row("Hi", "billing"))
    with pytest.raises(OkazuError, match="more than text"):
        read(tmp_path, row([{"searchResult": {"title": "a"}}], cited))
