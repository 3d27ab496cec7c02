"""What `okazu doctor` reports: this machine, the engines on it, and what will fit."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from okazu.catalog.declarations import EngineOptions
from okazu.catalog.project import Catalog
from okazu.engines.engine import Need
from okazu.engines.installs.llamacpp_wheel import misfit
from okazu.engines.table import ENGINES, cannot_run, choose_engine, fallback_reason, find_obstacles
from okazu.errors import OkazuError
from okazu.host.gpus import Driver, Gpu
from okazu.host.hardware import Hardware
from okazu.runner.plan import ModelPlan, plan_models
from okazu.settings import EngineName, Settings, unknown_variables
from okazu.store.entries import Store
from okazu.store.lock import Lock, LockedModel

# The bits a weight takes, with its block's scale. The rest of the memory is for the KV cache.
_BITS = {"16-bit": 16.0, "q8_0": 8.5, "q4_0": 4.5}
_WEIGHTS_SHARE = 0.7


@dataclass(frozen=True)
class EngineReport:
    name: str
    default: bool
    program: Path | None
    """None until its first use installs it."""
    vector_instructions: list[str]


@dataclass(frozen=True)
class ModelReport:
    name: str
    engine: str
    size: int
    slots: int
    context_length: int
    batch_adapters: int | None = None
    """With `rank`, of an engine that sets memory aside for them."""
    rank: int | None = None


@dataclass(frozen=True)
class Diagnosis:
    cores: int
    memory: int
    gpus: tuple[Gpu, ...]
    store: Path
    free_disk: int
    engines: list[EngineReport]
    fits: dict[str, int]
    """An estimate of the most parameters that fit, by the weights' type."""
    models: list[ModelReport]
    problems: list[str]
    driver: Driver | None
    notes: list[str]


def diagnose(project: Path, settings: Settings) -> Diagnosis:
    hardware, store = Hardware.detect(), Store.open()
    problems, engines = unknown_variables(), []
    default, reason = _default_engine(settings, hardware.idle())
    problems += filter(None, [hardware.driver_fault, reason])
    # A GPU that is only busy is no problem: okazu's own server may be what runs there.
    notes = [] if reason else list(filter(None, _default_engine(settings, hardware)[1:]))
    notes += filter(None, [misfit()])
    for name, engine in ENGINES.items():
        try:
            program = engine.installed(settings, hardware)
            used = list(engine.vector_instructions(program, hardware)) if program else []
            engines.append(EngineReport(name, name == default, program, used))
        except OkazuError as error:
            problems.append(str(error))
    locked: dict[str, LockedModel] = {}
    try:
        Catalog.load(project)
        locked = Lock.of(project).models
    except OkazuError as error:
        problems.append(str(error))
    models: list[ModelReport] = []
    for names in _served_together(locked, settings):
        try:
            chosen = {name: locked[name] for name in names}
            models += map(_report, plan_models(chosen, store, settings, hardware.idle()).values())
        except OkazuError as error:
            is_named = len(names) > 1 or str(error).startswith(f"{names[0]}: ")
            problems.append(str(error) if is_named else f"{names[0]}: {error}")
    gpus = ENGINES[default].usable_gpus(settings, hardware)
    room = (sum(gpu.memory for gpu in gpus) or hardware.memory) * _WEIGHTS_SHARE
    return Diagnosis(
        cores=len(hardware.cores),
        memory=hardware.memory,
        gpus=hardware.gpus,
        store=store.folder,
        free_disk=shutil.disk_usage(store.folder).free,
        engines=engines,
        fits={kind: int(room * 8 / bits) for kind, bits in _BITS.items()},
        models=models,
        problems=problems,
        driver=hardware.driver,
        notes=notes,
    )


def _served_together(locked: Mapping[str, LockedModel], settings: Settings) -> list[list[str]]:
    """Those of a plain start share the machine. Each of the others is planned alone."""
    defaults = [name for name, model in locked.items() if model.default]
    together = [name for name in locked if name in (settings.models or defaults)]
    return [*filter(None, [together]), *([name] for name in locked if name not in together)]


def _report(plan: ModelPlan) -> ModelReport:
    launch = plan.launch
    places = (launch.capacity.adapters, launch.rank) if launch.rank and plan.hardware.gpus else ()
    sizes = plan.model.size, launch.capacity.slots, launch.context
    return ModelReport(plan.model.name, plan.engine, *sizes, *places)


def _default_engine(settings: Settings, hardware: Hardware) -> tuple[EngineName, str | None]:
    """The engine for an unquantized model, and the line that a start would print about it."""
    needs: list[Need] = ["unquantized weights"]
    obstacles = find_obstacles(settings, hardware, EngineOptions(), size=0)
    if named := settings.engine:
        return named, cannot_run(named, obstacles[named]) if named in obstacles else None
    engine = choose_engine(needs, None, hardware, obstacles)
    return engine, fallback_reason(needs, engine, hardware, obstacles)
