"""The verify command, and how evidence is shown."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from okazu.cli.options import (
    chart_option,
    engine_option,
    json_option,
    print_json,
    print_table,
    this_catalog,
)
from okazu.progress import size_text
from okazu.settings import load_settings

if TYPE_CHECKING:
    from okazu.store.evidence import Run

_SHOWN_FAILURES = 10
_VERDICTS = {True: "ok", False: "FAILED", None: "unknown"}


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@engine_option
@chart_option
@json_option
def verify(names: tuple[str, ...], chart: Path | None, as_json: bool) -> None:
    """Check that variants and adapters behave as trained.

    NAME is a model, with its adapters; an adapter, on each prepared variant; or MODEL:ADAPTER. With
    none, it verifies everything. It stores the evidence, and exits with 1 if a check fails.
    """
    from okazu.project.chart import draw_chart
    from okazu.verify import pipeline

    catalog = this_catalog()
    proofs = pipeline.verify(catalog, names, load_settings())
    failed = [each.evidence.name for each in proofs if each.verdict == "failed"]
    unproven = [each.evidence.name for each in proofs if each.verdict == "not proven"]
    if as_json:
        print_json([evidence_json(each) for each in proofs])
    else:
        for each in proofs:
            print_evidence(each)
        click.echo(
            f"\n{len(proofs) - len(failed) - len(unproven)} of {len(proofs)} passed.", nl=False
        )
        click.echo(f" Failed: {', '.join(failed)}." if failed else "")
        if unproven:
            click.echo(f"Not proven, with no reference or examples: {', '.join(unproven)}.")
    if chart:
        draw_chart(catalog, chart, load_settings())
    if failed:
        raise click.exceptions.Exit(1)


def evidence_json(found: "Run") -> dict[str, object]:
    passed = {"passed": True, "failed": False}.get(found.verdict)
    head = {"name": found.evidence.name, "verdict": found.verdict, "passed": passed}
    head |= {"as_served": found.as_served, "out_of_date": found.is_outdated, "tag": found.tag}
    return head | found.evidence.model_dump(exclude={"format_version"})


def verdict(found: "Run") -> str:
    elsewhere = "" if found.as_served else f" on {found.evidence.engine}, not as now served"
    earlier = ", before its checks changed" if found.is_outdated else ""
    said = found.proof.result.replace("failed", "FAILED") + elsewhere + earlier
    return said if found.verdict == found.proof.result else f"not proven: it {said}"


def print_evidence(found: "Run") -> None:
    evidence, figures = found.evidence, found.evidence.figures
    version = f"@{evidence.version}" if (evidence.version or 1) > 1 else ""
    click.echo(f"\n{evidence.name}{version}: {verdict(found)} ({evidence.engine_version})")
    rows = [(check.name, _VERDICTS[check.passed], check.finding) for check in evidence.checks]
    if "perplexity" in figures:
        finding = f"{figures['perplexity']:.2f} on {figures['tokens']:.0f} tokens"
        if "base_perplexity" in figures:
            finding += f", against {figures['base_perplexity']:.2f} unquantized"
        cost = f"{size_text(figures['size'])}, {figures['tokens_per_second']:.0f} tokens/s"
        rows += [("perplexity", "", finding), ("size, speed", "", cost)]
    if "unreviewed_95" in figures:
        from okazu.verify.confidence import confusions, confusions_text, unreviewed_text

        if evidence.failures is not None:
            wrong = (
                (each.answers["expected"], each.answers["served"]) for each in evidence.failures
            )
            rows.append(("confusions", "", printable(confusions_text(confusions(wrong)))))
        rows.append(("unreviewed", "", unreviewed_text(figures)))
    print_table(("", *row) for row in rows)
    for sample in evidence.samples:
        click.echo(f"  > {one_line(sample.prompt)}")
        print_table(("  ", who, one_line(text)) for who, text in sample.answers.items())
    if failures := evidence.failures:
        more = " `--json` has them all." * (len(failures) > _SHOWN_FAILURES)
        click.echo(f"  It got {len(failures)} example(s) wrong.{more}")
        for sample in failures[:_SHOWN_FAILURES]:
            click.echo(f"  x {one_line(sample.prompt)}")
            print_table(("  ", who, one_line(text)) for who, text in sample.answers.items())


def printable(text: str) -> str:
    """A model's text stays on its line, and sends the terminal no commands."""
    return "".join(each if each.isprintable() else " " for each in text)


def one_line(text: str) -> str:
    return " ".join(textwrap.wrap(printable(text), 100, max_lines=1, placeholder=" ..."))
