"""okazu's dependencies in an image, which is Linux whatever the machine that builds it."""

import re
from importlib.metadata import distribution, distributions

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from okazu.errors import OkazuError
from okazu.store.shared import EXTRAS

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
_NOT_FOR_SERVING = ("openpyxl", "pyarrow")


def image_requirements(python: str) -> list[str]:
    """All that okazu needs under this Python, at the versions with which it runs here.

    The image's installer chooses a version where this machine has none that suits the image.
    """
    minor = ".".join(python.split(".")[:2])
    if minor not in PYTHONS:
        raise OkazuError(
            f"The image would have Python {python}, and okazu runs on {PYTHONS[0]} to "
            f"{PYTHONS[-1]}. Set docker.python_version in bentofile.yaml to one of those."
        )
    full = _full_version(python)
    installed = {canonicalize_name(each.name) for each in distributions() if each.name}
    seen: set[tuple[str, str]] = set()
    pins, pending = set(), [("okazu", "")]
    while pending:
        name, extra = pending.pop()
        for needed in map(Requirement, distribution(name).requires or ()):
            if not _holds_in_every_image(needed, extra, full):
                continue
            key = canonicalize_name(needed.name)
            if key in _NOT_FOR_SERVING:
                continue
            if key not in installed or not _runs_on(key, full):
                needed.marker = None
                pins.add(str(needed))
                continue
            pins.add(f"{key}=={distribution(key).version}")
            fresh = {(key, each) for each in ("", *needed.extras)} - seen
            seen |= fresh
            pending += fresh
    return sorted(pins)


def storage_requirements(asked: str) -> list[str]:
    """A lower bound for each package for shared storage that a Bento's own requirements name.

    Without one, an installer avoids any conflict by going back to a release that is years old.
    """
    names = set()
    for name, extras in re.findall(r"^[ \t]*(\w[\w.-]*) *(?:\[(.*?)\])?", asked, re.MULTILINE):
        names.add(str(canonicalize_name(name)))
        if canonicalize_name(name) == "fsspec":  # Its extras are named after protocols.
            protocols = set(re.findall(r"\w+", extras))
            names |= {extra.package for extra in EXTRAS if protocols & set(extra.protocols)}
    return [extra.requirement for extra in EXTRAS if extra.package in names]


def image_ranges(python: str) -> list[str]:
    """What okazu itself needs under this Python, with every version that it allows."""
    ranges = []
    for needed in map(Requirement, distribution("okazu").requires or ()):
        is_for_serving = canonicalize_name(needed.name) not in _NOT_FOR_SERVING
        if is_for_serving and _holds_in_every_image(needed, "", _full_version(python)):
            needed.marker = None
            ranges.append(str(needed))
    return sorted(ranges)


def _full_version(python: str) -> str:
    """An image has the newest patch release."""
    return python if python.count(".") > 1 else f"{python}.99"


def _holds_in_every_image(needed: Requirement, extra: str, python: str) -> bool:
    """A Bento serves both architectures, so what only one needs is left to the installer."""
    linux = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    linux |= {"python_full_version": python, "python_version": python.rpartition(".")[0]}
    return not needed.marker or all(
        needed.marker.evaluate(linux | {"extra": extra, "platform_machine": machine})
        for machine in ("x86_64", "aarch64")
    )


def _runs_on(name: str, python: str) -> bool:
    limits = distribution(name).metadata.get_all("Requires-Python") or ()
    return all(python in SpecifierSet(each) for each in limits)
