"""Commands that change the adapters of a running server."""

import json
import tempfile
from urllib.parse import quote

import click

from okazu.catalog.declarations import checked_name
from okazu.cli.client import Client, Refusal
from okazu.cli.options import (
    LOCAL_URL,
    json_option,
    print_json,
    print_table,
    server_option,
    setting_flag,
    this_catalog,
    url_option,
)
from okazu.settings import load_settings


@click.group()
def live() -> None:
    """Change the adapters of running servers.

    It changes the one at --url, with its OKAZU_ADMIN_KEY, or all that follow OKAZU_STORAGE.
    """


@live.command()
@click.argument("name")
@server_option
@setting_flag("--allow-failed", "Send it even if it failed `okazu verify`.")
def add(name: str, url: str | None) -> None:
    """Prepare a declared adapter, and add or replace it with no failed request."""
    tell_servers(name.lower(), url or (None if load_settings().storage else LOCAL_URL))


def tell_servers(name: str, url: str | None) -> None:
    """Shared storage first, so that a server which follows it never returns to an older word."""
    from okazu.project.sharing import publish

    if load_settings().storage:
        publish(this_catalog(), name, load_settings())
        click.echo(f"The servers that follow OKAZU_STORAGE take up {name} within seconds.")
    if url:
        _send(name, Client(url, admin=True))


def _send(name: str, client: Client) -> None:
    from okazu.project.shipping import for_servers
    from okazu.store.archives import pack
    from okazu.store.entries import Store

    engines = [(m["name"], m["engine"]) for m in client.call("GET", "admin/adapters")["models"]]
    bare, sent = name.partition("@")[0], {"share", "chat_template", "behaviour"}
    for offer in for_servers(this_catalog(), name, engines, load_settings()):
        body, *canaries = versions = [
            each.model_dump(include=sent, exclude_none=True)
            | {"tag": each.served, "number": each.number}
            for each in offer.adapter.versions
        ]
        body |= {"model": offer.model, "canary": next(iter(canaries), None)}
        try:
            client.call("PUT", f"admin/adapters/{bare}", json.dumps(body))
        except Refusal as error:
            if error.code != "entry_not_found":
                raise
            for version in versions:
                with tempfile.TemporaryFile() as archive:
                    pack(Store.open().get(str(version["tag"])), archive)
                    archive.seek(0)
                    version |= client.call("POST", "admin/entries", archive)
            client.call("PUT", f"admin/adapters/{bare}", json.dumps(body))
        click.echo(f"{offer.model}:{bare} now serves {offer.adapter.served}.")


@live.command()
@click.argument("name")
@server_option
def remove(name: str, url: str | None) -> None:
    """Stop serving an adapter. Its declaration stays."""
    from okazu.project.sharing import withdraw

    if url or not load_settings().storage:
        route = f"admin/adapters/{quote(name, safe='')}"
        models = Client(url or LOCAL_URL, admin=True).call("DELETE", route)["models"]
    else:
        models = withdraw(this_catalog(), checked_name(name), load_settings())
    click.echo(f"{name.lower()} is no longer served on {', '.join(models)}.")


@live.command("list")
@url_option
@json_option
def list_(url: str, as_json: bool) -> None:
    """Show the served adapters, and which of them are loaded."""
    adapters = Client(url, admin=True).call("GET", "admin/adapters")["adapters"]
    if as_json:
        print_json(adapters)
    else:
        rows = [(a["name"], a["model"], a["tag"], "yes" if a["loaded"] else "no") for a in adapters]
        print_table([("NAME", "MODEL", "TAG", "LOADED"), *rows])
