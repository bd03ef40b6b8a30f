"""What train_dpo.py builds on: micro-batches of whole pairs, and each reply's log-probability.

A pair has two sides, the chosen and the rejected. A side is usually one example. It is several if
the template hides a reply's reasoning from later turns, and its first example then stands for it.
The PREFERENCE column gives each example's sign: 1 if it is chosen, -1 if it is rejected, and 0 for
one of KTO's mismatched examples.
"""

import dataclasses
import functools
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from packtrain import console, distributed
from packtrain.data import batches, images
from packtrain.data.batches import Batch, Batcher
from packtrain.data.rows import Row, Rows, split_groups
from packtrain.data.sources import Data
from packtrain.distributed import World
from packtrain.flags.data import PREFERENCE
from packtrain.model import losses
from packtrain.training.evaluation import RunningMeans

# Columns that are added on the way to a batch, under names that a user's are unlikely to have.
_OURS = "dpo/"
REFERENCE_COLUMN = "dpo/reference"  # the side's log-probability under the reference
_PROMPT = "dpo/prompt"  # how many of the example's first tokens are prompt, and yet targets
_PLACE = "dpo/place"  # the example's place in the micro-batch, before the collator sorts it
_FIRST = "dpo/first"  # the first example of this one's side
# These two list the sides' first examples, in the order of their pairs.
_CHOSEN = "dpo/chosen"
_REJECTED = "dpo/rejected"


# ---------------------------------------------------------------- rows


def refuse_lone_replies(data: Data) -> None:
    """A packed folder may hold labelled replies, which a loss on pairs can't use."""
    for rows in data.splits.values():
        for row in rows:
            for pair in split_groups(row):
                if len(set(pair[PREFERENCE])) > 1:
                    continue
                source = data.source_names[pair["source_ids"][0]]
                raise console.UserError(
                    f"Example {pair['example_ids'][0]} of {source} has a label and no other reply "
                    "to compare with. Such data needs --loss_type kto."
                )


def add_mismatched_examples(data: Data) -> None:
    """Give each row its prompts with unrelated replies, for KTO's estimate of the KL."""
    for split, rows in data.splits.items():
        read = functools.partial(_with_mismatched, rows, data.max_seq_length)
        data.splits[split] = dataclasses.replace(rows, read=read)


def _with_mismatched(rows: Rows, max_length: int, index: int) -> Row:
    """The row, and then each of its prompts with a reply from the row before."""
    row = rows[index]
    own = [side[0] for side in _sides([row])]
    others = [side[0] for side in _sides([rows[index - 1]])]
    mismatched = []
    for place, example in enumerate(own):
        other = others[(place + len(others) // 2) % len(others)]  # far off, if there is one row
        mixed = dict(example)
        for name in ("input_ids", "labels"):
            prompt = example[name][: _prompt_length(example)]
            reply = other[name][_reply_span(other)]
            mixed[name] = np.concatenate([prompt, reply])[:max_length]
        mixed["seq_lengths"] = np.array([len(mixed["labels"])])
        mixed[PREFERENCE] = np.zeros(1)
        mismatched.append(mixed)
    return batches.join([row, *mismatched])


def _sign(example: Row) -> float:
    return example[PREFERENCE][0]


def _prompt_length(example: Row) -> int:
    return int(np.argmax(example["labels"] != -100))


def _reply_span(example: Row) -> slice:
    """All that follows the prompt, up to any image in a later turn, which must never be cut."""
    start = _prompt_length(example)
    later_images = np.flatnonzero(images.is_image(example["input_ids"][start:]))
    return slice(start, start + later_images[0] if len(later_images) else None)


def _sides(rows: list[Row]) -> list[list[Row]]:
    """List the examples of each side."""
    sides: list[list[Row]] = []
    for row in rows:
        for pair in split_groups(row):
            previous_sign = None
            for example in batches.split_row(pair):
                sign = _sign(example)
                goes_on = sign != 0 and sign == previous_sign  # a mismatched example is alone
                # A record that the data repeats starts a side again.
                if not goes_on or np.array_equal(example["input_ids"], sides[-1][0]["input_ids"]):
                    sides.append([])
                sides[-1].append(example)
                previous_sign = sign
    return sides


def _split_off_mismatched(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Returns rows of the real examples, and rows of the mismatched ones."""
    real_rows, mismatched_rows = [], []
    for row in rows:
        examples = batches.split_row(row)
        if real := [example for example in examples if _sign(example) != 0]:
            real_rows.append(batches.join(real))
        if mismatched := [example for example in examples if _sign(example) == 0]:
            mismatched_rows.append(batches.join(mismatched))
    return real_rows, mismatched_rows


def _as_pair(row: Row) -> Row:
    """A dummy row, or a memory trial's, is one example. Make its last tokens the other side."""
    if len(row["seq_lengths"]) > 1:
        return row
    length = len(row["input_ids"])
    tail = min(2, length // 2)
    pair = {name: values.repeat(2) for name, values in row.items()}
    return pair | {
        "input_ids": row["input_ids"],
        "labels": row["labels"],
        "seq_lengths": np.array([length - tail, tail]),
        PREFERENCE: row[PREFERENCE] * [1, -1],
    }


# ---------------------------------------------------------------- micro-batches


@dataclass
class PreferenceStep(batches.Step[Batch]):
    terms: int = 0  # what the loss is a mean over, on all ranks: pairs, or KTO's replies
    nll_tokens: int = 0  # the chosen examples' targets, on all ranks
    mismatched: list[Batch] = field(default_factory=list)  # this rank's micro-batches of those
    means: RunningMeans = field(default_factory=RunningMeans)  # what the script logs


@dataclass(frozen=True)
class PairBatching:
    """Keeps both sides of a pair in one micro-batch, so that their prompt is computed once."""

    kto: bool = False  # each side stands alone
    with_prompts: bool = False  # a chosen reply's prompt has targets too, for ORPO's NLL

    def make_step(self, batcher: Batcher, rows: list[Row], step_number: int) -> PreferenceStep:
        real, mismatched = _split_off_mismatched(rows)
        collate = functools.partial(self._collate, batcher)
        plain = batcher(real, collate, self._units)

        sides = _sides(real)
        chosen = [side for side in sides if _sign(side[0]) > 0]
        chosen_examples = [example for side in chosen for example in self._with_targets(side)]
        return PreferenceStep(
            batches=plain.batches,
            targets=plain.targets,
            tokens=plain.tokens,
            size=plain.size,
            terms=len(sides) if self.kto else len(chosen),
            nll_tokens=sum(int((part["labels"][1:] != -100).sum()) for part in chosen_examples),
            mismatched=batcher(mismatched, collate, self._units).batches if mismatched else [],
        )

    def describe(self, rows: list[Row]) -> str:
        """Say what the first step holds, for the start-up summary."""
        real, _ = _split_off_mismatched(rows)
        count = len(self._units(real))
        units = console.counted(count, "pair")
        if self.kto:
            units = console.counted(count, "reply", "replies")
        contents = f"{units} and {batches.count_tokens(real):,} tokens"
        return f"{console.counted(len(rows), 'row')}; the first has {contents}"

    def _units(self, rows: list[Row]) -> list[Row]:
        if self.kto:
            return [batches.join(side) for side in _sides(rows)]
        return [pair for row in rows for pair in split_groups(row)]

    def _with_targets(self, side: list[Row]) -> list[Row]:
        """Label a side. Only its first prompt can have targets, since later ones hold replies."""
        first, *later = side
        prompt = _prompt_length(first) if self.with_prompts and _sign(first) > 0 else 0
        labels = np.concatenate([first["input_ids"][:prompt], first["labels"][prompt:]])
        labels[images.is_image(labels)] = -100
        first = first | {"labels": labels, _PROMPT: np.array([prompt])}
        return [first, *(example | {_PROMPT: np.array([0])} for example in later)]

    def _collate(self, batcher: Batcher, rows: list[Row]) -> Batch:
        """Make a micro-batch whose columns say which examples form each side, and each pair."""
        if not self.kto:
            rows = [_as_pair(row) for row in rows]
        examples: list[Row] = []
        for side in _sides(rows):
            first = np.array([len(examples)])
            for example in self._with_targets(side):
                examples.append(example | {_FIRST: first, _PLACE: np.array([len(examples)])})
        batch = batcher.collate(examples)

        # The collator sorts examples by prefix. sorted_place[i] is where the i-th has gone.
        columns = batch.columns
        sorted_place = columns.pop(_PLACE).argsort()
        columns[_FIRST] = sorted_place[columns[_FIRST].long()]
        firsts = sorted_place[columns[_FIRST][sorted_place] == sorted_place]
        columns[_CHOSEN] = firsts[columns[PREFERENCE][firsts] == 1]
        columns[_REJECTED] = firsts[columns[PREFERENCE][firsts] == -1]
        return batch


# ---------------------------------------------------------------- log-probabilities


@dataclass
class Replies:
    """A micro-batch's chosen replies, or its rejected ones. Each tensor is (replies,).

    The two line up, pair by pair.
    """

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
        """At each side's first example, its reply's log-probability and its prompt's, (2, E)."""
        # To log_probs(), each of these 2E sums looks like an example.
        regrouped = dataclasses.replace(
            batch, examples=_sum_index(batch), example_ids=batch.example_ids.repeat(2)
        )
        return self.call(lambda: self.log_probs(regrouped).view(2, -1))

    def replies(self, batch: Batch) -> tuple[Replies, Replies]:
        """Run a micro-batch. Returns its chosen replies, and its rejected ones."""
        logps = self.side_log_probs(batch)  # (2, E)
        counts = logps.new_zeros(logps.numel()).index_add(0, _sum_index(batch), batch.weights)
        counts = counts.view(2, -1)
        columns = batch.columns
        reference = columns.get(REFERENCE_COLUMN, torch.zeros_like(counts[0]))
        extra = {name: values for name, values in columns.items() if not name.startswith(_OURS)}

        def select(firsts: Tensor) -> Replies:
            return Replies(
                logps=logps[0, firsts],
                reference=reference[firsts],
                tokens=counts[0, firsts],
                nll=-logps.sum(0)[firsts],
                nll_tokens=counts.sum(0)[firsts],
                columns={name: values[firsts] for name, values in extra.items()},
            )

        return select(columns[_CHOSEN]), select(columns[_REJECTED])


def _sum_index(batch: Batch) -> Tensor:
    """For each target, its side's first example; or if it is in the prompt, that plus E."""
    in_prompt = batch.positions < batch.columns[_PROMPT][batch.examples]
    return batch.columns[_FIRST][batch.examples] + len(batch.example_ids) * in_prompt


@torch.no_grad()
def estimate_kl(net: LogProbs, world: World, step: PreferenceStep) -> float:
    """KTO's reference point: the mean log-ratio of the step's mismatched examples, at least 0.

    The other losses have no such examples, and get 0.
    """
    if not step.mismatched:
        return 0.0
    means = RunningMeans()
    for batch in step.mismatched:
        with world.autocast():
            log_ratios = net.side_log_probs(batch)[0] - batch.columns.get(REFERENCE_COLUMN, 0)
        is_real = batch.sum_by_example(batch.weights) > 0  # a dummy has no targets
        means.add("kl", log_ratios, is_real)
    distributed.reshard(net)
    return max(means.means(world).get("kl", 0.0), 0.0)
