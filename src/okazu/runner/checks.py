"""What a request needs of the model that it names, checked before it takes a place in the queue."""

import re

from okazu.engines.contract import ServedAdapter, ServedModel
from okazu.generation import Chat, GenerationRequest, RequestError, context_exceeded

# Far above the four or so of real text. Tokenizing a huge prompt only to refuse it takes seconds.
MOST_CHARACTERS_PER_TOKEN = 32


def check_request(
    request: GenerationRequest, model: ServedModel, adapter: ServedAdapter | None, context: int
) -> None:
    tokens = list(request.sampling.logit_bias or ())
    if isinstance(request.input, tuple):
        tokens += request.input
        if len(request.input) >= context:
            raise context_exceeded(
                f"The prompt has {len(request.input)} tokens, but the context holds {context}."
            )
    else:
        if isinstance(request.input, Chat):
            _check_chat(request.input, model, adapter)
            length = _characters(request.input)
        else:
            length = len(request.input)
        if length > context * MOST_CHARACTERS_PER_TOKEN:
            raise context_exceeded(
                f"The prompt has {length} characters, but the context holds {context} tokens."
            )
    if request.beams and request.sampling.stop:
        raise RequestError("A beam search takes no stop strings. Leave them out.", param="stop")
    if tokens and max(tokens) >= model.facts.vocab_size:
        raise RequestError(
            f"{model.name} has no token {max(tokens)}: its last is {model.facts.vocab_size - 1}. "
            "Use this model's own tokenizer."
        )


def _characters(chat: Chat) -> int:
    calls = [call.arguments for message in chat.messages for call in message.tool_calls]
    tools = [f"{tool.description}{tool.parameters}" for tool in chat.tools]
    return sum(map(len, [*(message.content for message in chat.messages), *calls, *tools]))


def _check_chat(chat: Chat, model: ServedModel, adapter: ServedAdapter | None) -> None:
    template = model.chat_template(adapter)
    if not template:
        raise RequestError(
            f"{model.name} has no chat template. Use /v1/completions, or set chat_template in its "
            "declaration.",
            param="messages",
        )
    if chat.tools and template != model.chat_template():
        raise RequestError(
            "This adapter has a chat template of its own, but the engine reads tool calls by its "
            f"model's. Leave out tools, or give {model.name} the same chat_template.",
            param="tools",
        )
    if chat.tools and not re.search(r"\{[{%][^}]*\btools\b", model.tool_template or ""):
        raise RequestError(
            f"The chat template of {model.name} has no place for tools. Leave them out, or serve a "
            "model that was trained to call them.",
            param="tools",
        )
