"""How an engine gets into the image of a Bento."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from okazu.engines.installs.environments import PINS
from okazu.settings import Settings

SCRIPTS = Path(__file__).with_name("scripts")


@dataclass(frozen=True)
class ImageInstall:
    script: Path
    """It is run by sh beside `files`, with the folder to fill and then `arguments`."""
    arguments: Sequence[str] = ()
    files: Sequence[Path] = ()
    add_prebuilt: Callable[[Settings, Path], None] = lambda settings, folder: None
    """It puts beside them what spares the script its work, if this machine has that."""


def environment_image(pins: str, overrides: str) -> ImageInstall:
    files = [PINS / name for name in (f"{pins}.in", f"{pins}.txt", overrides)]
    return ImageInstall(SCRIPTS / "environment.sh", (pins, version("uv")), files)
