"""Named keys, capture and shared storage, as a deployment takes them from the user's settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from okazu.bundle.credentials import is_secret
from okazu.errors import OkazuError
from okazu.settings import Settings
from okazu.store.keys import Keys
from okazu.store.shared import EXTRAS, Extra

KEYS_FILE, CAPTURE, STORAGE = "OKAZU_KEYS_FILE", "OKAZU_CAPTURE", "OKAZU_STORAGE"
_GOOGLE_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
# What each extra's package reads.
_STORAGE_VARIABLES = {
    "s3": (
        "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION",
        "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3",
        "AWS_EC2_METADATA_DISABLED", "FSSPEC_S3_ENDPOINT_URL", "FSSPEC_S3_KEY", "FSSPEC_S3_SECRET",
    ),
    "gcs": (_GOOGLE_FILE, "GOOGLE_CLOUD_PROJECT"),
    "azure": (
        "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN",
        "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_TENANT_ID", "AZURE_STORAGE_CLIENT_ID",
        "AZURE_STORAGE_CLIENT_SECRET",
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Features:
    """Its paths are this machine's. Each target gives them their places beside a replica."""

    keys_file: Path | None = None
    capture: Path | None = None
    capture_mb: int = Settings.model_fields["capture_mb"].default
    storage: str | None = field(default=None, repr=False)
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    """In which the storage's credentials are found."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            settings.keys_file, settings.capture, settings.capture_mb, settings.storage, os.environ
        )

    @property
    def storage_folder(self) -> Path | None:
        return Path(self.storage) if self.storage and "://" not in self.storage else None

    @property
    def extra(self) -> Extra | None:
        """The one whose package the storage needs."""
        protocol = (self.storage or "").rpartition("://")[0].rpartition("::")[2]
        return next((extra for extra in EXTRAS if protocol in extra.protocols), None)

    @property
    def values(self) -> dict[str, str]:
        """The variables that a written file may hold, but for those that are paths."""
        values = {name: v for name, v in self._variables().items() if name not in self.secrets}
        values.pop(_GOOGLE_FILE, None)
        return values | ({"OKAZU_CAPTURE_MB": str(self.capture_mb)} if self.capture else {})

    @property
    def secrets(self) -> list[str]:
        """The variables that a written file may only name."""
        variables = self._variables()
        variables.pop(_GOOGLE_FILE, None)
        return [
            name
            for name, value in variables.items()
            if is_secret(name, value) or name == "AWS_ACCESS_KEY_ID"
        ]

    @property
    def files(self) -> dict[str, Path]:
        """The variables that name a file for the replicas to read."""
        files = {KEYS_FILE: self.keys_file, _GOOGLE_FILE: self._variables().get(_GOOGLE_FILE)}
        return {name: Path(file).absolute() for name, file in files.items() if file}

    def value_of(self, secret: str) -> str:
        return self._variables()[secret]

    def check(self) -> None:
        """Here, and not at each replica's start."""
        if self.keys_file:
            Keys.of(self.keys_file)
        google = self._variables().get(_GOOGLE_FILE)
        if google and not Path(google).is_file():
            raise OkazuError(f"{_GOOGLE_FILE} names no file. Correct it or unset it.")

    def summary(self) -> str:
        taken = {KEYS_FILE: self.keys_file, CAPTURE: self.capture, STORAGE: self.storage}
        names = ", ".join(name for name, value in taken.items() if value)
        sentences = [f"The replicas get {names}."] if names else []
        if not self.storage:
            sentences.append(f"Without {STORAGE}, the replicas do not follow a promotion.")
        elif self.extra and not self.secrets and _GOOGLE_FILE not in self.files:
            sentences.append("No variable has the storage's credentials, so they need a role.")
        return " ".join(sentences)

    def _variables(self) -> dict[str, str]:
        if not self.storage or self.storage_folder:
            return {}
        names = _STORAGE_VARIABLES[self.extra.name] if self.extra else ()
        found = {name: value for name in names if (value := self.environment.get(name))}
        return {STORAGE: self.storage} | found


def file_name(variable: str) -> str:
    """What a replica calls one of the `files`."""
    return "keys.json" if variable == KEYS_FILE else "google.json"
