"""Commands that report on a project: list, show."""

from typing import TYPE_CHECKING

import click

from okazu.cli.options import json_option, print_json, print_table, this_catalog
from okazu.progress import size_text

if TYPE_CHECKING:
    from okazu.prepare.inventory import Item


@click.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Show each model with its variants and adapters."""
    from okazu.prepare.inventory import inventory

    items = inventory(this_catalog())
    if as_json:
        print_json([_summary(item) for item in items])
    elif items:
        print_table([("NAME", "KIND", "WEIGHTS", "SIZE", "ENGINE", "TAG"), *map(_row, items)])
    else:
        click.echo(
            "Nothing is declared here. Run `okazu init`, or `okazu add SOURCE` in a project."
        )


@click.command()
@click.argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Show one declaration and its store entries."""
    from okazu.prepare.inventory import inventory

    catalog = this_catalog()
    declaration = catalog.get(name)
    item = next(each for each in inventory(catalog) if each.declaration is declaration)
    declared = declaration.declared.model_dump(exclude_unset=True)
    if as_json:
        entries = [{"tag": e.tag, "path": e.path, **e.manifest.model_dump()} for e in item.entries]
        print_json(_summary(item) | {"declared": declared, "entries": entries})
        return
    click.echo(f"{declaration.name}: {item.kind} declared in {declaration.file}")
    print_table((f"  {key}", str(value).partition("\n")[0]) for key, value in declared.items())
    if not item.entries:
        click.echo(f"\nIt is not prepared yet. Run `okazu prepare {declaration.name}`.")
    for entry in item.entries:
        manifest = entry.manifest
        facts = {"size": size_text(entry.size), "parent": manifest.parent, "path": entry.path}
        for part in filter(None, (manifest.origin, manifest.model, manifest.adapter)):
            facts |= part.model_dump(exclude={"chat_template"})
        click.echo(f"\n{entry.tag}")
        print_table((f"  {key}", value) for key, value in facts.items() if value)


def _summary(item: "Item") -> dict[str, object]:
    return {
        "name": item.declaration.name,
        "kind": item.kind,
        "base": item.declaration.declared.base,
        "file": item.declaration.file,
        "weights": item.weights,
        "engine": item.engine,
        "size": item.entries[0].size if item.entries else None,
        "tag": item.entries[0].tag if item.entries else None,
    }


def _row(item: "Item") -> tuple[str, ...]:
    name = "  " * item.depth + item.declaration.name
    if not item.entries:
        return name, item.kind, "", "", "", "(not prepared)"
    entry = item.entries[0]
    return name, item.kind, item.weights or "", size_text(entry.size), item.engine or "", entry.tag
