"""What `verify` found, kept as entries of their own beside the weights that they concern."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from okazu.store import migrations
from okazu.store.documents import Document, Record
from okazu.store.entries import MANIFEST, Entry, Store
from okazu.store.manifest import Description

Verdict = Literal["passed", "failed", "not proven"]
_FILE = "evidence.json"
_PROVING = ("divergence", "agreement", "cosine", "examples")
"""The checks that compare with a reference or with right answers. Noise passes all the others."""


class Check(Record):
    name: str
    passed: bool | None = None
    """None where there was nothing to check it by."""
    finding: str


def verdict_of(checks: Mapping[str, bool | None]) -> Verdict:
    if False in checks.values():
        return "failed"
    return "passed" if any(checks.get(name) for name in _PROVING) else "not proven"


class Proof(Record):
    """As much of the evidence as goes to a server."""

    tag: str
    engine: str
    checks: list[Check]
    as_served: bool = True
    """False for evidence from another engine, build or set of options than now serves."""

    @property
    def result(self) -> Verdict:
        """Of its run, wherever that was."""
        return verdict_of({check.name: check.passed for check in self.checks})

    @property
    def verdict(self) -> Verdict:
        return "not proven" if self.result == "passed" and not self.as_served else self.result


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


@dataclass(frozen=True)
class Subject:
    """What a piece of evidence is about. After any change to these, a pass no longer holds."""

    model: str
    adapter: str
    """Like `model`, the identity of its weights."""
    digests: str
    checks: str
    """A digest of the thresholds, the examples and the prompts."""
    serving: str
    """A digest of the engine, its version and its options."""
    forms: str
    program: str
    """The digest of the user's own build of the engine."""
    patches: str


@dataclass(frozen=True)
class Run:
    """One stored piece of evidence, as it bears on what is served now."""

    tag: str
    evidence: Evidence
    recipe: Mapping[str, str]
    as_served: bool = True
    is_outdated: bool = False
    """Whether the examples, the limits or the prompts have changed since."""

    @property
    def time(self) -> float:
        return float(self.recipe["time"])

    @property
    def proof(self) -> Proof:
        engine, checks = self.evidence.engine, self.evidence.checks
        return Proof(tag=self.tag, engine=engine, checks=checks, as_served=self.as_served)

    @property
    def verdict(self) -> Verdict:
        verdict = self.proof.verdict
        return "not proven" if verdict == "passed" and self.is_outdated else verdict


def save_run(
    store: Store, subject: Subject, evidence: Evidence, parent: Entry, project: str, time: float
) -> Run:
    def make(draft: Path) -> Description:
        (draft / _FILE).write_text(evidence.text(), "utf-8")
        return Description()

    recipe = asdict(subject) | {"project": project, "time": str(time)}
    name = f"{evidence.adapter or evidence.model}.proof"
    return Run(store.ensure(name, "evidence", recipe, make, parent).tag, evidence, recipe)


def runs_of(store: Store, name: str, project: str) -> list[Run]:
    """The earliest first. Another project's examples and limits are its own business."""
    runs = []
    for entry in store.versions(f"{name}.proof"):
        recipe = migrations.evidence_recipe(entry.manifest.recipe, entry.path / MANIFEST)
        if entry.manifest.kind == "evidence" and recipe.get("project", project) == project:
            fix = f"Run `bentoml models delete {entry.tag}`."
            runs.append(Run(entry.tag, Evidence.read(entry.path / _FILE, fix=fix), recipe))
    return sorted(runs, key=lambda run: run.time)


def best_run(runs: Sequence[Run], subject: Subject) -> Run | None:
    """On these very weights: the last if that failed, or else the closest since any failure."""
    found: list[Run] = []
    for run in runs:
        changed = {key for key, now in asdict(subject).items() if run.recipe.get(key, now) != now}
        changed -= set() if subject.patches else {"patches"}
        if changed.isdisjoint({"model", "adapter", "digests"}):
            if run.verdict == "failed" or (found and found[-1].verdict == "failed"):
                found.clear()
            as_served = not changed - {"checks"}
            found.append(Run(run.tag, run.evidence, run.recipe, as_served, "checks" in changed))
    return max(found, key=lambda run: (not run.is_outdated, run.as_served, run.time), default=None)
