"""From a chat, prompt/completion or instruction record to one list of messages."""

import ast
import json
from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError, did_you_mean
from okazu.generation import Message, Tool
from okazu.records.images import with_images
from okazu.records.marks import MarkedBad, is_bad, is_bad_turn
from okazu.records.parts import Content, are_parts, read_parts
from okazu.records.row import is_empty
from okazu.records.tools import answered_call, read_calls, read_tools

_CHATS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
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


class Turn(NamedTuple):
    message: Message
    is_bad: bool = False
    """Whether it is an answer that is marked as not to be learnt."""


def is_header(names: Set[str]) -> bool:
    asks = names & {*_ASKS, *_CONTEXTS}
    return bool(names & set(_CHATS) or (asks and names & set(_ANSWERS)))


def holds_contents(record: Mapping[str, Any]) -> bool:
    """Whether its `contents` is Vertex's chat, and not a column that happens to have that name."""
    value = from_cell(_fields(record).get("contents"))
    return isinstance(value, list) and any(map(_is_message, value))


def turns_of(record: Mapping[str, Any]) -> list[Turn]:
    fields = _fields(record)
    if is_bad(fields):
        raise MarkedBad("This record is marked as bad.")
    if stray := next((key for key in ("tool_calls", "function_call") if key in fields), None):
        raise OkazuError(f"The field {stray} belongs in an assistant's message. Move it there.")
    system = _one_of(fields, _SYSTEMS)
    opening = [Turn(Message("system", _system(fields[system])))] if system else []
    chat = _one_of(fields, _CHATS)
    turns = _chat(fields[chat]) if chat else _exchange(fields, set(map(key_spelling, record)))
    if not any(turn.message.role == "user" for turn in turns):
        raise OkazuError("This record has no user message. Add one, or remove the record.")
    if turns[-1].message.role != "assistant":
        raise OkazuError("This record does not end with an answer. Add one, or remove the record.")
    while turns[0].message.role == "system":
        opening.append(turns.pop(0))
    return [*opening, *_history(fields.get("history", [])), *turns]


def tools_of(record: Mapping[str, Any]) -> tuple[Tool, ...]:
    fields = _fields(record)
    config = from_cell(fields.get("toolconfig"))  # Bedrock's
    others = config.get("tools", []) if isinstance(config, dict) else []
    return read_tools(from_cell(fields.get("tools", fields.get("functions", others))))


def chat_of(messages: object) -> list[Message]:
    return [turn.message for turn in _chat(messages)]


def earlier_turns(history: object) -> list[Message]:
    return list(with_images([turn.message for turn in _history(history)], [], None))


def _history(history: object) -> list[Turn]:
    """LLaMA-Factory's `history`, which is a list of pairs, or the same as a list of messages."""
    history = from_cell(history)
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
        Turn(message)
        for asked, answer in history
        for message in (Message("user", _words(asked)), Message("assistant", _words(answer)))
    ]


def _is_blank(value: object) -> bool:
    return is_empty(value) or value == [] or (isinstance(value, str) and value.isspace())


def from_cell(value: object) -> object:
    """A CSV cell holds a list as JSON, or as Python prints it if pandas wrote the file."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if value.startswith(("[{'", "{'", "[['")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value)))
    return None


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key_spelling(key): value for key, value in record.items() if not _is_blank(value)}


def _one_of(fields: Mapping[str, Any], names: Collection[str]) -> str | None:
    found = [name for name in names if name in fields]
    if len(found) > 1:
        raise OkazuError(f"This record has both {found[0]} and {found[1]}. Keep one of the two.")
    return found[0] if found else None


def _exchange(fields: Mapping[str, Any], names: Set[str]) -> list[Turn]:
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
            "its columns with --prompt-column and --answer-column, which `okazu train` and "
            "`okazu compare` take."
        )
    reply = _reply(fields[answer])
    if reply and isinstance(fields[answer], str):  # Both are cells of a table.
        asks[0] = cell if _is_chat(cell := from_cell(asks[0])) else asks[0]
    asks[0] = [asks[0]] if _is_message(asks[0]) else asks[0]
    if _is_chat(asks[0]) and len(asks) > 1:
        raise OkazuError("This record has messages as its prompt, and an input too. Join the two.")
    if _is_chat(asks[0]):
        asked = _chat(asks[0])
    else:
        asked = [Turn(Message("user", "\n\n".join(map(_words, asks))))]
    return asked + (_chat(reply) if reply else [Turn(Message("assistant", _words(fields[answer])))])


def _reply(given: object) -> object:
    """The messages in an answer's field, which may hold one, several, or an API's whole reply."""
    value = from_cell(given)
    match value:
        case {"choices": [{"message": inner}]} | {"candidates": [{"content": inner}]}:
            value = inner
        case {"output": {"message": inner}}:
            value = inner
    if _is_chat(given):
        return given
    chat: list[Any] = value if isinstance(value, list) else [value]
    return chat if chat and _is_chat(chat) and _ROLES.get(_role(chat[0])) == "assistant" else None


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and all(
        _is_message(each)
        or (isinstance(each, dict) and "role" in each and each.keys() & {"content", "tool_calls"})
        for each in value
    )


def _is_message(value: object) -> bool:
    if not isinstance(value, dict) or _role(value) not in _ROLES:
        return False
    return bool(_fields(value).keys() & {"content", "value", "parts", "tool_calls"})


def _role(message: Mapping[str, Any]) -> str:
    fields = _fields(message)
    unnamed = "user" if are_parts(fields.get("parts")) else ""  # as Vertex has it
    named = fields.get("role") or fields.get("from") or fields.get("author")
    return str(named or unnamed).strip().lower()


def _chat(value: object) -> list[Turn]:
    value = from_cell(value)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise OkazuError(
            'The messages are not a JSON list of objects. Write them as [{"role": "user", '
            '"content": "Hi"}].'
        )
    messages: list[Message] = []
    bad, in_parts = set(), any(are_parts(_fields(each).get("content")) for each in value)
    for number, given in enumerate(value, 1):
        fields, role = _fields(given), _role(given)
        if role not in _ROLES:
            known = did_you_mean(role, ("system", "user", "assistant"))
            has = f"the unknown role {role[:50]}" if role else "no role"
            raise OkazuError(f"Message {number} has {has}. {known}")
        content = _content(fields, f"Message {number}", in_parts and _ROLES[role] != "tool")
        for id, result in content.results:
            answered = answered_call({"tool_call_id": id} if id else {}, messages)
            text, images = result.joined
            messages.append(Message("tool", _text(text), tool_call_id=answered, images=images))
        text, images = content.joined
        text = _text(text)
        calls = fields.get("tool_calls", fields.get("function_call", content.calls))
        if role == "function_call":  # ShareGPT's, whose value is the call
            calls, text = text, ""
        if text.strip() or calls:
            thoughts = [_words(fields[key]) for key in _THOUGHTS if key in fields][:1]
            message = Message(
                _ROLES[role],
                text,
                tool_calls=read_calls(from_cell(calls), number) if calls else (),
                tool_call_id=answered_call(fields, messages) if _ROLES[role] == "tool" else None,
                reasoning=_text("\n".join(thoughts or content.thoughts)) or None,
                images=images,
            )
            if message.role == "assistant" and is_bad_turn(fields):
                bad.add(len(messages))
            messages.append(message)
        elif _ROLES[role] != "system" and not content.results:
            is_blank = {"content", "value", "parts"} & set(map(key_spelling, given))
            kind = Blank if is_blank else OkazuError
            raise kind(f"Message {number} has no content. Add it, or remove the record.")
    return [Turn(message, index in bad) for index, message in enumerate(messages)]


def _content(fields: Mapping[str, Any], whose: str, in_parts: bool = False) -> Content:
    """In a chat that is written `in_parts`, a list that does not look like parts is damaged."""
    given = fields.get("content", fields.get("value"))
    if given is None and "parts" in fields:
        parts = fields["parts"]
        return read_parts(parts if isinstance(parts, list) else [parts], whose)
    match given:
        case None:
            return Content()
        case list() if in_parts:
            return read_parts(given, whose)
        case {"parts": list(parts)} if are_parts(parts) or "content_type" in given:
            return read_parts(parts, whose)
        case {"text": str()} if are_parts([given]):
            return read_parts([given], whose)
    return read_parts(given, whose) if are_parts(given) else Content([_text(given)])


def _system(given: object) -> str:
    value = from_cell(given)
    if isinstance(value, dict) and value.keys() & {"parts", "content"}:
        content = _content(value, "The system prompt")
        if "role" in value or are_parts(value.get("parts")):
            return _text(content.text_alone("The system prompt"))
    return _words(value if are_parts(value) else given)


def _words(value: object) -> str:
    """Of a field that has room for a text alone."""
    if not isinstance(value, list) or not are_parts(value):
        return _text(value)
    content = read_parts(value, "This record")
    if content.calls or content.results:
        raise OkazuError(
            "This record has a tool's call or result outside a message. Move it there."
        )
    if not (text := content.text_alone("This record")).strip():
        raise Blank("This record has a blank text. Fill it in, or remove the record.")
    return _text(text)


def _text(value: object) -> str:
    """An answer may be a number, or JSON that the model should learn to write."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OkazuError(HALF_A_CHARACTER) from None
    return text
