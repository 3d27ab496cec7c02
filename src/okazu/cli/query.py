"""Commands that talk to a running server: query, chat."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from okazu.cli.client import Client
from okazu.cli.home import key_option
from okazu.cli.options import json_option, print_json, url_option
from okazu.errors import OkazuError

_OPTIONS = (
    click.option("--model", "-m", help="A model or adapter. Default: the first one served."),
    click.option("--system", "-s", help="A system prompt."),
    click.option("--max-tokens", type=click.IntRange(1)),
    click.option("--temperature", "-t", type=click.FloatRange(0, 2)),
    url_option,
    key_option,
)


def _request_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.command()
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@_request_options
@click.option("--raw", is_flag=True, help="Continue the text as it is, with no chat template.")
@click.option(
    "--image",
    "-i",
    "images",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A PNG, JPEG or WebP file, to go before the prompt. Repeat it for several.",
)
@json_option
def query(
    words: tuple[str, ...],
    images: tuple[Path, ...],
    system: str | None,
    url: str,
    raw: bool,
    as_json: bool,
    **body: Any,
) -> None:
    """Send one prompt, and print the answer.

    With no PROMPT, it reads standard input.
    """
    prompt = " ".join(words)
    if (prompt == "-" or not (prompt or images)) and not sys.stdin.isatty():
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace").rstrip("\r\n")
    if not prompt and not images:
        raise click.UsageError("Give a PROMPT.")
    if raw and (system or images):
        raise click.UsageError(f"--{'system' if system else 'image'} cannot be used with --raw.")
    if raw:
        body["prompt"] = prompt
    else:
        body["messages"] = [*_opening(system), _asked(prompt, images)]
    client = Client.of_any_server(url, body.pop("key_env"))
    if as_json:
        print_json(client.whole(body))
    else:
        _print_answer(client, body)


@click.command()
@_request_options
def chat(system: str | None, url: str, **body: Any) -> None:
    """Hold a conversation in the terminal."""
    with suppress(ImportError):
        import readline  # noqa: F401  It gives input() editing and history.
    client, messages = Client.of_any_server(url, body.pop("key_env")), _opening(system)
    body["model"] = client.model(body["model"])
    click.echo("/model NAME switches, /clear starts again, /exit or Ctrl-D ends.", err=True)
    with suppress(EOFError):
        while (line := input(f"{body['model']}> ").strip()) not in ("/exit", "/quit"):
            try:
                if line == "/clear":
                    messages = _opening(system)
                elif line.partition(" ")[0] == "/model":
                    body["model"] = client.model(line.removeprefix("/model").strip())
                elif line:
                    asked = [*messages, {"role": "user", "content": line}]
                    answer = _print_answer(client, body | {"messages": asked})
                    messages = [*asked, {"role": "assistant", "content": answer}]
            except OkazuError as error:
                click.echo(f"Error: {error}", err=True)
            except KeyboardInterrupt:
                click.echo()


def _asked(prompt: str, files: tuple[Path, ...]) -> dict[str, Any]:
    from okazu.generation import Message
    from okazu.images import with_marks
    from okazu.records.images import file_image

    text, images = with_marks([*map(file_image, files), prompt])
    return Message("user", text, images=images).as_json()


def _opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _print_answer(client: Client, body: dict[str, Any]) -> str:
    """A label's probability goes to standard error, so that a script gets the bare label."""
    pieces, probability = [], None
    for choice in client.stream(body):
        pieces.append(choice.get("text") or choice.get("delta", {}).get("content") or "")
        probability = choice.get("probability", probability)
        click.echo(pieces[-1], nl=False)
    click.echo()
    if probability is not None:
        click.echo(f"(probability {probability:.3f})", err=True)
    return "".join(pieces)
