"""A project's declarations, with the references between them resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Self

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.declarations import (
    AdapterDeclaration,
    EngineOptions,
    ModelDeclaration,
    checked_name,
    split_version,
    template_text,
)
from okazu.catalog.sources import HubSource, Source, parse_source
from okazu.catalog.yaml_file import read_declaration
from okazu.errors import OkazuError, about, did_you_mean

# What a variant takes from its base unless it sets its own. The rest depends on the engine.
_INHERITED = {
    "context_length", "chat_template", "truncate", "trust_remote_code", "images", "image_size",
}  # fmt: skip

Declaration = ModelDeclaration | AdapterDeclaration


@dataclass(frozen=True)
class Adapter:
    name: str
    file: Path
    """Relative to the project."""
    declared: AdapterDeclaration
    root: str
    source: Source
    """For one that okazu trains, the first of `data`."""
    chat_template: str | None
    behaviour: Behaviour
    """Its own, to be laid over its model's."""
    data: tuple[Path, ...] = ()
    """The files that it is trained on."""
    version: int | None = None
    """Where a command or a merge has named one, as in `router@2`."""
    with_images: bool = False
    """Whether its root model declares `images`, as true or as false."""


@dataclass(frozen=True)
class Model:
    name: str
    file: Path
    declared: ModelDeclaration
    options: EngineOptions
    behaviour: Behaviour
    root: str
    """The model at the top of the lineage, whose adapters this one serves."""
    origin: str
    """The nearest model with weights of its own: this one, or the one that it is a variant of."""
    source: Source
    quantize: str | None
    calibration: Path | None
    merged: Adapter | None = None


@dataclass(frozen=True)
class Catalog:
    folder: Path
    models: Mapping[str, Model]
    adapters: Mapping[str, Adapter]

    @classmethod
    def load(cls, folder: Path) -> Self:
        files = declaration_files(folder)
        declared: dict[str, Declaration] = {}
        for name, file in files.items():
            with about(file):
                if file.parent.name == "models":
                    declared[name] = read_declaration(folder / file, ModelDeclaration)
                else:
                    declared[name] = read_declaration(folder / file, AdapterDeclaration)
        catalog = cls(folder, {}, {})
        for name in _bases_first(declared, files):
            catalog = catalog.with_declaration(name, files[name], declared[name])
        return catalog

    def with_declaration(self, name: str, file: Path, declared: Declaration) -> Self:
        """This catalog and one more declaration, whose base must already be in it."""
        with about(file):
            if isinstance(declared, ModelDeclaration):
                model = self._model(name, file, declared)
                return type(self)(self.folder, {**self.models, name: model}, self.adapters)
            adapter = self._adapter(name, file, declared)
            return type(self)(self.folder, self.models, {**self.adapters, name: adapter})

    def path(self, file: Path, text: str) -> Path:
        """A path as the declaration in `file` spells it."""
        spelt = Path(text.strip().replace("\\", "/")).expanduser()
        return (self.folder / file.parent / spelt).resolve()

    def get(self, name: str) -> Model | Adapter:
        if found := self.models.get(name.lower()) or self.adapter(name):
            return found
        if (name := name.partition("@")[0]).lower() in self.models:
            raise OkazuError(f"{name} is a model, and only adapters have versions. Remove the @.")
        known = [*self.models, *self.adapters]
        raise OkazuError(f"Nothing named {name} is declared. {did_you_mean(name, known)}")

    def adapter(self, name: str) -> Adapter | None:
        """The one of this name, such as `router` or `router@2`."""
        found = self.adapters.get(name.lower().partition("@")[0])
        return replace(found, version=split_version(name)[1]) if found and "@" in name else found

    def adapters_of(self, model: Model) -> list[Adapter]:
        return [adapter for adapter in self.adapters.values() if adapter.root == model.root]

    def everything(self) -> list[Model | Adapter]:
        return [*self.models.values(), *self.adapters.values()]

    def children_of(self, name: str | None) -> list[Model | Adapter]:
        return [each for each in self.everything() if each.declared.base == name]

    def merges_of(self, name: str) -> list[Model]:
        target = self.adapters.get(name)
        merges = [(model, model.merged) for model in self.models.values() if model.merged]
        own = target and (target.source, target.data)
        return [model for model, merged in merges if (merged.source, merged.data) == own]

    def lock_keys(self, without: str | None = None) -> set[str]:
        """The names and Hub revisions that the lock should keep."""
        kept = [each for each in self.everything() if each.name != without]
        merged = [each.merged for each in kept if isinstance(each, Model) and each.merged]
        refs = {each.source.ref for each in kept + merged if isinstance(each.source, HubSource)}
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
        roots = [model for model in models if not model.declared.base]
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

    def _adapter(self, name: str, file: Path, declared: AdapterDeclaration) -> Adapter:
        folder, root = self.folder / file.parent, self._base(declared.base).root
        template = declared.chat_template and template_text(declared.chat_template, folder)
        files = declared.train.files if declared.train else ()
        data = tuple(self.path(file, each.file) for each in files)
        source = data[0] if data else parse_source(declared.source or "", declared.revision, folder)
        behaviour = Behaviour.of(declared, (folder, self.folder))
        adapter = Adapter(name, file, declared, root, source, template, behaviour, data)
        return replace(adapter, with_images=self.models[root].options.images is not None)

    def _model(self, name: str, file: Path, declared: ModelDeclaration) -> Model:
        folder = self.folder / file.parent
        values = declared.model_dump(include=set(EngineOptions.model_fields), exclude_unset=True)
        if declared.chat_template:
            values["chat_template"] = template_text(declared.chat_template, folder)
        base = self._base(declared.base) if declared.base else None
        if base:
            if declared.trust_remote_code and not base.options.trust_remote_code:
                raise OkazuError(
                    f"a variant takes trust_remote_code from its base. Set it for {base.root}."
                )
            if declared.images and base.options.images is None:
                raise OkazuError(
                    f"its base has no key images. Add `images: true` for {base.root}, or `images: "
                    "false` if only this model is to read them."
                )
            inherited = base.options.model_dump(include=_INHERITED)
            if declared.merge:
                del inherited["chat_template"]  # The merge writes the right one into its files.
            values = inherited | values
        behaviour = Behaviour.of(declared, (folder, self.folder))
        if declared.merge and (adapter := self.adapter(declared.merge)):
            behaviour = behaviour.over(adapter.behaviour)
        behaviour = behaviour.over(base.behaviour) if base else behaviour
        start = (name, file, declared, EngineOptions(**values), behaviour)
        calibration = self.path(file, declared.calibration) if declared.calibration else None
        recipe = (declared.quantize, calibration)
        if declared.source or not base:
            source = parse_source(declared.source or "", declared.revision, folder)
            return Model(*start, base.root if base else name, name, source, *recipe)
        if declared.merge:
            merged = self._merged(name, file, declared, base)
            return Model(*start, name, name, base.source, *recipe, merged)
        recipe = recipe if declared.quantize else (base.quantize, base.calibration)
        return Model(*start, base.root, base.origin, base.source, *recipe)

    def _merged(self, name: str, file: Path, declared: ModelDeclaration, base: Model) -> Adapter:
        if base.name != base.root:
            raise OkazuError(
                f"an adapter cannot be merged into a variant. Instead, set base to {base.root}, "
                "and set quantize to make the result smaller."
            )
        adapter = self.adapter(declared.merge or "")
        if not adapter:
            own = AdapterDeclaration(
                base=base.name, source=declared.merge, revision=declared.revision
            )
            return self._adapter(f"{name}.lora", file, own)
        if adapter.root != base.root:
            raise OkazuError(f"{adapter.name} is an adapter of {adapter.root}. Set base to that.")
        if declared.revision:
            raise OkazuError(f"revision applies only to a source. Move it to {adapter.file}.")
        return adapter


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


def _bases_first(declared: Mapping[str, Declaration], files: Mapping[str, Path]) -> list[str]:
    """Each name after those that it is built on. One whose base is unknown comes last."""
    needs = {
        name: declared.keys()
        & {each.base or "", str(getattr(each, "merge", "") or "").lower().partition("@")[0]}
        for name, each in declared.items()
    }
    order = TopologicalSorter(needs)
    try:
        order.prepare()
    except CycleError as error:
        circle = error.args[1][::-1]
        raise OkazuError(
            f"{files[circle[0]]}: its bases go in a circle ({' > '.join(circle)}). "
            "Give one of them a source instead."
        ) from None
    names, strays = [], []
    while ready := sorted(order.get_ready()):
        for name in ready:
            base = declared[name].base
            if base and not isinstance(declared.get(base), ModelDeclaration):
                strays.append(name)
            else:
                names.append(name)
                order.done(name)
    return names + strays
