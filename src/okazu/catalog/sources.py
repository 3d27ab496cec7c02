"""Where weights come from: a path on this machine, or the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from okazu.errors import OkazuError

_HUB = re.compile(
    r"(?:hf://|(?:https?://)?(?:huggingface\.co|hf\.co)/)?"
    r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/]+))?"
    r"(?:/(?P<within>[^?]+?))?/?(?:\?.*)?"
)


@dataclass(frozen=True)
class HubSource:
    repo: str
    revision: str | None = None
    within: str = ""
    """A .gguf file or a subfolder of the repository."""

    @property
    def ref(self) -> str:
        return f"{self.repo}@{self.revision or 'main'}"

    def __str__(self) -> str:
        return f"{self.repo}/{self.within}".rstrip("/")


Source = Path | HubSource


def parse_source(text: str, revision: str | None, folder: Path) -> Source:
    """A path wins over a Hub id of the same spelling. Relative paths start at `folder`."""
    text = text.strip().replace("\\", "/")
    path = folder / Path(text).expanduser()
    hub = _HUB.fullmatch(text)
    if hub and not path.exists() and not hub["repo"].lower().endswith(".gguf"):
        return HubSource(hub["repo"], revision or hub["revision"], hub["within"] or "")
    if revision:
        raise OkazuError(f"revision is for Hub sources, but {text} is a path. Remove revision.")
    return path.resolve()


def is_gguf(source: Source) -> bool:
    return str(source).lower().endswith(".gguf")
