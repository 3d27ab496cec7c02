"""From a chat to the tokens that a model is given: by a chat template, or else as plain text."""

import copy
import json
import re
from functools import partial
from typing import Any

Chat = list[dict[str, Any]]
Tools = list[dict[str, Any]] | None
_MARK = "\ue000"
ESCAPE, CUT = "\ufdd0", "\ufdd1"
"""As in `engines/vocabulary.py`."""


def _rendered(chat: Chat, tools: Tools, tokenizer: Any, template: str, *, asking: bool) -> str:
    messages = copy.deepcopy(chat)
    for message in messages:
        if "reasoning_content" in message:  # gpt-oss's template has its own name for it.
            message["thinking"] = message["reasoning_content"]
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options = {"chat_template": template, "add_generation_prompt": asking, "tokenize": False}
    return str(tokenizer.apply_chat_template(messages, tools=tools, **options))


def prompt_text(chat: Chat, tokenizer: Any, template: str | None, tools: Tools = None) -> str:
    if not template:
        return "\n\n".join(message["content"] for message in chat)
    return _rendered(chat, tools, tokenizer, template, asking=True)


def answer_text(
    chat: Chat, prompt: str, tokenizer: Any, template: str | None, tools: Tools = None
) -> str:
    """What a model should write after `prompt` for this chat's last message, with its ending."""
    if not template:
        return str(chat[-1]["content"] + tokenizer.eos_token)
    render = partial(_rendered, tools=tools, tokenizer=tokenizer, template=template, asking=False)
    whole = render(chat)
    if whole.startswith(prompt):
        return whole.removeprefix(prompt)
    # Some templates write earlier turns otherwise once an answer follows: Mistral's drops the
    # system prompt. Take only what stands after the last message, or else after the answer.
    last = chat[-2]["content"]
    last = last if isinstance(last, str) else last[-1].get("text", "")
    _, asked, opening = prompt.rpartition(last.strip() or _MARK)
    if chat[-1].get("tool_calls"):
        return whole.rpartition(asked + opening)[2] if asked + opening in whole else ""
    before, _, after = render([*chat[:-1], chat[-1] | {"content": _MARK}]).partition(_MARK)
    gap = " " * (before.endswith(" ") and not prompt[-1:].isspace())
    return str(gap + chat[-1]["content"] + after)


def text_tokens(text: str, tokenizer: Any, template: str | None) -> list[int]:
    """For a tokenizer from `reading_escapes`. A template writes its own special tokens."""
    is_fast = hasattr(tokenizer, "backend_tokenizer")
    pieces = [text] if is_fast else re.split(f"[{ESCAPE}{CUT}]", text)
    opened = [not template, *[False] * len(pieces)]
    found = (
        tokenizer.encode(p, add_special_tokens=o) for p, o in zip(pieces, opened, strict=False)
    )
    return [token for tokens in found for token in tokens]
