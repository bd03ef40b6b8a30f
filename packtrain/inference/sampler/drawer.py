"""The draws of a batch whose rows each have their own options, over a few steps.

Everything stays on the device until `results` reads it, so the host waits only once.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from packtrain.inference.sampler import draws
from packtrain.inference.sampler.generations import Drawn, Generation
from packtrain.inference.sampler.kv_cache import upload
from packtrain.inference.sampler.replies import Score

# `draws.next_tokens`, or a compiled form of it.
NextTokens = Callable[[Tensor, Tensor, Tensor, Tensor, draws.Kind], tuple[Tensor, Tensor]]


@dataclass
class _Group:
    """The rows that are drawn in one way."""

    kind: draws.Kind
    rows: Tensor
    uniforms: Tensor  # (steps, rows)
    temperatures: Tensor
    top_ps: Tensor


class Drawer:
    """Draws up to `steps` more tokens for each of the generations."""

    def __init__(
        self,
        generations: list[Generation],
        steps: int,
        device: torch.device,
        next_tokens: NextTokens = draws.next_tokens,
    ) -> None:
        self.generations = generations
        self.device = device
        self.next_tokens = next_tokens
        rows_by_kind = collections.defaultdict(list)
        for row, generation in enumerate(generations):
            rows_by_kind[draws.Kind.of(generation.options)].append(row)
        self.groups = [self._group(kind, rows, steps) for kind, rows in rows_by_kind.items()]
        self.tops = [generation.options.top_log_probs for generation in generations]
        self.top = max((top for top in self.tops if top is not None), default=None)
        self.has_penalties = any(each.options.changes_logits for each in generations)
        self.penalties: _Penalties | None = None
        banned = [(row, token) for row, one in enumerate(generations) for token in one.banned_ids]
        self.banned = upload(banned, device) if banned else None  # (count, 2)
        # For each step, (rows, columns): the token, its log-probability, and any score's columns.
        self.unread: list[Tensor] = []
        self.steps_taken = 0

    def _group(self, kind: draws.Kind, rows: list[int], steps: int) -> _Group:
        members = [self.generations[row] for row in rows]
        uniforms = np.array([each.next_uniforms(steps) for each in members]).T.copy()
        temperatures = [min(each.options.temperature, 1e30) for each in members]
        return _Group(
            kind,
            rows=upload(rows, self.device),
            uniforms=upload(uniforms, draws.float64_device(self.device), np.float64),
            temperatures=upload(temperatures, self.device, np.float32),
            top_ps=upload([each.options.top_p or 1 for each in members], self.device, np.float32),
        )

    def draw(self, logits: Tensor) -> Tensor:
        """Each row's next token. `logits` are (rows, vocabulary), and may be overwritten."""
        logits = logits.float()
        model_log_probs = None if self.top is None else logits.log_softmax(-1)
        if self.has_penalties:
            self.penalties = self.penalties or _Penalties(self.generations, logits)
            logits = self.penalties.applied(logits)
        if self.banned is not None:
            logits.index_put_(self.banned.unbind(1), logits.new_full((), -torch.inf))

        tokens = logits.new_empty(len(logits), dtype=torch.long)
        log_probs = logits.new_empty(len(logits))
        for group in self.groups:
            own = logits if len(self.groups) == 1 else logits[group.rows]
            uniforms = group.uniforms[self.steps_taken].clone()  # a view would compile again
            tokens[group.rows], log_probs[group.rows] = self.next_tokens(
                own, uniforms, group.temperatures, group.top_ps, group.kind
            )

        if self.penalties:
            self.penalties.note(tokens)
        columns = [tokens[:, None].float(), log_probs[:, None]]  # float32 holds any token's id
        if model_log_probs is not None:
            columns.append(_score_columns(model_log_probs, tokens, self.top or 0))
        self.unread.append(torch.cat(columns, 1))
        self.steps_taken += 1
        return tokens

    def results(self) -> list[list[Drawn]]:
        """For each row, what was drawn since the last call. The host waits here."""
        by_row = torch.stack(self.unread, 1).tolist()
        self.unread = []
        return [
            [_as_drawn(columns, top) for columns in steps]
            for steps, top in zip(by_row, self.tops, strict=True)
        ]


def _as_drawn(columns: list[float], top: int | None) -> Drawn:
    score = None if top is None else _as_score(columns[2:], top)
    return Drawn(int(columns[0]), columns[1], score)


# ---------------------------------------------------------------- scores


def score_tokens(logits: Tensor, tokens: Tensor, top: int) -> list[Score]:
    """The scores of given tokens (T,), each under the logits before it, (T, vocabulary)."""
    columns = _score_columns(logits.float().log_softmax(-1), tokens, top)
    return [_as_score(row, top) for row in columns.tolist()]


def _score_columns(log_probs: Tensor, tokens: Tensor, top: int) -> Tensor:
    """(rows, 1 + 2 * top): the token's log-probability, then the likeliest ids, then theirs."""
    values, ids = log_probs.topk(min(top, log_probs.shape[1]))
    return torch.cat([log_probs.gather(1, tokens[:, None]), ids.float(), values], 1)


def _as_score(columns: list[float], top: int) -> Score:
    log_prob, *likeliest = columns
    count = len(likeliest) // 2
    pairs = zip(map(int, likeliest[:count]), likeliest[count:], strict=True)
    return Score(log_prob, list(pairs)[:top])


# ---------------------------------------------------------------- penalties


class _Penalties:
    """The repetition penalty as in transformers, and OpenAI's penalties and bias after it."""

    def __init__(self, generations: list[Generation], logits: Tensor) -> None:
        device = logits.device
        rows = [row for row, each in enumerate(generations) if each.options.changes_logits]
        members = [generations[row] for row in rows]
        options = [each.options for each in members]
        self.rows = upload(rows, device)

        def column(values: list[float]) -> Tensor:
            return upload(values, device, np.float32)[:, None]

        def table(ids_by_row: list[list[int]], values: list[float] | None = None) -> Tensor:
            """(rows, vocabulary): the sum of each id's values, or how often it comes."""
            vocab_size = logits.shape[1]
            starts = np.arange(len(rows)).repeat([len(ids) for ids in ids_by_row]) * vocab_size
            places = upload(starts + np.concatenate(ids_by_row), device)
            amounts = upload(values or np.ones(len(places)), device, np.float32)
            sums = logits.new_zeros(len(rows) * vocab_size).scatter_add_(0, places, amounts)
            return sums.view(len(rows), vocab_size)

        self.repetition = column([each.repetition_penalty for each in options])
        self.presence = column([each.presence_penalty for each in options])
        self.frequency = column([each.frequency_penalty for each in options])
        self.in_prompt = table([each.plain_prompt for each in members]) > 0
        self.in_reply = table([each.reply.ids for each in members])
        biases = [bias for each in options for bias in each.logit_bias.values()]
        self.bias = table([list(each.logit_bias) for each in options], biases)

    def applied(self, logits: Tensor) -> Tensor:
        own = logits[self.rows]
        is_repeated = self.in_reply > 0
        lowered = torch.where(own < 0, own * self.repetition, own / self.repetition)
        own = torch.where(self.in_prompt | is_repeated, lowered, own)
        own += self.bias - self.presence * is_repeated - self.frequency * self.in_reply
        logits[self.rows] = own
        return logits

    def note(self, tokens: Tensor) -> None:
        """Count the tokens (all rows,) that were just drawn."""
        self.in_reply.scatter_add_(1, tokens[self.rows, None], torch.ones_like(self.presence))
