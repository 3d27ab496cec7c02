"""The compare command."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from okazu.catalog.sections import match_named
from okazu.cli.home import key_option, remote
from okazu.cli.options import (
    engine_option,
    examples_option,
    json_option,
    print_json,
    print_table,
    this_catalog,
)
from okazu.cli.verify import one_line, printable
from okazu.settings import load_settings

if TYPE_CHECKING:
    from okazu.verify.comparison import Comparison

_SHOWN_CASES = 20
_STATUS = {"worse": 1, "unclear": 3}


def _match(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    try:
        return text and match_named(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.argument("names", metavar="A B", nargs=2)
@examples_option
@click.option("--prompt-column", metavar="NAME", help="The column that holds the prompts.")
@click.option("--answer-column", metavar="NAME", help="The column that holds the answers.")
@click.option(
    "--match",
    callback=_match,
    help="exact, contains, loss, overlap, judge or FILE.py:NAME. Default: verify.match, or what "
    "suits the examples.",
)
@click.option("--url", help="A running server to ask, in place of an engine of its own.")
@key_option
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="An HTML file to write, with every case that changed.",
)
@engine_option
@json_option
def compare(
    names: tuple[str, str],
    examples: Path | None,
    prompt_column: str | None,
    answer_column: str | None,
    match: str | None,
    url: str | None,
    key_env: str | None,
    report: Path | None,
    as_json: bool,
) -> None:
    """Score two versions, adapters or variants on the same examples.

    Either may be `logged`, for the answers in the examples. It exits with 1 if B is worse than A
    by more than chance would explain, and with 3 if the measure cannot tell them apart.
    """
    from okazu.records.columns import Columns
    from okazu.verify import comparison
    from okazu.verify.report import write_report

    server = partial(remote, url, key_env) if url else None
    options = comparison.Options(examples, Columns(prompt_column, answer_column), match, server)
    found = comparison.compare(this_catalog(), names, options, load_settings())
    if report:
        write_report(found, report)
    if as_json:
        print_json(_as_json(found))
    else:
        _print_comparison(found)
    raise click.exceptions.Exit(_STATUS.get(found.outcome, 0))


def _as_json(found: "Comparison") -> dict[str, object]:
    is_passes = found.totals[0].unit == "passes"
    scores = [
        {"name": name, "count": each.count, "unit": each.unit, "means": each.means}
        | ({"pass_rates": each.means} if each.unit == "passes" else {})
        | {"difference": each.difference}
        | {"interval": [each.low, each.high] if math.isfinite(each.low) else None}
        for name, each in found.rows
    ]
    changed = [
        {"place": c.question.place, "prompt": c.question.messages[-1].text}
        | {"expected": c.question.expected, "answers": c.answers}
        | {"passed" if is_passes else "scores": c.values}
        for c in found.changed
    ]
    return {
        "names": found.names,
        "regression": found.outcome == "worse",
        "outcome": found.outcome,
        "verdict": found.verdict,
        "scores": scores,
        "changed": changed,
        "confidence": [
            {"name": found.names[side], "confusions": each.confusions, **each.figures}
            for side, each in found.confidence.items()
        ],
    }


def _print_comparison(found: "Comparison") -> None:
    for case in found.changed[:_SHOWN_CASES]:
        click.echo(f"> {one_line(case.question.messages[-1].text)}")
        rows = list(zip(found.names, found.marks(case), case.answers, strict=True))
        if "logged" not in found.names:
            rows.insert(0, ("expected", "", case.question.expected or ""))
        print_table(("", name, mark, one_line(text)) for name, mark, text in rows)
    if (more := len(found.changed) - _SHOWN_CASES) > 0:
        click.echo(f"{more} more case(s) changed. --report and --json have them all.")
    scores = [(one_line(name), each.count, *each.cells) for name, each in found.rows]
    click.echo()
    print_table([("SCORE", "COUNT", *found.names, "DIFFERENCE", "95% INTERVAL"), *scores])
    for line in found.legend:
        click.echo(line)
    for name, confusions, unreviewed in found.confidence_rows:
        click.echo(f"\n{name}")
        print_table([("", "confusions", printable(confusions)), ("", "unreviewed", unreviewed)])
    click.echo(f"\n{found.verdict}")
