"""Every served model, behind one way in."""

import asyncio
from collections.abc import Mapping, Sequence

from okazu.engines.contract import ServedAdapter, ServedModel
from okazu.engines.hardware import Hardware
from okazu.engines.table import check_fields
from okazu.generation import GenerationRequest, RequestError
from okazu.runner.checks import check_request
from okazu.runner.routing import Route, Routes
from okazu.runner.sequences import Sequences
from okazu.runner.supervisor import Supervisor
from okazu.settings import Settings
from okazu.store.entries import Store
from okazu.store.lock import LockedModel


class Runner:
    def __init__(self, supervisors: Sequence[Supervisor]) -> None:
        self.supervisors = {each.model.name: each for each in supervisors}
        self.routes = Routes([each.model for each in supervisors])

    @classmethod
    def of(cls, locked: Mapping[str, LockedModel], store: Store, settings: Settings) -> "Runner":
        hardware = Hardware.detect().shared_by(len(locked))
        return cls(
            [
                Supervisor(served_model(name, model, store), model.engine, hardware, settings)
                for name, model in locked.items()
            ]
        )

    @property
    def ready(self) -> bool:
        return all(each.admission.is_open for each in self.supervisors.values())

    async def run(self) -> None:
        """Keep the engines up until cancelled. An engine that fails its first start ends this."""
        supervisors = self.supervisors.values()
        try:
            for each in supervisors:  # In turn, because vLLM sizes its cache by the free memory.
                await each.start()
            await asyncio.gather(*(each.keep_running() for each in supervisors))
        finally:
            stopped = RequestError("The server is stopping.", status=503, code="engine_stopped")
            for each in supervisors:
                each.admission.shut(stopped)
            await asyncio.gather(*(each.stop() for each in supervisors))

    def submit(self, route: Route, requests: Sequence[GenerationRequest]) -> Sequences:
        supervisor = self.supervisors[route.model]
        for request in requests:
            check_fields(supervisor.engine_name, request)
            check_request(request, supervisor.model, route.adapter, supervisor.context)
        return Sequences(supervisor, route.adapter, requests)


def served_model(name: str, locked: LockedModel, store: Store) -> ServedModel:
    found = [(key, store.get(each.served), each) for key, each in locked.adapters.items()]
    adapters = tuple(
        ServedAdapter(
            key, entry.version, entry.weights, entry.adapter.rank, each.chat_template, entry.size
        )
        for key, entry, each in found
    )
    entry = store.get(locked.served)
    return ServedModel(name, entry.weights, entry.size, entry.model, locked.options, adapters)
