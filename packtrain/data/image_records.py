"""Find a record's images and their places in its messages, and tokenize the text around them."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from packtrain import console
from packtrain.console import UserError
from packtrain.data import chat_formats
from packtrain.data.chat_formats import IMAGE_END, IMAGE_MARK, IMAGE_PLACE, Message
from packtrain.data.image_files import ImageFile, looks_like_image
from packtrain.data.image_processors import find_processor, open_processor
from packtrain.data.images import Image, Processor
from packtrain.data.items import Chat, Item, Text
from packtrain.data.records import BadRecord, Fields, Json
from packtrain.data.span_encoder import Encoder, Span, Tokenizer, mark
from packtrain.flags.data import IMAGE_FLAGS, RecordArguments

# LLaVA's marker. The line break that sets it apart from the text is the template's to write.
_TYPED_MARKER = re.compile(r"<image>\n|\n<image>\Z|<image>")
_RENDERED_IMAGE = re.compile(f"{IMAGE_MARK.pattern}(.*?){IMAGE_END}")
# How the readers name a record's place: its file, or its data set and split, and then a number.
_PLACE = re.compile(r"(?s)(.*), (?:\S+ )?(?:line|row|record) \d")
# What people call a column of images. file_name is that of the Hub's image folders.
LIKELY_COLUMN = r"[^']*(?:image|img|picture|photo|file_?name)[^']*"
_TEXT_ONLY = "this script reads only text"


class UnreadImages(BadRecord):
    """A record has images, and whoever reads it takes only text."""


class Reader:
    """Opens the images of records, and tokenizes the texts that have them.

    The model's processor is opened at the first image, so text needs neither it nor Pillow.
    """

    def __init__(self, args: RecordArguments, tokenizer: Tokenizer) -> None:
        self.args = args
        # From Python, the flags may name no model.
        self._source = dataclasses.replace(args.source, name=args.model or tokenizer.name_or_path)
        flags = args.changed(*IMAGE_FLAGS)
        if flags and not self.available:
            raise UserError(f"{flags[0]} is for images, and {self.why_unavailable()}.")

    @functools.cached_property
    def available(self) -> bool:
        """Whether both the script and the model take images."""
        return self.args.takes_images and find_processor(self._source) is not None

    def why_unavailable(self) -> str:
        if not self.args.takes_images:
            return _TEXT_ONLY
        return f"{self._source.name or 'the model'} has no image processor"

    @functools.cached_property
    def processor(self) -> Processor:
        return open_processor(self._source, self.args.max_pixels)

    def open(self, value: object, where: str = "") -> ImageFile:
        """Check one image of the record at `where`."""
        args = self.args
        downloads = args.cache_folder / "downloads" if args.allow_image_urls else None
        folder = Path(args.image_folder).expanduser() if args.image_folder else _folder_of(where)
        return ImageFile.from_value(value, folder, downloads)

    def encode(
        self, chat: Chat, text: str, spans: list[Span] | None, encoder: Encoder
    ) -> tuple[np.ndarray, list[Image]]:
        """Tokenize a text that was rendered from this chat, as the processor would.

        Returns marked tokens with the model's plain image token, and the text's images in order.
        With None for `spans`, all is supervised but the images and their markup.
        """
        marks = list(_RENDERED_IMAGE.finditer(text))
        if not chat.images.keys() >= {found[1] for found in marks}:
            raise BadRecord("it holds the mark of an image that it does not have")
        used = self.processor.images([chat.images[found[1]] for found in marks])
        own_texts = [own for image in used for own in image.texts]

        supervises_all = spans is None
        spans = [(0, len(text))] if spans is None else spans
        for found, own in reversed(list(zip(marks, own_texts, strict=True))):
            written = found[2].replace(self.processor.placeholder, own, 1)
            text = text[: found.start()] + written + text[found.end() :]
            spans = _around(spans, found.span(), written)
        [tokens] = encoder.encode([text], [spans])

        written_rows = np.count_nonzero(tokens == ~self.processor.image_token_id)
        expected_rows = sum(image.rows for image in used)
        if written_rows != expected_rows or self.processor.image_token_id in tokens:
            raise BadRecord(
                f"its text has {written_rows:,} image tokens, and its images {expected_rows:,}. "
                "Use the model's own tokenizer and template, and spell no image token"
            )
        if encoder.lacks_start(tokens):  # a processor adds BOS, unless the template has
            tokens = np.concatenate([mark(encoder.start, supervises_all), tokens])
        return tokens, used


def _around(spans: list[Span], replaced: Span, written: str) -> list[Span]:
    """The spans once an image is `written` in place of a part of the text. None includes it."""
    start, end = replaced
    shift = len(written) - (end - start)
    # Space at its ends may share a token with the text beside it, so that counts as text.
    image_start = start + len(written) - len(written.lstrip())
    image_end = start + len(written.rstrip())
    moved = []
    for first, last in spans:
        if last <= start:
            moved.append((first, last))
        elif first >= end:
            moved.append((first + shift, last + shift))
        else:
            moved += [(first, image_start), (image_end, last + shift)]
    return [(first, last) for first, last in moved if first < last]


def _folder_of(where: str) -> Path:
    """The folder of the record's file or data set; or the current one, if it has none here."""
    found = _PLACE.match(where)
    if not (found and os.path.exists(found[1])):
        return Path()
    path = Path(found[1])
    return path if path.is_dir() else path.parent


def read_column(fields: Fields, named: Sequence[str], reader: Reader | None) -> list[Json] | None:
    """The images in a record's column for them, or None if it has no such column.

    `named` are the columns that flags name as text. Beside those, the column is left unread if the
    model could not take it.
    """
    if reader and reader.args.image_column:
        return _read_named_column(fields, reader.args.image_column)
    owner = fields.holder(*chat_formats.IMAGES)
    name = owner.first(*chat_formats.IMAGES)
    if not name:  # it is missing or null
        return None if owner.values.keys().isdisjoint(chat_formats.IMAGES) else []
    if name in named:
        return None
    if named and not (reader and reader.available and not reader.args.old_reading):
        return None
    listed = owner.get(name)
    if fields.get("rejected_images") not in (None, [], "", listed):
        raise BadRecord("its 'rejected_images' differ, so its sides answer different prompts")
    return chat_formats.list_images(listed)


def _read_named_column(fields: Fields, column: str) -> list[Json] | None:
    if column.lower() == "none":
        return None
    name = fields.steps(column)[0]
    if fields.holder(name).first(name):
        return chat_formats.list_images(fields.need(column))
    if name in fields.values:
        return []
    if usual := fields.first(*chat_formats.IMAGES):
        raise BadRecord(f"it has {usual!r}, and no --image_column {column}")
    fields.notes.add(f"a record has no --image_column {column}, and is read as text")
    return None


def refuse_other_column(fields: Fields, items: Sequence[Item], reader: Reader) -> None:
    """Refuse a record that was read as text, if it has an image that the model could have seen."""
    if reader.args.image_column or reader.args.old_reading:
        return
    if any(isinstance(item, Chat) and item.images for item in items):
        return
    for name, value in fields.values.items():
        is_suspect = name not in fields.read and re.fullmatch(LIKELY_COLUMN, name)
        if is_suspect and looks_like_image(value) and reader.available:
            raise BadRecord(
                f"its {name!r} has an image, which the model would not see. "
                f"Give --image_column {name}, or --image_column none for the text alone"
            )


def attach_column(
    items: Sequence[Item], listed: list[Json] | None, reader: Reader | None, where: str
) -> list[Item]:
    """A record's items, with what read_column() found attached to each."""
    attached = [attach(item, listed or [], reader, where) for item in items]
    if listed == [] and reader and any(map(_lacks_image, attached)) and reader.available:
        raise BadRecord("its text has an <image>, and its column of images is empty")
    return attached


def _lacks_image(item: Item) -> bool:
    if not isinstance(item, Chat) or item.images:
        return False
    return any("<image>" in one["content"] for one in item.messages if one["role"] != "assistant")


def attach(item: Item, listed: Sequence[object], reader: Reader | None, where: str) -> Item:
    """The item with its images opened, and marked in its messages.

    `listed` are those that its record has beside the messages.
    """
    if listed and isinstance(item, Text):
        caption = {"role": "assistant", "content": item.text}
        item = Chat([{"role": "user", "content": ""}, caption], references=item.references)
    if isinstance(item, Chat):
        _attach(item, listed, reader, where)
    elif listed:
        raise BadRecord("it has images beside pre-tokenized data. Give its messages")
    return item


def _attach(chat: Chat, listed: Sequence[object], reader: Reader | None, where: str) -> None:
    has_places = any(IMAGE_PLACE in message["content"] for message in chat.messages)
    if not (has_places or (listed and chat.messages)):
        return
    if not (reader and reader.available):
        reason = reader.why_unavailable() if reader else _TEXT_ONLY
        raise UnreadImages(
            f"it has images, and {reason}. To leave out a column of them, name the text with "
            "--text_column, --prompt_column and --response_column, or --messages_column"
        )
    messages = chat.messages if has_places else _with_places(chat.messages, len(listed))
    unplaced = iter(_in_order(messages, listed))
    chat.messages = []
    chat.images = {}
    for message in map(dict, messages):  # copies, since a record's chats may share messages
        own = message.pop("images", [])
        content, *texts = message["content"].split(IMAGE_PLACE)
        if len(texts) != len(own):
            raise BadRecord("its text holds the noncharacters that mark an image's place")
        for text in texts:
            file = reader.open(next(unplaced), where)
            chat.images[file.digest] = file
            content += IMAGE_PLACE + file.digest + text
        if own:
            message.pop("input_at", None)
        chat.messages.append(message | {"content": content})
    # Only the chat template can write an image, so the chat is never joined as plain text.
    chat.raw = chat.of_columns = chat.one_text = False


def _in_order(messages: list[Message], listed: Sequence[object]) -> list[object]:
    """The image for each place: a part's own, or else one of those that are listed."""
    values = [value for message in messages for value in message.get("images", [])]
    counter = itertools.count()
    values = [next(counter) if value is None else value for value in values]
    indices = {value for value in values if isinstance(value, int)}
    if indices != set(range(len(listed))):
        raise BadRecord(
            f"its messages have places for {console.counted(len(indices), 'listed image')}, "
            f"and it lists {len(listed):,}. Give one for each place, in order"
        )
    return [listed[value] if isinstance(value, int) else value for value in values]


def _with_places(messages: list[Message], count: int) -> list[Message]:
    """The messages with a place for each <image>. With none, `count` open the user's first one."""
    placed = []
    for message in messages:
        if message["role"] != "assistant":
            content, found = _TYPED_MARKER.subn(IMAGE_PLACE, message["content"])
            message = message | {"content": content, "images": [None] * found}
        placed.append(message)
    if any(message.get("images") for message in placed):
        return placed
    first = next((message for message in placed if message["role"] == "user"), None)
    if first is None:
        raise BadRecord("it has images, and no message of the user to put them in")
    first |= {"content": IMAGE_PLACE * count + first["content"], "images": [None] * count}
    return placed


def as_json_values(value: Any, files: Mapping[str, ImageFile]) -> Json:
    """A record's value, with a path or a data URL for each image that JSON can't hold.

    `files` are the record's images by digest.
    """
    if isinstance(value, list):
        return [as_json_values(item, files) for item in value]
    is_hub_image = isinstance(value, dict) and isinstance(value.get("bytes"), bytes)
    if isinstance(value, dict) and not is_hub_image:
        return {key: as_json_values(item, files) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_hub_image or isinstance(value, bytes) or hasattr(value, "getexif"):
        with contextlib.suppress(BadRecord):  # other bytes are left to whoever writes the record
            file = ImageFile.from_value(value)
            return files.get(file.digest, file).reference()
    return value
