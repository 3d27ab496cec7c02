"""Build and find Bentos, with BentoML's errors as okazu's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import bentoml
import httpx
from bentoml.bentos import build_bentofile
from bentoml.exceptions import BentoMLException

from okazu.errors import OkazuError


@contextmanager
def bentoml_errors(fix: str) -> Iterator[None]:
    try:
        yield
    except (BentoMLException, ValueError, httpx.HTTPError) as error:
        cause = "\n".join(str(error).strip().splitlines()[-10:]).rstrip(".")
        raise OkazuError(f"{cause}. {fix}") from None


def build_bento(
    project: Path, name: str | None = None, version: str | None = None
) -> bentoml.Bento:
    """As `bentoml build` does. The service adds the rest, by the OKAZU_* variables."""
    if not (project / "service.py").exists():
        raise OkazuError("There is no service.py here. Run `okazu init` to write one.")
    with bentoml_errors("Check bentofile.yaml, --name and --version."):
        return build_bentofile(build_ctx=str(project), name=name, version=version)


def find_bento(tag: str) -> bentoml.Bento:
    with bentoml_errors("`bentoml list` shows the Bentos that there are."):
        return bentoml.get(tag)
