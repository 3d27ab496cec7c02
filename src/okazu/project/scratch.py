"""A project in OKAZU_HOME, for serving a Hub id or a folder that nobody has declared."""

from collections.abc import Sequence
from pathlib import Path

from okazu.catalog.project import Catalog, declaration_files
from okazu.catalog.sources import parse_source
from okazu.errors import OkazuError
from okazu.project.add import add_source
from okazu.project.init import write_project
from okazu.settings import Settings
from okazu.store.digests import digest_of


def names_sources(project: Path, words: Sequence[str]) -> bool:
    """Whether `okazu serve` was given sources, as against the names of declarations."""
    declared = declaration_files(project)
    sources = [
        word
        for word in words
        if word.lower().partition(":")[0].partition("@")[0] not in declared
        and (not declared or "/" in word or Path(word).exists())
    ]
    if sources and len(sources) < len(words):
        raise OkazuError(
            f"{sources[0]} is a source, but the others are declared names. "
            f"Run `okazu add {sources[0]}` first, or give sources only."
        )
    return bool(sources)


def scratch_project(texts: Sequence[str], settings: Settings) -> Catalog:
    """Each adapter must follow its base."""
    sources = [parse_source(text, None, Path.cwd()) for text in texts]
    folder = settings.home / "projects" / digest_of(list(map(repr, sources)))[:10]
    write_project(folder, examples=False)
    for text, source in zip(texts, sources, strict=True):
        catalog = Catalog.load(folder)
        if all(each.source != source for each in catalog.everything()):
            add_source(catalog, text, settings)
    return Catalog.load(folder)
