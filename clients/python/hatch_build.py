"""Gathers the light install's two packages, of which `marl` lies outside this folder.

The whole project installs the same two. So that neither install overwrites, shadows or removes the
other's files, ours go in a folder of their own, which a .pth file puts last on the import path.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Packages(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        here = Path(self.root)
        in_sdist = (here / "PKG-INFO").exists()
        packages = here / "marl_client", (here if in_sdist else here.parents[1]) / "marl"
        folder = "marl_arena_client/" if self.target_name == "wheel" else ""
        build_data["force_include"] |= {str(path): folder + path.name for path in packages}
