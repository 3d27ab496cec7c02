import json
import random
from itertools import pairwise

import pytest

from okazu.sse import DONE, EventParser

TEXTS = ["a", " ", "狐", "🦊", "\u2028", "\u2029", "\x85", "\n", "\r\n", "data: [DONE]", '"']
NO_EVENTS = [b": ping", b":data: {}", b"event: data", b"id: 7", b"retry: 1", b"data:", b"data"]


def events(*pieces):
    parser = EventParser()
    return [data for piece in pieces for data in parser.feed(piece)]


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_any_chunking_gives_the_same_events(end):
    rng = random.Random(0)
    for _ in range(300):
        chunks = [{"text": "".join(rng.choices(TEXTS, k=4))} for _ in range(rng.randrange(5))]
        sent = [*(json.dumps(chunk, ensure_ascii=False).encode() for chunk in chunks), DONE]
        stream = b"".join(
            end.join([rng.choice(NO_EVENTS), rng.choice([b"data: ", b"data:"]) + data, b"", b""])
            for data in sent
        )
        cuts = sorted(rng.choices(range(len(stream)), k=rng.randrange(len(stream))))
        assert events(*(stream[a:b] for a, b in pairwise([0, *cuts, len(stream)]))) == sent
        assert events(stream) == sent


def test_an_event_comes_as_soon_as_its_line_ends():
    parser = EventParser()
    assert parser.feed(b'data: {"a"') == []
    assert parser.feed(b": 1}\r") == [b'{"a": 1}']
    assert parser.feed(b"\n\r\n") == []


def test_a_line_that_was_cut_short_is_no_event():
    assert events(b'data: {}\n\ndata: {"a') == [b"{}"]
