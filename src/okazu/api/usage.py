"""`GET /v1/usage`: requests and tokens by key and adapter, over all that share the storage."""

import logging
from collections import Counter, defaultdict

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from okazu.api.endpoints import Endpoint, runner_of
from okazu.errors import OkazuError
from okazu.generation import RequestError
from okazu.runner.callers import CALLER
from okazu.runner.ledger import first_day
from okazu.runner.reporting import Reporter, Totals
from okazu.store.reports import Row, usage_rows

_log = logging.getLogger("bentoml.okazu")


async def _usage(request: Request) -> Response:
    if not (reporter := runner_of(request).reporter):
        message = "To count over all replicas, give them the same OKAZU_STORAGE."
        raise RequestError(message, status=409, code="storage_is_off")
    totals = await _totals(reporter)
    used: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for subject, counts in totals.counts.items():
        if CALLER.get().may_see(subject.key, subject.model, subject.adapter):
            used[subject.key, subject.model, subject.adapter].update(counts)
    head = {"since": totals.since.isoformat(), "unreadable_reports": totals.unreadable}
    return JSONResponse({**head, "data": usage_rows(used)})


async def _versions(request: Request) -> Response:
    """For `okazu history`."""
    runner = runner_of(request)
    own = Totals(first_day(), runner.ledger.totals(), 0)
    totals = await _totals(runner.reporter) if runner.reporter else own
    rows = [
        Row(subject=subject, counts=counts).model_dump()
        for subject, counts in totals.counts.items()
        if CALLER.get().may_see(subject.key, subject.model, subject.adapter)
    ]
    head = {"all_replicas": bool(runner.reporter), "unreadable_reports": totals.unreadable}
    return JSONResponse({**head, "data": rows})


async def _totals(reporter: Reporter) -> Totals:
    try:
        return await reporter.totals()
    except OkazuError as error:
        _log.warning("The replicas' counts could not be summed. %s", error)
        message = "The server cannot write or read the counts in shared storage. See its log."
        raise RequestError(message, status=502, code="storage_error") from None


ENDPOINTS = [Endpoint("GET", "/v1/usage", _usage), Endpoint("GET", "/v1/usage/versions", _versions)]
