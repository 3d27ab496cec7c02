"""Run-time settings, read from OKAZU_* environment variables."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from okazu.errors import OkazuError, did_you_mean

IMAGE_HOME = Path("/opt/okazu-engines")
"""Where the image of a Bento has its engines."""


def _engine_spelling(value: object) -> object:
    return "".join(filter(str.isalnum, value.lower())) if isinstance(value, str) else value


def _split(value: object) -> object:
    if not isinstance(value, str):
        return value
    if items := value.replace(",", " ").split():
        return items
    raise ValueError("it holds only separators")


def _absolute(path: Path) -> Path:
    # Not resolve(): a virtual environment's python is a link, and must stay one.
    return path.expanduser().absolute()


def _default_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "okazu")


def _in_image(program: str) -> Path | None:
    return IMAGE_HOME / program if os.access(IMAGE_HOME / program, os.X_OK) else None


EngineName = Annotated[
    Literal["vllm", "llamacpp", "transformers"], BeforeValidator(_engine_spelling)
]
_List = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]
_Path = Annotated[Path, AfterValidator(_absolute)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OKAZU_", env_ignore_empty=True, frozen=True)

    models: _List = ()
    engine: EngineName | None = None
    api_key: _List = Field((), repr=False)
    max_queue: int = Field(512, ge=1)
    patience: float = Field(2.0, ge=0)
    home: _Path = Field(default_factory=_default_home)
    allow_stale: bool = False
    allow_failed: bool = False
    llama_server: _Path | None = _in_image("llamacpp/llama-server")
    vllm_python: _Path | None = _in_image("vllm/bin/python")
    tools_python: _Path | None = None
    transformers_python: _Path | None = _in_image("transformers/bin/python")
    training_python: _Path | None = None


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        variable = f"OKAZU_{problem['loc'][0]}".upper()
        raise OkazuError(f"{variable}: {problem['msg']}. Correct it or unset it.") from None


def unknown_variables() -> list[str]:
    """A warning for each OKAZU_* variable that nothing reads.

    They are not errors, because Kubernetes sets OKAZU_PORT and more for a Service named okazu.
    """
    known = {f"OKAZU_{field}".upper() for field in Settings.model_fields} | {"OKAZU_URL"}
    return [
        f"{name} is not a setting, and has no effect. {did_you_mean(name, known)}"
        for name in sorted(os.environ)
        if name.startswith("OKAZU_")
        and name.upper() not in known
        and not name.startswith(("OKAZU_PORT_", "OKAZU_SERVICE_"))
    ]
