"""The keys of a model's and an adapter's YAML file."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    model_validator,
)

from okazu.catalog.behaviour import OFF, ON, DeclaredBehaviour
from okazu.catalog.fields import Strict, lowered
from okazu.catalog.sections import AdapterChecks, ModelChecks, Training
from okazu.errors import OkazuError, did_you_mean
from okazu.registry import CALIBRATED_TYPES, GGUF_TYPES, QUANTIZER_OF
from okazu.settings import EngineName

# BentoML's rule for a tag, less room for the suffix of a derived entry.
_NAME = re.compile(r"[a-z0-9]([-._a-z0-9]{0,54}[a-z0-9])?")


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name.lower()):
        raise OkazuError(
            f"{name!r} cannot be a name. Use up to 56 letters, digits, '-', '_' and '.', "
            f"with a letter or digit at each end, such as {name_from(name)}."
        )
    return name.lower()


def split_version(name: str) -> tuple[str, int | None]:
    """`router@2` as its name and its number."""
    bare, at, number = name.lower().partition("@")
    number = number.removeprefix("v")
    if at and not (number.isascii() and number.isdigit() and len(number) < 10):
        raise OkazuError(f"{name[:100]} has no number after its @. Write it as {bare[:60]}@2.")
    return bare, int(number) if at else None


def name_from(text: str) -> str:
    return re.sub(r"[^-._a-z0-9]+", "-", text.lower())[:56].strip("-._") or "model"


def _quantizer(value: str) -> str:
    spelt = {re.sub("[-_ ]", "", name): name for name in QUANTIZER_OF}
    if found := spelt.get(re.sub("[-_ ]", "", value)):
        return found
    raise ValueError(f"{value} is not a known type. {did_you_mean(value, spelt.values())}")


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


Lowercase = Annotated[str, BeforeValidator(lowered)]
Dtype = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    BeforeValidator(_dtype_spelling),
    BeforeValidator(lowered),
]


class EngineOptions(Strict):
    """How to run a model. What is left out comes from the model and the hardware."""

    context_length: int | None = Field(None, ge=16, lt=2**31)
    dtype: Dtype = "auto"
    slots: int | None = Field(None, ge=1, le=1024)
    threads: int | None = Field(None, ge=1, le=1024)
    tensor_parallel: PositiveInt = 1
    gpu_layers: int | None = Field(None, ge=0)
    mlock: bool = False
    chat_template: str | None = None
    truncate: bool = False
    images: bool | None = None
    """With either value, its adapters keep their encoder's LoRA, and records their images."""
    image_size: int | None = Field(None, ge=16, le=2**14)
    trust_remote_code: bool = False
    engine_args: Annotated[tuple[str, ...], BeforeValidator(_command_line)] = ()


class ModelDeclaration(EngineOptions, DeclaredBehaviour):
    source: str | None = None
    revision: str | None = None
    base: Lowercase | None = None
    merge: str | None = None
    quantize: Annotated[Lowercase, AfterValidator(_quantizer)] | None = None
    calibration: str | None = None
    engine: EngineName | None = None
    default: bool = False
    verify: ModelChecks = ModelChecks()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.merge and (self.source or not self.base):
            raise ValueError(
                "merge needs base, the model to merge the adapter into, and no source."
            )
        if not self.source and not self.base:
            raise ValueError(
                "it names no weights. Add source (a Hub id, a folder or a .gguf file), "
                "or base (another model's name)."
            )
        if self.revision and not (self.source or self.merge):
            raise ValueError("revision applies only to a source. Move it to the base model's file.")
        if self.quantize in GGUF_TYPES and self.dtype != "auto":
            raise ValueError("quantize already sets the weights' type. Remove dtype.")
        if self.drafts not in (None, ON, OFF):
            raise ValueError("a model's drafts are on or off. Name the file in an adapter.")
        if self.calibration and self.quantize not in CALIBRATED_TYPES:
            raise ValueError(
                f"calibration applies only to quantize: {', '.join(CALIBRATED_TYPES)}. Remove it."
            )
        return self


def _data_alone(value: object) -> object:
    return {"data": value} if isinstance(value, str | list) else value


class AdapterDeclaration(DeclaredBehaviour):
    base: Lowercase
    source: str | None = None
    revision: str | None = None
    train: Annotated[Training, BeforeValidator(_data_alone)] | None = None
    chat_template: str | None = None
    verify: AdapterChecks = AdapterChecks()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.train and (self.source or self.revision):
            raise ValueError("it has both train and a source. Keep one of the two.")
        if not self.source and not self.train:
            raise ValueError("source is missing. Add a line `source: ...`, or `train: FILE`.")
        return self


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
