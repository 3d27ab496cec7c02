"""`compare` and `verify` on answers that need not be word for word."""

import json
import shutil
from functools import partial

import pytest

from okazu import remote
from okazu.verify.questions import Question, is_free_text
from tests.harness import commands
from tests.harness.host import KEY, completion, error, hosted_model
from tests.harness.inprocess import hosting
from tests.harness.projects import append
from tests.harness.stubs import write_adapter

THINGS = ("lamp", "kettle", "printer", "chair", "router", "camera", "blender", "heater")
SUMMARIES = "prompt,completion\n" + "".join(
    f"Summarise: My {thing} came on day {day} and it is broken.,"
    f"The customer says that the {thing} arrived broken.\n"
    for day, thing in enumerate(THINGS)
)


@pytest.mark.parametrize(
    ("answers", "is_free"),
    [
        (["The lamp arrived broken.", "He wants his money back."], True),
        (
            [
                "顾客说台灯送到时已经坏了、希望尽快退款或者换货。",
                "顾客想知道订单什么时候发货、以及能否修改地址。",
            ],
            True,
        ),
        (["30 6 * * 1", "0 9 * * MON-FRI"], False),
        (['{"summary": "The lamp arrived broken today"}'], False),
        (["card is about to expire"] * 2 + ["card has not yet arrived"] * 2, False),
    ],
)
def test_the_default_measure_suits_the_examples(answers, is_free):
    assert is_free_text([Question((), each) for each in answers]) == is_free


@pytest.fixture
def compare(home, stub, fake, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    (stub / "examples.csv").write_text(SUMMARIES)

    def run(*arguments, status=0, **env):
        options = "--examples", "examples.csv"
        return commands.okazu(stub, "compare", *arguments, *options, status=status, **fake, **env)

    return run


def test_a_measure_that_is_blind_does_not_pass_as_no_difference(compare):
    said = compare("cron", "support", "--match", "exact", status=3).stdout
    assert "cannot tell cron@1 from support@1" in said and "no real difference" not in said
    assert "give the same answers" in compare("cron", "cron@1", "--match", "exact").stdout


def test_a_function_of_the_users_gives_passes_or_numbers(compare, stub):
    (stub / "mine.py").write_text(
        "def passes(answer, expected): return 'cron' in answer\n"
        "def number(answer, expected, prompt): return len(prompt) + 90 * ('support' in answer)\n"
        "def flat(answer, expected): return 1.0\n"
        "def nan(answer, expected): return float('nan')\n"
    )
    assert "-100.0" in compare("cron", "support", "--match", "mine.py:passes", status=1).stdout
    assert "+90.000" in compare("cron", "support", "--match", "mine.py:number").stdout
    assert "same score" in compare("cron", "support", "--match", "mine.py:flat", status=3).stdout
    for name, cause in (("nan", "examples.csv:2: mine.py:nan gave nan"), ("gone", "not load")):
        assert cause in compare("cron", "support", "--match", f"mine.py:{name}", status=1).stderr
    assert "score of examples.csv" in commands.okazu(stub, "history", "cron").stdout


def for_cron(body):
    material = json.loads(body["messages"][1]["content"])
    return f"One says A, one B.\n**Verdict: {'A' if 'cron' in material['answer_a'] else 'B'}**"


@pytest.fixture
def judge(stub):
    with hosted_model(for_cron) as host:
        (stub / "rubric.md").write_text("\ufeffBe {brief}.")
        declared = f"{{url: '{host.url}', model: large, rubric: rubric.md}}"
        append(stub / "adapters/support.yaml", f"verify: {{judge: {declared}}}")
        yield host


@pytest.fixture
def judged(compare, judge):
    return partial(compare, "cron", "support", OKAZU_JUDGE_KEY=KEY)


def test_a_judge_sees_both_orders_and_a_second_run_is_free(judged, judge):
    first = judged(status=1).stdout
    assert "support@1 is worse than cron@1" in first and len(judge.bodies) == 2 * len(THINGS)
    assert "\nBe {brief}.\n" in judge.bodies[0]["messages"][0]["content"]
    assert judged(status=1).stdout == first and len(judge.bodies) == 2 * len(THINGS)


def test_a_judge_that_always_prefers_the_first_yields_no_winner(judged, judge):
    judge.answer = lambda _: "Verdict: A"
    found = json.loads(judged("--json", status=3).stdout)
    assert found["scores"][0]["means"] == [0, 0] and "goes by the order" in found["verdict"]


@pytest.mark.parametrize(
    "reply",
    [
        (429, error("Rate limit reached")),
        (500, error("Oops")),
        (400, error("The context is too long")),
        (200, completion("Verdict: A", "length")),
        (200, completion("I would rather not say")),
        (200, {}),
    ],
)
def test_a_failed_call_is_never_a_score(judged, judge, stub, reply):
    judge.answer = lambda _: reply
    done = judged(status=1)
    assert not done.stdout and "Error: " in done.stderr
    assert "wins" not in commands.okazu(stub, "history", "support").stdout
    judge.answer = for_cron
    assert "-100.0" in judged(status=1).stdout


def test_a_rate_limit_is_waited_out_and_a_judge_need_take_no_temperature(judged, judge):
    seen = set()

    def answer(body):
        if "temperature" in body:
            return 400, error("Unsupported value: 'temperature' does not support 0")
        is_new = str(body) not in seen
        seen.add(str(body))
        return (429, error("Slow down")) if is_new else for_cron(body)

    judge.answer = answer
    assert "-100.0" in judged(status=1).stdout


def test_nothing_goes_to_a_judge_unasked_and_its_key_is_never_shown(compare, judge):
    compare("cron", "support", "--match", "overlap", status=(0, 1), OKAZU_JUDGE_KEY=KEY)
    assert "no judge is named" in compare("cron", "stub", "--match", "judge", status=1).stderr
    said = compare("cron", "support", status=1, OKAZU_JUDGE_KEY="hunter2").stderr
    assert "OKAZU_JUDGE_KEY" in said and "hunter2" not in said and not judge.bodies


def test_the_logged_answers_are_ranked_only_by_a_judge_that_is_not_told_of_them(compare, judge):
    judge.answer = lambda body: for_cron(json.loads(json.dumps(body).replace("support", "cron")))
    assert "better than logged" in compare("logged", "support", OKAZU_JUDGE_KEY=KEY).stdout
    assert judge.bodies and all(
        "reference" not in b["messages"][1]["content"] for b in judge.bodies
    )
    assert "which is too low" in compare("logged", "cron", status=1).stdout
    assert "weights of both" in compare("cron", "logged", "--match", "loss", status=1).stderr


def test_a_running_server_is_asked_for_one_version_during_a_canary(compare, stub, fake):
    okazu = partial(commands.okazu, stub, **fake)
    okazu("promote", "cron")
    write_adapter(file := stub.parent / "next.gguf", seed=2)
    okazu("add", file, "--name", "cron", "--update")
    okazu("promote", "cron@2", "--share", "50%")
    with hosting(stub, OKAZU_API_KEY="secret") as server:
        asked = "cron", "cron@2", "--url", server.url, "--json"
        assert "--key-env" in compare(*asked, status=1).stderr
        done = compare(*asked, "--key-env", "MINE", MINE="secret", status=(0, 1))
    found = json.loads(done.stdout)
    assert found["names"] == ["cron@1", "cron@2"] and len(found["changed"]) == len(THINGS)
    assert len({case["answers"][0].split()[0] for case in found["changed"]}) == 1


@pytest.fixture
def okazu(project):
    """A LoRA at 40 times its scale is as good as random weights."""
    for name, times in (("gibberish", 40), ("faint", 0.05)):
        shutil.copytree(project / "adapters/support", folder := project / "adapters" / name)
        config = json.loads((file := folder / "adapter_config.json").read_text())
        file.write_text(json.dumps(config | {"lora_alpha": config["lora_alpha"] * times}))
        folder.with_suffix(".yaml").write_text(f"base: smollm2\nsource: ./{name}\n")
    (project / "examples.csv").write_text(SUMMARIES)
    return partial(commands.okazu, project)


def test_with_no_set_up_gibberish_is_worse_than_english_and_no_version_than_itself(okazu):
    examples = "--examples", "examples.csv"
    worse = json.loads(okazu("compare", "faint", "gibberish", *examples, "--json", status=1).stdout)
    overlap, loss = worse["scores"]
    assert overlap["interval"][1] < 0 < loss["interval"][0] and loss["means"][0] < 1.5
    assert "no real difference" in okazu("compare", "faint", "faint@1", *examples).stdout


@pytest.mark.suite("verify")
def test_gibberish_fails_verify_with_examples_and_without(okazu, project):
    def failed(status):
        [run] = json.loads(okazu("verify", "smollm2:gibberish", "--json", status=status).stdout)
        return {check["name"] for check in run["checks"] if check["passed"] is False}

    assert "language" in failed(1)
    append(project / "adapters/gibberish.yaml", "verify: {examples: ../examples.csv, match: loss}")
    assert "examples" in failed(1)
