"""Splits a command line into flags and their text, and writes --help from a dataclass's source."""

import argparse
import inspect
import re
import sys
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from packtrain import __version__, flag_types
from packtrain.console import UserError, listed

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# Second names that argparse itself knows, so that one command can mix them with the first.
_SPELLINGS = {"model": ["model_name_or_path"], "data": ["data_path"]}


def split(
    cls: type["DataclassInstance"], argv: Sequence[str]
) -> tuple[dict[str, object], str | None, list[str]]:
    """Return the given flags with their text, the file of --config, and the mistakes found.

    Flags that `cls` lacks are returned too, since they may be another trainer's.
    """
    words = [_with_underscores(str(word)) for word in argv]
    parser = _build_parser(cls, with_help="-h" in words or "--help" in words)
    try:
        parsed, leftovers = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}. See --help.") from None
    flags = vars(parsed)
    config = flags.pop("config", None)
    unknown_flags, problems = _group_leftovers(leftovers)
    return flags | unknown_flags, config, problems


def _with_underscores(word: str) -> str:
    """Turn --a-b into --a_b. A value, after "=" or on its own, stays as the user wrote it."""
    return re.sub(r"(?<=^--)[\w-]+(?==|$)", lambda name: name[0].replace("-", "_"), word)


def _group_leftovers(words: list[str]) -> tuple[dict[str, object], list[str]]:
    """Group the words that argparse did not know into flags. A word before any is a mistake."""
    values_of: dict[str, list[str]] = {}
    problems = []
    name = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            values_of.setdefault(name, [])
            if equals:
                values_of[name].append(value)
        elif name is not None:
            values_of[name].append(word)
        else:
            problems.append(f"Unknown argument {word}. See --help.")

    flags: dict[str, object] = {}
    for name, values in values_of.items():
        if not values:
            flags[name] = "true"  # a switch
        elif len(values) == 1:
            flags[name] = values[0]
        else:
            flags[name] = values
    return flags, problems


def _build_parser(cls: type["DataclassInstance"], with_help: bool) -> argparse.ArgumentParser:
    """A parser that keeps values as text. Its help has a section for each class of flags."""
    script = sys.modules.get(cls.__module__)
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--config FILE] [--flag VALUE ...]",
        description=script.__doc__ if script else None,
        formatter_class=_help_formatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # an abbreviation would break when a later release adds a flag
        add_help=False,  # it would come before the script's own flags
        exit_on_error=False,
    )
    # Only for the help, since finding a class's comments parses its whole file.
    comment_of = comments(cls) if with_help else {}

    # The script's own class comes first, and takes the flags that it declares again.
    remaining = flag_types.hints(cls)
    for owner in cls.__mro__:
        group = parser.add_argument_group(section_title(owner))
        for name in inspect.get_annotations(owner):
            if name in remaining:
                default = flag_types.default(cls, name)
                _add_flag(group, name, remaining.pop(name), default, comment_of.get(name, ""))

    group = parser.add_argument_group("Every script")
    group.add_argument(
        "--config", metavar="FILE", help="YAML or JSON defaults, which flags override"
    )
    group.add_argument("-h", "--help", action="help", help="print this page")
    if "version" not in cls.__dataclass_fields__:
        version = f"packtrain {__version__}"
        group.add_argument("--version", action="version", version=version, help="print the version")
    return parser


def _add_flag(
    group: argparse._ArgumentGroup, name: str, hint: flag_types.Hint, default: object, comment: str
) -> None:
    kind = flag_types.main_type(hint)
    options: dict[str, Any] = {}
    if typing.get_origin(kind) is list:
        kind = typing.get_args(kind)[0]
        options = {"nargs": "+", "action": "extend"}
    elif kind is bool:
        options = {"nargs": "?", "const": "true"}
    group.add_argument(
        *[f"--{spelling}" for spelling in (name, *_SPELLINGS.get(name, []))],
        dest=name,
        metavar=metavar(kind, default),
        help=_help_text(comment, kind, default),
        **options,
    )


# ---------------------------------------------------------------- the help


def _help_formatter(prog: str) -> argparse.HelpFormatter:
    return argparse.RawDescriptionHelpFormatter(prog, max_help_position=38)


def section_title(owner: type) -> str:
    """The first line of the class's docstring."""
    title = (owner.__doc__ or "").split("\n")[0].rstrip(".")
    if title.startswith(f"{owner.__name__}("):  # a dataclass without a docstring has its signature
        return "Flags"
    return title


def metavar(kind: flag_types.Hint, default: object) -> str:
    """What stands for the flag's value in the help."""
    if kind is bool:
        # A `bool | None` that is left out is neither true nor false.
        return "true|false" if default is None else "false"
    return {int: "N", float: "X"}.get(kind, "TEXT")


def _help_text(comment: str, kind: flag_types.Hint, default: object) -> str:
    """The field's comment, followed by its choices and its default."""
    text = comment
    choices = flag_types.choices(kind)
    if choices:
        text += f" [{' | '.join(choices)}]"
    if shown_default := default_text(default):
        text += f" (default: {shown_default})"
    return text.replace("%", "%%")  # argparse formats it with %


def default_text(default: object) -> str:
    """A default as it would be typed. It is empty for one that is off, empty or unset."""
    if default is True:
        return "true"
    if default is None or default is False or default in ("", []):
        return ""
    return " ".join(map(str, listed(default)))


def comments(cls: type) -> dict[str, str]:
    """Each flag's comment. One that is declared again without a comment inherits its base's."""
    comment_of: dict[str, str] = {}
    for owner in reversed(cls.__mro__):
        comment_of |= _field_comments(owner)
    return comment_of


def _field_comments(owner: type) -> dict[str, str]:
    """The comment of each field that this class declares: at the end of its line, or above it."""
    try:
        lines = inspect.getsource(owner).splitlines()
    except (OSError, TypeError):  # a class typed at a prompt has no source
        return {}
    comment_of = {}
    above: list[str] = []
    for line in lines:
        if line.startswith("    # "):
            above.append(line.removeprefix("    # "))
            continue
        declaration = re.match(r"    (\w+): ", line)
        if declaration:
            trailing = line.partition("  # type: ignore")[0].partition("  # ")[2]
            comment_of[declaration[1]] = trailing or " ".join(above)
        above = []
    return {name: comment for name, comment in comment_of.items() if comment}
