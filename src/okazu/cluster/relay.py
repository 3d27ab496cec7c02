"""Hand a call to a replica, by preference one that holds its adapter, and its answer back."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from pydantic_core import from_json
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.datastructures import Headers
from starlette.types import Scope, Send

from okazu.api.errors import error_body
from okazu.api.replies import EVENTS, LINES, json_line, server_events
from okazu.cluster.calls import Call, Taken
from okazu.cluster.changes import Journal
from okazu.generation import RequestError, queue_full, queue_timeout

_ATTEMPTS = 8


def replica_lost() -> RequestError:
    message = "A replica stopped before the answer was complete. Send the request again."
    return RequestError(message, status=503, code="engine_stopped")


class Relay:
    def __init__(self, replicas: Any, patience: float) -> None:
        self._answer = replicas.options(method_name="answer", stream=True)
        self._patience = patience
        self._names: dict[str, str] = {}
        """The full name for each that a replica has known. Ray would remember unknown ones too."""
        self.waiting: Counter[str] = Counter()
        self.errors: Counter[tuple[str, str]] = Counter()
        self.running = 0

    async def __call__(self, call: Call, journal: Journal, scope: Scope, send: Send) -> None:
        model, stream_kind = _model_of(call), ""
        try:
            parts = await self._taken(call, model, journal)
            self.running += 1
            try:
                async for part in parts:
                    scope["okazu"]["generation"] = part.generation
                    for message in part.messages:
                        if "headers" in message:
                            stream_kind = Headers(raw=message["headers"]).get("content-type", "-")
                        await send(message)
            except (RayError, RayServeException) as error:
                raise replica_lost() from error
            finally:
                self.running -= 1
                parts.cancel()
        except RequestError as error:
            self.errors[self._names.get(model or "", ""), error.code or ""] += 1
            scope["okazu"]["generation"] = {"error": error.code}
            if not stream_kind:
                raise
            # With no last part, the connection breaks, so no client takes the answer for whole.
            if stream_kind.startswith((EVENTS, LINES)):
                body = error_body(error)
                text = server_events([body]) if stream_kind.startswith(EVENTS) else json_line(body)
                await send({"type": "http.response.body", "body": text, "more_body": True})

    async def _taken(self, call: Call, model: str | None, journal: Journal) -> Any:
        """A call that went to a dead or unfit replica has not begun, so it goes to another."""
        name, deadline = self._names.get(model or "", ""), time.monotonic() + self._patience
        for _ in range(_ATTEMPTS):
            parts = self._answer.options(multiplexed_model_id=name).remote(call, model, journal)
            self.waiting[name] += 1
            taken: Taken | None = None
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    taken = await anext(parts)
            except BackPressureError:
                raise queue_full() from None
            except TimeoutError:
                raise queue_timeout(self._patience) from None
            except (RayActorError, RayServeException):
                continue
            finally:
                self.waiting[name] -= 1
                if not taken:
                    with suppress(RayError, RayServeException):  # It raises its refusal again.
                        parts.cancel()
            assert taken
            if taken.refused:
                name = ""
                continue
            if model and taken.model:
                self._names[model] = taken.model
            return parts
        raise replica_lost()


def _model_of(call: Call) -> str | None:
    """The replica checks the body, and says what is wrong with it."""
    with suppress(ValueError, AttributeError):
        values = from_json(call.body)
        return str((values.get("adapter_name") or values.get("model")).lower()[:200])
    return None
