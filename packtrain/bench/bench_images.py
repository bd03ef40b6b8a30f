"""Training on images beside TRL's SFTTrainer: same examples, size of image and trained weights.

packtrain bench images
packtrain bench images --max_pixels 1048576    # five tiles an image

Every step is one AdamW update of a LoRA adapter in the language model, on the same examples. So
the first losses should agree. For a first epoch train.py keeps no features, and encodes each image
in each step. TRL does the same work in every epoch, so it is timed once for both.
"""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packtrain import cli, console
from packtrain.bench import command_line


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """Images benchmark."""

    # a Hub name or a folder
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    # the size of an image; the default is one of SmolVLM's tiles
    max_pixels: int = 512 * 512
    # examples in a step
    examples: int = 8
    # questions on an image, in the case where they share one
    questions: int = 4
    # timed steps, after one that warms up
    steps: int = 2
    # examples in a padded batch of TRL's
    batch_size: int = 2
    # for both contestants
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "max_pixels", "examples", "steps", "batch_size")
        self.at_least(2, "questions")


if __name__ == "__main__":
    command_line.check(Args)  # so that --help and typos answer before torch loads

import numpy as np
import peft
import torch
import transformers

from packtrain import train
from packtrain.bench import harness
from packtrain.bench.harness import Steps
from packtrain.data import image_processors
from packtrain.flags.specs import LoraSpec, ModelSource

_Record = dict[str, object]
_RATE = 2e-5  # the learning rate
_EXCHANGES = [
    ("What colour covers most of this picture?", "No one colour does."),
    ("How many people can you see?", "There are none."),
    ("Was it taken indoors or outdoors?", "It is not a photograph."),
    ("Describe it in a few words.", "Small squares of many colours."),
]


def _records(args: Args, questions: int, folder: Path) -> list[_Record]:
    """Draw images of random squares into the folder, and ask that many questions on each."""
    pillow = console.require("PIL.Image", "images")
    random = np.random.default_rng(0)
    side = math.isqrt(args.max_pixels)
    records: list[_Record] = []
    for index in range(args.examples):
        path = folder / f"{index // questions}.png"
        if index % questions == 0:
            squares = pillow.fromarray(random.integers(0, 256, (16, 16, 3), dtype=np.uint8))
            squares.resize((side, side), pillow.Resampling.NEAREST).save(path)
        question, answer = _EXCHANGES[index % len(_EXCHANGES)]
        record: _Record = {
            "images": [str(path)],
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": answer}],
        }
        records.append(record)
    return records


def _ours(args: Args, contest: harness.Contest, keeps_features: bool) -> Steps:
    flags = {
        "model": args.model,
        "max_pixels": args.max_pixels,
        "use_lora": True,
        "global_batch_size": args.examples,
        "max_image_group": args.questions,
        "precision": args.precision,
        "overlong": "error",
    }
    if not keeps_features:
        flags["image_cache_gb"] = 0
    return contest.ours(train, harness.as_flags(flags))


def _trl(args: Args, contest: harness.Contest) -> Steps:
    """TRL at its best: no checkpointing, and no gradient through the tower. It can't pack."""
    processor = image_processors.open_processor(ModelSource(name=args.model), args.max_pixels).stock
    template = processor.chat_template or processor.tokenizer.chat_template
    # TRL would train on the line break after a reply's end too.
    processor.chat_template = (
        "{% set text %}" + template + "{% endset %}"
        "{{ text if add_generation_prompt else text | trim }}"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        args.model, dtype=contest.world.dtype, use_safetensors=True
    )
    in_decoder = set(model.get_decoder().modules())
    targets = []
    for name, module in model.named_modules():
        if module in in_decoder and isinstance(module, torch.nn.Linear):
            targets.append(name)
    adapter = peft.LoraConfig(r=LoraSpec.rank, lora_alpha=LoraSpec.alpha, target_modules=targets)

    trainer_options = {"model": model, "processing_class": processor, "peft_config": adapter}
    config_options = {
        "max_length": None,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": args.batch_size,
        "gradient_accumulation_steps": math.ceil(args.examples / args.batch_size),
    }
    return contest.trl("trl.SFT", trainer_options, config_options)


def _turn(name: str, args: Args, questions: int, keeps_features: bool = False) -> Steps:
    """Run one contestant, with that many questions on an image."""
    with tempfile.TemporaryDirectory() as folder:
        records = _records(args, questions, Path(folder))
        world = harness.world_of(args.precision)
        contest = harness.Contest(records, Path(folder), world, args.steps, _RATE)
        return _ours(args, contest, keeps_features) if name == "ours" else _trl(args, contest)


def main(args: Args) -> None:
    """Time each contestant on each case in a process of its own, and print one table."""
    cases = {
        f"{args.questions} questions an image, first epoch": (args.questions, False),
        "1 question an image, first epoch": (1, False),
        "1 question an image, second epoch": (1, True),
    }
    of_trl = {}
    for questions in (args.questions, 1):
        of_trl[questions] = harness.in_new_process(_turn, "trl", args, questions)

    rows = []
    for case, (questions, keeps_features) in cases.items():
        ours, our_gb = harness.in_new_process(_turn, "ours", args, questions, keeps_features)
        theirs, their_gb = of_trl[questions]
        row = [
            case,
            f"{ours.median:.2f}",
            f"{theirs.median:.2f}",
            f"{theirs.median / ours.median:.2f}×",
            f"{our_gb:.2f}, {their_gb:.2f}",
            f"{ours.losses[0]:.5f}, {theirs.losses[0]:.5f}",
        ]
        rows.append(row)
    machine = harness.machine(harness.world_of(args.precision))
    console.say(f"{machine}. {args.examples} examples a step, of {args.max_pixels:,} pixels.")
    header = ["", "our step, s", "TRL's step, s", "speed", "peak GB of each", "first loss of each"]
    harness.table(header, rows)


if __name__ == "__main__":
    cli.run(main, Args)
