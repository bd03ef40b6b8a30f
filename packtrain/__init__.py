"""packtrain's public face: `from packtrain import train, planning, losses`.

It offers the scripts, `patches`, `cli` and the modules below. The rest is private, and may change.
"""

import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # for a wheel; in a clone, type checkers read __init__.pyi
    from packtrain.data import batches as batches
    from packtrain.data import sources as sources
    from packtrain.inference import decoding as decoding
    from packtrain.inference import rewarding as rewarding
    from packtrain.inference import sampling as sampling
    from packtrain.model import losses as losses
    from packtrain.model import nets as nets
    from packtrain.training import evaluation as evaluation
    from packtrain.training import optimization as optimization
    from packtrain.training import planning as planning

__version__ = "0.2.0"

_FOLDER_OF = {
    "batches": "data",
    "sources": "data",
    "losses": "model",
    "nets": "model",
    "decoding": "inference",
    "rewarding": "inference",
    "sampling": "inference",
    "evaluation": "training",
    "optimization": "training",
    "planning": "training",
}

# A wheel holds the scripts and patches.py inside this folder. A clone has them one folder up.
if not Path(__file__).with_name("patches.py").exists():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> ModuleType:
    """Import a public module on first use, so that --help need not wait for torch."""
    if name in _FOLDER_OF:
        return importlib.import_module(f"packtrain.{_FOLDER_OF[name]}.{name}")
    if name == "cli":
        return importlib.import_module("packtrain.cli")
    raise AttributeError(f"module 'packtrain' has no attribute {name!r}")
