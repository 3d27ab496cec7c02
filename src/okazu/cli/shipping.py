"""Commands that ship a project: build, containerize, deploy."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from okazu.cli.options import json_option, print_json, set_engine, setting_flag, this_project

if TYPE_CHECKING:
    from bentoml import Bento


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@set_engine("vllm builds for a GPU, the others for a CPU. Default: the one in okazu.lock.")
@setting_flag("--allow-stale", "Build what okazu.lock holds, though a declaration has changed.")
@setting_flag("--allow-failed", "Build what failed `okazu verify` too.")
@click.option("--name", help="The Bento's name. Default: the service's.")
@click.option("--version", help="The Bento's version. Default: a new one.")
@click.option(
    "--openllm-repo",
    metavar="DIR",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Also publish it, with its weights, to this model repo of the OpenLLM CLI.",
)
@json_option
def build(
    names: tuple[str, ...],
    name: str | None,
    version: str | None,
    openllm_repo: Path | None,
    as_json: bool,
) -> None:
    """Build a Bento that pins what it serves, with the evidence.

    NAME is a declared model, built with all its adapters. Default: the default ones.
    """
    from okazu.bundle import building, openllm, payload
    from okazu.store.contents import Contents

    if names:
        os.environ["OKAZU_MODELS"] = ",".join(names)
    bento = building.build_bento(this_project(), name, version)
    if openllm_repo:
        openllm.publish(bento, openllm_repo)
    contents = Contents.of(payload.source_folder(bento))
    if as_json:
        print_json(
            {"tag": bento.tag, "entries": [*contents.entries], "needs": dict(contents.needs)}
        )
        return
    click.echo(f"Built {bento.tag}, with {len(contents.entries)} store entries.")
    if openllm_repo:
        place = f"OPENLLM_TEST_REPO={shlex.quote(str(openllm_repo))}"
        click.echo(f"Published it. Try: {place} openllm serve {bento.tag}")
    else:
        click.echo(f"Next: okazu containerize {bento.tag}")


@click.command()
@click.argument("tag", metavar="[BENTO]", required=False)
@click.option("--image-tag", "-t", "tags", multiple=True, help="Default: the Bento's tag.")
@click.option(
    "--backend",
    type=click.Choice(["docker", "buildx", "podman", "buildah", "nerdctl"]),
    default="docker",
    envvar="BENTOML_CONTAINERIZE_BACKEND",
    show_default=True,
)
@click.option("--opt", metavar="KEY[=VALUE]", multiple=True, help="An option for the backend.")
def containerize(
    tag: str | None, tags: tuple[str, ...], backend: str, opt: tuple[str, ...]
) -> None:
    """Build an image with a health check, and the weights in layers of their own.

    With no BENTO, it builds one from the project first.
    """
    from okazu.bundle import building, layers

    options: dict[str, Any] = {}
    for key, equals, value in (each.lstrip("-").partition("=") for each in opt):
        key = key.replace("-", "_")
        options[key] = [*options.get(key, ()), value] if equals else True
    bento = building.find_bento(tag) if tag else building.build_bento(this_project())
    tags = tags or (str(bento.tag),)
    layers.containerize(bento, backend, tags, options)
    click.echo(f"Built the image. Next: okazu deploy compose --bento {bento.tag} --image {tags[0]}")


@click.command()
@click.argument(
    "target",
    type=click.Choice(
        ["compose", "kubernetes", "skypilot", "bentocloud", "ray"], case_sensitive=False
    ),
)
@click.option("--bento", "tag", help="Default: the newest one of this project, or a new one.")
@click.option("--image", help="The image as the target pulls it. Default: the Bento's tag.")
@click.option("--name", help="The deployment's name. Default: the Bento's, or its model's.")
@click.option("--replicas", type=click.IntRange(1, 1000), help="Default: 1; compose on CPUs, 2.")
@click.option("--max-replicas", type=click.IntRange(1, 1000), help="Default: two more.")
@click.option("--secret", help="The name of a secret in Kubernetes or BentoCloud.")
@click.option("--address", help="Ray's head, as HOST:6379. Default: the cluster of this machine.")
@click.option("--storage", help="A folder or URL that every Ray node reads. Default: in --out.")
@click.option("--host", help="Where Ray's head listens. Default: 127.0.0.1.")
@click.option("--port", type=click.IntRange(1, 65535), help="Of Ray's head. Default: 3000.")
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), help="Default: deploy/TARGET."
)
@click.option("--force", is_flag=True, help="Replace files that you have edited.")
@click.option("--dry-run", is_flag=True, help="Write the files, and deploy nothing.")
def deploy(
    target: str, tag: str | None, out: Path | None, force: bool, dry_run: bool, **options: Any
) -> None:
    """Write what a target needs, sized from the model.

    It also deploys to Ray, and to BentoCloud if you are logged in.
    """
    from okazu.bundle import deploying

    deploying.check_options(target, options)
    address = options.pop("address")
    folder = out or Path(os.path.relpath(this_project() / "deploy" / target))
    if target == "ray":
        options["storage"] = options["storage"] or str(folder / "bentos")
    bento = _bento(tag)
    order = deploying.order_for(target, bento, **options)
    plan, needs = deploying.TARGETS[target].plan(order), order.needs
    files = deploying.write_files(plan, folder, force=force)
    gpus = f", {needs.gpus} GPU(s) of {needs.gpu_gib} GiB or more" if needs.gpus else ""
    click.echo(
        f"Wrote {', '.join(map(str, files))} for {order.bento}.\nEach replica takes {needs.cores} "
        f"cores, {needs.memory_gib} GiB{gpus}, and runs {needs.concurrency} requests at once."
    )
    if order.export:
        deploying.export_for_ray(bento, order.export)
    if target == "ray" and not dry_run:
        from okazu.cluster.driver import run

        click.echo(f"Deployed {order.name}. It answers at {run(order, address)}")
    elif target == "bentocloud" and not dry_run and deploying.logged_in():
        console = deploying.deploy_to_bentocloud(folder, order.name, update=bool(options["name"]))
        click.echo(f"Deployed {order.name}. Follow it at {console}")
    else:
        steps = [f"cd {shlex.quote(str(folder))}", *plan.steps.splitlines()]
        click.echo("\n  ".join(["Next:", *steps]))


def _bento(tag: str | None) -> "Bento":
    from okazu.bundle import building, payload

    if tag:
        return building.find_bento(tag)
    return payload.newest_bento(this_project()) or building.build_bento(this_project())
