"""Images as the jobs take them: as files."""

from collections.abc import Iterable
from pathlib import Path

from okazu.images import Image


def files_of(images: Iterable[Image], scratch: Path) -> list[Path]:
    """One that came as bytes is written to `scratch`."""
    files = []
    for image in images:
        files.append(image.source if isinstance(image.source, Path) else scratch / image.digest)
        if isinstance(image.source, bytes):
            scratch.mkdir(0o700, parents=True, exist_ok=True)
            files[-1].write_bytes(image.source)
    return files
