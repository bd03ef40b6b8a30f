"""Puts the root's scripts and patches.py inside the package when a wheel is built.

A force-include in pyproject.toml would also leave stale copies of them in an editable install.
"""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RootFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, dict[str, str]]) -> None:
        if version == "editable":
            return
        for file in Path(self.root).glob("*.py"):
            build_data["force_include"][str(file)] = f"packtrain/{file.name}"
