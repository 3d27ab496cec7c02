"""Embedding and reranking models, beside a chat model, against sentence-transformers."""

import json

import numpy as np
import pytest

from tests.clients.test_clients import printed
from tests.harness import commands
from tests.harness.processes import serving
from tests.harness.projects import CRON, CRON_PROMPT, append, example_project
from tests.harness.tools import GATEWAYS

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Cats sleep a lot.", "Oslo is the capital of Norway.", "Bread needs yeast.", "Røros 狐"]
QUERY = "What is Norway's capital?"


@pytest.fixture(scope="module")
def retrieval(tmp_path_factory, entries):
    project = example_project(tmp_path_factory.mktemp("retrieval"))
    for source, name in ((EMBEDDER, "embedder"), (RERANKER, "reranker")):
        commands.okazu(project, "add", source, "--name", name, "--engine", "llamacpp")
        commands.okazu(project, "add", name, "--quantize", "q8_0", "--name", f"{name}-q8")
    append(project / "models/smollm2-q8.yaml", "slots: 2")
    return project


@pytest.mark.parametrize(
    ("engine", "suffix"),
    [
        ("llamacpp", ""),
        pytest.param("llamacpp", "-q8", marks=pytest.mark.suite("families")),
        pytest.param("vllm", "", marks=pytest.mark.suite("vllm")),
    ],
)
def test_verify_finds_sentence_transformers_embeddings_and_order(retrieval, engine, suffix):
    names = [f"embedder{suffix}", f"reranker{suffix}"]
    printed = commands.okazu(retrieval, "verify", *names, "--engine", engine, "--json").stdout
    figures = {each["name"]: each["figures"] for each in json.loads(printed)}
    print(figures)
    assert figures.keys() == set(names)
    assert figures[names[0]]["cosine"] >= (0.99 if suffix else 0.999)
    assert figures[names[1]]["agreement"] >= (0.95 if suffix else 0.99)


def test_an_export_keeps_the_pooling_and_an_adapter_is_refused(retrieval, tmp_path):
    commands.okazu(retrieval, "export", "embedder", tmp_path / "copy")
    assert (tmp_path / "copy/1_Pooling/config.json").exists()
    refusal = commands.refusal(
        retrieval, "add", "adapters/cron", "--name", "a", "--base", "embedder"
    )
    assert "takes no adapters" in refusal


@pytest.fixture(scope="module")
def server(retrieval):
    names = "embedder", "smollm2-q8", "reranker"
    with serving(retrieval, *names, "--engine", "llamacpp", OKAZU_API_KEY="key") as server:
        yield server


def test_openais_client_gets_embeddings_beside_a_chat_model(server):
    def embedded(given, **fields):
        reply = server.client.embeddings.create(model="embedder", input=given, **fields)
        return np.array([each.embedding for each in reply.data])

    many = embedded(TEXTS * 40)
    assert many.shape == (160, 384) and np.allclose(many[:4], many[-4:], atol=2e-3)
    assert np.argmax(many[:4] @ embedded(QUERY, encoding_format="float")[0]) == 1
    cut = embedded(["", "long " * 99_999], dimensions=64, extra_body={"truncate": True})
    assert np.linalg.norm(cut, axis=1) == pytest.approx(1)
    assert server.answer("cron", CRON_PROMPT) == CRON
    assert server.post("/v1/completions", prompt="Hi").json()["model"] == "smollm2-q8"


def test_documents_are_ranked_and_a_model_of_another_kind_is_refused(server):
    fields = {"query": QUERY, "documents": [*TEXTS, "x " * 900], "top_n": 2}
    found = server.post("/v1/rerank", **fields, truncate=True).json()
    best, _ = found["results"]
    assert (best["index"], best["document"]["text"]) == (1, TEXTS[1])
    for route, body, fix in (
        ("/v1/embeddings", {"model": "cron", "input": "a"}, "cannot embed"),
        ("/v1/completions", {"model": "reranker", "prompt": "a"}, "call /v1/rerank"),
        ("/v1/rerank", fields, "Text 4 with the query has 910 tokens"),
        ("/v1/embeddings", {"input": ["a"] * 70 + ["a " * 255]}, "Text 70 has 257 tokens"),
        ("/v1/embeddings", {"input": "a " * 99_999}, "set truncate to true"),
        ("/v1/embeddings", {"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
    ):
        reply = server.call("POST", route, body)
        assert reply.status_code == 400 and fix in reply.text


def test_any_script_a_long_word_and_a_long_query_give_sentence_transformers_results(
    server, context
):
    def reference(name, length, texts, queries):
        given = {"folder": context.store.versions(name)[0].path, "trusted": False, "length": length}
        given |= {"texts": texts, "queries": queries}
        return np.array(
            context.jobs.run("", "poolers.reference", fix="", tools="training", **given)
        )

    texts = ["주문", "장미", "a1" * 64, "İstanbul ß", "word " * 254]
    found = [
        each["embedding"] for each in server.post("/v1/embeddings", input=texts).json()["data"]
    ]
    assert np.sum(found * reference("embedder", 256, texts, None), axis=1).min() > 0.9999
    query, texts = "Oslo " * 338 + QUERY, [TEXTS[1], "주문 " * 9, "x " * 900]
    results = server.post("/v1/rerank", query=query, documents=texts, truncate=True).json()[
        "results"
    ]
    scores = [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
    assert scores == pytest.approx(reference("reranker", 512, texts, [query])[0], abs=0.03)


def test_langchain_retrieves_and_litellm_embeds_and_ranks(server):
    code = f"""
import os
os.environ["OPENAI_BASE_URL"] = "http://localhost:3000/v1"
import litellm
litellm.suppress_debug_info = True
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False)
retriever = InMemoryVectorStore.from_texts({TEXTS}, embeddings).as_retriever()
print(retriever.invoke({QUERY!r})[0].page_content)
print(len(litellm.embedding("openai/embedder", ["a"]).data[0]["embedding"]))
fields = dict(api_base="http://localhost:3000", api_key="key")
print(litellm.rerank("cohere/reranker", {QUERY!r}, {TEXTS}, **fields).results[0]["index"])
"""
    assert printed(server, GATEWAYS, code)[-3:] == [TEXTS[1], "384", "1"]
