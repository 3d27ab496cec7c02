"""The options and the output that several commands share."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from okazu.catalog.project import Catalog, project_folder


def _set_engine(_: click.Context, __: click.Parameter, engine: str | None) -> None:
    if engine:
        os.environ["OKAZU_ENGINE"] = "llamacpp" if engine == "llama.cpp" else engine


engine_option = click.option(
    "--engine",
    type=click.Choice(["vllm", "llamacpp", "llama.cpp"], case_sensitive=False),
    metavar="[vllm|llamacpp]",
    callback=_set_engine,
    expose_value=False,
    help="Default: vllm with a GPU; llamacpp without one, and for GGUF.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def this_project() -> Path:
    return project_folder(Path.cwd())


def this_catalog() -> Catalog:
    return Catalog.load(this_project())


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
