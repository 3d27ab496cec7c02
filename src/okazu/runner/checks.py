"""What a request needs of the model that it names, checked before it takes a place in the queue."""

import re

from okazu.engines.contract import ServedModel
from okazu.generation import Chat, GenerationRequest, RequestError, context_exceeded

# Far above the four or so of real text. Tokenizing a huge prompt only to refuse it takes seconds.
MOST_CHARACTERS_PER_TOKEN = 32


def check_request(request: GenerationRequest, model: ServedModel, context: int) -> None:
    tokens = list(request.sampling.logit_bias or ())
    if isinstance(request.input, tuple):
        tokens += request.input
        if len(request.input) >= context:
            raise context_exceeded(
                f"The prompt has {len(request.input)} tokens, but the context holds {context}."
            )
    else:
        if isinstance(request.input, Chat):
            _check_chat(request.input, model)
            length = sum(len(message.content) for message in request.input.messages)
        else:
            length = len(request.input)
        if length > context * MOST_CHARACTERS_PER_TOKEN:
            raise context_exceeded(
                f"The prompt has {length} characters, but the context holds {context} tokens."
            )
    if tokens and max(tokens) >= model.facts.vocab_size:
        raise RequestError(
            f"{model.name} has no token {max(tokens)}: its last is {model.facts.vocab_size - 1}. "
            "Use this model's own tokenizer."
        )


def _check_chat(chat: Chat, model: ServedModel) -> None:
    if not model.chat_template:
        raise RequestError(
            f"{model.name} has no chat template. Use /v1/completions, or set chat_template in its "
            "declaration.",
            param="messages",
        )
    if chat.tools and not re.search(r"\{[{%][^}]*\btools\b", model.chat_template):
        raise RequestError(
            f"The chat template of {model.name} has no place for tools. Leave them out, or serve a "
            "model that was trained to call them.",
            param="tools",
        )
