"""The part of `okazu history` that tells how the versions do on live requests."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from okazu.cli.client import Client
from okazu.cli.options import print_table, this_project
from okazu.errors import OkazuError
from okazu.progress import note, warn
from okazu.settings import Settings

if TYPE_CHECKING:
    from okazu.store.history import History

Versions = Sequence[dict[str, Any]]
_FAULTS = {
    "error_rate": "more errors",
    "bad_rate": "more bad ratings",
    "time_ratio": "slower answers",
}


def add_live(history: "History", versions: Versions, url: str | None, settings: Settings) -> None:
    """Shared storage has the counts of all replicas. Without it, a server has its own."""
    from okazu.project.traffic import live_figures, stored_rows
    from okazu.store.entries import Store
    from okazu.store.histories import Histories
    from okazu.store.reports import Row
    from okazu.store.shared import Storage

    served = [each["id"] for each in versions if each["served"]]
    if not url and not settings.storage:
        if len(served) > 1:
            note("To see how the canary does, set OKAZU_STORAGE, or give the server's --url.")
        return
    try:
        if url:
            found = Client(url).call("GET", "v1/usage/versions")
            rows, unreadable = (
                list(map(Row.model_validate, found["data"])),
                found["unreadable_reports"],
            )
            if not found["all_replicas"]:
                note(
                    "The live figures are one replica's, since its start. It has no OKAZU_STORAGE."
                )
        else:
            project = Histories(this_project(), Store.open()).project
            rows, unreadable = stored_rows(Storage(settings.storage or "", project))
    except OkazuError as error:
        warn(f"the live figures are left out. {error}")
        return
    if unreadable:
        warn(f"{unreadable} report(s) in shared storage are damaged or too new, and are left out.")
    figures = live_figures(history, rows, served)
    for version in versions:
        version["live"] = figures.get(version["id"])


def print_live(name: str, versions: Versions) -> None:
    if not (live := {f"{name}@{v['number']}": v["live"] for v in versions if v.get("live")}):
        return
    has_canary = sum(bool(each["served"]) for each in versions) > 1
    click.echo(
        f"\nLive requests {'while both were served' if has_canary else 'of the last 30 days'}:"
    )
    rows = [
        (
            *(label, each["requests"], _part(each["errors"], each["requests"])),
            "" if each["seconds"] is None else f"{each['seconds']:.3f} s",
            _part(each["rated_bad"], each["rated"]),
        )
        for label, each in live.items()
    ]
    verdicts = []
    for label, against in ((k, v["against"]) for k, v in live.items() if "against" in v):
        cells = (_interval(against[key], key) for key in ("error_rate", "time_ratio", "bad_rate"))
        rows.append(("95% interval", "", next(cells), next(cells), next(cells)))
        verdicts.append(_verdict(label, against))
    print_table([("VERSION", "REQUESTS", "ERRORS", "LATENCY", "RATED BAD"), *rows])
    for verdict in verdicts:
        click.echo(verdict)


def _part(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.1%})" if total else "none"


def _interval(ends: Sequence[float] | None, key: str) -> str:
    if not ends:
        return "too few"
    if key == "time_ratio":
        return "{:.2f} to {:.2f} times".format(*ends)
    return f"{100 * ends[0]:+.1f} to {100 * ends[1]:+.1f} points"


def _verdict(label: str, against: Mapping[str, Any]) -> str:
    faults = [
        fault
        for key, fault in _FAULTS.items()
        if against[key] and against[key][0] > (key == "time_ratio")
    ]
    if faults:
        return f"{label} has {' and '.join(faults)} than {against['version']}."
    if not all(against[key] for key in _FAULTS):
        return f"There are too few requests or ratings to tell {label} from {against['version']}."
    return f"So far, {label} is within chance of {against['version']}, or better."
