"""Speed and memory, beside the peers. Each benchmark has its own --help.

python bench.py train       training, beside TRL and a plain transformers loop (the default)
python bench.py loss        the working memory of the loss
python bench.py data        reading and packing, beside TRL
python bench.py diffusion   simplex and masked diffusion, beside padded implementations
python bench.py dpo         preference tuning, beside TRL
"""

import sys

import cli

__all__ = ["main"]

_BENCHMARKS = ("train", "loss", "data", "diffusion", "dpo")


def main() -> None:
    if sys.argv[1:] in (["--help"], ["-h"]):
        print(__doc__)
        return
    if sys.argv[1:] == ["--version"]:
        print(f"packtrain {cli.VERSION}")
        return
    name = sys.argv.pop(1) if sys.argv[1:] and sys.argv[1] in _BENCHMARKS else "train"
    benchmark = cli.sibling(f"bench_{name}")
    cli.run(benchmark.main, benchmark.Args)


if __name__ == "__main__":
    main()
