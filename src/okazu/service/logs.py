"""The log as one JSON object a line, unless a person is watching it."""

import json
import logging
import sys
from datetime import UTC, datetime

from okazu.settings import Settings


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({key: value for key, value in line.items() if value is not None})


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
