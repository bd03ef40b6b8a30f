"""What answers a completion: rewards, from metrics or from functions written for TRL or verl; and tools.

It is not called rewards.py, because that is what people call the file of their own functions.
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
from collections.abc import Awaitable, Callable, Sequence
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
from packtrain.inference import metrics

_METRICS = ("exact_match", "f1", "final_number", "tool_call", "accuracy", "rouge", "repetition")
# Its prompt, text, tokens and earlier turns.
_Completion = tuple[Prompt, str, list[int], list[Message]]


@dataclass
class Rewarded:
    """Each list has an entry for each completion. None says that a function, or every one, did not apply."""

    total: list[float | None] = field(default_factory=list)  # the weighted sum
    by_function: dict[str, list[float | None]] = field(default_factory=dict)  # without the weights
    # From TRL's log_extra, and verl's dicts.
    columns: dict[str, list[object]] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)  # from TRL's log_metric


class Rewards:
    """--reward_funcs: names of metrics, FILE.py:FUNCTION, or functions."""

    def __init__(
        self,
        funcs: Sequence[str | Callable],
        weights: Sequence[float],
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        if weights and len(weights) != len(funcs):
            raise console.UserError(
                f"--reward_weights has {len(weights)} values for the {len(funcs)} of --reward_funcs."
            )
        self.weights, self.tokenizer = weights or [1.0] * len(funcs), tokenizer
        self.funcs: dict[str, str | Callable] = {}
        for number, func in enumerate(funcs, 1):
            name = (
                func.rpartition(":")[2]
                if isinstance(func, str)
                else getattr(func, "__name__", type(func).__name__)
            )
            found = func if callable(func) or func in _METRICS else _find(func)
            self.funcs[f"{name}_{number}" if name in self.funcs else name] = found

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse, before any time is spent, a metric that these prompts have no references for."""
        names = [func for func in self.funcs.values() if isinstance(func, str)]
        metrics.check_metrics(
            names, all(prompt.references for prompt in prompts), flag="--reward_funcs"
        )

    def __call__(
        self, prompts: Sequence[Prompt], texts: Sequence[str], ids: Sequence[list[int]], step: int = 0, steps: int = 0,
        earlier: Sequence[list[Message]] = (),
    ) -> Rewarded:  # fmt: skip
        """One prompt for each completion, with a prompt's completions side by side. `texts` include any reasoning.

        Where tools were run, a text is the last turn, and `earlier` has the calls and results before it.
        """
        completions, result = (
            list(zip(prompts, texts, ids, earlier or [[]] * len(texts), strict=True)),
            Rewarded(),
        )
        state = TrainerState(global_step=step, max_steps=steps)
        for name, func in self.funcs.items() if completions else ():
            try:
                result.by_function[name] = self._values(func, completions, state, result)
            except Exception as error:  # a user's code can fail in any way
                prompt, frame = (
                    self._culprit(func, completions, state),
                    traceback.extract_tb(error.__traceback__)[-1],
                )
                cause = (
                    error
                    if isinstance(error, console.UserError)
                    else f"{error!r} at {frame.filename}:{frame.lineno}"
                )
                asked = f"{prompt.where or 'the prompt'}, {prompt.text[:100]!r}"
                raise console.UserError(f"The reward {name} failed on {asked}: {cause}") from error
        for values in zip(*result.by_function.values(), strict=True):
            parts = [
                weight * value
                for weight, value in zip(self.weights, values, strict=True)
                if value is not None
            ]
            result.total.append(sum(parts) if parts else None)
        return result

    def _culprit(
        self, func: str | Callable, completions: list[_Completion], state: TrainerState
    ) -> Prompt:
        """A function is given all prompts at once. To tell which one it fails on, give it each alone."""
        for prompt, group in itertools.groupby(completions, key=lambda completion: completion[0]):
            try:
                self._values(func, list(group), state, Rewarded())
            except Exception:
                return prompt
        return completions[0][0]

    def _values(
        self,
        func: str | Callable,
        completions: list[_Completion],
        state: TrainerState,
        result: Rewarded,
    ) -> list[float | None]:
        prompts, texts, ids, earlier = map(list, zip(*completions, strict=True))
        if isinstance(func, str):
            answers = [
                templates.own_template(self.tokenizer).split_reply(text)[1] for text in texts
            ]
            scores = metrics.score(
                [func], texts, answers, [prompt.references for prompt in prompts], self.tokenizer
            )
            return [
                None if math.isnan(x) else x
                for x in scores["rougeL" if func == "rouge" else func].each
            ]
        if "solution_str" in inspect.signature(func).parameters:
            answered = _call(func, list(map(_for_verl, prompts, texts)))
            details = [value if isinstance(value, dict) else {"score": value} for value in answered]
            result.columns |= {
                key: [x.get(key) for x in details]
                for x in details[:1]
                for key in x
                if key != "score"
            }
            values: object = [x["score"] for x in details]
        else:
            rows = list(map(_for_trl, prompts, texts, ids, earlier))
            given: dict[str, object] = {
                key: [row.get(key) for row in rows] for key in set().union(*rows)
            }
            given["log_extra"] = lambda column, values: result.columns.update(
                {column: list(values)}
            )
            given["log_metric"] = lambda name, value: result.logged.update({name: value})
            [values] = _call(func, [given | {"trainer_state": state}])
        numbers = [
            None if value is None else float(cast(float, value)) for value in console.listed(values)
        ]
        if len(numbers) != len(texts) or not all(math.isfinite(number or 0) for number in numbers):
            raise console.UserError(
                f"it must give {len(texts)} finite numbers or None, and gave {str(numbers)[:100]}."
            )
        return numbers


def _for_verl(prompt: Prompt, text: str) -> dict[str, object]:
    rule = prompt.columns.get("reward_model")
    truth = (
        rule.get("ground_truth") if isinstance(rule, dict) else next(iter(prompt.references), None)
    )
    source, extra = prompt.columns.get("data_source"), prompt.columns.get("extra_info") or {}
    return {"data_source": source, "solution_str": text, "ground_truth": truth, "extra_info": extra}


def _for_trl(
    prompt: Prompt, text: str, ids: list[int], earlier: list[Message]
) -> dict[str, object]:
    """A record of messages gives messages, and one of strings gives strings."""
    row = {"references": prompt.references} | prompt.columns | {"completion_ids": ids}
    asked, _ = row.pop("prompt", None), row.pop("completion", None)
    if not any(
        isinstance(value, list) and value and is_message(value[0])
        for value in prompt.columns.values()
    ):
        return row | {"prompts": prompt.text, "completions": text}
    calls = [{"type": "function", "function": call} for call in metrics.tool_calls(text)]
    reply = {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})
    return row | {
        "prompts": asked if isinstance(asked, list) else prompt.messages,
        "completions": [*earlier, reply],
    }


class Tools:
    """--tool_funcs: functions, and files. A file offers those it defines, unless a name starts with an underscore."""

    def __init__(self, given: Sequence[str | Callable]) -> None:
        funcs = [func for func in given if callable(func)]
        for module in (import_file(file) for file in given if not callable(file)):
            own = [
                x
                for x in vars(module).values()
                if inspect.isroutine(x) and x.__module__ == module.__name__
            ]
            funcs += [
                func
                for func in own
                if func.__name__.isidentifier() and not func.__name__.startswith("_")
            ]
        if given and not funcs:
            raise console.UserError(f"--tool_funcs {given[0]} defines no function.")
        self.funcs = {func.__name__: func for func in funcs}
        try:
            self.schemas = list(map(get_json_schema, self.funcs.values()))
        except Exception as error:  # transformers has several kinds for this
            raise console.UserError(
                f"--tool_funcs: {error}. A tool needs type hints and a docstring."
            ) from error

    def __call__(self, name: str, arguments: dict[str, object]) -> str:
        """The result as text. An exception is a result too, which the model may learn from."""
        if not (func := self.funcs.get(name)):
            return f"There is no tool called {name}."
        # A template that gives each argument a tag writes the text "12" and the number 12 alike.
        texts = [key for key in arguments if func.__annotations__.get(key) in (str, "str")]
        given = arguments | {
            key: json.dumps(arguments[key]) for key in texts if not isinstance(arguments[key], str)
        }
        try:
            return str(_awaited([func(**given)])[0])
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {error}"


def _call(func: Callable, calls: list[dict[str, object]]) -> list[object]:
    """With those of the keywords that it takes. The calls of an async function run together."""
    taken = inspect.signature(func).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in taken.values())
    return _awaited(
        [func(**{key: x for key, x in call.items() if takes_any or key in taken}) for call in calls]
    )


def _awaited(results: list) -> list[object]:
    if not isinstance(results[0], Awaitable):
        return results

    async def together() -> list[object]:
        return await asyncio.gather(*results)

    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has a loop running
        return thread.submit(_loop().run_until_complete, together()).result()


# One for all calls, since a function's client may be bound to it.
_loop = functools.cache(asyncio.new_event_loop)


def _find(spec: str) -> Callable:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        hint = console.nearest(spec, _METRICS)
        raise console.UserError(
            f"--reward_funcs takes FILE.py:FUNCTION or {', '.join(_METRICS)}, not {spec!r}.{hint}"
        )
    if not callable(func := getattr(module := import_file(file), name, None)):
        raise console.UserError(
            f"--reward_funcs: {file} has no function {name!r}.{console.nearest(name, vars(module))}"
        )
    return func


def import_file(file: str) -> types.ModuleType:
    """A user's Python file, run once, under a name that hides no other module. It may import the files beside it."""
    path = Path(file).expanduser().resolve()
    if (name := path.as_posix().replace(".", "_")) not in sys.modules:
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
