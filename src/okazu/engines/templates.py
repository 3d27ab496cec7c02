"""Chat templates, rendered as transformers renders them."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from okazu.errors import OkazuError
from okazu.generation import Chat, Message, RequestError

SWITCH = "okazu_template"
"""The template variable that picks a branch: 0 for the model's, and 1 for the first of the rest."""
_MARK = "\ufdd2"
_THINKING_PART = re.compile(r"\[THINK\]. \+ block\[")
_USER, _ANSWER = Message("user", "a"), Message("assistant", "b")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _as_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


# A GGUF file's template may change its lists, which llama.cpp allows. So it is given copies.
_JINJA = SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
_JINJA.filters["tojson"] = _as_json
_JINJA.globals["raise_exception"] = _refuse
_JINJA.globals["strftime_now"] = lambda format: datetime.now().strftime(format)


@lru_cache(maxsize=64)
def _compiled(template: str) -> jinja2.Template:
    # `generation` is transformers' own tag, which only marks the answers.
    tag = r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})"
    return _JINJA.from_string(re.sub(tag, r"\1with\2", template))


def check_template(template: str) -> None:
    """One that does not parse would take the others down with it."""
    try:
        _compiled(template)
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        raise OkazuError(f"The chat template is not valid Jinja ({error}). Correct it.") from None


def rendered(
    template: str, chat: Chat, variables: Mapping[str, str], *, for_answer: bool = True
) -> str:
    """`variables` are the tokenizer's. A chat that is continued ends with its last text."""
    if chat.continued:
        *earlier, last = chat.messages
        chat = replace(chat, messages=(*earlier, replace(last, content=last.content + _MARK)))
    asking, as_parts = for_answer and not chat.continued, traits(template).takes_parts
    try:
        try:
            text = _render(template, chat, variables, asking, as_parts)
        except TypeError:  # Some templates take a call's arguments only as text.
            text = _render(template, chat, variables, asking, as_parts, parsed=False)
    except Exception as error:  # A template is a program, and may raise anything.
        raise RequestError(
            f"The model's chat template refuses this chat ({str(error)[:500]}). Change the "
            "messages to suit it.",
            param="messages",
        ) from None
    return _up_to_the_mark(text, chat.messages[-1].content) if chat.continued else text


def _up_to_the_mark(text: str, marked: str) -> str:
    if _MARK not in text:
        message = "The chat template leaves out the last message, so that cannot be continued."
        raise RequestError(message, param="messages")
    before, found, _ = text.rpartition(marked)
    if found and before.rstrip().endswith("<think>"):  # What was begun is the answer.
        text = f"{before.rstrip()}</think>{marked}"
    return text.rpartition(_MARK)[0]


def _render(
    template: str,
    chat: Chat,
    variables: Mapping[str, str],
    asking: bool,
    as_parts: bool,
    *,
    parsed: bool = True,
) -> str:
    messages = [message.for_template() for message in chat.messages]
    for message in messages:
        if "reasoning_content" in message:  # gpt-oss's template has its own name for it.
            message["thinking"] = message["reasoning_content"]
        if as_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "thinking" in message and _THINKING_PART.search(template):  # as in Ministral's
            thought = {"type": "thinking", "thinking": message["thinking"]}
            text = [{"type": "text", "text": message["content"]}]
            message["content"] = [thought, *(message["content"] if as_parts else text)]
        for call in message.get("tool_calls", ()) if parsed else ():
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    given = {"documents": None, **variables, **(chat.template_variables or {})}
    given = deepcopy(given | {"tools": [tool.as_json() for tool in chat.tools] or None})
    given["messages"] = messages
    return _compiled(template).render(given | {"add_generation_prompt": asking})


@dataclass(frozen=True)
class Traits:
    takes_parts: bool
    """Whether a message's content must be a list, as for some models that read images."""
    takes_system: bool
    takes_later_system: bool
    is_quiet: bool
    """Whether it has a switch for reasoning, which is off unless it is set."""


@lru_cache(maxsize=64)
def traits(template: str) -> Traits:
    def tried(*messages: Message, as_parts: bool = False, **variables: object) -> str:
        chat = Chat(messages, template_variables=variables)
        try:
            return _render(template, chat, {"bos_token": "", "eos_token": ""}, True, as_parts)
        except Exception:
            return ""

    asked, system = Message("user", _MARK), Message("system", _MARK)
    parts = _MARK not in tried(asked) and _MARK in tried(asked, as_parts=True)
    unset = tried(_USER, as_parts=parts)
    off = tried(_USER, as_parts=parts, enable_thinking=False, thinking=False)
    on = tried(_USER, as_parts=parts, enable_thinking=True, thinking=True)
    later = tried(system, _USER, _ANSWER, system, _USER, as_parts=parts)  # Some keep one alone.
    return Traits(
        takes_parts=parts,
        takes_system=_MARK in tried(system, _USER, as_parts=parts) or not unset,
        takes_later_system=later.count(_MARK) >= 2,
        is_quiet=unset == off != on,
    )


def with_systems_placed(messages: Sequence[Message], template: str) -> tuple[Message, ...]:
    """A system text for which the template has no place joins the message beside it."""
    if not any(message.role == "system" for message in messages):
        return tuple(messages)
    takes, placed, waiting = traits(template), list[Message](), list[str]()
    for message in messages:
        is_first = not placed and not waiting
        if message.role != "system" or (
            takes.takes_system if is_first else takes.takes_later_system
        ):
            if waiting and message.role == "user":
                message = replace(message, content="\n\n".join([*waiting, message.content]))
            elif waiting:
                placed.append(Message("user", "\n\n".join(waiting)))
            placed.append(message)
            waiting = []
        elif placed and placed[-1].role != "assistant":
            placed[-1] = replace(placed[-1], content=f"{placed[-1].content}\n\n{message.content}")
        else:
            waiting.append(message.content)
    return (*placed, Message("user", "\n\n".join(waiting))) if waiting else tuple(placed)


def switching(usual: str, others: Sequence[str]) -> str:
    """An engine takes one template, by which it reads answers. Others become branches of it."""
    tests = [f"{SWITCH} is defined and {SWITCH} == {index + 1}" for index in range(len(others))]
    openers = [f"if {tests[0]}", *(f"elif {test}" for test in tests[1:]), "else"]
    # Jinja drops the line end after a tag, and the last one of a whole template.
    branches = (
        "{% " + opener + " %}\n" + template.removesuffix("\n")
        for opener, template in zip(openers, [*others, usual], strict=True)
    )
    return "".join(branches) + "{% endif %}"
