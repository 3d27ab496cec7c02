"""Each field of a request changes what an engine is sent, or else the engine refuses it."""

from dataclasses import fields, replace

import pytest

from okazu.engines.contract import Capacity
from okazu.engines.table import ENGINES, check_fields
from okazu.generation import Beams, Chat, GenerationRequest, Message, RequestError, Sampling, Tool
from tests.engines.sizes import model

TOOL = Tool("lookup", "", {"type": "object"})
CHAT = Chat((Message("user", "Hi"),))
# A new field must get a value here. Those of `usual_length` and `verbatim` end in the runner.
VALUES = {
    Sampling: {
        **dict.fromkeys(["max_tokens", "top_k", "seed"], 7),
        **dict.fromkeys(["temperature", "top_p", "min_p"], 0.7),
        **dict.fromkeys(["presence_penalty", "frequency_penalty", "repetition_penalty"], 0.7),
        **{"logit_bias": {7: 1.0}, "stop": ("end",), "ignore_eos": True},
        "stop_token_ids": (7,),
    },
    Chat: {
        "messages": (Message("user", "Bye"),),
        "tools": (replace(TOOL, name="other"),),
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "template_variables": {"thinking": True},
        "reasoning_effort": "none",
        "reasoning_tokens": 7,
        "continued": True,
    },
    GenerationRequest: {
        "schema": {"type": "object"},
        "logprobs": 3,
        "token_ids": True,
        "running_usage": True,
        "beams": Beams(2),
        "tenant": "team",
        "drafts": {"a phrase": 12},
    },
}
ELSEWHERE = ("input", "sampling", "usual_length", "verbatim", "prompt")
ELSEWHERE += ("labels", "echo")  # They take other calls, which test_ends.py makes on each engine.
# Its own server reports the usage with every token, unasked, and caches no prompt.
ALWAYS_ON = {("transformers", "running_usage"), ("transformers", "tenant")}
# The session looks for the stop strings itself, and for that asks only for the usage.
ALWAYS_ON |= {("transformers", "stop")}
# Drafts change no answer, so an engine may go without.
ALWAYS_ON |= {("transformers", "drafts"), ("vllm", "drafts")}
FIELDS = [(kind, f.name) for kind in VALUES for f in fields(kind) if f.name not in ELSEWHERE]


class Sent(Exception):
    pass


class Recorder:
    """In the wire's place. It ends the request at its first generating call."""

    async def call(self, path, body):
        if path == "/tokenize":
            tokens = list(next(filter(None, map(body.get, ("content", "prompt", "text")))).encode())
            return tokens if "text" in body else {"tokens": tokens}
        if path == "/detokenize":
            return {"content": "<end>"}
        if "structured_outputs" in body:
            return ""
        raise Sent(body)

    async def events(self, body, logprobs):
        raise Sent(body)
        yield


async def sent(engine, request, reasons):
    template = (
        "<tool_call> {{ messages[0].content }} {{ thinking }}"
        + " </think> enable_thinking" * reasons
    )
    served = model(template=template)
    session = ENGINES[engine].connect(Recorder(), served, Capacity(1, 1))
    session._is_patched = True
    with pytest.raises(Sent) as caught:
        await anext(session.answer(None, request, 1000))
    return caught.value.args[0]


def pair(kind, name):
    change = {name: VALUES[kind][name]}
    if kind is Chat:
        chat = replace(CHAT, tools=(TOOL,)) if "tool" in name else CHAT
        chat = replace(chat, reasoning_effort="high") if name == "reasoning_tokens" else chat
        return GenerationRequest(chat), GenerationRequest(replace(chat, **change))
    plain = GenerationRequest(CHAT)
    return plain, replace(
        plain, **({"sampling": Sampling(**change)} if kind is Sampling else change)
    )


@pytest.mark.anyio
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("kind", "name"), FIELDS, ids=[name for _, name in FIELDS])
async def test_a_field_is_sent_or_refused(engine, kind, name):
    plain, changed = pair(kind, name)
    try:
        check_fields(engine, changed)
    except RequestError as refusal:
        assert f"The engine {engine} does not take" in str(refusal)
        assert kind is not Sampling, "no engine of today's lacks a sampling field"
    else:
        reasons = name.startswith("reasoning")
        differs = await sent(engine, changed, reasons) != await sent(engine, plain, reasons)
        assert differs != ((engine, name) in ALWAYS_ON)
