"""A probability for each label, from a model that writes them or from a head."""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace

from okazu.errors import OkazuError
from okazu.generation import Delta, Labels, RequestError, TokenLogprob
from okazu.store.manifest import Classifier

Tokens = tuple[int, ...]
Spelling = tuple[Tokens, int]
"""An answer's tokens to its end, and the place of its label."""
NextTokens = Callable[[Tokens, Sequence[int]], Awaitable[Sequence[float]]]
"""The log-probabilities of the given tokens, after the prompt and this start of an answer."""
_NEGLIGIBLE = 1e-3


def labels_of(declared: Sequence[str] | None, classifier: Classifier | None) -> Labels | None:
    """Declared labels name a head's outputs in order, if its trainer has given them no names."""
    temperature = classifier.temperature if classifier else 1
    if not classifier or not classifier.is_head:
        return Labels(tuple(declared), temperature) if declared else None
    if not declared or set(declared) == set(classifier.labels):
        return Labels(classifier.labels, temperature)
    if not classifier.labels[0].startswith("LABEL_"):
        raise OkazuError(
            f"its head's labels, such as {classifier.labels[0]}, are not the declared ones. Set "
            "`labels: none`, or change id2label in the config.json beside its weights."
        )
    if len(declared) != len(classifier.labels):
        raise OkazuError(
            f"it declares {len(declared)} labels, but its head has {len(classifier.labels)} "
            "outputs. Give one for each, in the order of the training."
        )
    return Labels(tuple(declared), temperature)


async def probabilities(
    spellings: Sequence[Spelling], labels: Labels, ask: NextTokens
) -> dict[str, float]:
    """Those with which the model would write each, if it could write nothing else.

    It is asked only where labels part. A branch of negligible weight is not followed: its labels
    share that weight evenly.
    """
    found, branches = [0.0] * len(labels.names), [(spellings, 0, 1.0)]
    while branches:
        members, depth, weight = branches.pop()
        places = {place for _, place in members}
        if len(places) == 1 or weight < _NEGLIGIBLE or min(len(t) for t, _ in members) == depth:
            for place in places:
                found[place] += weight / len(places)
            continue
        parts: dict[int, list[Spelling]] = defaultdict(list)
        for member in members:
            parts[member[0][depth]].append(member)
        logprobs = await ask(members[0][0][:depth], list(parts)) if len(parts) > 1 else [0]
        shares = _softmax(logprobs, labels.temperature)
        for part, share in zip(parts.values(), shares, strict=True):
            branches.append((part, depth + 1, weight * share))
    return dict(zip(labels.names, found, strict=True))


def _softmax(logprobs: Sequence[float], temperature: float) -> list[float]:
    if any(map(math.isnan, logprobs)) or not math.isfinite(most := max(logprobs)):
        message = "The engine gave NaN. Try another dtype, or quantize the model again."
        raise RequestError(message, status=500, code="engine_error")
    weights = [math.exp((each - most) / temperature) for each in logprobs]
    total = sum(weights)
    return [each / total for each in weights]


def likeliest(labels: Labels, found: Mapping[str, float], top: int | None) -> tuple[Delta, float]:
    """The answer as one token, whose alternatives are the `top` labels, and its probability."""
    texts = labels.answers or {name: name for name in labels.names}
    names = sorted(texts, key=found.__getitem__, reverse=True)
    tokens = tuple(
        TokenLogprob(
            texts[n], math.log(found[n]) if found[n] else -9999.0, tuple(texts[n].encode())
        )
        for n in names[: top or 1]
    )
    logprobs = () if top is None else (replace(tokens[0], alternatives=tokens[:top]),)
    return Delta(texts[names[0]], logprobs), found[names[0]]
