"""A model as one of --reward_funcs: how it is named, and what it reads of a completion."""

import copy
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packtrain import console
from packtrain.data import begun_replies
from packtrain.data.chat_formats import IMAGE_MARK, Message
from packtrain.data.data_files import notice_once
from packtrain.data.items import Chat, Text, unweighted
from packtrain.data.labelled_texts import Input, TextEncoder
from packtrain.data.prompts import Prompt
from packtrain.data.records import BadRecord
from packtrain.flags.specs import ModelSource
from packtrain.inference import user_modules
from packtrain.inference.classifying import TrainedHead
from packtrain.inference.reward_conventions import Completion
from packtrain.model import configs, model_files

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CONFIG_FILES = ("config.json", model_files.ADAPTER_CONFIG)


class ModelSpec(NamedTuple):
    """MODEL or MODEL:LABEL."""

    model: str
    label: str | None

    @property
    def name(self) -> str:
        """What logs call it. As in TRL, that is the last part of its path."""
        last = Path(self.model).absolute().name
        return last if self.label is None else f"{last}:{self.label}"


def parse(spec: str) -> ModelSpec | None:
    """The model that a value of --reward_funcs names, or None if it is meant as a function."""
    model, colon, label = spec.partition(":")
    if _holds_model(spec):
        return ModelSpec(str(Path(spec).expanduser()), None)
    if not _holds_model(model):
        is_function = user_modules.split_spec(spec) or _is_nearly_function(model)
        if is_function or not ("/" in model or Path(model).is_dir()) or not model:
            return None
    return ModelSpec(str(Path(model).expanduser()), label if colon else None)


def _holds_model(name: str) -> bool:
    folder = Path(name).expanduser()
    return bool(name) and any((folder / file).is_file() for file in _CONFIG_FILES)


def _is_nearly_function(place: str) -> bool:
    """Whether it is FILE.py:FUNCTION with a slip, such as a dot for the colon, or no ".py"."""
    files = (f"{place}.py", f"{place.rpartition('.')[0]}.py")
    return bool(re.search(r"\.py\b", place)) or any(Path(file).is_file() for file in files)


def open_head(name: str, beside: ModelSource, precision: str) -> TrainedHead:
    """The model `name`, fetched as `beside` is. Its weights are not read yet."""
    source = beside.another(name)
    if not Path(name).is_dir():
        _check_is_on_hub(source)
    try:
        return TrainedHead(source, precision)
    except console.UserError as error:
        raise console.UserError(f"--reward_funcs: {error}".replace("--model ", "")) from error


def _check_is_on_hub(source: ModelSource) -> None:
    """Explain a name that leads nowhere. More often than not, it is a mistyped folder."""
    name = source.name
    if not _HUB_NAME.fullmatch(name):
        raise console.UserError(f"--reward_funcs {name}: there is no such folder.")
    cause = ""
    try:
        if any(model_files.find_file(source, name, file) for file in _CONFIG_FILES):
            return
    except console.UserError as error:
        cause = f"\n{error}"
    raise console.UserError(
        f"--reward_funcs {name} is no folder here, and the Hub gives no model of that name. "
        f"A function is FILE.py:FUNCTION.{cause}"
    )


class RewardModel:
    """Rewards a completion with the model's one output, or with the probability of `label`."""

    def __init__(self, head: TrainedHead, label: str | None) -> None:
        self.head = head
        self.label = label
        self._check_label()
        self.date: str | None = None  # the day that its template prints, if that is not today

    @functools.cached_property
    def _encoder(self) -> TextEncoder:
        # A reply is at the end. If that were cut off, a policy could write anything there.
        tokenizer = copy.deepcopy(self.head.tokenizer)
        tokenizer.truncation_side = "left"
        return TextEncoder(tokenizer, configs.position_limit(self.head.config), date=self.date)

    def _check_label(self) -> None:
        labels, name = self.head.labels, self.head.source.name
        known = ", ".join(labels.names)[:300]
        if self.label is None:
            if labels.outputs > 1:
                raise console.UserError(
                    f"--reward_funcs {name} has {labels.outputs} outputs: {known}. "
                    f"Name the one whose probability is the reward, as {name}:{labels.names[-1]}"
                )
        elif not labels.has_classes:
            raise console.UserError(
                f"--reward_funcs {name} gives one number, and has no labels. Drop :{self.label}"
            )
        elif self.label not in labels.names:
            raise console.UserError(
                f"--reward_funcs {name} has no label {self.label!r}, only {known}."
                f"{console.nearest(self.label, labels.names)}"
            )

    def check(self, prompt: Prompt, messages: Sequence[Message]) -> None:
        """Refuse images, which are marks in a message's text, or parts of it in a saved line."""
        contents = [message.get("content") or "" for message in messages]
        if any(not isinstance(one, str) or IMAGE_MARK.search(one) for one in contents):
            raise console.UserError(
                f"{prompt.where or 'The prompt'} has an image, which the reward model "
                f"{self.head.source.name} can't see. Judge it with a FILE.py:FUNCTION."
            )

    def rewards(self, completions: Sequence[Completion]) -> list[float]:
        """One number for each completion. The prompt of several is computed once."""
        examples = self._encoder.encode([self.render(one) for one in completions])
        if any(example.is_cut for example in examples):
            notice_once(
                f"the reward model {self.head.source.name} takes {self._encoder.max_length:,} "
                "tokens. Of a longer prompt and completion, it reads only the end."
            )
        logits = self.head.logits(examples)
        if self.label is None:
            return logits[:, 0].tolist()
        return self.head.scores(logits)[:, self.head.labels.names.index(self.label)].tolist()

    def render(self, completion: Completion) -> Input:
        """The text that the model reads, under its own template."""
        try:
            return self._rendered(completion, completion.reply.text)
        except BadRecord as bad:
            raise console.UserError(
                f"The reward model {self.head.source.name} can't read "
                f"{completion.prompt.where or 'the prompt'} with its completion: {bad}."
            ) from None

    def _rendered(self, completion: Completion, text: str) -> Input:
        try:
            return self._encoder.render(self._item(completion, text))
        except BadRecord:
            if text:
                raise
        # A policy may write nothing at any step, and Mistral's templates refuse an empty reply.
        return self._rendered(completion, " ")

    def _item(self, completion: Completion, text: str) -> Text | Chat:
        """The prompt and its reply, in the form of the records that the model learned from."""
        prompt = completion.prompt
        asked = completion.opening or prompt.messages
        self.check(prompt, [*asked, *completion.earlier])
        if "text_pair_column" in self.head.saved_columns:
            return Text(prompt.text, pair=text)
        if self._encoder.knows_only_texts or not (asked or self.head.saved_format):
            return Text(prompt.text + text)

        asked = asked or [{"role": "user", "content": prompt.text}]
        turns = [*map(_as_written, completion.earlier), {"role": "assistant", "content": text}]
        is_of_strings = len(asked) == len(turns) == 1 and not completion.is_conversational
        chat = Chat([unweighted(message) for message in asked], raw=is_of_strings)
        begun_replies.add_completion(chat, turns, need_reply=True)
        chat.messages = [unweighted(message) for message in chat.messages]
        return chat


def _as_written(turn: Message) -> Message:
    """A reply's content has its calls already, as the policy wrote them."""
    return {key: value for key, value in turn.items() if key != "tool_calls"}
