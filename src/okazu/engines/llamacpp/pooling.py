"""Embeddings and scores. llama-server refuses a long text, where sentence-transformers cuts it."""

from collections.abc import Sequence

from okazu.engines.contract import Session, pooling_context
from okazu.generation import Finish, Pooling

_PAIR_TOKENS = 3
"""The separators of a pair in BERT. RoBERTa has one more."""


async def pool(session: Session, pooling: Pooling) -> Finish:
    facts, room = session.model.facts, pooling_context(session.model)
    assert facts.pooler
    if pooling.query is None:
        texts = [await _fitted(session, text, room) for text in pooling.texts]
        norm = 2 if facts.pooler.activated else -1
        return await session.wire.pooled({"input": texts, "embd_normalize": norm})
    # It wants one token of the context to spare.
    room -= _PAIR_TOKENS + ("roberta" in facts.architecture.lower()) + 1
    query = await _cut(session, pooling.query, room // 2)
    room -= len(await session.tokenize(query))
    documents = [await _cut(session, text, room) for text in pooling.texts]
    return await session.wire.pooled({"query": query, "documents": documents})


async def _fitted(session: Session, text: str, room: int) -> str | Sequence[int]:
    if len(text.encode()) + _PAIR_TOKENS < room:  # No token is shorter than a byte.
        return text
    tokens = await session.tokenize(text, opened=True)
    return tokens if len(tokens) <= room else [*tokens[: room - 1], tokens[-1]]


async def _cut(session: Session, text: str, room: int) -> str:
    """A pair can only be sent as text, and a cut text may come back as more tokens."""
    kept = room
    while len(text.encode()) >= room and len(tokens := await session.tokenize(text)) > room:
        text, kept = await session.detokenize(tokens[:kept]), kept - 1
    return text
