"""Ask versions, adapters or variants the same questions, each as it would be served."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.errors import OkazuError, about
from okazu.prepare.context import Context
from okazu.prepare.pipeline import prepare_with
from okazu.runner.runner import Runner
from okazu.store.lock import Lock
from okazu.verify.asking import Asker, Asking, asking_of, lone_runner, started
from okazu.verify.questions import Question, as_asked
from okazu.verify.scoring import Answers, Scoring


@dataclass(frozen=True)
class Side:
    model: Model
    adapter: Adapter | None


def side_of(catalog: Catalog, name: str) -> Side:
    """An adapter alone runs on the model that would serve it: a prepared one, by preference."""
    *named, last = (catalog.get(part) for part in name.split(":", 1))
    if isinstance(last, Model) and not named:
        return Side(last, None)
    if not isinstance(last, Adapter) or any(
        not isinstance(m, Model) or m.root != last.root for m in named
    ):
        raise OkazuError(f"{name} is not a model with one of its adapters. See `okazu list`.")
    locked = Lock.of(catalog.folder).models
    models = [
        m
        for m in (named or catalog.models.values())
        if isinstance(m, Model) and m.root == last.root
    ]
    ranked = max(
        models, key=lambda m: (m.name in locked, m.declared.default, m.name == last.declared.base)
    )
    return Side(ranked, last)


def answers_of(
    catalog: Catalog,
    sides: Sequence[Side],
    questions: Sequence[Question],
    scoring: Scoring,
    context: Context,
) -> list[Answers]:
    """Each engine starts once, and runs alone."""
    models = {side.model.name: side.model for side in sides}
    context.wanted |= {(side.adapter.name, side.adapter.version) for side in sides if side.adapter}
    locked, found = prepare_with(catalog, list(models.values()), context).models, {}
    context.jobs.close()
    for name, model in locked.items():
        askings: dict[int, tuple[str | None, Asking]] = {}
        ids: dict[int, str] = {}
        for index, adapter in ((i, s.adapter) for i, s in enumerate(sides) if s.model.name == name):
            if not adapter:
                asked = as_asked(questions, model.behaviour)
                askings[index] = (
                    None,
                    Asking(asked, not model.behaviour.template, None, model.behaviour, scoring),
                )
                continue
            if not (release := model.adapters.get(adapter.name)):
                raise OkazuError(f"{adapter.name} is not served on {name}. See the warning above.")
            with about(adapter.name):
                used = release.stable if adapter.version is None else release.get(adapter.version)
            own, ids[index] = (used.behaviour or Behaviour()).over(model.behaviour), used.id
            asking = asking_of(adapter, own, questions, scoring)
            askings[index] = f"{adapter.name}@{used.number}", asking
        keys = [key for key, _ in askings.values() if key]
        runner = lone_runner(name, model.with_only(keys), context)
        if runner.supervisors[name].model.facts.pooler:
            raise OkazuError(f"{name} generates no answers. Check it with `okazu verify`.")
        answers = asyncio.run(_asked(runner, dict(askings.values())))
        for index, (key, _) in askings.items():
            label = f"{name}:" * (len(models) > 1) + key if key else name
            found[index] = replace(answers[key], name=label, id=ids.get(index))
    return [found[index] for index in range(len(sides))]


async def _asked(runner: Runner, askings: dict[str | None, Asking]) -> dict[str | None, Answers]:
    """Two names for the same weights are asked once, so that no rounding sets them apart."""
    async with started(runner) as supervisor:
        asker, found = Asker(supervisor), {}
        for key, asking in askings.items():
            losses = await asker.losses(adapter := supervisor.adapters.get(key or ""), asking)
            outputs = await asker.answers(adapter, asking)
            sure = [each.probability for each in outputs if each.probability is not None]
            found[key] = Answers("", [each.text for each in outputs], losses, sure)
        return found
