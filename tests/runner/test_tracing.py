"""The fake engine neither embeds nor reranks. tests/service/test_tracing.py has the dialects."""

import pytest
from opentelemetry.sdk.trace import TracerProvider

from okazu.catalog.behaviour import Behaviour
from okazu.generation import Finish
from okazu.runner.meter import Meter
from okazu.runner.metrics import ModelTally
from okazu.runner.pooling import as_requests
from okazu.runner.routing import Route


@pytest.mark.parametrize(
    ("task", "query", "operation"), [("embed", None, "embeddings"), ("rerank", "Why?", "rerank")]
)
def test_many_texts_are_no_choices_and_have_no_output(task, query, operation):
    span = TracerProvider().get_tracer("test").start_span("POST")
    meter = Meter(Route("minilm", "", Behaviour(), task=task), ModelTally(), span=span)
    meter.asked(as_requests(["a text"] * 100, query, 512, False), is_cold=False)
    meter.answered("1", [Finish("stop", 128, 0), Finish("stop", 72, 0)])
    assert dict(span.attributes) == {
        "gen_ai.provider.name": "okazu",
        "gen_ai.operation.name": operation,
        "gen_ai.request.model": "minilm",
        "gen_ai.response.model": "minilm",
        "gen_ai.response.id": "1",
        "gen_ai.usage.input_tokens": 200,
    }
