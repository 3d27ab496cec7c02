"""Which key goes to a URL that may be anyone's server."""

import os

import click
import httpx

from okazu.cli.options import LOCAL_URL
from okazu.errors import OkazuError
from okazu.remote import LOOPBACK, Remote
from okazu.settings import load_settings

KEY_FIX = (
    "OKAZU_API_KEY goes only to OKAZU_URL and to this machine's port 3000. For another server, "
    "give --key-env with the name of the variable that holds its key."
)

key_option = click.option(
    "--key-env",
    metavar="VARIABLE",
    help="The variable that holds the server's key. Default: OKAZU_API_KEY, but only for "
    "OKAZU_URL and this machine's port 3000.",
)


def key_for(url: str, variable: str | None) -> str | None:
    if variable:
        if not (keys := os.environ.get(variable, "").replace(",", " ").split()):
            # The message leaves the name out, since it may be the key itself.
            raise OkazuError(
                "--key-env names a variable that is empty or not set. Export the key, and give "
                "the variable's name, without a $."
            )
        return keys[0]
    homes = (LOCAL_URL, os.environ.get("OKAZU_URL") or LOCAL_URL)
    is_home = _server(url) in {_server(home) for home in homes} - {None}
    return next(iter(load_settings().api_key), None) if is_home else None


def remote(url: str, variable: str | None, at_once: int = 8) -> Remote:
    return Remote(url, key_for(url, variable), KEY_FIX, at_once)


def _server(url: str) -> tuple[object, ...] | None:
    """The path counts, since one gateway may stand before several servers."""
    try:
        parts = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        return None
    host = LOOPBACK[0] if parts.host in LOOPBACK else parts.host
    return parts.scheme, host, parts.port, parts.path.rstrip("/").removesuffix("/v1")
