"""From the `model` of a request to a served model and one of its adapters."""

from dataclasses import dataclass

from okazu.catalog.behaviour import Behaviour
from okazu.engines.contract import ServedAdapter
from okazu.errors import did_you_mean
from okazu.generation import RequestError, Task
from okazu.store.lock import EvidenceLink


@dataclass(frozen=True)
class Route:
    """A request keeps its route to its end, whatever replaces that meanwhile."""

    model: str
    tag: str
    behaviour: Behaviour
    adapter: ServedAdapter | None = None
    evidence: EvidenceLink | None = None
    task: Task = "generate"

    @property
    def full_name(self) -> str:
        return f"{self.model}:{self.adapter.name}" if self.adapter else self.model


class Routes:
    def __init__(self) -> None:
        self._models: dict[str, dict[str | None, Route]] = {}

    def put(self, route: Route) -> None:
        key = route.adapter.name if route.adapter else None
        self._models.setdefault(route.model, {})[key] = route

    def remove(self, model: str, adapter: str) -> None:
        del self._models[model][adapter]

    @property
    def listed(self) -> list[Route]:
        return [route for routes in self._models.values() for route in routes.values()]

    def name_of(self, route: Route) -> str:
        """The shortest. An adapter's bare name means the first model that serves it."""
        first = self.get(route.adapter.name) if route.adapter else None
        is_first = route.adapter and (not first or first.model == route.model)
        return route.adapter.name if route.adapter and is_first else route.full_name

    def get(self, name: str) -> Route | None:
        model, colon, adapter = name.lower().partition(":")
        if model in self._models:
            return self._models[model].get(adapter if colon else None)
        found = (routes[model] for routes in self._models.values() if model in routes)
        return None if colon else next(found, None)

    def find(self, name: str | None, task: Task = "generate") -> Route:
        """With no name, it is the first model for this task."""
        if name is None:
            bases = [routes[None] for routes in self._models.values()]
            return min(bases, key=lambda base: base.task != task)
        if route := self.get(name):
            return route
        names = [each.full_name if ":" in name else self.name_of(each) for each in self.listed]
        raise RequestError(
            f"The model {name[:100]!r} is not served here. {did_you_mean(name, names)} "
            "GET /v1/models lists them all.",
            status=404,
            code="model_not_found",
            param="model",
        )
