"""A project's declarations, with the references between them resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from okazu.catalog.declarations import (
    AdapterDeclaration,
    EngineOptions,
    ModelDeclaration,
    checked_name,
    template_text,
)
from okazu.catalog.sources import HubSource, Source, parse_source
from okazu.catalog.yaml_file import read_declaration
from okazu.errors import OkazuError, about, did_you_mean

# What a variant takes from its base unless it sets its own. The rest depends on the engine.
_INHERITED = ("context_length", "chat_template", "trust_remote_code")


@dataclass(frozen=True)
class Model:
    name: str
    file: Path
    """Relative to the project."""
    declared: ModelDeclaration
    options: EngineOptions
    root: str
    """The model at the top of the lineage, whose source this one shares."""
    source: Source
    quantize: str | None


@dataclass(frozen=True)
class Adapter:
    name: str
    file: Path
    declared: AdapterDeclaration
    root: str
    source: Source


@dataclass(frozen=True)
class Catalog:
    folder: Path
    models: Mapping[str, Model]
    adapters: Mapping[str, Adapter]

    @classmethod
    def load(cls, folder: Path) -> Self:
        files = declaration_files(folder)
        declared: dict[str, ModelDeclaration | AdapterDeclaration] = {}
        for name, file in files.items():
            with about(file):
                if file.parent.name == "models":
                    declared[name] = read_declaration(folder / file, ModelDeclaration)
                else:
                    declared[name] = read_declaration(folder / file, AdapterDeclaration)
        catalog = cls(folder, {}, {})
        for name in sorted(declared, key=lambda name: (_depth(name, declared, files), name)):
            catalog = catalog.with_declaration(name, files[name], declared[name])
        return catalog

    def with_declaration(
        self, name: str, file: Path, declared: ModelDeclaration | AdapterDeclaration
    ) -> Self:
        """This catalog and one more declaration, whose base must already be in it."""
        with about(file):
            if isinstance(declared, ModelDeclaration):
                model = self._model(name, file, declared)
                return type(self)(self.folder, {**self.models, name: model}, self.adapters)
            source = parse_source(declared.source, declared.revision, self.folder / file.parent)
            adapter = Adapter(name, file, declared, self._base(declared.base).root, source)
            return type(self)(self.folder, self.models, {**self.adapters, name: adapter})

    def get(self, name: str) -> Model | Adapter:
        if found := self.models.get(name.lower()) or self.adapters.get(name.lower()):
            return found
        known = [*self.models, *self.adapters]
        raise OkazuError(f"Nothing named {name} is declared. {did_you_mean(name, known)}")

    def adapters_of(self, model: Model) -> list[Adapter]:
        return [adapter for adapter in self.adapters.values() if adapter.root == model.root]

    def everything(self) -> list[Model | Adapter]:
        return [*self.models.values(), *self.adapters.values()]

    def children_of(self, name: str | None) -> list[Model | Adapter]:
        return [each for each in self.everything() if each.declared.base == name]

    def lock_keys(self, without: str | None = None) -> set[str]:
        """The names and Hub revisions that the lock should keep."""
        kept = [each for each in self.everything() if each.name != without]
        refs = {each.source.ref for each in kept if isinstance(each.source, HubSource)}
        return refs | {each.name for each in kept}

    def select(self, names: Sequence[str]) -> list[Model]:
        """The models that serve `names`, in order; with no names, the default ones."""
        if not names:
            return self._defaults()
        chosen: dict[str, Model] = {}
        found = [self.get(part) for name in names for part in name.split(":")]
        for each in sorted(found, key=lambda each: isinstance(each, Adapter)):
            if isinstance(each, Model):
                chosen[each.name] = each
            elif all(model.root != each.root for model in chosen.values()):
                chosen[each.declared.base] = self.models[each.declared.base]
        return list(chosen.values())

    def _defaults(self) -> list[Model]:
        models = list(self.models.values())
        if defaults := [model for model in models if model.declared.default]:
            return defaults
        if not models:
            raise OkazuError(
                f"No model is declared in {self.folder / 'models'}. Run `okazu init` for a new "
                "project, or `okazu add SOURCE` for a model of your own."
            )
        roots = [model for model in models if model.name == model.root]
        if len(roots) > 1:
            raise OkazuError(
                f"No model is the default. Name one of {', '.join(self.models)}, "
                "or add `default: true` to its file."
            )
        return roots

    def _base(self, name: str) -> Model:
        if name not in self.models:
            raise OkazuError(
                f"its base, {name}, is not the name of a file in models/. "
                + did_you_mean(name, self.models)
            )
        return self.models[name]

    def _model(self, name: str, file: Path, declared: ModelDeclaration) -> Model:
        folder = self.folder / file.parent
        values = declared.model_dump(include=set(EngineOptions.model_fields), exclude_unset=True)
        if declared.chat_template:
            values["chat_template"] = template_text(declared.chat_template, folder)
        if declared.source:
            source = parse_source(declared.source, declared.revision, folder)
            options = EngineOptions(**values)
            return Model(name, file, declared, options, name, source, declared.quantize)
        base = self._base(declared.base or "")
        if declared.trust_remote_code and not base.options.trust_remote_code:
            raise OkazuError(f"trust_remote_code belongs beside source. Set it for {base.root}.")
        options = EngineOptions(**base.options.model_dump(include=set(_INHERITED)) | values)
        quantize = declared.quantize or base.quantize
        return Model(name, file, declared, options, base.root, base.source, quantize)


def project_folder(start: Path) -> Path:
    """The nearest folder at or above `start` that `okazu init` could have written, or `start`."""
    for folder in (start, *start.parents):
        if (folder / "service.py").is_file() and (folder / "models").is_dir():
            return folder
    return start


def declaration_files(folder: Path) -> dict[str, Path]:
    """Each declared name, with its file relative to the project."""
    files: dict[str, Path] = {}
    for path in sorted([*folder.glob("models/[!.]*"), *folder.glob("adapters/[!.]*")]):
        if path.suffix.lower() not in (".yaml", ".yml") or path.is_dir():
            continue
        file = path.relative_to(folder)
        with about(file):
            name = checked_name(path.stem)
            if name in files:
                raise OkazuError(f"{files[name]} has the same name. Rename one of the two.")
        files[name] = file
    return files


def _depth(
    name: str,
    declared: Mapping[str, ModelDeclaration | AdapterDeclaration],
    files: Mapping[str, Path],
) -> int:
    """Sorts every base before what is built on it, and what has no known base last."""
    chain = [name]
    while base := declared[chain[-1]].base:
        if not isinstance(declared.get(base), ModelDeclaration):
            return len(declared) + len(chain)
        if base in chain:
            raise OkazuError(
                f"{files[name]}: its bases go in a circle ({' > '.join([*chain, base])}). "
                "Give one of them a source instead."
            )
        chain.append(base)
    return len(chain)
