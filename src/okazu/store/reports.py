"""What one server has counted in one day. Shared storage holds these, to be summed."""

import math
from collections import Counter
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict

from okazu.store.documents import Document

COUNTS = ("requests", "errors", "prompt_tokens", "completion_tokens")
LOG_SCALE = 1000


class Subject(BaseModel):
    """Whose requests, and for which weights."""

    model_config = ConfigDict(frozen=True)

    key: str
    model: str
    adapter: str = ""
    version_id: str = ""
    canary: str = ""
    """During a canary, the ids of the stable version and of that, so both count the same hours."""


class Row(BaseModel):
    subject: Subject
    counts: dict[str, int]
    """By name, and only ever added up, so a later okazu may count more beside an earlier one."""


class Report(Document):
    rows: list[Row]


def timed(seconds: float) -> dict[str, int]:
    """For a geometric mean and its interval, which one very long answer hardly moves."""
    logarithm = round(LOG_SCALE * math.log(max(seconds, 1e-6)))
    return {"timed": 1, "log_time": logarithm, "log_time_2": logarithm**2}


def usage_rows(used: Mapping[tuple[str, str, str], Counter[str]]) -> list[dict[str, object]]:
    """From the counts by key, model and adapter."""
    return [
        {"key": key, "model": model, "adapter": adapter, **{name: counts[name] for name in COUNTS}}
        for (key, model, adapter), counts in sorted(used.items())
    ]
