"""Keep BentoML's metrics, and the user's own, off the disk.

To add up several workers, prometheus_client maps sparse files in BENTOML_HOME. On a full disk, the
first write to a new page of one kills the process with SIGBUS. okazu has only one worker.
"""

from prometheus_client import disable_created_metrics, values

from okazu.bentoml_internals import report_metrics_from_memory


def keep_metrics_in_memory() -> None:
    values.ValueClass = values.MutexValue
    disable_created_metrics()  # type: ignore[no-untyped-call]
    report_metrics_from_memory()
