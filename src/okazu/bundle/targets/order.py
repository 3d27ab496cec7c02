"""What every target is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass

import yaml

from okazu.store.contents import Needs

PORT = 3000
DRAIN_SECONDS = 300
KEY = "OKAZU_API_KEY"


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


@dataclass(frozen=True)
class Plan:
    files: Mapping[str, str]
    steps: str
    """The commands to run next, in the folder of the files."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def yaml_text(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=100)
