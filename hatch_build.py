"""Makes packtrain.py a wheel's __init__.py.

A force-include in pyproject.toml would copy it for `pip install -e` too, where the copy would hide the clone.
"""

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, dict[str, str]]) -> None:
        if version != "editable":
            build_data["force_include"]["packtrain.py"] = "__init__.py"
