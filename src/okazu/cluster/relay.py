"""Hand a call to a replica, by preference one that holds its adapter, and its answer back."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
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
from okazu.cluster.turns import Turns
from okazu.generation import RequestError, queue_full, queue_timeout
from okazu.settings import Settings

_ATTEMPTS, _DECLINABLE, _BYTES_PER_TOKEN = 8, 3, 4


def replica_lost() -> RequestError:
    message = "A replica stopped before the answer was complete. Send the request again."
    return RequestError(message, status=503, code="engine_stopped")


class Relay:
    def __init__(self, replicas: Any, settings: Settings) -> None:
        self._answer = replicas.options(method_name="answer", stream=True)
        self._patience, self.turns = settings.queue_timeout, Turns(settings)
        self._names: dict[str, str] = {}
        """The full name for each that a replica has known. Ray would remember unknown ones too."""
        self.waiting: Counter[str] = Counter()
        self.errors: Counter[tuple[str, str]] = Counter()

    async def __call__(self, call: Call, scope: Scope, send: Send) -> None:
        model, stream_kind, ticket, tokens = _model_of(call), "", None, 0
        try:
            [(ticket, turn)] = self.turns.admission.enter(None, 1, key=call.caller.key).items()
            parts = await self._taken(call, model, turn)
            tokens = len(call.body) // _BYTES_PER_TOKEN  # if the client leaves before the count
            try:
                with self.turns.taken():
                    async for part in parts:
                        scope["okazu"]["generation"], tokens = (
                            part.generation,
                            part.tokens or tokens,
                        )
                        for message in part.messages:
                            if "headers" in message:
                                headers = Headers(raw=message["headers"])
                                stream_kind = headers.get("content-type", "-")
                            await send(message)
            except (RayError, RayServeException) as error:
                raise replica_lost() from error
            finally:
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
        finally:
            if ticket:
                self.turns.admission.leave(ticket, tokens)

    async def _taken(self, call: Call, model: str | None, turn: Awaitable[None]) -> Any:
        name = self._names.get(model or "", "")
        self.waiting[name] += 1
        try:
            async with asyncio.timeout(self._patience):
                await turn
                return await self._offered(call, model, name)
        except TimeoutError:
            raise queue_timeout(self._patience) from None
        finally:
            self.waiting[name] -= 1

    async def _offered(self, call: Call, model: str | None, name: str) -> Any:
        """A call that went to a dead replica has not begun, so it goes to another.

        Only a replica knows what its GPU holds. After it declines, the shortest queue counts for
        more than the adapter.
        """
        for attempt in range(_ATTEMPTS):
            replicas = self._answer.options(multiplexed_model_id=name)
            parts = replicas.remote(call, model, attempt < _DECLINABLE)
            taken: Taken | None = None
            try:
                taken = await anext(parts)
            except BackPressureError:
                raise queue_full() from None
            except (RayActorError, RayServeException):
                continue
            finally:
                if not taken:
                    with suppress(RayError, RayServeException):  # It raises its refusal again.
                        parts.cancel()
            assert taken
            if taken.declined:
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
