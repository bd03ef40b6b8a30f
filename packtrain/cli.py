"""The command line: a dataclass becomes flags, and a user's mistake becomes a short message.

flag_parser.py splits the command line and writes --help, flag_types.py gives values their types,
and config_reader.py merges flags with a config. None of them imports torch.
"""

import contextlib
import dataclasses
import gc
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self, TypeVar

from packtrain import __version__, config_reader, flag_parser, flag_types, leftovers, other_trainers
from packtrain.console import UserError, notice

FLAGS_VERSION = 2  # the format of a run's args.json
# A config that has all these keys is taken for a run's args.json.
_KEYS_OF_A_RUN = {"global_batch_size", "archive_url", "overwrite_output_dir"}

_Config = str | os.PathLike[str] | Mapping[str, object]

# A script's imports have ended when it parses its command line for the second time.
_end_of_imports = contextlib.ExitStack()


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
        """Check types and choices. Subclasses call super() first, then check their own values."""
        flag_types.convert_fields(self)

    @classmethod
    def from_config(cls, config: _Config, **changes: object) -> Self:
        """Read a file as --config does, or a mapping of the same keys. Keywords override it."""
        args = _read(cls, config, flags={}, overrides=changes, problems=[])
        _show_notes(args)
        return args

    def at_least(self, minimum: float, *names: str) -> None:
        """Refuse any of the named flags that is below `minimum`. None passes."""
        for name in names:
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise UserError(f"--{name} must be at least {minimum}, not {value}.")

    def changed(self, *names: str) -> list[str]:
        """Those of the named flags that are not at their default, each as "--name".

        It serves to refuse a flag where it would do nothing.
        """
        cls = type(self)
        differing = [name for name in names if getattr(self, name) != flag_types.default(cls, name)]
        return [f"--{name}" for name in differing]


_Args = TypeVar("_Args", bound=Arguments)


def parse(cls: type[_Args], argv: Sequence[str] | None = None) -> _Args:
    """Parse a command line. Flags override --config, which overrides the dataclass's defaults.

    All mistakes are raised together, in one UserError. Without `argv` this reads the process's own
    command line, and a mistake ends the process.
    """
    if argv is None:
        _end_of_imports.close()
        with _exit_on_mistake():
            return parse(cls, sys.argv[1:])
    flags, config, problems = flag_parser.split(cls, argv)
    return _read(cls, config, flags, overrides={}, problems=problems)


def start(cls: type[Arguments]) -> None:
    """Check the command line, and say that work has begun.

    Call it before importing torch, which takes seconds.
    """
    parse(cls)
    # A fifth of the imports' time would go to searching them for garbage. They stay for good, so
    # no later search need visit them either.
    gc.disable()
    _end_of_imports.callback(gc.enable)
    _end_of_imports.callback(gc.freeze)
    if os.environ.get("RANK", "0") == "0":
        message = f"packtrain {__version__}: loading torch and transformers..."
        print(message, file=sys.stderr, flush=True)


def run(main: Callable[[_Args], object], cls: type[_Args]) -> None:
    """Run a script. A user's mistake ends in a message and status 2; a bug keeps its traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal without Unicode must not end a run
            stream.reconfigure(errors="backslashreplace")
    with leftovers.exiting_without_them(), _exit_on_mistake():
        args = parse(cls)
        _show_notes(args)
        main(args)


def upgraded(flags: Mapping[str, object]) -> dict[str, object]:
    """Bring a run's stored flags to the current format. Any other config is returned as it is."""
    flags = dict(flags)
    if not flags.keys() >= _KEYS_OF_A_RUN:
        return flags
    version = str(flags.pop("format_version", 1))
    if version not in ("1", str(FLAGS_VERSION)):
        raise UserError(
            f"These flags are stored in version {version}. Upgrade packtrain to read them."
        )
    if version == "1" and str(flags.get("generation_max_length")) == "256":
        flags["generation_max_length"] = None  # in version 1, 256 stands for "not given"
    return flags


def _read(
    cls: type[_Args],
    config: _Config | None,
    flags: Mapping[str, object],
    overrides: Mapping[str, object],
    problems: list[str],
) -> _Args:
    """Build the arguments, and record on them how they were read."""
    file = None
    if config is None:
        config = {}
    elif not isinstance(config, Mapping):
        file = str(config)
        config = config_reader.load(file)
    settings = {str(key).replace("-", "_"): value for key, value in config.items()}
    settings = other_trainers.flattened(upgraded(settings))

    reader = config_reader.ConfigReader(cls, settings, file, flags, problems)
    args = reader.read(overrides)
    args.config = file
    args.needless = reader.needless
    args.reading_notes = reader.notes
    return args


def _show_notes(args: Arguments) -> None:
    for note in args.reading_notes:
        notice(note)


@contextlib.contextmanager
def _exit_on_mistake() -> Iterator[None]:
    """End the process without a traceback on a user's mistake, or on Ctrl-C."""
    try:
        yield
    except UserError as error:
        # Every rank prints it, since only one may know.
        print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
