"""The tokens of texts to embed or to rank, as sentence-transformers makes them."""

from tokenizers import Tokenizer

from okazu.generation import Pooling, RequestError


def too_long(pooling: Pooling, index: int, length: str, room: int) -> RequestError:
    what = f"Text {pooling.first + index}" + " with the query" * (pooling.query is not None)
    return RequestError(
        f"{what} has {length}, but the model reads {room} tokens. Split it, or to have it cut, set "
        "truncate to true in the request or in the model's declaration.",
        code="context_length_exceeded",
    )


def kept_lengths(
    pooling: Pooling, index: int, lengths: tuple[int, int], marks: int, room: int
) -> tuple[int, int]:
    """How many tokens stay of a text, or of a query and a document. The longer is cut first."""
    if (total := sum(lengths) + marks) <= room:
        return lengths
    if not pooling.truncate:
        raise too_long(pooling, index, f"{total} tokens", room)
    short = min(*lengths, (room - marks) // 2)
    long = room - marks - short
    return (short, long) if lengths[0] <= lengths[1] else (long, short)


def token_rows(tokenizer: Tokenizer, pooling: Pooling, room: int) -> list[list[int]]:
    query, rows = pooling.query, list[list[int]]()
    given = [text if query is None else (query, text) for text in pooling.texts]
    for index, found in enumerate(tokenizer.encode_batch_fast(given)):
        ids, sides = found.ids, found.sequence_ids
        lengths = sides.count(0), sides.count(1)
        left = list(kept_lengths(pooling, index, lengths, sides.count(None), room))
        rows.append(row := [])
        for id, side in zip(ids, sides, strict=True):
            if side is not None:
                left[side] -= 1
            if side is None or left[side] >= 0:
                row.append(id)
    return rows
