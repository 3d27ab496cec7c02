"""From a chat, prompt/completion or instruction record to one list of messages."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from okazu.errors import OkazuError, did_you_mean
from okazu.generation import Message

_CHATS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt", "system_message")
_ASKS = ("instruction", "prompt", "question", "query", "user")
_CONTEXTS = ("input", "context")
_ANSWERS = ("completion", "output", "response", "answer", "target", "expected", "assistant")
_ROLES: Mapping[str, Any] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}
_UNREAD = ("tools", "tool_calls", "function_call", "history")


def is_header(cells: Collection[str]) -> bool:
    names = {cell.strip().lower() for cell in cells}
    asks = names & {*_ASKS, *_CONTEXTS}
    return bool(names & set(_CHATS) or (asks and names & set(_ANSWERS)))


def messages_of(record: object) -> tuple[Message, ...]:
    fields = _fields({"messages": record} if isinstance(record, list) else record)
    system = _one_of(fields, _SYSTEMS)
    messages = [Message("system", _text(fields[system]))] if system else []
    if chat := _one_of(fields, _CHATS):
        messages += _chat(fields[chat])
    else:
        messages += _exchange(fields)
    if not any(message.role == "user" for message in messages):
        raise OkazuError("it has no user message. Add one, or remove the record.")
    if messages[-1].role != "assistant":
        raise OkazuError("it does not end with an answer. Add one, or remove the record.")
    return tuple(messages)


def _fields(record: object) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise OkazuError('it is no record. Write {"prompt": "...", "completion": "..."}.')
    fields = {
        key.strip().lower().replace(" ", "_"): value
        for key, value in record.items()
        if value not in (None, []) and str(value).strip()
    }
    if unread := next((key for key in _UNREAD if key in fields), None):
        raise OkazuError(f"{unread} is not supported. Write it into the messages' text.")
    return fields


def _one_of(fields: Mapping[str, Any], names: Collection[str]) -> str | None:
    found = [name for name in names if name in fields]
    if len(found) > 1:
        raise OkazuError(f"it has both {found[0]} and {found[1]}. Keep one of the two.")
    return found[0] if found else None


def _exchange(fields: Mapping[str, Any]) -> list[Message]:
    asks = [fields[key] for key in (_one_of(fields, _ASKS), _one_of(fields, _CONTEXTS)) if key]
    answer = _one_of(fields, _ANSWERS)
    if not asks or not answer:
        lacks, has = "answer" if asks else "prompt", ", ".join(fields)[:200] or "blanks"
        raise OkazuError(
            f"it has no {lacks}, only {has}. "
            "Give it messages, or prompt and completion, or instruction and output."
        )
    prompt, reply = "\n\n".join(map(_text, asks)), fields[answer]
    if _is_chat(asks[0]) and len(asks) > 1:
        raise OkazuError("it has both messages as its prompt and an input. Join the two.")
    asked = _chat(asks[0]) if _is_chat(asks[0]) else [Message("user", prompt)]
    return asked + (_chat(reply) if _is_chat(reply) else [Message("assistant", _text(reply))])


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict) and {"role", "content"} <= each.keys() for each in value
    )


def _chat(value: object) -> list[Message]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise OkazuError('its messages are no list. Write [{"role": "user", "content": "..."}].')
    messages = []
    for number, fields in enumerate(map(_fields, value), 1):
        role = str(fields.get("role") or fields.get("from")).strip().lower()
        content = fields.get("content", fields.get("value"))
        if fields.get("weight") == 0:
            raise OkazuError(f"message {number} has weight 0, but every answer counts. Remove it.")
        if role not in _ROLES:
            known = did_you_mean(role, ("system", "user", "assistant"))
            raise OkazuError(f"message {number} has the role {role[:50]}. {known}")
        if isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
            if not all(isinstance(part.get("text"), str) for part in content):
                raise OkazuError(f"message {number} holds more than text. Leave the rest out.")
            content = "\n".join(part["text"] for part in content)
        if content is not None:
            messages.append(Message(_ROLES[role], _text(content)))
        elif _ROLES[role] != "system":
            raise OkazuError(f"message {number} has no content. Add it, or remove the record.")
    return messages


def _text(value: object) -> str:
    """An answer may be a number, or JSON that the model should learn to write."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OkazuError("it holds half of a character, such as a cut emoji. Remove it.") from None
    return text
