"""How each family of models writes its reasoning and its tool calls.

A family is known by its chat template, not by its architecture: a distilled or fine-tuned model
writes what its template shows. Where the text model's modules are comes from transformers itself,
in `prepare/jobs/text_model.py`. llama-server works out its own parser from the template.
"""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

from okazu.engines.templates import traits, with_systems_placed
from okazu.generation import Chat, Message
from okazu.store.digests import digest_of


@dataclass(frozen=True)
class Thought:
    """The marks around a model's reasoning."""

    opens: str
    closes: str
    headers: tuple[str, ...] = ()
    """What else may stand before the answer, and is no part of it."""


@dataclass(frozen=True)
class Family:
    name: str
    marks: tuple[str, ...]
    """Patterns that its chat template holds, all of them."""
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    """These two are vLLM's names."""
    thought: Thought | None = None
    id_length: int | None = None
    """Of the only tool call ids that its template takes."""


THINK = Thought("<think>", "</think>")
_HARMONY = Thought(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    ("<|start|>assistant", "<|channel|>final<|message|>"),
)
_GEMMA = Thought("<|channel>thought\n", "<channel|>")
_MISTRAL = Thought("[THINK]", "[/THINK]")
# Some templates name </think> only to cut it from earlier turns, and their models never reason.
_REASONS = (
    r"</think>.*enable_thinking|enable_thinking.*</think>|add_generation_prompt.{0,200}<think>"
)
_XML_CALLS, _DEEPSEEK_CALLS = r"<tool_call>.*<function=", "tool▁calls▁begin"
_KIMI_CALLS, _MISTRAL_CALLS = "tool_calls_section_begin", r"\[TOOL_CALLS\]"

# The first row that fits counts.
FAMILIES = (
    Family("gpt-oss", (r"<\|channel\|>",), "openai", "openai_gptoss", _HARMONY),
    Family("Gemma 4", (r"<\|tool_call>",), "gemma4", "gemma4", _GEMMA),
    Family("DeepSeek V3.2", ("DSML", "function_calls"), "deepseek_v32", "deepseek_v3", THINK),
    Family("DeepSeek V4", ("DSML",), "deepseek_v4", "deepseek_v4", THINK),
    Family("DeepSeek V3.1", (_DEEPSEEK_CALLS, "thinking is"), "deepseek_v31", "deepseek_v3", THINK),
    Family("DeepSeek R1", (_DEEPSEEK_CALLS, "</think>"), "deepseek_v3", "deepseek_r1", THINK),
    Family("DeepSeek V3", (_DEEPSEEK_CALLS,), "deepseek_v3"),
    Family("Kimi K2 Thinking", (_KIMI_CALLS, "</think>"), "kimi_k2", "kimi_k2", THINK),
    Family("Kimi K2", (_KIMI_CALLS,), "kimi_k2"),
    Family("GLM", ("<arg_key>", "</think>"), "glm47", "glm47", THINK),
    Family("MiniMax M2", ("minimax:tool_call",), "minimax_m2", "minimax_m2", THINK),
    Family("Qwen3.5", (_XML_CALLS, _REASONS), "qwen3_coder", "qwen3", THINK),
    Family("Qwen3-Coder", (_XML_CALLS,), "qwen3_coder"),
    Family("Qwen3", ("<tool_call>", _REASONS), "hermes", "qwen3", THINK),
    Family("Qwen2.5", ("<tool_call>",), "hermes"),
    Family("Magistral", (_MISTRAL_CALLS, r"\[THINK\]"), "mistral", "mistral", _MISTRAL, 9),
    Family("Mistral", (_MISTRAL_CALLS,), "mistral", id_length=9),
    Family("Llama 3", (r"<\|start_header_id\|>", "ipython"), "llama3_json"),
    Family("another that writes <think>", (_REASONS,), None, "qwen3", THINK),
)
UNLISTED = Family("unlisted", ())

_EFFORT_TOKENS = {"minimal": 128, "low": 1024, "medium": 4096}
_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_COMMENT = re.compile(r"\s*\{#.*?#\}\s*", re.DOTALL)


@lru_cache(maxsize=256)
def family_of(template: str | None) -> Family:
    text = _COMMENT.sub("", template or "")
    fitting = (f for f in FAMILIES if all(re.search(mark, text, re.DOTALL) for mark in f.marks))
    return next(fitting, UNLISTED)


def same_syntax(one: str, other: str) -> bool:
    """Whether one parser reads the answers that these two templates teach."""
    if family_of(one).tool_parser:
        return family_of(one) is family_of(other)
    return _COMMENT.sub("", one).strip() == _COMMENT.sub("", other).strip()


def in_family_terms(chat: Chat, template: str | None) -> Chat:
    """With the turns and ids that this template takes, and its words for `reasoning_effort`."""
    family, effort, text = family_of(template), chat.reasoning_effort, template or ""
    chat = replace(chat, messages=with_systems_placed(chat.messages, text))
    if family.thought is _HARMONY:
        chat = replace(chat, messages=tuple(map(_with_one_thought, chat.messages)))
    has_switch = re.search(r"enable_thinking|\bthinking is\b", text)
    if "tool_call_id" not in text:
        chat = replace(chat, messages=_in_order_of_calls(chat.messages))
    if has_switch and traits(text).is_quiet:  # The engines' parsers would expect reasoning.
        effort = effort or "none"
    if family.id_length:
        chat = _with_ids_of(family.id_length, chat)
    if not effort or not family.thought:
        return replace(chat, reasoning_tokens=None)
    variables: dict[str, object] = {}
    if has_switch:
        variables = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
    budget = _EFFORT_TOKENS.get(effort, 0 if effort == "none" and not has_switch else None)
    budget = chat.reasoning_tokens or budget
    if family.thought is _HARMONY:  # It always reasons, and was trained on three levels.
        variables, budget = {"reasoning_effort": _LEVELS.get(effort, effort)}, None
    own = dict(chat.template_variables or {})
    switched = [own[key] for key in ("enable_thinking", "thinking") if key in own]
    given = (dict.fromkeys(variables, switched[0]) if switched and has_switch else variables) | own
    return replace(chat, template_variables=given or None, reasoning_tokens=budget)


def _in_order_of_calls(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Where a template writes no ids, only its place says which call a result answers."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        calls = ordered[-1].tool_calls if is_result and ordered else ()
        places = {call.id: place for place, call in enumerate(calls)}
        ordered += sorted(
            run, key=lambda message: places.get(message.tool_call_id or "", len(places))
        )
    return tuple(ordered)


def _with_one_thought(message: Message) -> Message:
    """gpt-oss takes the text before a call for reasoning, and refuses both at once."""
    if not (message.tool_calls and message.content and message.reasoning):
        return message
    return replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.content}")


def _with_ids_of(length: int, chat: Chat) -> Chat:
    def fitted(given: str) -> str:
        fits = len(given) == length and given.isascii() and given.isalnum()
        return given if fits else digest_of(given)[:length]

    messages = (
        replace(
            message,
            tool_calls=tuple(replace(call, id=fitted(call.id)) for call in message.tool_calls),
            tool_call_id=fitted(message.tool_call_id or "") if message.role == "tool" else None,
        )
        for message in chat.messages
    )
    return replace(chat, messages=tuple(messages))
