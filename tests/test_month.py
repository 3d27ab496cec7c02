"""A month of a fine-tune's life, on the real engine and under load."""

import json
from functools import partial

import pytest

from tests.harness.loads import under_load
from tests.harness.processes import okazu, run, serving, until
from tests.harness.projects import BASE, declare

pytestmark = pytest.mark.suite("training")
THINGS = ["lamp", "desk", "sofa", "kettle", "rug", "oven", "chair", "bed", "fan", "sink"]
UNSEEN = ["mirror", "table", "shelf", "clock", "vase", "stool", "heater", "toaster"]
REFUND = "Refund my {}."


def tickets(things, refund):
    kinds = {"Where is my {}?": "shipping", "My {} is broken.": "repair", REFUND: refund}
    rows = [
        {"prompt": k.format(each), "completion": v} for each in things for k, v in kinds.items()
    ]
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_train_serve_capture_correct_retrain_compare_canary_promote_roll_back_and_prune(tmp_path):
    model = f"source: {BASE}\nquantize: q8_0\nslots: 2\ncontext_length: 512\nthreads: 1"
    project = declare(tmp_path / "project", models_base=model)
    env = {"OKAZU_ENGINE": "llamacpp", "BENTOML_HOME": tmp_path / "home"}
    env |= {"OKAZU_STORAGE": tmp_path / "storage", "OKAZU_CAPTURE": tmp_path / "captured"}
    do, data = partial(okazu, project, **env), project / "router.jsonl"
    data.write_text(tickets(THINGS, "repair"))
    (project / "examples.jsonl").write_text(tickets(UNSEEN, "billing"))
    options = "--epochs", 6, "--learning-rate", 0.001, "--examples", "examples.jsonl"
    assert "held-out records: 100% for router@1, 0% for base" in do("train", data, *options).stdout
    do("promote", "router")

    def answered(server, **fields):
        reply = server.ask("router", REFUND.format("piano"), max_tokens=6, **fields)
        return reply.system_fingerprint, reply.choices[0].message.content

    old, new = ("router@1", "repair"), ("router@2", "billing")
    with serving(project, **env) as server:
        with under_load(1, partial(answered, server), pause=1) as results:
            for thing in THINGS:
                reply = server.ask("router", REFUND.format(thing))
                server.post("/v1/feedback", id=reply.id, correction="billing")
            assert "10 corrected" in do("dataset", "router", "week.jsonl", "--reviewed").stdout
            kept = [line for line in data.read_text().splitlines(True) if "Refund" not in line]
            data.write_text("".join(kept) + (project / "week.jsonl").read_text())
            assert "out of date" in do("list").stdout
            trained = do("train", data).stdout
            assert "for router@1" in trained and "still serves version 1" in trained
            assert "router@2 is better" in do("compare", "router", "router@2").stdout
            assert "24 of 24 pass" in do("verify", "router@2").stdout
            do("promote", "router@2", "--share", "50%")
            until(lambda: {answered(server, user=f"u{user}") for user in range(8)} == {old, new})
            do("promote", "router@2")
            until(lambda: {answered(server, user=f"u{user}") for user in range(8)} == {new})
            do("rollback", "router")
            until(lambda: answered(server) == old)
            do("push")
            assert do("prune").stdout.count("free its weights") == 2
            assert answered(server) == old
        assert results and {each for _, each in results} <= {old, new}
    assert sum(f.stat().st_size for f in (tmp_path / "home/models").rglob("*")) < 250e6
    assert "Downloading" not in do("prepare").stderr

    run(tmp_path, "cp", "-r", project, clone := tmp_path / "clone")
    (clone / "router.jsonl").unlink()
    elsewhere = env | {"BENTOML_HOME": tmp_path / "empty", "HF_HUB_OFFLINE": 1}
    okazu(clone, "pull", **elsewhere)
    with serving(clone, **elsewhere | {"OKAZU_STORAGE": ""}) as server:
        assert answered(server) == old and server.answer("router@2", "Refund my piano.") == new[1]
    assert "Downloading" in do("verify", "router").stderr  # The reference needs what prune freed.
