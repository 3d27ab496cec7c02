"""Another OpenAI-compatible server, asked with patience."""

import asyncio
import math
import random
import time
from contextlib import suppress
from typing import Any, Self

import httpx

from okazu.errors import OkazuError

LOOPBACK = ("localhost", "127.0.0.1", "::1")
PAUSES: tuple[float, ...] = (1, 2, 4, 8, 16, 32)
_LONGEST_PAUSE, _ANSWER_SECONDS = 120, 600


class Rejected(OkazuError):
    """This request is at fault, and others may do well."""


class Remote:
    def __init__(self, url: str, key: str | None, key_fix: str, at_once: int = 4) -> None:
        """`url` is a server's address, or the base URL that OpenAI's clients take."""
        try:
            given = httpx.URL(url if "://" in url else f"http://{url}")
            path = given.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
            self.url = str(given.copy_with(path=path, userinfo=b"", query=None))
            self._client = httpx.AsyncClient(
                base_url=given.copy_with(path=path, query=None),
                params=given.params,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(_ANSWER_SECONDS, connect=10, pool=None),
                trust_env=given.host not in LOOPBACK,  # A proxy cannot reach this machine's own.
            )
        except (httpx.InvalidURL, ValueError) as error:
            raise OkazuError(
                f"The server's URL or key is not valid ({type(error).__name__})."
            ) from None
        self._key, self._key_fix, self._turns = key, key_fix, asyncio.Semaphore(at_once)
        self.at_once, self.headers = at_once, self._client.headers
        self._has_answered, self._last_good = False, 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def call(self, route: str, body: object = None) -> Any:
        """A POST of `body`, or else a GET. What may pass, such as a rate limit, is tried again."""
        async with self._turns:
            failed, is_limit = math.inf, False
            for pause in (*PAUSES, None):
                began = time.monotonic()
                try:
                    reply = await self._client.request("POST" if body else "GET", route, json=body)
                except httpx.HTTPError as error:
                    cause = type(error).__name__
                    if not self._has_answered and not isinstance(error, httpx.ReadTimeout):
                        raise OkazuError(
                            f"No answer from {self.url} ({cause}). Check the URL."
                        ) from None
                else:
                    self._has_answered = True
                    if reply.status_code < 500 and reply.status_code not in (408, 429):
                        self._last_good = max(self._last_good, began)
                        return self._content(reply)
                    cause, is_limit = self._said(reply), reply.status_code == 429
                    with suppress(ValueError):
                        asked = min(float(reply.headers.get("retry-after", "")), _LONGEST_PAUSE)
                        pause = pause and max(pause, asked)
                failed = min(failed, time.monotonic())
                if pause is not None:
                    await asyncio.sleep(pause * random.uniform(1, 1.25))
        if self._last_good > failed and not is_limit:  # Others were answered meanwhile.
            raise Rejected(cause)
        raise OkazuError(
            f"{self.url} failed {len(PAUSES) + 1} times in a row ({cause}). Run the same command "
            "again later."
        )

    def _content(self, reply: httpx.Response) -> Any:
        if reply.status_code in (401, 403):
            raise OkazuError(f"{self.url} refuses the key, or wants one. {self._key_fix}")
        if reply.status_code in (400, 413, 422):
            raise Rejected(self._said(reply))
        if not reply.is_success:
            raise OkazuError(f"{self.url} says {self._said(reply)}. Check the URL and the model.")
        try:
            return reply.json()
        except ValueError:
            raise OkazuError(f"{self.url} does not answer in JSON. Check the URL.") from None

    def _said(self, reply: httpx.Response) -> str:
        text = reply.text
        with suppress(ValueError, LookupError, TypeError):
            text = str(reply.json()["error"]["message"])
        text = text.replace(self._key, "[key]") if self._key else text
        shown = "".join(each if each.isprintable() else " " for each in text[:300])
        return f"{reply.status_code}: {shown.rstrip('. ')}"


def first_choice(reply: Any) -> tuple[dict[str, Any], str]:
    """A chat's or a completion's answer as a message, and why it ended."""
    match reply:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            return message, str(choice.get("finish_reason"))
        case {"choices": [{"text": str(text)} as choice, *_]}:
            return {"content": text}, str(choice.get("finish_reason"))
    raise Rejected("The reply holds no answer")
