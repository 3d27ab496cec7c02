"""What follows from a name's events: its versions, their failures, and which of them get traffic.

It reads and writes nothing.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import count

from okazu.errors import OkazuError
from okazu.store.events import (
    OWN_BEHAVIOUR,
    Change,
    Event,
    Made,
    Promoted,
    Scored,
    Traffic,
    Verified,
    Version,
)
from okazu.store.evidence import verdict_of
from okazu.store.manifest import inputs_of


def after(moment: float) -> float:
    """Now, or just after `moment` if that came from a clock that runs ahead."""
    return max(time.time(), moment + 0.001)


class History:
    def __init__(self, name: str, events: Iterable[Event], models: Collection[str]) -> None:
        """`models` are those that the project declares."""
        self.name, self._models, self._last = name, models, 0.0
        self.unsaved: list[Event] = []
        self.decided = 0.0
        """When what the name serves last changed."""
        self._failing: dict[str, dict[str, tuple[float, set[str]]]] = defaultdict(dict)
        """By version and model: when it last failed, and which checks."""
        self._passed: dict[str, set[str]] = defaultdict(set)
        self._judged: dict[str, float] = {}
        self._twins: dict[str, str] = {}
        """Versions with the same files, or imported from the same, share the first's verdicts."""
        self._reset()
        events = sorted(events, key=lambda event: event.time)
        for event in events:
            self._pair(event.what)
        for event in events:
            self._apply(event)
        self._renumber()

    def _reset(self) -> None:
        self.versions: dict[str, Version] = {}
        self.newest = ""
        self.behaviour: str | None = None
        self.scores: dict[str, dict[str, float]] = defaultdict(dict)
        self.promotions: list[tuple[float, Promoted]] = []
        self.removed: set[str] = set()
        self.renumbered: dict[str, int] = {}
        """The number that each had until a merge in git."""
        self._worse_than: dict[str, dict[str, bool]] = defaultdict(dict)
        self._stables: list[str] = []
        """The way back. Its last is the stable version."""

    def add(self, what: Change) -> Event:
        self.unsaved.append(event := Event(time=after(self._last), what=what))
        self._pair(what)
        self._apply(event)
        return event

    def _pair(self, what: Change) -> None:
        if isinstance(what, Made):
            version, recipe = what.version, what.version.recipe
            source = ("content" in recipe or "hub" in recipe) and sorted(inputs_of(recipe).items())
            marks = [version.id, *(f"{version.root} {m}" for m in (version.content, source) if m)]
            first = next(filter(None, map(self._twins.get, marks)), version.id)
            self._twins |= dict.fromkeys(marks, first)

    def _first(self, id: str) -> str:
        return self._twins.get(id, id)

    def _apply(self, event: Event) -> None:
        what, before, behaviour, self._last = event.what, self._served(), self.behaviour, event.time
        if isinstance(what, Made):
            self.versions[what.version.id] = self._numbered(what.version)
            self.newest, self.behaviour = what.version.id, what.behaviour
            self.removed.discard(self.newest)
        elif isinstance(what, Verified):
            self._judge(what, event.time)
        elif isinstance(what, Scored):
            self.scores[what.id] |= what.scores
            self._worse_than[what.id] |= what.worse_than
        elif isinstance(what, Promoted):
            self._move(what, event.time)
        elif what.id:
            self.removed.add(what.id)
        else:
            self._reset()
        if before != self._served() or behaviour not in (None, self.behaviour):
            self.decided = event.time

    def _served(self) -> object:
        prompts = {"id", "chat_template", *OWN_BEHAVIOUR}
        ids = self.traffic.shares if self.versions else ()
        return [self.versions[each].model_dump(include=prompts) for each in ids]

    def _numbered(self, version: Version) -> Version:
        known = self.versions.get(version.id, version)
        return version.model_copy(update={"number": known.number})

    def _renumber(self) -> None:
        """Where two branches gave out one number, the later version takes the next free one."""
        taken, seen = {version.number for version in self.versions.values()}, set()
        for version in list(self.versions.values()):
            if version.number in seen:
                self.renumbered[version.id] = version.number
                taken.add(number := next(n for n in count(version.number) if n not in taken))
                self.versions[version.id] = version.model_copy(update={"number": number})
            seen.add(version.number)

    def _judge(self, what: Verified, moment: float) -> None:
        """A failure stands until a whole pass, or until each check that failed has passed."""
        id = self._first(what.id)
        verdict, failing, self._judged[id] = verdict_of(what.checks), self._failing[id], moment
        since, checks = failing.pop(what.model, (0, set()))
        checks = {name for name in {*checks, *what.checks} if not what.checks.get(name)}
        self._passed[id].discard(what.model)
        if verdict == "passed":
            self._passed[id].add(what.model)
        elif checks:
            failing[what.model] = moment if verdict == "failed" else since, checks
        if what.pass_rate is not None:
            self.scores[what.id][f"examples on {what.model}"] = what.pass_rate

    def _move(self, what: Promoted, moment: float) -> None:
        if not what.traffic.shares.keys() <= self.versions.keys():
            return  # Another branch has removed the name.
        stable, way = what.traffic.stable, self._stables
        if what.kind == "promoted":
            way = way or [self.traffic.stable] * (self.traffic.stable != what.traffic.canary)
        else:
            way = way[: len(way) - way[::-1].index(stable)] if stable in way else []
        self._stables = way if way[-1:] == [stable] else [*way, stable]
        self.promotions.append((moment, what))
        self.removed -= what.traffic.shares.keys()
        self.decided = moment

    def failures(self, id: str, model: str | None = None) -> dict[str, float]:
        """On which models these weights have failed, and when.

        For one `model`, a failure elsewhere counts unless they have passed there. One on a model
        that is no longer declared counts unless they have passed on any.
        """
        passed = self._passed[self._first(id)]
        found = {on: since for on, (since, _) in self._failing[self._first(id)].items()}
        found = {on: since for on, since in found.items() if on in self._models or not passed}
        return {} if model in passed else found

    def withheld(self, served: Collection[str], model: str | None = None) -> dict[str, float]:
        """When each version failed, of those that have and are not among the `served`."""
        failed = {id: self.failures(id, model) for id in self.versions if id not in served}
        return {id: max(times.values()) for id, times in failed.items() if times}

    def judged(self, id: str) -> float:
        """When it was last verified."""
        return self._judged.get(self._first(id), 0)

    def is_proven(self, id: str) -> bool:
        """Whether its last run on any model passed."""
        return bool(self._passed[self._first(id)])

    def regressions(self, id: str) -> list[Version]:
        """The served and the earlier versions that `compare` last found better than this one."""
        rivals = [*self.before(id), self.versions[self.traffic.stable]]
        return [version for version in rivals if self._worse_than[id].get(version.id)]

    @property
    def traffic(self) -> Traffic:
        """Until a promotion, it is on the newest version that has not failed."""
        if self.promotions:
            return self.promotions[-1][1].traffic
        if not self.failures(self.newest):
            return Traffic(stable=self.newest)
        sound = (each.id for each in self.before(self.newest) if not self.failures(each.id))
        return Traffic(stable=next(sound, self.newest))

    @property
    def in_use(self) -> set[str]:
        return {self.newest, *self.traffic.shares} if self.versions else set()

    def before(self, id: str) -> list[Version]:
        """The earlier versions for the same base that have not been removed, the latest first."""
        own = self.versions[id]
        return [
            version
            for version in self.in_order()[::-1]
            if version.number < own.number
            and version.root in (None, own.root or version.root)
            and version.id not in self.removed
        ]

    def way_back(self) -> list[str]:
        """Where a rollback may go, the nearest first."""
        traffic, way = self.traffic, self._stables or [self.traffic.stable]
        earlier = [*way[::-1], *(version.id for version in self.before(way[0]))]
        # With no promotion, a running server may be on the newest still, though that has failed.
        left = self.removed | {traffic.canary or traffic.stable if self.promotions else self.newest}
        return [each for each in dict.fromkeys(earlier) if each not in left]

    def in_order(self) -> list[Version]:
        return sorted(self.versions.values(), key=lambda version: version.number)

    def get(self, number: int) -> Version:
        if found := next((each for each in self.in_order() if each.number == number), None):
            return found
        numbers = ", ".join(str(version.number) for version in self.in_order())
        fix = f"Choose from: {numbers}." if numbers else "Run `okazu prepare` first."
        raise OkazuError(f"{self.name} has no version {number}. {fix}")

    def label(self, id: str) -> str:
        return f"{self.name}@{self.versions[id].number}" if id in self.versions else self.name

    def next_number(self) -> int:
        return max((version.number for version in self.versions.values()), default=0) + 1
