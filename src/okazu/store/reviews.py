"""What all the feedback on one captured answer comes to."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple


class Review(NamedTuple):
    rating: Literal["good", "bad"] | None = None
    correction: str | None = None
    time: float = 0


def review_of(request: Mapping[str, Any], feedback: Iterable[Mapping[str, Any]]) -> Review:
    """The last correction stands, whatever ratings follow. Without one, the last rating does."""
    ordered = sorted(feedback, key=lambda each: (bool(each["correction"]), each["time"]))
    if not ordered:
        return Review()
    last, answer = ordered[-1], request["messages"][-1]["content"] or ""
    is_good = last["correction"].strip() == answer.strip() if last["correction"] else last["good"]
    return Review("good" if is_good else "bad", last["correction"], last["time"])
