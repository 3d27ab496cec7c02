"""Faults, routing and updates on a real cluster, with the fake engine. tests/api has the real."""

import json
import random
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.bundle.conftest import built
from tests.harness.cluster import ray_cluster
from tests.harness.loads import under_load
from tests.harness.processes import okazu, refusal, until
from tests.harness.projects import append, example_project

pytestmark = pytest.mark.suite("ray")
SETTINGS = {
    "OKAZU_API_KEY": "key",
    "OKAZU_ADMIN_KEY": "admin",
    "OKAZU_MAX_QUEUE": 8,
    "OKAZU_MAX_RESIDENT": 4,
}
NAMES, SLOTS = [f"a{index}" for index in range(6)], 4
TWO = ["--replicas", 2, "--max-replicas", 2]


@pytest.fixture(scope="module")
def original(tmp_path_factory, entries):
    """The project, and the tag of its Bento."""
    project = example_project(tmp_path_factory.mktemp("cluster"))
    append(project / "models/smollm2-q4.yaml", f"slots: {SLOTS}")
    for name in NAMES:
        (project / f"adapters/{name}.yaml").write_text("base: smollm2\nsource: ./cron")
    return project, built(project, "smollm2-q4").tag


@pytest.fixture
def project(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "project")


@pytest.fixture
def bento(original):
    return ["--bento", original[1]]


@pytest.fixture(scope="module")
def nodes(fake):
    """A head that has no room for a replica."""
    with ray_cluster(0, dashboard=True, FAKE_TOKEN_SECONDS=0.01, **fake) as cluster:
        cluster.is_as_deployed = False
        yield cluster


@pytest.fixture
def empty(nodes):
    """Two more nodes, and nothing deployed."""
    if len(nodes.nodes) > 1:
        nodes.shutdown()
    nodes.is_as_deployed = False
    while len(nodes.alive) < 3:
        nodes.add_node()
    return nodes


@pytest.fixture
def cluster(request, nodes, project, bento):
    """With two replicas. A test that changes them asks for `changed` in its place."""
    if not nodes.is_as_deployed:
        request.getfixturevalue("empty").deploy(project, *bento, *TWO, **SETTINGS)
        nodes.is_as_deployed = True
    return nodes


@pytest.fixture
def changed(cluster):
    cluster.is_as_deployed = False
    return cluster


def weights(cluster, name):
    return cluster.answer(name, "Hi", max_tokens=1).strip()


def errors(cluster, code):
    found = cluster.samples("okazu_errors_total")
    return sum(sample.value for sample in found if sample.labels["code"] == code)


def test_each_node_has_the_served_entries_in_its_own_store(cluster):
    assert not list(cluster.nodes[0].store.glob("*"))
    for node in cluster.alive[1:]:
        names = {each.name for each in node.store.iterdir()}
        assert "smollm2-q4" in names and "smollm2" not in names


def test_keys_guard_every_route_but_health(cluster):
    for route in ("/v1/models", "/metrics", "/admin/adapters", "/nothing"):
        assert cluster.status(route) == 401
    assert cluster.call("GET", "/admin/adapters").status_code == 401
    assert cluster.call("GET", "/admin/adapters", key="admin").status_code == 200
    assert {cluster.status(route) for route in ("/livez", "/readyz", "/playground")} == {200}


def test_the_log_has_the_request_and_not_its_text(cluster):
    body = {"model": "a0", "prompt": "a private matter", "max_tokens": 3}
    reply = cluster.call("POST", "/v1/completions", body, headers={"X-Request-ID": "abc"})
    assert reply.headers["x-request-id"] == "abc"
    [line] = until(lambda: [each for each in cluster.log.splitlines() if '"abc"' in each])
    expected = {"model": "smollm2-q4:a0", "completion_tokens": 3, "key": 1}
    assert expected.items() <= json.loads(line).items()
    assert "private matter" not in cluster.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_slot(cluster, stream):
    before = errors(cluster, "client_left")
    if stream:
        with cluster.ask("a0", "Hi", stream=True, max_tokens=4000) as chunks:
            next(chunks)
            assert cluster.metric("okazu_running") == 1
    else:
        with pytest.raises(openai.APITimeoutError):
            cluster.ask("a0", "Hi", max_tokens=4000, timeout=1)
    until(lambda: cluster.metric("okazu_running") == 0, 10)
    assert errors(cluster, "client_left") == before + 1


def test_overload_fills_every_replica_and_then_gets_429(cluster):
    def ask(_):
        body = {"model": "a0", "prompt": "Hi", "max_tokens": 400}
        return client.post(f"{cluster.url}/v1/completions", json=body)

    def tokens_by_replica():
        samples = cluster.samples("okazu_completion_tokens_total")
        return {
            each.labels["replica"]: each.value for each in samples if each.labels["adapter"] == "a0"
        }

    weights(cluster, "a0")
    before, refusals = tokens_by_replica(), errors(cluster, "queue_full")
    client = httpx.Client(headers={"Authorization": "Bearer key"}, timeout=120)
    with client, ThreadPoolExecutor(30) as pool:
        pending = pool.map(ask, range(30))
        assert cluster.status("/readyz") == 200
        replies = list(pending)
    refused = [each for each in replies if each.status_code != 200]
    gains = [count - before.get(name, 0) for name, count in tokens_by_replica().items()]
    assert len(gains) == 2 and min(gains) >= SLOTS * 400
    assert {(each.status_code, each.headers["retry-after"]) for each in refused} == {(429, "1")}
    assert errors(cluster, "queue_full") == refusals + len(refused)


def test_most_requests_land_where_their_adapter_is_loaded(cluster):
    """Eight adapters, with room for four on each replica. By chance, half would."""
    names = random.Random(0).choices([*NAMES, "cron", "support"], k=300)
    before = cluster.metric("okazu_cold_requests_total")
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda name: weights(cluster, name), names))
    assert all(answer.startswith(name) for name, answer in zip(names, answers, strict=True))
    cold = cluster.metric("okazu_cold_requests_total") - before
    print(f"{cold:g} of {len(names)} found their adapter not loaded")
    assert 0 < cold < 0.2 * len(names)


def test_a_killed_node_fails_only_its_own_requests(changed, project):
    cluster = changed

    def ask():
        chunks = list(cluster.ask("a0", "Hi", stream=True, max_tokens=300))
        return chunks[-1].choices[0].finish_reason

    with under_load(2 * SLOTS, ask) as results:
        until(lambda: len(results) >= 2 * SLOTS)
        time.sleep(1)
        cluster.kill(cluster.alive[1])
        killed = time.monotonic()
        until(lambda: sum(began > killed for began, _ in results) >= 3 * SLOTS, 120)
    failed = [(began, each) for began, each in results if each != "length"]
    assert 0 < len(failed) <= SLOTS
    for began, error in failed:
        assert began < killed
        assert isinstance(error, openai.APIError) and error.code == "engine_stopped"


def test_a_live_change_reaches_a_replica_that_starts_later(changed, project):
    cluster = changed
    (project / "adapters/a0.yaml").write_text("base: smollm2\nsource: ./support")
    old = weights(cluster, "a0")
    okazu(project, "live", "add", "a0", "--url", cluster.url, OKAZU_ADMIN_KEY="admin")
    new = weights(cluster, "a0")
    assert new != old
    first, survivor = cluster.alive[1:]
    cluster.kill(first)
    until(lambda: cluster.metric("okazu_engine_up") == 1, 180)
    cluster.add_node()
    until(lambda: cluster.metric("okazu_engine_up") == 2, 180)
    cluster.kill(survivor)
    assert weights(cluster, "a0") == new


def test_a_new_bento_rolls_out_with_no_failed_request(changed, project):
    cluster = changed
    old = weights(cluster, "a1")
    (project / "adapters/a1.yaml").write_text("base: smollm2\nsource: ./support")
    okazu(project, "prepare", "smollm2-q4")
    okazu(project, "build", "smollm2-q4")
    with under_load(2, lambda: cluster.answer("a1", "Hi", max_tokens=50).split()[0]) as results:
        cluster.deploy(project, *TWO, **SETTINGS)
    with ThreadPoolExecutor(2 * SLOTS) as pool:
        [new] = set(pool.map(lambda _: weights(cluster, "a1"), range(50)))
    assert new != old
    assert old in {each for _, each in results} <= {old, new}


def test_a_deploy_that_would_drop_the_key_is_refused(cluster, project, bento):
    assert "this would drop it" in cluster.deploy(project, *bento, *TWO, command=refusal)
    assert cluster.status("/v1/models") == 401


def test_a_port_in_use_is_named_and_does_not_stick(empty, project, bento):
    cluster = empty
    with socket.create_server(("127.0.0.1", 0)) as taken:
        error = cluster.deploy(project, *bento, "--port", taken.getsockname()[1], command=refusal)
    assert "give another --host or --port" in error
    cluster.deploy(project, *bento, "--replicas", 1, "--max-replicas", 1, **SETTINGS)
    assert weights(cluster, "a2").startswith("a2")


def test_an_update_may_grow_into_the_last_free_node(empty, project, bento):
    cluster = empty
    cluster.deploy(project, *bento, "--replicas", 1, "--max-replicas", 1, **SETTINGS)
    with under_load(1, lambda: weights(cluster, "a2")) as results:
        cluster.deploy(project, *bento, *TWO, **SETTINGS)
    assert cluster.metric("okazu_engine_up") == 2
    assert len({each for _, each in results}) == 1


def test_a_node_that_cannot_read_the_export_says_so(empty, project):
    cluster = empty
    okazu(project, "build", "smollm2-q8")
    # It is in the memory of the command alone.
    error = cluster.deploy(project, "--storage", "memory://here", command=refusal)
    assert "Give a --storage that every node can read" in error


def test_the_written_config_deploys_and_scales_on_load(empty, project, bento):
    cluster = empty
    cluster.deploy(project, *bento, "--dry-run", "--max-replicas", 2)
    cluster.serve(project, "deploy", "deploy/ray/serve.yaml")
    until(lambda: cluster.status("/readyz") == 200, 180)
    assert httpx.get(f"{cluster.url}/admin/adapters").status_code == 404
    assert cluster.metric("okazu_engine_up") == 1
    with under_load(2 * SLOTS, lambda: cluster.answer("a2", "Hi", max_tokens=100)) as results:
        until(lambda: time.sleep(2) or cluster.metric("okazu_engine_up") == 2, 240)
    assert all(each.startswith("a2") for _, each in results)


def test_every_replica_keeps_to_named_keys_and_follows_shared_storage(
    empty, project, bento, tmp_path
):
    cluster = empty
    shared = {"OKAZU_KEYS_FILE": tmp_path / "keys.json", "OKAZU_STORAGE": tmp_path / "storage"}
    key = okazu(project, "keys", "add", "team", "--models", "a1", **shared).stdout.strip()
    cluster.deploy(project, *bento, *TWO, **SETTINGS | shared)

    def status(name):
        return cluster.call(
            "POST", "/v1/completions", {"model": name, "prompt": "Hi"}, key
        ).status_code

    assert {(status("a1"), status("a2")) for _ in range(10)} == {(200, 404)}
    assert 'adapter="a2"' not in cluster.call("GET", "/metrics", key=key).text
    with ThreadPoolExecutor(60) as pool:
        body = {"model": "a1", "prompt": "Hi", "max_tokens": 200}
        flood = [pool.submit(cluster.call, "POST", "/v1/completions", body) for _ in range(60)]
        until(lambda: any(each.done() for each in flood))
        assert status("a1") == 200
    assert {each.result().status_code for each in flood} == {200, 429}
    (project / "adapters/a1.yaml").write_text("base: smollm2\nsource: ./support")
    okazu(project, "promote", "a1", **shared)
    until(lambda: cluster.log.count("a1 serves a1@2") == 2)
    assert {cluster.ask("a1", "Hi").system_fingerprint for _ in range(10)} == {"a1@2"}
    okazu(project, "keys", "revoke", "team", **shared)
    until(lambda: status("a1") == 401)
