"""`okazu deploy`: write a target's files for a Bento, and deploy it if the target can."""

import os
import re
import shlex
import stat
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import bentoml

from okazu.bundle.building import build_bento, find_bento
from okazu.bundle.credentials import holds_secret
from okazu.bundle.exports import export_of, upload
from okazu.bundle.features import Features
from okazu.bundle.monitoring import monitoring_files
from okazu.bundle.payload import newest_bento, source_folder
from okazu.bundle.platforms import image_platform
from okazu.bundle.sizing import GpuType, gpu_named, needs_of
from okazu.bundle.targets.contract import LOOPBACK, PORT, USER, DeploySpec, Target
from okazu.errors import OkazuError, about
from okazu.progress import warn
from okazu.registry import TARGET_MODULES, Loaded
from okazu.runner.plan import served_models
from okazu.settings import load_settings
from okazu.store.captures import is_captured
from okazu.store.contents import Contents, Needs
from okazu.store.digests import digest_of
from okazu.store.documents import write_atomically
from okazu.store.entries import Store
from okazu.store.lock import Lock
from okazu.store.private import write_private

TARGETS = Loaded[Target](TARGET_MODULES, "TARGET")
_NAME = re.compile(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?")
_SPELLINGS = {
    "image": re.compile(r"\w[\w.:/@-]*", re.ASCII),
    "secret": re.compile(r"\w[\w.-]*", re.ASCII),
    "claim": re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?"),
}
_HEAD = "Written by `okazu deploy`, which replaces it unless you have edited it ({digest})."


@dataclass(frozen=True)
class Options:
    """As the user gave them. Every target takes the first three."""

    name: str | None = None
    replicas: int | None = None
    gpu: str | None = None
    image: str | None = None
    platform: str | None = None
    max_replicas: int | None = None
    spare_gpu: bool = False
    secret: str | None = None
    claim: str | None = None
    cluster: str | None = None
    address: str | None = None
    storage: str | None = None
    host: str | None = None
    port: int | None = None


def deploy(
    where: str,
    project: Path,
    options: Options,
    *,
    tag: str | None,
    out: Path | None,
    force: bool,
    dry_run: bool,
    say: Callable[[str], object],
) -> None:
    target = TARGETS[where]
    _check_options(where, target, options)
    folder = out or Path(os.path.relpath(project / "deploy" / where))
    bento = find_bento(tag) if tag else newest_bento(project) or build_bento(project)
    spec = _with_features(target, bento, _spec(target, bento, options, folder))
    plan = target.plan(spec)
    files = _write_files({**plan.files, **monitoring_files(spec.name)}, folder, force=force)
    say(f"Wrote {', '.join(map(str, files))} for {spec.bento}.\n{_size(spec)}")
    for shared in plan.folders:
        _make_folder(shared)
    if target.cannot_carry:
        say(spec.features.summary())
    if spec.export:
        upload(bento, spec.export)
    if target.deploy and not dry_run and (outcome := target.deploy(spec)):
        say(f"Deployed {spec.name}. {outcome}")
        return
    for note in plan.notes:
        say(note)
    say("\n  ".join(["Next:", f"cd {shlex.quote(str(folder))}", *plan.steps]))


def _check_options(where: str, target: Target, options: Options) -> None:
    for option, value in asdict(options).items():
        flag = f"--{option.replace('_', '-')}"
        if value is None or value is False:
            continue
        if option not in ("name", "replicas", "gpu", *target.options):
            raise OkazuError(f"{flag} means nothing to {where}. Leave it out.")
        if option in _SPELLINGS and not _SPELLINGS[option].fullmatch(value):
            raise OkazuError(f"{value!r} is not a valid {flag}. Check its spelling.")


def _spec(target: Target, bento: bentoml.Bento, options: Options, folder: Path) -> DeploySpec:
    gpu = None if options.gpu is None else gpu_named(options.gpu)
    name, needs = _name(bento, options.name), _needs(bento, gpu)
    replicas = options.replicas or (1 if needs.gpus else target.cpu_replicas)
    if options.max_replicas and options.max_replicas < replicas:
        raise OkazuError(f"--max-replicas is below the {replicas} of --replicas. Raise it.")
    if options.spare_gpu and not needs.gpus:
        raise OkazuError(f"{bento.tag} runs on a CPU. Leave out --spare-gpu.")
    if target.pulls_image and not options.image:
        warn(f"other machines cannot pull {bento.tag}. Push it, and give its new name as --image.")
    storage = options.storage or str(folder / "bentos")
    routes = (each["name"] for each in bento.info.schema["routes"])
    return DeploySpec(
        name=name,
        bento=str(bento.tag),
        service=bento.info.entry_service,
        image=options.image or str(bento.tag),
        needs=needs,
        replicas=replicas,
        max_replicas=options.max_replicas or replicas + 2,
        platform=image_platform(options.platform),
        is_named=bool(options.name),
        is_anonymous=_is_anonymous(options),
        spare_gpu=options.spare_gpu,
        own_routes=tuple(each for each in routes if each != "prompt"),
        secret=options.secret,
        claim=options.claim,
        gpu=gpu,
        cluster=options.cluster,
        address=options.address,
        export=export_of(bento, storage) if "storage" in target.options else None,
        host=options.host or LOOPBACK,
        port=options.port or PORT,
    )


def _needs(bento: bentoml.Bento, gpu: GpuType | None) -> Needs:
    source, settings = source_folder(bento), load_settings()
    built = Contents.of(source).needs
    if not gpu:
        return built
    if not built.gpus:
        raise OkazuError(
            f"{bento.tag} runs on a CPU. Leave out --gpu, or build with --engine vllm."
        )
    with about(f"On the {gpu.name}"):
        return needs_of(
            served_models(Lock.of(source).models, Store.open(), settings), gpu, settings
        )


def _with_features(target: Target, bento: bentoml.Bento, spec: DeploySpec) -> DeploySpec:
    """Those that the user has set, and that the target and the Bento can carry."""
    features = Features.of(load_settings())
    if target.cannot_carry:
        reasons = dict(target.cannot_carry(replace(spec, features=features)))
        if features.extra and not _installs(bento, features.extra.package):
            reasons["storage"] = (
                f"{bento.tag} lacks {features.extra.package}. Add that to python.packages in "
                "bentofile.yaml, and build again."
            )
        for name, reason in reasons.items():
            warn(f"the replicas do not get OKAZU_{name.upper()}, because {reason}")
        left_out: dict[str, Any] = dict.fromkeys(reasons)
        (features := replace(features, **left_out)).check()
        spec = replace(spec, left_out=tuple(reasons))
    return replace(spec, features=features)


def _installs(bento: bentoml.Bento, package: str) -> bool:
    files = ("env/python/requirements.txt", "env/docker/Dockerfile")
    return any(package in Path(bento.path_of(file)).read_text("utf-8") for file in files)


def _make_folder(folder: Path) -> None:
    """Docker would make it root's. Where root deploys, the replicas keep the image's user."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    files = (file for file in folder.iterdir() if file.name != ".gitignore")
    if os.getuid() == folder.stat().st_uid == 0 and all(map(is_captured, files)):
        os.chown(folder, USER, USER)
    elif os.getuid() == folder.stat().st_uid == 0 and not folder.stat().st_mode & stat.S_IWOTH:
        warn(f"the replicas, as user {USER}, cannot write to {folder}. Let them, or set RUN_AS.")


def _is_anonymous(options: Options) -> bool:
    settings = load_settings()
    return settings.allow_anonymous and not settings.has_keys and not options.secret


def _name(bento: bentoml.Bento, given: str | None) -> str:
    first = next(iter(Lock.of(source_folder(bento)).models))
    stem = first if bento.tag.name == "okazu" else bento.tag.name  # Every project starts as okazu.
    name = given or re.sub(r"[^a-z0-9]+", "-", stem)[:40].strip("-")
    if not _NAME.fullmatch(name):
        raise OkazuError(f"{name!r} cannot name a deployment. Give a --name such as my-model.")
    return name


def _size(spec: DeploySpec) -> str:
    needs = spec.needs
    gpus = f", {needs.gpus} GPU(s) of {needs.gpu_gib} GiB or more" if needs.gpus else ""
    card = f" on the {spec.card.name}. For another card, give --gpu" if needs.gpus else ""
    return (
        f"Each replica takes {needs.cores} cores, {needs.memory_gib} GiB{gpus}, and runs "
        f"{needs.concurrency} requests at once{card}."
    )


def _write_files(texts: Mapping[str, str], folder: Path, *, force: bool) -> list[Path]:
    files = {folder / name: text for name, text in texts.items()}
    for path in files:
        if path.exists() and not force:
            old = path.read_text("utf-8-sig", "replace")
            opening = "{\n" if path.suffix == ".json" else ""
            if old != _headed(path, opening + old.partition("\n")[2]):
                raise OkazuError(f"{path} has edits of yours. Give another --out, or --force.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        write = write_private if holds_secret(text) else write_atomically  # as in a storage's URL
        write(path, _headed(path, text))
    return list(files)


def _headed(path: Path, text: str) -> str:
    """JSON has no comments, so there the first line holds a field."""
    head = _HEAD.format(digest=digest_of(text)[:8])
    if path.suffix == ".json":
        return f'{{"description": "{head}",\n' + text.removeprefix("{\n")
    return f"# {head}\n{text}"
