"""Commands that make and hand over weights: train, merge, export."""

from pathlib import Path

import click

from okazu.cli.options import (
    engine_option,
    examples_option,
    existing_catalog,
    this_catalog,
    this_project,
)
from okazu.cli.versions import history_in, next_steps
from okazu.errors import OkazuError
from okazu.progress import size_text, warn
from okazu.settings import load_settings


@click.command()
@click.argument("data", metavar="DATA...", nargs=-1, required=True)
@click.option(
    "--name", help="The adapter's name. Default: the first file's name, without its extension."
)
@click.option("--base", help="The declared model to train on. Default: the only one.")
@click.option(
    "--prompt-column",
    "prompts",
    metavar="NAME",
    multiple=True,
    help="The column that holds the prompts. Repeat it for files that differ.",
)
@click.option(
    "--answer-column", "answers", metavar="NAME", multiple=True, help="The same, for the answers."
)
@click.option("--epochs", type=float, help="Passes over the data. Default: 3.")
@click.option("--rank", type=int, help="The LoRA's rank. Default: 16.")
@click.option("--learning-rate", type=float, help="The peak learning rate. Default: 0.0005.")
@click.option("--batch-size", type=int, help="Records in a step. Default: 4.")
@click.option("--max-length", type=int, help="The most tokens in a record. Default: 4096.")
@click.option(
    "--image-size", type=int, help="The longest side of an image, in pixels. Default: the model's."
)
@click.option(
    "--qlora",
    is_flag=True,
    default=None,
    help="Load the base in 4 bits while training, to save memory.",
)
@click.option(
    "--head/--no-head",
    default=None,
    help="Give labels by a classification head, or write them. Default: a head, if it can be.",
)
@click.option("--no-labels", is_flag=True, help="Do not take a small set of answers as labels.")
@examples_option
@engine_option
def train(
    data: tuple[str, ...],
    prompts: tuple[str, ...],
    answers: tuple[str, ...],
    name: str | None,
    base: str | None,
    examples: Path | None,
    no_labels: bool,
    **options: object,
) -> None:
    """Train a LoRA adapter, and declare it.

    Each DATA is a JSONL, JSON, CSV, Parquet or Excel file of records or of a hosted model's logs,
    or the id of a data set on the Hub. The first may be the name of an adapter that declares
    `train`, to whose files the others are added. Under a name that exists, it makes the next
    version. After an interruption, run it again to resume.
    """
    from okazu.project import derive
    from okazu.project.inventory import item_named
    from okazu.verify.held_out import held_out_scores

    wishes = derive.Wishes(name, base, options, examples, prompts, answers, as_labels=not no_labels)
    name = derive.train(existing_catalog(), data, wishes, load_settings())
    history = history_in(this_project(), name)
    item = item_named(this_catalog(), history.label(history.newest), load_settings())
    for facts in (entry.adapter.training for entry in item.entries[:1]):
        assert facts
        click.echo(f"{name}: {facts.steps} steps on {facts.records - facts.held_out} records.")
        if facts.held_out:
            loss, before = facts.held_out_loss, facts.base_held_out_loss
            against = "" if before is None else f", against {before:.3f} for the base"
            click.echo(f"Loss on {facts.held_out} held-out records: {loss:.3f}{against}.")
    try:
        how, count, rates = held_out_scores(this_catalog(), name, load_settings())
        if rates:
            shown = ", ".join(f"{rate:.0%} for {who}" for who, rate in rates.items())
            what = "Overlap with the answers" if how == "overlap" else "Right answers"
            click.echo(f"{what} on {count} held-out records: {shown}.")
        if len(rates) > 2:
            click.echo("The earlier version may have been trained on some of those records.")
    except OkazuError as error:
        warn(f"it is trained, but could not be tried on the held-out records: {error}")
    click.echo(f"It is declared in {item.declaration.file}. {next_steps(this_project(), name)}")


@click.command()
@click.argument("adapter")
@click.option("--name", help="The new model's name. Default: ADAPTER-merged.")
@click.option("--base", help="The declared model that the adapter was trained on.")
@click.option("--quantize", metavar="TYPE", help="Quantize the result, as for `okazu add`.")
@engine_option
def merge(adapter: str, name: str | None, base: str | None, quantize: str | None) -> None:
    """Merge an adapter into its base, as a new model.

    ADAPTER is a declared adapter, a PEFT folder or a Hub id.
    """
    from okazu.project import derive

    file = derive.merge(existing_catalog(), adapter, load_settings(), name, base, quantize)
    click.echo(f"Wrote {file}. Serve it with: okazu serve {file.stem}")


@click.command()
@click.argument("name")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def export(name: str, folder: Path) -> None:
    """Write a model or an adapter as a plain folder.

    NAME is a declared name, or any entry in `bentoml models list`, such as support.gguf.
    """
    from okazu.project.export import export_entry

    entry = export_entry(this_catalog(), name, folder, load_settings())
    click.echo(f"Wrote {entry.tag} to {folder} ({size_text(entry.size)}).")
