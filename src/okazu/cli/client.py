"""As much of a client as `query`, `chat` and `live` need."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Self
from urllib.parse import quote

import httpx

from okazu.cli.home import KEY_FIX, key_for
from okazu.errors import OkazuError
from okazu.remote import LOOPBACK
from okazu.settings import load_settings
from okazu.sse import DONE, EventParser


class Refusal(OkazuError):
    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error["message"])
        self.code = error.get("code")


class Client:
    def __init__(self, url: str, *, admin: bool = False) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        keys = load_settings().admin_key if admin else load_settings().api_key
        if admin and not keys:
            raise OkazuError("Set OKAZU_ADMIN_KEY, here and for the server, to the same secret.")
        if keys:
            self._headers["Authorization"] = f"Bearer {keys[0]}"
        self._key_fix = ""

    @classmethod
    def of_any_server(cls, url: str, key_variable: str | None) -> Self:
        """For the commands that work with other servers than okazu."""
        client = cls(url)
        if key := key_for(url, key_variable):
            client._headers["Authorization"] = f"Bearer {key}"
        elif client._headers.pop("Authorization", None):
            client._key_fix = KEY_FIX
        return client

    def model(self, name: str | None) -> str:
        """The served model of this name, or the first."""
        found = self.call("GET", f"v1/models/{quote(name)}" if name else "v1/models")
        return str(found["id"] if name else found["data"][0]["id"])

    def whole(self, body: dict[str, Any]) -> Any:
        return self.call("POST", _route(body), json.dumps(body))

    def call(self, method: str, route: str, content: str | IO[bytes] | None = None) -> Any:
        with self._request(method, route, content) as reply:
            return json.loads(reply.read())

    def text(self, route: str) -> str:
        with self._request("GET", route, None) as reply:
            return reply.read().decode()

    def stream(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The choice in each chunk."""
        with self._request("POST", _route(body), json.dumps(body | {"stream": True})) as reply:
            parser, done = EventParser(), False
            for piece in reply.iter_bytes():
                events = parser.feed(piece)
                done = done or DONE in events
                for chunk in (json.loads(data) for data in events if data.startswith(b"{")):
                    if "error" in chunk:
                        raise OkazuError(chunk["error"]["message"])
                    yield from map(dict, chunk["choices"])
            if not done:
                raise OkazuError(f"{self._url} sent no whole answer. Check --url, and its log.")

    @contextmanager
    def _request(
        self, method: str, route: str, content: str | IO[bytes] | None
    ) -> Iterator[httpx.Response]:
        url = f"{self._url}/{route}"
        timeout = httpx.Timeout(None, connect=10)
        try:
            # A proxy cannot reach this machine's own server, and has no need of the key.
            remote = httpx.URL(url).host not in LOOPBACK
            with (
                httpx.Client(headers=self._headers, timeout=timeout, trust_env=remote) as client,
                client.stream(method, url, content=content) as reply,
            ):
                if reply.status_code == 401 and self._key_fix:
                    raise OkazuError(f"{self._url} wants a key. {self._key_fix}")
                if not reply.is_success:
                    raise Refusal(json.loads(reply.read())["error"])
                yield reply
        except (httpx.HTTPError, httpx.InvalidURL, ImportError) as error:
            raise OkazuError(
                f"No answer from {self._url} ({error}). Start `okazu serve`, or give its --url."
            ) from None
        except (ValueError, LookupError, TypeError):
            raise OkazuError(f"{url} does not answer as okazu does. Check --url.") from None


def _route(body: dict[str, Any]) -> str:
    return "v1/chat/completions" if "messages" in body else "v1/completions"
