"""A project's history/ folder. Each event is a file, so git merges it with no conflict."""

import re
import secrets
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from okazu.errors import OkazuError
from okazu.store import migrations
from okazu.store.documents import explained, loaded, write_atomically
from okazu.store.entries import Entry, Store
from okazu.store.events import Event, Made, Verified
from okazu.store.evidence import Run, runs_of
from okazu.store.history import History
from okazu.store.locking import exclusive

FOLDER, ID_FILE = "history", "_project"
_FIX = "Restore it from git."


def deciding(store: Store) -> AbstractContextManager[None]:
    """Held to write a history, a lock or a declaration, and to delete weights."""
    return exclusive(store.state / "projects.lock", "changing a project")


def verified(run: Run) -> Event:
    checks = {each.name: each.passed for each in run.evidence.checks if each.passed is not None}
    id, rate = run.recipe["adapter"] or run.recipe["model"], run.evidence.figures.get("pass_rate")
    what = Verified(id=id, model=run.evidence.model, checks=checks, pass_rate=rate)
    return Event(time=run.time, what=what)


def failed_at(entry: Entry, store: Store, project: str, model: str | None) -> float:
    """By this store's evidence alone, for a server that is handed an adapter or its form. Or 0."""
    if entry.manifest.kind == "form" and store.has(entry.manifest.parent or ""):
        entry = store.get(entry.manifest.parent or "")
    runs = runs_of(store, name := entry.tag.partition(":")[0], project)
    history = History(name, map(verified, runs), {run.evidence.model for run in runs})
    return max(history.failures(entry.identity, model).values(), default=0)


class Histories:
    """Each name's history, read once. What is added to one is written by `save`."""

    def __init__(self, project: Path, store: Store) -> None:
        self._folder, self._store = project / FOLDER, store
        self._models = {file.stem.lower() for file in project.glob("models/*.[yY]*[lL]")}
        self._read: dict[str, tuple[History, list[Path], list[Run]]] = {}

    @cached_property
    def project(self) -> str:
        """The project's id, which its clones share. A new one lasts once `save` has run."""
        if not (file := self._folder / ID_FILE).exists():
            return migrations.project_id(self._folder) or secrets.token_hex(8)
        # A merge may leave two ids between its markers. The first counts.
        text = file.read_bytes().decode("utf-8-sig", "replace").lower()
        if found := re.search(r"(?m)^[ \t]*([a-z0-9][-_a-z0-9]{0,63})\s*$", text):
            return found[1]
        raise OkazuError(
            f"{file} holds no id. {_FIX} For a new project, write up to 64 letters, digits and '-' "
            "there, as UTF-8."
        )

    def __getitem__(self, name: str) -> History:
        if name not in self._read:
            files, runs = self._files(name), runs_of(self._store, name, self.project)
            events = [Event.read(file, fix=_FIX) for file in files]
            if (old := migrations.history_file(self._folder, name)).is_file():
                with explained(old, _FIX):
                    values = loaded(old.read_bytes(), old)
                    events += map(Event.model_validate, migrations.events(values))
            # The store knows of a failure on every branch, and git on every machine.
            history = History(name, [*events, *map(verified, runs)], self._models)
            self._read[name] = history, files, runs
        return self._read[name][0]

    def runs(self, name: str) -> list[Run]:
        return self._read[self[name].name][2]

    def everything(self) -> list[History]:
        paths = self._folder.glob("[!_.]*")
        return [self[name] for name in {p.name if p.is_dir() else p.stem for p in paths}]

    def promoted(self) -> set[str]:
        """Every version that a promotion names, in the histories that were read."""
        promotions = (what for each, _, _ in self._read.values() for _, what in each.promotions)
        return {id for what in promotions for id in what.traffic.shares}

    def refresh(self) -> bool:
        """Take in what other commands have written since, and say whether there was any."""
        behind = [name for name, (_, files, _) in self._read.items() if files != self._files(name)]
        vars(self).pop("project", None)
        for name in behind:
            for event in self._read.pop(name)[0].unsaved:
                if isinstance(what := event.what, Made):
                    version = what.version.model_copy(update={"number": self[name].next_number()})
                    what = what.model_copy(update={"version": version})
                self[name].add(what)
        return bool(behind)

    def save(self) -> None:
        """The caller holds `deciding`, and has called `refresh` since it took that."""
        if not (file := self._folder / ID_FILE).exists():
            self._folder.mkdir(exist_ok=True)
            write_atomically(file, f"{self.project}\n")
        for name, (history, files, _) in self._read.items():
            while history.unsaved:
                event = history.unsaved.pop(0)
                stamp = f"{datetime.fromtimestamp(event.time, UTC):%Y%m%d-%H%M%S.%f}"
                file = self._folder / name / f"{stamp}-{event.what.kind.replace(' ', '-')}.json"
                file.parent.mkdir(exist_ok=True)
                write_atomically(file, event.text())
                files.append(file)

    def _files(self, name: str) -> list[Path]:
        return sorted((self._folder / name).glob("[!.]*.json"))
