"""Commands for where the weights are kept: push, pull, prune."""

import sys

import click

from okazu.cli.options import json_option, print_json, print_table, this_catalog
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

    It keeps what a project, a Bento or a running server uses.
    """
    from okazu.project import pruning

    fates = pruning.plan_pruning(this_catalog())
    size = size_text(sum(each.size for each in fates if each.action != "keep"))
    if as_json:
        print_json(
            [
                {"tag": f.entry.tag, "size": f.size, "action": f.action, "reason": f.reason}
                for f in fates
            ]
        )
    else:
        rows = [(f.entry.tag, size_text(f.size), _ACTIONS[f.action], f.reason) for f in fates]
        print_table([("ENTRY", "SIZE", "ACTION", "REASON"), *rows])
    if not dry_run:
        if not yes and sys.stdin.isatty() and any(each.action != "keep" for each in fates):
            click.confirm(f"Free {size}?", abort=True, err=True)
        pruning.prune(fates)
    click.echo(f"This would free {size}." if dry_run else f"Freed {size}.", err=as_json)
