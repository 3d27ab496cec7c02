"""Have another server answer the rows. Each line is also a log of its call, for `okazu train`."""

from collections.abc import Mapping
from typing import Any

from okazu.api.bodies import checked
from okazu.api.prompt import PromptRequest
from okazu.batch.answering import Line, is_openai, prompt_fields, route_of
from okazu.generation import RequestError
from okazu.records.row import Row
from okazu.remote import Rejected, Remote, first_choice

_OURS = {"prompt", "messages", "system", "raw", "json_schema"}


class RemoteAnswers:
    def __init__(self, remote: Remote, defaults: Mapping[str, Any]) -> None:
        self._remote, self._defaults = remote, defaults
        self._length = "max_tokens"

    async def answer(self, row: Row) -> Line | RequestError:
        try:
            if row.problem:
                raise RequestError(row.problem)
            body = {**self._defaults, **row.fields["body"]} if is_openai(row) else self._body(row)
            usual = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            route = route_of(row) if is_openai(row) else usual
            reply = await self._reply(route.removeprefix("/v1/"), body)
            message, reason = first_choice(reply)
        except Rejected as error:
            return RequestError(f"{self._remote.url} says {error}.")
        except RequestError as error:
            return error
        if is_openai(row):
            return {"request": body, "response": {"status_code": 200, "body": reply}}
        usage = reply.get("usage") or {}
        head = {
            "model": reply.get("model"),
            "text": message.get("content"),
            "finish_reason": reason,
        }
        counts = {name: usage.get(name) for name in ("prompt_tokens", "completion_tokens")}
        return {**head, **counts, "request": body, "response": reply}

    def _body(self, row: Row) -> Line:
        """Only what the user has set is sent, since a host refuses fields that it does not know."""
        given = prompt_fields(row, self._defaults)
        asked = checked(given, PromptRequest)
        if bool(asked.prompt) == bool(asked.messages) or (
            asked.raw and (asked.system or asked.messages)
        ):
            raise RequestError("Give either a prompt, or messages or system without raw.")
        body = asked.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=_OURS)
        if asked.json_schema:
            schema = {"name": "answer", "schema": asked.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if asked.raw:
            return body | {"prompt": asked.prompt}
        opening = [{"role": "system", "content": asked.system}] if asked.system else []
        messages = given.get("messages") or [{"role": "user", "content": asked.prompt}]
        return body | {"messages": [*opening, *messages]}

    async def _reply(self, route: str, body: Line) -> Any:
        name = self._length
        try:
            return await self._remote.call(
                route, {name if k == "max_tokens" else k: v for k, v in body.items()}
            )
        except Rejected as error:
            if (
                name != "max_tokens"
                or name not in body
                or "max_completion_tokens" not in str(error)
            ):
                raise
            self._length = "max_completion_tokens"  # OpenAI's models that reason take only that.
            return await self._reply(route, body)
