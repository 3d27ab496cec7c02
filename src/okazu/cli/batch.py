"""The batch command."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from okazu.cli.home import key_option, remote
from okazu.cli.options import engine_option, json_option, print_json, this_catalog


@click.command()
@click.argument("source", metavar="IN", type=click.Path(path_type=Path))
@click.argument("target", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--model", "-m", help="The model for rows that name none, if not the default one.")
@click.option("--system", "-s", help="A system prompt.")
@click.option("--max-tokens", type=click.IntRange(1))
@click.option("--temperature", "-t", type=click.FloatRange(0, 2))
@click.option("--raw", is_flag=True, default=None, help="Use no chat template.")
@click.option("--url", help="Another OpenAI-compatible server, to answer in this project's place.")
@key_option
@click.option(
    "--concurrency",
    type=click.IntRange(1, 128),
    default=4,
    help="Requests to --url at once. Default: 4.",
)
@engine_option
@json_option
def batch(
    source: Path,
    target: Path,
    url: str | None,
    key_env: str | None,
    concurrency: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer a file of prompts, with no server, or with another's.

    IN is text lines, JSONL, CSV or OpenAI's batch format. OUT gets one JSON line for each row, in
    order. To resume after an interruption, run the same command again. The exit status is 1 if
    a row failed.
    """
    from okazu.batch.running import run_batch

    defaults = {name: value for name, value in options.items() if value is not None}
    totals = run_batch(
        this_catalog(), source, target, defaults, remote(url, key_env, concurrency) if url else None
    )
    if as_json:
        print_json(asdict(totals))
    else:
        earlier = f" ({totals.resumed} were there already)" if totals.resumed else ""
        failed = f" {totals.failed} failed, and `error` says why." if totals.failed else ""
        click.echo(f"{target} has {totals.done} lines{earlier}.{failed}")
    if totals.failed:
        raise click.exceptions.Exit(1)
