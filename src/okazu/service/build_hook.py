"""What happens when BentoML builds the service."""

from pathlib import Path
from typing import Any

from bentoml.images import Image
from bentoml.models import BentoModel

from okazu.bundle.image import EngineImage
from okazu.bundle.payload import Payload
from okazu.progress import warn
from okazu.project.shipping import shipment
from okazu.settings import load_settings, unknown_variables
from okazu.store.entries import Store


def fitted_for_build(service: Any, own: Image | None, project: Path) -> Image:
    """Pin the service's entries, size it, and return its image. What the user set stays."""
    for warning in unknown_variables():
        warn(warning)
    if prefix := (service.path_prefix or "").strip("/"):
        warn(
            f"path_prefix moves the health checks to /{prefix}/readyz and /{prefix}/livez. The "
            "probes of `okazu containerize` and `okazu deploy` lack it, so edit them, or remove it."
        )
    payload = Payload.of(project, shipment(project, load_settings()), Store.open())
    service.models += map(BentoModel, payload.contents.entries)
    for section, values in payload.service_config().items():
        service.config[section] = values | service.config.get(section, {})
    return EngineImage.around(own, payload, project)
