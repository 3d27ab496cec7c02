"""Run-time settings, read from OKAZU_* environment variables."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from okazu.errors import OkazuError, did_you_mean
from okazu.registry import ENGINE_MODULES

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


class Rate(NamedTuple):
    requests: int
    seconds: int


def parse_rate(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    spelt = re.fullmatch(
        r"\s*([1-9]\d*)\s*(?:/|per)\s*(s|m|h|d)(ec|econd|in|inute|r|our|ay)?\s*", value.lower()
    )
    if not spelt:
        raise ValueError("write requests per second, minute, hour or day, such as 60/minute")
    return Rate(int(spelt[1]), {"s": 1, "m": 60, "h": 3600, "d": 86400}[spelt[2]])


def _absolute(path: Path) -> Path:
    # Not resolve(): a virtual environment's python is a link, and must stay one.
    return path.expanduser().absolute()


def storage_url(text: str) -> str:
    """A folder as an absolute path, and any other URL as it is."""
    text = text.removeprefix("file://")
    return text.rstrip("/") if "://" in text else str(_absolute(Path(text)))


def _default_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "okazu")


def _in_image(program: str) -> Path | None:
    return IMAGE_HOME / program if os.access(IMAGE_HOME / program, os.X_OK) else None


if TYPE_CHECKING:
    EngineName = str
else:
    EngineName = Annotated[Literal[*ENGINE_MODULES], BeforeValidator(_engine_spelling)]
_List = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]
_Path = Annotated[Path, AfterValidator(_absolute)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OKAZU_", env_ignore_empty=True, frozen=True)

    models: _List = ()
    engine: EngineName | None = None
    api_key: _List = Field((), repr=False)
    admin_key: _List = Field((), repr=False)
    judge_key: str | None = Field(None, repr=False)
    rate_limit: Annotated[Rate | None, NoDecode, BeforeValidator(parse_rate)] = None
    keys_file: _Path | None = None
    allow_anonymous: bool = False
    cors_origins: _List = ()
    storage: Annotated[str, AfterValidator(storage_url)] | None = None
    capture: _Path | None = None
    capture_mb: int = Field(1000, ge=1)
    max_queue: int = Field(512, ge=1)
    queue_timeout: float = Field(120, gt=0, le=86400)
    hang_timeout: float = Field(30, gt=0, le=86400)
    max_resident: int = Field(32, ge=1)
    max_new_tokens: int | None = Field(None, ge=1, lt=2**31)
    temperature: float | None = Field(None, ge=0, le=2)
    log_format: Annotated[Literal["json", "text"], BeforeValidator(str.lower)] | None = None
    patience: float = Field(2.0, ge=0)
    home: _Path = Field(default_factory=_default_home)
    allow_stale: bool = False
    allow_failed: bool = False
    llama_server: _Path | None = _in_image("llamacpp/llama-server")
    vllm_python: _Path | None = _in_image("vllm/bin/python")
    tools_python: _Path | None = None
    transformers_python: _Path | None = _in_image("transformers/bin/python")
    training_python: _Path | None = None

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.keys_file)

    @property
    def has_several_keys(self) -> bool:
        return bool(self.keys_file) or len(self.api_key) > 1


def load_settings(**given: Any) -> Settings:
    try:
        settings = Settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        variable = f"OKAZU_{problem['loc'][0]}".upper()
        raise OkazuError(f"{variable}: {problem['msg']}. Correct it or unset it.") from None
    for origin in settings.cors_origins:
        if not re.fullmatch(r"\*|[\w+.-]+://[^/*]+/?", origin):
            raise OkazuError(
                f"OKAZU_CORS_ORIGINS: {origin} is not an origin. Give a scheme and a host with no "
                "path, such as https://app.example.com."
            )
    if set(settings.admin_key) & set(settings.api_key):
        raise OkazuError("OKAZU_ADMIN_KEY is also an OKAZU_API_KEY. Give it a key of its own.")
    return settings


def refuse_empty_keys(settings: Settings) -> None:
    """For a server's start. An empty one is most often a secret that failed to arrive."""
    given = {name.upper() for name in os.environ}
    for field in ("api_key", "admin_key", "keys_file"):
        if (name := f"OKAZU_{field}".upper()) in given and not getattr(settings, field):
            raise OkazuError(f"{name} is set, but empty. Give it a value, or unset it.")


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
