"""The batch command."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from okazu.cli.options import engine_option, json_option, print_json, this_catalog


@click.command()
@click.argument("source", metavar="IN", type=click.Path(path_type=Path))
@click.argument("target", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--model", "-m", help="For rows that name none. Default: the default model.")
@click.option("--system", "-s", help="A system prompt.")
@click.option("--max-tokens", type=click.IntRange(1))
@click.option("--temperature", "-t", type=click.FloatRange(0, 2))
@click.option("--raw", is_flag=True, default=None, help="Use no chat template.")
@engine_option
@json_option
def batch(source: Path, target: Path, as_json: bool, **options: Any) -> None:
    """Answer a file of prompts, with no server.

    IN is text lines, JSONL, CSV or OpenAI's batch format. OUT gets one JSON line for each row, in
    order. After an interruption, the same command goes on. It exits with 1 if a row failed.
    """
    from okazu.batch.running import run_batch

    defaults = {name: value for name, value in options.items() if value is not None}
    totals = run_batch(this_catalog(), source, target, defaults)
    if as_json:
        print_json(asdict(totals))
    else:
        earlier = f" ({totals.resumed} were there already)" if totals.resumed else ""
        failed = f" {totals.failed} failed: see their `error`." if totals.failed else ""
        click.echo(f"{target} has {totals.done} lines{earlier}.{failed}")
    if totals.failed:
        raise click.exceptions.Exit(1)
