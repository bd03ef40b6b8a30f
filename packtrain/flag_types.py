"""The types and defaults of a dataclass's flags, and the conversion of values to those types."""

import contextlib
import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from packtrain import other_trainers
from packtrain.console import UserError, listed, nearest

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Hint: TypeAlias = Any  # an annotation, such as `list[str] | None`: Python has no type for these

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

# Resolving annotations would otherwise take half of parsing's time.
_type_hints: Callable[[type], dict[str, Hint]] = functools.cache(typing.get_type_hints)


# ---------------------------------------------------------------- what a dataclass declares


def hints(cls: type["DataclassInstance"]) -> dict[str, Hint]:
    """The type of each flag, by name. A field with `init=False` is derived, and is no flag."""
    try:
        resolved = _type_hints(cls)
    except NameError:  # a fork names a type that only the type checker imports
        resolved = {}
    flags = [field for field in dataclasses.fields(cls) if field.init]
    return {field.name: resolved.get(field.name, field.type) for field in flags}


def default(cls: type["DataclassInstance"], name: str) -> object:
    """The default value of the flag with this name."""
    field = cls.__dataclass_fields__[name]
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def is_union(hint: Hint) -> bool:
    """Whether the type is a union. For a flag, that means that None is one of its values."""
    return typing.get_origin(hint) in (typing.Union, types.UnionType)


def main_type(hint: Hint) -> Hint:
    """The first member of a union other than None, or else the type itself."""
    if is_union(hint):
        return next(kind for kind in typing.get_args(hint) if kind is not type(None))
    return hint


def choices(kind: Hint) -> dict[str, object]:
    """The values of a Literal, by their text on the command line. Other types have none."""
    if typing.get_origin(kind) is not Literal:
        return {}
    return {str(choice): choice for choice in typing.get_args(kind)}


def _is_known(hint: Hint) -> bool:
    """Whether the command line knows this type."""
    if is_union(hint) and len(set(typing.get_args(hint)) - {type(None)}) > 1:
        return False
    kind = main_type(hint)
    if typing.get_origin(kind) is list:
        return any(_is_known(item_type) for item_type in typing.get_args(kind))
    return kind in (str, int, float, bool) or bool(choices(kind))


# ---------------------------------------------------------------- converting values


def convert_fields(args: "DataclassInstance") -> None:
    """Give each flag of a new dataclass its declared type, or raise a UserError."""
    for name, hint in hints(type(args)).items():
        if not _is_known(hint):
            continue  # a fork's field of any other type is left as it is given
        value = getattr(args, name)
        default_value = default(type(args), name)
        if value is default_value or (type(value) is list and value == default_value):
            continue  # a default need not fit its type, as in `limit: int = None`
        if value is None and not default_value and not is_union(hint):
            value = default_value  # None stands for "", [] or False
        setattr(args, name, convert(name, value, hint, f"--{name}"))


def convert(name: str, value: object, hint: Hint, where: str) -> object:
    """Convert a flag's text, a config's value or a Python value to the type of the flag `name`.

    A value may also be spelled as other trainers do. An error's message begins with `where`.
    """
    try:
        return _as_type(value, hint, where)
    except UserError:
        return _as_type(other_trainers.our_spelling(name, value), hint, where)


def _as_type(value: object, hint: Hint, where: str) -> object:
    if is_union(hint):
        is_switch = type(value) is bool and bool in typing.get_args(hint)
        if value is None or callable(value) or is_switch:
            return value
    kind = main_type(hint)
    if typing.get_origin(kind) is list:
        item_type = typing.get_args(kind)[0]
        return [_as_type(item, item_type, where) for item in listed(value)]

    value = _single_value(value, kind, where)
    if kind is str:
        return value
    if choices(kind):
        return _as_choice(str(value), choices(kind), where)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if kind is float and not math.isnan(value):  # from Python, infinity can mean no limit
            return float(value)
        if kind is int and value % 1 == 0:  # such as 1e4
            return math.floor(value)
    return _from_text(str(value), kind, where)


def _single_value(value: object, kind: Hint, where: str) -> object:
    """Turn a path or a numpy scalar into a plain value, and refuse what is not one value."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if kind is str and not isinstance(value, str):
        raise UserError(
            f"{where} takes a string or a Path, not {type(value).__name__}. "
            f"It takes one value, not {value!r}."
        )
    if value is None or isinstance(value, list | dict):
        raise UserError(f"{where} takes one value, not {value!r}.")
    return value


def _as_choice(text: str, allowed: dict[str, object], where: str) -> object:
    if text not in allowed:
        suggestion = nearest(text, allowed)
        raise UserError(f"{where} takes one of {', '.join(allowed)}, not {text!r}.{suggestion}")
    return allowed[text]


def _from_text(text: str, kind: Hint, where: str) -> object:
    """Read a boolean, a number, or a fork's own type whose constructor takes text."""
    with contextlib.suppress(KeyError, ValueError):
        if kind is bool:
            return _BOOLEANS[text.lower()]
        value = kind(text)
        if kind is not float or math.isfinite(value):
            return value
    wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a finite number")
    raise UserError(f"{where} takes {wanted}, not {text!r}.")
