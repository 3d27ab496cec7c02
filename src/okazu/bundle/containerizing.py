"""`bentoml containerize`, with a health check, and with the weights in layers of their own.

BentoML ends an image with one layer of code and weights, so a new adapter ships the base again.
"""

import json
import os
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import bentoml

from okazu.bentoml_internals import construct_containerfile, enable_buildkit
from okazu.bundle.building import bentoml_errors, build_bento, find_bento
from okazu.bundle.nvidia import PROGRAMS
from okazu.bundle.payload import source_folder
from okazu.bundle.platforms import ARM, X86, image_platform, own_platform
from okazu.errors import OkazuError
from okazu.progress import note, size_text, warn
from okazu.store.contents import Contents
from okazu.store.entries import Entry, Store
from okazu.store.lock import Lock

_LAST_COPY = "COPY --chown=bentoml:bentoml . ./\n"
_ROOT = "/home/bentoml/bento"
# The image has no curl. -S and http.client keep it quick, and away from any proxy. The code has no
# spaces, because podman splits the arguments that Compose gives it at each one.
HEALTH_CHECK = (
    "python",
    "-Sc",
    "e=__import__('os').environ.get;h=__import__('http.client').client;"
    "c=h.HTTPConnection('127.0.0.1',int(e('PORT')or(e('BENTOML_PORT'))or(3000)));"
    "c.request('GET','/readyz');raise(SystemExit(c.getresponse().status!=200))",
)
MOST_LAYER_BYTES = 9 * 10**9
"""GitHub's registry refuses a layer over 10 GB, and weights hardly compress."""


def containerize(
    project: Path,
    tag: str | None,
    images: Sequence[str],
    backend: str,
    platform: str | None,
    opts: Sequence[str],
) -> tuple[str, str]:
    """The Bento's tag and the image's. With no tag, it builds a Bento first."""
    options = backend_options(opts, platform)
    bento = find_bento(tag) if tag else build_bento(project)
    images = images or [str(bento.tag)]
    _build(bento, backend, images, options)
    return str(bento.tag), images[0]


def backend_options(opts: Sequence[str], platform: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, equals, value in (each.lstrip("-").partition("=") for each in opts):
        key = key.replace("-", "_")
        options[key] = [*options.get(key, ()), value] if equals else True
    if options.keys() & {"platform", "arch", "all_platforms"}:
        if platform:
            raise OkazuError("Both --platform and --opt name a platform. Give only one of them.")
        return options
    chosen = image_platform(platform)
    if chosen != own_platform():
        note(
            f"Building for {chosen} under emulation, which is slow. To run the image on this "
            f"machine, give --platform {own_platform()}."
        )
    elif chosen == ARM and not platform:
        note(f"Building for {ARM}, like this machine. For an x86 server, give --platform {X86}.")
    return options | {"platform": [chosen]}


def _build(
    bento: bentoml.Bento, backend: str, tags: Sequence[str], options: dict[str, Any]
) -> None:
    Contents.of(source_folder(bento)).check(Store.open())
    builder = bentoml.container.get_backend(backend)
    if backend in ("buildah", "podman"):
        # OCI's own format has no place for a health check.
        options = {"format": "docker", "layers": True} | options
    if not builder.binary or not shutil.which(builder.binary):
        raise OkazuError(f"{backend} is not installed. Install it, or give another --backend.")
    secrets = {env.name: env.value for env in bento.info.envs if env.stage == "build"}
    options["secret"] = [*options.get("secret", ()), *(f"id={n},env={n}" for n in secrets)] or None
    with (
        bentoml_errors("Check the Bento's envs."),
        construct_containerfile(bento, enable_buildkit(builder=builder)) as (context, usual),
    ):
        # Not in place of the usual one, which is in the engine's layer and would rebuild that.
        file = Path(context, "Dockerfile")
        file.write_text(_rearranged(Path(context), Path(usual).read_text("utf-8")), "utf-8")
        given = builder.construct_build_args(
            context_path=context, file=file, tag=(*tags,), **options
        )
        command = [builder.binary, *builder.build_cmd, *given]
        if subprocess.run(
            command, env={**builder.env, **secrets, **os.environ}, stdout=sys.stderr
        ).returncode:
            raise OkazuError(
                f"{backend} failed, for the cause above. Check that it is running, and can reach "
                "the base image and the package indexes. An `exec format error` means that it "
                "cannot emulate the --platform: install QEMU, or build on such a machine."
            )


def _rearranged(context: Path, text: str) -> str:
    """Move each layer's files to a folder of its own in the context, and return the Dockerfile."""
    if text.count(_LAST_COPY) != 1:
        raise OkazuError(
            "This BentoML lays out its images another way. Use `bentoml containerize`."
        )
    store, models = Store(context / "models"), Lock.of(context / "src").models.values()
    adapters = [version.served.tag for model in models for version in model.versions()]
    large = (ref.tag for model in models for ref in (model.served, model.encoder) if ref)
    groups = [*([tag] for tag in dict.fromkeys(large)), adapters]
    layers = [files for tags in groups for files in _layers(map(store.get, dict.fromkeys(tags)))]
    copies = []
    for index, files in enumerate(layers):
        layer = context / f"layer-{index}"
        for file in files:
            moved = layer / file.relative_to(context.resolve())
            moved.parent.mkdir(parents=True, exist_ok=True)
            file.rename(moved)
        for path in (layer, *layer.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
            os.utime(path, (0, 0))
        copies.append(f"COPY {layer.name}/models {_ROOT}/models\n")
    _open_to_every_user(context)
    # An earlier layer has env/docker, which may hold a whole engine.
    for path in sorted([*context.iterdir(), *context.glob("env/*")]):
        name = path.relative_to(context).as_posix()
        if not name.startswith("layer-") and name not in ("env", "env/docker"):
            copies.append(f"COPY --chown=bentoml:bentoml {json.dumps([name, name])}\n")
    needs = Contents.of(context / "src").needs
    timing = f"--start-period={needs.start_seconds}s --interval=10s"
    ending = [f"HEALTHCHECK {timing} CMD {json.dumps(HEALTH_CHECK)}\n"]
    if needs.gpus:  # For nvidia-smi. A Bento's envs can replace PATH, but cannot add to it.
        ending.append(f"ENV PATH=${{PATH}}:{PROGRAMS}\n")
    return text.replace(_LAST_COPY, "".join(copies)) + "\n" + "".join(ending)


def _layers(entries: Iterable[Entry]) -> list[list[Path]]:
    """Not model.yaml, which holds the time of the import, and so stays for the last layer."""
    layers: list[list[Path]] = []
    room = 0
    for entry in entries:
        for name, file in sorted(entry.manifest.files.items()):
            if file.size > MOST_LAYER_BYTES:
                warn(
                    f"{name} of {entry.tag} is one file of {size_text(file.size)}, and so is its "
                    "layer. GitHub's registry takes up to 10 GB: use another, or a smaller variant."
                )
            if not layers or file.size > room:
                layers.append([])
                room = MOST_LAYER_BYTES
            layers[-1].append(entry.path / name)
            room -= file.size
    return layers


def _open_to_every_user(context: Path) -> None:
    """The image may run as any user, whatever the umask was when its files were written."""
    for path in context.rglob("*"):
        if not path.is_symlink():
            mode = path.stat().st_mode
            path.chmod(mode | (0o555 if mode & stat.S_IXUSR else 0o444))
