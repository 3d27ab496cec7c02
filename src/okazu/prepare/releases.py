"""From an adapter's history to its release on one model, with each version in the engine's form."""

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.engines.table import ENGINES, check_answers
from okazu.engines.templates import check_template
from okazu.errors import OkazuError, about
from okazu.prepare.context import Context
from okazu.prepare.convert import adapter_form
from okazu.prepare.drafts import phrases_of
from okazu.prepare.engine_choice import can_serve
from okazu.prepare.inputs import own_template
from okazu.prepare.rescaling import rescaling_of
from okazu.prepare.resolve import version_of, weights_of
from okazu.prepare.versions import as_it_was, history_of
from okazu.store.lock import LockedModel
from okazu.store.release import LockedVersion, Release


class Unscalable(OkazuError):
    """The other models of its base may still serve the release."""


def release_of(
    catalog: Catalog, adapter: Adapter, model: Model, locked: LockedModel, context: Context
) -> Release:
    """With every other version that the store has and the engine takes, failed or not."""
    history, root = history_of(adapter.name, context), weights_of(catalog, model.root, context)
    weights, traffic, versions = weights_of(catalog, model.name, context), history.traffic, {}
    rescaling = rescaling_of(weights, root, context) if locked.rescaled else None
    loads, trusted = ENGINES[locked.engine].loads, model.options.trust_remote_code
    for version in history.in_order():
        if version.id in traffic.shares or (adapter.name, version.number) in context.wanted:
            entry = version_of(catalog, adapter, version, context)
        elif (found := context.store.find(version.weights)) and version.id not in history.removed:
            if not context.store.is_sound((entry := found).tag):
                continue
        else:
            continue
        fits = entry.manifest.root == root.manifest.root
        if not fits or not can_serve(locked.engine, entry.adapter, weights.model, context):
            if version.id in traffic.shares:
                raise OkazuError(
                    f"{history.label(version.id)} is to be served, but was made for other weights "
                    f"of {model.root}, or for another engine. Run `okazu promote {adapter.name}`."
                )
            continue
        if rescaling and (cause := rescaling.obstacle(entry, context)):
            said = f"{history.label(version.id)} cannot be served on {model.name}: {cause}."
            if version.id in traffic.shares:
                raise Unscalable(
                    f"{said} Promote another version, or replace {model.name} with a variant that "
                    "okazu quantizes."
                )
            if version.id == history.newest or (adapter.name, version.number) in context.wanted:
                context.warn(said)
            continue
        declared = as_it_was(adapter, version)
        with about(adapter.file):
            given = adapter.name, entry, root, loads, trusted, context, rescaling
            served = adapter_form(*given, for_images=bool(locked.encoder))
            cause = served.adapter.images.refusal if served.adapter.images else None
            if cause and locked.encoder and version.id == history.newest:
                context.warn(f"{adapter.file}: it takes no images on {model.name}, because {cause}")
            if template := own_template(declared, entry, model, root):
                check_template(template)
            phrases = phrases_of(catalog, adapter, model, version, context)
            system = declared.behaviour.system_prompt or entry.adapter.system_prompt
            changes = {"phrases": phrases, "system_prompt": system}
            if (head := entry.adapter.classifier) and not declared.behaviour.prompt_template:
                changes["prompt_template"] = head.prompt_template
            behaviour = declared.behaviour.model_copy(update=changes)
            check_answers(behaviour.over(model.behaviour), entry.adapter.classifier, locked.engine)
        versions[version.id] = LockedVersion(
            id=version.id,
            number=version.number,
            weights=entry.ref,
            served=served.ref,
            chat_template=template,
            behaviour=None if behaviour == Behaviour() else behaviour,
        )
    return Release(
        stable=versions.pop(traffic.stable),
        canary=versions.pop(traffic.canary or "", None),
        share=traffic.share,
        others=tuple(versions.values()),
        decided=history.decided,
    )
