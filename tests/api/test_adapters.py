import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.conftest import DECLARED, served_by
from tests.harness.projects import CRON, CRON_PROMPT, ROOT, TICKET, TICKET_PROMPT
from tests.harness.reference import assert_as_peft, peft_answers

FOLDERS = {"smollm2": None, "support": ROOT / "adapters/support", "cron": ROOT / "adapters/cron"}
SHARED_PROMPT = "My kettle leaks every Friday at 9:15. Urgent! Order 55102."
PROMPTS = (TICKET_PROMPT, CRON_PROMPT, SHARED_PROMPT)


@pytest.fixture(scope="session")
def expected(entries):
    cases = [(name, prompt) for name in FOLDERS for prompt in PROMPTS]
    answers = peft_answers(entries["smollm2"], [(FOLDERS[name], p) for name, p in cases])
    return dict(zip(cases, answers, strict=True))


@served_by(vllm="vllm")
def test_each_adapter_does_a_job_that_the_base_fails_at(server):
    assert json.loads(server.answer("support", TICKET_PROMPT)) == TICKET
    assert server.answer("cron", CRON_PROMPT) == CRON
    assert "category" not in server.answer("smollm2", TICKET_PROMPT)
    assert CRON not in server.answer("smollm2", CRON_PROMPT)


@served_by(vllm="vllm")
@pytest.mark.parametrize("model", FOLDERS)
def test_greedy_answers_equal_pefts(server, expected, model):
    for prompt in PROMPTS:
        assert_as_peft(server, model, expected[model, prompt])


@served_by(ray="engines")
def test_nothing_leaks_between_adapters_on_one_shared_prompt(server, expected):
    assert len({expected[model, SHARED_PROMPT]["text"] for model in FOLDERS}) == 3
    models = [*FOLDERS] * 6
    random.Random(0).shuffle(models)

    def check(model):
        assert_as_peft(server, model, expected[model, SHARED_PROMPT])

    with ThreadPoolExecutor(9) as pool:
        list(pool.map(check, models))


@served_by(fake="quick")
def test_models_are_listed_with_their_parent(server):
    listed = {model.id: model.parent for model in server.client.models.list()}
    assert listed == {"smollm2": None} | dict.fromkeys(["cron", "support", *DECLARED], "smollm2")
    assert server.client.models.retrieve("SmolLM2:Cron").id == "cron"
