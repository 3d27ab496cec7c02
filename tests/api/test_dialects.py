import json

import httpx
import openai
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.api.conftest import served_by
from tests.harness.projects import CRON, CRON_PROMPT, as_chat

FRANCE = "The capital of France is"


def events(reply):
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def texts_by_dialect(server, model, prompt, stop):
    """Each dialect's text, whole and streamed."""
    fields = {"temperature": 0, "max_tokens": 12}
    body = {"model": model, "prompt": prompt, "stop": stop, **fields}
    yield server.post("/v1/completions", **body).json()["choices"][0]["text"]
    chunks = events(server.post("/v1/completions", **body, stream=True))
    yield "".join(chunk["choices"][0]["text"] for chunk in chunks)
    yield server.post("/generate", **body).json()["completion"]
    yield json.loads(server.post("/generate", **body, stream=True).text.splitlines()[-1])[
        "completion"
    ]
    yield server.post("/completion", **body).json()["content"]
    yield "".join(c["content"] for c in events(server.post("/completion", **body, stream=True)))
    yield server.post("/prompt", **body, raw=True).text
    body = {"adapter_name": model, "prompt": prompt, "stop": stop, "llm_config": fields}
    yield server.post("/v1/generate", **body).json()["outputs"][0]["text"]
    chunks = [each["outputs"][0] for each in events(server.post("/v1/generate_stream", **body))]
    assert all(chunk["token_ids"] for chunk in chunks)
    yield "".join(chunk["text"] for chunk in chunks)


@served_by(fake="quick", vllm="vllm")
@settings(max_examples=3)
@example(model="smollm2", unit=["🦊", "狐"], stop=[])
@example(model="filtered", unit=["🦊", "狐"], stop=["猫"])
@given(
    model=st.sampled_from(["smollm2", "filtered"]),
    unit=st.lists(
        st.sampled_from(["🦊", "狐", "猫", " é", "12", " *", "\n"]), min_size=1, max_size=3
    ),
    stop=st.lists(st.sampled_from(["狐", "🦊狐", "é1", "\n\n", "2 "]), max_size=2),
)
def test_a_stream_gives_the_whole_answers_text_in_every_dialect(server, model, unit, stop):
    prompt = "".join(unit) * 5
    texts = list(texts_by_dialect(server, model, prompt, stop))
    assert len(set(texts)) == 1, texts
    assert not any(each in texts[0] for each in stop)
    fields = {"max_tokens": 8, "stop": stop}
    chunks = server.ask(model, prompt, stream=True, **fields)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == server.answer(model, prompt, **fields)


def test_generate_answers_in_both_shapes(server):
    fields = {"temperature": 0, "max_tokens": 1}
    one = server.post("/generate", prompt=FRANCE, n=2, **fields).json()
    assert one == {"completion": " Paris", "text": [f"{FRANCE} Paris"] * 2}
    both = server.post("/generate", prompt=[FRANCE, "One, two,"], **fields).json()
    assert both["completion"] == [" Paris", " three"]


@served_by(fake="quick")
def test_a_beam_search_is_real_or_refused(server):
    body = {"prompt": "Once upon a", "use_beam_search": True, "n": 3, "max_tokens": 4}
    reply = server.call("POST", "/generate", body | {"temperature": 0})
    if server.engine_name != "vllm":
        assert reply.status_code == 400 and "serve the model on vllm" in reply.text
        return
    beams = reply.json()["text"]
    assert len(set(beams)) == 3 and beams[0].startswith("Once upon a time")
    body |= {"prompt": as_chat(CRON_PROMPT), "model": "cron", "temperature": 0}
    assert server.post("/generate", **body).json()["completion"] == CRON[:4]


def test_llama_servers_fields_are_read_or_refused(server):
    body = {"prompt": as_chat(CRON_PROMPT), "model": "cron", "temperature": 0, "n_predict": -1}
    reply = server.post("/completion", **body, mirostat=0, cache_prompt=True, n_probs=2).json()
    assert (reply["content"], reply["stop"], reply["stop_type"]) == (CRON, True, "eos")
    assert len(reply["completion_probabilities"][0]["top_logprobs"]) == 2
    for field in ({"mirostat": 2}, {"grammar": "root ::= x"}, {"lora": [{"id": 0}]}):
        refused = server.call("POST", "/completion", body | field)
        assert refused.status_code == 400 and next(iter(field)) in refused.text
    assert httpx.get(f"{server.url}/health").json() == {"status": "ok"}


def test_openllms_token_ids_are_the_real_ones(server):
    def generate(prompt, count):
        config = {"temperature": 0, "max_new_tokens": count}
        return server.post("/v1/generate", prompt=prompt, llm_config=config).json()

    before = "🦊狐" * 5
    reply = generate(before, 10)
    [output] = reply["outputs"]
    assert output["text"].startswith("🦊狐") and -20 < output["cumulative_logprob"] < 0
    whole = generate(before + "🦊狐", 1)["prompt_token_ids"]
    assert (reply["prompt_token_ids"] + output["token_ids"])[: len(whole)] == whole
    assert generate("1234", 1)["prompt_token_ids"] == [33, 34, 35, 36]
    messages = [{"role": "user", "content": "Hi"}]
    rendered = server.post("/v1/helpers/messages", messages=messages, add_generation_prompt=True)
    assert rendered.text == as_chat("Hi")


def test_declared_defaults_and_the_template_hold_until_a_request_says_otherwise(server):
    assert (
        server.post("/generate", model="asked", prompt=CRON_PROMPT).json()["completion"] == "30 6"
    )
    assert server.post("/prompt", model="asked", prompt=CRON_PROMPT, max_tokens=40).text == CRON
    echoed = json.loads(server.post("/v1/metadata").json()["configuration"])
    reply = server.post("/v1/generate", adapter_name="asked", prompt=CRON_PROMPT, llm_config=echoed)
    assert reply.json()["outputs"][0]["text"] == "30 6"


@served_by(vllm="vllm")
def test_filters_rewrite_the_answer_and_nothing_gives_the_rest_away(server):
    plain, cut = server.ask("cron", CRON_PROMPT), server.ask("filtered", CRON_PROMPT)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("# 6 ", "stop")
    assert cut.usage.prompt_tokens == plain.usage.prompt_tokens
    assert 6 <= cut.usage.completion_tokens < plain.usage.completion_tokens
    assert server.answer("shouted", CRON_PROMPT) == f"<{CRON}>"
    body = {"model": "filtered", "prompt": "猫" * 12, "temperature": 0}
    [blocked] = server.client.completions.create(**body).choices
    assert (blocked.text, blocked.finish_reason) == ("", "content_filter")
    with pytest.raises(openai.BadRequestError, match="would show"):
        server.ask("filtered", CRON_PROMPT, logprobs=True)
    with pytest.raises(openai.BadRequestError, match="would bypass"):
        server.ask("filtered", "Hi", tools=[{"function": {"name": "f"}}])
    body = {
        "adapter_name": "filtered",
        "prompt": as_chat(CRON_PROMPT),
        "llm_config": {"temperature": 0},
    }
    three = 35
    assert three not in server.post("/v1/generate", **body).json()["outputs"][0]["token_ids"]
