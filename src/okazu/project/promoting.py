"""Choose which version of an adapter its name serves."""

from collections.abc import Callable

from okazu.catalog.project import Adapter, Catalog
from okazu.errors import OkazuError, about
from okazu.prepare.context import Context, open_context
from okazu.prepare.resolve import adapter_of
from okazu.prepare.versions import history_of, noted, save_histories, stored_version
from okazu.progress import warn
from okazu.project.add import prepare_named
from okazu.settings import Settings
from okazu.store.evidence import read_evidence
from okazu.store.history import History, editing


def promote(catalog: Catalog, name: str, share: float | None, settings: Settings) -> History:
    """With no number in `name`, it is the newest version."""
    adapter = adapter_named(catalog, name)
    with open_context(catalog.folder, settings) as context:
        number = adapter.version
        if number is None or not history_of(catalog, adapter.name, context).versions:
            declared = catalog.adapters[adapter.name]
            newest = noted(
                catalog, declared, adapter_of(catalog, declared, context), context
            ).newest
            number = newest if number is None else number
        _check_verified(catalog, adapter, number, context)
        return _changed(catalog, adapter, lambda history: history.promoted(number, share), context)


def roll_back(catalog: Catalog, name: str, settings: Settings) -> History:
    adapter = adapter_named(catalog, name)
    if adapter.version is not None:
        raise OkazuError(
            f"rollback undoes the last promotion. For {name}, run `okazu promote {name}`."
        )

    def undone(history: History) -> History:
        if earlier := history.rolled_back():
            return earlier
        raise OkazuError(f"there is no earlier version to go back to. See `okazu history {name}`.")

    with open_context(catalog.folder, settings) as context:
        return _changed(catalog, adapter, undone, context)


def adapter_named(catalog: Catalog, name: str) -> Adapter:
    if not isinstance(found := catalog.get(name), Adapter):
        raise OkazuError(f"{name} is a model, and only adapters have versions. Name an adapter.")
    return found


def _changed(
    catalog: Catalog, adapter: Adapter, change: Callable[[History], History], context: Context
) -> History:
    """If the result cannot be prepared, the promotions stay as they were."""
    history_of(catalog, adapter.name, context)
    save_histories(catalog, context)
    with about(adapter.name), editing(catalog.folder, adapter.name, context.store) as edit:
        before, edit.history = edit.history, change(edit.history)
    try:
        prepare_named(catalog, adapter.name, context)
    except BaseException:
        with editing(catalog.folder, adapter.name, context.store) as edit:
            edit.history = edit.history.model_copy(update={"promotions": before.promotions})
        raise
    return History.of(catalog.folder, adapter.name)


def _check_verified(catalog: Catalog, adapter: Adapter, number: int, context: Context) -> None:
    """By the latest evidence on each model, even if the checks have been edited since."""
    name = f"{adapter.name}@{number}"
    with about(adapter.name):
        entry = stored_version(catalog, adapter.name, number, context)
    proofs = context.store.versions(f"{adapter.name}.proof")[::-1]
    found = (read_evidence(e) for e in proofs if e.manifest.recipe["adapter"] == entry.version)
    latest = {each.model: each.passed for each in found if each.model in catalog.models}
    if not latest:
        warn(f"{name} is not verified. `okazu verify {name}` checks it.")
    elif not all(latest.values()) and not context.settings.allow_failed:
        raise OkazuError(
            f"{name} failed `okazu verify`. `okazu show {name}` gives the cause; to promote it "
            "anyway, give --allow-failed."
        )
