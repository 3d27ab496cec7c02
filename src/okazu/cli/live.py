"""Commands that change the adapters of a running server."""

import json
import tempfile
from urllib.parse import quote

import click

from okazu.cli.client import Client, Refusal
from okazu.cli.options import (
    json_option,
    print_json,
    print_table,
    setting_flag,
    this_catalog,
    url_option,
)
from okazu.settings import load_settings


@click.group()
def live() -> None:
    """Change a running server's adapters. It needs the server's OKAZU_ADMIN_KEY."""


@live.command()
@click.argument("name")
@url_option
@setting_flag("--allow-failed", "Send it even if it failed `okazu verify`.")
def add(name: str, url: str) -> None:
    """Prepare a declared adapter, and add or replace it with no failed request."""
    from okazu.project.shipping import for_server
    from okazu.store.archives import pack
    from okazu.store.entries import Store

    client, name = Client(url, admin=True), name.lower()
    engines = {
        each["name"]: each["engine"] for each in client.call("GET", "admin/adapters")["models"]
    }
    for model, locked in for_server(this_catalog(), name, engines, load_settings()).items():
        body = locked.model_dump(include={"chat_template", "behaviour"}, exclude_none=True)
        body |= {"model": model, "tag": locked.served}
        try:
            client.call("PUT", f"admin/adapters/{name}", json.dumps(body))
        except Refusal as error:
            if error.code != "entry_not_found":
                raise
            with tempfile.TemporaryFile() as archive:
                pack(Store.open().get(locked.served), archive)
                archive.seek(0)
                body |= client.call("POST", "admin/entries", archive)
            client.call("PUT", f"admin/adapters/{name}", json.dumps(body))
        click.echo(f"{model}:{name} now serves {locked.served}.")


@live.command()
@click.argument("name")
@url_option
def remove(name: str, url: str) -> None:
    """Stop serving an adapter. Its declaration stays."""
    reply = Client(url, admin=True).call("DELETE", f"admin/adapters/{quote(name, safe='')}")
    click.echo(f"{reply['name']} is no longer served on {', '.join(reply['models'])}.")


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
