"""Seeded chats with what engines read wrongly, and transformers' tokens for them."""

import json
import random

import pytest

from tests.harness.warm import with_torch

WORDS = [
    *("Hi", " two  blanks ", "line\n\nbreak", "\ttab", "주문", "장미", "狐🦊", "é é", "שלום", "İß"),
    *("12345.67", "1e-7", "a" * 130, "<|USD|>", "<b>&amp;</b>", "{{ x }}", '"quoted" \\n', "it'S"),
]
VALUES = [12345.67, 0.1 + 0.2, 1e21, 2**63 + 1, -0.0, 5.0, None, True, [1, {"é": "<a>"}], ""]


def drawn_chats(count, markers, *, calls=True):
    """Each has `messages`, and perhaps `tools`. `markers` are the model's control tokens."""
    draw = random.Random(0)

    def text(more=markers):
        return "".join(draw.choices([*WORDS, *more], k=3)).strip() + "."

    def chat(with_tools):
        messages = [{"role": "system", "content": text(())}] * (calls and draw.random() < 0.5)
        messages.append({"role": "user", "content": text()})
        if not with_tools:
            more = {"role": "assistant", "content": text()}, {"role": "user", "content": text()}
            return {"messages": [*messages, *more]}
        arguments = json.dumps({"amount": draw.choice(VALUES), "note": text()})
        call = {"id": "Abc123xyz", "type": "function"}
        call["function"] = {"name": "pay", "arguments": arguments}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": text(), "tool_call_id": "Abc123xyz"})
        amount = {"type": "number", "description": text(), "default": 12345.67}
        shape = {"type": "object", "properties": {"amount": amount}}
        tool = {"name": "pay", "description": text(), "parameters": shape}
        return {"messages": messages, "tools": [{"type": "function", "function": tool}]}

    return [chat(calls and index % 2) for index in range(count)]


def expected_tokens(cases):
    """For each case of torch_prompts.py, the tokens of each of its chats."""
    printed = with_torch("torch_prompts.py", stdin=json.dumps(cases, default=str))
    return json.loads(printed.splitlines()[-1])


def assert_read_as(server, model, chat, tokens, engine, opening=""):
    """The engine counts these tokens, and where it gives logprobs, those that it gives for them.

    `opening` is the token with which a family's answer must begin where its calls are parsed.
    """
    if "tools" in chat and engine == "transformers":
        return
    assert server.post("/tokenize", model=model, **chat).json()["tokens"] == tokens
    fields = {"model": model, "max_tokens": 1, "temperature": 0}
    scored = {} if "tools" in chat else {"logprobs": True}
    if opening and not scored:
        [token] = server.post("/tokenize", model=model, prompt=opening).json()["tokens"]
        fields["logit_bias"] = {token: 100}
    reply = server.client.chat.completions.create(**chat, **fields, **scored)
    assert reply.usage.prompt_tokens == len(tokens)
    if scored:
        [choice] = server.client.completions.create(prompt=tokens, logprobs=0, **fields).choices
        found = reply.choices[0].logprobs.content[0].logprob
        assert found == pytest.approx(choice.logprobs.token_logprobs[0], abs=2e-3)
