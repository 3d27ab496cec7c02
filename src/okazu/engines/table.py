"""Which engine runs which weights on which hardware, and which requests it takes."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.declarations import EngineOptions
from okazu.engines.engine import Engine, Feature, Need
from okazu.engines.labels import labels_of
from okazu.engines.schemas.limits import check_declared
from okazu.errors import OkazuError
from okazu.generation import Chat, GenerationRequest, RequestError, Sampling
from okazu.host.hardware import Hardware
from okazu.registry import ENGINE_MODULES, Loaded
from okazu.settings import EngineName, Settings
from okazu.store.manifest import Classifier

ENGINES: Mapping[EngineName, Engine] = Loaded(ENGINE_MODULES, "ENGINE")
Obstacles = Mapping[EngineName, str]
"""Why each of these engines cannot run the model on this machine, with the fix."""

_SAMPLING = [field.name for field in fields(Sampling)]
_QUANTIZED: Mapping[str, Need] = {
    "gptq-4bit": "4-bit GPTQ",
    "gptq-8bit": "8-bit GPTQ",
    "w4a16": "4-bit GPTQ",
    "w8a16": "8-bit GPTQ",
    "w8a8": "W8A8",
    "awq-4bit": "AWQ",
    "bnb-nf4": "bitsandbytes",
    "bnb-fp4": "bitsandbytes",
    "bnb-int8": "bitsandbytes",
}


def quantized_need(weight_type: str) -> Need:
    """What a quantized transformers checkpoint of this type asks of an engine."""
    other: Need = "other GPTQ" if weight_type.startswith("gptq") else "other quantized weights"
    return _QUANTIZED.get(weight_type, other)


def able_engines(
    needs: Sequence[Need], hardware: Hardware, obstacles: Obstacles | None = None
) -> list[EngineName]:
    """Those that would be chosen unasked, the best first."""
    return [
        name
        for name, engine in ENGINES.items()
        if all(engine.support(need, hardware) == "yes" for need in needs)
        and name not in (obstacles or ())
    ]


def choose_engine(
    needs: Sequence[Need],
    named: EngineName | None,
    hardware: Hardware,
    obstacles: Obstacles | None = None,
) -> EngineName:
    able, place = able_engines(needs, hardware, obstacles), "a GPU" if hardware.gpus else "this CPU"
    lacking = ENGINES[named].lacks(needs, hardware) if named else None
    if named and not lacking:
        if obstacles and named in obstacles:
            instead = f" Or name no engine, and {able[0]} runs it." if able else ""
            raise OkazuError(cannot_run(named, obstacles[named]) + instead)
        return named
    if not able:
        if obstacles and (blocked := able_engines(needs, hardware)):
            raise OkazuError(cannot_run(blocked[0], obstacles[blocked[0]]))
        raise OkazuError(
            f"no engine runs {' with '.join(needs)} on {place}. Use the unquantized model as the "
            "source, alone or with `quantize: bnb-int8`."
        )
    if named:
        raise OkazuError(
            f"{named} does not run {lacking} on {place}. Use the engine {able[0]}, or name no "
            "engine."
        )
    return able[0]


def find_obstacles(
    settings: Settings, hardware: Hardware, options: EngineOptions, size: int
) -> Obstacles:
    found = {name: e.obstacle(settings, hardware, options, size) for name, e in ENGINES.items()}
    return {name: cause for name, cause in found.items() if cause}


def fallback_reason(
    needs: Sequence[Need], chosen: EngineName, hardware: Hardware, obstacles: Obstacles
) -> str | None:
    """One line, if an obstacle kept a better engine from being chosen."""
    best = next(iter(able_engines(needs, hardware)), chosen)
    if best not in obstacles:
        return None
    return f"{chosen} is used, because {cannot_run(best, obstacles[best])}"


def cannot_run(engine: EngineName, obstacle: str) -> str:
    return f"{engine} cannot run here: {obstacle}"


def unused_options(engine: EngineName, options: EngineOptions) -> list[str]:
    """The declared options that mean nothing to this engine."""
    declared = {k for k, v in options.model_dump(exclude_defaults=True).items() if v is not False}
    return [option for option in ENGINES[engine].unused_options if option in declared]


def check_fields(engine: EngineName, request: GenerationRequest) -> None:
    with_tools = isinstance(request.input, Chat) and bool(request.input.tools)
    features: dict[Feature, bool] = {
        "tools": with_tools,
        "response_format": request.schema is not None,
        "logprobs together with tools": with_tools and request.logprobs is not None,
        "beam search": request.beams is not None,
    }
    asked: list[str] = [feature for feature, is_asked in features.items() if is_asked]
    asked += [name for name in _SAMPLING if getattr(request.sampling, name) is not None]
    chosen = ENGINES[engine]
    for field in asked:
        if not _takes(chosen, field):
            able = next((name for name, each in ENGINES.items() if _takes(each, field)), None)
            instead = f", or serve the model on {able}" if able else ""
            raise RequestError(
                f"The engine {engine} does not take {field}. Leave that out{instead}.",
                param="use_beam_search" if field == "beam search" else field.split()[0],
            )


def check_answers(behaviour: Behaviour, classifier: Classifier | None, engine: EngineName) -> None:
    """That declared labels fit the weights, and that a declared schema can be held."""
    if not labels_of(behaviour.labels, classifier) and behaviour.answer_schema:
        check_declared(behaviour.answer_schema)
        if not _takes(ENGINES[engine], "response_format"):
            raise OkazuError(f"{engine} cannot hold an answer to a json_schema. Remove that key.")


def _takes(engine: Engine, field: str) -> bool:
    return field in engine.sampling if field in _SAMPLING else field not in engine.refused_features
