"""Builds the binary for the wheel, whether `./dev package` or pip asks for that wheel."""

import os
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# pip's isolation would hide pip itself from ./dev, which may need it to install the toolchain.
ISOLATION = ("PYTHONPATH", "PYTHONNOUSERSITE")


class BundleHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        environment = {key: value for key, value in os.environ.items() if key not in ISOLATION}

        def dev(*arguments: str) -> None:
            subprocess.run(["bash", root / "dev", *arguments], env=environment, check=True)

        if version == "editable":  # The package finds the checkout's own binary.
            dev("build")
            return
        tarball = os.environ.get("SHARDWRIGHT_TARBALL")
        built_before = (root / "bazel-bin").exists()
        self._folder = tempfile.TemporaryDirectory()
        tree = Path(self._folder.name, "shardwright")
        dev("bundle", str(tree))
        if tarball:
            Path(tarball).parent.mkdir(exist_ok=True)
            with tarfile.open(tarball, "w:gz") as archive:
                archive.add(tree, tree.name)
        elif not built_before:  # pip is about to delete this checkout, but not Bazel's output.
            dev("bazel", "clean", "--expunge")
        build_data["force_include"][str(tree)] = "shardwright/_bundle"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-manylinux_2_28_x86_64"
