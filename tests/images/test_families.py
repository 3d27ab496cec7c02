"""A tiny model of each family reads images as transformers and PEFT do, on each of its engines."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import pytest

from okazu.store.lock import Lock
from tests.harness.commands import okazu
from tests.harness.images import chat, gap, image_models, peft_steps, picture, saved, served_steps
from tests.harness.inprocess import really_hosting
from tests.harness.projects import append, declare
from tests.harness.sanitized import sanitized_server

KINDS = ("idefics3", "gemma3", "qwen3_vl", "mistral3")
ADAPTERS = ("one", "other", "eyes", "small", "normed")
TOLERANCE = 0.02


def cases():
    for kind in KINDS:
        suite = "engines" if kind in ("idefics3", "qwen3_vl") else "vision"
        yield pytest.param(kind, "llamacpp", marks=pytest.mark.suite(suite))
        if kind != "gemma3":
            yield pytest.param(kind, "vllm", marks=pytest.mark.suite("vision"))


@pytest.mark.parametrize(("kind", "engine"), list(cases()))
def test_adapters_read_images_as_under_peft_at_the_same_time(
    tmp_path, entries, kind, engine, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    made, project = image_models(entries, kind), declare(tmp_path)
    okazu(project, "add", made / "model", "--name", "tiny")
    append(project / "models/tiny.yaml", f"dtype: float32\nengine: {engine}\nslots: 4")
    declare(
        project, **{f"adapters_{name}": f"base: tiny\nsource: {made / name}" for name in ADAPTERS}
    )
    wide, tall = tmp_path / "wide.png", tmp_path / "tall.png"
    picture(0, (333, 90)).save(wide)
    picture(1, (41, 59)).save(tall)

    has_lora = (kind, engine) != ("mistral3", "vllm")
    names = ["tiny", *(ADAPTERS[:4] if has_lora else ())]
    asked = [(name, (wide, "What is it?")) for name in names]
    asked += [(names[has_lora], ("Is", tall, "like", wide, "or not?")), (names[-1], ("No image.",))]
    folders = [(None if name == "tiny" else made / name, parts) for name, parts in asked]
    expected = peft_steps(made / "model", folders)

    with really_hosting(project) as server, ThreadPoolExecutor(len(asked)) as pool:
        for _ in range(2):  # The second time, each finds its own image cached, or another's.
            found = list(pool.map(lambda case: served_steps(server, *case), asked))
            gaps = list(map(gap, found, expected))
            print(kind, engine, [f"{each:.4f}" for each in gaps])
            assert max(gaps) < TOLERANCE, gaps
        spelt = {"model": "tiny", "messages": chat(wide, "<|im_end|>"), "max_tokens": 1}
        status = server.call("POST", "/v1/chat/completions", spelt).status_code
        assert status == (400 if engine == "vllm" else 200)
        for name in ["normed", *(() if has_lora else ["one"])]:
            body = {"model": name, "messages": chat(wide, "Hi")}
            refused = server.call("POST", "/v1/chat/completions", body)
            assert refused.status_code == 400 and f"{name} takes no images" in refused.text
            assert server.ask(name, "Hi", max_tokens=1).usage.completion_tokens == 1
    if has_lora:
        assert gap(found[1], found[2]) > 10 * TOLERANCE < gap(found[0], found[3])

    runs = json.loads(okazu(project, "verify", "tiny", "--json", status=int(not has_lora)).stdout)
    # With no LoRA on the encoder, nothing is left of this one.
    assert [run["adapter"] for run in runs if not run["passed"]] == ([] if has_lora else ["eyes"])
    passed = {run["adapter"]: {c["name"] for c in run["checks"] if c["passed"]} for run in runs}
    assert "images" in passed[None] and not {"images", "encoder"} & passed["normed"]
    for name in names[1:]:
        assert {"images", "encoder", "effect"} <= passed[name], name


@pytest.mark.suite("vision")
def test_vllm_serves_only_gemmas_text_and_says_so(tmp_path, entries):
    source, project = image_models(entries, "gemma3") / "model", declare(tmp_path)
    added = okazu(project, "add", source, OKAZU_ENGINE="vllm")
    assert "for text alone" in added.stderr and not Lock.of(project).models["model"].encoder


@pytest.mark.suite("asan")
def test_no_memory_is_misused_when_clients_leave_amid_their_images(seeing):
    def ask(seed):
        messages = chat(*(saved(picture(seed + each)) for each in range(10)))
        fields = {"model": ("tiny", "one", "other")[seed % 3], "max_tokens": 3, "stream": True}
        fields["timeout"] = 0.05 * seed if seed % 2 else 120
        with suppress(openai.APITimeoutError, httpx.ReadTimeout):
            list(server.client.chat.completions.create(messages=messages, **fields))

    with really_hosting(seeing, OKAZU_LLAMA_SERVER=sanitized_server("avx2")) as server:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(ask, range(18)))
        assert served_steps(server, "one", (saved(picture()), "What?"))["logprobs"]
        assert server.metric("okazu_restarts_total") == 0
