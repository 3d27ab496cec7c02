"""history/NAME.json: each set of weights that an adapter has had, and which of them is served."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import Field

from okazu.errors import OkazuError
from okazu.store.documents import Document, Record, write_atomically
from okazu.store.entries import Store
from okazu.store.locking import exclusive
from okazu.store.manifest import Recipe

FOLDER = "history"


class Version(Record):
    number: int
    tag: str
    made: str
    source: str | None = None
    """Its source or its data, as the declaration spelt it."""
    recipe: Recipe
    """It holds the digest of the data or of the source's files, and the training's options."""
    scores: dict[str, float] = Field(default_factory=dict)
    system_prompt: str | None = None
    prompt_template: str | None = None
    chat_template: str | None = None
    """Like the two above, as declared while this version was the newest."""


class Promotion(Record):
    number: int
    share: float | None = None
    """With one, it is a canary beside the promotion before it."""


class History(Document):
    versions: list[Version] = Field(default_factory=list)
    newest: int = 0
    """The one that the declaration gives. After a return to earlier data, it is not the last."""
    promotions: list[Promotion] = Field(default_factory=list)

    @classmethod
    def of(cls, project: Path, name: str) -> Self:
        file = history_file(project, name)
        return cls.read(file, fix="Restore it from git.") if file.exists() else cls()

    @property
    def served(self) -> int:
        return next((each.number for each in self.promotions[::-1] if not each.share), self.newest)

    @property
    def canary(self) -> Promotion | None:
        return self.promotions[-1] if self.promotions and self.promotions[-1].share else None

    @property
    def in_use(self) -> set[int]:
        return {self.newest, self.served, *([self.canary.number] if self.canary else [])}

    def get(self, number: int) -> Version:
        if found := next((each for each in self.versions if each.number == number), None):
            return found
        numbers = ", ".join(str(each.number) for each in self.versions)
        fix = f"Choose from: {numbers}." if numbers else "Run `okazu prepare` first."
        raise OkazuError(f"there is no version {number}. {fix}")

    def with_version(self, version: Version) -> Self:
        others = [each for each in self.versions if each.number != version.number]
        versions = sorted([*others, version], key=lambda each: each.number)
        return self.model_copy(update={"versions": versions})

    def promoted(self, number: int, share: float | None) -> Self:
        """What is served now is recorded too, so that a rollback can return to it."""
        stable = [each for each in self.promotions if not each.share]
        if not stable:
            earlier = [each.number for each in self.versions if each.number < number]
            is_served = number == self.served
            stable = [Promotion(number=n) for n in (earlier[-1:] if is_served else [self.served])]
        if share and (not stable or stable[-1].number == number):
            raise OkazuError(
                f"version {number} would have all the other requests too. Leave out --share, or "
                "promote another version first."
            )
        is_repeat = bool(stable) and stable[-1].number == number
        promotions = stable + [Promotion(number=number, share=share)] * (not is_repeat)
        return self.model_copy(update={"promotions": promotions})

    def rolled_back(self) -> Self | None:
        """Without its last promotion. If there is none to undo, to the version before."""
        earlier = [each.number for each in self.versions if each.number < self.served]
        promotions = self.promotions[:-1] or [Promotion(number=n) for n in earlier[-1:]]
        return self.model_copy(update={"promotions": promotions}) if promotions else None


def history_file(project: Path, name: str) -> Path:
    return project / FOLDER / f"{name}.json"


@dataclass
class Edit:
    history: History


@contextmanager
def editing(project: Path, name: str, store: Store) -> Iterator[Edit]:
    with exclusive(store.scratch / "projects.lock", f"writing {FOLDER}/"):
        edit = Edit(before := History.of(project, name))
        yield edit
        if edit.history != before:
            (project / FOLDER).mkdir(exist_ok=True)
            write_atomically(history_file(project, name), edit.history.text())


def record_scores(
    project: Path, name: str, number: int, scores: dict[str, float], store: Store
) -> None:
    with editing(project, name, store) as edit:
        version = edit.history.get(number)
        scored = version.model_copy(update={"scores": version.scores | scores})
        edit.history = edit.history.with_version(scored)
