"""What transformers and PEFT make of the stored files, for `verify` to compare an engine with."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from peft.helpers import rescale_adapter_scale
from peft.tuners.lora import LoraLayer

from .ends import HEAD
from .kept_base import adapted
from .loading import show_progress
from .lora_tensors import read_tensors
from .prompts import Chat, Tools, prompt_text, text_tokens
from .text_model import is_text
from .vocabulary import reading_escapes

_tokenizer = lru_cache(maxsize=1)(reading_escapes)
View = dict[str, Any]
"""A prompt with images: its `text`, their `files`, and the processor's `adapter` and `size`."""
_NO_ENCODER = -1


def windows(weights: str, trusted: bool, text: str, length: int) -> list[list[int]]:
    """As llama-perplexity cuts a text: a model that starts with a token has it in each window."""
    tokenizer = _tokenizer(weights, trusted)
    tokens = tokenizer.encode(text)
    opening = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
    starts = range(0, len(tokens) - length + 1, length)
    return [opening + tokens[start + len(opening) : start + length] for start in starts]


def dialogues(
    weights: str, trusted: bool, template: str | None, pairs: list[tuple[Chat, Tools, str]]
) -> list[tuple[list[int], list[int]]]:
    """The tokens of each prompt, and of its answer with an end token."""
    tokenizer = _tokenizer(weights, trusted)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return [
        (
            text_tokens(prompt_text(chat, tokenizer, template, tools), tokenizer, template),
            tokenizer.encode(answer, add_special_tokens=False) + end,
        )
        for chat, tools, answer in pairs
    ]


def pictured(
    weights: str, trusted: bool, template: str, chat: Chat, offered: Tools, view: View
) -> tuple[list[int], View]:
    """The tokens of a prompt with images, and its view, which now has its text."""
    own = view["adapter"] and Path(view["adapter"], "tokenizer_config.json").exists()
    tokenizer = _tokenizer(view["adapter"] if own else weights, trusted)
    view = view | {"text": prompt_text(chat, tokenizer, template, offered)}
    return _inputs(weights, trusted, view, [])["input_ids"][0].tolist(), view


def _inputs(weights: str, trusted: bool, view: View, more: list[int], model: Any = None) -> Any:
    from .processors import load_processor, model_inputs  # Its imports take a second.

    processor = load_processor(weights, trusted, view["adapter"], view["size"])
    return model_inputs(processor, view["text"], view["files"], more, model)


@torch.no_grad()  # type: ignore[untyped-decorator]
def measure(
    weights: str,
    trusted: bool,
    dtype: str,
    adapter: str | None,
    scales: list[float],
    asks: list[dict[str, Any]],
    prompts: list[list[int]],
    answer_tokens: int,
    facts: dict[str, Any] | None,
    views: list[View | None] | None = None,
) -> dict[str, Any]:
    """Score each ask at each scale of the adapter, 0 being the base. Answer each prompt.

    An ask has `tokens`, `start`, and for each step the `ids` to report beside the likeliest.
    `facts` are the adapter's. A head has one step, whose ids are the places of its labels.
    An ask may have a `view`, and so may each prompt. At -1, the encoder has no LoRA.
    """
    ends, classifier = (facts and facts[key] for key in ("ends", "classifier"))
    model = adapted(weights, trusted, dtype, adapter, ends["vocab_size"] if ends else None)
    head = None
    if adapter and classifier and classifier["is_head"]:
        head = read_tensors(Path(adapter))[HEAD].float() / classifier["temperature"]

    @lru_cache(maxsize=1)
    def logprobs(tokens: tuple[int, ...], start: int, scale: float, view: str = "null") -> Any:
        inputs = torch.tensor([tokens], device=model.device)
        with _scaled(model, scale) if adapter else nullcontext():
            if head is not None:
                states = model(input_ids=inputs[:, :start], output_hidden_states=True).hidden_states
                logits = states[-1][0, -1:].float().cpu() @ head.T
            elif shown := json.loads(view):
                given = _inputs(weights, trusted, shown, list(tokens[start:-1]), model)
                logits = model(**given, use_cache=False).logits[0, start - len(tokens) :]
            elif model.config.is_encoder_decoder:
                logits = model(input_ids=inputs[:, :start], labels=inputs[:, start:]).logits[0]
            else:
                logits = model(input_ids=inputs).logits[0, start - 1 : -1]
        return logits.float().log_softmax(-1).nan_to_num(-9999, neginf=-9999).cpu()

    scores: list[list[Any]] = [[] for _ in asks]
    # Variants are mostly asked about the same tokens, which then take one pass.
    order = sorted(range(len(asks)), key=lambda index: asks[index]["tokens"])
    for done, (scale, index) in enumerate((s, i) for s in scales for i in order):
        show_progress(done, len(scales) * len(asks))
        ask = asks[index]
        rows = logprobs(tuple(ask["tokens"]), ask["start"], scale, json.dumps(ask.get("view")))
        scores[index].append([_report(*pair) for pair in zip(rows, ask["ids"], strict=True)])
    if head is not None:
        places = [int(logprobs(tuple(each), len(each), 1).argmax()) for each in prompts]
        return {"scores": scores, "answers": list(map(str, places))}
    tokenizer = _tokenizer(adapter if ends and ends["tokens"] else weights, trusted)
    answers = []
    for prompt, view in zip(prompts, views or [None] * len(prompts), strict=True):
        tokens = torch.tensor([prompt], device=model.device)
        usual = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        given = _inputs(weights, trusted, view, [], model) if view else usual
        answers.append(_answer(model, tokenizer, given, answer_tokens))
    return {"scores": scores, "answers": answers}


def _scaled(model: Any, scale: float) -> Any:
    if scale == _NO_ENCODER:
        return _text_alone(model)
    return rescale_adapter_scale(model, scale) if scale else model.disable_adapter()


@contextmanager
def _text_alone(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, layer in model.named_modules():
            if isinstance(layer, LoraLayer) and not is_text(name):
                stack.enter_context(rescale_adapter_scale(layer, 0.0))
        yield


def _report(row: Any, ids: list[int]) -> dict[int, float]:
    known = [*(token for token in ids if token < len(row)), int(row.argmax())]
    return dict(zip(known, row[known].tolist(), strict=True))


def _answer(model: Any, tokenizer: Any, inputs: dict[str, Any], most: int) -> str:
    output = model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=most)[0]
    output = output if model.config.is_encoder_decoder else output[inputs["input_ids"].shape[1] :]
    return str(tokenizer.decode(output, skip_special_tokens=True))
