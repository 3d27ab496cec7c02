"""What `verify` found, kept as entries of their own beside the weights that they concern."""

from dataclasses import asdict, dataclass
from pathlib import Path

from okazu.store.digests import digest_of
from okazu.store.documents import Document, Record
from okazu.store.entries import Entry, Store
from okazu.store.manifest import Description

_FILE = "evidence.json"


class Check(Record):
    name: str
    passed: bool | None = None
    """None where there was nothing to check it by."""
    finding: str


class Sample(Record):
    prompt: str
    answers: dict[str, str]
    """By who gave each."""


class Evidence(Document):
    model: str
    adapter: str | None = None
    engine: str
    engine_version: str
    figures: dict[str, float]
    checks: list[Check]
    samples: list[Sample]
    version: int | None = None
    failures: list[Sample] | None = None
    """Every example that the adapter got wrong."""

    @property
    def name(self) -> str:
        return f"{self.model}:{self.adapter}" if self.adapter else self.model

    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)


@dataclass(frozen=True)
class Subject:
    """What a piece of evidence is about. After any change to these, it no longer holds."""

    model: str
    adapter: str
    checks: str
    """A digest of the thresholds, the examples and the chat template."""
    serving: str
    """A digest of the engine, its version, its options and the forms that it loads."""


@dataclass(frozen=True)
class Found:
    tag: str
    evidence: Evidence
    as_served: bool
    """False for evidence from another engine, version or set of options than now serves."""
    is_outdated: bool = False
    """Whether the examples, the limits or the prompts have changed since."""


def save_evidence(store: Store, subject: Subject, evidence: Evidence, parent: Entry) -> Found:
    def make(draft: Path) -> Description:
        (draft / _FILE).write_text(evidence.text(), "utf-8")
        return Description()

    recipe = asdict(subject) | {"found": digest_of(evidence.text())}
    name = f"{evidence.adapter or evidence.model}.proof"
    return Found(store.ensure(name, "evidence", recipe, make, parent).tag, evidence, True)


def find_evidence(
    store: Store, name: str, subject: Subject, *, outdated: bool = False
) -> Found | None:
    """The newest on these weights and checks, from the engine as it serves if there is any.

    With `outdated`, evidence from other checks will do where there is no other.
    """
    wanted = asdict(subject)
    serving, checks = wanted.pop("serving"), wanted.pop("checks")
    entries = [
        entry
        for entry in store.versions(f"{name}.proof")
        if wanted.items() <= entry.manifest.recipe.items()
    ]
    current = [entry for entry in entries if entry.manifest.recipe["checks"] == checks]
    if not (entries := current or entries * outdated):
        return None
    entry = max(entries, key=lambda entry: entry.manifest.recipe["serving"] == serving)
    return Found(
        entry.tag, read_evidence(entry), entry.manifest.recipe["serving"] == serving, not current
    )


def read_evidence(entry: Entry) -> Evidence:
    return Evidence.read(entry.path / _FILE, fix=f"Run `bentoml models delete {entry.tag}`.")
