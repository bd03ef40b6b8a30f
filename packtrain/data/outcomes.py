"""What tokenizing makes of a record: its examples, and the notes on it."""

import collections
import dataclasses
import hashlib
import itertools
from typing import Any, cast

import numpy as np

from packtrain.data.chat_formats import Message
from packtrain.data.image_files import ImageFile
from packtrain.data.image_store import Reference
from packtrain.data.labelled_values import Stated
from packtrain.data.span_encoder import Span
from packtrain.data.templates import (
    is_supervised,
)


@dataclasses.dataclass
class Example:
    """The tokens of one example, or of all the examples of one preference record."""

    tokens: np.ndarray  # ~id where unsupervised; empty if the example was dropped
    kind: str  # text, pair, chat or tokens. Text may be any length, and is split into rows later
    group: int = 0  # examples with the same prompt share it, and so stay in one split
    continues: bool = False  # the next example is more of the same document
    _: dataclasses.KW_ONLY
    # A preference record is one Example, so that nothing parts its sides. These are the lengths of
    # the examples in it: positive if chosen, and negative if rejected.
    members: list[int] = dataclasses.field(default_factory=list)
    chosen_length: int = 0  # how many of the tokens are in chosen examples
    # For a classifier whose tokenizer has them, a type for each token.
    token_types: list[int] = dataclasses.field(default_factory=list)
    # The images that its image tokens stand for, in order.
    images: list[Reference] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Outcome:
    """What became of one record."""

    where: str
    examples: list[Example] = dataclasses.field(default_factory=list)
    notes: set[str] = dataclasses.field(default_factory=set)
    columns: str = ""  # which were read, and which were not
    error: str = ""
    _: dataclasses.KW_ONLY
    numbers: dict[str, float] = dataclasses.field(default_factory=dict)  # its --extra_columns
    # Its ground truth, where that is not the reply that is trained on.
    answers: list[str] = dataclasses.field(default_factory=list)
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # For a classifier: its label, or a pair's margin; and the flags that would name its columns.
    label: Stated | float = 0.0
    named_columns: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Its images by their digests, and the path of one that made it a bad record.
    image_files: dict[str, ImageFile] = dataclasses.field(default_factory=dict)
    bad_image: str = ""

    def count(self, note: str) -> None:
        """Add a note that is about one example, of which a record may have many."""
        self.notes.add(note)
        self.counts[note] += 1


def digest(data: bytes | np.ndarray) -> int:
    """A 64-bit hash that is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(cast(bytes, data), digest_size=8).digest(), "little")


def prompt_digest(messages: list[Message]) -> int:
    """A hash of all before the first supervised reply. --split keeps equal ones together."""
    prompt = itertools.takewhile(lambda message: not is_supervised(message), messages)
    return digest("\0".join(message["content"] for message in prompt).encode(errors="replace"))


def reply_spans(tokens: np.ndarray) -> list[Span]:
    """Where each stretch of supervised tokens starts and ends."""
    edges = np.flatnonzero(np.diff(tokens >= 0, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
