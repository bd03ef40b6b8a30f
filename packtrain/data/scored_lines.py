"""Preference pairs from generate.py's scored lines: each prompt's best reply, and its worst.

A prompt's lines may be anywhere in any of the sources. So the records are read twice: once to rank
each prompt's replies, and once to pass them on, with each pair in the place of its best line.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeGuard

from packtrain.data.records import BadRecord, Fields, Json, Located, is_null

_Line = Mapping[str, Json]
_Reader = Callable[[], Iterator[Located]]
_Place = tuple[int, int]  # a source's number, and a record's number in it


def why_not_ranked(line: _Line) -> str | None:
    """Why a line is out of the running, whatever its reward. None if it is not."""
    if line.get("finish_reason") == "length":
        return "cut short"
    answer = str(line["completion"] or "").strip()
    is_open_thought = answer.startswith("<think>") and "</think>" not in answer
    if is_open_thought or not answer:
        return "without an answer"
    reward = line.get("reward")
    if is_null(reward) or reward == "":  # a table's blank cell
        return "without a reward"
    return None


def prompt_key(line: _Line) -> bytes:
    """A hash of what the model was asked. `prompt_index` would not do: each file counts from 0."""
    asked = [line.get("messages") or line.get("prompt"), line.get("tools") or []]
    text = json.dumps(asked, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


class ScoredLine(dict[str, Json]):
    """A scored line, with what became of it."""

    worst: _Line | None = None  # on a prompt's best line: the line that it is preferred to
    note: str | None = None  # on a line that is in no pair: why not


def paired(readers: Sequence[_Reader], is_other: Callable[[Fields], bool]) -> list[_Reader]:
    """Readers of the same records, in which each generated line has become a `ScoredLine`.

    A line that has no reward, and for which `is_other` holds, is preference data of another shape.
    """
    pairing = _Pairing(readers, is_other)
    return [functools.partial(pairing.read, number) for number in range(len(readers))]


@dataclasses.dataclass
class _Ranking:
    """A prompt's best and worst lines so far. Of equal ones, the first stays."""

    best_reward: float
    best_place: _Place
    worst_reward: float
    worst_place: _Place
    worst: _Line
    lines: int = 1

    def add(self, reward: float, place: _Place, line: _Line) -> None:
        self.lines += 1
        if reward > self.best_reward:
            self.best_reward = reward
            self.best_place = place
        if reward < self.worst_reward:
            self.worst_reward = reward
            self.worst_place = place
            self.worst = line


class _Pairing:
    """Pairs the scored lines of several sources."""

    def __init__(self, readers: Sequence[_Reader], is_other: Callable[[Fields], bool]) -> None:
        self.readers = readers
        self.is_other = is_other

    def read(self, source: int) -> Iterator[Located]:
        for number, (where, record) in enumerate(self.readers[source]()):
            try:
                if self._is_scored(record):
                    record = self._judged(record, (source, number))
            except BadRecord as bad:
                record = bad
            yield where, record

    def _is_scored(self, record: Json | BadRecord) -> TypeGuard[dict[str, Json]]:
        if not (isinstance(record, dict) and record.keys() >= {"prompt_index", "completion"}):
            return False
        return "reward" in record or not self.is_other(Fields(record))

    @functools.cached_property
    def _rankings(self) -> dict[bytes, _Ranking]:
        """Each prompt's ranking. Data that has no scored line is never read for this."""
        rankings: dict[bytes, _Ranking] = {}
        for source, read in enumerate(self.readers):
            for number, (_, record) in enumerate(read()):
                try:
                    if not self._is_scored(record) or why_not_ranked(record):
                        continue
                    reward = Fields(record).number("reward")
                except BadRecord:
                    continue  # it is reported when it is passed on
                key = prompt_key(record)
                place = (source, number)
                if key in rankings:
                    rankings[key].add(reward, place, record)
                else:
                    rankings[key] = _Ranking(reward, place, reward, place, record)
        return rankings

    def _judged(self, record: dict[str, Json], place: _Place) -> ScoredLine:
        line = ScoredLine(record)
        reason = why_not_ranked(record)
        if reason:
            line.note = f"dropped: a generated reply, {reason}"
            return line

        Fields(record).number("reward")  # refuses what is no number
        ranking = self._rankings[prompt_key(record)]
        if ranking.lines == 1:
            line.note = "dropped: a generated reply that has no other to be ranked against"
        elif ranking.best_reward == ranking.worst_reward:
            line.note = "dropped: a generated reply that ties with all the others to its prompt"
        elif place == ranking.best_place:
            line.worst = ranking.worst
        elif place != ranking.worst_place:
            line.note = "left out: a generated reply beside its prompt's best and worst"
        return line
