"""What a model reads: its own template's text, in its own tokenizer's tokens."""

import json
import re
from dataclasses import replace
from functools import partial

import gguf
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from okazu.api.openai.requests import ChatRequest
from okazu.catalog.behaviour import Behaviour
from okazu.engines.contract import Capacity
from okazu.engines.families import in_family_terms
from okazu.engines.installs.llamacpp_build import llama_source
from okazu.engines.llamacpp.session import LlamaSession
from okazu.engines.pooling import token_rows
from okazu.engines.stops import stopped
from okazu.engines.templates import rendered
from okazu.engines.vocabulary import CUT, ESCAPE, Vocabulary
from okazu.generation import (
    Chat,
    Delta,
    Finish,
    GenerationRequest,
    Message,
    Pooling,
    RequestError,
    TokenLogprob,
    Tool,
    ToolCall,
)
from okazu.prepare.training import as_lesson
from okazu.records.reading import Record
from okazu.runner.checks import as_text
from okazu.runner.routing import Route
from okazu.runner.shaping import shaped
from okazu.settings import load_settings
from okazu.verify.asking import Output
from okazu.verify.verdicts import _misreading
from tests.engines.sizes import model
from tests.harness.chats import drawn_chats, expected_tokens
from tests.harness.families import CASES, WITH_IMAGES
from tests.harness.inprocess import hosting
from tests.harness.projects import append
from tests.harness.stubs import finish

TURNS = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}</>{% endfor %}"
NO_SYSTEM = (
    "{% for m in messages[N:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}"
)


def chat_of(*turns, **fields):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return Chat(tuple(Message(roles[turn[0]], turn[1:]) for turn in turns), **fields)


def real_template(name):
    return (llama_source(load_settings()) / f"models/templates/{name}.jinja").read_text()


@pytest.mark.suite("engines")
@pytest.mark.anyio
async def test_drawn_chats_of_each_family_come_to_transformers_tokens(entries, context, tmp_path):
    cases = []
    for case in {each.template: each for each in (CASES | WITH_IMAGES).values()}.values():
        markers = [case.end, *case.special.split()]
        cases.append(
            {"folder": entries["smollm2"], "template": real_template(case.template)}
            | {"special": markers, "added": case.added.split(), "save": tmp_path / case.template}
            | {"markers": markers, "chats": drawn_chats(40, markers, calls=case.calls)}
        )
    for case, expected in zip(cases, expected_tokens(cases), strict=True):
        (own := case["save"] / "own").mkdir()
        context.jobs.run(
            "", "vocabulary.write", fix="", weights=case["save"], trusted=False, target=own
        )
        vocabulary = Vocabulary.of_entry(own)
        served = replace(model(template=case["template"]), read_vocabulary=lambda v=vocabulary: v)
        session = LlamaSession(None, served, Capacity(1, 1))
        for body, tokens in zip(case["chats"], expected, strict=True):
            chat = served.templated(None, ChatRequest(**body).generations()[0].input)
            assert list((await session.prompt(None, chat)).tokens) == tokens, (
                case["save"].name,
                body,
            )


@pytest.mark.suite("engines")
def test_qwen35_takes_a_system_message_in_mid_chat_and_a_begun_answer():
    template = real_template("Qwen3.5-4B")
    chat = chat_of("sOne", "uHi", "aYes", "sTwo", "uBye", "aSo, ", continued=True)
    text = rendered(template, in_family_terms(chat, template), {})
    assert "user\nTwo\n\nBye<|im_end|>" in text and text.endswith("</think>\n\nSo, ")


@pytest.mark.suite("engines")
def test_other_real_templates_lose_nothing_of_an_agents_chat():
    def text(name, chat):
        template = real_template(name)
        return rendered(
            template, in_family_terms(chat, template), {"bos_token": "", "eos_token": ""}
        )

    both = text(
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", chat_of("sMAIN", "ua", "ab", "sNOTE", "uc")
    )
    assert "MAIN" in both and "NOTE" in both
    calls = tuple(ToolCall(city, "weather", "{}") for city in ("Oslo12345", "Rome12345"))
    results = [Message("tool", f"in {call.id}", tool_call_id=call.id) for call in calls[::-1]]
    turns = (
        Message("user", "Hi"),
        Message("assistant", "", tool_calls=calls, reasoning="HM"),
        *results,
    )
    chat = Chat(turns, (Tool("weather", "", {"type": "object", "properties": {}}),))
    assert re.search("in Oslo.*in Rome", text("deepseek-ai-DeepSeek-V3.2", chat), re.DOTALL)
    assert "[THINK]HM[/THINK]" in text("mistralai-Ministral-3-14B-Reasoning-2512", chat)
    assert all(
        "in Oslo" in text(name, chat) for name in ("Kimi-K2-Instruct", "llama-cpp-deepseek-r1")
    )
    begun = text("NVIDIA-Nemotron-Nano-v2", chat_of("uHi", "aSo", continued=True))
    assert begun.endswith("</think>So")


@pytest.mark.parametrize(
    ("start", "turns", "text"),
    [
        (9, "sA uB sC aD sE uF", "<s>A</><u>B</><s>C</><a>D</><s>E</><u>F</>"),
        (1, "sA sB uC sD aE sF uG", "<s>A B</><u>C D</><a>E</><u>F G</>"),
        (1, "uA aB tC sD aE sF", "<u>A</><a>B</><t>C D</><a>E</><u>F</>"),
        (0, "sA sB uC", "<u>A B C</>"),
    ],
)
def test_a_system_text_stays_where_the_template_takes_it_or_joins_its_neighbour(start, turns, text):
    template = NO_SYSTEM.replace("N", str(start)) + TURNS
    chat = in_family_terms(chat_of(*turns.split()), template)
    assert rendered(template, chat, {}).replace("\n\n", " ") == text


def test_a_template_gets_parts_or_unparsed_arguments_if_it_takes_only_those():
    parts = "{% for m in messages %}{% for p in m.content %}{{ p['text'] }}{% endfor %}{% endfor %}"
    assert rendered(parts, chat_of("uHi"), {}) == "Hi"
    [chat] = [each for each in drawn_chats(2, ()) if "tools" in each]
    joining = "{{ '>' + messages[-2].tool_calls[0].function.arguments }}"
    text = rendered(joining, ChatRequest(**chat).generations()[0].input, {})
    assert text == ">" + chat["messages"][-2]["tool_calls"][0]["function"]["arguments"]
    with pytest.raises(RequestError, match=r"refuses this chat \(no\)"):
        rendered("{{ raise_exception('no') }}", chat_of("uHi"), {})


def test_a_template_that_reasons_only_when_asked_is_said_to_be_quiet():
    template = "<tool_call>{{ '<think>' if enable_thinking else '<think></think>' }}"
    assert in_family_terms(chat_of("uHi"), template).template_variables["enable_thinking"] is False
    asked = chat_of("uHi", template_variables={"enable_thinking": True})
    assert all(in_family_terms(asked, template).template_variables.values())


@pytest.fixture
def from_gguf(tmp_path):
    kinds = {
        "a": 1,
        "<s>": 3,
        "<s>>": 3,
        "[INST]": 3,
        "<|x|>": 4,
        "<turn>": 4,
        "<think>": 4,
        "<b>": 4,
    }
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_bos_token_id(1)
    finish(writer)
    return Vocabulary.of_weights(tmp_path / "a.gguf")


def test_only_a_control_token_is_escaped_and_only_outside_a_system_message(from_gguf):
    text, template = f"<<s> [IN{ESCAPE}ST] <|x|> <turn> <think> <b> <|USD|>", "<turn> <think>"
    chat = from_gguf.plain_chat(chat_of(*(role + text for role in "suat")), template)
    system, *others = (message.content for message in chat.messages)
    escaped = f"<<{ESCAPE}s> [{ESCAPE}INST] <{CUT}|x|> <{CUT}turn> <think> <b> <|USD|>"
    assert system == text and others == [escaped] * 3
    assert from_gguf.variables == {"bos_token": "<s>"}
    assert from_gguf.parts(f"<s>>a<s><{ESCAPE}s> <{CUT}|x|>") == [2, "a", 1, "<s> <", "|x|>"]


def test_a_prompt_in_a_declared_template_is_text_and_a_plain_one_is_not(from_gguf):
    served = replace(model(), read_vocabulary=lambda: from_gguf)
    for template, read in (("<s>{prompt}", f"<s><{ESCAPE}s>"), (None, "<s>")):
        behaviour = Behaviour(prompt_template=template)
        plain = partial(as_text, served, Route("m", "", behaviour))
        assert shaped(GenerationRequest("<s>"), behaviour, 0, plain).input == read


def test_training_reads_a_users_control_token_as_serving_does(from_gguf):
    record = Record("line 1", chat_of("u<s>", "a<s>").messages)
    messages, _, _ = as_lesson(record, Behaviour(), TURNS, from_gguf)
    assert [message["content"] for message in messages] == [f"<{ESCAPE}s>", "<s>"]


@given(
    pieces=st.lists(st.text("abc", max_size=3), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
@pytest.mark.anyio
async def test_a_stop_string_loses_no_text_and_leaves_the_real_tokens(pieces, stops):
    async def events():
        for count, piece in enumerate(pieces, 1):
            yield Delta(piece, (TokenLogprob(piece, 0, ()),), usage=(1, count))
        yield Finish("length", 1, len(pieces))

    *deltas, end = [event async for event in stopped(events(), stops, (7,))]
    whole, text = "".join(pieces), "".join(delta.text for delta in deltas)
    tokens = [delta.logprobs[0].token for delta in deltas]
    assert tokens == pieces[: len(tokens)] and "".join(tokens).startswith(text)
    if not any(stop in whole for stop in stops):
        assert (text, tokens, end) == (whole, pieces, Finish("length", 1, len(pieces)))
        return
    read = text + end.stop
    assert end.reason == "stop" and whole.startswith(read) and end.stop in stops
    assert not any(stop in read[:-1] for stop in stops)
    counts = end.completion_tokens - 1, end.completion_tokens
    assert len("".join(pieces[: counts[0]])) < len(read) <= len("".join(pieces[: counts[1]]))


@given(query=st.none() | st.integers(1, 20), length=st.integers(1, 20), room=st.integers(8, 24))
def test_texts_are_cut_as_the_tokenizer_cuts_them_and_only_when_asked(query, length, room):
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(99)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("98", 98), ("97", 97))
    asked, text = (
        n and " ".join(str(s + i) for i in range(n)) for s, n in ((1, query), (50, length))
    )
    pooling, given = Pooling((text,), asked, first=64), (asked, text) if query else (text,)
    if len(whole := tokenizer.encode(*given).ids) <= room:
        assert token_rows(tokenizer, pooling, room) == [whole]
    else:
        with pytest.raises(RequestError, match=f"Text 64 .*has {len(whole)} tokens.*truncate"):
            token_rows(tokenizer, pooling, room)
    rows = token_rows(tokenizer, replace(pooling, truncate=True), room)
    tokenizer.enable_truncation(room)
    assert rows == [tokenizer.encode(*given).ids]


def test_verify_compares_the_tokens_themselves():
    assert _misreading(Output("", 2, 0, prompt=(5, 6)), [5, 6]) is None
    assert "at place 2" in _misreading(Output("", 2, 0, prompt=(5, 7)), [5, 6])
    assert "reads 3 tokens" in _misreading(Output("", 3, 0, prompt=(5, 6)), [5, 6])


def test_a_llama_server_without_our_patch_gets_our_tokens_or_is_not_asked(stub):
    template = "{% if tools %}tools{% endif %} one two {{ messages[-1].content }}"
    append(stub / "models/stub.yaml", f"chat_template: {json.dumps(template)}")
    with hosting(stub, FAKE_RENDERS=1) as server:
        assert server.ask("stub", "Hi").usage.prompt_tokens == 3
        for fields in ({"tools": [{"function": {"name": "f"}}]}, {"presence_penalty": 1}):
            with pytest.raises(openai.BadRequestError, match="Unset OKAZU_LLAMA_SERVER"):
                server.ask("stub", "Hi", **fields)
