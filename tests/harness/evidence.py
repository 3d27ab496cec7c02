"""The outcome of a `verify`, for stub weights, which no reference can load."""

from okazu.catalog.declarations import split_version
from okazu.catalog.project import Catalog
from okazu.prepare.context import open_context
from okazu.prepare.pipeline import locked_model, recorded
from okazu.settings import load_settings
from okazu.store.evidence import Check, Evidence
from okazu.verify.subjects import keep_evidence


def judge(project, name, passed, model="stub", check="examples", **settings):
    """`name` is a version, such as `cron@2`, or a model. It is stored as `verify` would."""
    catalog, (bare, number) = Catalog.load(project), split_version(name)
    model = bare if number is None else model
    with open_context(project, load_settings(engine="llamacpp", **settings)) as context:
        context.want([name])
        locked = locked_model(catalog, catalog.models[model], context)
        recorded(catalog, {model: locked}, context)
        version = number and locked.adapters[bare].get(number)
        evidence = Evidence(
            **{"model": model, "adapter": number and bare, "version": number, "samples": []},
            **{"engine": "llamacpp", "engine_version": "1", "figures": {}},
            checks=[Check(name=check, passed=passed, finding=f"the run on {name}")],
        )
        return keep_evidence(catalog, locked, version, evidence, context)
