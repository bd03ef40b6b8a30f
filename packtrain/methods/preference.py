"""What train_dpo.py builds on: micro-batches of whole pairs, each reply's log-probability, and the reference's."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from packtrain import console, distributed
from packtrain.data import batches
from packtrain.data.batches import Batch
from packtrain.data.rows import Row, Rows
from packtrain.data.sources import Data
from packtrain.flags.data import PREFERENCE
from packtrain.model import losses
from packtrain.model.nets import Net
from packtrain.training import evaluation, runs
from packtrain.training.evaluation import RunningMeans

# Columns that are added on the way to a batch, under names that no --extra_columns is likely to have.
REFERENCE_COLUMN, _PROMPT, _PLACE, NUMBER_COLUMN = (
    "dpo/reference",
    "dpo/prompt",
    "dpo/place",
    "dpo/number",
)
_FIRST = "dpo/first"  # the first example of this one's side, which stands for the whole side
# These two list first examples, in the order of their pairs.
_SIDES = {"dpo/chosen": 1, "dpo/rejected": -1}


# ---------------------------------------------------------------- rows and micro-batches


def prepare(data: Data, kto: bool) -> None:
    """For KTO, give the rows mismatched examples. For a loss on pairs, refuse a packed folder's lone replies."""
    for split, rows in data.splits.items():
        if kto:
            read = functools.partial(_with_mismatched, rows, data.max_seq_length)
            data.splits[split] = dataclasses.replace(rows, read=read)
            continue
        for lone in (
            unit for row in rows for unit in _pairs(row) if len(set(unit[PREFERENCE])) == 1
        ):
            raise console.UserError(
                f"Example {lone['example_ids'][0]} of {data.source_names[lone['source_ids'][0]]} has a label and no "
                "other reply to compare with. Such data needs --loss_type kto."
            )


def _pairs(row: Row) -> list[Row]:
    """A row for each pair. Its two sides are neighbours, with the same id."""
    groups = itertools.groupby(
        batches.split_row(row), lambda side: (side["source_ids"][0], side["example_ids"][0])
    )
    return [batches.join(list(sides)) for _, sides in groups]


def _sides(rows: list[Row]) -> list[list[Row]]:
    """Each side's examples. It has several if its template hides a reply's reasoning from later turns."""
    sides: list[list[Row]] = []
    for pair in (pair for row in rows for pair in _pairs(row)):
        for sign, examples in itertools.groupby(
            batches.split_row(pair), lambda example: example[PREFERENCE][0]
        ):
            for number, example in enumerate(examples):
                # A record that is repeated starts a side again, and a mismatched example is always alone.
                if not (number and sign) or np.array_equal(
                    example["input_ids"], sides[-1][0]["input_ids"]
                ):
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
        # Far off, in case there is only one row.
        other = others[(number + len(others) // 2) % len(others)]
        prompt, reply = slice(_prompt_length(example)), slice(_prompt_length(other), None)
        tokens = {
            name: np.r_[example[name][prompt], other[name][reply]][:limit]
            for name in ("input_ids", "labels")
        }
        length = np.array([len(tokens["labels"])])
        mismatched.append(example | tokens | {"seq_lengths": length, PREFERENCE: np.zeros(1)})
    return batches.join([row, *mismatched])


def _only(rows: list[Row], keep: Callable[[float], bool]) -> list[Row]:
    kept = (
        [example for example in batches.split_row(row) if keep(example[PREFERENCE][0])]
        for row in rows
    )
    return [batches.join(examples) for examples in kept if examples]


@dataclass
class Step(batches.Step[Batch]):
    terms: int = 0  # what the loss is a mean over, on all ranks: pairs, or KTO's examples
    nll_tokens: int = 0  # the chosen examples' targets, on all ranks
    # This rank's micro-batches for KTO's estimate of the KL.
    mismatched: list[Batch] = field(default_factory=list)
    tally: RunningMeans = field(default_factory=RunningMeans)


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
            nll_tokens=sum(
                int((example["labels"][1:] != -100).sum()) for side in chosen for example in side
            ),
            mismatched=super().__call__(mismatched).batches if mismatched else [],
        )

    def describe(self, rows: list[Row]) -> str:
        real = _only(rows, bool)
        count = console.counted(
            len(self._units(real)), *(("reply", "replies") if self.kto else ("pair",))
        )
        return f"{count} and {sum(len(row['input_ids']) for row in real):,} tokens"

    def _units(self, rows: list[Row]) -> list[Row]:
        return (
            list(map(batches.join, _sides(rows)))
            if self.kto
            else [pair for row in rows for pair in _pairs(row)]
        )

    def _labelled(self, side: list[Row]) -> list[Row]:
        """Only the first example's prompt can have targets: a later one's holds the earlier replies."""
        first, *later = side
        prompt = _prompt_length(first) if self.with_prompts and first[PREFERENCE][0] > 0 else 0
        labels = np.r_[first["input_ids"][:prompt], first["labels"][prompt:]]
        return [
            first | {"labels": labels, _PROMPT: np.array([prompt])},
            *(x | {_PROMPT: np.array([0])} for x in later),
        ]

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
    pair = {
        name: values if name in ("input_ids", "labels") else values.repeat(2)
        for name, values in row.items()
    }
    return pair | {
        "seq_lengths": np.array([length - tail, tail]),
        PREFERENCE: row[PREFERENCE] * [1, -1],
    }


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
    """A model that scores the chosen and the rejected replies of a micro-batch."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            console.notice(
                "the model's config asks for a router loss, which preference tuning leaves out."
            )

    def side_log_probs(self, batch: Batch) -> Tensor:
        """(2, E): at each side's first example, the log-probability of its reply and of its prompt."""
        apart = dataclasses.replace(
            batch, examples=_parts(batch), example_ids=batch.example_ids.repeat(2)
        )
        return self.call(lambda: self.log_probs(apart).view(2, -1))


def replies(net: Net, batch: Batch) -> tuple[Replies, Replies]:
    """Run a micro-batch. Returns its chosen replies and its rejected ones."""
    assert isinstance(net, LogProbs)
    logps, columns = net.side_log_probs(batch), batch.columns
    tokens = logps.new_zeros(logps.numel()).index_add(0, _parts(batch), batch.weights).view(2, -1)
    reference, nll = columns.get(REFERENCE_COLUMN, torch.zeros_like(tokens[0])), -logps.sum(0)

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
    assert isinstance(run.net, LogProbs)
    tally = RunningMeans()
    for batch in step.mismatched:
        with run.world.autocast():
            ratios = run.net.side_log_probs(batch)[0] - batch.columns.get(REFERENCE_COLUMN, 0)
        tally.add("kl", ratios, batch.sum_by_example(batch.weights) > 0)  # a filler has no targets
    distributed.reshard(run.net)
    return max(tally.means(run.world).get("kl", 0.0), 0.0)


def evaluate(
    run: runs.Run,
    batcher: Batcher,
    split: str,
    one_pass: Callable[[runs.Run, Batch, Step, float], Tensor],
) -> dict[str, float]:
    """The means, over the whole split, of what one_pass(run, batch, step, kl) adds to the step's tally."""
    tally = RunningMeans()

    def add(rows: list[Row]) -> None:
        step = dataclasses.replace(batcher(rows), tally=tally)
        kl = estimate_kl(run, step)
        for batch in step.batches:
            one_pass(run, batch, step, kl)

    evaluation.evaluate(run.net, run.data.splits[split], run.args.global_batch_size, add)
    return tally.means(run.world)
