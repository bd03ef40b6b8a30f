"""What a reward function is given and may return, if it was written for TRL or for verl."""

import collections
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast, overload

import transformers

from packtrain import console
from packtrain.data.chat_formats import Message, is_message, with_image_parts
from packtrain.data.image_files import ImageFile
from packtrain.data.prompts import Prompt
from packtrain.data.reply_parser import ParsedReply

if TYPE_CHECKING:
    import PIL.Image

Row = dict[str, object]


@dataclass
class Completion:
    """What is rewarded."""

    prompt: Prompt
    reply: ParsedReply
    ids: list[int]
    earlier: list[Message]  # the turns between the prompt and the reply
    opening: list[Message] | None = (
        None  # the first call's messages, where they are not the prompt's
    )
    environment: object = None  # the instance that its episode was played with

    @property
    def is_conversational(self) -> bool:
        """Whether its record is one of messages, and not one of strings."""
        has_no_prompt = self.opening and not self.prompt.text  # its episode wrote all of it
        return bool(has_no_prompt or any(map(_is_conversation, self.prompt.columns.values())))


@dataclass
class Verdict:
    """What one call of a function said of its completions, in plain Python values."""

    rewards: list[float | None]
    columns: dict[str, list[object]] = field(default_factory=dict)  # a value for each completion
    logged: dict[str, float] = field(default_factory=dict)


def is_for_verl(func: Callable) -> bool:
    return "solution_str" in inspect.signature(func).parameters


def taken_by(func: Callable, keywords: Mapping[str, object]) -> dict[str, object]:
    """Those of the keywords that the function takes."""
    parameters = inspect.signature(func).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in keywords.items() if takes_any or name in parameters}


# ---------------------------------------------------------------- verl: a call for each completion


def verl_keywords(completion: Completion) -> dict[str, object]:
    columns = completion.prompt.columns
    reward_model = columns.get("reward_model")
    if isinstance(reward_model, dict):
        ground_truth = reward_model.get("ground_truth")
    else:
        ground_truth = next(iter(completion.prompt.references), None)
    return {
        "data_source": columns.get("data_source"),
        "solution_str": completion.reply.text,
        "ground_truth": ground_truth,
        "extra_info": columns.get("extra_info") or {},
    }


def read_verl(returned: object) -> Verdict:
    """Read a number, or a dict with "score"."""
    details = dict(returned) if isinstance(returned, Mapping) else {"score": returned}
    if "score" not in details:
        raise console.UserError(f'its dict must have a "score", and has {list(details)}.')
    rewards = _as_rewards([details.pop("score")], count=1)
    return Verdict(rewards, {str(key): [_plain(value)] for key, value in details.items()})


def joined(verdicts: Sequence[Verdict]) -> Verdict:
    """One verdict from one on each completion. A key that a completion lacks is None there."""
    keys = dict.fromkeys(key for verdict in verdicts for key in verdict.columns)
    columns = {key: [verdict.columns.get(key, [None])[0] for verdict in verdicts] for key in keys}
    return Verdict([verdict.rewards[0] for verdict in verdicts], columns)


# ---------------------------------------------------------------- TRL: one call for all


class TrlCall:
    """One call, with a list for each column. It returns a list of numbers, and may log more."""

    def __init__(self, rows: Sequence[Row], step: int, steps: int) -> None:
        self._count = len(rows)
        self._columns: dict[str, list[object]] = collections.defaultdict(list)
        self._metrics: dict[str, list[float]] = collections.defaultdict(list)
        self.keywords: Row = {name: [row[name] for row in rows] for name in rows[0]}
        self.keywords["log_extra"] = self._log_extra
        self.keywords["log_metric"] = self._log_metric
        # Naming this class imports peft, which takes a third of a second.
        self.keywords["trainer_state"] = transformers.TrainerState(
            global_step=step, max_steps=steps
        )

    def _log_extra(self, column: str, values: Iterable[object]) -> None:
        self._columns[str(column)] += [_plain(value) for value in values]

    def _log_metric(self, name: str, value: float) -> None:
        try:
            number = float(value)
        except (TypeError, ValueError) as error:
            raise console.UserError(
                f"log_metric({name!r}) takes a number, and got {repr(value)[:100]}."
            ) from error
        self._metrics[str(name)].append(number)

    def read(self, returned: object) -> Verdict:
        """As in TRL, a column may be logged in parts, and a metric is the mean of its values."""
        rewards = _as_rewards(returned, self._count)
        for name, column in self._columns.items():
            if len(column) != self._count:
                raise console.UserError(
                    f"log_extra({name!r}) takes a value for each of the {self._count} "
                    f"completions, and got {len(column)}."
                )
        logged = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        return Verdict(rewards, dict(self._columns), logged)


def trl_rows(completions: Sequence[Completion], func: Callable) -> list[Row]:
    """A row for each completion. A column that its record lacks, and another has, is None.

    But `images` is an empty list where there are none.
    """
    rows = [_trl_row(completion) for completion in completions]
    blank: Row = dict.fromkeys(name for row in rows for name in row)
    has_pictures = any(isinstance(row.get("images"), Pictures) for row in rows)
    if has_pictures or "images" in inspect.signature(func).parameters:
        blank["images"] = []
    return [blank | row for row in rows]


def _trl_row(completion: Completion) -> Row:
    """One completion's columns. A record of messages gives messages, and one of strings strings."""
    prompt = completion.prompt
    row: Row = {"references": prompt.references, **prompt.columns, "completion_ids": completion.ids}
    if completion.environment is not None:
        row["environments"] = completion.environment
    if pictures := Pictures(prompt):
        row["images"] = pictures
    own_prompt = row.pop("prompt", None)
    row.pop("completion", None)
    if not completion.is_conversational:
        return row | {"prompts": prompt.text, "completions": completion.reply.text}

    reply: dict[str, object] = {"role": "assistant", "content": completion.reply.text}
    calls = completion.reply.calls
    if calls:
        reply["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    messages = own_prompt if isinstance(own_prompt, list) else prompt.messages
    turns = [*completion.earlier, reply]
    asked = completion.opening or messages
    if pictures and asked is not own_prompt:
        asked = list(map(with_image_parts, asked))
    return row | {"prompts": asked, "completions": turns}


class Pictures(Sequence["PIL.Image.Image"]):
    """A prompt's images. Each is decoded when it is read, since most functions never look."""

    def __init__(self, prompt: Prompt) -> None:
        self._sources: list[object] = [file for image in prompt.images for file in image.files]
        for message in prompt.messages:  # a line that generate.py wrote refers to them in parts
            content = message.get("content") if isinstance(message, dict) else None
            for part in content if isinstance(content, list) else []:
                if isinstance(part, dict) and "image" in part:
                    self._sources.append(part["image"])

    def __len__(self) -> int:
        return len(self._sources)

    @overload
    def __getitem__(self, index: int) -> "PIL.Image.Image": ...

    @overload
    def __getitem__(self, index: slice) -> "list[PIL.Image.Image]": ...

    def __getitem__(self, index: int | slice) -> "PIL.Image.Image | list[PIL.Image.Image]":
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        return ImageFile.from_value(self._sources[index]).open()


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and is_message(value[0])


# ---------------------------------------------------------------- what comes back


def _as_rewards(returned: object, count: int) -> list[float | None]:
    """What a function returned, checked to be a finite number or None for each completion."""
    values = console.listed(returned)
    with_numbers = f"it must give {count} finite numbers or None, and gave"
    try:
        rewards = [None if value is None else float(cast(float, value)) for value in values]
    except (TypeError, ValueError) as error:
        raise console.UserError(f"{with_numbers} {str(values)[:100]}.") from error
    if len(rewards) != count:
        raise console.UserError(f"{with_numbers} {len(rewards):,}.")
    for reward in rewards:
        if reward is not None and not math.isfinite(reward):
            raise console.UserError(f"{with_numbers} {reward}.")
    return rewards


def _plain(value: object) -> object:
    """A copy that strict JSON can hold. A number that is not finite is None, and an object text."""
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and scalars
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = map(_plain, value)
        return tuple(items) if isinstance(value, tuple) else list(items)
    return str(value)
