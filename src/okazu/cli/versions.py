"""Commands for an adapter's versions: history, promote, rollback, dataset."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from okazu.cli.live import tell_servers
from okazu.cli.options import (
    allow_failed_option,
    engine_option,
    json_option,
    print_json,
    print_table,
    server_option,
    settings_with,
    this_catalog,
)
from okazu.cli.traffic import add_live, print_live
from okazu.errors import OkazuError
from okazu.settings import Settings, load_settings

if TYPE_CHECKING:
    from okazu.store.events import Traffic
    from okazu.store.history import History


def history_in(project: Path, name: str) -> "History":
    from okazu.store.entries import Store
    from okazu.store.histories import Histories

    return Histories(project, Store.open())[name]


def next_steps(project: Path, name: str) -> str:
    found = history_in(project, name)
    newest, served = found.label(found.newest), found.label(found.traffic.stable)
    if len(found.versions) < 2:
        return f"Next: okazu verify {name}"
    if served == newest:
        return f"The next start serves {newest}, unless you roll back. Next: okazu verify {name}"
    number = served.partition("@")[2]
    return f"{name} still serves version {number}. Next: okazu compare {name} {newest}"


@click.command()
@click.argument("name")
@click.option(
    "--url", envvar="OKAZU_URL", show_envvar=True, help="A server to get live figures from."
)
@json_option
def history(name: str, url: str | None, as_json: bool) -> None:
    """Show an adapter's versions, their scores, which are served, and its promotions.

    With OKAZU_STORAGE or --url, it also shows how they do on live requests.
    """
    from okazu.project.inventory import versions_of

    found, versions = versions_of(this_catalog(), name, settings := load_settings())
    if versions:
        add_live(found, versions, url, settings)
    if as_json:
        print_json(versions)
        return
    if not versions:
        click.echo(f"{found.name} has no version yet. Run `okazu prepare {found.name}`.")
        return
    rows = [
        (
            f"{found.name}@{each['number']}",
            f"{100 * each['served']:.4g}%"
            if each["served"]
            else ""
            if each["stored"]
            else "(not stored)",
            *(each["made"], each.get("source", "")),
            next(filter(None, map(each["recipe"].get, ("data", "content", "commit"))), "")[:8],
            each["verdict"],
            ", ".join(_score(*pair) for pair in each["scores"].items()),
        )
        for each in versions
    ]
    print_table([("VERSION", "SERVED", "MADE", "FROM", "DIGEST", "EVIDENCE", "SCORES"), *rows])
    for moment, what in found.promotions:
        when = f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M}" if moment > 1 else "earlier"
        failed = ", though it failed" if what.traffic.accepted else ""
        click.echo(f"{when}: {what.kind}, with {_shares(found, what.traffic)}{failed}")
    print_live(found.name, versions)


def _score(name: str, value: float) -> str:
    name = {"held_out": "held-out", "held_out_loss": "held-out loss"}.get(name, name)
    is_number = name.startswith(("held-out loss", "loss of ", "score of "))
    return f"{name} {value:.3f}" if is_number else f"{name} {value:.0%}"


def _shares(found: "History", traffic: "Traffic") -> str:
    return " and ".join(f"{found.label(id)} for {100 * s:.4g}%" for id, s in traffic.shares.items())


def _share(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        share = float(text.rstrip("% ")) / (100 if "%" in text else 1)
    except ValueError:
        share = 0
    if not 0 < share <= 1 or text.strip() == "1":
        raise click.BadParameter("give a part of the requests above 0, such as 10%.")
    return None if share == 1 else share


@click.command()
@click.argument("name", metavar="NAME[@VERSION]")
@click.option(
    "--share", callback=_share, help="Give it only this part of the requests, such as 10%."
)
@allow_failed_option
@server_option
@engine_option
def promote(name: str, share: float | None, url: str | None, allow_failed: bool) -> None:
    """Choose the version that an adapter's name serves. By default, it is the newest.

    One that `compare` found worse needs --allow-failed too. With --url or OKAZU_STORAGE, running
    servers follow.
    """
    from okazu.project import promoting

    settings = settings_with(allow_failed)
    _announce(promoting.promote(this_catalog(), name, share, settings), url, settings)


@click.command()
@click.argument("name")
@allow_failed_option
@server_option
@engine_option
def rollback(name: str, url: str | None, allow_failed: bool) -> None:
    """Undo an adapter's last promotion, or end its canary.

    With --url or OKAZU_STORAGE, running servers follow.
    """
    from okazu.project import promoting

    settings = settings_with(allow_failed)
    with promoting.rolling_back(this_catalog(), name, settings) as found:
        _announce(found, url, settings)


def _announce(found: "History", url: str | None, settings: Settings) -> None:
    click.echo(f"{found.name} now serves {_shares(found, found.traffic)} of its requests.")
    if not url and not settings.storage:
        click.echo("A running server follows at its next start, or with --url or OKAZU_STORAGE.")
        return
    try:
        tell_servers(found.name, url, settings)
    except OkazuError as error:
        raise OkazuError(
            f"The project has the change, but the servers do not: {error} Then run the same "
            "command again."
        ) from None


@click.command()
@click.argument("name")
@click.argument("file", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--reviewed", is_flag=True, help="Take only what was corrected or marked good.")
@click.option(
    "--key",
    "keys",
    metavar="KEY",
    multiple=True,
    help="Whose requests to take: a key's name, its position in OKAZU_API_KEY, or - for no key.",
)
def dataset(name: str, file: Path, reviewed: bool, keys: tuple[str, ...]) -> None:
    """Write an adapter's captured and corrected requests as training records.

    It reads OKAZU_CAPTURE. OUT is a new .jsonl file, which only you can read, and git ignores.
    """
    from okazu.project.datasets import write_dataset

    counts = write_dataset(name, file, keys, load_settings(), reviewed=reviewed)
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
    click.echo(f"Wrote {counts.total()} record(s) to {file}: {kinds}.")
