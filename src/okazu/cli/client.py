"""As much of an OpenAI client as `query` and `chat` need."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx

from okazu.errors import OkazuError
from okazu.settings import load_settings


class Client:
    def __init__(self, url: str) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if keys := load_settings().api_key:
            self._headers["Authorization"] = f"Bearer {keys[0]}"

    def model(self, name: str | None) -> str:
        """The served model of this name, or the first."""
        with self._request(f"models/{quote(name)}" if name else "models") as reply:
            found = json.loads(reply.read())
        return str(found["id"] if name else found["data"][0]["id"])

    def whole(self, body: dict[str, Any]) -> Any:
        with self._request(_route(body), body) as reply:
            return json.loads(reply.read())

    def stream(self, body: dict[str, Any]) -> Iterator[str]:
        with self._request(_route(body), body | {"stream": True}) as reply:
            # Not iter_lines, which also splits at U+2028 and its kind.
            rest, done = b"", False
            for data in reply.iter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                done = done or b"data: [DONE]" in lines
                for chunk in (
                    json.loads(line[6:]) for line in lines if line.startswith(b"data: {")
                ):
                    if "error" in chunk:
                        raise OkazuError(chunk["error"]["message"])
                    for choice in chunk["choices"]:
                        yield choice.get("text") or choice.get("delta", {}).get("content") or ""
            if not done:
                raise OkazuError(f"{self._url} sent no whole answer. Check --url, and its log.")

    @contextmanager
    def _request(self, route: str, body: dict[str, Any] | None = None) -> Iterator[httpx.Response]:
        method, url = "POST" if body else "GET", f"{self._url}/v1/{route}"
        content = json.dumps(body) if body else None
        timeout = httpx.Timeout(None, connect=10)
        try:
            # A proxy cannot reach this machine's own server, and has no need of the key.
            remote = httpx.URL(url).host not in ("localhost", "127.0.0.1", "::1")
            with (
                httpx.Client(headers=self._headers, timeout=timeout, trust_env=remote) as client,
                client.stream(method, url, content=content) as reply,
            ):
                if not reply.is_success:
                    raise OkazuError(json.loads(reply.read())["error"]["message"])
                yield reply
        except (httpx.HTTPError, httpx.InvalidURL, ImportError) as error:
            raise OkazuError(
                f"No answer from {self._url} ({error}). Start `okazu serve`, or give its --url."
            ) from None
        except (ValueError, LookupError, TypeError):
            raise OkazuError(f"{url} does not answer as okazu does. Check --url.") from None


def _route(body: dict[str, Any]) -> str:
    return "chat/completions" if "messages" in body else "completions"
