"""What one server has counted in one day. Shared storage holds these, to be summed."""

from collections import Counter
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict

from okazu.store.documents import Document

COUNTS = ("requests", "errors", "prompt_tokens", "completion_tokens")


class Subject(BaseModel):
    """Whose requests, and for which weights."""

    model_config = ConfigDict(frozen=True)

    key: str
    model: str
    adapter: str = ""
    version_id: str = ""


class Row(BaseModel):
    subject: Subject
    counts: dict[str, int]
    """By name, and only ever added up, so a later okazu may count more beside an earlier one."""


class Report(Document):
    rows: list[Row]


def usage_rows(used: Mapping[tuple[str, str, str], Counter[str]]) -> list[dict[str, object]]:
    """From the counts by key, model and adapter."""
    return [
        {"key": key, "model": model, "adapter": adapter, **{name: counts[name] for name in COUNTS}}
        for (key, model, adapter), counts in sorted(used.items())
    ]
