"""Install conda-forge's llama.cpp for a CPU: `conda_llama.py PREFIX`."""

import asyncio
import sys

import rattler


async def main(prefix):
    found = rattler.VirtualPackage.detect()
    records = await rattler.solve(
        ["conda-forge"], ["llama.cpp ==9222 cpu*"], virtual_packages=found
    )
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(main(sys.argv[1]))
