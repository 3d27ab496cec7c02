"""All that okazu adds to a Bento's own files: its lock, its contents, and okazu itself."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import bentoml

from okazu.bundle.sizing import gpu_type, needs_of
from okazu.errors import OkazuError
from okazu.runner.plan import served_model
from okazu.store.contents import CONTENTS_FILE, Contents, check_digests, fingerprint
from okazu.store.digests import digest_of
from okazu.store.entries import Store
from okazu.store.lock import LOCK_FILE, Lock

_PACKAGE = Path(__file__).parents[1]
LONGEST_ANSWER_SECONDS = 600
"""What a proxy in front is told to wait for."""


@dataclass(frozen=True)
class Payload:
    lock: Lock
    contents: Contents

    @classmethod
    def of(cls, project: Path, lock: Lock, store: Store) -> Self:
        models = lock.models
        tags = [tag for model in models.values() for tag in model.shipped_tags()]
        entries = [store.get(tag) for tag in dict.fromkeys(tags)]
        check_digests(entries, "Run `bentoml models delete {tag}`, then `okazu prepare`.")
        served = [(each.engine, served_model(name, each, store)) for name, each in models.items()]
        contents = Contents(
            project=digest_of(str(project)),
            entries={entry.tag: fingerprint(entry) for entry in entries},
            needs=needs_of(served),
        )
        return cls(lock, contents)

    def filter_code(self) -> list[str]:
        models = self.lock.models.values()
        behaviours = [version.behaviour for model in models for version in model.versions()]
        behaviours += [model.behaviour for model in models]
        return [code for behaviour in behaviours if behaviour for code in behaviour.code.values()]

    def service_config(self) -> dict[str, dict[str, Any]]:
        """BentoCloud picks an instance type and scales by these, and OpenLLM lists them."""
        needs = self.contents.needs
        resources: dict[str, Any] = {"cpu": needs.cores, "memory": f"{needs.memory_gib}Gi"}
        if needs.gpus:
            resources |= {"gpu": needs.gpus, "gpu_type": gpu_type(needs.gpu_gib).bentoml}
        traffic = {"concurrency": needs.concurrency, "timeout": LONGEST_ANSWER_SECONDS}
        return {"resources": resources, "traffic": traffic}

    def write(self, source: Path) -> None:
        """No index carries okazu, so it travels beside service.py, where Python looks first."""
        for name, text in (
            (LOCK_FILE, self.lock.text()),
            (CONTENTS_FILE, self.contents.text()),
        ):
            (source / name).unlink(missing_ok=True)  # BentoML copies a link as a link.
            (source / name).write_text(text, "utf-8")
        left_out = shutil.ignore_patterns("__pycache__", "_starter")
        shutil.copytree(_PACKAGE, source / "okazu", ignore=left_out, dirs_exist_ok=True)


def source_folder(bento: bentoml.Bento) -> Path:
    source = Path(bento.path_of("src"))
    if not (source / CONTENTS_FILE).exists():
        raise OkazuError(f"{bento.tag} is not an okazu Bento. Build one with `okazu build`.")
    return source


def newest_bento(project: Path) -> bentoml.Bento | None:
    """Projects share the store, and by default the name too."""
    for bento in sorted(bentoml.list(), key=lambda each: each.creation_time, reverse=True):
        source = Path(bento.path_of("src"))
        is_ours = (source / CONTENTS_FILE).exists()
        if is_ours and Contents.of(source).project == digest_of(str(project)):
            return bento
    return None
