"""Find the columns that belong to a guessed prompt: its context, its input and its choices.

A reply that was trained without them would teach the model to make things up.
"""

import re
import string

from packtrain.data.records import BadRecord, Cell, Fields, Json, as_text, is_null, parse_cell

_CONTEXTS = ("context", "contexts", "passage", "passages", "paragraph", "story")
_QUESTIONS = ("question", "query")
_CHOICES = ("choices", "options", "answer_choices")
_LETTERS = string.ascii_uppercase
_MAY_BE_CHANCE = 40  # characters; a shorter text may be in a question without being its source
_REMEDY = "Write the choices into the prompt, or name the columns to read with --prompt_column"


def context_columns(fields: Fields, names: list[str]) -> list[str]:
    """The columns that go before the prompt, which is in the columns `names`."""
    # Alpaca's context stands for its input, if it has none.
    taken = [*names, *input_columns(fields, names)]
    candidates = [*_CONTEXTS, *_QUESTIONS] if names == ["input"] else list(_CONTEXTS)
    if names[-1] not in _QUESTIONS:  # beside a prompt, a story is what was asked for
        candidates.remove("story")
    if not fields.outer:  # this spares most records the search
        candidates = [name for name in candidates if name in fields.values]
    return [name for name in candidates if name not in taken and _adds_to(fields, names, name)]


def input_columns(fields: Fields, names: list[str]) -> list[str]:
    """The columns that go after the prompt, as Alpaca's input does."""
    if names != ["instruction"]:
        return ["input"] if "input" not in names and _adds_to(fields, names, "input") else []
    own = fields.first("input", "context")
    questions = [name for name in _QUESTIONS if _adds_to(fields, names, name)]
    return [own, *questions] if own else questions


def _adds_to(fields: Fields, names: list[str], name: str) -> bool:
    """Whether the column `name` has text that the prompt lacks."""
    # SQuAD keeps one context for all the questions that are nested beside it.
    owner = fields.holder(name) if name in _CONTEXTS else fields
    if not owner.first(name):
        return False
    value = owner.values[name]
    if isinstance(value, list):  # Ollama's context is a list of token ids
        return bool(value) and all(isinstance(item, str | dict) for item in value)
    if isinstance(value, str) and _has_already(fields, names, [value]):
        owner.get(name)
        return False
    return bool(value) if isinstance(value, str | dict) else name == "input"


def _has_already(fields: Fields, names: list[str], texts: list[str]) -> bool:
    """Whether the prompt was formatted from these texts."""
    prompt = str(fields.values.get(names[-1]))
    if not all(text.strip() in prompt for text in texts):
        return False
    return names == ["prompt"] or texts == [prompt] or sum(map(len, texts)) > _MAY_BE_CHANCE


def choices_text(fields: Fields, names: list[str], answers: list[Json]) -> str:
    """A multiple-choice question's choices, a line each after its letter. Others have none."""
    name = fields.first(*_CHOICES)
    value = _parsed(fields.values[name]) if name else _lettered_columns(fields, answers)
    if value in ("", [], {}) or _is_api_response(value):
        return ""
    if isinstance(value, str):
        fields.get(*_CHOICES)
        return "" if _has_already(fields, names, [value]) else value

    choices = _by_label(value)
    if choices is None:
        if name == "options" and isinstance(value, dict):
            return ""  # a request's settings
        raise BadRecord(f"{name!r} is not a list of texts. {_REMEDY}")
    fields.get(*_CHOICES)
    if _has_already(fields, names, list(choices.values())):
        return ""
    if isinstance(fields.values.get(names[-1]), list):
        raise BadRecord(f"it has several questions, and one list of choices. {_REMEDY}")

    places = {str(place) for place in range(len(choices) + 1)} - choices.keys()
    for answer in answers:
        is_a_choice = type(answer) is str and answer in choices.values()  # a table's cell is no str
        if str(answer) in places and not is_a_choice:
            raise BadRecord(
                f"its answer, {answer}, may count its choices from 0 or from 1. Save the answer "
                "as a letter, or name the columns to read with --prompt_column"
            )
    if all(text.lstrip("(")[:2] in (f"{label}.", f"{label})") for label, text in choices.items()):
        return "\n".join(choices.values())
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def _is_api_response(choices: Json) -> bool:
    first = choices[0] if isinstance(choices, list) else None
    return isinstance(first, dict) and "index" in first


def _parsed(value: Json) -> Json:
    """The list or object that a table's cell prints. Any other value stays as it is."""
    if not isinstance(value, Cell):
        return value
    try:
        return parse_cell(value)
    except BadRecord:
        return value


def _lettered_columns(fields: Fields, answers: list[Json]) -> dict[str, Json]:
    """The choices of a table that has a column for each: A, B, C and perhaps more."""
    if not fields.values.keys() >= {"a", "b", "c"}:
        return {}
    are_numbers = all(re.fullmatch(r"-?[\d.]+", str(fields.values[name])) for name in "abc")
    if are_numbers and not any(str(answer).isalpha() for answer in answers):
        return {}  # a formula's variables
    choices = {}
    for letter in _LETTERS:
        if letter.lower() not in fields.values:
            break
        choice = fields.get(letter.lower())
        if not is_null(choice) and choice != "":
            choices[letter] = choice
    return choices


def _by_label(value: Json) -> dict[str, str] | None:
    """Each choice under its label, or None if the value does not list choices."""
    labels: Json = list(_LETTERS)
    texts = value
    if isinstance(value, dict) and value.keys() == {"label", "text"}:  # ARC's
        labels = value["label"]
        texts = value["text"]
    elif isinstance(value, dict) and all(len(label) == 1 for label in value):
        labels = list(value)
        texts = list(value.values())
    if not (isinstance(labels, list) and isinstance(texts, list) and len(texts) <= len(labels)):
        return None
    if not all(isinstance(text, str | int | float) for text in texts):
        return None
    pairs = zip(labels, texts, strict=False)
    return {str(label): as_text(text, "a choice") for label, text in pairs}
