"""Whom a server with no key answers: programs on its own machine, and pages that it was told of."""

import ipaddress
import os
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import Scope

from okazu.generation import RequestError
from okazu.settings import Settings

_FORWARDED = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_FIX = (
    "Start it with OKAZU_API_KEY and send that key, or with OKAZU_ALLOW_ANONYMOUS=1 to answer "
    "everyone."
)


def is_local_only(settings: Settings) -> bool:
    """BentoCloud checks its own tokens in front of the server. BentoML knows it by this name."""
    is_gated = bool(os.environ.get("BENTOCLOUD_DEPLOYMENT_URL"))
    return not (settings.has_keys or settings.allow_anonymous or is_gated)


def check_local(scope: Scope, is_allowed_origin: Callable[[str], bool]) -> None:
    headers = Headers(scope=scope)
    # Such a header can only count against a caller: uvicorn may have taken `client` from it.
    if not _is_from_here(scope) or any(name in headers for name in _FORWARDED):
        raise RequestError(
            f"This server has no API key, so it answers no other machine and no proxy. {_FIX}",
            status=401,
            code="local_only",
        )
    host = headers.get("host", "localhost").lower()
    if not _names_this_machine(host):  # A page can point its own name at 127.0.0.1.
        raise RequestError(
            f"This server has no API key, so it answers as localhost, and not as {host[:100]!a}. "
            f"{_FIX}",
            status=403,
            code="local_only",
        )
    origin = headers.get("origin")
    if origin not in (None, f"http://{host}", f"https://{host}") and not is_allowed_origin(origin):
        raise RequestError(
            f"This server has no API key, so it answers no page from {origin[:100]!a}. Add that "
            "origin to OKAZU_CORS_ORIGINS.",
            status=403,
            code="local_only",
        )


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_from_here(scope: Scope) -> bool:
    """A Unix socket has no port. Over TCP, a client that has hung up may have no address."""
    if client := scope.get("client"):
        return is_loopback(client[0])
    server = scope.get("server")
    return server is not None and server[1] is None


def _names_this_machine(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    name = name.removesuffix(".")
    return is_loopback(name) or name.endswith(".localhost") or name in ("0.0.0.0", "::")
