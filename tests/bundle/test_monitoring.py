"""The dashboard's queries and the alert rules, in a real Prometheus that scrapes two replicas."""

import json
import math
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import yaml

from okazu.bundle.monitoring import ALERTS, DASHBOARD, monitoring_files
from tests.harness import commands
from tests.harness.inprocess import engines_of, hosting
from tests.harness.processes import free_port, run, until
from tests.harness.projects import append
from tests.harness.prometheus import program, scraping
from tests.harness.stubs import add_adapter
from tests.project.conftest import next_version, version

pytestmark = pytest.mark.suite("containers")
NAME, JOB = "my-model", "team/my-model"
FILES = monitoring_files(NAME)
FAILING_FILTER = (
    "def check(text):\n    if 'spoil' in text:\n        raise ValueError\n    return text"
)


@pytest.fixture
def site(home, stub, fake, tmp_path):
    """Two replicas with shared storage, and another deployment, which is down."""
    (storage := tmp_path / "storage").mkdir()
    append(stub / "models/stub.yaml", "slots: 1")
    (stub / "adapters/checks.py").write_text(FAILING_FILTER)
    add_adapter(stub, "checked", "output:\n  - function: checks.py:check")
    env = {"OKAZU_STORAGE": storage, "OKAZU_API_KEY": "key", "OKAZU_ADMIN_KEY": "admin"}
    okazu = partial(commands.okazu, stub, OKAZU_STORAGE=storage, **fake)
    okazu("prepare", "stub")
    next_version(okazu, stub, 2)
    host = partial(hosting, stub, FAKE_PATCHED=1, OKAZU_MAX_QUEUE=1, **env)
    with ExitStack() as first, ExitStack() as second:
        servers = [stack.enter_context(host()) for stack in (first, second)]
        yield SimpleNamespace(
            servers=servers, stacks=[first, second], okazu=okazu, storage=storage, folder=tmp_path
        )


@contextmanager
def watching(site):
    """The rules are as written, but for their minutes of patience."""
    rules = yaml.safe_load(FILES[ALERTS])
    for rule in rules["groups"][0]["rules"]:
        rule["for"] = "3s"
    (file := site.folder / ALERTS).write_text(yaml.safe_dump(rules))
    jobs = {JOB: [s.url for s in site.servers], f"not-{NAME}": [f"127.0.0.1:{free_port()}"]}
    with scraping(site.folder, jobs, file, "key") as prometheus:
        until(lambda: len(prometheus.query("okazu_engine_up == 1")) == 2, 60)
        until(lambda: not prometheus.get("alerts")["alerts"], 60)
        yield prometheus


def complete(server, model="cron", prompt="Hi", **fields):
    body = {"model": model, "prompt": prompt, "max_tokens": 4, **fields}
    return server.call("POST", "/v1/completions", body)


def usual_traffic(site):
    """Callers' own mistakes are part of it."""
    for server in site.servers:
        for model in ("stub", "cron@1", "cron@2", "checked"):
            complete(server, model).raise_for_status()
        assert complete(server, prompt="word " * 100_000).status_code == 400
    return True


def test_promtool_accepts_the_rules_as_written(tmp_path):
    (tmp_path / ALERTS).write_text(FILES[ALERTS])
    found = run(tmp_path, program("promtool"), "check", "rules", ALERTS).stdout
    assert f"SUCCESS: {len(FAULTS)} rules found" in found


def test_every_panel_has_data_and_no_alert_stirs_during_a_canary(site):
    def has_data(query):
        query = query.replace("$job", JOB).replace("$__rate_interval", "1m")
        return any(math.isfinite(value) for _, value in prometheus.query(query))

    dashboard = json.loads(FILES[DASHBOARD])
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    site.okazu("rollback", "cron")
    site.okazu("promote", "cron@2", "--share", "10%")
    until(lambda: all(len(s.samples("okazu_traffic_share")) == 4 for s in site.servers))
    with watching(site) as prometheus:
        until(lambda: usual_traffic(site) and all(has_data(t["expr"]) for t in targets), 60, 0.5)
        for _ in range(10):
            usual_traffic(site)
            assert not prometheus.get("alerts")["alerts"]
            time.sleep(0.5)
        assert {rule["health"] for rule in prometheus.rules()} == {"ok"}
        shares = prometheus.query('avg by (version) (okazu_traffic_share{adapter="cron"})')
        assert {at["version"]: share for at, share in shares} == {"cron@1": 0.9, "cron@2": 0.1}
        # Grafana asks this for its variable `label_values(SERIES, LABEL)`.
        variable = dashboard["templating"]["list"][1]["query"]
        series, label = variable.removeprefix("label_values(").removesuffix(")").split(", ")
        assert prometheus.get(f"label/{label}/values", **{"match[]": series}) == [JOB]
        # As the docs give it to prometheus-adapter.
        assert len(prometheus.query("sum(okazu_queue_depth) by (instance)")) == 2


def all_stop(site):
    for stack in site.stacks:
        stack.close()


def one_stops(site):
    site.stacks[0].close()


def engines_die_twice(site):
    def have_restarted(count):
        restarts = (s.metric("okazu_restarts_total", cause="died") for s in site.servers)
        return {*restarts} == {count} and all(s.status("/readyz") == 200 for s in site.servers)

    for count in (1, 2):
        for engine in engines_of(site.servers[0].runner):  # Both run the same program.
            engine.kill()
        until(partial(have_restarted, count))


def filter_fails(site):
    return lambda: complete(site.servers[0], "checked", "spoil")


def queue_overflows(site):
    server = site.servers[0]
    body = {"model": "cron", "prompt": "hang"}

    def hold():
        with suppress(httpx.TransportError):
            server.call("POST", "/v1/completions", body)

    for metric in ("okazu_running", "okazu_queue_depth"):
        threading.Thread(target=hold, daemon=True).start()
        until(lambda: server.metric(metric) == 1)  # noqa: B023
    return lambda: complete(server)


def storage_goes(site):
    shutil.rmtree(site.storage)


def decision_is_damaged(site):
    site.okazu("promote", "cron@1")
    until(lambda: all(version(server) == "cron@1" for server in site.servers))
    [decision] = site.storage.glob("projects/*/decisions/*")
    decision.with_name("cron@9999999999.json").write_text("{")


def one_misses_a_promotion(site):
    site.servers[0].runner.follower.storage.url = str(other := site.folder / "other")
    other.mkdir()
    site.okazu("promote", "cron@1")


FAULTS = {
    "OkazuDown": (all_stop, "reaches no replica", {"OkazuReplicaDown"}),
    "OkazuReplicaDown": (one_stops, "127.0.0.1", set()),
    "OkazuEngineRestarts": (engines_die_twice, "engine of stub on 127.0.0.1", set()),
    "OkazuRequestsFailing": (filter_fails, "% of the requests for checked@1.", set()),
    "OkazuOverloaded": (queue_overflows, "stub turns requests away", set()),
    "OkazuStorageAway": (storage_goes, "127.0.0.1", set()),
    "OkazuDecisionNotApplied": (decision_is_damaged, "cannot serve cron as", set()),
    "OkazuReplicasDiffer": (one_misses_a_promotion, "some replicas serve cron@", set()),
}


@pytest.mark.parametrize(
    "name", [r["alert"] for r in yaml.safe_load(FILES[ALERTS])["groups"][0]["rules"]]
)
def test_each_alert_fires_in_its_fault_and_no_other_does(site, name):
    def fired():
        if again:
            again()
        alerts = prometheus.firing()
        return {alert["labels"]["alertname"] for alert in alerts} == {name, *others} and alerts

    fault, words, others = FAULTS[name]
    with watching(site) as prometheus:
        again = fault(site)
        alert = next(a for a in until(fired, 60, 0.3) if a["labels"]["alertname"] == name)
    assert words in alert["annotations"]["summary"] and alert["labels"]["deployment"] == NAME


def test_a_job_with_another_name_is_no_silence(site):
    (file := site.folder / ALERTS).write_text(FILES[ALERTS])
    with scraping(site.folder, {"okazu": [site.servers[0].url]}, file, "key") as prometheus:
        until(lambda: prometheus.query("okazu_engine_up"), 60)
        [alert] = until(lambda: prometheus.get("alerts")["alerts"])
    assert alert["labels"]["alertname"] == "OkazuDown"
