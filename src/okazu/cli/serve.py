"""The serve command."""

import os

import click

from okazu.cli.options import engine_option, setting_flag, setting_option, this_project
from okazu.errors import OkazuError
from okazu.settings import load_settings, refuse_empty_keys


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@engine_option
@click.option(
    "--port", "-p", type=click.IntRange(1, 65535), default=3000, show_default=True,
    envvar="BENTOML_PORT",
)  # fmt: skip
@click.option(
    "--host", default="127.0.0.1", show_default=True, envvar="BENTOML_HOST",
    help="The address to listen on. Other machines also need an OKAZU_API_KEY.",
)  # fmt: skip
@setting_option(
    "--max-new-tokens",
    "The longest answer, for requests that set no length.",
    type=click.IntRange(1),
)
@setting_option(
    "--temperature", "The temperature for requests that set none.", type=click.FloatRange(0, 2)
)
@setting_flag("--allow-failed", "Serve what failed `okazu verify` too.")
def serve(names: tuple[str, ...], port: int, host: str) -> None:
    """Prepare what is missing, then serve through BentoML.

    NAME is a declared model, served with all its adapters. Or give sources, with no project: a
    model's Hub id, folder or .gguf file, and then any adapters'.
    """
    from okazu.bentoml_internals import cli
    from okazu.project.scratch import names_sources, scratch_project

    project, settings = this_project(), load_settings()
    refuse_empty_keys(settings)
    if names_sources(project, names):
        catalog = scratch_project(names, settings)
        project, names = catalog.folder, tuple(catalog.models)
    if not (project / "service.py").exists():
        raise OkazuError(
            "There is no service.py here. Run `okazu init` to write one, or name a source, as in "
            "`okazu serve HuggingFaceTB/SmolLM2-135M-Instruct`."
        )
    if names:
        os.environ["OKAZU_MODELS"] = ",".join(names)
    host = "127.0.0.1" if host == "localhost" else host
    cli.main(["serve", str(project), "--host", host, "--port", str(port)], prog_name="bentoml")
