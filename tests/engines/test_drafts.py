"""On the real llama.cpp, drafts save steps and change nothing else."""

import json
import platform
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.processes import serving
from tests.harness.projects import ROOT, TICKET, TICKET_PROMPT, append, example_project

HELD_OUT = (ROOT / "adapters/support-held-out.jsonl").read_text().splitlines()
PROMPTS = [json.loads(line)["messages"][0]["content"] for line in HELD_OUT[:8]]
PASSAGE = " The red fox ran over the old bridge, and then it slept under a tall green tree. Ünï ☃"
HAS_KERNELS = platform.machine() == "x86_64"
NAMES = ("the_customer_account_number", "whether_a_refund_was_asked_for")
SCHEMA = {
    "type": "object",
    "properties": dict(zip(NAMES, [{"enum": [1, 2]}, {"type": "boolean"}], strict=True)),
    "required": NAMES,
    "additionalProperties": False,
}


@pytest.fixture(
    scope="module",
    params=[pytest.param("dtype: float32", marks=pytest.mark.suite("families")), "quantize: q8_0"],
)
def server(request, tmp_path_factory, entries):
    """`support` drafts from its records, `bare` from none, and `plain` not at all."""
    project = example_project(tmp_path_factory.mktemp("drafts"))
    (project / "models/m.yaml").write_text(f"base: smollm2\n{request.param}\nslots: 4")
    wrong = '"it is one of those days when not a thing goes as it was meant to go'
    rows = [{"prompt": str(i), "completion": f'{i}": {wrong}{i}", {wrong}'} for i in range(40)]
    (project / "adapters/wrong.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, drafts in (("bare", "on"), ("plain", "off"), ("wrong", "wrong.jsonl")):
        (file := project / f"adapters/{name}.yaml").write_text("base: smollm2\nsource: ./support\n")
        append(file, f"drafts: {drafts}")
    with serving(project, "m", OKAZU_ENGINE="llamacpp") as server:
        # With our kernels, a quantized token's arithmetic does not depend on its batch.
        server.rounding = 1e-3 if "float32" in request.param else 0 if HAS_KERNELS else 0.1
        yield server


def counted(server, name, ask):
    """What `ask` returns, and how many tokens were drafted and accepted meanwhile."""
    metrics = ("okazu_drafted_tokens_total", "okazu_accepted_tokens_total")
    before = [server.metric(each, adapter=name) for each in metrics]
    result = ask(name)
    after = [server.metric(each, adapter=name) for each in metrics]
    return result, after[0] - before[0], after[1] - before[1]


def assert_same(server, found, expected):
    assert [each.token for each in found] == [each.token for each in expected]
    logprobs = pytest.approx([each.logprob for each in expected], abs=server.rounding)
    assert [each.logprob for each in found] == logprobs


@pytest.mark.parametrize("users", [1, 4])
def test_greedy_answers_and_their_logprobs_are_the_same(server, users):
    def ask(name, users=users):
        with ThreadPoolExecutor(users) as pool:
            replies = pool.map(lambda prompt: server.ask(name, prompt, logprobs=True), PROMPTS)
            return [token for reply in replies for token in reply.choices[0].logprobs.content]

    expected, *none = counted(server, "plain", lambda name: ask(name, 1))
    found, drafted, accepted = counted(server, "support", ask)
    assert_same(server, found, expected)
    assert none == [0, 0]
    if users == 1 or not server.rounding:
        assert accepted > 0.5 * len(found) and accepted > 0.8 * drafted


def test_a_seed_draws_the_same_tokens_so_the_distribution_is_the_same(server):
    def ask(name):
        # Among the thousands of least likely tokens, float32's rounding would decide the draw.
        fields = {"temperature": 2, "frequency_penalty": 1.5, "extra_body": {"top_k": 8}}
        return [server.answer(name, TICKET_PROMPT, seed=seed, **fields) for seed in range(6)]

    found, drafted, accepted = counted(server, "support", ask)
    assert found == ask("plain") and len(set(found)) > 2
    assert 0 < accepted < drafted


def test_an_answer_that_ends_within_a_draft_ends_there_and_leaves_its_slot_sound(server):
    for fields in [{"max_tokens": count} for count in range(1, 9)] + [{"stop": "prior"}]:
        ours, plain = (server.ask(name, TICKET_PROMPT, **fields) for name in ("support", "plain"))
        assert (ours.choices, ours.usage) == (plain.choices, plain.usage)
    assert json.loads(server.answer("support", TICKET_PROMPT)) == TICKET


def test_a_request_drafts_from_its_own_prompt_and_learns_nothing_from_earlier_ones(server):
    def complete(name, prompt):
        fields = {"model": name, "prompt": prompt, "temperature": 0, "max_tokens": 24}
        return server.client.completions.create(**fields).choices[0].text

    text, _, accepted = counted(server, "bare", lambda name: complete(name, PASSAGE * 3))
    assert text == complete("plain", PASSAGE * 3) and accepted >= 12
    runs = [counted(server, "bare", lambda name: server.answer(name, PROMPTS[0])) for _ in range(3)]
    assert runs[0] == runs[2] and runs[2][2] < 8


def test_what_a_schema_forces_is_drafted(server):
    shape = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": SCHEMA}}

    def ask(name):
        return server.answer(name, TICKET_PROMPT, response_format=shape, max_tokens=200)

    text, _, accepted = counted(server, "bare", ask)
    assert text == ask("plain") and tuple(json.loads(text)) == NAMES
    assert accepted >= 4


def test_drafts_that_miss_soon_stop(server):
    """`wrong` expects one long text after each of the ticket's seven quotes that open a string."""
    text, drafted, accepted = counted(server, "wrong", lambda n: server.answer(n, TICKET_PROMPT))
    assert json.loads(text) == TICKET
    assert 10 < drafted - accepted < 25
