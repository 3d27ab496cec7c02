"""The keys of a model's and an adapter's YAML file."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    model_validator,
)

from okazu.errors import OkazuError, did_you_mean
from okazu.settings import EngineName

# The types that llama-quantize writes without an importance matrix.
GGUF_TYPES = (
    "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s",
    "q4_1", "q4_0", "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k",
)  # fmt: skip

# BentoML's rule for a tag, less room for the suffix of a derived entry.
_NAME = re.compile(r"[a-z0-9]([-._a-z0-9]{0,54}[a-z0-9])?")


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name.lower()):
        raise OkazuError(
            f"{name!r} cannot be a name. Use up to 56 letters, digits, '-', '_' and '.', "
            f"with a letter or digit at each end, such as {name_from(name)}."
        )
    return name.lower()


def name_from(text: str) -> str:
    return re.sub(r"[^-._a-z0-9]+", "-", text.lower())[:56].strip("-._") or "model"


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _gguf_type(value: str) -> str:
    if value not in GGUF_TYPES:
        raise ValueError(f"{value} is not a known type. {did_you_mean(value, GGUF_TYPES)}")
    return value


def _dtype_spelling(value: object) -> object:
    short = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
    return short.get(value.replace("fp", "f"), value) if isinstance(value, str) else value


def _command_line(value: object) -> object:
    """Accept flags as one line, as a list, or as a mapping from flag to value."""
    if isinstance(value, str):
        return shlex.split(value)
    if isinstance(value, list):
        # An item may hold a flag together with its value, as "- --top-k 20" does.
        pair = re.compile(r"(-[\w.-]+)\s+(.+)", re.DOTALL)
        matches = [(item, isinstance(item, str) and pair.fullmatch(item)) for item in value]
        return [word for item, match in matches for word in (match.groups() if match else [item])]
    if not isinstance(value, dict):
        return value
    words = []
    for key, setting in value.items():
        if not isinstance(setting, str):
            raise ValueError(f"the value of {key} must be plain text. Put quotes around JSON.")
        flag = key if key.startswith("-") else "--" + key.replace("_", "-")
        if setting.lower() == "false":
            words.append("--no-" + flag.lstrip("-"))
        else:
            words += [flag] if setting.lower() in ("true", "") else [flag, setting]
    return words


Lowercase = Annotated[str, BeforeValidator(_lowered)]
Dtype = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    BeforeValidator(_dtype_spelling),
    BeforeValidator(_lowered),
]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class EngineOptions(_Strict):
    """How to run a model. What is left out comes from the model and the hardware."""

    context_length: int | None = Field(None, ge=16, lt=2**31)
    dtype: Dtype = "auto"
    slots: int | None = Field(None, ge=1, le=1024)
    threads: int | None = Field(None, ge=1, le=1024)
    tensor_parallel: PositiveInt = 1
    gpu_layers: int | None = Field(None, ge=0)
    mlock: bool = False
    chat_template: str | None = None
    trust_remote_code: bool = False
    engine_args: Annotated[tuple[str, ...], BeforeValidator(_command_line)] = ()


class ModelDeclaration(EngineOptions):
    source: str | None = None
    revision: str | None = None
    base: Lowercase | None = None
    quantize: Annotated[Lowercase, AfterValidator(_gguf_type)] | None = None
    engine: EngineName | None = None
    default: bool = False

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.source and self.base:
            raise ValueError(
                "it has both source and base. Keep source for a model or base for a variant; "
                "an adapter's file belongs in adapters/."
            )
        if not self.source and not self.base:
            raise ValueError(
                "it names no weights. Add source (a Hub id, a folder or a .gguf file), "
                "or base (another model's name)."
            )
        if self.base and self.revision:
            raise ValueError("revision belongs beside source. Move it to the base model's file.")
        if self.quantize and self.dtype != "auto":
            raise ValueError("quantize already sets the weights' type. Remove dtype.")
        return self


class AdapterDeclaration(_Strict):
    base: Lowercase
    source: str
    revision: str | None = None


def template_text(value: str, folder: Path) -> str:
    """A chat template, given in place or as the path of a file."""
    if "{{" in value or "{%" in value:
        return value
    path = folder / Path(value).expanduser()
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise OkazuError(
            f"cannot read the chat_template {path} ({error}). Give a Jinja template, or the path "
            "of a UTF-8 file that holds one."
        ) from None
