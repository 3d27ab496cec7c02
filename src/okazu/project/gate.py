"""Whether weights may get traffic. Every start, build, promotion and live change asks here."""

import time
from collections.abc import Collection

from okazu.catalog.project import Catalog
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.store.history import History
from okazu.store.lock import LockedModel
from okazu.store.release import LockedVersion, Release
from okazu.verify.subjects import run_on

_FLAG = "--allow-failed (OKAZU_ALLOW_FAILED=1)"


def check(
    history: History, id: str, model: str | None, accepted: Collection[str], context: Context
) -> bool:
    """Refuse weights that have failed, unless they were accepted. Return whether they have."""
    if not (failures := history.failures(id, model)):
        return False
    name = history.label(id)
    said = f"{name} failed `okazu verify`"
    said += "" if name in failures else f" on {', '.join(failures)}"
    if id not in accepted and not context.settings.allow_failed:
        choose = "promote another version" if history.versions else "serve another variant"
        raise OkazuError(
            f"{said}. `okazu show {name}` gives the cause. Mend that and verify it again, or "
            f"{choose}. To use it anyway, give {_FLAG}."
        )
    context.warn(f"{said}, and is served anyway. `okazu show {name}` gives the cause.")
    return True


def check_comparisons(history: History, id: str, context: Context) -> None:
    """For a promotion or a live change alone: a rollback returns to a worse version on purpose."""
    if (better := history.regressions(id)) and not context.settings.allow_failed:
        raise OkazuError(
            f"`okazu compare` found {history.label(id)} worse than {history.label(better[0].id)}. "
            f"To promote it anyway, give {_FLAG}."
        )


def admitted(catalog: Catalog, name: str, locked: LockedModel, context: Context) -> LockedModel:
    """The model as it may be served: with its evidence, and with no way to a failed version."""
    model, store = catalog.models[name], context.store
    weights = store.find(locked.weights) or store.get(locked.weights.tag)
    check(context.histories[name], weights.identity, name, (), context)

    def proof(adapter: str | None, version: LockedVersion | None) -> dict[str, object]:
        run = run_on(catalog, model, locked, adapter, version, context)
        is_current = run and (not run.is_outdated or run.verdict == "failed")
        return {"evidence": run.proof if run and is_current else None}

    def gated(adapter: str, release: Release) -> Release:
        history = context.histories[adapter]
        for version in release.traffic:
            check(history, version.id, name, history.traffic.accepted, context)
        if history.newest != history.traffic.stable and not history.promotions:
            newest, served = history.label(history.newest), history.label(history.traffic.stable)
            context.warn(f"{newest} failed `okazu verify`, so {adapter} stays on {served}.")
        withheld, proven = history.withheld(release.shares, name), {}
        for version in release.versions:
            judged = time.time() if context.settings.allow_failed else history.judged(version.id)
            known = proof(adapter, version) | {"judged": judged}
            proven[version.id] = version.model_copy(update=known)
        changes = {
            "stable": proven.pop(release.stable.id),
            "canary": release.canary and proven.pop(release.canary.id),
            "others": tuple(version for id, version in proven.items() if id not in withheld),
        }
        return release.model_copy(update=changes | {"withheld": withheld})

    adapters = {key: gated(key, release) for key, release in locked.adapters.items()}
    return locked.model_copy(update={"adapters": adapters, **proof(None, None)})
