"""What `okazu doctor` reports: this machine, the engines on it, and what will fit."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from okazu.catalog.project import Catalog
from okazu.engines.table import ENGINES, choose_engine
from okazu.errors import OkazuError
from okazu.host.hardware import Gpu, Hardware
from okazu.runner.runner import served_model
from okazu.settings import Settings, unknown_variables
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


def diagnose(project: Path, settings: Settings) -> Diagnosis:
    hardware, store = Hardware.detect(), Store.open()
    problems, engines, models = unknown_variables(), [], []
    default = settings.engine or choose_engine(["unquantized weights"], None, hardware)
    for name, row in ENGINES.items():
        try:
            program = row.engine.installed(settings, hardware)
            used = row.engine.vector_instructions(program, hardware) if program else []
            engines.append(EngineReport(name, name == default, program, used))
        except OkazuError as error:
            problems.append(str(error))
    locked: dict[str, LockedModel] = {}
    try:
        Catalog.load(project)
        locked = Lock.of(project).models
    except OkazuError as error:
        problems.append(str(error))
    for model_name, model in locked.items():
        try:
            models.append(_planned(model_name, model, store, hardware))
        except OkazuError as error:
            problems.append(f"{model_name}: {error}")
    room = (sum(gpu.memory for gpu in hardware.gpus) or hardware.memory) * _WEIGHTS_SHARE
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
    )


def _planned(name: str, locked: LockedModel, store: Store, hardware: Hardware) -> ModelReport:
    model = served_model(name, locked, store)
    plan = ENGINES[locked.engine].engine.launch(model, hardware, Path("engine.sock"))
    return ModelReport(name, locked.engine, model.size, plan.capacity.slots, plan.context)
