"""What transformers and PEFT make of the stored files, for `verify` to compare an engine with."""

from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from peft.helpers import rescale_adapter_scale

from .ends import HEAD
from .kept_base import adapted
from .loading import show_progress
from .lora_tensors import read_tensors
from .prompts import Chat, Tools, prompt_text, text_tokens
from .vocabulary import reading_escapes

_tokenizer = lru_cache(maxsize=1)(reading_escapes)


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
) -> dict[str, Any]:
    """Score each ask at each scale of the adapter, 0 being the base. Answer each prompt.

    An ask has `tokens`, `start`, and for each step the `ids` to report beside the likeliest.
    `facts` are the adapter's. A head has one step, whose ids are the places of its labels.
    """
    ends, classifier = (facts and facts[key] for key in ("ends", "classifier"))
    model = adapted(weights, trusted, dtype, adapter, ends["vocab_size"] if ends else None)
    head = None
    if adapter and classifier and classifier["is_head"]:
        head = read_tensors(Path(adapter))[HEAD].float() / classifier["temperature"]

    @lru_cache(maxsize=1)
    def logprobs(tokens: tuple[int, ...], start: int, scale: float) -> Any:
        inputs = torch.tensor([tokens], device=model.device)
        with _scaled(model, scale) if adapter else nullcontext():
            if head is not None:
                states = model(input_ids=inputs[:, :start], output_hidden_states=True).hidden_states
                logits = states[-1][0, -1:].float().cpu() @ head.T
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
        rows = logprobs(tuple(ask["tokens"]), ask["start"], scale)
        scores[index].append([_report(*pair) for pair in zip(rows, ask["ids"], strict=True)])
    if head is not None:
        places = [int(logprobs(tuple(each), len(each), 1).argmax()) for each in prompts]
        return {"scores": scores, "answers": list(map(str, places))}
    tokenizer = _tokenizer(adapter if ends and ends["tokens"] else weights, trusted)
    return {
        "scores": scores,
        "answers": [_answer(model, tokenizer, p, answer_tokens) for p in prompts],
    }


def _scaled(model: Any, scale: float) -> Any:
    return rescale_adapter_scale(model, scale) if scale else model.disable_adapter()


def _report(row: Any, ids: list[int]) -> dict[int, float]:
    known = [*(token for token in ids if token < len(row)), int(row.argmax())]
    return dict(zip(known, row[known].tolist(), strict=True))


def _answer(model: Any, tokenizer: Any, prompt: list[int], most: int) -> str:
    inputs = torch.tensor([prompt], device=model.device)
    output = model.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=False,
        num_beams=1,
        max_new_tokens=most,
    )[0, 0 if model.config.is_encoder_decoder else len(prompt) :]
    return str(tokenizer.decode(output, skip_special_tokens=True))
