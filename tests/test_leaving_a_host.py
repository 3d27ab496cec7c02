"""From a hosted model's logs to a promoted adapter, on the real engine. A model wrote the logs."""

import json
import re
from functools import partial

from tests.harness import commands
from tests.harness.host import completion, error
from tests.harness.inprocess import really_hosting
from tests.harness.processes import until
from tests.harness.projects import declare

THINGS = ("lamp", "kettle", "printer", "chair", "router", "camera", "blender", "heater")
FAULTS = ("broken", "late", "wet", "dirty", "scratched", "noisy")
# The model's own adds a system prompt, which would double the time of the training.
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"


def log(file, pairs):
    calls = []
    for index, (thing, fault) in enumerate(pairs):
        request = {
            "model": "large",
            "messages": [{"role": "user", "content": f"My {thing} is {fault}!"}],
        }
        calls.append(
            {"request": request, "response": completion(f"Customer reports a {fault} {thing}.")}
        )
        if index % 5 == 0:
            bad = completion("Cust", "length") if index % 2 else error("Rate limit reached")
            calls.append({"request": request, "response": bad})
    file.write_text("\n".join(map(json.dumps, calls)))


def test_logs_become_an_adapter_that_is_compared_tried_as_a_canary_and_promoted(tmp_path, entries):
    model = f"source: {entries['smollm2']}\nchat_template: {TEMPLATE!r}"
    project = declare(tmp_path / "project", models_base=model)
    (storage := tmp_path / "storage").mkdir()
    env = {"OKAZU_STORAGE": storage, "OKAZU_CAPTURE": tmp_path / "captured"}
    okazu, pairs = partial(commands.okazu, project, **env), [(t, f) for f in FAULTS for t in THINGS]
    log(project / "notes.jsonl", pairs[1::2][:4])
    log(project / "more.jsonl", pairs[::3])
    log(project / "unseen.jsonl", [pair for pair in pairs[2::6] if pair not in pairs[::3]])
    columns = "--prompt-column", "request", "--answer-column", "response"
    okazu("train", "notes.jsonl", *columns, "--epochs", 2, "--examples", "unseen.jsonl")
    okazu("promote", "notes")

    said = okazu("train", "notes", "more.jsonl", "--epochs", 3, "--learning-rate", 0.001).stderr
    assert "calls, which failed" in said and "calls, which were cut short" in said
    assert re.search(r"prompt  'user: My \w+ is \w+!.*\n  answer  ' Customer reports", said)
    assert re.search(r"step 15 of 15, loss \d\.\d+, 0:00:00 left", said)
    near = json.loads(okazu("compare", "logged", "notes@2", "--json").stdout)
    assert near["outcome"] == "unranked" and near["scores"][0]["means"][1] > 0.8
    assert "notes@2 is better than notes@1" in okazu("compare", "notes", "notes@2").stdout
    assert re.search(r"examples +ok +overlap", okazu("verify", "notes@2").stdout)

    okazu("promote", "notes@2", "--share", "50%")
    with really_hosting(project, **env) as server:
        for user in range(24):
            reply = server.ask("notes", "My lamp is wet!", max_tokens=9, user=f"u{user}")
            is_good = reply.choices[0].message.content.strip().startswith("Customer reports")
            server.post("/v1/feedback", id=reply.id, rating="good" if is_good else "bad")
        versions = json.loads(okazu("history", "notes", "--json", "--url", server.url).stdout)
        stable, canary = (each["live"] for each in versions)
        assert stable["requests"] + canary["requests"] == 24 and canary["rated_bad"] == 0
        assert canary["against"]["bad_rate"][1] < 0
        okazu("promote", "notes@2")
        until(
            lambda: (
                {server.ask("notes", "Hi", max_tokens=1).system_fingerprint for _ in range(8)}
                == {"notes@2"}
            )
        )
