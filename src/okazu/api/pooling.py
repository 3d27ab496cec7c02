"""`/v1/embeddings`, as OpenAI has it, and `/v1/rerank`, as Cohere, Jina and vLLM have it."""

import uuid
from base64 import b64encode
from collections.abc import AsyncIterator
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from okazu.api.bodies import ANY, Fields, read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.replies import JSON, Reply
from okazu.api.unsupported import POOLING
from okazu.generation import RequestError
from okazu.runner.pooling import pooled, submit_texts

MAX_TEXTS = 2048


def _texts(value: object) -> object:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, int | list) for item in items):
        raise ValueError(
            "it holds token ids, which may be another tokenizer's. Send texts; in LangChain, set "
            "check_embedding_ctx_length=False"
        )
    return [item.get("text") if isinstance(item, dict) else item for item in items]


_Texts = Annotated[
    list[str], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True), BeforeValidator(_texts)
]


class _PoolingRequest(Fields):
    neutral: ClassVar = {"user": ANY}
    unsupported: ClassVar = POOLING

    model: str | None = None
    truncate: bool | Literal["END", "NONE"] | None = None
    truncate_prompt_tokens: Literal[-1] | None = None

    @property
    def cuts(self) -> bool | None:
        """In our words, Cohere's or vLLM's."""
        if self.truncate is None:
            return True if self.truncate_prompt_tokens else None
        return self.truncate in (True, "END")


class EmbeddingRequest(_PoolingRequest):
    input: _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class RerankRequest(_PoolingRequest):
    synonyms: ClassVar = {"top_k": "top_n", "texts": "documents"}

    query: str = Field(min_length=1)
    documents: _Texts
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True


async def _embeddings(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, EmbeddingRequest)
    route = runner.routes.find(body.model, "embed")
    facts = runner.model(route).facts
    if (body.dimensions or 0) > facts.hidden_size:
        message = f"{route.model} gives {facts.hidden_size} dimensions. Ask for no more."
        raise RequestError(message, param="dimensions")
    sequences = submit_texts(runner, route, body.input, None, body.cuts)

    async def whole() -> AsyncIterator[bytes]:
        vectors, tokens = await pooled(sequences, facts, body.dimensions)
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": row.tolist() if body.encoding_format == "float" else b64encode(row),
            }
            for index, row in enumerate(vectors)
        ]
        yield to_json({"object": "list", "data": data, **_ending(route.model, tokens)})

    return Reply(sequences, whole(), JSON)


async def _rerank(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, RerankRequest)
    route = runner.routes.find(body.model, "rerank")
    sequences = submit_texts(runner, route, body.documents, body.query, body.cuts)

    async def whole() -> AsyncIterator[bytes]:
        scores, tokens = await pooled(sequences, runner.model(route).facts)
        results = [
            {"index": index, "relevance_score": float(scores[index, 0])}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index in np.argsort(-scores[:, 0], kind="stable")[: body.top_n].tolist()
        ]
        identity = f"rerank-{uuid.uuid4().hex}"
        yield to_json({"id": identity, "results": results, **_ending(route.model, tokens)})

    return Reply(sequences, whole(), JSON)


def _ending(model: str, tokens: int) -> dict[str, object]:
    return {"model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


ENDPOINTS = [
    Endpoint("POST", "/v1/embeddings", _embeddings, EmbeddingRequest),
    *(Endpoint("POST", f"{at}/rerank", _rerank, RerankRequest) for at in ("/v1", "/v2", "")),
]
