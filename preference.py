"""What train_dpo.py builds on: micro-batches of whole pairs, each reply's log-probability, and the reference's."""

import contextlib
import copy
import dataclasses
import functools
import gc
import hashlib
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

import batches
import cli
import disk
import evaluation
import losses
import parallel
import planning
import progress
import run_folder
import runs
import speedups
import vocabulary
from arguments import RunArguments
from data_arguments import PREFERENCE
from nets import Batch, Net
from packing import Row, Rows
from parallel import World
from sources import Data

# Columns that are added on the way to a batch, under names that no --extra_columns is likely to have.
_REFERENCE, _PROMPT, _PLACE, _NUMBER = "dpo/reference", "dpo/prompt", "dpo/place", "dpo/number"
_FIRST = "dpo/first"  # the first example of this one's side, which stands for the whole side
_SIDES = {"dpo/chosen": 1, "dpo/rejected": -1}  # these two list first examples, in the order of their pairs
_FILE = "reference.json"


# ---------------------------------------------------------------- rows and micro-batches


def prepare(data: Data, kto: bool) -> None:
    """For KTO, give the rows mismatched examples. For a loss on pairs, refuse a packed folder's lone replies."""
    for split, rows in data.splits.items():
        if kto:
            read = functools.partial(_with_mismatched, rows, data.max_seq_length)
            data.splits[split] = dataclasses.replace(rows, read=read)
            continue
        for lone in (unit for row in rows for unit in _pairs(row) if len(set(unit[PREFERENCE])) == 1):
            raise cli.UserError(
                f"Example {lone['example_ids'][0]} of {data.source_names[lone['source_ids'][0]]} has a label and no "
                "other reply to compare with. Such data needs --loss_type kto."
            )


def _pairs(row: Row) -> list[Row]:
    """A row for each pair. Its two sides are neighbours, with the same id."""
    groups = itertools.groupby(batches.split_row(row), lambda side: (side["source_ids"][0], side["example_ids"][0]))
    return [batches.join(list(sides)) for _, sides in groups]


def _sides(rows: list[Row]) -> list[list[Row]]:
    """Each side's examples. It has several if its template hides a reply's reasoning from later turns."""
    sides: list[list[Row]] = []
    for pair in (pair for row in rows for pair in _pairs(row)):
        for sign, examples in itertools.groupby(batches.split_row(pair), lambda example: example[PREFERENCE][0]):
            for number, example in enumerate(examples):
                # A record that is repeated starts a side again, and a mismatched example is always alone.
                if not (number and sign) or np.array_equal(example["input_ids"], sides[-1][0]["input_ids"]):
                    sides.append([])
                sides[-1].append(example)
    return sides


def _prompt_length(example: Row) -> int:
    return int(np.argmax(example["labels"] != -100))


def _with_mismatched(rows: Rows, limit: int, index: int) -> Row:
    """The row, and then each of its prompts with a reply from the row before, neither chosen nor rejected."""
    row = rows[index]
    own, others = ([side[0] for side in _sides([each])] for each in (row, rows[index - 1]))
    mismatched = []
    for number, example in enumerate(own):
        other = others[(number + len(others) // 2) % len(others)]  # far off, in case there is only one row
        prompt, reply = slice(_prompt_length(example)), slice(_prompt_length(other), None)
        tokens = {name: np.r_[example[name][prompt], other[name][reply]][:limit] for name in ("input_ids", "labels")}
        length = np.array([len(tokens["labels"])])
        mismatched.append(example | tokens | {"seq_lengths": length, PREFERENCE: np.zeros(1)})
    return batches.join([row, *mismatched])


def _only(rows: list[Row], keep: Callable[[float], bool]) -> list[Row]:
    kept = ([example for example in batches.split_row(row) if keep(example[PREFERENCE][0])] for row in rows)
    return [batches.join(examples) for examples in kept if examples]


@dataclass
class Tally:
    """Means over a step or a split. The sums stay on the device until they are asked for."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    counts: dict[str, Tensor] = field(default_factory=dict)

    def add(self, name: str, values: Tensor, counts: Tensor | None = None) -> None:
        """Each value counts once, unless it is itself a sum of `counts` terms."""
        counts = torch.ones_like(values) if counts is None else counts
        self.sums[name] = values.detach().float().sum() + self.sums.get(name, 0)
        self.counts[name] = counts.float().sum() + self.counts.get(name, 0)

    def means(self, world: World) -> dict[str, float]:
        """Over all processes, which must have added the same names. A mean of nothing is left out."""
        sums, counts = world.sum(torch.stack([*self.sums.values(), *self.counts.values()])).view(2, -1).tolist()
        means = {name: total / count for name, total, count in zip(self.sums, sums, counts, strict=True) if count}
        if {"rewards/chosen", "rewards/rejected"} <= means.keys():
            means["rewards/margins"] = means["rewards/chosen"] - means["rewards/rejected"]
        return means


@dataclass
class Step(batches.Step[Batch]):
    terms: int = 0  # what the loss is a mean over, on all ranks: pairs, or KTO's examples
    nll_tokens: int = 0  # the chosen examples' targets, on all ranks
    mismatched: list[Batch] = field(default_factory=list)  # this rank's micro-batches for KTO's estimate of the KL
    tally: Tally = field(default_factory=Tally)


@dataclass
class Batcher(batches.Batcher):
    """Keeps both sides of a pair in one micro-batch, where the collator computes their prompt once."""

    kto: bool = False  # each side stands alone
    with_prompts: bool = False  # a chosen reply's prompt has targets too, for ORPO's NLL

    @classmethod
    def of(cls, plain: batches.Batcher, kto: bool, with_prompts: bool) -> Self:
        return cls(**vars(plain), kto=kto, with_prompts=with_prompts)

    def __call__(self, rows: list[Row]) -> Step:
        real, mismatched = _only(rows, bool), _only(rows, lambda side: side == 0)
        chosen = [self._labelled(side) for side in _sides(real) if side[0][PREFERENCE][0] > 0]
        plain = super().__call__(real)
        plain.recut = functools.partial(self, rows)
        return Step(
            **vars(plain),
            terms=len(_sides(real) if self.kto else chosen),
            nll_tokens=sum(int((example["labels"][1:] != -100).sum()) for side in chosen for example in side),
            mismatched=super().__call__(mismatched).batches if mismatched else [],
        )

    def describe(self, rows: list[Row]) -> str:
        real = _only(rows, bool)
        count = cli.counted(len(self._units(real)), *(("reply", "replies") if self.kto else ("pair",)))
        return f"{count} and {sum(len(row['input_ids']) for row in real):,} tokens"

    def _units(self, rows: list[Row]) -> list[Row]:
        return list(map(batches.join, _sides(rows))) if self.kto else [pair for row in rows for pair in _pairs(row)]

    def _labelled(self, side: list[Row]) -> list[Row]:
        """Only the first example's prompt can have targets: a later one's holds the earlier replies."""
        first, *later = side
        prompt = _prompt_length(first) if self.with_prompts and first[PREFERENCE][0] > 0 else 0
        labels = np.r_[first["input_ids"][:prompt], first["labels"][prompt:]]
        return [first | {"labels": labels, _PROMPT: np.array([prompt])}, *(x | {_PROMPT: np.array([0])} for x in later)]

    def collate(self, rows: list[Row]) -> Batch:
        examples: list[Row] = []
        for side in _sides(rows if self.kto else [_as_pairs(row) for row in rows]):
            first = {_FIRST: np.array([len(examples)])}
            for example in self._labelled(side):
                examples.append(example | first | {_PLACE: np.array([len(examples)])})
        batch = super().collate(examples)
        order = batch.columns.pop(_PLACE).argsort()  # undoes the collator's sorting
        batch.columns[_FIRST] = order[batch.columns[_FIRST].long()]
        firsts = order[batch.columns[_FIRST][order] == order]
        for name, sign in _SIDES.items():
            batch.columns[name] = firsts[batch.columns[PREFERENCE][firsts] == sign]
        return batch


def _as_pairs(row: Row) -> Row:
    """A filler, and each row of the memory trial, is one example. Its last tokens become the other side."""
    if len(row["seq_lengths"]) > 1:
        return row
    length = len(row["input_ids"])
    tail = min(2, length // 2)
    pair = {name: values if name in ("input_ids", "labels") else values.repeat(2) for name, values in row.items()}
    return pair | {"seq_lengths": np.array([length - tail, tail]), PREFERENCE: row[PREFERENCE] * [1, -1]}


# ---------------------------------------------------------------- log-probabilities


@dataclass
class Replies:
    """A micro-batch's chosen replies, or its rejected ones. Each tensor is (replies,), and pairs line up."""

    logps: Tensor  # the summed log-probability of its supervised tokens
    reference: Tensor  # the same under the reference; 0 if the loss has none
    tokens: Tensor  # how many there are
    nll: Tensor  # minus logps; for ORPO, with the prompt's too
    nll_tokens: Tensor
    columns: dict[str, Tensor]  # its --extra_columns


class LogProbs(losses.WithoutDropout):
    """net(batch) is (2, E): at each side's first example, the log-probability of its reply and of its prompt."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            cli.notice("the model's config asks for a router loss, which preference tuning leaves out.")

    def forward(self, batch: Batch) -> Tensor:
        return self.summed_loss(batch) if _FIRST in batch.columns else super().forward(batch)

    def summed_loss(self, batch: Batch) -> Tensor:
        apart = dataclasses.replace(batch, examples=_parts(batch), example_ids=batch.example_ids.repeat(2))
        return self.log_probs(apart).view(2, -1)


def replies(net: Net, batch: Batch) -> tuple[Replies, Replies]:
    """Run a micro-batch. Returns its chosen replies and its rejected ones."""
    logps, columns = net(batch), batch.columns
    tokens = logps.new_zeros(logps.numel()).index_add(0, _parts(batch), batch.weights).view(2, -1)
    reference, nll = columns.get(_REFERENCE, torch.zeros_like(tokens[0])), -logps.sum(0)

    def side(i: Tensor) -> Replies:
        extra = {name: values[i] for name, values in columns.items() if not name.startswith("dpo/")}
        return Replies(logps[0, i], reference[i], tokens[0, i], nll[i], tokens.sum(0)[i], extra)

    return side(columns["dpo/chosen"]), side(columns["dpo/rejected"])


def _parts(batch: Batch) -> Tensor:
    """For each target, its side's first example; or if it is in the prompt, that plus E."""
    in_prompt = batch.positions < batch.columns[_PROMPT][batch.examples]
    return batch.columns[_FIRST][batch.examples] + len(batch.example_ids) * in_prompt


@torch.no_grad()
def estimate_kl(run: runs.Run, step: Step) -> float:
    """KTO's reference point: the mean log-ratio of the step's mismatched examples, at least 0. Other losses get 0."""
    if not step.mismatched:
        return 0.0
    tally = Tally()
    for batch in step.mismatched:
        with run.world.autocast():
            ratios = run.net(batch)[0] - batch.columns.get(_REFERENCE, 0)
        tally.add("kl", ratios, batch.sum_by_example(batch.weights) > 0)  # a filler has no targets
    parallel.reshard(run.net)
    return max(tally.means(run.world).get("kl", 0.0), 0.0)


def evaluate(
    run: runs.Run, batcher: Batcher, split: str, one_pass: Callable[[runs.Run, Batch, Step, float], Tensor]
) -> dict[str, float]:
    """The means, over the whole split, of what one_pass(run, batch, step, kl) adds to the step's tally."""
    tally = Tally()

    def add(rows: list[Row]) -> None:
        step = dataclasses.replace(batcher(rows), tally=tally)
        kl = estimate_kl(run, step)
        for batch in step.batches:
            one_pass(run, batch, step, kl)

    evaluation.evaluate(run.net, run.data.splits[split], run.args.global_batch_size, add)
    return tally.means(run.world)


# ---------------------------------------------------------------- the reference


class Reference:
    """Every example's log-probability under the reference: computed before the first step, and kept with the run."""

    def __init__(self, args: RunArguments, world: World, data: Data, kto: bool) -> None:
        self.args, self.world, self.data, self.kto = args, world, data, kto
        self.path = Path(args.output_dir, _FILE)
        self.model_key: str | None = None  # tells one --ref_model from another
        self.unsaved: dict[str, object] = {}

    def use_model(self, name: str) -> None:
        """Load a model, take it as the reference, and let it go again. Call before the trained model is loaded."""
        vars(given := copy.copy(self.args))["ref_model"] = name
        own = {"load_in_4bit": given.load_in_4bit, "added_tokens": given.added_tokens}
        frozen = planning.Frozen(given, self.data.tokenizer, "ref_model", "", **own)
        if frozen.shared_tokens < len(self.data.tokenizer):
            raise cli.UserError(f"{frozen.name} has another vocabulary than --model. {frozen.remedy}")
        vocabulary.sequence_limit(frozen.bare.config, self.data.max_seq_length)
        if not self.args.dry_run:
            self._use_opened(frozen.args, frozen.model)
            del frozen
            gc.collect()  # a module's hooks refer back to it
            torch.cuda.empty_cache()

    def _use_opened(self, args: RunArguments, model: PreTrainedModel) -> None:
        net, world, length = LogProbs(model), self.world, self.data.max_seq_length
        self.model_key = _model_key(runs.Run(args, world, contextlib.ExitStack(), net, self.data))

        def ready() -> tuple[Net, batches.Batcher]:
            planning.place(net, args, world, length)
            batcher = speedups.causal_batcher(net, world, args, True, vars(self.args).get("share_prefixes", True))
            return net, dataclasses.replace(batcher, size=batches.rows_per_pass(args, world, length))

        self._use(self.model_key, ready)

    def use_start(self, run: runs.Run, batcher: batches.Batcher) -> None:
        """Take the run's own model as the reference, with its adapter as it starts. Call before run.resume()."""
        self._use(_model_key(run), lambda: (run.net, batcher))

    def _use(self, model_key: str, ready: Callable[[], tuple[Net, batches.Batcher]]) -> None:
        args, splits = self.args, self.data.splits
        names = evaluation.check_splits(args, self.data) if args.eval_only else list(splits)
        key = _digest([model_key, self.kto, [(name, splits[name].digest) for name in names]])
        if not args.eval_only:
            self.world.on_first(lambda: run_folder.check_writable(args, [_FILE]))
        values = None if args.eval_only or args.overwrite_output_dir else self.world.on_first(lambda: self._read(key))
        if values is None:
            cli.say("Computing the reference's log-probabilities.")
            net, batcher = ready()
            values = {name: self._compute(net, batcher, name) for name in names}
            self.unsaved = {"format_version": 1, "key": key, "check": _digest(values), "log_probs": values}
        for name in names:
            if not all(np.isfinite(row).all() for row in values[name]):
                raise cli.UserError(
                    f"The reference, {vars(args).get('ref_model') or args.model}, gives log-probabilities that are not "
                    "finite. Check its weights (--ref_model, or else --model), or raise --precision."
                )
            read = functools.partial(_with_reference, splits[name], [np.array(row) for row in values[name]])
            splits[name] = dataclasses.replace(splits[name], read=read)

    def _read(self, key: str) -> dict[str, list[list[float]]] | None:
        stored = disk.read_record(self.path, key=str, check=str, log_probs=dict)
        if stored and stored["key"] == key and stored["check"] == _digest(stored["log_probs"]):
            cli.say(f"The reference's log-probabilities are those in {self.path}")
            return stored["log_probs"]
        if self.path.exists():
            cli.notice(f"{self.path} is damaged, or is of other data or another model. It is computed again.")
        return None

    def _compute(self, net: Net, like: batches.Batcher, split: str) -> list[list[float]]:
        """For each row, one number for each example: its side's if it is the side's first, or else 0."""
        world, rows = self.world, self.data.splits[split]
        plain = {field.name: getattr(like, field.name) for field in dataclasses.fields(batches.Batcher)}
        batcher = Batcher(**plain, kto=self.kto)

        def measure(group: list[Row]) -> list[list[float]]:
            edges = list(itertools.pairwise(np.cumsum([0, *(len(row["seq_lengths"]) for row in group)])))
            step = batcher([row | {_NUMBER: np.arange(*own)} for row, own in zip(group, edges, strict=True)])
            found = torch.zeros(edges[-1][1], device=world.device)
            for batch in step.batches + step.mismatched:
                with world.autocast():
                    found.index_add_(0, batch.columns[_NUMBER].long(), net(batch)[0])  # a filler adds 0
            found = world.sum(found)
            bar.update(len(group))
            return [found[start:end].tolist() for start, end in edges]

        with tqdm(desc=split, total=len(rows), unit=" rows", leave=False, disable=world.rank > 0 or None) as bar:
            return list(itertools.chain(*evaluation.evaluate(net, rows, self.args.global_batch_size, measure)))

    def save(self) -> None:
        """Call after run.resume(), which makes the folder this run's."""
        if self.unsaved:
            self.world.on_first(lambda: progress.write_whole(self.path, json.dumps(self.unsaved)))
            self.unsaved = {}


def _model_key(run: runs.Run) -> str:
    args, weights = run.args, run.identity["--model's weights"]
    in_4_bits = [] if args.load_in_4bit is None else [args.load_in_4bit]
    name = None if isinstance(weights, str) else args.model  # an identity needs no name; first_numbers() does
    return _digest([name, args.config_overrides, args.seed, weights, *in_4_bits])


def _with_reference(rows: Rows, values: list[np.ndarray], index: int) -> Row:
    return rows[index] | {_REFERENCE: values[index]}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
