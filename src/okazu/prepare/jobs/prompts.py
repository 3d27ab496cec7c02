"""From a chat to the tokens that a model is given: by a chat template, or else as plain text."""

from typing import Any

Chat = list[dict[str, Any]]


def prompt_text(chat: Chat, tokenizer: Any, template: str | None) -> str:
    if not template:
        return "\n\n".join(message["content"] for message in chat)
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    return str(tokenizer.apply_chat_template(chat, **options))


def text_tokens(text: str, tokenizer: Any, template: str | None) -> list[int]:
    # A template writes its own special tokens.
    return list(tokenizer.encode(text, add_special_tokens=not template))
