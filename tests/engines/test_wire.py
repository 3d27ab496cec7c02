"""The wire alone, against a server that sends exactly the bytes that each test gives it."""

import asyncio
import json
import tempfile
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web

from okazu.engines.wire import EngineLost, NeverSent, Wire, content_logprobs
from okazu.generation import Delta, Finish, RequestError, TokenLogprob, ToolCallDelta

pytestmark = pytest.mark.anyio
USAGE = {"prompt_tokens": 3, "completion_tokens": 2}


def data(*choices, **fields):
    return f"data: {json.dumps({'choices': choices, **fields}, ensure_ascii=False)}\n\n".encode()


def text(piece, reason=None):
    return data({"text": piece, "finish_reason": reason})


END = text("", "stop") + data(usage=USAGE) + b"data: [DONE]\n\n"


@asynccontextmanager
async def wire_to(handler):
    """With no handler, nothing listens."""
    # Not tmp_path, which can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "a.sock")
        server = web.ServerRunner(web.Server(handler, handler_cancellation=True))
        await server.setup()
        if handler:
            await web.UnixSite(server, socket).start()
        wire = Wire(socket)
        try:
            yield wire
        finally:
            await wire.close()
            await server.cleanup()


def streaming(*pieces, then=lambda request: asyncio.sleep(0)):
    async def handler(request):
        reply = web.StreamResponse()
        await reply.prepare(request)
        for piece in pieces:
            await reply.write(piece)
            await asyncio.sleep(0.001)
        await then(request)
        return reply

    return handler


def replying(status, body):
    async def handler(_):
        if isinstance(body, bytes):
            return web.Response(body=body, status=status)
        return web.json_response(body, status=status)

    return handler


def read(wire, body=None):
    return wire.events(body or {"prompt": "Hi"}, partial(content_logprobs, 1))


async def events_of(handler, body=None):
    async with wire_to(handler) as wire:
        return [event async for event in read(wire, body)]


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"], ids=["LF", "CRLF"])
async def test_a_stream_gives_the_same_events_however_it_is_cut(size, line_end):
    whole = (b": ping\n\n" + text("🦊") + text("a\u2028b") + END).replace(b"\n", line_end)
    pieces = [whole[at : at + size] for at in range(0, len(whole), size)]
    expected = [Delta("🦊"), Delta("a\u2028b"), Finish("stop", 3, 2)]
    assert await events_of(streaming(*pieces)) == expected


@pytest.mark.parametrize(
    ("body", "path"),
    [({"prompt": [1, 2]}, "/v1/completions"), ({"messages": []}, "/v1/chat/completions")],
)
async def test_a_body_goes_as_it_is_to_the_route_of_its_kind(body, path):
    seen = []

    async def handler(request):
        seen.append((request.path, await request.json()))
        return web.Response(body=END)

    await events_of(handler, body)
    assert seen == [(path, body)]


async def test_a_chats_tool_calls_and_reasoning_are_read_and_an_empty_delta_is_not_sent():
    call = {"index": 0, "id": "c", "function": {"name": "f"}}
    more = {"index": 0, "function": {"arguments": "{}"}}
    deltas = [{"role": "assistant", "content": None}, {"reasoning": "a"}]
    deltas += [{"reasoning_content": "b"}, {"tool_calls": [call]}, {"tool_calls": [more]}]
    *events, _ = await events_of(streaming(*(data({"delta": each}) for each in deltas), END))
    assert events == [
        Delta("", reasoning="a"),
        Delta("", reasoning="b"),
        Delta("", tool_calls=(ToolCallDelta(0, "c", "f", ""),)),
        Delta("", tool_calls=(ToolCallDelta(0, None, None, "{}"),)),
    ]


async def test_llama_servers_logprobs_ids_and_timings_are_read():
    token = {"id": 7, "token": "a", "logprob": -3e38, "bytes": [97]}
    top = [{"token": name, "logprob": -0.5, "bytes": None} for name in "bc"]
    choice = {"text": "a", "logprobs": {"content": [token | {"top_logprobs": top}]}}
    timings = {"cache_n": 1, "prompt_n": 2, "predicted_n": 1}
    delta, _ = await events_of(streaming(data(choice, timings=timings), END))
    assert delta.logprobs == (TokenLogprob("a", -9999, (97,), (TokenLogprob("b", -0.5, ()),)),)
    assert (delta.token_ids, delta.usage) == ((7,), (3, 1))


async def test_vllms_token_ids_are_read():
    first = data({"text": "a", "token_ids": [7], "prompt_token_ids": [1, 2, 3]})
    delta, finish = await events_of(streaming(first, END))
    assert (delta.token_ids, finish.prompt_token_ids) == ((7,), (1, 2, 3))


async def cut(request):
    request.transport.abort()


@pytest.mark.parametrize(
    "handler",
    [
        streaming(text("a")),
        streaming(text("a"), then=cut),
        streaming(text("a", "stop")),
        streaming(text("a"), data(usage=USAGE)),
        streaming(text("a", "abort"), data(usage=USAGE)),
        streaming(text("a", "error"), data(usage=USAGE)),
    ],
    ids=["no end", "cut off", "no usage", "no reason", "abort", "error"],
)
async def test_an_unfinished_answer_is_a_lost_engine_and_is_not_sent_again(handler):
    with pytest.raises(EngineLost) as caught:
        await events_of(handler)
    assert caught.value.status == 503 and not isinstance(caught.value, NeverSent)


async def test_a_request_that_reaches_no_engine_may_be_sent_again():
    with pytest.raises(NeverSent):
        await events_of(None)


def error(message, **more):
    return {"error": {"message": message, **more}}


@pytest.mark.parametrize(
    ("handler", "status", "code", "message"),
    [
        (
            replying(400, error("9 tokens exceeds the available context (8), try increasing it")),
            *(400, "context_length_exceeded", "context (8). Shorten"),
        ),
        (
            replying(400, {"message": "The maximum context length is 8. Please reduce it."}),
            *(400, "context_length_exceeded", "length is 8. Shorten"),
        ),
        (replying(422, error("bad n")), 400, None, "refused the request: bad n"),
        (replying(500, error("Jinja Exception: no")), 400, None, "refused the request: Jinja"),
        (replying(500, error("out of memory")), 500, "engine_error", "failed: out of memory"),
        (replying(502, b"not JSON \xff"), 500, "engine_error", "failed: not JSON"),
        (streaming(text("a"), data(**error("oops"))), 500, "engine_error", "failed: oops"),
        (streaming(data(**error("bad n", code=400))), 400, None, "refused the request: bad n"),
    ],
    ids=range(8),
)
async def test_an_engines_error_gets_the_status_of_its_cause(handler, status, code, message):
    with pytest.raises(RequestError) as caught:
        await events_of(handler)
    assert (caught.value.status, caught.value.code) == (status, code)
    assert message in str(caught.value)


async def test_a_reader_that_leaves_closes_the_engines_connection():
    left = asyncio.Event()

    async def handler(request):
        try:
            await streaming(text("a"), then=lambda _: asyncio.Event().wait())(request)
        finally:
            left.set()

    async with wire_to(handler) as wire:
        async with aclosing(read(wire)) as events:
            assert await anext(events) == Delta("a")
        await asyncio.wait_for(left.wait(), 30)


async def test_an_answer_that_is_under_way_ends_when_the_wire_is_closed():
    async with wire_to(streaming(text("a"), then=lambda request: asyncio.sleep(60))) as wire:
        await anext(events := wire.events({"prompt": "Hi"}, partial(content_logprobs, 0)))
        waiting = asyncio.ensure_future(anext(events))
        await asyncio.sleep(0)
        await wire.close()
        with pytest.raises(EngineLost):
            await asyncio.wait_for(waiting, 10)


async def test_an_answer_counts_as_progress_and_a_health_check_does_not():
    async with wire_to(streaming(END)) as wire:
        before = wire.heard
        assert await wire.healthy() and wire.heard == before
        assert [event async for event in read(wire)] and wire.heard > before


@pytest.mark.parametrize(
    "handler", [None, replying(503, b""), lambda _: asyncio.Event().wait()], ids=range(3)
)
async def test_an_engine_that_is_absent_loading_or_silent_is_not_healthy(handler):
    async with wire_to(handler) as wire:
        assert not await wire.healthy(0.1)


async def test_a_call_returns_json_until_the_wire_is_closed():
    async with wire_to(replying(200, {"tokens": [1]})) as wire:
        assert await wire.call("/tokenize", {}) == {"tokens": [1]}
        await wire.close()
        assert not await wire.healthy()
        with pytest.raises(EngineLost):
            await wire.call("/tokenize", {})
