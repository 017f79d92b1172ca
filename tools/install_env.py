"""Installs a conda environment file with py-rattler: install_env.py FILE PREFIX PACKAGE_CACHE."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(file: Path, prefix: Path, cache: Path) -> None:
    lines = file.read_text().splitlines()
    specs = [line.removeprefix("  - ") for line in lines if line.startswith("  - ")]
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    # Bazel's package unpacks and patches itself in a link script.
    await rattler.install(
        records,
        target_prefix=prefix,
        cache_dir=cache,
        execute_link_scripts=True,
        show_progress=False,
    )


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])))
    os._exit(0)  # rattler's worker threads can crash an interpreter that is shutting down.
