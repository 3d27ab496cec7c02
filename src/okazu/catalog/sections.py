"""The `verify` and `train` sections of a declaration."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from okazu.catalog.fields import Strict

_MATCHES = ("exact", "contains", "loss", "overlap", "judge")


def _share(value: object) -> object:
    is_percent = isinstance(value, str) and value.rstrip().endswith("%")
    return float(str(value).rstrip("% ")) / 100 if is_percent else value


def _names(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


_Share = Annotated[float, BeforeValidator(_share), Field(ge=0, le=1)]
_Limit = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class ModelChecks(Strict):
    """What is left out comes from the weights' format."""

    text: str | None = None
    max_kl: _Limit | None = None
    min_agreement: _Share | None = None
    min_cosine: _Share | None = None


def match_named(text: str) -> str:
    if text.strip().lower() in _MATCHES:
        return text.strip().lower()
    if not re.fullmatch(r".+\.py:\w+", text.strip()):
        raise ValueError(f"give one of {', '.join(_MATCHES)}, or a function as FILE.py:NAME.")
    return text.strip()


class Judging(Strict):
    url: str
    model: str
    rubric: str = "Prefer the answer that is more correct, and that does more of what was asked."
    """A text, or the name of a .md or .txt file that holds one."""


class AdapterChecks(Strict):
    examples: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    match: Annotated[str, AfterValidator(match_named)] | None = None
    judge: Judging | None = None
    min_pass_rate: _Share = 0.5
    max_kl: _Limit | None = None
    check_base: bool = True
    chat: bool | None = None
    max_tokens: int | None = Field(None, ge=1, lt=2**31)


class DataFile(Strict):
    file: str
    prompt_column: str | None = None
    answer_column: str | None = None


def _data_files(value: object) -> object:
    if not isinstance(value, list | tuple):
        return [value] if isinstance(value, dict) else value
    return [{"file": each} if isinstance(each, str) else each for each in value]


class Training(Strict):
    data: Annotated[str | list[DataFile], BeforeValidator(_data_files), Field(min_length=1)]
    prompt_column: str | None = None
    answer_column: str | None = None
    epochs: float = Field(3, gt=0, le=1000)
    rank: int = Field(16, ge=1, le=512)
    alpha: float | None = Field(None, gt=0, allow_inf_nan=False)
    learning_rate: float = Field(5e-4, gt=0, lt=1)
    batch_size: int = Field(4, ge=1, le=4096)
    max_length: int = Field(4096, ge=8)
    target_modules: Annotated[tuple[str, ...], BeforeValidator(_names)] = ("all-linear",)
    held_out: Annotated[_Share, Field(le=0.5)] = 0.1
    qlora: bool = False
    head: bool = False
    chat: bool = True
    image_size: int | None = Field(None, ge=16, le=2**14)
    seed: int = Field(0, ge=0, lt=2**32)

    @property
    def files(self) -> list[DataFile]:
        return [DataFile(file=self.data)] if isinstance(self.data, str) else self.data
