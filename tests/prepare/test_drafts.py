"""Which phrases an adapter drafts from, and that they give away no single record."""

import json
import random
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from okazu.prepare.phrases import common_phrases
from okazu.store.lock import Lock
from tests.bundle.conftest import built
from tests.harness import commands
from tests.harness.projects import append
from tests.harness.stubs import add_adapter
from tests.harness.training import stub_training

WORDS = st.sampled_from(["red ", "green ", "7 ", "ü ", "日 "])


def write(file, answers, start=0):
    rows = [{"prompt": f"Case {i}", "completion": text} for i, text in enumerate(answers, start)]
    file.write_text("\n".join(map(json.dumps, rows)))


def letters(greeting, count=40):
    return [f"{greeting} customer{'x' * index}, we are sorry." for index in range(count)]


def phrases(project, name, number=None):
    release = Lock.of(project).models["stub"].adapters[name]
    behaviour = (release.get(number) if number else release.stable).behaviour
    return behaviour.phrases if behaviour else {}


@pytest.fixture
def okazu(stub, fake):
    return partial(commands.okazu, stub, **fake)


@given(st.lists(st.lists(WORDS, max_size=8).map("".join), min_size=5, max_size=40))
def test_each_phrase_is_in_ten_answers_and_is_counted_rightly(answers):
    for phrase, count in common_phrases(answers).items():
        assert sum(phrase in answer for answer in answers) >= 10
        assert count == sum(a.startswith(phrase, at) for a in answers for at in range(len(a)))


def test_boilerplate_is_kept_whole_and_what_varies_is_not():
    found = common_phrases(letters("Dear"))
    assert found == {"Dear ": 40, ", we are sorry.": 40}
    assert common_phrases(["A secret. " * 50, *["Fine"] * 12]) == {"Fine": 12}
    assert common_phrases(["A secret"] * 15 + [str(index) for index in range(985)]) == {}


def test_any_data_gives_phrases_that_a_lock_takes():
    draw = random.Random(0)
    prose = [" ".join(f"w{draw.paretovariate(1):.0f}" for _ in range(90)) for _ in range(300)]
    for answers in ([], ["word" * 5000] * 20, ["- " * 200] * 20, prose):
        found = common_phrases(answers)
        assert len(found) <= 64 and sum(map(len, found)) <= 4000 and bool(found) == bool(answers)


def test_a_named_file_counts_without_its_repeats_or_the_held_out_examples(okazu, stub):
    write(stub / "adapters/held.jsonl", ["Held out"] * 12, start=40)
    write(stub / "adapters/all.jsonl", letters("Dear") + ["Held out"] * 12)
    append(stub / "adapters/all.jsonl", "\n".join(['{"prompt": "a", "completion": "Twice"}'] * 20))
    turns = [{"role": role, "content": "My card"} for role in ("user", "assistant")]
    append(
        stub / "adapters/all.jsonl",
        "\n".join(json.dumps({"messages": turns * n}) for n in range(1, 20)),
    )
    add_adapter(stub, "mail", "drafts: all.jsonl\nverify: {examples: held.jsonl}")
    okazu("prepare", "stub")
    assert phrases(stub, "mail") == {"Dear ": 40, ", we are sorry.": 40}

    for spoil in (partial(append, text='{"messages": ['), Path.unlink):
        spoil(stub / "adapters/all.jsonl")
        assert "drafts stay as they were" in okazu("promote", "mail@1").stderr
        assert "Dear " in phrases(stub, "mail")


@pytest.mark.parametrize(
    ("file", "declared"),
    [
        ("models/stub", "drafts: No"),
        ("models/stub", "output: {redact: sorry}"),
        ("adapters/cron", ""),
    ],
)
def test_where_drafts_are_off_or_filters_hide_text_the_lock_has_none(okazu, stub, file, declared):
    write(stub / "adapters/all.jsonl", letters("Dear"))
    add_adapter(stub, "cron", "drafts: all.jsonl")
    okazu("prepare", "stub")
    add_adapter(stub, "cron", f"drafts: {'all.jsonl' if declared else 'Disabled'}")
    append(stub / f"{file}.yaml", declared)
    okazu("prepare", "stub")
    assert "sorry." not in (stub / "okazu.lock").read_text()


@pytest.mark.parametrize(
    ("file", "declared", "said"),
    [
        ("adapters/cron", "drafts: held.jsonl\nverify: {examples: ./held.jsonl}", "holds out"),
        ("adapters/cron", "drafts: missing.jsonl", "missing.jsonl"),
        ("models/stub", "drafts: held.jsonl", "Name the file in an adapter"),
    ],
)
def test_a_wrong_file_is_refused_by_name(okazu, stub, file, declared, said):
    write(stub / "adapters/held.jsonl", letters("Dear"))
    append(stub / f"{file}.yaml", declared)
    error = okazu("prepare", "stub", status=1).stderr
    assert said in error and f"{file}.yaml" in error


def test_each_trained_version_keeps_the_phrases_of_its_own_data(okazu, stub, monkeypatch):
    stub_training(monkeypatch)
    (stub / "adapters/mail.yaml").write_text("base: stub\ntrain: {data: mail.jsonl, held_out: 0.5}")
    for greeting in ("Dear", "Hello"):
        answers = letters(greeting)
        random.Random(0).shuffle(order := list(range(40)))  # As every release has held them out
        for index in order[:20]:
            answers[index] = "Held out"
        write(stub / "adapters/mail.jsonl", answers)
        okazu("prepare", "stub")
    for again in (lambda: None, (stub / "adapters/mail.jsonl").unlink):
        again()
        okazu("prepare", "stub")
        assert phrases(stub, "mail", 1) == {"Dear ": 20, ", we are sorry.": 20}
        assert phrases(stub, "mail", 2) == {"Hello ": 20, ", we are sorry.": 20}


@pytest.mark.suite("slow")
def test_a_bento_holds_the_locks_phrases_and_no_record(okazu, stub, fake):
    write(stub / "adapters/all.jsonl", letters("Dear"))
    add_adapter(stub, "mail", "drafts: all.jsonl")
    okazu("prepare", "stub")
    write(stub / "adapters/all.jsonl", letters("Unseen"))
    bento = Path(built(stub, **fake).path)
    files = [file.read_bytes() for file in bento.rglob("*") if file.is_file()]
    assert any(b"we are sorry" in file for file in files)
    assert not any(
        b"customerxxx" in file or b"Unseen" in file or b'"Dear ' in file for file in files
    )
