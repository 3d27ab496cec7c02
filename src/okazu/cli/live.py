"""Commands that change the adapters of a running server."""

import json
import tempfile
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from okazu.catalog.declarations import checked_name
from okazu.cli.client import Client, Refusal
from okazu.cli.options import (
    LOCAL_URL,
    allow_failed_option,
    json_option,
    print_json,
    print_table,
    server_option,
    settings_with,
    this_catalog,
    url_option,
)
from okazu.progress import note, warn
from okazu.settings import Settings, load_settings

if TYPE_CHECKING:
    from okazu.store.release import Release


@click.group()
def live() -> None:
    """Change the adapters of running servers.

    It changes the one at --url, with its OKAZU_ADMIN_KEY, or all that follow OKAZU_STORAGE.
    """


@live.command()
@click.argument("name")
@server_option
@allow_failed_option
def add(name: str, url: str | None, allow_failed: bool) -> None:
    """Prepare a declared adapter, and add or replace it with no failed request."""
    from okazu.project.promoting import note_declared

    settings = settings_with(allow_failed)
    note_declared(this_catalog(), name, settings)
    tell_servers(name.lower(), url or (None if settings.storage else LOCAL_URL), settings)


def tell_servers(name: str, url: str | None, settings: Settings) -> None:
    """Shared storage first, so that a server which follows it never returns to an older word."""
    from okazu.prepare.context import open_context
    from okazu.project.sharing import publish
    from okazu.project.shipping import for_servers

    catalog, bare, published = this_catalog(), name.partition("@")[0], None
    with open_context(catalog.folder, settings) as context:
        if settings.storage:
            published = publish(catalog, name, context).time
            click.echo(f"The servers that follow OKAZU_STORAGE take up {name} within seconds.")
            if context.storage and not context.storage.engines():
                note(
                    "No server has yet noted there that it follows this project. Unless yours may "
                    "only read there, check their OKAZU_STORAGE."
                )
        if url:
            client = Client(url, admin=True)
            engines = [
                (m["name"], m["engine"]) for m in client.call("GET", "admin/adapters")["models"]
            ]
            for releases in for_servers(catalog, name, engines, context).values():
                for model, release in releases.items():
                    _send(bare, release, {"model": model, "published": published}, client)
                    click.echo(f"{model}:{bare} now serves {release.stable.served.tag}.")


def _send(name: str, release: "Release", fields: dict[str, Any], client: Client) -> None:
    from okazu.store.archives import pack
    from okazu.store.entries import Store

    body, *canaries = versions = [
        each.model_dump(exclude={"weights", "served"}, exclude_none=True) | each.served.model_dump()
        for each in release.traffic
    ]
    for canary in canaries:
        canary["share"], body["canary"] = release.share, canary
    body |= fields | {"withheld": release.withheld}
    try:
        client.call("PUT", f"admin/adapters/{name}", json.dumps(body))
    except Refusal as error:
        if error.code != "entry_not_found":
            raise
        for version in versions:
            with tempfile.TemporaryFile() as archive:
                pack(Store.open().get(version["tag"]), archive)
                archive.seek(0)
                version |= client.call("POST", "admin/entries", archive)
        client.call("PUT", f"admin/adapters/{name}", json.dumps(body))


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
    """Show the served adapters with their canaries, and which of them are loaded."""
    listing = Client(url, admin=True).call("GET", "admin/adapters")
    adapters = listing["adapters"]
    if storage := listing.get("storage"):
        if not storage["up"]:
            warn("this server cannot read shared storage, so it follows nothing. See its log.")
        for name, cause in storage["unapplied"].items():
            warn(f"this server does not serve {name} as shared storage says: {cause}")
    if as_json:
        print_json(adapters)
    else:
        rows = [
            (
                a["name"],
                a["model"],
                v["version"],
                f"{100 * v['share']:.4g}%",
                v["verdict"],
                v["tag"],
                "yes" if v["loaded"] else "no",
            )
            for a in adapters
            for v in filter(None, (a, a["canary"]))
        ]
        print_table([("NAME", "MODEL", "VERSION", "SHARE", "EVIDENCE", "TAG", "LOADED"), *rows])
