"""Every replica's metrics as one page, told apart by a `replica` label."""

from collections import defaultdict
from collections.abc import Mapping

from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from okazu.bundle.targets.ray import GATEWAY
from okazu.runner.metrics import ModelTally, exposition, metrics_text


def cluster_metrics(
    texts: Mapping[str, str], waiting: Mapping[str, int], errors: Mapping[tuple[str, str], int]
) -> str:
    """`waiting` and `errors` are the gateway's own, by a model's full name."""
    own: dict[str, ModelTally] = defaultdict(ModelTally)
    for name, count in waiting.items():
        model, _, adapter = name.partition(":")
        own[model].adapters[adapter].queue_depth = count
    for (name, code), count in errors.items():
        model, _, adapter = name.partition(":")
        tally = own[model].adapters[adapter].versions[""]  # Only a replica chooses the version.
        tally.errors[code] = count
        tally.requests += count * (code != "engine_stopped")
    merged: dict[str, Metric] = {}
    for replica, text in {**texts, GATEWAY: metrics_text(own)}.items():
        for family in text_string_to_metric_families(text):
            if replica != GATEWAY or family.name.endswith(("queue_depth", "errors", "_requests")):
                kept = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, kept).samples += [
                    each._replace(labels=each.labels | {"replica": replica})
                    for each in family.samples
                ]
    return exposition(merged.values())
