"""A Grafana dashboard and Prometheus's alert rules, for one deployment.

They read the job that has the deployment's name. A PodMonitor puts its namespace before that.
"""

import json
from string import ascii_uppercase
from typing import NamedTuple

from okazu.bundle.targets.contract import yaml_text
from okazu.store.digests import digest_of

DASHBOARD, ALERTS = "dashboard.json", "alerts.yaml"
_SERVER_FAULTS = (
    "internal|engine_error|engine_stopped|filter_error|invalid_answer|adapter_has_no_effect"
)
_OVERLOADS = "queue_full|queue_timeout|preempted"
_VERSION = "model, adapter, version"
_VERSION_LEGEND, _REPLICA_LEGEND = "{{model}} {{version}}", "{{instance}} {{replica}}"
_PANELS_IN_A_ROW, _GRID_WIDTH, _PANEL_HEIGHT = 3, 24, 8


class _Alert(NamedTuple):
    name: str
    query: str
    """With JOB for the label matcher of the deployment."""
    minutes: int
    severity: str
    summary: str


class _Panel(NamedTuple):
    title: str
    unit: str
    queries: dict[str, str]
    """By their legends."""


_ALERTS = (
    _Alert(
        "OkazuDown",
        "max by (job) (up{JOB}) == 0 or absent(up{JOB})",
        2,
        "critical",
        "Prometheus reaches no replica. Check the replicas, the job's name and its API key.",
    ),
    _Alert(
        "OkazuReplicaDown",
        "up{JOB} == 0 or okazu_engine_up{JOB} == 0",
        15,  # Longer than a drain, or than most engines take to start.
        "warning",
        "{{ $labels.instance }} or its engine is down. See its log.",
    ),
    _Alert(
        "OkazuEngineRestarts",
        'sum without (cause) (increase(okazu_restarts_total{JOB, cause!="adapters"}[30m])) > 1.5',
        1,
        "warning",
        "The engine of {{ $labels.model }} on {{ $labels.instance }} keeps dying or hanging. See "
        "its log.",
    ),
    _Alert(
        "OkazuRequestsFailing",
        f'sum by (job, {_VERSION}) (rate(okazu_errors_total{{JOB, code=~"{_SERVER_FAULTS}"}}[5m]))'
        f" / sum by (job, {_VERSION}) (rate(okazu_requests_total{{JOB}}[5m])) > 0.05",
        5,
        "critical",
        "The server fails {{ $value | humanizePercentage }} of the requests for "
        "{{ or $labels.version $labels.adapter $labels.model }}. See its log.",
    ),
    _Alert(
        "OkazuOverloaded",
        f'sum by (job, model) (rate(okazu_errors_total{{JOB, code=~"{_OVERLOADS}"}}[5m])) > 0',
        10,
        "warning",
        "{{ $labels.model }} turns requests away for lack of room. Add replicas.",
    ),
    _Alert(
        "OkazuStorageAway",
        "okazu_storage_up{JOB} == 0",
        5,
        "warning",
        "{{ $labels.instance }} cannot read shared storage, so it misses promotions. See its log.",
    ),
    _Alert(
        "OkazuDecisionNotApplied",
        "okazu_storage_unapplied{JOB} == 1",
        5,
        "warning",
        "{{ $labels.instance }} cannot serve {{ $labels.adapter }} as shared storage says. See "
        "its log.",
    ),
    _Alert(
        "OkazuReplicasDiffer",
        f"count by (job, {_VERSION}) (okazu_traffic_share{{JOB}}) < on (job, model) group_left "
        "count by (job, model) (okazu_engine_up{JOB})",
        30,  # They do differ during an update.
        "warning",
        "Only some replicas serve {{ $labels.version }}. Check that all have the same image and "
        "OKAZU_STORAGE.",
    ),
)


def _rate(metric: str, by: str) -> str:
    return f"sum by ({by}) (rate(okazu_{metric}{{JOB}}[$__rate_interval]))"


def _times(title: str, metric: str) -> _Panel:
    buckets = _rate(f"{metric}_seconds_bucket", f"{_VERSION}, le")
    queries = {
        f"{_VERSION_LEGEND} {name}": f"histogram_quantile({quantile}, {buckets})"
        for name, quantile in (("median", 0.5), ("p95", 0.95))
    }
    return _Panel(title, "s", queries)


_PANELS = (
    _Panel("Requests", "reqps", {_VERSION_LEGEND: _rate("requests_total", _VERSION)}),
    _Panel(
        "Errors",
        "reqps",
        {_VERSION_LEGEND + " {{code}}": _rate("errors_total", f"{_VERSION}, code")},
    ),
    _Panel(
        "Share of each version",
        "percentunit",
        {_VERSION_LEGEND: f"avg by ({_VERSION}) (okazu_traffic_share{{JOB}})"},
    ),
    _times("Time to the first token", "time_to_first_token"),
    _times("Time for each token", "time_per_output_token"),
    _times("Total time", "request_duration"),
    _Panel(
        "Sequences",
        "short",
        {
            "{{model}} waiting": "sum by (model) (okazu_queue_depth{JOB})",
            "{{model}} running": "sum by (model) (okazu_running{JOB})",
        },
    ),
    _times("Wait in the queue", "queue_wait"),
    _Panel(
        "Tokens a second",
        "short",
        {
            "{{model}} read": _rate("prompt_tokens_total", "model"),
            "{{model}} written": _rate("completion_tokens_total", "model"),
        },
    ),
    _Panel("Requests by key", "reqps", {"{{key}}": _rate("key_requests_total", "key")}),
    _Panel(
        "Engines",
        "short",
        {
            "{{model}} up": "sum by (model) (okazu_engine_up{JOB})",
            "{{model}} restarts in an hour": (
                "sum by (model) (increase(okazu_restarts_total{JOB}[1h]))"
            ),
        },
    ),
    _Panel(
        "Shared storage",
        "short",
        {
            f"{_REPLICA_LEGEND} seconds since a read": (
                "time() - (okazu_storage_last_read_timestamp_seconds{JOB} > 0)"
            ),
            f"{_REPLICA_LEGEND} away": "1 - okazu_storage_up{JOB}",
            f"{_REPLICA_LEGEND} adapters behind": "okazu_storage_behind{JOB}",
        },
    ),
)


def monitoring_files(name: str) -> dict[str, str]:
    """`name` has only lower-case letters, digits and `-`, so it needs no quoting in a query."""
    dashboard = json.dumps(_dashboard(name), indent=2) + "\n"
    return {DASHBOARD: dashboard, ALERTS: yaml_text(alert_rules(name))}


def alert_rules(name: str) -> dict[str, object]:
    """A rule file's content, which is also the `spec` of a PrometheusRule."""
    rules = [
        {
            "alert": alert.name,
            "expr": alert.query.replace("JOB", _job(name)),
            "for": f"{alert.minutes}m",
            "labels": {"severity": alert.severity, "deployment": name},
            "annotations": {"summary": alert.summary},
        }
        for alert in _ALERTS
    ]
    return {"groups": [{"name": f"okazu-{name}", "rules": rules}]}


def _job(name: str) -> str:
    return f'job=~"(.+/)?{name}"'


def _dashboard(name: str) -> dict[str, object]:
    source = {"type": "prometheus", "uid": "${datasource}"}
    jobs = f"label_values(up{{{_job(name)}}}, job)"
    variables = [
        {"name": "datasource", "type": "datasource", "query": "prometheus"},
        {"name": "job", "type": "query", "datasource": source, "query": jobs, "refresh": 2},
    ]
    return {
        "uid": f"okazu-{digest_of(name)[:12]}",  # Grafana takes only 40 characters.
        "title": f"okazu: {name}",
        "tags": ["okazu"],
        "schemaVersion": 39,
        "time": {"from": "now-3h", "to": "now"},
        "refresh": "30s",
        "templating": {"list": variables},
        "panels": [_panel(index, panel, source) for index, panel in enumerate(_PANELS)],
    }


def _panel(index: int, panel: _Panel, source: dict[str, str]) -> dict[str, object]:
    (row, column), width = divmod(index, _PANELS_IN_A_ROW), _GRID_WIDTH // _PANELS_IN_A_ROW
    targets = [
        {"refId": letter, "expr": query.replace("JOB", 'job="$job"'), "legendFormat": legend}
        for letter, (legend, query) in zip(ascii_uppercase, panel.queries.items(), strict=False)
    ]
    return {
        "id": index + 1,
        "type": "timeseries",
        "title": panel.title,
        "datasource": source,
        "gridPos": {"x": column * width, "y": row * _PANEL_HEIGHT, "w": width, "h": _PANEL_HEIGHT},
        "fieldConfig": {"defaults": {"unit": panel.unit, "min": 0}, "overrides": []},
        "targets": targets,
    }
