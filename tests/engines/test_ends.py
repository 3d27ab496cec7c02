"""Heads, output layers and added tokens, in one batch with plain adapters, against PEFT."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.harness.commands import okazu
from tests.harness.inprocess import really_hosting
from tests.harness.projects import declare
from tests.harness.reference import assert_as_peft, peft_answers, peft_scores
from tests.harness.sanitized import sanitized_server

TEXTS = ["Hello there", "A <fruit> or a <tool>, she said. " * 9 + "Grüße!"]
LABELS = ["the cat", "the dog", "the dog house", "a bird"]
# What vLLM can take, and then the rest, for each base.
AS_LORA = {
    "model": ["plain", "head-3", "head-7", "embeddings", "output-layer", "few-tokens"],
    "tied": ["tied-head", "tied-both", "tied-tokens", "head-tied"],
}
OWN = {
    "model": ["trained-tokens", "added-tokens", "added-words", "head-padded"],
    "tied": ["saved-head", "saved-tied", "added-trained"],
}


def project_of(folder, tiny, base, names, options="dtype: float32"):
    files = {f"adapters_{name}": f"base: tiny\nsource: {tiny / name}" for name in names}
    files["adapters_labelled"] = f"base: tiny\nsource: {tiny / names[0]}\nlabels: {LABELS}"
    return declare(folder, models_tiny=f"source: {tiny / base}\nslots: 5\n{options}", **files)


def scores_of(server, name, text):
    if name.startswith(("head", "labelled")):
        return server.post("/classify", model=name, input=text).json()["data"][0]["probs"]
    reply = server.client.completions.create(
        model=name, prompt=text, echo=True, logprobs=2, max_tokens=0
    )
    [choice] = reply.choices
    assert choice.text == text and choice.logprobs.token_logprobs[0] is None
    assert "".join(choice.logprobs.tokens[:-4]) in text
    return choice.logprobs.token_logprobs[1:]


def assert_mixed_as_peft(project, tiny, base, names, times, **env):
    asked = [(name, text) for name in ("tiny", *names) for text in TEXTS]
    folders = [{"adapter": None if n == "tiny" else tiny / n, "text": text} for n, text in asked]
    asked.append(("labelled", "Hello"))
    folders.append({"adapter": tiny / names[0], "text": "Hello", "labels": LABELS})
    cases = list(zip(asked, peft_scores(tiny / base, folders), strict=True)) * times
    writers = [name for name in names if not name.startswith("head")]
    answers = peft_answers(tiny / base, [(tiny / name, TEXTS[0]) for name in writers])
    random.Random(0).shuffle(cases)
    with really_hosting(project, **env) as server, ThreadPoolExecutor(3) as pool:
        supervisor = server.runner.supervisors["tiny"]
        beside = {"max_tokens": 150, "stream": True, "extra_body": {"ignore_eos": True}}

        def ask(case):
            (name, text), expected = case
            with server.ask(writers[-1], "Count.", **beside) as stream:
                if supervisor.capacity.slots > 1:
                    next(stream)
                else:
                    stream.close()
                found = scores_of(server, name, text)
            assert found == pytest.approx(expected, abs=0.002 if len(expected) < 9 else 0.005), name

        list(pool.map(ask, cases))
        for name, expected in zip(writers, answers, strict=True):
            assert_as_peft(server, name, expected)
        assert server.metric("okazu_restarts_total") == 0
        return supervisor


@pytest.mark.parametrize(
    "base", ["model", pytest.param("tied", marks=pytest.mark.suite("families"))]
)
def test_llamacpp_mixes_them_all_and_each_is_as_under_peft(tmp_path, tiny, base):
    names = AS_LORA[base] + OWN[base]
    project = project_of(tmp_path, tiny, base, names)
    supervisor = assert_mixed_as_peft(project, tiny, base, names, 2, OKAZU_MAX_RESIDENT=6)
    assert supervisor.engine_name == "llamacpp" and supervisor.capacity.adapters == 5


@pytest.mark.suite("asan")
def test_no_memory_is_misused(tmp_path, tiny):
    names = AS_LORA["model"] + OWN["model"]
    project, server = project_of(tmp_path, tiny, "model", names), sanitized_server("avx2")
    assert_mixed_as_peft(project, tiny, "model", names, 1, OKAZU_LLAMA_SERVER=server)


@pytest.mark.suite("families")
@pytest.mark.parametrize("base", AS_LORA)
def test_transformers_serves_them_all(tmp_path, tiny, base):
    names = AS_LORA[base] + OWN[base]
    project = project_of(tmp_path, tiny, base, names)
    assert_mixed_as_peft(project, tiny, base, names, 1, OKAZU_ENGINE="transformers")


@pytest.mark.suite("vllm")
@pytest.mark.parametrize("base", AS_LORA)
def test_vllm_serves_those_that_amount_to_a_lora_and_names_the_rest(tmp_path, tiny, base, capsys):
    project = project_of(tmp_path, tiny, base, AS_LORA[base] + OWN[base][:2])
    supervisor = assert_mixed_as_peft(project, tiny, base, AS_LORA[base], 1, OKAZU_ENGINE="vllm")
    assert supervisor.adapters.keys() == {*AS_LORA[base], "labelled"}
    assert capsys.readouterr().err.count("`engine: llamacpp`") == 2


@pytest.mark.parametrize(
    "engine", ["llamacpp", pytest.param("transformers", marks=pytest.mark.suite("families"))]
)
def test_each_adapter_has_its_own_text_for_an_added_token_and_no_other_has_it(
    tmp_path, tiny, engine
):
    project = project_of(tmp_path, tiny, "model", ["plain", "added-tokens", "added-words"])
    first = json.loads((tiny / "model/config.json").read_text())["vocab_size"]
    with really_hosting(project, OKAZU_ENGINE=engine) as server:

        def forced(name, token):
            [choice] = server.ask(name, "Hi", max_tokens=2, logit_bias={token: 100}).choices
            return choice.message.content, choice.finish_reason

        def tokens(name, text):
            chat = [{"role": "user", "content": text}]
            return server.post("/tokenize", model=name, messages=chat).json()["tokens"]

        assert forced("added-words", first + 1) == ("<fruit><fruit>", "length")
        assert forced("added-words", first) == ("", "stop")
        assert forced("added-tokens", first) == ("<|turn|><|turn|>", "length")
        with pytest.raises(openai.BadRequestError, match=f"no token {first}"):
            forced("plain", first)
        assert (
            first + 1 in tokens("added-words", "<fruit>")
            and max(tokens("plain", "<fruit>")) < first
        )
        # A user's text cannot open a turn.
        assert tokens("added-tokens", "<|turn|>").count(first) == tokens("added-tokens", "").count(
            first
        )
        read = server.post("/detokenize", model="added-words", tokens=[first + 1]).json()
        assert "<fruit>" in read.values()


def test_a_first_adapter_with_more_tokens_joins_a_running_server(tmp_path, tiny):
    project = project_of(tmp_path, tiny, "model", ["plain"])
    [expected] = peft_answers(tiny / "model", [(tiny / "added-tokens", TEXTS[0])])
    with really_hosting(project, OKAZU_ADMIN_KEY="admin") as server:
        for name in ("head-3", "added-tokens"):
            declare(project, **{f"adapters_{name}": f"base: tiny\nsource: {tiny / name}"})
            okazu(project, "live", "add", name, "--url", server.url, OKAZU_ADMIN_KEY="admin")
        assert server.answer("head-3", "Hi") in ("red", "green", "blue")
        assert_as_peft(server, "added-tokens", expected)
        assert server.metric("okazu_restarts_total") == 1


@pytest.mark.parametrize(
    "options",
    ["dtype: float32", pytest.param("quantize: q8_0", marks=pytest.mark.suite("verify"))],
    ids=["f32", "q8_0"],
)
def test_verify_proves_each_kind(tmp_path, tiny, options):
    names = (
        ["plain", "head-7", "output-layer", "added-words"]
        if "32" in options
        else ["wide-ends", "head-wide"]
    )
    project = project_of(tmp_path, tiny, "model" if "32" in options else "wide", names, options)
    runs = json.loads(okazu(project, "verify", *names[-3:], "--json").stdout)
    assert [run["verdict"] for run in runs] == ["passed"] * len(names[-3:])
    assert all(run["figures"]["kl"] < (1e-4 if "32" in options else 0.01) for run in runs)


def test_verify_fails_a_head_whose_rows_the_engine_got_in_another_order(
    tmp_path, tiny, monkeypatch
):
    from okazu.engines.session import Session

    async def turned(self, adapter, labels, *_):
        return [((len(labels.names) - 1 - place,), place) for place in range(len(labels.names))]

    monkeypatch.setattr(Session, "_spelt", turned)
    project = project_of(tmp_path, tiny, "model", ["plain", "head-3"])
    [run] = json.loads(okazu(project, "verify", "head-3", "--json", status=1).stdout)
    assert [check["name"] for check in run["checks"] if check["passed"] is False] == ["divergence"]
