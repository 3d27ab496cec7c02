import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from okazu.engines import vllm
from okazu.engines.families import FAMILIES, THINK, family_of, in_family_terms
from okazu.engines.installs.llamacpp_build import llama_source
from okazu.engines.reasoning import Parting
from okazu.generation import Chat, GenerationRequest, Message, RequestError, Tool, ToolCall
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from tests.engines.sizes import GPUS, SOCKET, model
from tests.engines.test_fields import Recorder, Sent
from tests.harness.inprocess import hosting
from tests.harness.processes import run
from tests.harness.projects import ROOT, append
from tests.harness.stubs import add_adapter

# Each of llama.cpp's real templates, and the family that it must be taken for.
TEMPLATES = {
    "openai-gpt-oss-120b": "gpt-oss",
    "google-gemma-4-31B-it": "Gemma 4",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek V3.2",
    "deepseek-ai-DeepSeek-V4": "DeepSeek V4",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek V3.1",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DeepSeek R1",
    "Kimi-K2-Thinking": "Kimi K2 Thinking",
    "moonshotai-Kimi-K2": "Kimi K2",
    "GLM-4.6": "GLM",
    "GLM-4.7-Flash": "GLM",
    "MiniMax-M2": "MiniMax M2",
    "Qwen3.5-4B": "Qwen3.5",
    "Qwen3-Coder": "Qwen3-Coder",
    "Qwen-Qwen3-0.6B": "Qwen3",
    "Qwen-QwQ-32B": "Qwen3",
    "Qwen-Qwen2.5-7B-Instruct": "Qwen2.5",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Magistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama 3",
    "HuggingFaceTB-SmolLM3-3B": "another that writes <think>",
    "LFM2.5-Instruct": "unlisted",
    "google-gemma-2-2b-it": "unlisted",
}
REASONING = "{# </think> #}{{ '</think>' if enable_thinking is false }}{{ tools }}<tool_call>"
REASONING += "{% for m in messages %}{{ m.content }}{% endfor %}"
HARMONY = FAMILIES[0].thought


def real_template(name):
    return (llama_source(load_settings()) / f"models/templates/{name}.jinja").read_text()


@pytest.mark.suite("engines")
def test_each_real_template_is_taken_for_its_family():
    assert {name: family_of(real_template(name)).name for name in TEMPLATES} == TEMPLATES


@pytest.mark.suite("engines")
def test_the_parser_that_vllm_is_given_reads_the_call_that_the_template_writes(entries):
    cases = {}
    for name in TEMPLATES:
        args = vllm.launch(model(template=real_template(name)), GPUS, SOCKET).args
        flags = dict(itertools.pairwise(args))
        parsers = flags.get("--tool-call-parser"), flags.get("--reasoning-parser")
        cases |= {name: [real_template(name), *parsers]} if parsers[0] else {}
    # llama.cpp's copy of this one is not for transformers. The two write their calls alike.
    cases["Kimi-K2-Thinking"][0] = cases["moonshotai-Kimi-K2"][0]
    python = vllm.install(load_settings(), Hardware.detect())
    script = ROOT / "tests/harness/vllm_parsers.py"
    printed = run(None, python, "-P", script, entries["smollm2"], stdin=json.dumps(cases)).stdout
    expected = {key: [["weather", {"city": "Oslo"}]] for key in cases}
    # Its parser needs a vocabulary that it downloads, so only its names are checked.
    expected["openai-gpt-oss-120b"] = "registered"
    assert json.loads(printed.splitlines()[-1]) == expected


@pytest.mark.anyio
async def test_on_vllm_tools_of_an_unlisted_family_are_refused_unless_a_parser_is_named():
    chat = Chat((Message("user", "Hi"),), (Tool("f", "", {}),))
    for args, outcome in (("", RequestError), ("--tool-call-parser=xlam", Sent)):
        served = model(template="{{ tools }}", engine_args=args)
        with pytest.raises(outcome, match=r"does not know how m writes a tool call|messages"):
            await anext(
                vllm.VllmSession(Recorder(), served, None).answer(
                    None, GenerationRequest(chat), 1000
                )
            )
    assert "--enable-auto-tool-choice" in vllm.launch(served, GPUS, SOCKET).args


@pytest.mark.parametrize(
    ("thought", "prompt", "output", "parts"),
    [
        (THINK, "", "<think>\nA < b.\n</think>\n\nYes <think>", ("A < b.", "Yes <think>")),
        (THINK, "<think>\n", "Hm.\n\nSo.</think>Yes", ("Hm.\n\nSo.", "Yes")),
        (THINK, "<think>\n\n</think>\n\n", "<b>Yes</b>", ("", "<b>Yes</b>")),
        (THINK, "", "<think>Cut </thi", ("Cut </thi", "")),
        (THINK, "", "<thi", ("", "<thi")),
        (HARMONY, "", f"{HARMONY.opens}Hm<|end|>{''.join(HARMONY.headers)}Yes", ("Hm", "Yes")),
        (HARMONY, "", f"{HARMONY.headers[1]}Yes", ("", "Yes")),
    ],
)
@given(data=st.data())
def test_reasoning_is_parted_the_same_however_it_is_cut(thought, prompt, output, parts, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(output)))))
    parting = Parting(thought, prompt)
    pieces = [parting.feed(output[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert tuple(map("".join, zip(*pieces, parting.feed("", last=True), strict=True))) == parts


def test_mistrals_ids_get_nine_characters_and_each_result_keeps_its_call():
    ids = ["call_1", "call_2", "Abc123xyz"]
    calls = Message("assistant", "", tool_calls=tuple(ToolCall(each, "f", "{}") for each in ids))
    chat = Chat((calls, *(Message("tool", "", tool_call_id=each) for each in ids)))
    made, *results = in_family_terms(chat, "[TOOL_CALLS]").messages
    fitted = [call.id for call in made.tool_calls]
    assert fitted == [each.tool_call_id for each in results] and fitted[2] == ids[2]
    assert len(set(fitted)) == 3 and all(len(each) == 9 and each.isalnum() for each in fitted)
    assert in_family_terms(chat, "<tool_call>") == chat


@pytest.mark.parametrize(
    ("template", "effort", "variables", "tokens"),
    [
        (REASONING, "none", {"enable_thinking": False, "thinking": False}, None),
        (REASONING, "low", {"enable_thinking": True, "thinking": True}, 1024),
        (REASONING, "high", {"enable_thinking": True, "thinking": True}, None),
        ("{% if add_generation_prompt %}<think>", "none", None, 0),
        ("<|channel|>", "minimal", {"reasoning_effort": "low"}, None),
        ("{{ messages }}", "low", None, None),
    ],
)
def test_an_effort_is_put_as_the_template_takes_it(template, effort, variables, tokens):
    chat = in_family_terms(Chat((), reasoning_effort=effort), template)
    assert (chat.template_variables, chat.reasoning_tokens) == (variables, tokens)


def test_reasoning_is_apart_counted_and_follows_what_is_declared(stub):
    append(stub / "models/stub.yaml", f"chat_template: {json.dumps(REASONING)}")
    add_adapter(stub, "inline", "reasoning: Inline")
    add_adapter(stub, "quiet", "generation: {reasoning_effort: off}")
    add_adapter(stub, "secret", "reasoning: inline\noutput: {redact: 'yes'}")
    with hosting(stub) as server:
        reply = server.ask("stub", "think", max_tokens=2)
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm yes", "base think")
        assert reply.usage.completion_tokens_details.reasoning_tokens == 2
        assert server.post("/prompt", prompt="think", max_tokens=2).text == "base think"
        assert server.answer("inline", "think").startswith("<think>\nHm yes\n</think>\n\ninline:")
        assert server.answer("secret", "think").startswith("<think>\nHm [redacted]\n</think>")

        def reasons(name, **fields):
            return hasattr(
                server.ask(name, "think", **fields).choices[0].message, "reasoning_content"
            )

        assert not reasons("stub", reasoning_effort="none") and not reasons("quiet")
        assert reasons("quiet", reasoning_effort="high")


def test_an_adapter_with_its_own_template_takes_tools_if_it_writes_calls_as_its_model_does(stub):
    append(stub / "models/stub.yaml", f"chat_template: {json.dumps(REASONING)}")
    templates = {"same": "{# Unsloth #}" + REASONING, "other": "{{ tools }}[TOOL_CALLS]"}
    for name, template in templates.items():
        add_adapter(stub, name, f"chat_template: {json.dumps(template)}")
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "f"}}]}
    with hosting(stub) as server:
        server.post("/v1/chat/completions", model="same", **body)
        refused = server.call("POST", "/v1/chat/completions", body | {"model": "other"})
        assert refused.status_code == 400 and "writes tool calls otherwise" in refused.text
