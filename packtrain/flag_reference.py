"""Write the reference of every script's flags, from their dataclasses.

packtrain flag_reference --output_file docs/flags.md
"""

import importlib
import inspect
import re
import tempfile
import textwrap
import typing
from dataclasses import dataclass
from pathlib import Path

from packtrain import cli, console, flag_parser, flag_types
from packtrain.flags.data import DataArguments
from packtrain.flags.run import ModelArguments
from packtrain.flags.training import TrainingArguments


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """The reference of flags."""

    # write the page here, as Markdown (default: print it)
    output_file: str | None = None


SCRIPTS = (
    "train", "train_dpo", "train_grpo", "train_distill", "train_classifier", "train_masked",
    "train_diffusion", "generate", "serve", "export", "pack_data",
)  # fmt: skip

_TITLE = "# Flags"
_INTRODUCTION = """\
This page lists every flag of every script. A script's section has its own flags, and links to the
groups of flags that it shares with other scripts. `python train.py --help` prints the same for one
script.

- A switch is turned on by its name alone, as in `--use_lora`, and off with `--use_lora false`.
- A flag that takes a list is shown with `...`. Put spaces between its values.
- `--config FILE` reads flags from YAML or JSON, and the command line overrides them.
- A flag that would do nothing beside the other flags is refused, with a message that says why.

`make docs` writes this page from the comments in the source, so make any change there."""
_COLUMNS = 140

Flags = type[cli.Arguments]


@dataclass(frozen=True)
class Flag:
    """A flag as one class declares it, in the words of --help."""

    name: str
    value: str  # what follows the flag on the command line, such as "N"
    choices: tuple[str, ...]
    default: str
    help: str


# ---------------------------------------------------------------- reading the dataclasses


def flags_of(script: str) -> Flags:
    """The dataclass of a script's flags."""
    return importlib.import_module(f"packtrain.{script}").Args


def declared(cls: Flags) -> list[Flag]:
    """The flags that this class declares, without those that it only inherits."""
    hints = flag_types.hints(cls)
    comments = flag_parser.comments(cls)
    flags = []
    for name in inspect.get_annotations(cls):
        if name in hints:
            default = flag_types.default(cls, name)
            flags.append(_describe(name, hints[name], default, comments.get(name, "")))
    return flags


def _describe(name: str, hint: flag_types.Hint, default: object, comment: str) -> Flag:
    kind = _item_type(hint)
    choices = tuple(flag_types.choices(kind))
    value = "" if kind is bool or choices else flag_parser.metavar(kind, default)
    if _is_list(hint):
        value = f"{value} ...".strip()

    # A default that depends on other things ends the comment, in words.
    help_text, _, in_words = comment.partition("(default: ")
    default_text = in_words.removesuffix(")") or flag_parser.default_text(default)
    if default is False:
        default_text = "false"
    return Flag(name, value, choices, default_text, help_text.strip())


def _is_list(hint: flag_types.Hint) -> bool:
    return typing.get_origin(flag_types.main_type(hint)) is list


def _item_type(hint: flag_types.Hint) -> flag_types.Hint:
    """The type of one of the flag's values."""
    kind = flag_types.main_type(hint)
    return typing.get_args(kind)[0] if _is_list(hint) else kind


def _groups(cls: Flags) -> list[Flags]:
    """The shared groups of flags that a script inherits, the most basic first."""
    bases = reversed(cls.__mro__[1:])
    return [base for base in bases if issubclass(base, cli.Arguments) and declared(base)]


def refused(cls: Flags) -> list[str]:
    """The inherited flags that this script refuses, as far as trying each one alone can tell.

    A script's checks are code, so each flag is given a value that the shared class accepts.
    """
    bases = (TrainingArguments, DataArguments, ModelArguments)
    base = next(base for base in bases if issubclass(cls, base))
    own_hints = flag_types.hints(cls)
    names = []
    for name, hint in flag_types.hints(base).items():
        if name not in own_hints:  # the script derives it
            names.append(name)
            continue
        values = _other_values(hint, flag_types.default(cls, name))
        objections = [
            _objection(cls, name, value) for value in values if not _objection(base, name, value)
        ]
        only_needs_another = any(text.startswith(f"--{name} needs") for text in objections)
        if objections and all(objections) and not only_needs_another:
            names.append(name)
    return names


def _other_values(hint: flag_types.Hint, default: object) -> list[object]:
    """Plausible values for a flag, other than its default."""
    kind = _item_type(hint)
    # "rouge" can name a metric or a column, and "." a folder.
    by_type: dict[object, list[object]] = {bool: [True, False], int: [3], float: [0.25]}
    values = [*flag_types.choices(kind).values()] or by_type.get(kind, ["rouge", "."])
    return [value for value in values if value != default]


def _objection(cls: Flags, name: str, value: object) -> str:
    """The message with which the class refuses this one flag, or "" if it takes it."""
    if name == "output_dir":  # export.py's answer depends on what is in the current folder
        return ""
    with tempfile.TemporaryDirectory() as empty_folder:
        required = {"model": "M", "data": "D", "teacher": "T", "reward_funcs": "f1"}
        required["output_dir"] = empty_folder
        given: dict[str, typing.Any] = {
            flag: text for flag, text in required.items() if flag in cls.__dataclass_fields__
        }
        given[name] = value
        try:
            cls(**given)
        except console.UserError as error:
            return str(error)
    return ""


# ---------------------------------------------------------------- writing the page


def page() -> str:
    """The whole reference, as Markdown."""
    classes = {f"{script}.py": flags_of(script) for script in SCRIPTS}
    users_of: dict[Flags, list[str]] = {}
    for file, cls in classes.items():
        for group in _groups(cls):
            users_of.setdefault(group, []).append(file)

    paragraphs = [_TITLE, _INTRODUCTION]
    paragraphs.append(_sentence("The scripts are", [_link(file) for file in classes]))
    for file, cls in classes.items():
        paragraphs += _script_section(file, cls, list(users_of))
    paragraphs.append("## Shared groups")
    for group, files in users_of.items():
        paragraphs.append(f"### {flag_parser.section_title(group)}")
        paragraphs.append(_sentence("These flags are for", [_link(file) for file in files]))
        paragraphs.append(_table(declared(group)))
    return "\n\n".join(paragraphs) + "\n"


def _script_section(file: str, cls: Flags, all_groups: list[Flags]) -> list[str]:
    groups = [group for group in all_groups if issubclass(cls, group)]
    inherited = {flag.name: flag for group in groups for flag in declared(group)}
    own = [flag for flag in declared(cls) if flag.name not in inherited]
    redeclared = [flag for flag in declared(cls) if flag.name in inherited]
    changed = [flag for flag in redeclared if flag != inherited[flag.name]]

    summary = (inspect.getdoc(inspect.getmodule(cls)) or "").partition("\n")[0]
    paragraphs = [f"## {file}", summary]
    if own:
        paragraphs.append(_table(own))
    links = [f"- {_link(flag_parser.section_title(group))}" for group in groups]
    paragraphs += ["It also takes the flags of:", "\n".join(links)]
    main_names = [flag.name for flag in redeclared]
    paragraphs.append(_sentence("Among those, look first at", _as_code(main_names)))
    if changed:
        paragraphs += [
            "These shared flags have their own meaning or default here:",
            _table(changed),
        ]
    if names := refused(cls):
        paragraphs.append(_sentence("The shared flags that it refuses include", _as_code(names)))
    return paragraphs


def _table(flags: list[Flag]) -> str:
    lines = ["| flag | default | meaning |", "| --- | --- | --- |"]
    for flag in flags:
        usage = f"--{flag.name} {flag.value}".strip()
        meaning = _cell(flag.help)
        if flag.choices:
            meaning += ". Choices: " + ", ".join(f"`{choice}`" for choice in flag.choices)
        lines.append(f"| `{usage}` | {_cell(flag.default)} | {meaning} |")
    return "\n".join(lines)


def _cell(text: str) -> str:
    """A comment as Markdown: flags and tags become code, and the names of pages become links."""
    text = re.sub(r"--\w+|<[\w:]+>", r"`\g<0>`", text)
    text = re.sub(r"docs/(\w+\.md)", r"[\1](\1)", text)
    return re.sub(r"[|*$]", r"\\\g<0>", text)


def _as_code(names: list[str]) -> list[str]:
    return [f"`--{name}`" for name in names]


def _link(heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{heading}](#{anchor})"


def _sentence(opening: str, items: list[str]) -> str:
    """The opening words and then the items, as in "a, b and c."."""
    listing = items[-1]
    if len(items) > 1:
        listing = f"{', '.join(items[:-1])} and {listing}"
    return textwrap.fill(f"{opening} {listing}.", _COLUMNS, break_on_hyphens=False)


def _check_output_file(path: Path) -> None:
    """Raise UserError unless the page can be written here, replacing at most an older one."""
    if not path.parent.is_dir():
        raise console.UserError(f"--output_file: there is no folder {path.parent}. Make it first.")
    opening = f"{_TITLE}\n\nThis page lists every flag".encode()
    is_reference = path.is_file() and path.read_bytes().startswith(opening)
    if path.exists() and not is_reference:
        raise console.UserError(
            f"--output_file {path} exists, and is not a reference of flags. Choose another name."
        )


def main(args: Args) -> None:
    """Write the page to --output_file, or print it."""
    if not args.output_file:
        console.say(page())
        return
    path = Path(args.output_file)
    _check_output_file(path)
    path.write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    cli.run(main, Args)
