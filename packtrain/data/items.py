"""What a record holds, whatever its schema: plain text, a conversation, or pre-tokenized data."""

import dataclasses
from typing import Any

import numpy as np

from packtrain.data.chat_formats import Message


@dataclasses.dataclass
class Text:
    """A document, or one part of a large one."""

    text: str
    first: bool = True  # this part starts the document
    last: bool = True  # this part ends it
    is_file: bool = dataclasses.field(default=False, compare=False)  # and not a record's column
    references: list[str] = dataclasses.field(default_factory=list, kw_only=True)  # as in Chat
    pair: str = dataclasses.field(default="", kw_only=True)  # a classifier's second text


@dataclasses.dataclass
class Chat:
    """A conversation, with the tools that its assistant may call."""

    messages: list[Message]
    tools: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    raw: bool = False  # a prompt and a completion, to be joined as they are
    _: dataclasses.KW_ONLY
    chosen: bool | None = None  # in preference data, True if chosen and False if rejected
    # The messages were made from text columns: the record listed none.
    of_columns: bool = dataclasses.field(default=False, compare=False)
    # It is raw, and its prompt is the start of a text rather than a user's message.
    one_text: bool = False
    # The text of the prompt's own column, before any other column or a prefix was joined to it.
    own_prompt: str = dataclasses.field(default="", compare=False)
    # Why it must not be trained on, if so. It is then counted under these words.
    dropped: str = ""
    # Its last message is only the start of a reply, which a prompt asks the model to go on with.
    begun: bool = False
    # The right answers that its record states. For scoring, they come before any reply.
    references: list[str] = dataclasses.field(default_factory=list)
    # The first prompt of the episode that it is part of, by which --split then places it.
    episode_prompt: list[Message] = dataclasses.field(default_factory=list, compare=False)
    # The image_files.ImageFile of each image that its messages mark, by digest and in order.
    images: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)


@dataclasses.dataclass
class Tokens:
    """An example that is tokenized already."""

    ids: np.ndarray
    supervised: np.ndarray | None  # None for plain text, which may be split


Item = Text | Chat | Tokens


def unweighted(message: Message) -> Message:
    """The message without the keys that keep it, or parts of it, from the loss."""
    keys = ("weight", "masked_spans", "cut_off")
    return {key: value for key, value in message.items() if key not in keys}


def as_context(messages: list[Message]) -> list[Message]:
    """Copies of the messages that are left out of the loss."""
    return [message | {"weight": 0} for message in messages]
