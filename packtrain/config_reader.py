"""Builds a script's arguments from a config and flags, in our names or in another trainer's.

All mistakes are gathered into one report. For another trainer's config, the report ends with the
same config in our names.
"""

import difflib
import importlib
import importlib.util
import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import yaml

from packtrain import flag_types, other_trainers
from packtrain.console import UserError, listed, nearest
from packtrain.other_trainers_names import ALIASES, KNOWN_KEYS, WHY, Settings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Args = TypeVar("_Args", bound="DataclassInstance")
_FLAG_PREFIX = "--"
_SECRET_KEY = re.compile("(^|hub_|auth_)token$|_key|secret")


class _TextLoader(yaml.SafeLoader):
    """Leaves all scalars but null as text. Plain YAML would read `no` as false and 010 as eight."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def load(file: str) -> Mapping[str, object]:
    """Read a YAML or JSON config. Numbers stay text, for each flag's own type to read."""
    try:
        content = Path(file).read_bytes()
        if file.endswith(".json"):
            settings = json.loads(content, parse_int=str, parse_float=str)
            _type_template_variables(settings, lambda: json.loads(content))
        else:
            settings = yaml.load(content, Loader=_TextLoader)
            _type_template_variables(settings, lambda: yaml.safe_load(content))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"--config {file} can't be read: {_one_line(str(error))}") from error
    if not isinstance(settings, Mapping):
        raise UserError(f"--config {file} must map the names of flags to values.")
    return settings


def _type_template_variables(settings: object, read_typed: Callable[[], Mapping]) -> None:
    """Give a template's variables their types in the file, since no flag declares any.

    As text, `enable_thinking: false` would be true. Axolotl may have them under `trl`.
    """
    if not isinstance(settings, dict):
        return
    for key, value in settings.items():
        if key == "trl":
            _type_template_variables(value, lambda: read_typed()["trl"])
        elif str(key).replace("-", "_") == "chat_template_kwargs" and isinstance(value, dict):
            settings[key] = read_typed()[key]


class ConfigReader(Generic[_Args]):
    """One reading of a config's settings and a command's flags into the dataclass `cls`.

    `file` is where the settings came from, if from a file. `problems` holds the mistakes that are
    known already. After read(), `needless` and `notes` say what the user may want to know.
    """

    def __init__(
        self,
        cls: type[_Args],
        settings: Settings,
        file: str | None,
        flags: Settings,
        problems: list[str],
    ) -> None:
        self.cls = cls
        self.config = settings
        self.file = file
        self.flags = flags
        self.problems = problems
        self.hints = flag_types.hints(cls)
        # A run's args.json also holds the derived fields, which can't be given.
        derived = cls.__dataclass_fields__.keys() - self.hints.keys()
        self.settings = {key: value for key, value in settings.items() if key not in derived}
        self.needless: list[str] = []  # the settings that change nothing here
        self.notes: list[str] = []
        self._not_followed: set[str] = set()  # their keys that would delete or publish here
        self._failed: set[str] = set()  # the flags that were given, and could not be used

    @property
    def _source(self) -> str:
        """What messages call the place that the settings came from."""
        if self.file:
            return self.file
        return "the config" if self.settings else "the command"

    def read(self, overrides: Settings, is_redirected: bool = False) -> _Args:
        """Return the arguments, or raise a UserError that lists every mistake.

        `overrides` beat the flags, which beat the config, which beats its trainer's defaults.
        `is_redirected` says that the config was given to a script of another method.
        """
        everything = {**self.settings, **self.flags, **overrides}
        trainer = other_trainers.detect(self.settings.keys() - self.hints.keys())
        is_theirs = other_trainers.is_theirs(self.settings, self.hints)
        translator = other_trainers.Translator(everything, self.hints, trainer, is_theirs)
        method = translator.other_method()
        if method:
            return self._redirect(method, overrides, is_redirected)

        from_config, became = self._translate(self.settings, translator, f"{self._source}: ")
        flag_translator = other_trainers.Translator(everything, self.hints, trainer=None)
        from_flags, _ = self._translate(self.flags, flag_translator, _FLAG_PREFIX)
        given = {**from_config, **from_flags, **overrides}
        defaults = self._their_defaults(translator, given)
        args = self._build(given, defaults)

        if args is None or self.problems:
            report = self._list_of_problems()
            needs_converting = any(WHY in names for names in became.values())
            if self.settings and (translator.trainer or is_redirected or needs_converting):
                accepted = {name: value for name, value in from_config.items() if name in given}
                report += "\n\n" + self._converted_config(accepted, became, defaults, trainer)
            raise UserError(report)

        if self.needless:
            self.notes.append(f"these change nothing here: {', '.join(self.needless)}.")
        if defaults:
            applied = ", ".join(_as_flag(name, value) for name, value in defaults.items())
            self.notes.append(f"{trainer}'s defaults apply: {applied}")
        return args

    def _redirect(self, method: str, overrides: Settings, is_redirected: bool) -> _Args:
        """Have the script that trains `method` read the config, and so write the report."""
        script = other_trainers.script_for(method)
        # For a name with a dot in it, find_spec would raise.
        exists = script.isidentifier() and importlib.util.find_spec(f"packtrain.{script}")
        if is_redirected or not exists:
            raise UserError(
                f"{self._source} asks for the method {method}, "
                "which this version of packtrain does not have."
            )
        problems = [f"{self._source} asks for {method}, which {script}.py trains.", *self.problems]
        cls = importlib.import_module(f"packtrain.{script}").Args
        reader = ConfigReader(cls, self.config, self.file, self.flags, problems)
        return reader.read(overrides, is_redirected=True)

    def _translate(
        self, settings: Settings, translator: other_trainers.Translator, prefix: str
    ) -> tuple[dict[str, object], dict[str, list[str]]]:
        """Return the settings as our flags with typed values, and the flags that each key became.

        Mistakes are added to `problems`, where `prefix` stands before a key.
        """
        values: dict[str, object] = {}
        became: dict[str, list[str]] = {}
        for key, value in settings.items():
            became[key] = []
            reason = translator.why_not_followed(key, value)
            if reason:
                if key not in self.flags:
                    note = f"{prefix}{key} is another trainer's, and is not followed. {reason}"
                    self.notes.append(note)
                self._not_followed.add(key)
                continue
            translated = translator.translate(key, value)
            if translated is None:
                self._report_unknown(key, prefix)
                continue
            if not translated and value is not None:
                self.needless.append(key)
            for name, item in translated.items():
                try:
                    if name == WHY:
                        self.problems.append(f"{prefix}{key}: {item}")
                    elif item is not None or flag_types.is_union(self.hints[name]):
                        self._set_flag(values, became, name, item, prefix + key)
                    became[key].append(name)
                except UserError as error:
                    self.problems.append(str(error))
                    self._failed.add(name)
        return values, became

    def _set_flag(
        self,
        values: dict[str, object],
        became: dict[str, list[str]],
        name: str,
        value: object,
        where: str,
    ) -> None:
        """Put the typed value into `values`, unless an earlier key gave the flag another."""
        value = flag_types.convert(name, value, self.hints[name], where)
        if values.setdefault(name, value) != value:
            earlier_key = next(key for key, names in became.items() if name in names)
            raise UserError(f"{where} and {earlier_key} both set --{name}. Keep one.")

    def _report_unknown(self, key: str, prefix: str) -> None:
        close = difflib.get_close_matches(key, [*self.hints, *KNOWN_KEYS], n=1, cutoff=0.8)
        if prefix == _FLAG_PREFIX:
            problem = f"Unknown argument --{key}."
            suggestion = nearest(key, close, "--")
        else:
            problem = f"{prefix}unknown key {key}."
            suggestion = nearest(key, close)
        self.problems.append(problem + (suggestion or " See --help."))
        # The flag that was probably meant should not be reported again, as missing.
        self._failed |= {ALIASES.get(name, name) for name in close}

    def _their_defaults(
        self, translator: other_trainers.Translator, given: Settings
    ) -> dict[str, object]:
        """The other trainer's defaults, for the flags that were left out and where ours differ."""
        defaults = {}
        for name, value in translator.defaults().items():
            is_left_out = name not in given and name not in self._failed
            if is_left_out and value != flag_types.default(self.cls, name):
                defaults[name] = flag_types.convert(name, value, self.hints[name], name)
        return defaults

    def _build(self, given: dict[str, object], defaults: dict[str, object]) -> _Args | None:
        """Build the dataclass, and remove from `given` and `defaults` the flags that it refuses.

        It refuses one thing at a time. So to find every mistake, this drops a flag that the
        message names and asks again. Returns None if no such flag is left to drop.
        """
        while True:
            try:
                return self.cls(**defaults, **given)
            except UserError as error:
                message = str(error)
            named = re.findall(r"--(\w+)", message)
            named_defaults = [name for name in named if name in defaults]
            if named_defaults:  # the user did not ask for it, so it is no mistake
                del defaults[named_defaults[0]]
                continue
            if self._failed.isdisjoint(named):  # or else it may only follow from an earlier problem
                self.problems.append(message)
            named_given = [name for name in named if name in given]
            if not named_given:
                return None
            self._failed.add(named_given[0])
            del given[named_given[0]]

    def _list_of_problems(self) -> str:
        if len(self.problems) > 1:
            return "\n- ".join([f"{len(self.problems)} problems:", *self.problems])
        return "".join(self.problems)

    def _converted_config(
        self,
        accepted: Settings,
        became: dict[str, list[str]],
        defaults: Settings,
        trainer: str | None,
    ) -> str:
        """The whole config in our names, as YAML. What could not be converted is commented out.

        Secrets stay out of it, since reports end up in logs.
        """
        module = sys.modules.get(self.cls.__module__)
        script = Path(getattr(module, "__file__", "train.py")).name
        command = f"python {script} --config packtrain.yaml"
        lines = [f"# Save from here on as packtrain.yaml, and run: {command}"]

        shown = [name for name, value in accepted.items() if value is not None and name != "token"]
        for name in shown:
            lines.append(f"{name}: {_as_yaml(accepted[name])}")
        for name, value in defaults.items():
            lines.append(f"{name}: {_as_yaml(value)}  # {trainer}'s default")
        for key, value in self.settings.items():
            if value is not None and set(shown).isdisjoint(became[key]):
                lines.append(self._commented_out(key, value))
        return "\n".join(lines)

    def _commented_out(self, key: str, value: object) -> str:
        if _SECRET_KEY.search(key):
            value = "..."
        line = _one_line(f"# {key}: {_as_yaml(value)}".replace("'", ""))
        if key in self.needless:
            line += "  (not needed here)"
        if key in self._not_followed:
            line += "  (here it would delete or publish)"
        return line


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _as_flag(name: str, value: object) -> str:
    return f"--{name} {' '.join(map(str, listed(value)))}"


def _as_yaml(value: object) -> str:
    """One value in YAML's inline style."""
    # Inside a list, a scalar is quoted as needed and gets no end-of-document mark.
    as_list = yaml.dump(
        [value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf
    )
    return as_list.removeprefix("[").removesuffix("]\n")
