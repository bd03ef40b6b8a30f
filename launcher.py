"""The command of an installed packtrain: `packtrain train ...`, or `torchrun -m packtrain train ...`."""

import runpy
import sys
from pathlib import Path

import cli


def _scripts() -> list[str]:
    """The files that can be run. The benchmarks go through bench."""
    files = sorted(Path(__file__).resolve().parent.glob("*.py"))
    names = [file.stem for file in files if b'\nif __name__ == "__main__":' in file.read_bytes()]
    return [name for name in names if not name.startswith(("launcher", "packtrain", "__init__", "bench_"))]


def main() -> None:
    scripts = _scripts()
    word = sys.argv.pop(1) if sys.argv[1:] else "--help"
    name = word.replace("-", "_").removesuffix(".py")
    if word in ("--help", "-h"):
        print(f"packtrain {'|'.join(scripts)} [--help]\npacktrain --version")
        print("torchrun --nproc_per_node 8 -m packtrain train ...")
    elif word == "--version":
        print(f"packtrain {cli.VERSION}")
    elif name in scripts:
        runpy.run_module(f"packtrain.{name}", run_name="__main__", alter_sys=True)
    else:
        print(f"error: The first word is one of {', '.join(scripts)}.{cli.nearest(name, scripts)}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
