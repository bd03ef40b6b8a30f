"""packtrain as a notebook uses it, timed from after the imports. It is run as peers.py is."""

import json
import sys

import datasets

from packtrain.bench.whole_jobs.peers import read_lines


def fine_tune(data: str, **flags: object) -> None:
    from packtrain import train

    records = datasets.Dataset.from_list(read_lines(data))
    print("ready")
    train.main(train.Args.from_config(flags, data=records))


def answer(model: str, data: str, tokens: int) -> None:
    from packtrain import generate

    generator = generate.Generator(generate.Args(model=model, max_new_tokens=tokens))
    generator(["Warm up."])
    print("ready")
    for record in read_lines(data):
        print(generator([record["prompt"]]))


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    print("done")
