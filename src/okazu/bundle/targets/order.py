"""What every target is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass

import yaml

from okazu.bundle.exports import Export
from okazu.store.contents import Needs

PORT = 3000
DRAIN_SECONDS = 300
KEY = "OKAZU_API_KEY"
USER = 1034  # BentoML's
# The settings that go along. Not the keys, which no file holds, nor the paths, which are local.
CARRIED = (
    "models", "engine", "rate_limit", "max_queue", "queue_timeout", "hang_timeout", "max_resident",
    "max_new_tokens", "temperature", "log_format", "patience",
)  # fmt: skip


@dataclass(frozen=True)
class Order:
    name: str
    bento: str
    service: str
    image: str
    needs: Needs
    replicas: int
    max_replicas: int
    secret: str | None = None
    export: Export | None = None
    host: str = "127.0.0.1"
    port: int = PORT


@dataclass(frozen=True)
class Plan:
    files: Mapping[str, str]
    steps: str
    """The commands to run next, in the folder of the files."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def yaml_text(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=100)
