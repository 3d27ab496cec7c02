"""`GET /v1/usage`: requests and tokens by key and adapter, over all that share the storage."""

import logging
from collections import Counter, defaultdict

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from okazu.api.endpoints import Endpoint, runner_of
from okazu.errors import OkazuError
from okazu.generation import RequestError
from okazu.runner.callers import CALLER
from okazu.store.reports import usage_rows

_log = logging.getLogger("bentoml.okazu")


async def _usage(request: Request) -> Response:
    if not (reporter := runner_of(request).reporter):
        message = "To count over all replicas, give them the same OKAZU_STORAGE."
        raise RequestError(message, status=409, code="storage_is_off")
    try:
        totals = await reporter.totals()
    except OkazuError as error:
        _log.warning("The replicas' counts could not be summed. %s", error)
        message = "The server cannot write or read the counts in shared storage. See its log."
        raise RequestError(message, status=502, code="storage_error") from None
    used: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for subject, counts in totals.counts.items():
        if CALLER.get().may_see(subject.key, subject.model, subject.adapter):
            used[subject.key, subject.model, subject.adapter].update(counts)
    head = {"since": totals.since.isoformat(), "unreadable_reports": totals.unreadable}
    return JSONResponse({**head, "data": usage_rows(used)})


ENDPOINTS = [Endpoint("GET", "/v1/usage", _usage)]
