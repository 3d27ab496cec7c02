"""Commands that report on a project: list, show."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from okazu.cli.options import chart_option, json_option, print_json, print_table, this_catalog
from okazu.cli.verify import evidence_json, print_evidence, verdict
from okazu.progress import size_text
from okazu.settings import load_settings

if TYPE_CHECKING:
    from okazu.project.inventory import Item
    from okazu.store.evidence import Run


@click.command("list")
@chart_option
@json_option
def list_(chart: Path | None, as_json: bool) -> None:
    """Show each model with its variants, adapters and evidence."""
    from okazu.project.chart import draw_chart
    from okazu.project.inventory import inventory

    items = inventory(this_catalog(), load_settings())
    if chart:
        draw_chart(this_catalog(), chart, load_settings())
    if as_json:
        print_json([_summary(item) for item in items])
    elif items:
        head = ("NAME", "KIND", "WEIGHTS", "SIZE", "ENGINE", "EVIDENCE")
        print_table([head, *map(_row, items)])
    else:
        click.echo(
            "Nothing is declared here. Run `okazu init`, or `okazu add SOURCE` in a project."
        )


@click.command()
@click.argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Show one declaration with its store entries and evidence."""
    from okazu.project.inventory import item_named

    item = item_named(this_catalog(), name, load_settings())
    declaration = item.declaration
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
            facts |= part.model_dump(exclude={"chat_template", "tool_template"})
        click.echo(f"\n{entry.tag}")
        print_table((f"  {key}", value) for key, value in facts.items() if value)
    for found in item.evidence:
        print_evidence(found)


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
        "version": served.number
        if (served := item.history.versions.get(item.history.traffic.stable))
        else None,
        "out_of_date": item.is_outdated,
        "evidence": [evidence_json(found) for found in item.evidence],
    }


def _row(item: "Item") -> tuple[str, ...]:
    name = "  " * item.depth + item.declaration.name
    if not item.entries:
        return name, item.kind, "", "", "", "(not prepared)"
    size = size_text(item.entries[0].size)
    evidence = "; ".join(map(_brief, item.evidence)) or "(not verified)"
    history, stable = item.history, item.history.traffic.stable
    if history.failures(stable or item.entries[0].identity) and "FAILED" not in evidence:
        evidence += "; it FAILED earlier or elsewhere, and has not passed since"
    if len(history.versions) > 1:
        name += f"@{history.versions[stable].number}"
        if stable != history.newest:
            evidence += f"; the newest version is {history.versions[history.newest].number}"
    if item.is_outdated:
        evidence += "; out of date: its data or declaration has changed"
    return name, item.kind, item.weights or "", size, item.engine or "", evidence


def _brief(found: "Run") -> str:
    evidence, figures = found.evidence, found.evidence.figures
    words = f"{evidence.model} " * bool(evidence.adapter) + verdict(found)
    if "pass_rate" in figures:
        return f"{words} ({figures['pass_rate']:.0%} of examples)"
    return f"{words} (KL {figures['kl']:.4f})" if "kl" in figures else words
