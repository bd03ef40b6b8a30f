"""A classifier's speed beside transformers and TRL: same weights, texts and precision.

packtrain bench classifier --work classes --data texts.jsonl      # beside Trainer
packtrain bench classifier --work pairs --data pairs.jsonl        # beside TRL's RewardTrainer
packtrain bench classifier --work labelling --data texts.jsonl    # beside pipeline

A record has `text` and `label`, or the strings `prompt`, `chosen` and `rejected`. In training,
every step is one AdamW update on the same records, so without dropout the losses should agree.
A peer gets them sorted by length, which is the least padding that its batch size allows.
"""

import json
import math
import random
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

from packtrain import cli, console
from packtrain.bench import command_line


class _Work(NamedTuple):
    """The columns that a kind of work reads, and its defaults."""

    columns: tuple[str, ...]
    model: str
    records: int
    batch_sizes: tuple[int, ...]


_WORKS = {
    "classes": _Work(("text", "label"), "FacebookAI/roberta-base", 32, (1, 2, 4, 8)),
    "pairs": _Work(
        ("prompt", "chosen", "rejected"), "HuggingFaceTB/SmolLM2-135M-Instruct", 8, (1, 2)
    ),
    "labelling": _Work(
        ("text",), "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 256, (1, 4, 16)
    ),
}


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """Classifier and reward model benchmark."""

    # training on classes, training on pairs, or labelling a file
    work: Literal["classes", "pairs", "labelling"] = "classes"
    # a file of real records, from which some are drawn at random
    data: str = ""
    # a Hub name or a folder (default: RoBERTa, SmolLM2-135M, or a DistilBERT for sentiment)
    model: str = ""
    # records in a step, or to label (default: 32 texts, 8 pairs, or 256 texts)
    records: int | None = None
    # the peer's sizes of a padded batch to try (default: those that suit a CPU)
    batch_sizes: list[int] = field(default_factory=list)
    # training: timed steps, after one that warms up; the median counts
    steps: int = 5
    # for all contestants
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "records", "steps")
        if not self.data:
            raise console.UserError("Give --data: a file of texts or of pairs. See --help.")
        if self.work == "labelling" and self.changed("steps"):
            raise console.UserError("--steps is for training. Give --records.")
        usual = _WORKS[self.work]
        self.model = self.model or usual.model
        self.records = self.records or usual.records
        self.batch_sizes = self.batch_sizes or list(usual.batch_sizes)
        for size in self.batch_sizes:
            if size < 1 or (self.work != "labelling" and self.records % size):
                raise console.UserError(f"--batch_sizes must divide --records, unlike {size}.")


if __name__ == "__main__":
    command_line.check(Args)  # so that --help and typos answer before torch loads

import numpy as np
import torch
import transformers

from packtrain import generate, train_classifier
from packtrain.bench import harness
from packtrain.bench.harness import Steps, clock
from packtrain.data.readers import read_file
from packtrain.flags.data import RecordArguments
from packtrain.inference import classifying
from packtrain.model import configs, heads, model_files

_Record = dict[str, Any]
_RATE = 1e-6  # the learning rate

# ---------------------------------------------------------------- the work


def _draw_records(args: Args) -> list[_Record]:
    """Records of --data at random. A pair's texts become chats, which both sides render alike."""
    columns = _WORKS[args.work].columns
    if not Path(args.data).is_file():
        raise console.UserError(f"--data {args.data} is not a file.")
    records = []
    for where, record in read_file(Path(args.data), RecordArguments()):
        if not (isinstance(record, dict) and record.keys() >= set(columns)):
            raise console.UserError(f"{where}: expected the columns {', '.join(columns)}.")
        records.append({name: str(record[name]) for name in columns})
    assert args.records
    if len(records) < args.records:
        raise console.UserError(f"{args.data} has only {len(records):,} records. Lower --records.")
    drawn = random.Random(0).sample(records, args.records)
    return list(map(_as_chats, drawn)) if args.work == "pairs" else drawn


def _as_chats(pair: _Record) -> _Record:
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": pair[name]}] for name, role in roles.items()}


def _lengths(record: _Record, tokenizer: transformers.PreTrainedTokenizerBase) -> list[int]:
    """The tokens in a text, or in each side of a pair."""
    if "text" in record:
        return [len(tokenizer.encode(record["text"], verbose=False))]
    chats = [record["prompt"] + record[side] for side in ("chosen", "rejected")]
    return [len(tokenizer.apply_chat_template(chat, return_dict=False)) for chat in chats]


def _save_with_head(args: Args, records: list[_Record], folder: str) -> None:
    """Give --model a new head, once, so that all contestants start from the same weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    head: dict[str, object] = {"num_labels": 1, "problem_type": "regression"}
    if args.work == "classes":
        names = sorted({record["label"] for record in records})
        head = {
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
            "problem_type": "single_label_classification",
        }
    torch.manual_seed(0)
    with model_files.silenced():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            args.model, dtype=torch.float32, pad_token_id=tokenizer.pad_token_id, **head
        )
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


# ---------------------------------------------------------------- training


def _train(args: Args, model: str, records: list[_Record], batch_size: int | None) -> Steps:
    """One turn: ours, or with a `batch_size` the peer's."""
    with tempfile.TemporaryDirectory() as folder:
        world = harness.world_of(args.precision)
        contest = harness.Contest(records, Path(folder), world, args.steps, _RATE)
        if batch_size is None:
            flags = {"model": model, "global_batch_size": len(records), "precision": args.precision}
            return contest.ours(train_classifier, harness.as_flags(flags))

        options: dict[str, object] = {
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": len(records) // batch_size,
            "train_sampling_strategy": "sequential",
            "optim": "adamw_torch_fused",
            "gradient_checkpointing": False,
        }
        if args.work == "classes":
            return _trainer(contest, model, options)
        options |= {"max_length": None, "model_init_kwargs": {"dtype": torch.float32}}
        return contest.trl("trl.Reward", {"model": model}, options)


def _trainer(contest: harness.Contest, folder: str, options: dict[str, object]) -> Steps:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    # Its loss is a micro-batch's mean. Trainer would take that for a share of the step's.
    model.accepts_loss_kwargs = False
    contest.examples = [
        {**tokenizer(record["text"]), "label": model.config.label2id[record["label"]]}
        for record in contest.examples
    ]
    given = {"model": model, "processing_class": tokenizer}
    return contest.trainer(transformers.Trainer, transformers.TrainingArguments, given, options)


def _time_training(args: Args, records: list[_Record], by_length: list[_Record]) -> None:
    peer = "trainer" if args.work == "classes" else "trl"
    sizes = {"ours": None} | {f"{peer}_{size}": size for size in args.batch_sizes}
    seconds, cells = {}, {}
    with tempfile.TemporaryDirectory() as model:
        _save_with_head(args, records, model)
        for name, size in sizes.items():
            steps, peak_gb = harness.in_new_process(_train, args, model, by_length, size)
            seconds[name] = steps.median
            results = [f"{steps.losses[0]:.5f}", f"{steps.norms[0]:.4f}"]
            cells[name] = [f"{steps.start_up:.1f}", f"{peak_gb:.2f}", *results]
    _report(len(records), seconds, ["start-up, s", "peak GB", "first loss", "first norm"], cells)


# ---------------------------------------------------------------- labelling


class _Labelled(NamedTuple):
    """One turn at labelling."""

    scores: list[float]  # of each text's likeliest label
    seconds: float  # from texts to labels
    loading: float


def _label_with_ours(args: Args, records: list[_Record]) -> _Labelled:
    """The whole of generate.py, from one file to another. Loading the weights is timed apart."""
    load = classifying.TrainedHead.load
    loaded = []

    def timed_load(head: classifying.TrainedHead) -> heads.Classifier:
        net = load(head)
        loaded.append(clock())
        return net

    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder, "texts.jsonl"), Path(folder, "labelled.jsonl")
        data.write_text("\n".join(map(json.dumps, records)))
        flags = {"model": args.model, "data": data, "output_file": output}
        flags |= {"precision": args.precision}
        began = clock()
        with mock.patch.object(classifying.TrainedHead, "load", timed_load):
            generate.main(cli.parse(generate.Args, harness.as_flags(flags)))
        ended = clock()
        lines = list(map(json.loads, output.read_bytes().splitlines()))
    scores = [line.get("predicted_score", math.nan) for line in lines]
    return _Labelled(scores, ended - loaded[0], loaded[0] - began)


def _label_with_pipeline(args: Args, records: list[_Record], batch_size: int) -> _Labelled:
    world = harness.world_of(args.precision)
    began = clock()
    pipeline = transformers.pipeline(
        "text-classification", args.model, device=world.device, dtype=world.dtype
    )
    loaded = clock()
    results = pipeline([record["text"] for record in records], batch_size=batch_size)
    return _Labelled([result["score"] for result in results], clock() - loaded, loaded - began)


def _time_labelling(args: Args, records: list[_Record], by_length: list[_Record]) -> None:
    """`pipeline` takes texts as they come. For its last turn, the user has sorted them."""
    turns = {"ours": harness.in_new_process(_label_with_ours, args, records)}
    for size in args.batch_sizes:
        turns[f"pipeline_{size}"] = harness.in_new_process(
            _label_with_pipeline, args, records, size
        )
    size = max(args.batch_sizes)
    turns[f"sorted_{size}"] = harness.in_new_process(_label_with_pipeline, args, by_length, size)

    seconds, cells = {}, {}
    for name, (turn, peak_gb) in turns.items():
        seconds[name] = turn.seconds
        cells[name] = [f"{turn.loading:.1f}", f"{peak_gb:.2f}", f"{np.mean(turn.scores):.6f}"]
    _report(len(records), seconds, ["loading, s", "peak GB", "mean score"], cells)


# ---------------------------------------------------------------- the report


def _report(
    count: int, seconds: dict[str, float], header: Sequence[str], cells: dict[str, list[str]]
) -> None:
    rows = []
    for name, own in seconds.items():
        rows.append([name, f"{count / own:.2f}", f"{own / seconds['ours']:.2f}×", *cells[name]])
    harness.table(["", "records/s", "ours is", *header], rows)


def main(args: Args) -> None:
    """Time each contestant in a process of its own, and print one table."""
    records = _draw_records(args)
    source = RecordArguments(model=args.model).source
    limit = configs.longest_example(configs.load_config(source))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    if args.work == "pairs" and not tokenizer.chat_template:
        raise console.UserError(f"--model {args.model} has no chat template. Name a chat model.")
    lengths = [length for record in records for length in _lengths(record, tokenizer)]
    if max(lengths) > limit:
        raise console.UserError(f"{args.data} has a text of over {limit:,} tokens. Shorten it.")

    machine = harness.machine(harness.world_of(args.precision))
    spread = f"{min(lengths)} to {max(lengths)} tokens, and {np.mean(lengths):.0f} on average"
    console.say(f"{machine}. {args.model}; {len(records)} records, whose texts have {spread}.")
    by_length = sorted(records, key=lambda record: -max(_lengths(record, tokenizer)))
    time_them = _time_labelling if args.work == "labelling" else _time_training
    time_them(args, records, by_length)


if __name__ == "__main__":
    cli.run(main, Args)
