"""Speed and memory, beside other trainers. Each benchmark has its own --help.

packtrain bench train       training and distillation, beside TRL and a plain loop (the default)
packtrain bench loss        the working memory of the loss
packtrain bench data        reading and packing, beside TRL
packtrain bench diffusion   simplex and masked diffusion, beside padded implementations
packtrain bench dpo         preference tuning, beside TRL
packtrain bench generate    sampling, beside transformers and vLLM
packtrain bench grpo        reinforcement learning, beside TRL
"""

import importlib
import sys

from packtrain import __version__, cli

_BENCHMARKS = ("train", "loss", "data", "diffusion", "dpo", "generate", "grpo")


def main() -> None:
    words = sys.argv[1:]
    if words in (["--help"], ["-h"]):
        print(__doc__)
        return
    if words == ["--version"]:
        print(f"packtrain {__version__}")
        return
    name = sys.argv.pop(1) if words and words[0] in _BENCHMARKS else "train"
    if name == "grpo":
        module = importlib.import_module("packtrain.bench.bench_generate")
        cli.run(module.main_grpo, module.GrpoArgs)
    else:
        module = importlib.import_module(f"packtrain.bench.bench_{name}")
        cli.run(module.main, module.Args)


if __name__ == "__main__":
    main()
