"""The command of an installed packtrain: `packtrain train ...`, also under `torchrun -m`."""

import runpy
import sys
from pathlib import Path

import packtrain
from packtrain import console


def _commands() -> list[str]:
    """Every file that can be run, among them any that the user has added to a clone."""
    names = ["bench"]
    for folder in packtrain.__path__:
        for file in Path(folder).glob("[!_]*.py"):
            if b'\nif __name__ == "__main__":' in file.read_bytes():
                names.append(file.stem)
    return sorted(names)


def main() -> None:
    commands = _commands()
    word = sys.argv.pop(1) if sys.argv[1:] else "--help"
    name = word.replace("-", "_").removesuffix(".py")
    if word in ("--help", "-h"):
        print(f"packtrain {'|'.join(commands)} [--help]")
        print("packtrain --version")
        print("torchrun --nproc_per_node 8 -m packtrain train ...")
    elif word == "--version":
        print(f"packtrain {packtrain.__version__}")
    elif name in commands:
        runpy.run_module(f"packtrain.{name}", run_name="__main__", alter_sys=True)
    else:
        hint = console.nearest(name, commands)
        print(f"error: The first word is one of {', '.join(commands)}.{hint}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
