import json
import os
import subprocess

import psutil
import pytest

from okazu.batch.rows import read_rows
from tests.harness.processes import OKAZU, okazu, refusal, until
from tests.harness.projects import CRON, CRON_PROMPT, TICKET, TICKET_PROMPT

ROWS = [{"prompt": "Grüße, 狐", "model": "cron"}, {"prompt": "two"}]
CSV = 'prompt,model\n"Grüße, 狐",cron\ntwo,\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def lines_of(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.encode()),
        ("a.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "Monday's prompts\n\nPrompt; Model\nGrüße, 狐;cron\n;\ntwo".encode()),
        ("a.tsv", "prompt\tmodel\nGrüße, 狐\tcron\ntwo\t\n".encode("utf-16")),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.txt", JSONL.encode()),
        ("a.txt", "Prompt\tModel\r\nGrüße, 狐\tcron\r\ntwo\t\r\n".encode("utf-16")),
        ("a.csv", f"Prompt,\n{CSV}".encode()),
        ("a.json", JSONL.encode()),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.json", json.dumps(ROWS).encode()),
        ("a.txt", "For Monday\nPrompt\tModel\tMax tokens\nGrüße, 狐\tcron\ntwo\t\n".encode()),
    ],
    ids=range(12),
)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [row.fields for row in read_rows(tmp_path / name)] == ROWS


def test_an_unclosed_quote_costs_one_row_and_a_lone_column_keeps_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text('prompt\n"open\na, b\nc\n')
    rows = [(row.line, row.fields.get("prompt")) for row in read_rows(tmp_path / "a.csv")]
    assert rows == [(2, None), (3, "a, b"), (4, "c")]


@pytest.mark.parametrize(
    "prompts",
    [["Hi", "Name audio, text, video", "x"], ["Best: audio, text, video?", "    def f():"]],
)
def test_a_prompt_is_no_header_and_keeps_its_indent(tmp_path, prompts):
    (tmp_path / "a.csv").write_text("\n".join(["prompt", *prompts]))
    assert [row.fields["prompt"] for row in read_rows(tmp_path / "a.csv")] == prompts


def test_other_columns_are_copied_and_a_deadly_row_fails_alone(project, fake):
    rows = ["a,1,b,", "die,2,b,", *["c,3,d,e"] * 4]
    (project / "in.csv").write_text("\n".join(["prompt,userId,input,Note", *rows]))
    okazu(project, "batch", "in.csv", "out.jsonl", status=1, FAKE_TOKEN_SECONDS=0.2, **fake)
    lines = lines_of(project / "out.jsonl")
    assert [line["text"] for line in lines] == ["base a", None, *["base c"] * 4]
    assert lines[0]["columns"] == {"userId": "1", "input": "b", "Note": ""}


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
    assert "is no answer to this input" in refusal(project, *command[:3])
    assert len(lines_of(project / "out.jsonl")) == 6


def start(project, env):
    env = os.environ | {name: str(value) for name, value in env.items()}
    command = [OKAZU, "batch", "in.txt", "out.jsonl"]
    return psutil.Popen(command, cwd=project, env=env, stderr=subprocess.DEVNULL)


def test_after_a_kill_no_row_is_lost_or_repeated(project, fake):
    (project / "in.txt").write_text("".join(f"row {number}\n" for number in range(600)))
    output = project / "out.jsonl"
    process = start(project, fake | {"FAKE_TOKEN_SECONDS": 0.05})
    until(lambda: output.exists() and output.stat().st_size > 10_000, 120)
    process.kill()
    process.wait()
    output.write_bytes(output.read_bytes()[:-30])
    totals = json.loads(okazu(project, "batch", "in.txt", output, "--json", **fake).stdout)
    assert 0 < totals["resumed"] < 600
    assert [line["text"] for line in lines_of(output)] == [f"base row {n}" for n in range(600)]
    assert "and weights" in refusal(
        project, "batch", "in.txt", output, OKAZU_MODELS="smollm2-q4", **fake
    )


@pytest.mark.full
def test_ten_times_the_rows_take_no_more_memory(project, fake):
    def peak(rows):
        with (project / "in.txt").open("w") as file:
            file.writelines(f"{'word ' * 400}{number}\n" for number in range(rows))
        (project / "out.jsonl").unlink(missing_ok=True)
        process = start(project, fake)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0 and len(lines_of(project / "out.jsonl")) == rows
        return usage.ru_maxrss

    okazu(project, "prepare", "smollm2", **fake)
    few, many = peak(10_000), peak(100_000)
    print(f"{few=} kB, {many=} kB")
    assert many < 1.2 * few
