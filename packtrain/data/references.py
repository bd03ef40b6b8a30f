"""Find the right answers that a record states, which a prompt's replies are scored against."""

from collections.abc import Sequence

from packtrain.data.items import Chat, Item, Text
from packtrain.data.records import Fields, Json, is_null
from packtrain.flags.data import RecordArguments

# The first with a value decides. `solution` is last, since beside an answer it is the working.
_GROUND_TRUTHS = (
    "reward_model",  # verl's, which holds a ground_truth
    "ground_truth",
    "final_answer",
    "expected_answer",
    "correct_answer",
    "reference_answer",
    "answer",
    "solution",
)


def read_references(fields: Fields, items: Sequence[Item], args: RecordArguments) -> None:
    """Give each item the record's ground truth, unless the user named the column of replies."""
    if args.response_column or args.target_lang:
        return
    prompts = [item for item in items if isinstance(item, Chat | Text)]
    if args.old_reading:
        for prompt in prompts:
            prompt.references = _old_references(fields, prompt)
        return

    name = _ground_truth_column(fields)
    if not name or not prompts:
        return
    value = _stated(fields, name)
    if name in fields.read and not isinstance(value, list):
        return  # it is the reply, whose markup only a template can take off
    fields.get(name)

    references = as_references(value)
    one_each = len(references) == len(prompts) and not share_a_prompt(items)
    for index, prompt in enumerate(prompts):
        if one_each:
            prompt.references = [references[index]]
        elif len(prompts) == 1 or share_a_prompt(items):
            prompt.references = references


def answers_beside_reply(fields: Fields, args: RecordArguments) -> list[str]:
    """The ground truth of a record that was read for training, if that is not its reply."""
    name = _ground_truth_column(fields)
    if not name or name in fields.read or args.response_column or args.old_reading:
        return []
    return [] if name == "solution" else as_references(_stated(fields, name))


def _ground_truth_column(fields: Fields) -> str | None:
    present = (name for name in _GROUND_TRUTHS if name in fields.values)
    return next((name for name in present if as_references(_stated(fields, name))), None)


def as_references(value: Json) -> list[str]:
    """The texts and numbers in a value or a list. A blank one is no answer."""
    return [text for text in _scalars(value) if text.strip()]


def share_a_prompt(items: Sequence[Item]) -> bool:
    """Whether the first two items are replies to the same prompt."""
    prompts = [item.messages[:-1] for item in items[:2] if isinstance(item, Chat)]
    return len(prompts) == 2 and prompts[0] == prompts[1]


def _stated(fields: Fields, name: str) -> Json:
    """A column's ground truth. This does not mark the column read."""
    value = fields.values.get(name)
    if name == "reward_model":
        return value.get("ground_truth") if isinstance(value, dict) else None
    return value


def _scalars(value: Json) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [str(one) for one in values if isinstance(one, str | int | float) and not is_null(one)]


def _old_references(fields: Fields, prompt: Chat | Text) -> list[str]:
    """Version 0.1.0 preferred a reply to a ground truth, and a solution to an answer."""
    if (
        isinstance(prompt, Chat)
        and prompt.messages[1:]
        and prompt.messages[-1]["role"] == "assistant"
    ):
        return []
    is_verl = isinstance(fields.values.get("reward_model"), dict)
    owner = fields.inside("reward_model") if is_verl else fields
    return _scalars(owner.get("ground_truth", "solution", "answer"))
