"""From a chat to the tokens that a model is given: by a chat template, or else as plain text."""

from functools import partial
from typing import Any

Chat = list[dict[str, Any]]
_MARK = "\ue000"


def prompt_text(chat: Chat, tokenizer: Any, template: str | None) -> str:
    if not template:
        return "\n\n".join(message["content"] for message in chat)
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    return str(tokenizer.apply_chat_template(chat, **options))


def answer_text(chat: Chat, prompt: str, tokenizer: Any, template: str | None) -> str:
    """What a model should write after `prompt` for this chat's last message, with its ending."""
    if not template:
        return str(chat[-1]["content"] + tokenizer.eos_token)
    render = partial(tokenizer.apply_chat_template, chat_template=template, tokenize=False)
    whole = str(render(chat))
    if whole.startswith(prompt):
        return whole.removeprefix(prompt)
    # Some templates write earlier turns otherwise once an answer follows: Mistral's drops the
    # system prompt. Take only what stands after the answer.
    marked = str(render([*chat[:-1], chat[-1] | {"content": _MARK}]))
    before, _, after = marked.partition(_MARK)
    gap = " " * (before.endswith(" ") and not prompt[-1:].isspace())
    return str(gap + chat[-1]["content"] + after)


def text_tokens(text: str, tokenizer: Any, template: str | None) -> list[int]:
    # A template writes its own special tokens.
    return list(tokenizer.encode(text, add_special_tokens=not template))
