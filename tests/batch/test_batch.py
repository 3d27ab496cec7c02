import json
import os
import subprocess

import psutil
import pytest

from okazu.batch import answering, running
from okazu.catalog.project import Catalog
from okazu.errors import OkazuError
from tests.harness import commands
from tests.harness.processes import OKAZU, okazu, refusal, until
from tests.harness.projects import CRON, CRON_PROMPT, TICKET, TICKET_PROMPT


def lines_of(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


@pytest.fixture
def batch(stub, fake, monkeypatch):
    """Answer a file on the fake engine, in this process, and give the output's lines."""
    for name, value in fake.items():
        monkeypatch.setenv(name, str(value))

    def batch(name, content, **defaults):
        (stub / name).write_text(content)
        running.run_batch(Catalog.load(stub), stub / name, stub / "out.jsonl", defaults)
        return lines_of(stub / "out.jsonl")

    return batch


def test_the_answers_are_private_and_ignored(batch, stub):
    batch("in.txt", "Hi")
    assert (stub / "out.jsonl").stat().st_mode & 0o777 == 0o600
    assert "/out.jsonl" in (stub / ".gitignore").read_text().splitlines()


@pytest.mark.suite("slow")
def test_other_columns_are_copied_and_a_deadly_row_fails_alone(batch, monkeypatch, capsys):
    monkeypatch.setenv("FAKE_TOKEN_SECONDS", "0.05")
    rows = ["a,1,b,", "die,2,b,", *["c,3,d,e"] * 4]
    lines = batch("in.csv", "\n".join(["prompt,userId,input,Note", *rows]))
    assert [line["text"] for line in lines] == ["base a", None, *["base c"] * 4]
    assert lines[0]["columns"] == {"userId": "1", "input": "b", "Note": ""}
    assert "The columns `userId`, `input`, `Note` are copied" in capsys.readouterr().err


def test_a_table_with_no_prompt_column_is_refused_before_any_output(stub, fake):
    (stub / "in.csv").write_text("ticket,kind\nlate,complaint\nwhere is it,question\nthanks,praise")
    error = commands.refusal(stub, "batch", "in.csv", "out.jsonl", **fake)
    assert "Name that column `prompt`" in error
    assert not (stub / "out.jsonl").exists()


def test_nan_is_no_input_and_a_bad_record_in_a_list_is_named_by_number(batch, capsys):
    text = '[{"instruction": "at noon", "input": NaN, "id": NaN}, {"id": 2}]'
    good, bad = batch("in.json", text)
    assert (good["text"], good["columns"], bad["line"]) == ("base at noon", {"id": None}, 2)
    assert "in.json, record 2: This row has no prompt." in capsys.readouterr().err


def test_a_history_is_sent_as_earlier_turns_unless_it_is_other_data(batch, monkeypatch):
    sent, checked = [], answering.checked
    monkeypatch.setattr(answering, "checked", lambda *a: sent.append(a[0]) or checked(*a))
    chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    rows = [
        {"instruction": "Q", "history": [["q", "a"]]},
        {"messages": chat, "history": '[["q", "a"]]'},
        {"prompt": "Q", "history": "asthma"},
    ]
    lines = batch("in.jsonl", "\n".join(map(json.dumps, rows)))
    turns = [[each["content"] for each in body.get("messages", ())] for body in sent]
    assert turns == [["q", "a", "Q"], ["S", "q", "a", "Q"], []]
    assert [line["text"] for line in lines] == ["base Q"] * 3
    assert [line.get("columns") for line in lines] == [None, None, {"history": "asthma"}]


def test_an_output_of_the_first_release_resumes(batch, stub, monkeypatch):
    """That release wrote these digests, with the word "weights" as the digest of the weights."""
    digest_of = running.digest_of
    monkeypatch.setattr(running, "digest_of", lambda v: "weights" if len(v) == 2 else digest_of(v))
    rows = '{"Prompt": "a", "note": NaN, "x": " ", "y": ""}\n{"prompt": "cut\n'
    broken = "It is not valid JSON (Unterminated string starting at)."
    earlier = [
        {"line": 1, "text": "base a", "error": None, "digest": "5fa79c4d20537fb1"},
        {"line": 2, "error": {"message": broken}, "digest": "c0244a45e945d793"},
    ]
    (stub / "out.jsonl").write_text("".join(json.dumps(line) + "\n" for line in earlier))
    last = '{"prompt": "b"}'
    *kept, new = batch("in.jsonl", rows + last)
    assert kept == earlier and new["text"] == "base b"
    with pytest.raises(OkazuError, match=r"Line 2 of .* is not an answer to this input"):
        batch("in.jsonl", rows.replace('"cut', '"mended"}') + last)


def test_each_row_gets_its_model_in_order_and_a_bad_row_is_reported(project):
    body = {"model": "cron", "messages": [{"role": "user", "content": CRON_PROMPT}]}
    rows = [
        {"id": 7, "prompt": TICKET_PROMPT, "model": "support"},
        {"prompt": "Hi", "model": "corn"},
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"prompt": CRON_PROMPT, "max_tokens": 4},
    ]
    text = "\n".join(map(json.dumps, rows)).encode()
    (project / "in.jsonl").write_bytes(text + b'\n{"prompt": "cut\n{"prompt": "caf\xe9"}')
    command = ["batch", "in.jsonl", "out.jsonl", "-m", "smollm2-q8:cron", "-t", 0]
    done = okazu(project, *command, status=1, OKAZU_ENGINE="llamacpp")
    ticket, unknown, openai, short, cut, legacy = lines_of(project / "out.jsonl")
    assert (json.loads(ticket["text"]), ticket["columns"]) == (TICKET, {"id": 7})
    assert unknown["error"]["code"] == "model_not_found" and "in.jsonl:2:" in done.stderr
    assert openai["response"]["body"]["choices"][0]["message"]["content"] == CRON
    assert (openai["custom_id"], short["text"], short["finish_reason"]) == ("a", "30 6", "length")
    assert "not valid JSON" in cut["error"]["message"] and "UTF-8" in legacy["error"]["message"]
    assert "is not an answer to this input" in refusal(project, *command[:3])
    assert len(lines_of(project / "out.jsonl")) == 6


def start(project, env):
    env = os.environ | {name: str(value) for name, value in env.items()}
    command = [OKAZU, "batch", "in.txt", "out.jsonl"]
    return psutil.Popen(command, cwd=project, env=env, stderr=subprocess.DEVNULL)


@pytest.mark.suite("slow")
def test_after_a_kill_no_row_is_lost_or_repeated(stub, fake):
    (stub / "in.txt").write_text("".join(f"row {number}\n" for number in range(600)))
    output = stub / "out.jsonl"
    process = start(stub, fake | {"FAKE_TOKEN_SECONDS": 0.05})
    until(lambda: output.exists() and output.stat().st_size > 10_000, 120)
    process.kill()
    process.wait()
    output.write_bytes(output.read_bytes()[:-30])
    totals = json.loads(okazu(stub, "batch", "in.txt", output, "--json", **fake).stdout)
    assert 0 < totals["resumed"] < 600
    assert [line["text"] for line in lines_of(output)] == [f"base row {n}" for n in range(600)]
    assert "and weights" in refusal(stub, "batch", "in.txt", output, OKAZU_MODELS="stub-q4", **fake)


@pytest.mark.suite("stress")
def test_ten_times_the_rows_take_no_more_memory(stub, fake):
    def peak(rows):
        with (stub / "in.txt").open("w") as file:
            file.writelines(f"{'word ' * 400}{number}\n" for number in range(rows))
        (stub / "out.jsonl").unlink(missing_ok=True)
        process = start(stub, fake)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0 and len(lines_of(stub / "out.jsonl")) == rows
        return usage.ru_maxrss

    okazu(stub, "prepare", "stub", **fake)
    few, many = peak(10_000), peak(100_000)
    print(f"{few=} kB, {many=} kB")
    assert many < 1.2 * few
