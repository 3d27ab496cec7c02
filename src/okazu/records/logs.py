"""A hosted model's logs: each request to OpenAI's or Anthropic's API, beside its reply."""

import json
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.records.columns import Columns

_REQUESTS = ("request", "request_body", "requestbody", "req", "body")
_REPLIES = ("response", "response_body", "responsebody", "res", "reply")
_CUT = {"length", "content_filter", "max_tokens", "pause_turn", "model_context_window_exceeded"}
_CUT |= {"incomplete", "cancelled", "in_progress", "queued"}
_ENDINGS = ("finish_reason", "stop_reason", "status")


class NoAnswer(OkazuError):
    """The call gave nothing to learn from. The message says why, of several such."""


def is_log_header(names: Set[str]) -> bool:
    return not names.isdisjoint(_REQUESTS[:-1]) and not names.isdisjoint(_REPLIES)


def logged_chat(row: Mapping[str, Any], columns: Columns) -> dict[str, Any] | None:
    """The call as a record with `messages`, or None if the row is no call."""
    cells = {key_spelling(name): cell for name, cell in row.items()}
    asks = [key_spelling(columns.prompt)] if columns.prompt else [*_REQUESTS, "input", "prompt"]
    tells = (
        [key_spelling(columns.answer)] if columns.answer else [*_REPLIES, "output", "completion"]
    )
    asked = next((name for name in asks if _is_request(_body(cells.get(name)))), None)
    given = next((cells[name] for name in tells if cells.get(name) not in (None, "")), None)
    is_reply = _is_reply(reply := _body(given))
    if asked and (is_reply or asked in _REQUESTS or columns.prompt):
        request = _body(cells[asked])
    elif is_reply and _is_request(cells):
        request = cells
    else:
        if is_reply:
            _check_whole(reply)
        elif "digest" in cells and "line" in cells and cells.get("error"):  # From `okazu batch`
            raise NoAnswer("failed")
        return None
    statuses = (
        each.get(key)
        for each in (cells, _parsed(given))
        if isinstance(each, dict)
        for key in ("status", "status_code")
    )
    if any(str(each)[:3].isdecimal() and int(str(each)[:3]) >= 400 for each in statuses):
        raise NoAnswer("failed")
    answer = _answer(reply, is_reply)
    chat = _chat(request)
    *before, last = chat["messages"] or [{}]
    if last.get("role") == "assistant":  # A prefill, which the reply goes on with.
        chat["messages"] = before
        answer["content"] = _plain(last.get("content")) + _plain(answer.get("content"))
    return chat | {"messages": [*chat["messages"], answer]}


def _parsed(cell: object) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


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
    end = reply["choices"][0] if "choices" in reply else reply
    reasons = {str(end.get(key)) for key in _ENDINGS}
    if reply.get("error") or not reasons.isdisjoint(("failed", "error")):
        raise NoAnswer("failed")
    if "refusal" in reasons or (
        isinstance(said := end.get("message"), dict) and said.get("refusal")
    ):
        raise NoAnswer("were refused")
    if not reasons.isdisjoint(_CUT):
        raise NoAnswer("were cut short")


def _answer(reply: Any, is_reply: bool) -> dict[str, Any]:
    if is_reply:
        _check_whole(reply)
    match reply:
        case {"choices": [{"message": dict(message)}, *_]} if is_reply:
            return {**message, "role": "assistant"}
        case {"choices": [{"text": text}, *_]} if is_reply:
            return {"role": "assistant", "content": text}
        case {"output": list(items)} if is_reply:
            return next(reversed(_from_items(items)), {"role": "assistant", "content": ""})
        case {"role": "assistant"}:
            return dict(reply)
        case str() if not reply.lstrip().startswith(("data:", "event:", "<!", "<html")):
            return {"role": "assistant", "content": reply}
        case None | {"error": _} | {"type": "error" | "errored"}:
            raise NoAnswer("failed")
    raise NoAnswer("hold no whole reply, as with the pieces of a stream")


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
