"""Spans from BentoML's own server, through OpenTelemetry's exporter, to a receiver on loopback."""

import json
import secrets
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from okazu.engines.installs.folders import filled
from okazu.settings import load_settings
from tests.harness.processes import serving, until
from tests.harness.projects import append
from tests.harness.stubs import stub_project
from tests.harness.tools import uv

pytestmark = pytest.mark.suite("slow")
PROMPT = "zebra secret"
CHAT = {"model": "cron", "messages": [{"role": "user", "content": PROMPT}], "max_tokens": 3}
TEXT = {"model": "cron", "prompt": PROMPT, "max_tokens": 3}
OPENLLM = {"adapter_name": "cron", "prompt": PROMPT, "llm_config": {"max_new_tokens": 3}}
DIALECTS = [
    ("/v1/chat/completions", CHAT, "chat"),
    ("/v1/completions", TEXT, "text_completion"),
    ("/v1/responses", {"model": "cron", "input": PROMPT, "max_output_tokens": 3}, "chat"),
    ("/v1/messages", CHAT, "chat"),
    ("/generate", TEXT, "text_completion"),
    ("/completion", {"model": "cron", "prompt": PROMPT, "n_predict": 3}, "text_completion"),
]
CASES = [
    *((at, body | {"stream": on}, kind, on) for at, body, kind in DIALECTS for on in (False, True)),
    ("/v1/generate", OPENLLM, "text_completion", False),
    ("/v1/generate_stream", OPENLLM, "text_completion", True),
    ("/prompt", TEXT, "chat", False),
]
CONVENTIONS = {v for k, v in vars(gen_ai_attributes).items() if k.startswith("GEN_AI_")}
OWN_METHOD = """
    @bentoml.api
    def twice(self) -> str:
        return " ".join(okazu.LLM().generate("Hi", model=m).version for m in ("cron", "support"))
"""


def exporter():
    """A folder for PYTHONPATH."""
    wanted = f"opentelemetry-exporter-otlp-proto-http=={version('opentelemetry-sdk')}"

    def install(folder):
        uv(folder, "pip", "install", "--python", sys.executable, "--target", folder, wanted)

    return filled(load_settings().home / f"tests-otlp-{version('opentelemetry-sdk')}", install)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(body := self.rfile.read(int(self.headers["Content-Length"])))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        receiver.received, receiver.spans = [], []
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, fake, receiver):
    service = (project := stub_project(tmp_path_factory.mktemp("traced"))) / "service.py"
    otlp = {"protocol": "http", "endpoint": f"http://127.0.0.1:{receiver.server_port}/v1/traces"}
    tracing = {"exporter_type": "otlp", "sample_rate": 1.0, "otlp": otlp}
    service.write_text(service.read_text().replace("name=", f"tracing={tracing}, name="))
    append(service, OWN_METHOD)
    with serving(project, PYTHONPATH=exporter(), OTEL_BSP_SCHEDULE_DELAY=50, **fake) as server:
        yield server


def plain(value):
    found = getattr(value, value.WhichOneof("value"))
    return [*map(plain, found.values)] if value.HasField("array_value") else found


def send(server, route, body):
    trace = secrets.token_hex(16)
    headers = {"traceparent": f"00-{trace}-{secrets.token_hex(8)}-01"}
    return trace, server.call("POST", route, body, headers=headers)


@pytest.fixture
def traced(server, receiver):
    def call(route, body):
        trace, reply = send(server, route, body)
        [span] = until(lambda: [each for each in receiver.spans if each.trace_id.hex() == trace])
        [line] = until(lambda: [each for each in server.log.splitlines() if trace in each][-1:])
        assert json.loads(line)["span_id"] == span.span_id.hex()
        assert b"zebra" not in b"".join(receiver.received)
        found = {each.key: plain(each.value) for each in span.attributes}
        own = {key: value for key, value in found.items() if key.startswith(("gen_ai.", "error."))}
        assert own.keys() <= CONVENTIONS | {"error.type"}
        return reply, {key.removeprefix("gen_ai."): value for key, value in own.items()}, span

    return call


@pytest.mark.parametrize(("route", "body", "operation", "is_stream"), CASES)
def test_each_dialects_span_describes_its_generation(traced, route, body, operation, is_stream):
    reply, found, span = traced(route, body)
    assert "zebra" in reply.text and not span.status.code
    assert found == {
        "provider.name": "okazu",
        "operation.name": operation,
        "request.model": "stub:cron",
        "request.max_tokens": 3,
        "response.model": "cron@1",
        "response.id": reply.headers["X-Okazu-Answer"],
        "response.finish_reasons": ["length"],
        "usage.input_tokens": 2,
        "usage.output_tokens": 3,
        **({"request.stream": True} if is_stream else {}),
    }


def test_a_span_has_the_settings_but_no_stop_string(traced):
    given = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 2**63 - 1}
    given |= {"frequency_penalty": 0.1, "presence_penalty": 0.2}
    _, found, _ = traced("/v1/chat/completions", CHAT | given | {"n": 2, "stop": ["zebra"]})
    assert {name: found[f"request.{name}"] for name in given} == given
    assert isinstance(found["request.top_k"], float) and found["request.choice.count"] == 2
    assert found["response.finish_reasons"] == ["stop", "stop"]


def test_a_refusal_names_its_model_and_code_but_is_no_fault_of_the_server(traced):
    reply, found, span = traced("/v1/completions", TEXT | {"prompt": "zebra " * 100_000})
    assert reply.status_code == 400 and not span.status.code
    assert (found["error.type"], found["request.model"]) == ("context_length_exceeded", "stub:cron")


def test_a_stream_that_fails_after_its_200_is_an_error(traced):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}}
    body = CHAT | {"stream": True, "response_format": form}
    reply, found, span = traced("/v1/chat/completions", body)
    assert reply.status_code == 200 and span.status.code == span.status.STATUS_CODE_ERROR
    assert (found["error.type"], found["output.type"]) == ("invalid_answer", "json")


def test_an_own_method_is_not_described_as_one_of_its_generations(traced):
    reply, found, _ = traced("/twice", {})
    assert reply.text == "cron@1 support@1" and not found


def test_the_text_log_has_the_callers_trace_id_with_no_exporter_too(stub, fake):
    with serving(stub, OKAZU_LOG_FORMAT="text", **fake) as server:
        trace, _ = send(server, "/v1/completions", TEXT | {"stream": True, "novelty": 1})
        until(lambda: "'/v1/completions' 200" in server.log)
        lines = [line for line in server.log.splitlines() if f"(trace={trace}," in line]
    assert len(lines) == 2 and "novelty" in lines[0] and "'/v1/completions' 200" in lines[1]
