"""How far each format may stray from its unquantized model, unless a declaration says otherwise.

Small models lose the most, so these leave room above what SmolLM2-135M measures.
"""

import re
from typing import NamedTuple


class Limits(NamedTuple):
    max_kl: float
    min_agreement: float
    min_cosine: float
    """Of an embedding to that of sentence-transformers."""
    min_order: float
    """The share of pairs of texts that a reranker puts in sentence-transformers' order."""


_BY_TYPE = (
    (r"b?f(loat)?(16|32)$", Limits(0.01, 0.9, 0.999, 0.98)),
    (r"w8a8|bnb-int8|fp8", Limits(0.1, 0.75, 0.99, 0.95)),
    (r"q8|q6|w8|.*-8bit", Limits(0.05, 0.85, 0.99, 0.95)),
    (r"q5", Limits(0.15, 0.7, 0.97, 0.9)),
    (r"i?q[123]|w[23]|.*-[23]bit", Limits(1.0, 0.4, 0.9, 0.8)),
)
_FOUR_BITS = Limits(0.6, 0.5, 0.95, 0.85)


def default_limits(weight_type: str) -> Limits:
    return next((limits for name, limits in _BY_TYPE if re.match(name, weight_type)), _FOUR_BITS)
