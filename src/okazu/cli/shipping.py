"""Commands that ship a project: build, containerize, deploy."""

import os
import shlex
from pathlib import Path
from typing import Any

import click

from okazu.cli.options import json_option, print_json, set_engine, setting_flag, this_project
from okazu.registry import TARGET_MODULES

_platform_option = click.option(
    "--platform",
    metavar="[linux/amd64|linux/arm64]",
    help="The image's processor. Default: linux/amd64, but linux/arm64 on an Arm Linux machine.",
)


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
@_platform_option
@click.option("--opt", metavar="KEY[=VALUE]", multiple=True, help="An option for the backend.")
def containerize(
    tag: str | None, tags: tuple[str, ...], backend: str, platform: str | None, opt: tuple[str, ...]
) -> None:
    """Build an image with a health check, and the weights in layers of their own.

    With no BENTO, it builds one from the project first.
    """
    from okazu.bundle import containerizing

    bento, image = containerizing.containerize(this_project(), tag, tags, backend, platform, opt)
    click.echo(f"Built the image. Next: okazu deploy compose --bento {bento} --image {image}")


@click.command()
@click.argument("target", type=click.Choice(list(TARGET_MODULES), case_sensitive=False))
@click.option("--bento", "tag", help="Default: the newest one of this project, or a new one.")
@click.option("--image", help="The image as the target pulls it. Default: the Bento's tag.")
@_platform_option
@click.option("--name", help="The deployment's name. Default: the Bento's, or its model's.")
@click.option("--replicas", type=click.IntRange(1, 1000), help="Default: 1; compose on CPUs, 2.")
@click.option("--max-replicas", type=click.IntRange(1, 1000), help="Default: two more.")
@click.option("--gpu", metavar="TYPE", help="The card to plan for, such as L4 or H100.")
@click.option("--spare-gpu", is_flag=True, help="Update without downtime, on one more GPU.")
@click.option("--secret", help="The name of a secret in Kubernetes or BentoCloud.")
@click.option("--claim", help="A ReadWriteMany claim in Kubernetes, for the files that pods share.")
@click.option("--cluster", help="A cluster of BentoCloud. Default: your account's default one.")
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

    given = deploying.Options(**options)
    deploying.deploy(
        target,
        this_project(),
        given,
        tag=tag,
        out=out,
        force=force,
        dry_run=dry_run,
        say=click.echo,
    )
