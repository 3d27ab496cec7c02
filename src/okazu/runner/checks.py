"""What a request needs of the model that it names, checked before it takes a place in the queue."""

import re

from okazu.engines.contract import ServedAdapter, ServedModel
from okazu.engines.families import same_syntax
from okazu.engines.tiles import tiles_of
from okazu.generation import (
    Chat,
    GenerationRequest,
    Pooling,
    RequestError,
    check_fits,
    context_exceeded,
)
from okazu.runner.routing import Route

# Far above the four or so of real text. Tokenizing a huge prompt only to refuse it takes seconds.
MOST_CHARACTERS_PER_TOKEN = 32
_USUAL_IMAGE_TOKENS = 1024
_PATHS = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


def check_request(
    request: GenerationRequest, model: ServedModel, adapter: ServedAdapter | None, context: int
) -> None:
    tokens = [*(request.sampling.logit_bias or ()), *(request.sampling.stop_token_ids or ())]
    if isinstance(request.input, Pooling):
        return
    if isinstance(request.input, tuple):
        tokens += request.input
        check_fits(len(request.input), context)
    else:
        if isinstance(request.input, Chat):
            _check_chat(request.input, model, adapter)
            check_images(request.input, model, adapter, context)
            length = _characters(request.input)
        else:
            length = len(request.input)
        if length > context * MOST_CHARACTERS_PER_TOKEN:
            raise context_exceeded(
                f"The prompt has {length} characters, but the context holds {context} tokens."
            )
    if request.beams and request.sampling.stop:
        raise RequestError("A beam search takes no stop strings. Leave them out.", param="stop")
    if request.echo and request.logprobs is not None and model.facts.encoder_decoder:
        raise RequestError(
            f"{model.name} only encodes a prompt, and cannot score it. Leave out echo or logprobs.",
            param="echo",
        )
    if tokens and max(tokens) >= (size := model.vocab_size(adapter)):
        raise RequestError(
            f"{model.name} has no token {max(tokens)}: its last is {size - 1}. "
            "Use this model's own tokenizer."
        )


def check_task(request: GenerationRequest, model: ServedModel) -> None:
    asked = request.input.task if isinstance(request.input, Pooling) else "generate"
    if asked != (task := model.facts.task):
        raise RequestError(
            f"{model.name} is a model to {task} with, and cannot {asked}. Name another model, or "
            f"call {_PATHS[task]}.",
            param="model",
        )


def as_text(model: ServedModel, route: Route, prompt: str) -> str:
    """For a head, or a place in the declared template. One far too long is refused later."""
    template, most = (
        route.behaviour.template,
        model.facts.context_length * MOST_CHARACTERS_PER_TOKEN,
    )
    if not (template or route.is_head) or len(prompt) > most:
        return prompt
    return model.vocabulary_of(route.adapter).plain(prompt, template)


def rough_tokens(request: GenerationRequest) -> int:
    """Of its prompt, for a sequence that ends before the engine has counted them."""
    given = request.input
    if isinstance(given, Pooling):
        return sum(map(len, given.texts)) // 4
    if isinstance(given, Chat):
        return _characters(given) // 4 + _USUAL_IMAGE_TOKENS * len(given.images)
    return len(given) // (4 if isinstance(given, str) else 1)


def _characters(chat: Chat) -> int:
    calls = [call.arguments for message in chat.messages for call in message.tool_calls]
    tools = [f"{tool.description}{tool.parameters}" for tool in chat.tools]
    texts = [text or "" for each in chat.messages for text in (each.content, each.reasoning)]
    labels = [text or "" for each in chat.messages for text in (each.name, each.tool_call_id)]
    return sum(map(len, [*labels, *texts, *calls, *tools]))


def check_images(
    chat: Chat, model: ServedModel, adapter: ServedAdapter | None, context: int
) -> None:
    """By their headers, before any is decoded."""
    tiles = (tile for image in chat.images for tile in tiles_of(model.tiling(adapter), image))
    if (tokens := sum(tile.tokens for tile in tiles)) >= context:
        raise RequestError(
            f"The images take {tokens} tokens, but the context holds {context}. Send fewer, or in "
            "the model's declaration, lower image_size or raise context_length.",
            code="context_length_exceeded",
            param="messages",
        )


def _check_chat(chat: Chat, model: ServedModel, adapter: ServedAdapter | None) -> None:
    template = model.chat_template(adapter)
    if not template:
        raise RequestError(
            f"{model.name} has no chat template. Use /v1/completions, or set chat_template in its "
            "declaration.",
            param="messages",
        )
    is_own = template != model.chat_template()
    if chat.tools and is_own and not same_syntax(template, model.chat_template() or ""):
        raise RequestError(
            "This adapter's chat template writes tool calls otherwise than its model's, by which "
            f"the engine reads them. Leave out tools, or give {model.name} the same chat_template.",
            param="tools",
        )
    if chat.tools and not re.search(r"\{[{%][^}]*\btools\b", model.tool_template or ""):
        raise RequestError(
            f"The chat template of {model.name} has no place for tools. Leave them out, or serve a "
            "model that was trained to call them.",
            param="tools",
        )
