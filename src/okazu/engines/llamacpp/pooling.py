"""Embeddings and scores, of the model's own tokens, or for a GGUF source of llama-server's."""

import asyncio

from okazu.engines.contract import pooling_context
from okazu.engines.pooling import kept_lengths, token_rows
from okazu.engines.session import Session
from okazu.generation import Finish, Pooling, RequestError

_PAIR_TOKENS = 3
"""The separators of a pair in BERT. RoBERTa has one more."""


async def pool(session: Session, pooling: Pooling, *, is_patched: bool) -> Finish:
    facts, room = session.model.facts, pooling_context(session.model)
    assert facts.pooler
    own, query = session.model.vocabulary.tokenizer, pooling.query
    rows = await asyncio.to_thread(token_rows, own, pooling, room) if own else None
    if query is None:
        texts = rows or [
            await _fitted(session, pooling, i, room) for i in range(len(pooling.texts))
        ]
        norm = 2 if facts.pooler.activated else -1
        return await session.wire.pooled({"input": texts, "embd_normalize": norm})
    if rows and is_patched:
        blanks = [""] * len(rows)
        return await session.wire.pooled({"query": "", "documents": blanks, "prompt_tokens": rows})
    for text in (query, *pooling.texts) if own else ():
        if own and own.encode(text, add_special_tokens=False).ids != [
            *await session.tokenize(text)
        ]:
            raise RequestError(
                "This llama-server reads one of the texts otherwise than the model's own tokenizer "
                "does. Unset OKAZU_LLAMA_SERVER, to use okazu's build."
            )
    return await _ranked_as_texts(session, pooling, query, room)


async def _fitted(session: Session, pooling: Pooling, index: int, room: int) -> list[int]:
    tokens = await session.tokenize(pooling.texts[index], opened=True)
    kept, _ = kept_lengths(pooling, index, (len(tokens) - 1, 0), 1, room)
    return [*tokens[:kept], tokens[-1]]


async def _ranked_as_texts(session: Session, pooling: Pooling, query: str, room: int) -> Finish:
    """A call takes one query, which each document may cut to another length."""
    marks = _PAIR_TOKENS + ("roberta" in session.model.facts.architecture.lower())
    asked, calls = len(await session.tokenize(query)), dict[int, dict[int, str]]()
    for index, text in enumerate(pooling.texts):
        lengths = asked, len(await session.tokenize(text))
        kept = kept_lengths(pooling, index, lengths, marks, room)
        cut = text if kept[1] == lengths[1] else await _cut(session, text, kept[1])
        calls.setdefault(kept[0], {})[index] = cut
    scores, read = dict[int, bytes](), 0
    for length, texts in calls.items():
        body = {"query": await _cut(session, query, length), "documents": [*texts.values()]}
        end = await session.wire.pooled(body)
        scores |= dict(zip(texts, end.vectors, strict=True))
        read += end.prompt_tokens
    return Finish("stop", read, 0, vectors=tuple(scores[index] for index in sorted(scores)))


async def _cut(session: Session, text: str, room: int) -> str:
    """A cut text may come back as more tokens."""
    kept = room
    while len(tokens := await session.tokenize(text)) > room:
        text, kept = await session.detokenize(tokens[:kept]), kept - 1
    return text
