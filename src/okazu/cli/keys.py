"""Commands for a server that several teams share: keys, usage."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import click

from okazu.cli.client import Client, Refusal
from okazu.cli.options import json_option, print_json, print_table, this_catalog, url_option
from okazu.errors import OkazuError, did_you_mean
from okazu.progress import note, warn
from okazu.settings import load_settings


def _file() -> Path:
    if file := load_settings().keys_file:
        return file
    raise OkazuError("Set OKAZU_KEYS_FILE, here and for the server, to the file for the keys.")


@click.group()
def keys() -> None:
    """Manage the named keys in OKAZU_KEYS_FILE. A running server follows within a second."""


@keys.command()
@click.argument("name")
@click.option(
    "--models",
    metavar="A,B",
    multiple=True,
    help="The only models and adapters that it may use. A model does not include its adapters.",
)
@click.option("--rate", help="Its own rate limit, such as 60/minute.")
def add(name: str, models: tuple[str, ...], rate: str | None) -> None:
    """Make a key, and print it. It is shown only this once."""
    from okazu.store.keys import add_key

    names = " ".join(models).lower().replace(",", " ").split()
    if models and (not names or any("@" in each for each in names)):
        raise OkazuError("--models takes names without versions, such as --models support,cron.")
    declared = [each.name for each in this_catalog().everything()] if names else []
    for part in (part for each in names for part in each.split(":")):
        if declared and part not in declared:
            warn(f"this project declares no {part}. {did_you_mean(part, declared)}")
    click.echo(add_key(_file(), name.lower(), names if models else None, rate))
    note(f"Added {name.lower()} to {_file()}. The key cannot be shown again.")


@keys.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Show each key's name and limits."""
    from okazu.store.keys import Keys

    found = Keys.of(_file()).okazu_keys.items()
    if as_json:
        print_json([{"name": name, **key.model_dump(exclude={"sha256"})} for name, key in found])
    else:
        rows = [(name, ",".join(k.models or ["all"]), k.rate or "", k.added) for name, k in found]
        print_table([("NAME", "MODELS", "RATE", "ADDED"), *rows])


@keys.command()
@click.argument("name")
def revoke(name: str) -> None:
    """Delete a key."""
    from okazu.store.keys import revoke_key

    revoke_key(_file(), name.lower())
    click.echo(f"Revoked {name.lower()}.")


@click.command()
@url_option
@json_option
def usage(url: str, as_json: bool) -> None:
    """Show a running server's requests and tokens, by key and adapter.

    With shared storage, they are those of all replicas in the last 30 days. It sends
    OKAZU_API_KEY, if that is set. A limited key sees only its own.
    """
    from okazu.store.reports import COUNTS

    client = Client(url)
    try:
        rows = _usage_in_storage(client)
    except Refusal as refusal:
        is_of_storage = refusal.code in ("storage_is_off", "storage_error")
        rows = _usage_in_metrics(client, str(refusal) if is_of_storage else "")
    if as_json:
        print_json(rows)
    else:
        head = ("key", "model", "adapter", *COUNTS)
        titles = [name.upper().replace("_", " ") for name in head]
        print_table([titles, *([row[name] for name in head] for row in rows)])


def _usage_in_storage(client: Client) -> Any:
    found = client.call("GET", "v1/usage")
    note(
        f"These are the counts of all replicas that share the storage, since {found['since']} "
        "(UTC). The last few seconds may be missing."
    )
    if count := found["unreadable_reports"]:
        warn(f"{count} report(s) in shared storage are damaged or too new, and are left out.")
    return found["data"]


def _usage_in_metrics(client: Client, reason: str) -> Any:
    from prometheus_client.parser import text_string_to_metric_families

    from okazu.store.reports import usage_rows

    used: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    is_cluster = False
    for family in text_string_to_metric_families(client.text("metrics")):
        for sample in family.samples if family.name.startswith("okazu_") else ():
            at, count = sample.labels, family.name.removeprefix("okazu_key_")
            is_cluster = is_cluster or "replica" in at
            if count != family.name:
                used[at["key"], at["model"], at["adapter"]][count] += int(sample.value)
    if is_cluster:
        note("These are the counts of the replicas that run now, each since its start.")
    else:
        note(f"These are the counts of one replica alone, since its start. {reason}".strip())
    return usage_rows(used)
