"""An id for each request, and one line of log that holds no prompt, answer or key."""

import logging
import re
import secrets
import time
from typing import Any

from opentelemetry.trace import INVALID_SPAN, use_span
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from okazu.api.app import HEALTH_PATHS
from okazu.runner.meter import error_code
from okazu.runner.sequences import Sequences

_log = logging.getLogger("bentoml.okazu.access")
_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)


class AccessLog:
    def __init__(self, app: ASGIApp, prefix: str, tags_replies: bool = True) -> None:
        self._app, self._tags_replies = app, tags_replies
        self._quiet = {prefix + path for path in (*HEALTH_PATHS, "/metrics")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _ID.fullmatch(given) else secrets.token_hex(8)
        began, status = time.monotonic(), 500
        notes: dict[str, Any] = scope.setdefault("okazu", {})

        async def tagged(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if self._tags_replies:
                    tag = b"x-request-id", request_id.encode()
                    message["headers"] = [*message["headers"], tag]
            await send(message)

        try:
            await self._app(scope, receive, tagged)
        finally:
            if scope["path"] not in self._quiet:
                path, seconds = scope["path"][:200], round(time.monotonic() - began, 3)
                fields = {"request_id": request_id, "method": scope["method"], "path": path}
                fields |= {"status": status, "seconds": seconds, "key": notes.get("key")}
                fields |= notes.get("generation") or generation_fields(notes)
                words = scope["method"], path, status, seconds, request_id
                with use_span(notes.get("span", INVALID_SPAN)):  # Each format adds its trace id.
                    _log.info("%s %a %d in %.2f s (%s)", *words, extra={"fields": fields})


def generation_fields(notes: dict[str, Any]) -> dict[str, object]:
    sequences: Sequences | None = notes.get("sequences")
    if not sequences:
        return {}
    finished = sequences.finished.values()
    return {
        "model": sequences.route.full_name,
        "version": sequences.route.version,
        "answer": sequences.id,
        "prompt_tokens": sum(each.prompt_tokens for each in finished),
        "completion_tokens": sum(each.completion_tokens for each in finished),
        "error": sequences.error and error_code(sequences.error),
    }
