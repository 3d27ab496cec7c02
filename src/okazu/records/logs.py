"""A hosted model's logs: each request to OpenAI's or Anthropic's API, beside its reply."""

import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.records.columns import Columns
from okazu.records.marks import MarkedBad, is_bad, value_of
from okazu.records.row import is_empty, is_message
from okazu.records.shapes import ANSWER_NAMES, from_cell

_REQUESTS = ("request", "request_body", "requestbody", "req", "body")
_REPLIES = ("response", "response_body", "responsebody", "res", "reply")
_CUT = {"length", "content_filter", "max_tokens", "pause_turn", "model_context_window_exceeded"}
_CUT |= {"incomplete", "cancelled", "in_progress", "queued"}
_ENDINGS = ("finish_reason", "stop_reason", "status")
_STATUSES = ("status", "status_code", "response_status", "level")
_NO_ERRORS = (False, "none", "null", "{}")
_NO_TEXT = re.compile(r"""\s*(data:|event:|<!|<html|null$|Error code: |\w+\(id=|\{["']id["']:)""")


class NoAnswer(OkazuError):
    """The call gave nothing to learn from. The message says why, of several such."""


def is_log_header(names: Set[str]) -> bool:
    return not names.isdisjoint(_REQUESTS[:-1]) and not names.isdisjoint(_REPLIES)


@dataclass(frozen=True)
class Log:
    """Where a file has its calls. It is found once, since a failed call looks like no call."""

    asked: str | None
    """The request's column, unless its fields are the row's own."""
    told: str | None
    has_objects: bool
    """Whether its replies are objects. A bare text is then an error's message."""

    def chat(self, row: Mapping[str, Any]) -> dict[str, Any] | None:
        """The call as a record with `messages`, or None for an ordinary record among the calls."""
        cells = _cells(row)
        given = cells.get(self.told) if self.told else cells
        if _has_failed(cells) or (isinstance(outer := _parsed(given), dict) and _has_failed(outer)):
            raise NoAnswer("failed")
        if (self.asked or self.told or "choices") not in cells:
            return None
        if is_bad(cells):
            raise MarkedBad
        if not (request := _request(cells, self.asked)):
            raise NoAnswer("have no whole request")
        _check_whole(cells)
        answer, chat = self._answer(given), _chat(request)
        *before, last = chat["messages"] or [{}]
        if last.get("role") == "assistant":  # A prefill, which the reply goes on with.
            chat["messages"] = before
            answer["content"] = _plain(last.get("content")) + _plain(answer.get("content"))
        return chat | {"messages": [*chat["messages"], answer]}

    def _answer(self, given: object) -> dict[str, Any]:
        if _is_reply(reply := _body(given)):
            _check_whole(reply)
        match reply:
            case {"choices": [{"message": dict(message)}, *_]}:
                return {**message, "role": "assistant"}
            case {"choices": [{"text": text}, *_]}:
                return {"role": "assistant", "content": text}
            case {"output": list(items)} if _is_reply(reply):
                said = _from_items(items)
                parts = [p for m in said for p in m.get("content") or () if isinstance(p, dict)]
                calls = [call for each in said for call in each.get("tool_calls", ())]
                return {"role": "assistant", "content": parts, "tool_calls": calls}
            case {
                "role": "assistant",
                "content": [{"citations": _}, *_] | [_, {"citations": _}, *_],
            }:
                texts = [
                    each.get("text", "") for each in reply["content"] if isinstance(each, dict)
                ]
                return {"role": "assistant", "content": "".join(texts)}
            case {"role": "assistant"}:
                return dict(reply)
            case None | "" | {"error": _} | {"type": "error" | "errored" | "expired" | "canceled"}:
                raise NoAnswer("failed")
        if not self.has_objects and isinstance(given, str) and not _NO_TEXT.match(given):
            return {"role": "assistant", "content": given}
        raise NoAnswer("hold no whole reply, as with an error's text or the pieces of a stream")


def log_in(rows: Iterable[Mapping[str, Any]], columns: Columns) -> Log | None:
    """By a file's first rows. A prompt that is JSON of the user's own makes no log."""
    asks = (
        [key_spelling(columns.prompt)]
        if columns.prompt
        else [*_REQUESTS, "params", "input", "prompt"]
    )
    tells = (
        [key_spelling(columns.answer)]
        if columns.answer
        else [*_REPLIES, "result", "output", "completion"]
    )
    found = None
    for cells in map(_cells, rows):
        told = next((name for name in tells if name in cells), None)
        reply = _body(cells.get(told) if told else cells)
        is_object = _is_reply(reply) or (
            isinstance(reply, dict) and reply.get("role") == "assistant"
        )
        for asked in (*asks, None):
            if not (request := _request(cells, asked)) or not (told or is_object):
                continue
            is_body = asked is not None and isinstance(_body(cells[asked]), dict)
            is_api = is_body and ("model" in request or asked in _REQUESTS)
            if _is_reply(reply) or (is_object and (is_body or "level" in cells)):
                return Log(asked, told, has_objects=True)
            found = found or (Log(asked, told, has_objects=False) if is_api else None)
    return found


def check_reply(row: Mapping[str, Any], columns: Columns) -> None:
    """An ordinary record's answer may be an API's whole reply too."""
    named = key_spelling(columns.answer or "")
    for name, cell in _cells(row).items():
        if name in (named, *ANSWER_NAMES) and _is_reply(reply := _body(cell)):
            _check_whole(reply)


def _cells(row: Mapping[str, Any]) -> dict[str, Any]:
    return {key_spelling(name): cell for name, cell in row.items()}


def _has_failed(fields: Mapping[str, Any]) -> bool:
    """By what a logger notes beside a call."""
    said = [str(fields.get(key)).strip().lower() for key in _STATUSES]
    has_error = not is_empty(error := fields.get("error")) and value_of(error) not in _NO_ERRORS
    return has_error or any(re.match(r"[45]\d\d\b|error|fail|timeout", each) for each in said)


def _request(cells: Mapping[str, Any], name: str | None) -> Any:
    if name:
        value = _body(cells.get(name))
        is_chat = isinstance(value, list) and value and all(map(is_message, value))
        return {"messages": value} if is_chat else value if _is_request(value) else None
    options = _parsed(cells.get("model_parameters"))  # LiteLLM's
    own = {key: _parsed(cells[key]) for key in ("messages", "tools", "system") if key in cells}
    value = (options if isinstance(options, dict) else {}) | own
    return value if _is_request(value) else None


def _parsed(cell: object) -> Any:
    is_coded = isinstance(cell, str) and cell.lstrip().startswith(("{", "["))
    return (from_cell(cell) or cell) if is_coded else cell


def _body(cell: object) -> Any:
    """A logger may keep it with its URL, its headers or its status."""
    match value := _parsed(cell):
        case {"body": inner} | {"params": dict(inner)} | {"type": "succeeded", "message": inner}:
            return _parsed(inner)
    return value


def _is_request(value: object) -> bool:
    match value:
        case {"messages": list()} | {"model": str(), "input": str() | list()}:
            return True
        case {"model": str(), "prompt": str()}:
            return True
    return False


def _is_reply(value: object) -> bool:
    match value:
        case {"choices": [{"message": _} | {"text": _, "finish_reason": _}, *_]}:
            return True
        case {"object": "response"} | {"role": "assistant", "stop_reason": _}:
            return True
        case {"output": list(), "status": str(), "model": str()}:
            return True
    return False


def _check_whole(reply: Any) -> None:
    end = reply["choices"][0] if _is_reply(reply) and "choices" in reply else reply
    reasons = {str(end.get(key)) for key in _ENDINGS}
    if _has_failed(reply) or not reasons.isdisjoint(("failed", "error")):
        raise NoAnswer("failed")
    if "refusal" in reasons or (
        isinstance(said := end.get("message"), dict) and said.get("refusal")
    ):
        raise NoAnswer("were refused")
    if not reasons.isdisjoint(_CUT):
        raise NoAnswer("were cut short")


def _chat(request: Mapping[str, Any]) -> dict[str, Any]:
    if request.get("previous_response_id") or request.get("conversation"):
        raise NoAnswer("go on with a chat that only the host has")
    messages = request.get("messages", request.get("input", request.get("prompt")))
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    elif "messages" not in request:
        messages = _from_items(messages)
    if not all(isinstance(each, dict) for each in messages):
        raise NoAnswer("have messages that are not objects")
    tools = request.get("tools", request.get("functions"))
    # A hosted tool, such as a web search, has no schema.
    own = [
        tool
        for tool in (tools if isinstance(tools, list) else ())
        if isinstance(tool, dict) and tool.keys() & {"function", "parameters", "input_schema"}
    ]
    system = request.get("system", request.get("instructions"))
    return {"system": system, "messages": messages, "tools": own}


def _from_items(items: list[Any]) -> list[dict[str, Any]]:
    """The Responses API's. Its reasoning is only a summary, and is left out."""
    messages: list[dict[str, Any]] = []
    for item in items:
        match item:
            case {"type": "function_call"}:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                call = {**item, "id": item.get("call_id")}
                messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), call]
            case {"type": "function_call_output", "call_id": id, "output": content}:
                messages.append({"role": "tool", "tool_call_id": id, "content": content})
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "reasoning"}:
                pass
            case _:
                raise NoAnswer("used a hosted tool")
    return messages


def _plain(content: object) -> str:
    match content:
        case str():
            return content
        case [{"text": str(text)}]:
            return text
    raise NoAnswer("go on with an answer that is more than a text")
