"""Flags and config files."""

import dataclasses
import gc
import inspect
import math
import os
import re
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import jobs
import numpy as np
import pytest

from packtrain import __main__ as launcher
from packtrain import cli, console, flag_types
from packtrain.data import cache
from packtrain.flags.data import DataArguments

SCRIPTS = [name for name in launcher._commands() if name not in ("bench", "flag_reference")]


@dataclass
class Args(cli.Arguments):
    model: str = ""  # what to load
    data: list[str] = field(default_factory=list)
    learning_rate: float | None = None
    max_steps: int = 3
    packed: bool = True
    optim: Literal["adamw", "sgd"] = "adamw"


def test_spellings():
    words = ["--model-name-or-path=a-b", "--data_path", "x", "y"]
    words += ["--learning-rate", "1e-4", "--packed", "false"]
    assert cli.parse(Args, words) == Args("a-b", ["x", "y"], 1e-4, packed=False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "model: no\ndata: 010\nlearning-rate: 1e-4\nmax_steps: 5"),
        ("a.json", '{"model": "no", "data": ["010"], "learning_rate": 1e-4, "max_steps": 5}'),
    ],
)
def test_flags_override_a_config_whose_text_stays_text(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    args = cli.parse(Args, ["--max_steps", "7", "--config", tmp_path / name])
    assert args == Args("no", ["010"], 1e-4, 7)


def test_the_config_file_is_recorded_and_is_no_flag(tmp_path):
    (tmp_path / "a.yaml").write_text("max_steps: 5")
    args = cli.parse(Args, ["--config", tmp_path / "a.yaml"])
    assert args.config == str(tmp_path / "a.yaml")
    assert "config" not in dataclasses.asdict(args)
    assert Args().config is None


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        ("--max_step 1", "{}", "Did you mean --max_steps?"),
        ("--max_steps 1.5", "{}", "--max_steps takes a whole number"),
        ("--learning_rate nan", "{}", "a finite number"),
        ("--optim adam", "{}", "Did you mean adamw?"),
        ("--packed maybe", "{}", "true or false"),
        ("--model", "{}", "expected one argument"),
        ("", "lerning_rate: 1", "unknown key lerning_rate. Did you mean learning_rate?"),
        ("", "model: [a, b]", "takes one value"),
        ("", "- a list", "must map"),
        ("", "a: [", "can't be read"),
    ],
)
def test_a_mistake_is_named(tmp_path, words, config, message):
    (tmp_path / "a.yaml").write_text(config)
    with pytest.raises(console.UserError) as caught:
        cli.parse(Args, ["--config", tmp_path / "a.yaml", *words.split()])
    assert message in str(caught.value)


def test_a_mistake_ends_with_status_2_and_a_bug_with_its_traceback(monkeypatch, capsys):
    def refuse(args):
        raise console.UserError("no")

    monkeypatch.setattr("sys.argv", ["script"])
    with pytest.raises(SystemExit, match="2"):
        cli.run(refuse, Args)
    assert capsys.readouterr().err == "error: no\n"
    with pytest.raises(ZeroDivisionError):
        cli.run(lambda args: 1 / 0, Args)


def test_escape_codes_and_bytes_that_are_not_utf8_are_spelled_out(capsys):
    text = "\x1b[2J\x9b\a\r" + os.fsdecode(b"caf\xe9") + "\n\t⟦é⟧"
    shown = r"\x1b[2J\x9b\x07\rcaf\udce9" + "\n\t⟦é⟧"
    console.say(text)
    console.notice(text)
    assert capsys.readouterr() == (f"{shown}\n", f"note: {shown}\n")
    assert str(console.UserError(text)) == shown


def test_help_shows_comments_choices_and_defaults(capsys):
    with pytest.raises(SystemExit):
        cli.parse(Args, ["--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "what to load" in shown and "[adamw | sgd] (default: adamw)" in shown


def test_help_shows_a_redeclared_flag_once_and_first_and_a_switch_with_three_states(capsys):
    @dataclass
    class Fork(Args):
        compile: bool | None = None
        model: str = ""

    with pytest.raises(SystemExit):
        cli.parse(Fork, ["--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "Flags: --compile [true|false] --model TEXT" in shown
    assert shown.count("what to load") == 1
    assert cli.parse(Fork, []).compile is None
    assert cli.parse(Fork, ["--compile"]).compile is True
    assert cli.parse(Fork, ["--compile=no"]).compile is False


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("model", Path("a"), "a"),
        ("model", None, ""),
        ("data", "ab", ["ab"]),
        ("data", Path("a"), ["a"]),
        ("data", ("a", Path("b")), ["a", "b"]),
        ("data", np.array(["a", "b"]), ["a", "b"]),
        ("data", None, []),
        ("learning_rate", 1, 1.0),
        ("learning_rate", np.float32(0.5), 0.5),
        ("learning_rate", math.inf, math.inf),
        ("max_steps", np.int64(5), 5),
        ("max_steps", 1e3, 1000),
        ("packed", np.False_, False),
        ("packed", 0, False),
        ("packed", "false", False),
    ],
)
def test_python_values_become_what_a_flag_would_give(name, given, expected):
    assert repr(getattr(Args(**{name: given}), name)) == repr(expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optim": "adam"}, "--optim takes one of adamw, sgd, not 'adam'. Did you mean adamw?"),
        ({"max_steps": 1.5}, "--max_steps takes a whole number"),
        ({"max_steps": True}, "--max_steps takes a whole number"),
        ({"max_steps": None}, "--max_steps takes one value"),
        ({"learning_rate": math.nan}, "--learning_rate takes a finite number"),
        ({"packed": "maybe"}, "--packed takes true or false"),
        ({"model": ["a"]}, "--model takes a string or a Path, not list"),
        ({"data": ["a", 1]}, "--data takes a string or a Path, not int"),
    ],
)
def test_a_mistake_in_python_is_named(given, message):
    with pytest.raises(console.UserError, match=re.escape(message)):
        Args(**given)


def test_a_forks_fields_are_checked_where_the_command_line_knows_their_type():
    @dataclass
    class Fork(Args):
        layers: list[int] = field(default_factory=list)
        limit: int = None
        reward: Callable | None = None
        size: int | str = 1
        betas: list[tuple[float, float]] = field(default_factory=list)
        teacher: "Unimported" = None  # noqa: F821

    odd = {"reward": len, "size": "auto", "betas": ((0.9, 0.99),), "teacher": 3}
    assert vars(Fork(layers=2, **odd)) == vars(Args()) | {"layers": [2], "limit": None} | odd
    with pytest.raises(console.UserError, match="--layers takes a whole number"):
        Fork(layers=["last"])


def test_data_takes_a_path_and_a_token_may_be_a_switch_as_on_the_hub():
    args = DataArguments(data=Path("a"), validation_file="b", token=True)
    assert (args.data, args.validation_file, args.token) == (["a"], ["b"], True)
    message = r"test_file takes names of files or a datasets\.Dataset, not a dict"
    with pytest.raises(console.UserError, match=message):
        DataArguments(test_file=[{"text": "a"}])


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_opens_with_the_scripts_own_flags(script, capsys):
    cls = jobs.script_module(script).Args
    with pytest.raises(SystemExit):
        cli.parse(cls, ["--help"])
    shown = re.findall(r"^  --(\w+)", capsys.readouterr().out, flags=re.MULTILINE)
    own = [name for name in inspect.get_annotations(cls) if name in flag_types.hints(cls)]
    assert shown[: len(own)] == own
    assert len(set(shown)) == len(shown)
    assert any(name.startswith("model") for name in shown[:3])


MEANT_TO_DIFFER = {"train_masked": {"exchanges", "pad_to_max_target_length"}}
MEANT_TO_DIFFER["train_diffusion"] = MEANT_TO_DIFFER["train_masked"] | {"attention"}
MEANT_TO_DIFFER["generate"] = {"max_completion_length"}
MEANT_TO_DIFFER["serve"] = {"seed"}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_redeclared_flag_keeps_its_type_its_default_and_the_cache_key(script):
    def declared(owner, name):
        is_flag = owner.__dataclass_fields__[name].init
        return typing.get_type_hints(owner)[name], flag_types.default(owner, name), is_flag

    def keyed_flags(owner):
        return set(cache._keyed_flags(owner.__new__(owner)))

    cls = jobs.script_module(script).Args
    inherited = set()
    differing = set()
    for base in filter(dataclasses.is_dataclass, cls.__mro__[1:]):
        for name in inspect.get_annotations(base).keys() & base.__dataclass_fields__.keys():
            inherited.add(name)
            if declared(cls, name) != declared(base, name):
                differing.add(name)
    assert differing == MEANT_TO_DIFFER.get(script, set())
    if issubclass(cls, DataArguments):
        plain = dataclasses.make_dataclass("Plain", [], bases=cls.__bases__)
        assert keyed_flags(cls) & inherited == keyed_flags(plain)


def test_garbage_is_collected_again_once_a_script_has_its_flags(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fork.py"])
    cli.start(cli.Arguments)
    was_paused = not gc.isenabled()
    cli.parse(cli.Arguments)
    assert was_paused and gc.isenabled()
