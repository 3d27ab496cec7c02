"""The image of a Bento: the user's own, if there is one, with the engines installed first."""

import re
import shlex
import shutil
from pathlib import Path
from typing import Any, Self

import attrs
from bentoml.images import Image

from okazu.bentoml_internals import CONTAINER_METADATA, BentoEnvSchema, uses_uv_lock
from okazu.bundle.credentials import check_install_steps, check_variables
from okazu.bundle.nvidia import with_driver_variables
from okazu.bundle.own_code import used_files
from okazu.bundle.own_files import Bentofile, drop_readme, keep_only
from okazu.bundle.payload import Payload
from okazu.bundle.requirements import image_ranges, image_requirements, storage_requirements
from okazu.engines.table import ENGINES
from okazu.errors import OkazuError, shown_plainly
from okazu.settings import IMAGE_HOME, EngineName, load_settings

_FOLDER = "env/docker/okazu"
_LOCKED = "env/python/requirements.txt"
# BentoML makes these folders at each start, which a read-only root or another user cannot. And
# Debian 13 and Ubuntu close a new home to other users.
_OPEN_HOME = (
    'cd "${BENTOML_HOME:-/home/bentoml}" && mkdir -p bentos models envs tmp && '
    "chown --reference=. bentos models envs tmp && chmod a+rx ."
)


@attrs.define
class EngineImage(Image):  # type: ignore[misc]
    """`bentoml build` lays the bentofile's options over it, then calls `freeze`."""

    payload: Payload = attrs.field(kw_only=True)
    project: Path = attrs.field(kw_only=True)
    own_scripts: dict[str, str] = attrs.field(factory=dict)
    """BentoML drops `scripts` when it copies an image."""

    @classmethod
    def around(cls, own: Image | None, payload: Payload, project: Path) -> Self:
        own = own or Image()
        given = {
            field.name: getattr(own, field.name) for field in attrs.fields(Image) if field.init
        }
        if uses_uv_lock(own):
            raise OkazuError(
                "okazu pins its own packages. Use python_packages in place of uv_lock."
            )
        return cls(**given, payload=payload, project=project, own_scripts=own.scripts)

    def freeze(
        self, bento_fs: Path, envs: list[BentoEnvSchema], platform_: str | None = None
    ) -> Any:
        with shown_plainly():
            check_variables("envs", ((each.name, each.value) for each in envs))
            check_install_steps([self.python_requirements, *self.commands, *self.post_commands])
            self._trim(bento_fs / "src")
            pins = image_requirements(self.python_version)
            self.payload.write(bento_fs / "src")
            engines = sorted({model.engine for model in self.payload.lock.models.values()})
            installs = [_write_install(engine, bento_fs) for engine in engines]
        if self.payload.contents.needs.gpus:
            envs[:] = with_driver_variables(envs)
        envs.append(BentoEnvSchema(name="BENTOML_DO_NOT_TRACK", value="True"))
        self.commands[:] = [*installs, *self._own_commands()]
        self.post_commands[:] = [*self.post_commands, _OPEN_HOME]
        self.scripts |= self.own_scripts
        # What is installed here is already a whole set, and to lock it again takes the network.
        self.lock_python_packages &= bool(self.python_requirements)
        self._add_requirements(pins, bento_fs)
        frozen = super().freeze(bento_fs, envs, platform_)
        with shown_plainly():  # Locking writes down the index that this machine is set to use.
            check_install_steps([frozen.python_requirements])
        return frozen

    def _add_requirements(self, pins: list[str], bento_fs: Path) -> None:
        """A package for shared storage caps fsspec and others, so beside one the pins may move."""
        required = pins
        if storage := storage_requirements(self.python_requirements):
            required = [*storage, *image_ranges(self.python_version)]
            # BentoML has uv lock into this file, and uv keeps each version there that still fits.
            # s3fs takes only the fsspec of its own version, so an old fsspec would hold it back.
            preferred = [pin for pin in pins if "==" in pin and not pin.startswith("fsspec==")]
            (locked := bento_fs / _LOCKED).parent.mkdir(parents=True, exist_ok=True)
            locked.write_text("".join(f"{pin}\n" for pin in preferred))
        self.python_requirements += "".join(f"{line}\n" for line in required)

    def _trim(self, source: Path) -> None:
        if not source.exists():  # A bare build, as for a codespace, copies nothing.
            source.mkdir()
            return
        bentofile = Bentofile.of(source, self.project)
        check_variables("docker.env", bentofile.docker_variables)
        local = re.findall(r"(?<!\S)(?:\./|(?=wheels\b))(\S+)", self.python_requirements)
        named = [*bentofile.named, *(f"/{path}" for path in (*self.build_include_paths, *local))]
        keep_only(source, self.project, used_files(self.project, self.payload.filter_code()), named)
        bentofile.write(source)
        drop_readme(source.parent, self.project, bentofile)

    def _own_commands(self) -> list[str]:
        """Without BentoML's first, which installs a compiler and git, and updates apt's lists."""
        usual = [distro["default_install_command"] for distro in CONTAINER_METADATA.values()]
        own = [command for command in self.commands if command not in usual]
        return ["apt-get update -q", *own] if own else []


def _write_install(engine: EngineName, bento_fs: Path) -> str:
    """Copy what the engine's install reads, and return its command."""
    install, folder = ENGINES[engine].image, bento_fs / _FOLDER
    if not install:
        message = f"The engine {engine} has no install for an image. Build for another engine."
        raise OkazuError(message)
    folder.mkdir(parents=True, exist_ok=True)
    for file in (install.script, *install.files):
        shutil.copyfile(file, folder / file.name)
    install.add_prebuilt(load_settings(), folder)
    target = str(IMAGE_HOME / engine)
    return shlex.join(["sh", f"{_FOLDER}/{install.script.name}", target, *install.arguments])
