"""Declare and prepare a model, variant or adapter in one go."""

import json
import os
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from okazu.catalog.declarations import AdapterDeclaration, ModelDeclaration, checked_name, name_from
from okazu.catalog.project import Adapter, Catalog, Declaration, declaration_files
from okazu.catalog.sources import HubSource, Source, is_gguf, parse_source
from okazu.catalog.yaml_file import parse_declaration, validated, with_keys
from okazu.errors import OkazuError, about, did_you_mean
from okazu.prepare.context import Context, open_context
from okazu.prepare.data import known_columns
from okazu.prepare.encoders import FAMILIES, UnknownProcessor
from okazu.prepare.engine_choice import merge_offer
from okazu.prepare.inputs import examples_of
from okazu.prepare.pipeline import prepare_with
from okazu.prepare.sources.gguf_file import GgufFile
from okazu.prepare.sources.listing import (
    Listing,
    adapter_files,
    has_adapter,
    is_beside_its_base,
    is_peft,
    processor_files,
)
from okazu.prepare.trainers import reach_of
from okazu.progress import note, warn
from okazu.project.labelling import without_head
from okazu.records.columns import USUAL, Columns
from okazu.records.files import existing_file
from okazu.records.reading import columns_in, read_records
from okazu.settings import Settings
from okazu.store.documents import write_atomically
from okazu.store.entries import Store
from okazu.store.lock import Lock


def add_source(
    catalog: Catalog,
    text: str,
    settings: Settings,
    *,
    name: str | None = None,
    base: str | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    calibration: Path | None = None,
    trust_remote_code: bool = False,
    examples: Path | None = None,
    update: bool = False,
) -> Path:
    """Decide what the source is, have `prepare` make it, and return its new declaration."""
    values: dict[str, object] = {"revision": revision, "quantize": quantize}
    old = None
    if update:
        if not name or not (old := catalog.adapters.get(name.lower())):
            known = did_you_mean(name or "", catalog.adapters)
            raise OkazuError(f"--update needs --name, with a declared adapter's name. {known}")
        base = base or old.declared.base
    if calibration:
        values["calibration"] = spelling(
            calibration.resolve(), catalog.folder, "models", calibration
        )
    with open_context(catalog.folder, settings) as context:
        if text.lower() in catalog.models:
            if not quantize or base:
                raise OkazuError(
                    f"{text} is already declared. For a variant of it, give --quantize."
                )
            kind, stem, values = "models", text, {"base": text.lower(), **values}
        else:
            source = parse_source(text, revision, Path.cwd())
            stem = Path(str(source)).name.lower().removesuffix(".gguf")
            with about(text):
                listing = context.listing(source)
            if is_beside_its_base(listing.names) and not catalog.models:
                given = {
                    "source": spelling(source, catalog.folder, "models", text),
                    "default": True,
                }
                given |= {"revision": revision, "trust_remote_code": trust_remote_code}
                given["images"] = _reads_images(listing)
                file = declare(
                    catalog, "models", name_from(f"{(name or stem)[:51]}-base"), given, context
                )
                note(f"The source holds an adapter and its base. The base is now {file}.")
                catalog = Catalog.load(catalog.folder)
            with about(text):
                kind, base = _kind_and_base(catalog, source, listing, base, bool(quantize))
                if kind == "adapters" and quantize:
                    raise OkazuError("an adapter is not quantized. Leave out --quantize.")
                if kind == "adapters" and (cause := reach_of(listing).merge_only):
                    raise OkazuError(f"{cause}. {merge_offer(shlex.quote(text), base or '')}")
            values = {
                "base": base,
                "source": spelling(source, catalog.folder, kind, text),
                **values,
            }
            if isinstance(source, HubSource):
                values["revision"] = source.revision
            values["default"] = not catalog.models
            with about(text):
                values["images"] = kind == "models" and not base and _reads_images(listing)
        values["trust_remote_code"] = trust_remote_code
        name = name or name_from(f"{stem}-{quantize}" if quantize else stem)
        if kind == "models" and (update or examples):
            raise OkazuError(f"{text} is a model. --update and --examples are for adapters.")
        values |= examples_section(catalog, examples, old)
        if old:
            return _updated(catalog, old, values, context)
        try:
            return _declared(catalog, kind, name, values, context)
        except OkazuError as error:  # Its file has not been written.
            message = str(error).removeprefix(f"{kind}/{name.lower()}.yaml")
            raise error if message == str(error) else OkazuError(text + message) from None


def _declared(
    catalog: Catalog, kind: str, name: str, values: dict[str, object], context: Context
) -> Path:
    try:
        return declare(catalog, kind, name, values, context)
    except OkazuError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, UnknownProcessor):
            cause = cause.__cause__
        if not cause:
            raise
        note(f"{name} is declared for text alone: {cause}")
        return declare(catalog, kind, name, values | {"images": False}, context)


def _reads_images(listing: Listing) -> bool:
    if "config.json" not in listing.names or not processor_files(listing.names):
        return False
    with tempfile.TemporaryDirectory() as folder:
        listing.place(["config.json"], Path(folder))
        with suppress(ValueError, LookupError, TypeError):  # The import says what is wrong.
            config = json.loads(Path(folder, "config.json").read_bytes())
            if config["architectures"][0] in FAMILIES:
                return True
            if config["vision_config"]:
                note("okazu does not know this family's image encoder, and serves only its text.")
    return False


def _updated(
    catalog: Catalog, old: Adapter, values: Mapping[str, object], context: Context
) -> Path:
    """What `okazu train` has declared for the earlier weights does not hold for these."""
    gone = ["train", *without_head(old), *["labels"] * bool(old.declared.labels)]
    gone = gone if old.declared.train else []
    file = redeclare(catalog, old, {**values, **dict.fromkeys(gone)}, context)
    if recipe := old.declared.model_dump(mode="json", include=set(gone), exclude_unset=True):
        text = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True).strip()
        warn(f"{file} has a source now. To train it as before, put this back:\n{text}")
    return file


def _kind_and_base(
    catalog: Catalog, source: Source, listing: Listing, base: str | None, is_quantized: bool
) -> tuple[str, str | None]:
    if not is_peft(listing.names) and has_adapter(listing.names):
        as_adapter = bool(catalog.models) and not is_quantized
        note(
            "The source holds both an adapter and whole weights. "
            + (
                "Taking the adapter. For the weights, write a file in models/ with this source."
                if as_adapter
                else "Taking the weights. For the adapter, add its base model first."
            )
        )
        if as_adapter:
            return "adapters", base or likely_base(catalog, listing)
    if is_beside_its_base(listing.names) or _is_adapter(source, listing, base):
        return "adapters", base or likely_base(catalog, listing)
    return "models", base


def declare(
    catalog: Catalog, kind: str, name: str, values: Mapping[str, object], context: Context
) -> Path:
    """Prepare, then write the file in the folder `kind`. A failure leaves the project as it was."""
    name, values = checked_name(name), {key: value for key, value in values.items() if value}
    if name in catalog.lock_keys():
        more = ", or give --update for its next version" * (name in catalog.adapters)
        raise OkazuError(f"{catalog.get(name).file} already exists. Choose another --name{more}.")
    file = Path(kind, f"{name}.yaml")
    declared: Declaration
    if kind == "models":
        declared = validated(values, ModelDeclaration)
    else:
        declared = validated(values, AdapterDeclaration)
    (catalog.folder / kind).mkdir(exist_ok=True)

    def write() -> None:
        if name in declaration_files(catalog.folder):
            raise OkazuError(f"Another command has just declared {name}. Choose another --name.")
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        write_atomically(catalog.folder / file, text)

    prepare_named(catalog.with_declaration(name, file, declared), name, context, write)
    return file


def redeclare(
    catalog: Catalog, adapter: Adapter, values: Mapping[str, object], context: Context
) -> Path:
    """Prepare, then change these keys in its file. Its other lines and its comments stay."""
    path = catalog.folder / adapter.file

    def changed() -> bytes:
        content = path.read_bytes()
        before = parse_declaration(content, AdapterDeclaration).model_dump(
            mode="json", exclude_unset=True
        )
        changes = {k: v or None for k, v in values.items() if (v or None) != before.get(k)}
        return with_keys(content, changes).encode() if changes else content

    def write() -> None:  # From the file as it is by then
        if (content := changed()) != path.read_bytes():
            write_atomically(path, content.decode())

    declared = parse_declaration(changed(), AdapterDeclaration)
    catalog = catalog.with_declaration(adapter.name, adapter.file, declared)
    prepare_named(catalog, adapter.name, context, write)
    return adapter.file


def prepare_named(
    catalog: Catalog, name: str, context: Context, declare: Callable[[], None] = lambda: None
) -> Lock:
    """For an adapter, that is its base and each of that base's prepared variants."""
    models = catalog.select([name])
    if adapter := catalog.adapters.get(name):
        context.adding = name
        lineage = (model for model in catalog.models.values() if model.root == adapter.root)
        models = [model for model in lineage if model.name in context.lock.models] or models
    return prepare_with(catalog, models, context, declare)


def examples_section(
    catalog: Catalog,
    file: Path | None,
    old: Adapter | None,
    trained: Sequence[Columns] = (),
    named: Sequence[Columns] = (),
    images: bool = False,
) -> dict[str, object]:
    """The examples get their columns declared, unless the data that is `trained` on has those."""
    kept = old.declared.verify.model_dump(exclude_unset=True) if old else {}
    if file:
        path = existing_file(file.expanduser().resolve())
        changes: dict[str, object] = {"examples": spelling(path, catalog.folder, "adapters", file)}
    elif old and (declared := examples_of(catalog, old)):
        path, changes = declared, {}
    else:
        return {}
    own = columns_in(path, [*named, *trained, *(known_columns(old) if old else ())], images=images)
    if file and trained:
        read_records(path, own, quiet=True, images=images)
    if own not in (*trained, USUAL):
        changes |= {"prompt_column": own.prompt, "answer_column": own.answer}
    return (
        {"verify": {k: v for k, v in (kept | changes).items() if v is not None}} if changes else {}
    )


def _is_adapter(source: Source, listing: Listing, base: str | None) -> bool:
    if not is_gguf(source):
        return is_peft(listing.names)
    # A file on the Hub is not downloaded only to see what it is.
    return GgufFile(source).is_adapter if isinstance(source, Path) else bool(base)


def likely_base(catalog: Catalog, listing: Listing | None) -> str:
    store, locked = Store.open(), Lock.of(catalog.folder).models
    poolers = {
        name for name, m in locked.items() if (e := store.find(m.weights)) and e.model.pooler
    }
    roots = [m for m in catalog.models.values() if not m.declared.base and m.name not in poolers]
    if (
        len(roots) > 1
        and listing
        and any(is_so(listing.names) for is_so in (is_peft, has_adapter, is_beside_its_base))
    ):
        with tempfile.TemporaryDirectory() as folder:
            listing.place(adapter_files(listing.names)[:1], Path(folder))
            config = next(Path(folder).iterdir()).read_bytes().decode("utf-8-sig", "replace")
        roots = [model for model in roots if json.dumps(str(model.source)) in config]
    if len(roots) != 1:
        choices = ", ".join(catalog.models) or "add that model first"
        raise OkazuError(f"give --base, the adapter's base model ({choices}).")
    return roots[0].name


def spelling(source: Source, project: Path, kind: str, typed: str | Path) -> str:
    """A path that is inside the project, or was typed as relative, moves with the project."""
    is_relative = not Path(typed).expanduser().is_absolute()
    if isinstance(source, Path) and (is_relative or source.is_relative_to(project)):
        linked = Path(os.path.normpath(Path.cwd() / typed))  # With its links kept
        path = linked if is_relative and linked.resolve() == source else source
        relative = os.path.relpath(path, project / kind)
        return relative if relative.startswith("..") else f"./{relative}"
    return str(source)
