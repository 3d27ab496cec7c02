"""From the `model` of a request to a served model and one of its adapters."""

from collections.abc import Sequence
from dataclasses import dataclass

from okazu.engines.contract import ServedModel
from okazu.errors import did_you_mean
from okazu.generation import RequestError


@dataclass(frozen=True)
class Route:
    name: str
    model: str
    adapter: int | None


class Routes:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._by_name: dict[str, Route] = {}
        for model in models:
            self._by_name[model.name] = Route(model.name, model.name, None)
            for index, adapter in enumerate(model.adapters):
                # An adapter's bare name means the first model that serves it.
                full = f"{model.name}:{adapter.name}"
                route = Route(
                    full if adapter.name in self._by_name else adapter.name, model.name, index
                )
                self._by_name[route.name] = self._by_name[full] = route
        self.listed = list(dict.fromkeys(self._by_name.values()))
        """Every route once, under its shortest name."""

    def find(self, name: str | None) -> Route:
        if name is None:
            return self.listed[0]
        if route := self._by_name.get(name.lower()):
            return route
        names = self._by_name if ":" in name else [route.name for route in self.listed]
        raise RequestError(
            f"The model {name[:100]!r} is not served here. {did_you_mean(name, names)} "
            "GET /v1/models lists them all.",
            status=404,
            code="model_not_found",
            param="model",
        )
