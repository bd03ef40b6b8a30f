"""What responds to a completion: reward functions, and the tools that it calls.

A reward is one of our metrics, or a user's function that was written for TRL or for verl.
This file is not called rewards.py, because that is what people call the file of their functions.
"""

import asyncio
import functools
import importlib.util
import inspect
import itertools
import json
import math
import sys
import traceback
import types
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from transformers import PreTrainedTokenizerBase, TrainerState
from transformers.utils import get_json_schema

from packtrain import console
from packtrain.data import templates
from packtrain.data.chat_formats import Message, is_message
from packtrain.data.prompts import Prompt
from packtrain.inference import metrics, tool_parsing

# The metrics that have a value for each completion, and so can be rewards.
_METRICS = ("exact_match", "f1", "final_number", "tool_call", "accuracy", "rouge", "repetition")

# ---------------------------------------------------------------- rewards


@dataclass
class Rewarded:
    """The rewards of some completions. Each list has an entry for each completion.

    None says that a function did not apply or, in `total`, that none did.
    """

    total: list[float | None] = field(default_factory=list)  # the weighted sum
    by_function: dict[str, list[float | None]] = field(default_factory=dict)  # without the weights
    # From TRL's log_extra, and the dicts that verl's functions return.
    columns: dict[str, list[object]] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)  # from TRL's log_metric


@dataclass
class _Completion:
    prompt: Prompt
    text: str
    ids: list[int]
    earlier: list[Message]  # the tool calls and results between the prompt and the text


class Rewards:
    """The functions of --reward_funcs: names of metrics, FILE.py:FUNCTION, or Python functions."""

    def __init__(
        self,
        funcs: Sequence[str | Callable],
        weights: Sequence[float],
        tokenizer: PreTrainedTokenizerBase,
        timeout: float = 600.0,
    ) -> None:
        if weights and len(weights) != len(funcs):
            raise console.UserError(
                f"--reward_weights has {len(weights)} values "
                f"for the {len(funcs)} of --reward_funcs."
            )
        self.weights = weights or [1.0] * len(funcs)
        self.tokenizer = tokenizer
        self.timeout = timeout  # seconds, for one call of a user's function
        self.funcs: dict[str, str | Callable] = {}  # by name; a metric stays a string
        for number, func in enumerate(funcs, 1):
            name = _name_of(func)
            if name in self.funcs:
                name = f"{name}_{number}"
            self.funcs[name] = func if callable(func) or func in _METRICS else _load_reward(func)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse, before any time is spent, a metric that these prompts have no references for."""
        names = [func for func in self.funcs.values() if isinstance(func, str)]
        has_references = all(prompt.references for prompt in prompts)
        metrics.check_metrics(names, has_references, flag="--reward_funcs")

    def __call__(
        self,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        step: int = 0,
        steps: int = 0,
        earlier: Sequence[list[Message]] = (),
    ) -> Rewarded:
        """Reward completions. The lists have an entry for each, and a prompt's are side by side.

        `texts` include any reasoning. Where tools were run, a text is the last turn, and `earlier`
        has the calls and results before it. Training is at `step` of `steps`.
        """
        rows = zip(prompts, texts, ids, earlier or [[]] * len(texts), strict=True)
        completions = [_Completion(*row) for row in rows]
        result = Rewarded()
        if not completions:
            return result
        state = TrainerState(global_step=step, max_steps=steps)
        for name, func in self.funcs.items():
            try:
                result.by_function[name] = self._apply(func, completions, state, result)
            except Exception as error:  # a user's code can fail in any way
                prompt = self._failing_prompt(func, completions, state)
                raise console.UserError(_failure_message(name, prompt, error)) from error
        for values in zip(*result.by_function.values(), strict=True):
            result.total.append(self._weighted_sum(values))
        return result

    def _weighted_sum(self, values: Sequence[float | None]) -> float | None:
        pairs = zip(self.weights, values, strict=True)
        terms = [weight * value for weight, value in pairs if value is not None]
        return sum(terms) if terms else None

    def _failing_prompt(
        self, func: str | Callable, completions: list[_Completion], state: TrainerState
    ) -> Prompt:
        """Find a prompt that a function fails on, by giving it each one alone."""
        for prompt, group in itertools.groupby(completions, lambda completion: completion.prompt):
            try:
                self._apply(func, list(group), state, Rewarded())
            except Exception:
                return prompt
        return completions[0].prompt

    def _apply(
        self,
        func: str | Callable,
        completions: list[_Completion],
        state: TrainerState,
        result: Rewarded,
    ) -> list[float | None]:
        """One function's value for each completion. What it logs goes into `result`."""
        if isinstance(func, str):
            return self._apply_metric(func, completions)
        if "solution_str" in inspect.signature(func).parameters:
            returned: object = _call_as_verl(func, completions, result)
        else:
            returned = _call_as_trl(func, completions, state, result)
        return _as_rewards(returned, len(completions))

    def _apply_metric(self, name: str, completions: list[_Completion]) -> list[float | None]:
        template = templates.own_template(self.tokenizer)
        texts = [completion.text for completion in completions]
        answers = [template.split_reply(text)[1] for text in texts]  # without the reasoning
        references = [completion.prompt.references for completion in completions]
        scores = metrics.score([name], texts, answers, references, self.tokenizer)
        values = scores["rougeL" if name == "rouge" else name].each
        return [None if math.isnan(value) else value for value in values]


def _name_of(func: str | Callable) -> str:
    if isinstance(func, str):
        return func.rpartition(":")[2]
    return getattr(func, "__name__", type(func).__name__)


def _load_reward(spec: str) -> Callable:
    """The function that FILE.py:FUNCTION names."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        hint = console.nearest(spec, _METRICS)
        raise console.UserError(
            f"--reward_funcs takes FILE.py:FUNCTION or {', '.join(_METRICS)}, not {spec!r}.{hint}"
        )
    module = import_file(file)
    func = getattr(module, name, None)
    if not callable(func):
        hint = console.nearest(name, vars(module))
        raise console.UserError(f"--reward_funcs: {file} has no function {name!r}.{hint}")
    return func


def _as_rewards(returned: object, count: int) -> list[float | None]:
    """What a function returned, checked to be a finite number or None for each completion."""
    values = console.listed(returned)
    rewards = [None if value is None else float(cast(float, value)) for value in values]
    are_finite = all(reward is None or math.isfinite(reward) for reward in rewards)
    if len(rewards) != count or not are_finite:
        raise console.UserError(
            f"it must give {count} finite numbers or None, and gave {str(rewards)[:100]}."
        )
    return rewards


def _failure_message(name: str, prompt: Prompt, error: Exception) -> str:
    if isinstance(error, console.UserError):
        cause = str(error)
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{error!r} at {frame.filename}:{frame.lineno}"
    where = prompt.where or "the prompt"
    return f"The reward {name} failed on {where}, {prompt.text[:100]!r}: {cause}"


# ---------------------------------------------------------------- verl's and TRL's conventions


def _call_as_verl(func: Callable, completions: list[_Completion], result: Rewarded) -> list[object]:
    """Call a function once for each completion. It returns a number, or a dict with "score"."""
    returned = _call(func, [_verl_keywords(completion) for completion in completions])
    details = [value if isinstance(value, dict) else {"score": value} for value in returned]
    for key in details[0]:
        if key != "score":
            result.columns[key] = [detail.get(key) for detail in details]
    return [detail["score"] for detail in details]


def _verl_keywords(completion: _Completion) -> dict[str, object]:
    columns = completion.prompt.columns
    reward_model = columns.get("reward_model")
    if isinstance(reward_model, dict):
        ground_truth = reward_model.get("ground_truth")
    else:
        ground_truth = next(iter(completion.prompt.references), None)
    return {
        "data_source": columns.get("data_source"),
        "solution_str": completion.text,
        "ground_truth": ground_truth,
        "extra_info": columns.get("extra_info") or {},
    }


def _call_as_trl(
    func: Callable, completions: list[_Completion], state: TrainerState, result: Rewarded
) -> object:
    """Call a function once, with a list for each column. It returns a list of numbers."""

    def log_extra(column: str, values: Iterable[object]) -> None:
        result.columns[column] = list(values)

    def log_metric(name: str, value: float) -> None:
        result.logged[name] = value

    rows = [_trl_row(completion) for completion in completions]
    names = {name for row in rows for name in row}
    columns = {name: [row.get(name) for row in rows] for name in names}
    keywords = {**columns, "log_extra": log_extra, "log_metric": log_metric, "trainer_state": state}
    [returned] = _call(func, [keywords])
    return returned


def _trl_row(completion: _Completion) -> dict[str, object]:
    """One completion's columns. A record of messages gives messages, and one of strings strings."""
    prompt = completion.prompt
    row = {"references": prompt.references, **prompt.columns, "completion_ids": completion.ids}
    own_prompt = row.pop("prompt", None)
    row.pop("completion", None)
    if not any(map(_is_conversation, prompt.columns.values())):
        return row | {"prompts": prompt.text, "completions": completion.text}

    reply: dict[str, object] = {"role": "assistant", "content": completion.text}
    calls = tool_parsing.tool_calls(completion.text)
    if calls:
        reply["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    messages = own_prompt if isinstance(own_prompt, list) else prompt.messages
    return row | {"prompts": messages, "completions": [*completion.earlier, reply]}


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and is_message(value[0])


# ---------------------------------------------------------------- tools


class Tools:
    """The tools of --tool_funcs, which holds functions and Python files."""

    def __init__(self, given: Sequence[str | Callable]) -> None:
        funcs = [func for func in given if callable(func)]
        for file in given:
            if not callable(file):
                funcs += _public_functions(import_file(file))
        if given and not funcs:
            raise console.UserError(f"--tool_funcs {given[0]} defines no function.")
        self.funcs = {func.__name__: func for func in funcs}
        try:
            self.schemas = [get_json_schema(func) for func in self.funcs.values()]
        except Exception as error:  # transformers has several kinds for this
            raise console.UserError(
                f"--tool_funcs: {error}. A tool needs type hints and a docstring."
            ) from error

    def __call__(self, name: str, arguments: dict[str, object]) -> str:
        """Run a tool, and return its result as text.

        An exception is a result too, which the model may learn from.
        """
        func = self.funcs.get(name)
        if not func:
            return f"There is no tool called {name}."
        # A template that gives each argument a tag writes the text "12" and the number 12 alike.
        keywords = dict(arguments)
        for key, value in arguments.items():
            if func.__annotations__.get(key) in (str, "str") and not isinstance(value, str):
                keywords[key] = json.dumps(value)
        try:
            [result] = _await_all([func(**keywords)])
            return str(result)
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {error}"


def _public_functions(module: types.ModuleType) -> list[Callable]:
    """The functions that a file itself defines, without lambdas and names that start with _."""
    funcs: list[Callable] = []
    for value in vars(module).values():
        if not inspect.isroutine(value) or value.__module__ != module.__name__:
            continue
        if value.__name__.isidentifier() and not value.__name__.startswith("_"):
            funcs.append(value)
    return funcs


# ---------------------------------------------------------------- running a user's code


def import_file(file: str) -> types.ModuleType:
    """Import a user's Python file, once, under a name that hides no other module.

    It may import the files beside it.
    """
    path = Path(file).expanduser().resolve()
    name = path.as_posix().replace(".", "_")
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.path.append(str(path.parent))
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except Exception as error:
        del sys.modules[name]
        raise console.UserError(
            f"{file} can't be imported: {type(error).__name__}: {error}"
        ) from error
    return sys.modules[name]


def _call(func: Callable, calls: list[dict[str, object]]) -> list[object]:
    """Call a function with each dict of keywords, leaving out those that it doesn't take."""
    parameters = inspect.signature(func).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    results = []
    for keywords in calls:
        taken = {key: value for key, value in keywords.items() if takes_any or key in parameters}
        results.append(func(**taken))
    return _await_all(results)


def _await_all(results: list[object]) -> list[object]:
    """The values of one function's calls. If it is async, the calls run together."""
    if not isinstance(results[0], Awaitable):
        return results

    async def together() -> list[object]:
        return await asyncio.gather(*cast(list[Awaitable[object]], results))

    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has a loop running
        return thread.submit(_event_loop().run_until_complete, together()).result()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a function's client may be bound to it."""
    return asyncio.new_event_loop()
