"""From one row to its line of output."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from okazu.api.bodies import checked
from okazu.api.openai.requests import ChatRequest, CompletionRequest
from okazu.api.openai.routes import submit
from okazu.api.prompt import PromptRequest
from okazu.batch.rows import PROMPTS
from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.generation import Message, RequestError
from okazu.records.images import with_images
from okazu.records.reading import as_json
from okazu.records.row import Row, is_nan
from okazu.records.shapes import chat_of, earlier_turns
from okazu.runner.meter import error_code
from okazu.runner.runner import Runner

_MODELS = ("model", "adapter", "adapter_name")
_OPTIONS = {*PromptRequest.model_fields, *PromptRequest.synonyms} - {*PROMPTS, *_MODELS, "images"}
_ROUTES: Mapping[str, type[ChatRequest | CompletionRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}
Line = dict[str, Any]


def is_openai(row: Row) -> bool:
    return isinstance(row.fields.get("body"), dict)


def model_of(row: Row) -> object:
    if is_openai(row):
        return row.fields["body"].get("model")
    names = (row.fields[key] for key in _MODELS if key in row.fields)
    return ":".join(str(name).strip() for name in names) or None


def _prompt_keys(names: Collection[str]) -> list[str]:
    """The first that the row has, or Alpaca's two."""
    keys = [key for key in PROMPTS if key in names]
    return ["instruction", "input"] if keys[:1] == ["instruction"] and "input" in keys else keys[:1]


def _history(row: Row) -> list[dict[str, str]]:
    """A `history` that holds anything but earlier turns is a column like any other."""
    if "history" in row.fields and not is_openai(row):
        with suppress(OkazuError):
            return as_json(earlier_turns(row.fields["history"]))
    return []


def copied(row: Row) -> Line:
    """The row's own columns, such as an id, which go to its line as they are."""
    read = {*_OPTIONS, *_MODELS, *_prompt_keys(row.fields), *(set(PROMPTS) - row.fields.keys())}
    read |= {"history"} if _history(row) else set()
    own = {key: value for key, value in row.given.items() if key_spelling(key) not in read}
    return {} if is_openai(row) else {key: None if is_nan(v) else v for key, v in own.items()}


def digested_fields(row: Row) -> Line:
    """The row as its digest sees it. Stored outputs depend on this, so it changes only where the
    answer does: a NaN counts in a column that is not read, and earlier turns count as such.
    """
    nans = {key_spelling(key): value for key, value in row.given.items() if is_nan(value)}
    read = {*_OPTIONS, *_MODELS, *_prompt_keys(row.fields | nans)}
    fields = row.fields | {key: value for key, value in nans.items() if key not in read}
    fields |= {"images": [image.digest for image in row.images]} if row.images else {}
    return fields | ({"history": {"turns": turns}} if (turns := _history(row)) else {})


def prompt_fields(row: Row, defaults: Mapping[str, Any]) -> Line:
    fields = {key: value for key, value in row.fields.items() if key in _OPTIONS}
    texts = [row.fields[key] for key in _prompt_keys(row.fields)]
    if len(texts) == 1 and isinstance(texts[0], list) and "messages" not in fields:
        fields["messages"] = texts.pop()
    if not texts and not row.images and "messages" not in fields:
        raise RequestError("This row has no prompt. Give it a prompt or messages.")
    for key in {"messages", "json_schema", "logit_bias", "stop", "stop_token_ids"} & fields.keys():
        with suppress(ValueError, TypeError, RecursionError):  # A CSV cell holds them as JSON.
            fields[key] = (
                cell if isinstance(cell := json.loads(fields[key]), list | dict) else fields[key]
            )
    fields["prompt"] = (
        "\n\n".join(t if isinstance(t, str) else json.dumps(t) for t in texts) or None
    )
    if row.images:
        fields |= _with_images(row, fields["prompt"], fields.get("messages"))
    if turns := _history(row):
        fields |= _after(turns, fields["prompt"], fields.get("messages"))
    fields["model"] = model_of(row) or defaults.get("model")
    return {**defaults, **fields}


def route_of(row: Row) -> str:
    """Of a row in OpenAI's format."""
    usual = "/v1/chat/completions" if "messages" in row.fields["body"] else "/v1/completions"
    if (route := str(row.fields.get("url", usual))) not in _ROUTES:
        raise RequestError(f"This row's url is not supported. Use {' or '.join(_ROUTES)}.")
    return route


async def answer(runner: Runner, row: Row, defaults: Mapping[str, Any]) -> Line:
    if row.problem:
        raise RequestError(row.problem)
    if is_openai(row):
        return await _openai_answer(runner, row, defaults)
    sequences = checked(prompt_fields(row, defaults), PromptRequest).submit(runner)
    [(delta, end)] = await sequences.whole()
    return {
        "model": runner.routes.name_of(sequences.route),
        "version": sequences.route.version,
        "text": delta.text,
        **({"reasoning_content": delta.reasoning} if delta.reasoning else {}),
        **({} if end.probability is None else {"probability": end.probability}),
        "finish_reason": end.reason,
        "prompt_tokens": end.prompt_tokens,
        "completion_tokens": end.completion_tokens,
    }


def _with_images(row: Row, prompt: str | None, messages: object) -> Line:
    if prompt and messages is not None:
        return {}
    try:
        asked = [Message("user", prompt or "")] if messages is None else chat_of(messages)
        shown = with_images(asked, row.images, Path())
    except OkazuError as error:
        raise RequestError(str(error)) from None
    return {"prompt": None, "messages": as_json(shown)}


def _after(turns: list[dict[str, str]], prompt: str | None, messages: object) -> Line:
    """The earlier turns go between the system prompt and the rest."""
    if messages is None:
        return {"prompt": None, "messages": [*turns, {"role": "user", "content": prompt}]}
    if not isinstance(messages, list):
        return {}
    opening = list(takewhile(lambda m: isinstance(m, dict) and m.get("role") == "system", messages))
    return {"messages": [*opening, *turns, *messages[len(opening) :]]}


async def _openai_answer(runner: Runner, row: Row, defaults: Mapping[str, Any]) -> Line:
    body = checked({**defaults, **row.fields["body"]}, _ROUTES[route_of(row)])
    sequences, reply = submit(runner, body)
    return {
        "response": {"status_code": 200, "body": json.loads(await anext(reply.whole(sequences)))}
    }


def line_of(row: Row, digest: str, result: Line | RequestError) -> Line:
    error = None
    if isinstance(result, RequestError):
        error = {"code": error_code(result), "message": str(result)}
        result = {"response" if is_openai(row) else "text": None}
    head: Line
    if is_openai(row):
        head = {"id": f"batch_req_{digest}", "custom_id": row.fields.get("custom_id")}
    else:
        head = {"columns": columns} if (columns := copied(row)) else {}
    return {"line": row.number, **head, **result, "error": error, "digest": digest}
