"""The log as one JSON object a line, unless a person is watching it."""

import json
import logging
import sys
from datetime import UTC, datetime

from opentelemetry.trace import format_span_id, format_trace_id, get_current_span

from okazu.settings import Settings


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
            **_trace_ids(),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({key: value for key, value in line.items() if value is not None})


def _trace_ids() -> dict[str, str]:
    """BentoML's text format adds these by itself."""
    if not (span := get_current_span().get_span_context()).is_valid:
        return {}
    return {"trace_id": format_trace_id(span.trace_id), "span_id": format_span_id(span.span_id)}


def format_logs(settings: Settings) -> None:
    if settings.log_format == "json" or not (settings.log_format or sys.stdout.isatty()):
        for handler in logging.getLogger("bentoml").handlers:
            handler.setFormatter(_Json())


def log_to_stderr(settings: Settings) -> None:
    """For a process that BentoML did not set up."""
    log = logging.getLogger("bentoml")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    format_logs(settings)
