"""Commands that change a project: init, add, prepare, remove."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from okazu.cli.options import (
    engine_option,
    examples_option,
    existing_catalog,
    is_interactive,
    this_catalog,
    this_project,
)
from okazu.cli.versions import next_steps
from okazu.errors import OkazuError
from okazu.progress import size_text, warn
from okazu.registry import GGUF_TYPES, QUANTIZER_OF
from okazu.settings import load_settings

if TYPE_CHECKING:
    from okazu.project.disposal import Disposal


@click.command()
@click.argument(
    "folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path)
)
@click.option("--empty", is_flag=True, help="Leave out the example model and adapters.")
def init(folder: Path, empty: bool) -> None:
    """Create a project that is ready to serve.

    No file is overwritten.
    """
    from okazu.project.init import write_project

    written = write_project(folder, examples=not empty)
    click.echo(f"Wrote {len(written)} file(s) to {folder.resolve()}.")
    enter = "" if folder.resolve() == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    click.echo(f"Next: {enter}okazu {'add SOURCE' if empty else 'serve'}")


@click.command()
@click.argument("source")
@click.option("--name", help="The name to declare. Default: the last part of SOURCE.")
@click.option("--base", help="The declared model that SOURCE was trained on, or quantized from.")
@click.option(
    "--quantize",
    metavar="TYPE",
    help="A GGUF type such as q8_0 or q4_k_m, or one of: "
    + ", ".join(name for name in QUANTIZER_OF if name not in GGUF_TYPES)
    + ".",
)
@click.option(
    "--calibration",
    type=click.Path(path_type=Path),
    help="A file of sample text or records, for GPTQ and W8A8.",
)
@click.option("--revision", help="A branch, tag or commit on the Hub.")
@examples_option
@click.option("--update", is_flag=True, help="Make SOURCE the next version of the adapter --name.")
@click.option("--trust-remote-code", is_flag=True, help="Let the model run its own code.")
@engine_option
def add(source: str, **declared: Any) -> None:
    """Declare and prepare a model, variant or adapter.

    SOURCE is a Hub id, a folder or a .gguf file; or, with --quantize, a declared model.
    """
    from okazu.project.add import add_source

    file = add_source(existing_catalog(), source, load_settings(), **declared)
    if declared["update"]:
        click.echo(f"Wrote {file}. {next_steps(this_project(), file.stem.lower())}")
    else:
        click.echo(f"Wrote {file}. Serve it with: okazu serve {file.stem}")


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@engine_option
def prepare(names: tuple[str, ...]) -> None:
    """Download, convert, quantize or train what the declarations need.

    With no NAME, it prepares all of them. It skips what is in the store already, and makes
    again what was altered there.
    """
    from okazu.prepare import pipeline

    catalog = this_catalog()
    lock = pipeline.prepare(
        catalog, catalog.select(names or list(catalog.models)), load_settings(), mending=True
    )
    for name, model in lock.models.items():
        click.echo(f"{name} is prepared for {model.engine}, with {len(model.adapters)} adapter(s).")


@click.command()
@click.argument("name", metavar="NAME[@VERSION]")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def remove(name: str, yes: bool) -> None:
    """Delete a declaration and its store entries, or with NAME@V, one version's weights.

    Its source stays, and so does any entry that a Bento or another project has.
    """
    from okazu.prepare.context import open_context
    from okazu.project import remove

    catalog = this_catalog()
    file = "" if "@" in name else f"{catalog.get(name).file} and "
    with open_context(catalog.folder, load_settings()) as context:
        found = remove.plan_removal(catalog, name, context)
        if only := ", ".join(each.entry.tag for each in found if each.is_only_copy):
            warn(
                f"the store has the only copy of {only}. `okazu export` or `okazu push` keeps one."
            )
        if not yes and is_interactive():
            click.confirm(f"Delete {file}{_deleted(found)}?", abort=True)
        elif not yes and only:
            raise OkazuError("That would delete the only copy. To delete it, give --yes.")
        done = remove.remove(catalog, name, found, context)
    for kept in (each for each in found if each.action == "keep"):
        click.echo(f"{kept.entry.tag} stays, because {kept.reason}.")
    click.echo(f"Deleted {file}{_deleted(done)}.")


def _deleted(disposals: "list[Disposal]") -> str:
    sizes = [each.size for each in disposals if each.action == "delete"]
    return f"{len(sizes)} store entries ({size_text(sum(sizes))})"
