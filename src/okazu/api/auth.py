"""Keys and rates. Every route but the open ones needs a key, or if none is set, a local caller."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from okazu.api.anonymous import check_local, is_local_only
from okazu.api.app import OPEN_PATHS, UNRATED_PATHS
from okazu.api.cors import is_named_origin
from okazu.api.errors import error_response
from okazu.api.revocation import until_revoked
from okazu.errors import OkazuError
from okazu.generation import RequestError
from okazu.runner.callers import CALLER, TEST_HEADER, Caller
from okazu.settings import Rate, Settings, parse_rate
from okazu.store.keys import Keys, hash_of

_log = logging.getLogger("bentoml.okazu")
_REREAD_SECONDS = 0.5


class Allowance:
    """A token bucket for each key. Without keys, all callers share one."""

    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}

    def spend(self, key: str, rate: Rate, now: float) -> None:
        requests, seconds = rate
        full_at = max(self._full_at.get(key, now), now) + seconds / requests
        if (early := full_at - now - seconds) > 1e-6:
            error = RequestError(
                f"This key may send {requests} request(s) in {seconds} s. Slow down, or raise "
                "OKAZU_RATE_LIMIT or the key's own rate.",
                status=429,
                code="rate_limit_exceeded",
            )
            error.retry_after = math.ceil(early)
            raise error
        self._full_at[key] = full_at


@dataclass(frozen=True)
class _Holder:
    caller: Caller
    rate: Rate | None = None
    is_revoked: Callable[[], bool] | None = None


class _NamedKeys:
    """By their hashes. While the file cannot be read, there are none."""

    def __init__(self, file: Path) -> None:
        self._file, self._due = file, 0.0
        self._state: object = None
        self._holders: dict[str, _Holder] = {}

    def current(self) -> Mapping[str, _Holder]:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _REREAD_SECONDS
            try:
                status = self._file.stat()
                if (state := (status.st_ino, status.st_size, status.st_ctime_ns)) != self._state:
                    self._holders, self._state = self._read(), state
            except (OSError, OkazuError) as error:
                if self._state != "unread":
                    _log.error("Every named key is refused: %s", error)
                self._holders, self._state = {}, "unread"
        return self._holders

    def _is_revoked(self, digest: str) -> bool:
        """A file that is unreadable for a moment ends nobody's answer."""
        return digest not in self.current() and self._state != "unread"

    def _read(self) -> dict[str, _Holder]:
        return {
            key.sha256: _Holder(
                Caller(name, None if key.models is None else frozenset(key.models)),
                parse_rate(key.rate),
                partial(self._is_revoked, key.sha256),
            )
            for name, key in Keys.of(self._file).okazu_keys.items()
        }


class RequireKey:
    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        prefix: str,
        origin_checks: Sequence[Callable[[str], bool]] = (),
    ) -> None:
        """`origin_checks` allow pages beside those in OKAZU_CORS_ORIGINS."""
        self._app, self._settings, self._prefix = app, settings, prefix
        self._is_local_only = is_local_only(settings)
        self._origin_checks = origin_checks
        self._open_paths = {prefix + path for path in OPEN_PATHS} | {"/"}
        self._unrated_paths = {prefix + path for path in UNRATED_PATHS}
        self._allowance = Allowance()
        self._named = _NamedKeys(settings.keys_file) if settings.keys_file else None
        self._keys, self._admins = (
            {hash_of(key.encode()): _Holder(Caller(str(n))) for n, key in enumerate(keys, 1)}
            for keys in (settings.api_key, settings.admin_key)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or (
            scope["path"] in self._open_paths and scope.get("method") in ("GET", "HEAD")
        )
        try:
            holder = _Holder(Caller()) if is_open else self._admit(scope)
        except RequestError as error:
            refusal = error_response(error) if scope["type"] == "http" else WebSocketClose()
            await refusal(scope, receive, send)
            return
        is_test = not is_open and TEST_HEADER in Headers(scope=scope)
        app = until_revoked(self._app, holder.is_revoked) if holder.is_revoked else self._app
        token = CALLER.set(replace(holder.caller, is_test=True) if is_test else holder.caller)
        try:
            await app(scope, receive, send)
        finally:
            CALLER.reset(token)

    def _is_allowed_origin(self, origin: str) -> bool:
        is_named = is_named_origin(self._settings, origin)
        return is_named or any(check(origin) for check in self._origin_checks)

    def _admit(self, scope: Scope) -> _Holder:
        if self._admins and scope["path"].startswith(f"{self._prefix}/admin/"):
            _holder(scope, "OKAZU_ADMIN_KEY", self._admins)
            return _Holder(Caller())
        if self._is_local_only:
            check_local(scope, self._is_allowed_origin)
        holder = _Holder(Caller())
        if self._settings.has_keys:
            named = self._named.current() if self._named else {}
            holder = _holder(
                scope, "named keys" if self._named else "OKAZU_API_KEY", self._keys, named
            )
        key, rate = holder.caller.key, holder.rate or self._settings.rate_limit
        scope.get("okazu", {})["key"] = int(key) if key.isdigit() else key or None
        if rate and scope.get("method") == "POST" and scope["path"] not in self._unrated_paths:
            self._allowance.spend(key, rate, time.monotonic())
        return holder


def _holder(scope: Scope, what: str, *known: Mapping[str, _Holder]) -> _Holder:
    """Keys are compared by their hashes, so the time that it takes tells nothing of one."""
    headers = Headers(scope=scope)
    scheme, _, key = headers.get("authorization", "").partition(" ")
    for sent in (key * (scheme.lower() == "bearer"), headers.get("x-api-key", "")):
        digest = hash_of(sent.strip().encode("latin-1"))
        if found := next((keys[digest] for keys in known if digest in keys), None):
            return found
    raise RequestError(
        f"The API key is missing or wrong. Send one of the server's {what} as "
        "`Authorization: Bearer KEY`.",
        status=401,
        code="invalid_api_key",
    )
