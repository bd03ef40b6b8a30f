"""The command line: a dataclass becomes flags, and a user's mistake becomes a short message."""

import argparse
import dataclasses
import difflib
import importlib
import inspect
import io
import json
import math
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import yaml
from tqdm import tqdm

__all__ = ["Arguments", "UserError", "nearest", "notice", "parse", "require", "run", "say"]

_ALIASES = {"model": ["model_name_or_path"], "data": ["data_path"]}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


@dataclasses.dataclass
class Arguments:
    """The root of every dataclass of flags. A field's trailing comment is its help."""

    def __post_init__(self) -> None:
        """Subclasses check their values here, and call super() so that all of them get to."""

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


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f'This needs {module} ({error}). In a clone, run: pip install ".[{extra}]"') from error


def nearest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A ' Did you mean ...?' to append to a message, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def parse(cls: type[_Args], argv: Sequence[str] | None = None) -> _Args:
    """Flags, over the defaults of --config, over those of the dataclass.

    Without argv this reads the process's own command line, and a mistake ends the process.
    """
    if argv is None:
        try:
            return parse(cls, sys.argv[1:])
        except UserError as error:
            _fail(error)
    # --a-b equals --a_b; a value after "=" is the user's and stays as it is.
    words = [re.sub(r"^--([\w-]+)(?==|$)", lambda m: "--" + m[1].replace("-", "_"), str(word)) for word in argv]
    hints = typing.get_type_hints(cls)
    hints = {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}
    parsed, unknown = _parser(cls, hints).parse_known_args(words)
    if unknown:
        flag = unknown[0].split("=")[0]
        raise UserError(f"Unknown argument {flag}.{nearest(flag.lstrip('-'), hints, '--') or ' See --help.'}")
    given = vars(parsed)
    config = given.pop("config", None)
    values = {} if config is None else _read_config(config, hints)
    values |= {name: _convert(value, hints[name], f"--{name}") for name, value in given.items()}
    args = cls(**values)
    vars(args)["config"] = config  # no field, but a file that is read, and so must not be overwritten
    return args


def run(main: Callable[[_Args], object], cls: type[_Args]) -> None:
    """Run a script. A user's mistake ends in its message and status 2; a bug keeps its traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal without Unicode must not end a run
            stream.reconfigure(errors="backslashreplace")
    try:
        main(parse(cls))
    except UserError as error:
        _fail(error)
    except KeyboardInterrupt:
        sys.exit(130)


def _fail(error: UserError) -> NoReturn:
    print(f"error: {error}", file=sys.stderr, flush=True)  # on any rank: it may be the only one that knows
    sys.exit(2)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _parser(cls: type[Arguments], hints: dict[str, Any]) -> argparse.ArgumentParser:
    parser = _Parser(
        usage="%(prog)s [--config FILE] [--flag VALUE ...]",
        description=getattr(sys.modules.get(cls.__module__), "__doc__", None),
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=38),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # an abbreviation would break when a later release adds a flag
    )
    parser.add_argument("--config", metavar="FILE", help="YAML or JSON defaults, which flags override")
    left = {field.name: field for field in dataclasses.fields(cls) if field.init}
    for owner in cls.__mro__:
        names = [name for name in inspect.get_annotations(owner) if name in left]
        group = parser.add_argument_group((owner.__doc__ or "").split("\n")[0].rstrip("."))
        remarks = _remarks(owner) if names else {}
        for name in names:
            kind, default = _without_none(hints[name]), _default(left.pop(name))
            remark = remarks.get(name, "")
            options: dict[str, Any] = {}
            if typing.get_origin(kind) is list:
                kind, options = typing.get_args(kind)[0], {"nargs": "+", "action": "extend"}
            elif kind is bool:
                options = {"nargs": "?", "const": "true"}
            if typing.get_origin(kind) is Literal:
                remark += f" [{' | '.join(map(str, typing.get_args(kind)))}]"
            if default is not None and default is not False and default not in ("", []):
                remark += f" (default: {default})"
            flags = [f"--{spelling}" for spelling in (name, *_ALIASES.get(name, []))]
            metavar = {int: "N", float: "X", bool: "false"}.get(kind, "TEXT")
            group.add_argument(*flags, dest=name, metavar=metavar, help=remark.replace("%", "%%"), **options)
    return parser


def _remarks(cls: type) -> dict[str, str]:
    try:
        source = inspect.getsource(cls)
    except (OSError, TypeError):  # a class typed at a prompt has no source
        return {}
    return dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, flags=re.MULTILINE))


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _without_none(hint: Any) -> Any:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return next(kind for kind in typing.get_args(hint) if kind is not type(None))
    return hint


def _convert(value: Any, hint: Any, where: str) -> Any:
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


def _read_config(path: str, hints: dict[str, Any]) -> dict[str, Any]:
    try:
        content = Path(path).read_bytes()
        config = json.loads(content) if path.endswith(".json") else yaml.load(content, _TextLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"--config {path} can't be read: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise UserError(f"--config {path} must map the names of flags to values.")
    names = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}
    values = {}
    for key, value in config.items():
        name = str(key).replace("-", "_")
        name = names.get(name, name)
        if name not in hints:
            raise UserError(f"{path}: unknown key {key}.{nearest(name, hints)}")
        values[name] = _convert(value, hints[name], f"{path}: {key}")
    return values
