"""Commands for where the weights are kept: push, pull, prune."""

import click

from okazu.cli.options import is_interactive, json_option, print_json, print_table, this_catalog
from okazu.progress import size_text
from okazu.settings import load_settings

_ACTIONS = {"keep": "keep", "delete": "delete", "hollow": "free its weights"}


@click.command()
def push() -> None:
    """Copy the lock's entries to OKAZU_STORAGE, for a teammate or CI to pull."""
    from okazu.project import sharing

    entries = sharing.push(this_catalog(), load_settings())
    size = size_text(sum(each.size for each in entries))
    click.echo(f"Shared storage has all {len(entries)} entries ({size}). Next: commit okazu.lock.")


@click.command()
def pull() -> None:
    """Fetch the lock's entries from OKAZU_STORAGE, and check every file."""
    from okazu.project import sharing

    entries = sharing.pull(this_catalog(), load_settings())
    click.echo(f"Pulled {len(entries)} entries ({size_text(sum(each.size for each in entries))}).")


@click.command()
@click.option("--dry-run", is_flag=True, help="Only show what would be freed.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@json_option
def prune(dry_run: bool, yes: bool, as_json: bool) -> None:
    """Show what takes room in the store, and free what nothing needs.

    It keeps what a project, a Bento or a running server uses, and all that cannot be had again.
    """
    from okazu.prepare.context import open_context
    from okazu.project import disposal

    with open_context((catalog := this_catalog()).folder, load_settings()) as context:
        found = disposal.plan_pruning(catalog, context)
        rows = [(each.entry.tag, each.size, each.action, each.reason) for each in found]
        if as_json:
            print_json(
                [dict(zip(("tag", "size", "action", "reason"), r, strict=True)) for r in rows]
            )
        else:
            shown = [(tag, size_text(n), _ACTIONS[action], why) for tag, n, action, why in rows]
            print_table([("ENTRY", "SIZE", "ACTION", "REASON"), *shown])
        sizes = {each.entry.path: each.size for each in found if each.action != "keep"}
        if not dry_run:
            if not yes and is_interactive() and sizes:
                click.confirm(f"Free {size_text(sum(sizes.values()))}?", abort=True, err=True)
            sizes = {
                d.entry.path: sizes[d.entry.path] for d in disposal.prune(catalog, found, context)
            }
    size = size_text(sum(sizes.values()))
    click.echo(f"This would free {size}." if dry_run else f"Freed {size}.", err=as_json)
