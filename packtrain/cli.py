"""The command line: a dataclass becomes flags, and a user's mistake becomes a short message."""

import argparse
import contextlib
import dataclasses
import difflib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import io
import json
import math
import numbers
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, TypeVar

import yaml

from packtrain import __version__, other_trainers
from packtrain.console import UserError, listed, nearest, notice

FLAGS_VERSION = 2  # of a run's args.json

# These two mix freely with their flags.
_SPELLINGS = {"model": ["model_name_or_path"], "data": ["data_path"]}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_Hint: TypeAlias = Any  # an annotation, such as `list[str] | None`: Python has no type for these


class _Provenance:
    """What parsing found out besides the flags.

    This class is no dataclass, so that these attributes are neither fields nor flags.
    """

    config: str | None = None  # the file that was read, which a run must not overwrite
    needless: Sequence[str] = ()  # the given settings that change nothing here
    reading_notes: Sequence[str] = ()  # what to tell the user about how the config was read


@dataclasses.dataclass(kw_only=True)
class Arguments(_Provenance):
    """The root of every dataclass of flags. A field's comment is its help."""

    def __post_init__(self) -> None:
        """Checks types and choices. Subclasses call super() first, then check their own values."""
        for field, hint in _hints(type(self)).items():
            value, default = getattr(self, field.name), _default(field)
            if (
                not _is_checked(hint)
                or value is default
                or (type(value) is list and value == default)
            ):
                continue  # a default need not fit its type, as in `limit: int = None`
            if value is None and not default and _without_none(hint) is hint:
                value = default  # None for "", [] or False
            setattr(self, field.name, _convert(field.name, value, hint, f"--{field.name}"))

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | other_trainers.Settings, **changes: object
    ) -> Self:
        """From what --config takes, or a mapping of the same keys. The keywords override it, as flags do."""
        return _Reading(cls, config, {}, []).arguments(changes)._explained()

    def _explained(self) -> Self:
        for note in self.reading_notes:
            notice(note)
        return self

    def at_least(self, minimum: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise UserError(f"--{name} must be at least {minimum}, not {value}.")

    def changed(self, *names: str) -> list[str]:
        """Those of the named flags that are not at their default, to refuse where they'd do nothing."""
        return [
            f"--{name}"
            for name in names
            if getattr(self, name) != _default(self.__dataclass_fields__[name])
        ]


_Args = TypeVar("_Args", bound=Arguments)


def parse(cls: type[_Args], argv: Sequence[str] | None = None) -> _Args:
    """Flags, over the defaults of --config, over those of the dataclass. All mistakes are reported together.

    Without argv this reads the process's own command line, and a mistake ends the process.
    """
    if argv is None:
        with _ending_cleanly():
            return parse(cls, sys.argv[1:])
    # --a-b equals --a_b. A value, after "=" or on its own, is the user's and stays as it is.
    words = [
        re.sub(r"(?<=^--)[\w-]+(?==|$)", lambda flag: flag[0].replace("-", "_"), str(word))
        for word in argv
    ]
    try:
        parsed, unknown = _parser(cls, "-h" in words or "--help" in words).parse_known_args(words)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}. See --help.") from None
    flags, problems = vars(parsed), list[str]()
    return _Reading(
        cls, flags.pop("config", None), flags | _unknown_flags(unknown, problems), problems
    ).arguments({})


def start(cls: type[Arguments]) -> None:
    """Check the command line and say that work has begun. Call before importing torch, which takes seconds."""
    parse(cls)
    if os.environ.get("RANK", "0") == "0":
        print(
            f"packtrain {__version__}: loading torch and transformers...",
            file=sys.stderr,
            flush=True,
        )


class _Reading(typing.Generic[_Args]):
    """From a config (a file, a mapping or None) and flags, under anyone's names, to a script's arguments."""

    def __init__(
        self, cls: type[_Args], config: object, flags: other_trainers.Settings, problems: list[str]
    ) -> None:
        self.cls, self.config, self.flags, self.problems = cls, config, flags, problems
        self.hints = {field.name: hint for field, hint in _hints(self.cls).items()}
        self.file = (
            None if self.config is None or isinstance(self.config, Mapping) else str(self.config)
        )
        # A run's args.json has them too.
        derived = self.cls.__dataclass_fields__.keys() - self.hints.keys()
        self.settings = {
            key: value for key, value in _read_config(self.config).items() if key not in derived
        }
        self.needless: list[str] = []  # settings that change nothing here
        self.failed: set[str] = set()  # flags that were given, and could not be used
        self.origins: dict[str, list[str]] = {}  # the flags that each of the config's keys became

    def arguments(self, changes: other_trainers.Settings, is_sent_on: bool = False) -> _Args:
        """A config is sent on by a script whose method it does not ask for."""
        every, peer = (
            {**self.settings, **self.flags, **changes},
            other_trainers.author(self.settings.keys() - self.hints.keys()),
        )
        translator = other_trainers.Translator(every, self.hints, peer)
        source = self.file or ("the config" if self.settings else "the command")
        if method := translator.other_method():
            script = "train" if method == "sft" else f"train_{method}"
            if is_sent_on or not importlib.util.find_spec(f"packtrain.{script}"):
                lacking = "which this version of packtrain does not have"
                raise UserError(f"{source} asks for the method {method}, {lacking}.")
            problems = [f"{source} asks for {method}, which {script}.py trains.", *self.problems]
            other = importlib.import_module(f"packtrain.{script}")
            return _Reading(other.Args, self.config, self.flags, problems).arguments(changes, True)

        ours = self._convert(self.settings, translator, f"{source}: ", self.origins)
        given = (
            ours
            | self._convert(
                self.flags, other_trainers.Translator(every, self.hints, None), "--", {}
            )
            | dict(changes)
        )
        defaults = {
            name: _convert(name, value, self.hints[name], name)
            for name, value in translator.defaults().items()
            if name not in {*given, *self.failed}
            and value != _default(self.cls.__dataclass_fields__[name])
        }
        args = self._build(given, defaults)
        if args is None or self.problems:
            count = [f"{len(self.problems)} problems:"] if len(self.problems) > 1 else []
            is_theirs = (
                translator.peer
                or is_sent_on
                or any(other_trainers.WHY in x for x in self.origins.values())
            )
            rest = self._converted(
                {name: ours[name] for name in ours if name in given}, defaults, peer
            )
            raise UserError(
                "\n- ".join(count + self.problems) + (rest if is_theirs and self.settings else "")
            )
        taken = ", ".join(
            f"--{name} {' '.join(map(str, listed(value)))}" for name, value in defaults.items()
        )
        notes = [f"these change nothing here: {', '.join(self.needless)}."] if self.needless else []
        notes += [f"{peer}'s defaults apply: {taken}"] if taken else []
        args.config = self.file
        args.needless = self.needless
        args.reading_notes = notes
        return args

    def _convert(
        self,
        settings: other_trainers.Settings,
        translator: other_trainers.Translator,
        prefix: str,
        origins: dict[str, list[str]],
    ) -> dict[str, object]:
        values = dict[str, object]()
        for key, value in settings.items():
            ours, origins[key] = translator.translate(key, value), []
            if ours is None:
                close = difflib.get_close_matches(
                    key, [*self.hints, *other_trainers.NAMES], n=1, cutoff=0.8
                )
                what, dashes = (
                    ("Unknown argument --", "--")
                    if prefix == "--"
                    else (f"{prefix}unknown key ", "")
                )
                self.problems.append(f"{what}{key}.{nearest(key, close, dashes) or ' See --help.'}")
                self.failed |= {other_trainers.ALIASES.get(name, name) for name in close}
            elif not ours and value is not None:
                self.needless.append(key)
            for name, item in (ours or {}).items():
                try:
                    if name == other_trainers.WHY:
                        self.problems.append(f"{prefix}{key}: {item}")
                    elif (
                        item is not None or _without_none(self.hints[name]) is not self.hints[name]
                    ):
                        item = _convert(name, item, self.hints[name], prefix + key)
                        if values.setdefault(name, item) != item:
                            other = next(other for other in origins if name in origins[other])
                            raise UserError(
                                f"{prefix}{key} and {other} both set --{name}. Keep one."
                            )
                    origins[key].append(name)
                except UserError as error:
                    self.problems.append(str(error))
                    self.failed.add(name)
        return values

    def _build(self, given: dict[str, object], defaults: dict[str, object]) -> _Args | None:
        """The class refuses one thing at a time. So take out a flag that it names, and ask again."""
        while True:
            try:
                return self.cls(**defaults, **given)
            except UserError as error:
                named = re.findall(r"--(\w+)", str(error))
                if unasked := [name for name in named if name in defaults]:
                    del defaults[unasked[0]]
                    continue
                if self.failed.isdisjoint(named):  # or it may only follow from an earlier problem
                    self.problems.append(str(error))
                if not (named := [name for name in named if name in given]):
                    return None
                self.failed.add(named[0])
                del given[named[0]]

    def _converted(
        self, ours: other_trainers.Settings, defaults: other_trainers.Settings, peer: str | None
    ) -> str:
        """The whole config in our names, as YAML. A secret stays out of it, since reports end up in logs."""
        script = Path(getattr(sys.modules.get(self.cls.__module__), "__file__", "train.py")).name
        ours = {
            name: value for name, value in ours.items() if value is not None and name != "token"
        }
        left = [
            key
            for key, x in self.settings.items()
            if x is not None and ours.keys().isdisjoint(self.origins[key])
        ]
        lines = [
            "",
            "",
            f"# Save from here on as packtrain.yaml, and run: python {script} --config packtrain.yaml",
        ]
        lines += [f"{name}: {_as_yaml(value)}" for name, value in ours.items()]
        lines += [
            f"{name}: {_as_yaml(value)}  # {peer}'s default" for name, value in defaults.items()
        ]
        for key in left:
            value = (
                "..." if re.search("(^|hub_|auth_)token$|_key|secret", key) else self.settings[key]
            )
            lines.append(" ".join(f"# {key}: {_as_yaml(value)}".replace("'", "").split()))
            lines[-1] += "  (not needed here)" if key in self.needless else ""
        return "\n".join(lines)


def _as_yaml(value: object) -> str:
    return yaml.dump(
        [value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf
    )[1:-2]


def _unknown_flags(words: list[str], problems: list[str]) -> dict[str, object]:
    """What argparse left over, as names with their values. They may be another trainer's."""
    found: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            found.setdefault(name, []).extend([value] if equals else [])
        elif found:
            found[name].append(word)
        else:
            problems.append(f"Unknown argument {word}. See --help.")
    return {
        name: values if len(values) > 1 else [*values, "true"][0] for name, values in found.items()
    }


def run(main: Callable[[_Args], object], cls: type[_Args]) -> None:
    """Run a script. A user's mistake ends in its message and status 2; a bug keeps its traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal without Unicode must not end a run
            stream.reconfigure(errors="backslashreplace")
    with _ending_cleanly():
        main(parse(cls)._explained())


@contextlib.contextmanager
def _ending_cleanly() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        # On any rank: it may be the only one that knows.
        print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser(cls: type[Arguments], with_help: bool) -> argparse.ArgumentParser:
    script = sys.modules.get(cls.__module__)
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--config FILE] [--flag VALUE ...]",
        description=script.__doc__ if script else None,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(
            prog, max_help_position=38
        ),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # an abbreviation would break when a later release adds a flag
        add_help=False,  # it would come before the script's own flags
        exit_on_error=False,
    )
    # Finding a class's comments parses its whole file.
    explained = reversed(cls.__mro__) if with_help else ()
    remarks = {name: text for owner in explained for name, text in _remarks(owner).items()}
    left = {field.name: (hint, _default(field)) for field, hint in _hints(cls).items()}
    # The script's own class is first, and takes the flags that it declares again.
    for owner in cls.__mro__:
        title = (owner.__doc__ or "").split("\n")[0].rstrip(".")
        # Dataclass fills a missing docstring with the signature.
        if title.startswith(f"{owner.__name__}("):
            title = "Flags"
        group = parser.add_argument_group(title)
        for name in inspect.get_annotations(owner):
            if name in left:
                _add_flag(group, name, *left.pop(name), remarks.get(name, ""))
    group = parser.add_argument_group("Every script")
    group.add_argument(
        "--config", metavar="FILE", help="YAML or JSON defaults, which flags override"
    )
    group.add_argument("-h", "--help", action="help", help="print this page")
    if "version" not in cls.__dataclass_fields__:
        group.add_argument(
            "--version",
            action="version",
            version=f"packtrain {__version__}",
            help="print the version",
        )
    return parser


def _add_flag(
    group: argparse._ArgumentGroup, name: str, hint: _Hint, default: object, remark: str
) -> None:
    kind = _without_none(hint)
    options: dict[str, Any] = {}
    if typing.get_origin(kind) is list:
        kind, options = typing.get_args(kind)[0], {"nargs": "+", "action": "extend"}
    elif kind is bool:
        options = {"nargs": "?", "const": "true"}
    if choices := _choices(kind):
        remark += f" [{' | '.join(choices)}]"
    if default is not None and default is not False and default not in ("", []):
        shown = "true" if default is True else " ".join(map(str, listed(default)))
        remark += f" (default: {shown})"
    switch = "true|false" if default is None else "false"  # left out, a `bool | None` is neither
    metavar = {int: "N", float: "X", bool: switch}.get(kind, "TEXT")
    flags = [f"--{spelling}" for spelling in (name, *_SPELLINGS.get(name, []))]
    group.add_argument(
        *flags, dest=name, metavar=metavar, help=remark.replace("%", "%%"), **options
    )


def _remarks(owner: type) -> dict[str, str]:
    """The comment of each field that this class declares: at the end of its line, or else above it."""
    try:
        lines = inspect.getsource(owner).splitlines()
    except (OSError, TypeError):  # a class typed at a prompt has no source
        return {}
    remarks = {}
    above: list[str] = []
    for line in lines:
        if line.startswith("    # "):
            above.append(line.removeprefix("    # "))
            continue
        if declared := re.match(r"    (\w+): ", line):
            remarks[declared[1]] = line.partition("  # ")[2] or " ".join(above)
        above = []
    return {name: remark for name, remark in remarks.items() if remark}


def _default(field: dataclasses.Field[object]) -> object:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def _without_none(hint: _Hint) -> _Hint:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return next(kind for kind in typing.get_args(hint) if kind is not type(None))
    return hint


# Half of parsing's time.
_type_hints: Callable[[type], dict[str, _Hint]] = functools.cache(typing.get_type_hints)


def _hints(cls: type[Arguments]) -> dict[dataclasses.Field[object], _Hint]:
    """The type of each field that is a flag."""
    hints = {}
    with contextlib.suppress(NameError):  # a fork names a type that only the type checker imports
        hints = _type_hints(cls)
    return {
        field: hints.get(field.name, field.type) for field in dataclasses.fields(cls) if field.init
    }


def _is_checked(hint: _Hint) -> bool:
    """Whether the command line knows this type. A fork's field of any other is left as it is given."""
    kind = _without_none(hint)
    if kind is not hint and len(set(typing.get_args(hint)) - {type(None)}) > 1:
        return False
    if typing.get_origin(kind) is list:
        return any(map(_is_checked, typing.get_args(kind)))
    return kind in (str, int, float, bool) or bool(_choices(kind))


def _convert(name: str, value: object, hint: _Hint, where: str) -> object:
    """A flag's text, a config's value or a Python value, as the field's type."""
    try:
        return _as_type(value, hint, where)
    except UserError:
        return _as_type(other_trainers.usual_value(name, value), hint, where)


def _as_type(value: object, hint: _Hint, where: str) -> object:
    kind, others = _without_none(hint), typing.get_args(hint)
    if kind is not hint and (
        value is None or callable(value) or (type(value) is bool and bool in others)
    ):
        return value
    if typing.get_origin(kind) is list:
        return [_as_type(item, typing.get_args(kind)[0], where) for item in listed(value)]
    value = (
        os.fspath(value)
        if isinstance(value, os.PathLike)
        else getattr(value, "tolist", lambda: value)()
    )
    if (
        value is None
        or isinstance(value, list | dict)
        or (kind is str and not isinstance(value, str))
    ):
        wanted = f"a string or a Path, not {type(value).__name__}. It takes " if kind is str else ""
        raise UserError(f"{where} takes {wanted}one value, not {value!r}.")
    text = str(value)
    if choices := _choices(kind):
        if text not in choices:
            raise UserError(
                f"{where} takes one of {', '.join(choices)}, not {text!r}.{nearest(text, choices)}"
            )
        return choices[text]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if kind is float and not math.isnan(value):  # from Python, infinity can mean no limit
            return float(value)
        if kind is int and value % 1 == 0:  # such as 1e4
            return math.floor(value)
    with contextlib.suppress(KeyError, ValueError):
        converted = (
            _BOOLEANS[text.lower()] if kind is bool else value if kind is str else kind(text)
        )
        if kind is not float or math.isfinite(float(text)):
            return converted
    wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a finite number")
    raise UserError(f"{where} takes {wanted}, not {text!r}.")


def _choices(kind: _Hint) -> dict[str, object]:
    return {
        str(choice): choice
        for choice in typing.get_args(kind)
        if typing.get_origin(kind) is Literal
    }


class _TextLoader(yaml.SafeLoader):
    """Leaves all scalars but null as text, for the field's type to read: YAML would make `no` false and 010 eight."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def upgraded(flags: Mapping[str, object]) -> dict[str, object]:
    """A run's stored flags as they are meant today. Any other config is returned as it is."""
    flags = dict(flags)
    if not flags.keys() >= {"global_batch_size", "archive_url", "overwrite_output_dir"}:
        return flags
    version = str(flags.pop("format_version", 1))
    if version not in ("1", str(FLAGS_VERSION)):
        raise UserError(
            f"These flags are stored in version {version}. Upgrade packtrain to read them."
        )
    # It stood for "not given".
    if version == "1" and str(flags.get("generation_max_length")) == "256":
        flags["generation_max_length"] = None
    return flags


def _read_config(config: object) -> dict[str, object]:
    settings = {} if config is None else config
    if not isinstance(settings, Mapping):
        read: Callable[[bytes], object] = functools.partial(
            json.loads, parse_int=str, parse_float=str
        )
        read = (
            read
            if str(config).endswith(".json")
            else functools.partial(yaml.load, Loader=_TextLoader)
        )
        try:
            settings = read(Path(str(config)).read_bytes())
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise UserError(
                f"--config {config} can't be read: {' '.join(str(error).split())}"
            ) from error
    if not isinstance(settings, Mapping):
        raise UserError(f"--config {config} must map the names of flags to values.")
    flags = upgraded({str(key).replace("-", "_"): value for key, value in settings.items()})
    if isinstance(nested := flags.get("trl"), dict):  # as Axolotl has TRL's keys
        del flags["trl"]
        flags |= nested
    return flags
