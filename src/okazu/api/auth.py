"""Keys and rates. With a key set, every route is closed but those that are named as open."""

import hmac
import math
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from okazu.api.app import OPEN_PATHS
from okazu.api.errors import error_response
from okazu.generation import RequestError
from okazu.settings import Rate, Settings


class Allowance:
    """A token bucket for each key. Without keys, all callers share one."""

    def __init__(self, rate: Rate) -> None:
        self._rate = rate
        self._full_at: dict[int, float] = {}

    def spend(self, key: int, now: float) -> None:
        requests, seconds = self._rate
        full_at = max(self._full_at.get(key, now), now) + seconds / requests
        if (early := full_at - now - seconds) > 1e-6:
            error = RequestError(
                f"This key may send {requests} request(s) in {seconds} s. Slow down, or raise "
                "OKAZU_RATE_LIMIT.",
                status=429,
                code="rate_limit_exceeded",
            )
            error.retry_after = math.ceil(early)
            raise error
        self._full_at[key] = full_at


class RequireKey:
    def __init__(self, app: ASGIApp, settings: Settings, prefix: str) -> None:
        self._app, self._settings, self._prefix = app, settings, prefix
        self._open_paths = {prefix + path for path in OPEN_PATHS}
        self._allowance = Allowance(settings.rate_limit) if settings.rate_limit else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] != "lifespan" and scope["path"] not in self._open_paths:
                self._admit(scope)
        except RequestError as error:
            refusal = error_response(error) if scope["type"] == "http" else WebSocketClose()
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _admit(self, scope: Scope) -> None:
        settings = self._settings
        if settings.admin_key and scope["path"].startswith(f"{self._prefix}/admin/"):
            _key_number(scope, settings.admin_key, "OKAZU_ADMIN_KEY")
            return
        number = _key_number(scope, settings.api_key, "OKAZU_API_KEY") if settings.api_key else 0
        scope.get("okazu", {})["key"] = number or None
        if self._allowance and scope.get("method") == "POST":
            self._allowance.spend(number, time.monotonic())


def _key_number(scope: Scope, keys: Collection[str], variable: str) -> int:
    """Counted from 1, so that a log can tell callers apart without their keys."""
    headers = Headers(scope=scope)
    scheme, _, key = headers.get("authorization", "").partition(" ")
    sent = [key * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
    given = [each.strip().encode("latin-1") for each in sent]
    for number, known in enumerate(keys, 1):
        if any(hmac.compare_digest(each, known.encode()) for each in given):
            return number
    raise RequestError(
        f"The API key is missing or wrong. Send one of the server's {variable} as "
        "`Authorization: Bearer KEY`.",
        status=401,
        code="invalid_api_key",
    )
