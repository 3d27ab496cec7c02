"""Install GCC from conda-forge, in the build environment: `SCRIPT PREFIX [PACKAGE...]`."""

import asyncio
import sys

import rattler


async def main(prefix: str, *more: str) -> None:
    specs = [f"gxx_impl_{rattler.Platform.current()} 14.*", "libgomp", "libstdcxx", *more]
    found = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=found)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
