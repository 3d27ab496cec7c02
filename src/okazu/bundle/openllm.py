"""Publish a Bento to a model repo of the OpenLLM 0.6 CLI, which is a BENTOML_HOME in a folder."""

import shutil
import tempfile
from pathlib import Path

import bentoml

from okazu.errors import OkazuError
from okazu.store.documents import write_atomically


def publish(bento: bentoml.Bento, repo: Path) -> None:
    """OpenLLM does not see the user's model store, so the weights go along."""
    for model in bento.info.all_models:
        if model.registry == "bentoml":
            _copy(Path(bentoml.models.get(model.tag).path), repo, "models")
    _copy(Path(bento.path), repo, "bentos")


def _copy(entry: Path, repo: Path, store: str) -> None:
    target = repo / "bentoml" / store / entry.parent.name / entry.name
    target.parent.mkdir(parents=True, exist_ok=True)
    if store == "bentos" and target.exists():
        raise OkazuError(f"{target} is published already. Delete it, or give another --version.")
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=repo, prefix=".okazu-") as draft:
            shutil.copytree(entry, Path(draft, "entry"), symlinks=True)
            Path(draft, "entry").rename(target)
    write_atomically(target.with_name("latest"), entry.name)
