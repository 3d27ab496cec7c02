"""Which chat template an adapter is to be asked with."""

from okazu.catalog.project import Adapter, Model
from okazu.store.entries import Entry


def own_template(adapter: Adapter, entry: Entry, model: Model, root: Entry) -> str | None:
    """None where it is its model's.

    Trainers save a copy of the base's template, which gives way to a declared one as that does.
    """
    saved = entry.adapter.chat_template or ""
    usual = ("", root.model.chat_template or "", model.options.chat_template or "")
    return adapter.chat_template or (None if saved.strip() in map(str.strip, usual) else saved)
