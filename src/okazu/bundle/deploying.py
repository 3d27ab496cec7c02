"""Write a target's files for a Bento, and for BentoCloud deploy it."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import bentoml
from bentoml.exceptions import CloudRESTApiClientError, NotFound

from okazu.bentoml_internals import CloudClientConfig
from okazu.bundle.building import bentoml_errors
from okazu.bundle.exports import Export, export_of, upload
from okazu.bundle.payload import source_folder
from okazu.bundle.targets import bentocloud, compose, kubernetes, ray, skypilot
from okazu.bundle.targets.order import Order, Plan
from okazu.errors import OkazuError
from okazu.progress import warn
from okazu.store.contents import Contents
from okazu.store.digests import digest_of
from okazu.store.documents import write_atomically
from okazu.store.lock import Lock


@dataclass(frozen=True)
class _Target:
    plan: Callable[[Order], Plan]
    options: tuple[str, ...]
    pulls: bool = False
    """Whether the image must be in a registry."""


TARGETS: Mapping[str, _Target] = {
    "compose": _Target(compose.plan, ("image",)),
    "kubernetes": _Target(kubernetes.plan, ("image", "max_replicas", "secret"), pulls=True),
    "skypilot": _Target(skypilot.plan, ("image", "max_replicas"), pulls=True),
    "bentocloud": _Target(bentocloud.plan, ("max_replicas", "secret")),
    "ray": _Target(
        ray.plan, ("image", "max_replicas", "secret", "storage", "address", "host", "port")
    ),
}
_NAME = re.compile(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?")
_IMAGE = re.compile(r"\w[\w.:/@-]*", re.ASCII)
_SECRET = re.compile(r"\w[\w.-]*", re.ASCII)
_HEAD = "# Written by `okazu deploy`, which replaces it unless you have edited it ({digest}).\n"


def check_options(target: str, options: Mapping[str, object]) -> None:
    for option, value in options.items():
        if value is not None and option not in ("name", "replicas", *TARGETS[target].options):
            raise OkazuError(
                f"--{option.replace('_', '-')} means nothing to {target}. Leave it out."
            )


def order_for(
    target: str,
    bento: bentoml.Bento,
    *,
    name: str | None,
    image: str | None,
    replicas: int | None,
    max_replicas: int | None,
    secret: str | None,
    storage: str | None,
    host: str | None,
    port: int | None,
) -> Order:
    first = next(iter(Lock.of(source_folder(bento)).models))
    stem = first if bento.tag.name == "okazu" else bento.tag.name  # Every project starts as okazu.
    name = name or re.sub(r"[^a-z0-9]+", "-", stem)[:40].strip("-")
    if not _NAME.fullmatch(name):
        raise OkazuError(f"{name!r} cannot name a deployment. Give a --name such as my-model.")
    for text, pattern, option in ((image, _IMAGE, "--image"), (secret, _SECRET, "--secret")):
        if text is not None and not pattern.fullmatch(text):
            raise OkazuError(f"{text!r} is no valid {option}. Check its spelling.")
    if not image and TARGETS[target].pulls:
        warn(f"other machines cannot pull {bento.tag}. Push it, and give its new name as --image.")
    needs = Contents.of(source_folder(bento)).needs
    replicas = replicas or (2 if target == "compose" and not needs.gpus else 1)
    if max_replicas and max_replicas < replicas:
        raise OkazuError(f"--max-replicas is below the {replicas} of --replicas. Raise it.")
    tag, most = str(bento.tag), max_replicas or replicas + 2
    order = Order(name, tag, bento.info.entry_service, image or tag, needs, replicas, most, secret)
    export = export_of(bento, storage) if storage else None
    return replace(order, export=export, host=host or order.host, port=port or order.port)


def write_files(plan: Plan, folder: Path, *, force: bool) -> list[Path]:
    files = {folder / name: text for name, text in plan.files.items()}
    for path in files:
        if path.exists() and not force:
            old = path.read_text("utf-8-sig", "replace")
            if old != _headed(old.partition("\n")[2]):
                raise OkazuError(f"{path} has edits of yours. Give another --out, or --force.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        write_atomically(path, _headed(text))
    return list(files)


def _headed(text: str) -> str:
    return _HEAD.format(digest=digest_of(text)[:8]) + text


def export_for_ray(bento: bentoml.Bento, export: Export) -> None:
    if own := [each["name"] for each in bento.info.schema["routes"] if each["name"] != "prompt"]:
        warn(f"Ray serves okazu's routes only, and not {', '.join(own)} of service.py.")
    upload(bento, export)


def logged_in() -> bool:
    try:
        CloudClientConfig.get_config().get_context()
    except CloudRESTApiClientError:
        return False
    return True


def deploy_to_bentocloud(folder: Path, name: str, *, update: bool) -> str:
    """Push the Bento, create or update its deployment, and return the address of its console."""
    with bentoml_errors("Check `bentoml cloud current-context`, and the config."):
        with suppress(NotFound):
            if not update and bentoml.deployment.get(name):
                raise OkazuError(
                    f"BentoCloud already has a deployment {name}. To replace it, give --name "
                    f"{name}; or else another --name."
                )
        deployment = bentoml.deployment.apply(config_file=str(folder.resolve() / bentocloud.CONFIG))
    return str(deployment.admin_console)
