"""Speed and memory, beside other trainers. Each benchmark has its own --help.

packtrain bench all         every script and interface as a whole job, beside its peer
packtrain bench train       training and distillation, beside TRL and a plain loop (the default)
packtrain bench loss        the working memory of the loss
packtrain bench data        reading and packing, beside TRL
packtrain bench diffusion   simplex and masked diffusion, beside padded implementations
packtrain bench dpo         preference tuning, beside TRL
packtrain bench classifier  classifiers, reward models and labelling, beside transformers and TRL
packtrain bench images      training on images, beside TRL
packtrain bench generate    sampling, beside transformers and vLLM
packtrain bench grpo        reinforcement learning, beside TRL
packtrain bench agents      the same on episodes with tool calls, beside TRL
packtrain bench serve       serve.py, beside `transformers serve` and llama-server
"""

import runpy
import sys

from packtrain import __version__

_BENCHMARKS = (
    "all", "train", "loss", "data", "diffusion", "dpo", "images", "classifier", "generate",
    "grpo", "agents", "serve",
)  # fmt: skip


def main() -> None:
    """Run the benchmark that the first word names, with the other words as its flags."""
    words = sys.argv[1:]
    if words in (["--help"], ["-h"]):
        print(__doc__)
        return
    if words == ["--version"]:
        print(f"packtrain {__version__}")
        return
    name = "train"
    if words and words[0] in _BENCHMARKS:
        name = sys.argv.pop(1)
    # As a script, it checks its flags before it loads torch.
    runpy.run_module(f"packtrain.bench.bench_{name}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
