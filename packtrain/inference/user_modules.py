"""Importing users' code, by a file's path or a module's dotted name. A file is imported once."""

import functools
import importlib
import importlib.abc
import importlib.util
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import cast

from packtrain import console
from packtrain.inference import user_code

_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


def split_spec(spec: str) -> tuple[str, str] | None:
    """The file or module, and the function, of FILE.py:NAME, MODULE:NAME or MODULE.NAME."""
    if spec.endswith(".py"):
        return None
    place, _, name = spec.rpartition(":" if ":" in spec else ".")
    is_place = place.endswith(".py") or _DOTTED_NAME.fullmatch(place)
    return (place, name) if is_place else None


def load_function(place: str, name: str, flag: str) -> Callable:
    """A function of a file or of a module. `flag` is the flag that named it, for messages."""
    module = load_module(place)
    func = getattr(module, name, None)
    if not callable(func):
        hint = console.nearest(name, vars(module))
        raise console.UserError(f"{flag}: {place} has no function {name!r}.{hint}")
    return func


def load_module(place: str) -> ModuleType:
    """Import a file, or a module that is installed or in the working folder."""
    if place.endswith(".py") or not _DOTTED_NAME.fullmatch(place):
        return import_file(place)
    _search_also(Path.cwd())
    return _imported(place, functools.partial(importlib.import_module, place))


def import_file(file: str | Path) -> ModuleType:
    """Import a Python file, as part of its package if it has one. It may import its neighbours."""
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise console.UserError(f"{file} can't be imported: there is no such Python file.")
    root = path.parent  # the first folder that is no package
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    _search_also(path.parent)
    _search_also(root)
    module = _module_of(path) or _imported(file, functools.partial(_import_below, root, path))
    _ALIASES.modules[path] = module
    return module


def _imported(place: str | Path, load: Callable[[], ModuleType]) -> ModuleType:
    """Run an import inside the boundary. It has no time limit, since it may download a model."""
    importlib.invalidate_caches()
    if _ALIASES not in sys.meta_path:
        sys.meta_path.insert(0, _ALIASES)
    outcome = user_code.call(load, {}, lambda module: cast(ModuleType, module), math.inf)
    if isinstance(outcome, user_code.Failure):
        raise console.UserError(f"{place} can't be imported: {outcome}") from outcome.error
    return outcome


def _search_also(folder: Path) -> None:
    """The folder comes last, so that a user's file hides no other module."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _module_of(path: Path) -> ModuleType | None:
    """The module that this file has been imported as, under any name."""
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if issubclass(type(module), ModuleType) else None
        if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
            return module
    return None


def _import_below(root: Path, path: Path) -> ModuleType:
    """A package keeps its name if that is free. Anything else goes into a package made for root."""
    *packages, stem = path.relative_to(root).with_suffix("").parts
    if not (packages and _is_importable(root / packages[0])):
        root_name = re.sub(r"\W", "_", root.name) + f"_{abs(hash(root)):x}"
        root_spec = ModuleSpec(root_name, loader=None)
        root_spec.submodule_search_locations = [str(root)]
        sys.modules.setdefault(root_name, importlib.util.module_from_spec(root_spec))
        packages.insert(0, root_name)
    package = importlib.import_module(".".join(packages))
    if stem == "__init__":
        return package
    if "." not in stem:
        return importlib.import_module(f"{package.__name__}.{stem}")

    name = f"{package.__name__}.{stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _is_importable(package: Path) -> bool:
    """Whether an import of this folder's name gives this folder."""
    spec = importlib.util.find_spec(package.name) if package.name.isidentifier() else None
    return bool(spec and spec.origin and Path(spec.origin).resolve().parent == package)


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives an import that leads to a file that was imported by its path the module of that."""

    def __init__(self) -> None:
        self.modules: dict[Path, ModuleType] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        stem = name.rpartition(".")[2]
        if target or not any(stem == file.stem for file in self.modules):
            return None
        found = PathFinder.find_spec(name, path)
        if found and found.origin and Path(found.origin).resolve() in self.modules:
            return ModuleSpec(name, self, origin=os.path.realpath(found.origin))
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        sys.modules[module.__name__] = self.modules[Path(module.__spec__.origin)]


_ALIASES = _Aliases()
