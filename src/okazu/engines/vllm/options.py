"""The flags in a model's engine_args that okazu's own plan must follow."""

import re

from okazu.catalog.declarations import EngineOptions


def declared(options: EngineOptions, *flags: str) -> str | None:
    """The last value of a flag that has these names. vLLM takes `_` for `-` in them."""
    names = "|".join(flag.replace("-", "[-_]") for flag in flags)
    found = re.findall(rf"(?<!\S)(?:{names})[ =](\S+)", " ".join(options.engine_args))
    return str(found[-1]) if found else None


def declared_number(options: EngineOptions, *flags: str) -> int | None:
    """vLLM itself refuses a value that is no number."""
    value = declared(options, *flags) or ""
    return int(value) if value.isascii() and value.isdigit() else None


def stages(options: EngineOptions) -> int:
    return declared_number(options, "--pipeline-parallel-size", "-pp") or 1


def gpu_count(options: EngineOptions) -> int:
    copies = declared_number(options, "--data-parallel-size", "-dp") or 1
    return options.tensor_parallel * stages(options) * copies
