"""One key's endless answers, and another key that wants a turn."""

import openai
import pytest

from okazu.store.keys import add_key, revoke_key
from tests.harness.inprocess import hosting
from tests.harness.processes import until
from tests.harness.projects import append


def endless(server, key, model="stub", n=1):
    client = server.client.with_options(api_key=key)
    return client.completions.create(model=model, prompt="Hi", max_tokens=8000, n=n, stream=True)


def test_endless_answers_leave_a_slot_for_another_key_and_end_with_their_key(stub):
    append(stub / "models/stub.yaml", "slots: 4")
    flood = add_key(file := stub / "keys.json", "flood", None, None)
    env = {"OKAZU_KEYS_FILE": file, "OKAZU_API_KEY": "other", "FAKE_TOKEN_SECONDS": 0.02}
    with hosting(stub, **env) as server, endless(server, flood, n=8) as stream:
        assert server.answer("stub", "Hi", max_tokens=2) == "base Hi"
        assert server.metric("okazu_running") == 3
        revoke_key(file, "flood")
        with pytest.raises(openai.APIError, match="key was revoked"):
            list(stream)
        until(lambda: server.metric("okazu_running") == server.metric("okazu_queue_depth") == 0)


@pytest.mark.parametrize(("slots", "model"), [(1, "stub"), (4, "cron")], ids=["slot", "adapter"])
def test_where_no_slot_can_be_spared_an_endless_answer_gives_way(stub, slots, model):
    append(stub / "models/stub.yaml", f"slots: {slots}")
    env = {"OKAZU_API_KEY": "other,flood", "OKAZU_QUEUE_TIMEOUT": 2, "FAKE_TOKEN_SECONDS": 0.02}
    with hosting(stub, **env) as server, endless(server, "flood", model) as stream:
        assert server.answer("stub", "Hi", max_tokens=2) == "base Hi"
        with pytest.raises(openai.APIError, match="kept another key waiting"):
            list(stream)


def test_a_key_never_ends_its_own_answer(stub):
    append(stub / "models/stub.yaml", "slots: 1")
    env = {"OKAZU_API_KEY": "one,two", "OKAZU_QUEUE_TIMEOUT": 0.4, "FAKE_TOKEN_SECONDS": 0.02}
    with hosting(stub, **env) as server, endless(server, "one"):
        assert server.call("POST", "/generate", {"prompt": "Hi"}).status_code == 503
        assert server.metric("okazu_running") == 1
