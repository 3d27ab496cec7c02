import json
import subprocess

from okazu.records.reading import read_records
from okazu.store.captures import CaptureWriter, read_captured
from tests.harness.commands import okazu, refusal
from tests.harness.inprocess import hosting
from tests.harness.stubs import add_adapter


def test_filtered_answers_and_their_feedback_become_training_records(stub):
    add_adapter(stub, "quiet", "output: [{redact: 'quiet:\\w+'}]\nsystem_prompt: Be brief.")
    env = {"OKAZU_CAPTURE": stub / "captured"}
    with hosting(stub, OKAZU_API_KEY="one,two", **env) as server:
        ids = {each: server.ask("quiet", each, stop=["."]).id for each in ("a", "b", "c", "d", "e")}
        [*_, last] = server.ask("quiet", "cut", stream=True, max_tokens=2)
        server.ask("cron", "other", stop=["."])
        for body in ({"id": ids["a"], "rating": "bad"}, {"id": ids["b"], "rating": 1}):
            server.post("/v1/feedback", **body)
        server.post("/v1/feedback", id=ids["c"], correction="Right")
        assert (
            "no answer's id" in server.call("POST", "/v1/feedback", {"id": "x", "rating": 1}).text
        )
        assert last.system_fingerprint == "quiet@1"

    def records(file, *options):
        okazu(stub, "dataset", "quiet@1", file, *options, **env)
        return {r.messages[0].content: r.messages[1].content for r in read_records(stub / file)}

    reviewed = {"b": "[redacted] b", "c": "Right"}
    assert records("reviewed.jsonl", "--reviewed") == reviewed
    assert records("all.jsonl") == reviewed | {each: f"[redacted] {each}" for each in "de"}
    assert "Name a new" in okazu(stub, "dataset", "quiet", "all.jsonl", status=1, **env).stderr


def test_a_dataset_is_of_one_key_and_neither_it_nor_the_captures_reach_git(stub):
    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=stub, text=True)

    git("init", "-q")
    (stub / ".gitignore").write_text("mine")
    env = {"OKAZU_CAPTURE": stub / "captured"}
    with hosting(stub, OKAZU_API_KEY="one,two", **env) as server:
        for key in ("one", "two"):
            body = {"model": "cron", "messages": [{"role": "user", "content": key}], "stop": "."}
            body["max_tokens"] = 20
            assert server.call("POST", "/v1/chat/completions", body, key).is_success

    def prompts(file, *options):
        okazu(stub, "dataset", "cron", file, *options, **env)
        assert (stub / file).stat().st_mode & 0o777 == 0o600
        return [record.messages[0].content for record in read_records(stub / file)]

    asked = refusal(stub, "dataset", "cron", "a.jsonl", **env)
    assert "1 (1), 2 (1)" in asked and "--key" in asked
    wrong = refusal(stub, "dataset", "cron", "a.jsonl", "--key", "hunter2", **env)
    assert "1 (1), 2 (1)" in wrong and "hunter2" not in wrong and not (stub / "a.jsonl").exists()
    assert prompts("week [2].jsonl", "--key", 2) == ["two"]
    assert prompts("data/both.jsonl", "--key", 1, "--key", 2) == ["one", "two"]
    for name in ("mine", "week 2.jsonl"):
        (stub / name).touch()
    git("add", "-A")
    added = git("ls-files").splitlines()
    assert [name for name in added if name.endswith((".jsonl", "mine"))] == ["week 2.jsonl"]


def test_nothing_is_kept_unless_asked_and_a_broken_folder_fails_no_request(stub, caplog):
    with hosting(stub) as server:
        reply = server.call(
            "POST", "/v1/feedback", {"id": server.ask("cron", "Hi").id, "rating": 1}
        )
        assert reply.json()["error"]["code"] == "capture_is_off"
    with hosting(stub, OKAZU_CAPTURE=stub / "service.py") as server:
        assert server.answer("cron", "Hi")
    assert "Some requests are not captured" in caplog.text


def test_the_files_keep_within_their_size_and_hold_the_newest(tmp_path):
    writer = CaptureWriter(tmp_path, 10_000)
    for number in range(1000):
        writer.put({"number": number, "text": json.dumps(["x"] * 10)})
    writer.close()
    assert 6000 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 8000
    assert [*read_captured(tmp_path, "requests")][-1]["number"] == 999
