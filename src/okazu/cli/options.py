"""The options and the output that several commands share."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from okazu.catalog.project import Catalog, project_folder
from okazu.errors import OkazuError
from okazu.registry import ENGINE_MODULES
from okazu.settings import Settings, load_settings

LOCAL_URL = "http://127.0.0.1:3000"
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _set_engine(_: click.Context, __: click.Parameter, engine: str | None) -> None:
    if engine:
        os.environ["OKAZU_ENGINE"] = engine.replace(".", "")


def set_engine(help: str) -> Decorator:
    return click.option(
        "--engine",
        type=click.Choice([*ENGINE_MODULES, "llama.cpp"], case_sensitive=False),
        metavar=f"[{'|'.join(ENGINE_MODULES)}]",
        callback=_set_engine,
        expose_value=False,
        help=help,
    )


engine_option = set_engine("Default: the fastest one that runs the model on this machine.")


def _set_setting(_: click.Context, option: click.Parameter, value: object) -> None:
    if value is not None and value is not False:
        os.environ[f"OKAZU_{option.name}".upper()] = str(value)


def setting_option(flag: str, help: str, **options: Any) -> Decorator:
    """It sets the OKAZU_* variable of the same name."""
    return click.option(flag, callback=_set_setting, expose_value=False, help=help, **options)


setting_flag = partial(setting_option, is_flag=True)


def _chart_file(_: click.Context, __: click.Parameter, file: Path | None) -> Path | None:
    if file and file.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise click.BadParameter("its name must end in .svg, .png or .pdf.")
    return file and file.resolve()


chart_option = click.option(
    "--chart",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_chart_file,
    help="Draw quality against size, from the stored evidence, to this SVG, PNG or PDF.",
)
url_option = click.option(
    "--url",
    default=LOCAL_URL,
    envvar="OKAZU_URL",
    show_default=True,
    show_envvar=True,
)
examples_option = click.option(
    "--examples",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file of prompts with their right answers, to check an adapter on.",
)
server_option = click.option(
    "--url",
    envvar="OKAZU_URL",
    show_envvar=True,
    help="A running server to change too. It needs that server's OKAZU_ADMIN_KEY.",
)
allow_failed_option = click.option(
    "--allow-failed", is_flag=True, help="Give traffic to it even if it failed `okazu verify`."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def settings_with(allow_failed: bool) -> Settings:
    return load_settings(allow_failed=True) if allow_failed else load_settings()


def this_project() -> Path:
    return project_folder(Path.cwd())


def this_catalog() -> Catalog:
    return Catalog.load(this_project())


def existing_catalog() -> Catalog:
    """For a command that writes a declaration."""
    if not (this_project() / "service.py").exists():
        raise OkazuError("There is no project here. Run `okazu init --empty` first.")
    return this_catalog()


def is_interactive() -> bool:
    return sys.stdin.isatty()


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
