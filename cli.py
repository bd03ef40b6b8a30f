"""The command line: a dataclass becomes flags, and a user's mistake becomes a short message."""

import argparse
import contextlib
import dataclasses
import difflib
import functools
import importlib
import inspect
import io
import json
import math
import numbers
import os
import re
import sys
import threading
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

import yaml
from tqdm import tqdm

import peers

__all__ = ["Arguments", "UserError", "nearest", "notice", "parse", "require", "run", "say", "start"]

VERSION = "0.1.0"  # the build reads it from here

_SPELLINGS = {"model": ["model_name_or_path"], "data": ["data_path"]}  # these two mix freely with their flags
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_Hint: TypeAlias = Any  # an annotation, such as `list[str] | None`: Python has no type for these


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


@dataclasses.dataclass
class Arguments:
    """The root of every dataclass of flags. A field's trailing comment is its help."""

    def __post_init__(self) -> None:
        """Checks types and choices. Subclasses call super() first, then check their own values."""
        hints = _hints(type(self))
        for field in dataclasses.fields(self):
            hint = hints[field.name]
            if not field.init or not _is_checked(hint):
                continue
            value, default = getattr(self, field.name), _default(field)
            if value is default or (type(value) is list and value == default):
                continue  # a default need not fit its type, as in `limit: int = None`
            if value is None and not default and _without_none(hint) is hint:
                value = default  # None for "", [] or False
            setattr(self, field.name, _either_spelling(_from_python, field.name, value, hint, f"--{field.name}"))

    def at_least(self, minimum: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise UserError(f"--{name} must be at least {minimum}, not {value}.")

    def changed(self, *names: str) -> list[str]:
        """Those of the named flags that are not at their default, to refuse where they'd do nothing."""
        fields = {field.name: field for field in dataclasses.fields(self)}
        return [f"--{name}" for name in names if getattr(self, name) != _default(fields[name])]


_Args = TypeVar("_Args", bound=Arguments)


def say(message: str) -> None:
    """Print once per job, above any progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(message)
        sys.stdout.flush()


def notice(message: str) -> None:
    """Like say, on stderr: for a fallback, or anything else that the user did not ask for."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(f"note: {message}", file=sys.stderr)


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """If the block takes over a second, say what it does: with a clock on a terminal, or else in one line."""
    done = threading.Event()

    def show() -> None:
        if done.wait(1) or os.environ.get("RANK", "0") != "0":
            return
        if not sys.stderr.isatty():
            print(f"{what}...", file=sys.stderr, flush=True)
            return
        with tqdm(desc=what, bar_format="{desc}... {elapsed}", leave=False) as clock:
            while not done.wait(0.5):
                clock.refresh()

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def require(module: str, extra: str) -> types.ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f'This needs {module} ({error}). In a clone, run: pip install -e ".[{extra}]"') from error


def sibling(name: str) -> types.ModuleType:
    """Import one of the project's files by its plain name, from a clone or from the package."""
    return importlib.import_module(f"{__package__}.{name}" if __package__ else name)


def listed(value: object) -> list[object]:
    """What Python gave for a list of values. Anything but a plain collection is one value."""
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        value = value.tolist()
    if isinstance(value, Sequence | Set | Iterator | ValuesView) and not isinstance(value, str | bytes):
        return list(value)
    return [] if value is None else [value]


def nearest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A ' Did you mean ...?' to append to a message, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def parse(cls: type[_Args], argv: Sequence[str] | None = None) -> _Args:
    """Flags, over the defaults of --config, over those of the dataclass. All mistakes are reported together.

    Without argv this reads the process's own command line, and a mistake ends the process.
    """
    if argv is None:
        try:
            return parse(cls, sys.argv[1:])
        except UserError as error:
            _fail(error)
    hints = typing.get_type_hints(cls)
    hints = {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}
    parsed, unknown = _parser(cls, hints).parse_known_args([_with_underscores(str(word)) for word in argv])
    flags, reading = vars(parsed), _Reading(hints)
    config = flags.pop("config", None)
    flags |= _unknown_flags(unknown, reading.problems)
    derived = {field.name for field in dataclasses.fields(cls) if not field.init}  # a run's args.json has them too
    defaults = {key: x for key, x in ({} if config is None else _read_config(config)).items() if key not in derived}
    values = reading.convert(defaults, defaults | flags, config) | reading.convert(flags, defaults | flags, None)
    args = reading.build(cls, values)
    vars(args)["config"] = config  # no field, but a file that is read, and so must not be overwritten
    vars(args)["needless"] = reading.needless
    return args


def start(cls: type[Arguments]) -> None:
    """Check the command line and say that work has begun. Call before importing torch, which takes seconds."""
    parse(cls)
    if os.environ.get("RANK", "0") == "0":
        print(f"packtrain {VERSION}: loading torch and transformers...", file=sys.stderr, flush=True)


@dataclasses.dataclass
class _Reading:
    """From settings under anyone's names to a script's arguments, with every problem on the way."""

    hints: dict[str, _Hint]
    problems: list[str] = dataclasses.field(default_factory=list)
    needless: list[str] = dataclasses.field(default_factory=list)  # settings that ask for what always happens
    failed: set[str] = dataclasses.field(default_factory=set)  # flags that were given, and could not be used

    def convert(self, settings: dict[str, object], every: dict[str, object], file: str | None) -> dict[str, object]:
        values, origins = dict[str, object](), dict[str, str]()
        for key, value in settings.items():
            where, ours = f"{file}: {key}" if file else f"--{key}", peers.translate(key, value, every, self.hints)
            if ours is None and value is not None:  # a key with no value sets nothing
                close = difflib.get_close_matches(key, [*self.hints, *peers.NAMES], n=1, cutoff=0.8)
                hint = f" Did you mean {'' if file else '--'}{close[0]}?" if close else " See --help."
                self.problems.append(
                    f"{file}: unknown key {key}.{hint}" if file else f"Unknown argument {where}.{hint}"
                )
                self.failed |= {peers.ALIASES.get(name, name) for name in close}
            elif isinstance(ours, str):
                self.problems.append(f"{where}: {ours}")
            elif ours == {} and value is not None:
                self.needless.append(key)
            for name, item in ours.items() if isinstance(ours, Mapping) else ():
                if item is None and _without_none(self.hints[name]) is self.hints[name]:
                    continue  # a key with no value
                try:
                    item = _either_spelling(_convert, name, item, self.hints[name], where)
                    if name in values and values[name] != item:
                        raise UserError(f"{where} and {origins[name]} both set --{name}. Keep one.")
                    values[name], origins[name] = item, key
                except UserError as error:
                    self.problems.append(str(error))
                    self.failed.add(name)
        return values

    def build(self, cls: type[_Args], values: dict[str, object]) -> _Args:
        """The class refuses one thing at a time. So leave out a flag that it names, and ask again."""
        while True:
            try:
                args = cls(**values)
                break
            except UserError as error:
                named = re.findall(r"--(\w+)", str(error))
                if self.failed.isdisjoint(named):  # or it may only follow from an earlier problem
                    self.problems.append(str(error))
                if not (named := [name for name in named if name in values]):
                    break
                self.failed.add(named[0])
                del values[named[0]]
        if len(self.problems) > 1:
            raise UserError("\n- ".join([f"{len(self.problems)} problems:", *self.problems]))
        if self.problems:
            raise UserError(self.problems[0])
        return args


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
    return {name: values if len(values) > 1 else [*values, "true"][0] for name, values in found.items()}


def _either_spelling(
    convert: Callable[[object, _Hint, str], object], name: str, value: object, hint: _Hint, where: str
) -> object:
    try:
        return convert(value, hint, where)
    except UserError:
        return convert(peers.usual_value(name, value), hint, where)


def run(main: Callable[[_Args], object], cls: type[_Args]) -> None:
    """Run a script. A user's mistake ends in its message and status 2; a bug keeps its traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal without Unicode must not end a run
            stream.reconfigure(errors="backslashreplace")
    try:
        args = parse(cls)
        if needless := vars(args)["needless"]:
            notice(f"these ask for what happens anyway: {', '.join(needless)}.")
        main(args)
    except UserError as error:
        _fail(error)
    except KeyboardInterrupt:
        sys.exit(130)


def _fail(error: UserError) -> NoReturn:
    print(f"error: {error}", file=sys.stderr, flush=True)  # on any rank: it may be the only one that knows
    sys.exit(2)


def _with_underscores(word: str) -> str:
    """--a-b equals --a_b. A value, after "=" or on its own, is the user's and stays as it is."""
    flag, equals, value = word.partition("=")
    if re.fullmatch(r"--[\w-]+", flag):
        flag = "--" + flag[2:].replace("-", "_")
    return flag + equals + value


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _parser(cls: type[Arguments], hints: dict[str, _Hint]) -> argparse.ArgumentParser:
    script = sys.modules.get(cls.__module__)
    parser = _Parser(
        usage="%(prog)s [--config FILE] [--flag VALUE ...]",
        description=script.__doc__ if script else None,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=38),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # an abbreviation would break when a later release adds a flag
        add_help=False,  # it would come before the script's own flags
    )
    remarks = _remarks(cls)
    left = {field.name: field for field in dataclasses.fields(cls) if field.init}
    for owner in cls.__mro__:  # the script's own class is first, and takes the flags that it declares again
        title = (owner.__doc__ or "").split("\n")[0].rstrip(".")
        if title.startswith(f"{owner.__name__}("):  # dataclass fills a missing docstring with the signature
            title = "Flags"
        group = parser.add_argument_group(title)
        for name in inspect.get_annotations(owner):
            if name in left:
                _add_flag(group, name, hints[name], _default(left.pop(name)), remarks.get(name, ""))
    group = parser.add_argument_group("Every script")
    group.add_argument("--config", metavar="FILE", help="YAML or JSON defaults, which flags override")
    group.add_argument("-h", "--help", action="help", help="print this page")
    if "version" not in hints:
        group.add_argument("--version", action="version", version=f"packtrain {VERSION}", help="print the version")
    return parser


def _add_flag(group: argparse._ArgumentGroup, name: str, hint: _Hint, default: object, remark: str) -> None:
    kind = _without_none(hint)
    options: dict[str, Any] = {}
    if typing.get_origin(kind) is list:
        kind, options = typing.get_args(kind)[0], {"nargs": "+", "action": "extend"}
    elif kind is bool:
        options = {"nargs": "?", "const": "true"}
    if typing.get_origin(kind) is Literal:
        remark += f" [{' | '.join(map(str, typing.get_args(kind)))}]"
    if default is not None and default is not False and default not in ("", []):
        shown = "true" if default is True else " ".join(map(str, listed(default)))
        remark += f" (default: {shown})"
    switch = "true|false" if default is None else "false"  # left out, a `bool | None` is neither
    metavar = {int: "N", float: "X", bool: switch}.get(kind, "TEXT")
    flags = [f"--{spelling}" for spelling in (name, *_SPELLINGS.get(name, []))]
    group.add_argument(*flags, dest=name, metavar=metavar, help=remark.replace("%", "%%"), **options)


_source = functools.cache(inspect.getsource)  # each call parses a whole file


def _remarks(cls: type[Arguments]) -> dict[str, str]:
    """Each field's trailing comment. One that is declared again without a comment keeps its base's."""
    remarks: dict[str, str] = {}
    for owner in reversed(cls.__mro__):
        with contextlib.suppress(OSError, TypeError):  # a class typed at a prompt has no source
            remarks.update(re.findall(r"^    (\w+): .*?  # (.*)$", _source(owner), flags=re.MULTILINE))
    return remarks


def _default(field: dataclasses.Field[object]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _without_none(hint: _Hint) -> _Hint:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return next(kind for kind in typing.get_args(hint) if kind is not type(None))
    return hint


def _hints(cls: type[Arguments]) -> dict[str, _Hint]:
    try:
        return typing.get_type_hints(cls)
    except NameError:  # a fork names a type that only the type checker imports
        return {field.name: field.type for field in dataclasses.fields(cls)}


def _is_checked(hint: _Hint) -> bool:
    """Whether the command line knows this type. A fork's field of any other is left as it is given."""
    kind = _without_none(hint)
    if kind is not hint and len(set(typing.get_args(hint)) - {type(None)}) > 1:
        return False
    if typing.get_origin(kind) is list:
        return any(map(_is_checked, typing.get_args(kind)))
    return kind in (str, int, float, bool) or typing.get_origin(kind) is Literal


def _from_python(value: object, hint: _Hint, where: str) -> object:
    """A value given to Args(...), as the plain type that a flag would have given."""
    kind = _without_none(hint)
    if value is None and kind is not hint:
        return None
    if typing.get_origin(kind) is list:
        return [_from_python(item, typing.get_args(kind)[0], where) for item in listed(value)]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if kind is str:
        if not isinstance(value, str):
            raise UserError(f"{where} takes a string or a Path, not {type(value).__name__}.")
        return value
    if typing.get_origin(kind) is Literal and value in typing.get_args(kind):
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if kind is float and not math.isnan(value):  # infinity can mean no limit
            return float(value)
        if kind is int and value % 1 == 0:  # such as 1e4
            return math.floor(value)
    return _convert(value, kind, where)


def _convert(value: object, hint: _Hint, where: str) -> object:
    """A flag's text, or a config file's value, as the field's type."""
    kind = _without_none(hint)
    if value is None and kind is not hint:
        return None
    if typing.get_origin(kind) is list:
        items = value if isinstance(value, list) else [value]
        return [_convert(item, typing.get_args(kind)[0], where) for item in items]
    if value is None or isinstance(value, list | dict):
        raise UserError(f"{where} takes one value, not {value!r}.")
    text = str(value)
    if typing.get_origin(kind) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(kind)}
        if text not in choices:
            raise UserError(f"{where} takes one of {', '.join(choices)}, not {text!r}.{nearest(text, choices)}")
        return choices[text]
    try:
        converted = _BOOLEANS[text.lower()] if kind is bool else kind(text)
        if kind is not float or math.isfinite(converted):
            return converted
    except (KeyError, ValueError):
        pass
    wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a finite number")
    raise UserError(f"{where} takes {wanted}, not {text!r}.")


class _TextLoader(yaml.SafeLoader):
    """Leaves all scalars but null as text, for the field's type to read: YAML would make `no` false and 010 eight."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _read_config(path: str) -> dict[str, object]:
    try:
        content = Path(path).read_bytes()
        config = json.loads(content) if path.endswith(".json") else yaml.load(content, _TextLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"--config {path} can't be read: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise UserError(f"--config {path} must map the names of flags to values.")
    return {str(key).replace("-", "_"): value for key, value in config.items()}
