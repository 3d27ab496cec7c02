"""From a chat, prompt/completion or instruction record to one list of messages."""

import json
from collections.abc import Collection, Mapping, Set
from dataclasses import replace
from typing import Any

from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError, did_you_mean
from okazu.generation import Message, Tool
from okazu.records.row import is_empty
from okazu.records.tools import answered_call, read_calls, read_tools

_CHATS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt", "system_message")
_ASKS = ("instruction", "prompt", "question", "query", "user")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_CONTEXTS = ("input", "context")
_ANSWERS = ("completion", "output", "response", "answer", "target", "expected", "assistant")
CHAT_NAMES, PROMPT_NAMES, ANSWER_NAMES = _CHATS, (*_ASKS, *_CONTEXTS), _ANSWERS
FIELD_NAMES = (*_CHATS, *_SYSTEMS, *_ASKS, *_CONTEXTS, *_ANSWERS, "history")
_ROLES: Mapping[str, Any] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}
HALF_A_CHARACTER = "This record holds half of a character, such as a cut emoji. Remove that half."


class Blank(OkazuError):
    """The record has the right shape, but its prompt or its answer was left blank."""


def is_header(names: Set[str]) -> bool:
    asks = names & {*_ASKS, *_CONTEXTS}
    return bool(names & set(_CHATS) or (asks and names & set(_ANSWERS)))


def messages_of(record: Mapping[str, Any]) -> tuple[Message, ...]:
    fields = _fields(record)
    if stray := next((key for key in ("tool_calls", "function_call") if key in fields), None):
        raise OkazuError(f"The field {stray} belongs in an assistant's message. Move it there.")
    system = _one_of(fields, _SYSTEMS)
    messages = [Message("system", _text(fields[system]))] if system else []
    chat = _one_of(fields, _CHATS)
    turns = _chat(fields[chat]) if chat else _exchange(fields, set(map(key_spelling, record)))
    if not any(message.role == "user" for message in turns):
        raise OkazuError("This record has no user message. Add one, or remove the record.")
    if turns[-1].role != "assistant":
        raise OkazuError("This record does not end with an answer. Add one, or remove the record.")
    while turns[0].role == "system":
        messages.append(turns.pop(0))
    return (*messages, *earlier_turns(fields.get("history", [])), *turns)


def tools_of(record: Mapping[str, Any]) -> tuple[Tool, ...]:
    fields = _fields(record)
    return read_tools(_from_cell(fields.get("tools", fields.get("functions", []))))


def earlier_turns(history: object) -> list[Message]:
    """LLaMA-Factory's `history`, which is a list of pairs, or the same as a list of messages."""
    history = _from_cell(history)
    if _is_chat(history):
        return _chat(history)
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise OkazuError(
            'The history is not a JSON list of pairs. Write it as [["prompt", "answer"]], or '
            "rename the field."
        )
    if any(_is_blank(text) for pair in history for text in pair):
        raise Blank("The history has a blank prompt or answer. Fill it in, or remove that pair.")
    return [
        message
        for asked, answer in history
        for message in (Message("user", _text(asked)), Message("assistant", _text(answer)))
    ]


def _is_blank(value: object) -> bool:
    return is_empty(value) or value == [] or (isinstance(value, str) and value.isspace())


def _from_cell(value: object) -> object:
    """A CSV cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key_spelling(key): value for key, value in record.items() if not _is_blank(value)}


def _one_of(fields: Mapping[str, Any], names: Collection[str]) -> str | None:
    found = [name for name in names if name in fields]
    if len(found) > 1:
        raise OkazuError(f"This record has both {found[0]} and {found[1]}. Keep one of the two.")
    return found[0] if found else None


def _exchange(fields: Mapping[str, Any], names: Set[str]) -> list[Message]:
    asks = [fields[key] for key in (_one_of(fields, _ASKS), _one_of(fields, _CONTEXTS)) if key]
    answer = _one_of(fields, _ANSWERS)
    if not asks or not answer:
        lacks = "answer" if asks else "prompt"
        if is_header(names):
            raise Blank(f"This record's {lacks} is blank. Fill it in, or remove the record.")
        has = f", only {', '.join(fields)[:200]}" if fields else ""
        raise OkazuError(
            f"This record has no {lacks}{has}. "
            "Give it messages, or prompt and completion, or instruction and output; or name "
            "its columns with --prompt-column and --answer-column."
        )
    prompt, reply = "\n\n".join(map(_text, asks)), fields[answer]
    if _is_chat(asks[0]) and len(asks) > 1:
        raise OkazuError("This record has messages as its prompt, and an input too. Join the two.")
    asked = _chat(asks[0]) if _is_chat(asks[0]) else [Message("user", prompt)]
    return asked + (_chat(reply) if _is_chat(reply) else [Message("assistant", _text(reply))])


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict) and "role" in each and each.keys() & {"content", "tool_calls"}
        for each in value
    )


def _chat(value: object) -> list[Message]:
    value = _from_cell(value)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise OkazuError(
            'The messages are not a JSON list of objects. Write them as [{"role": "user", '
            '"content": "Hi"}].'
        )
    messages: list[Message] = []
    for number, given in enumerate(value, 1):
        fields = _fields(given)
        role = str(fields.get("role") or fields.get("from") or "").strip().lower()
        content = fields.get("content", fields.get("value"))
        if fields.get("weight") == 0:
            raise OkazuError(
                f"Message {number} has weight 0, but okazu trains on every answer. Remove it."
            )
        if role not in _ROLES:
            known = did_you_mean(role, ("system", "user", "assistant"))
            has = f"the unknown role {role[:50]}" if role else "no role"
            raise OkazuError(f"Message {number} has {has}. {known}")
        if isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
            if not all(isinstance(part.get("text"), str) for part in content):
                raise OkazuError(f"Message {number} holds more than text. Remove its other parts.")
            content = "\n".join(part["text"] for part in content)
        calls = fields.get("tool_calls", fields.get("function_call"))
        if role == "function_call":  # ShareGPT's, whose value is the call
            calls, content = content, None
        if content is not None or calls:
            thought = next((_text(fields[key]) for key in _THOUGHTS if key in fields), None)
            message = Message(_ROLES[role], "" if content is None else _text(content))
            made = read_calls(_from_cell(calls), number) if calls else ()
            answered = answered_call(fields, messages) if message.role == "tool" else None
            messages.append(
                replace(message, tool_calls=made, tool_call_id=answered, reasoning=thought)
            )
        elif _ROLES[role] != "system":
            kind = Blank if {"content", "value"} & set(map(key_spelling, given)) else OkazuError
            raise kind(f"Message {number} has no content. Add it, or remove the record.")
    return messages


def _text(value: object) -> str:
    """An answer may be a number, or JSON that the model should learn to write."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OkazuError(HALF_A_CHARACTER) from None
    return text
