"""From the `model` of a request to a served model and one version of one of its adapters.

To a limited key, whatever it may not use does not exist.
"""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass

from okazu.catalog.behaviour import Behaviour
from okazu.engines.contract import ServedAdapter
from okazu.errors import did_you_mean
from okazu.generation import RequestError, Task
from okazu.runner.callers import CALLER
from okazu.store.evidence import Proof


@dataclass(frozen=True)
class Route:
    """A request keeps its route to its end, whatever replaces that meanwhile."""

    model: str
    tag: str
    behaviour: Behaviour
    adapter: ServedAdapter | None = None
    evidence: Proof | None = None
    task: Task = "generate"
    id: str = ""
    number: int | None = None
    """Like `id`, of the adapter's version. An admin call may bring weights without one."""
    share: float | None = None
    """Of the requests for the adapter's bare name, if it is a canary."""

    @property
    def adapter_name(self) -> str:
        return self.adapter.name if self.adapter else ""

    @property
    def is_head(self) -> bool:
        return bool(self.adapter and self.adapter.is_head)

    @property
    def full_name(self) -> str:
        return f"{self.model}:{self.adapter.name}" if self.adapter else self.model

    @property
    def version(self) -> str:
        """What replies and logs call its weights."""
        if not self.adapter:
            return self.model
        return f"{self.adapter.name}@{self.number or self.adapter.version}"


class Routes:
    def __init__(self) -> None:
        self._models: dict[str, dict[str | None, Sequence[Route]]] = {}
        """Each name's versions, with the served one first."""

    def put(self, route: Route, *others: Route) -> None:
        key = route.adapter.name if route.adapter else None
        self._models.setdefault(route.model, {})[key] = (route, *others)

    def remove(self, model: str, adapter: str) -> None:
        del self._models[model][adapter]

    @property
    def listed(self) -> list[Route]:
        may_use = CALLER.get().may_use
        return [
            versions[0]
            for model, routes in self._models.items()
            for adapter, versions in routes.items()
            if may_use(model, adapter)
        ]

    def every_version(self) -> list[Route]:
        """Whoever the caller is."""
        return [r for routes in self._models.values() for each in routes.values() for r in each]

    def versions(self, model: str, adapter: str | None) -> Sequence[Route]:
        may_use = CALLER.get().may_use(model, adapter)
        return self._models.get(model, {}).get(adapter, ()) if may_use else ()

    def traffic(self, route: Route) -> list[tuple[Route, float]]:
        """The stable version of a listed route and then its canary, each with its share."""
        versions = self.versions(route.model, route.adapter_name or None)
        canaries = [(each, each.share) for each in versions if each.share]
        return [(route, 1 - sum(share for _, share in canaries)), *canaries]

    def name_of(self, route: Route) -> str:
        """The shortest. An adapter's bare name means the first model that serves it."""
        first = self.get(route.adapter.name) if route.adapter else None
        is_first = route.adapter and (not first or first.model == route.model)
        return route.adapter.name if route.adapter and is_first else route.full_name

    def get(self, name: str) -> Route | None:
        bare, at, number = name.lower().partition("@")
        versions = self._named(bare)
        if at:
            versions = [r for r in versions if r.version.partition("@")[2] == number != ""]
        return next(iter(versions), None)

    def find(self, name: str | None, task: Task = "generate", user: object = None) -> Route:
        """One `user` keeps to one version, of the stable one and the canary."""
        route = self.stable(name, task)
        canary = next(
            (each for each in self._named((name or route.full_name).lower()) if each.share), None
        )
        return canary if canary and _draw(canary, user) < (canary.share or 0) else route

    def stable(self, name: str | None, task: Task = "generate") -> Route:
        """With no name, it is the first model for this task."""
        if name is None:
            usable = (
                self.listed if CALLER.get().names else [r[None][0] for r in self._models.values()]
            )
            first = min(
                usable, key=lambda each: (each.task != task, bool(each.adapter)), default=None
            )
            name = first.full_name if first else ""
        if not (route := self.get(name)):
            raise self._unknown(name)
        return route

    def _named(self, name: str) -> Sequence[Route]:
        model, colon, adapter = name.partition(":")
        if colon or model in self._models:
            return self.versions(model, adapter if colon else None)
        return next(filter(None, (self.versions(each, name) for each in self._models)), ())

    def _unknown(self, name: str) -> RequestError:
        names = [each.full_name if ":" in name else self.name_of(each) for each in self.listed]
        hint = f"{did_you_mean(name, names)} GET /v1/models lists them all."
        if versions := self._named(name.lower().partition("@")[0]):
            hint = f"Choose from: {', '.join(sorted(each.version for each in versions))}."
        message = f"The model {name[:100]!r} is not served here. {hint}"
        return RequestError(message, status=404, code="model_not_found", param="model")


def _draw(canary: Route, user: object) -> float:
    """The same on every replica. As the share grows, a user who has the canary keeps it."""
    if user is None or user == "":
        return random.random()
    digest = hashlib.sha256(f"{canary.version} {user}".encode()).digest()
    return int.from_bytes(digest[:8]) / 2**64
