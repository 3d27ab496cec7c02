"""What a deployment target is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from okazu.bundle.exports import Export
from okazu.bundle.features import Features
from okazu.bundle.platforms import X86
from okazu.bundle.sizing import GpuType, gpu_type
from okazu.store.contents import Needs

LOOPBACK, PORT = "127.0.0.1", 3000
DRAIN_SECONDS = 300
KEY, ANONYMOUS = "OKAZU_API_KEY", "OKAZU_ALLOW_ANONYMOUS"
USER = 1034  # BentoML's
MOUNTS = "/mnt/okazu"
"""Under which a replica finds what its target mounts."""
CACHE_VARIABLE, CACHE_VOLUME = "XDG_CACHE_HOME", "/var/tmp"
"""For what a GPU's engine compiles. A new volume takes this folder's mode, which is open to all."""
FOLDER_IS_LOCAL = "it is a folder of this machine. Set it to a URL, such as s3://bucket/okazu."
# The settings that go along. Not the keys, which no file holds, nor the paths, which are local.
FORWARDED_SETTINGS = (
    "models", "engine", "cors_origins", "storage",
    "rate_limit", "max_queue", "queue_timeout", "hang_timeout", "max_resident",
    "max_new_tokens", "temperature", "log_format", "patience",
)  # fmt: skip


@dataclass(frozen=True)
class DeploySpec:
    """What to deploy: the Bento's facts, and the command's options with their defaults."""

    name: str
    bento: str
    service: str
    image: str
    needs: Needs
    replicas: int
    max_replicas: int
    platform: str = X86
    is_named: bool = False
    """Whether the user gave the name, and so may mean to replace what has it."""
    is_anonymous: bool = False
    """Whether the user chose to serve everyone, with no key."""
    spare_gpu: bool = False
    own_routes: tuple[str, ...] = ()
    """The methods that the user added to service.py."""
    secret: str | None = None
    cluster: str | None = None
    address: str | None = None
    export: Export | None = None
    host: str = LOOPBACK
    port: int = PORT
    claim: str | None = None
    features: Features = field(default_factory=Features)
    left_out: tuple[str, ...] = ()
    """The fields of `Features` that the user has set, and that the replicas must not get."""
    gpu: GpuType | None = None
    """The one that the user named."""

    @property
    def card(self) -> GpuType:
        """For which a replica with GPUs is planned."""
        return self.gpu or gpu_type(self.needs.gpu_gib)

    @property
    def needs_key(self) -> bool:
        """Whether OKAZU_API_KEY is the only way in."""
        return not self.is_anonymous and not self.features.keys_file

    @property
    def can_surge(self) -> bool:
        """Whether an update may count on room for one more replica."""
        return self.spare_gpu or not self.needs.gpus


@dataclass(frozen=True)
class Plan:
    files: Mapping[str, str]
    steps: Sequence[str]
    """The commands to run next, in the folder of the files."""
    notes: Sequence[str] = ()
    """What to know before running them."""
    folders: Sequence[Path] = ()
    """Those of this machine that the replicas write to."""


@dataclass(frozen=True)
class Target:
    plan: Callable[[DeploySpec], Plan]
    options: tuple[str, ...]
    """Those that it takes besides name and replicas. With storage, the Bento is exported there."""
    pulls_image: bool = False
    """Whether the image must be in a registry."""
    cpu_replicas: int = 1
    """The default for a Bento that needs no GPU."""
    deploy: Callable[[DeploySpec], str | None] | None = None
    """It returns a sentence on where the deployment is, or None to leave the steps to the user."""
    cannot_carry: Callable[[DeploySpec], Mapping[str, str]] | None = None
    """Why, for each field of `Features` that it must leave out. None if it does not read them."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def yaml_text(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=100)
