"""Each Python that okazu supports, from conda-forge."""

from okazu.engines.installs.environments import BUILD
from okazu.engines.installs.folders import filled
from okazu.settings import load_settings
from tests.harness.processes import run

VERSIONS = ["3.11", "3.12", "3.13", "3.14"]
_INSTALL = """
import asyncio, os, sys, rattler
async def main(version, prefix):
    specs = [f"python {version}.*", "python-gil" if version >= "3.13" else "python"]
    found = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=found)
    await rattler.install(records, prefix, show_progress=False)
asyncio.run(main(*sys.argv[1:]))
os._exit(0)
"""


def python(version):
    def install(folder):
        run(folder, BUILD.python(settings), "-c", _INSTALL, version, folder / "env")

    settings = load_settings()
    return filled(settings.home / f"tests-python-{version}", install) / "env/bin/python"
