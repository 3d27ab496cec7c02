"""Add, replace and remove adapters while the engines serve."""

import asyncio
from dataclasses import replace

from okazu.catalog.behaviour import Behaviour
from okazu.engines.table import ENGINES
from okazu.errors import OkazuError
from okazu.generation import RequestError
from okazu.runner.process import WARM_UP
from okazu.runner.routing import Route
from okazu.runner.runner import Runner, served_adapter
from okazu.runner.sequences import Sequences
from okazu.store.contents import check_digests
from okazu.store.entries import Entry
from okazu.store.lock import LockedAdapter

_PREPARE = "Prepare it for this server with `okazu live add`."


async def put_adapter(
    runner: Runner, name: str, entry: Entry, locked: LockedAdapter, models: list[str]
) -> list[Route]:
    """On those of `models` that it was made for. The name moves once the weights have generated."""
    if name in runner.supervisors:
        raise RequestError(f"{name} is a model. Give the adapter another name.", status=409)
    misfits = {model: _misfit(runner, model, entry) for model in models}
    if all(misfits.values()):
        raise RequestError(f"{entry.tag} {misfits[models[0]]}. {_PREPARE}", status=409)
    adapter, routes = served_adapter(name, entry, locked.chat_template), []
    try:
        await asyncio.to_thread(check_digests, [entry], _PREPARE)
        for model in (model for model in models if not misfits[model]):
            _check_code(runner, locked.behaviour)
            routes.append(runner.adapter_route(model, adapter, locked))
    except OkazuError as error:
        raise RequestError(str(error), status=409) from None
    for route in routes:
        plain = replace(route, behaviour=Behaviour())
        await Sequences(runner.supervisors[route.model], plain, [WARM_UP], owed=True).whole()
    for route in routes:
        runner.supervisors[route.model].adapters[name] = adapter
        runner.routes.put(route)
    return routes


def remove_adapter(runner: Runner, name: str, models: list[str]) -> list[str]:
    """What is in flight or waits still ends on its weights."""
    removed = [model for model in models if runner.supervisors[model].adapters.pop(name, None)]
    if not removed:
        message = f"No adapter {name} is served here. GET /admin/adapters lists them."
        raise RequestError(message, status=404, code="model_not_found")
    for model in removed:
        runner.routes.remove(model, name)
        runner.supervisors[model].tally.adapters.pop(name, None)
    return removed


def _misfit(runner: Runner, model: str, entry: Entry) -> str | None:
    manifest, engine = entry.manifest, runner.supervisors[model].engine_name
    if not manifest.adapter:
        return "is no adapter"
    if manifest.root != runner.store.get(runner.locked[model].served).manifest.root:
        return f"was prepared for another base than that of {model}"
    form = "plain" if manifest.kind == "form" else "peft"
    form = "gguf" if manifest.adapter.format == "gguf" else form
    if form != ENGINES[engine].loads or manifest.adapter.merge_only:
        return f"is not in the form that {engine} loads"
    return None


def _check_code(runner: Runner, behaviour: Behaviour | None) -> None:
    """A key to change adapters is no key to run code."""
    known = {code for route in runner.routes.listed for code in route.behaviour.code.values()}
    for each in behaviour.output if behaviour else ():
        if behaviour and each.function and behaviour.code.get(each.function) not in known:
            raise OkazuError(
                f"The filter {each.function} is new code, which a running server does not take. "
                "Restart the server, or build it into the Bento."
            )
