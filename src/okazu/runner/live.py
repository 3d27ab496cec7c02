"""Add, replace and remove adapters while the engines serve."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from okazu.catalog.behaviour import Behaviour
from okazu.engines.table import ENGINES
from okazu.engines.templates import check_template
from okazu.errors import OkazuError
from okazu.generation import RequestError
from okazu.runner.plan import served_adapter
from okazu.runner.probe import PROBE
from okazu.runner.routing import Route
from okazu.runner.sequences import Sequences
from okazu.runner.supervisor import Supervisor
from okazu.store.contents import check_digests
from okazu.store.entries import Entry
from okazu.store.lock import LockedAdapter
from okazu.store.manifest import RESCALED_FOR

if TYPE_CHECKING:
    from okazu.runner.runner import Runner

_EARLIER_VERSIONS = 8
_PREPARE = "Prepare it for this server with `okazu live add`."


async def put_adapter(
    runner: "Runner",
    name: str,
    entries: Mapping[str, Entry],
    locked: LockedAdapter,
    models: list[str],
) -> list[Route]:
    """On those of `models` that it was made for. Traffic moves after a test request.

    `entries` has each version's served tag.
    """
    if name in runner.supervisors:
        raise RequestError(f"{name} is a model. Give the adapter another name.", status=409)
    misfits = {
        model: next(filter(None, (_misfit(runner, model, e) for e in entries.values())), None)
        for model in models
    }
    if all(misfits.values()):
        raise RequestError(f"{locked.served} {misfits[models[0]]}. {_PREPARE}", status=409)
    asked = time.monotonic()
    routes: dict[str, list[Route]] = {model: [] for model in models if not misfits[model]}
    try:
        await asyncio.to_thread(check_digests, list(entries.values()), _PREPARE)
        for each in locked.versions:
            _check_code(runner, each.behaviour or Behaviour())
            check_template(each.chat_template or "")
            adapter = served_adapter(name, entries[each.served], each.chat_template)
            for model, versions in routes.items():
                versions.append(runner.adapter_route(model, adapter, each))
    except OkazuError as error:
        raise RequestError(str(error), status=409) from None
    for route in (route for versions in routes.values() for route in versions):
        await _try(runner.supervisors[route.model], route)
    if any(runner.supervisors[model].changed.get(name, 0) > asked for model in routes):
        raise RequestError(
            f"A newer change to {name} finished first, so this one was not applied.", status=409
        )
    for model, versions in routes.items():
        assert versions[0].adapter
        runner.supervisors[model].changed[name] = asked
        runner.supervisors[model].adapters[name] = versions[0].adapter
        taken = {0, *(each.number for each in versions)}
        earlier = [each for each in runner.routes.versions(model, name) if each.number not in taken]
        kept = (replace(each, share=None) for each in earlier[:_EARLIER_VERSIONS])
        runner.routes.put(*versions, *kept)
    runner.claim_entries()
    return [versions[0] for versions in routes.values()]


async def _try(supervisor: Supervisor, route: Route) -> None:
    supervisor.changes += 1
    try:
        plain = replace(route, behaviour=Behaviour())
        await Sequences(supervisor, plain, [PROBE], owed=True).whole()
    finally:
        supervisor.changes -= 1


def remove_adapter(runner: "Runner", name: str, models: list[str]) -> list[str]:
    """What is in flight or waits still ends on its weights."""
    for model in models:
        runner.supervisors[model].changed[name] = time.monotonic()
    removed = [model for model in models if runner.supervisors[model].adapters.pop(name, None)]
    if not removed:
        message = f"No adapter {name} is served here. GET /admin/adapters lists them."
        raise RequestError(message, status=404, code="model_not_found")
    for model in removed:
        runner.routes.remove(model, name)
        runner.supervisors[model].tally.adapters.pop(name, None)
    runner.claim_entries()
    return removed


def _misfit(runner: "Runner", model: str, entry: Entry) -> str | None:
    manifest, engine = entry.manifest, runner.supervisors[model].engine_name
    if not manifest.adapter:
        return "is not an adapter"
    weights = runner.store.get(runner.locked[model].served)
    if manifest.root != weights.manifest.root:
        return f"was prepared for another base than that of {model}"
    needed = weights.version if runner.locked[model].rescaled else None
    if manifest.recipe.get(RESCALED_FOR) != needed:
        return f"was prepared for a variant whose layers have other scales than those of {model}"
    form = "plain" if "plain" in manifest.recipe else "peft"
    form = "gguf" if manifest.adapter.format == "gguf" else form
    if form != ENGINES[engine].loads or manifest.adapter.merge_only:
        return f"is not in the form that {engine} loads"
    return None


def _check_code(runner: "Runner", behaviour: Behaviour) -> None:
    """A key to change adapters is no key to run code: only what the server started with runs."""
    models = runner.locked.values()
    own = [each.behaviour for model in models for each in model.adapters.values() if each.behaviour]
    known = {pair for each in (*own, *(m.behaviour for m in models)) for pair in each.code.items()}
    for name in {*behaviour.code, *(each.function for each in behaviour.output if each.function)}:
        if (name, behaviour.code.get(name)) not in known:
            raise OkazuError(
                f"The filter {name[:100]} is new code, which a running server does not take. "
                "Restart the server, or build it into the Bento."
            )
