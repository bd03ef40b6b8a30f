"""The bookkeeping of generate.py: which process writes which completion, and what is done.

A `Task` is one completion to write. A `Job` is all the tasks of a command. It shares them among
the processes and saves each completion as it ends, so that a stopped job can go on.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from transformers import PreTrainedTokenizerBase

from packtrain import console, distributed, stopping
from packtrain.data.generated_lines import is_episode
from packtrain.data.prompts import Prompt
from packtrain.data.reply_parser import parser_for
from packtrain.inference.generating import completions_file, terminal
from packtrain.inference.generating.completions_file import Record
from packtrain.inference.generating.progress_file import ProgressFile
from packtrain.inference.sampling import Reply


@dataclass
class Task:
    """One sample of one prompt. Its draws depend only on the seed and on these two numbers."""

    prompt: Prompt
    prompt_index: int  # the prompt's place in the whole input
    sample: int = 0


class OnDone(Protocol):
    """Takes a task's place in the list, its text and its reply.

    For an episode those are of its last turn, and `played` has the other keys of its line.
    """

    def __call__(self, row: int, text: str, reply: Reply, played: Record | None = None) -> None: ...


# Completes tasks in a number of diffusion steps, and passes each one on as it ends.
Writer = Callable[[list[Task], int | None, OnDone], object]


def tasks_for(prompts: list[Prompt], samples: int) -> list[Task]:
    """So many tasks for each prompt, side by side."""
    tasks = []
    for index, prompt in enumerate(prompts):
        tasks += [Task(prompt, index, sample) for sample in range(samples)]
    return tasks


def note_cut_short(finish_reasons: Sequence[str | None]) -> None:
    """Say so if any of these completions ran out of tokens before it ended."""
    cut = finish_reasons.count("length")
    if not cut:
        return
    which = f"{cut:,} of {len(finish_reasons):,} completions were"
    if len(finish_reasons) == 1:
        which = "the answer was"
    console.notice(f"{which} cut short, by --max_new_tokens or by the model's context.")


def note_limits(records: list[Record]) -> None:
    """Say how many of a job's completions or episodes a limit has ended."""
    outcomes = [record["episode"]["outcome"] for record in records if is_episode(record)]
    if not outcomes:
        note_cut_short([record.get("finish_reason") for record in records])
        return
    episodes = console.counted(len(outcomes), "episode")
    for outcome, remedy in terminal.LIMIT_FLAGS.items():
        if count := outcomes.count(outcome):
            console.notice(f"{count:,} of {episodes} ran {outcome.replace('_', ' ')}: {remedy}.")
    endings = zip(outcomes, (record["finish_reason"] for record in records), strict=True)
    if count := list(endings).count(("finished", "length")):
        console.notice(f"the last reply was cut short in {count:,} of {episodes}.")


@dataclass
class Completion:
    """A finished task."""

    task: Task
    steps: int | None  # of diffusion
    text: str
    ids: list[int]
    finish_reason: str | None  # None in a diffusion job that version 0.1.0 began
    played: Record | None = None  # the keys that an episode adds to its line, or changes there

    def as_record(self, tokenizer: PreTrainedTokenizerBase) -> Record:
        """Its line of the output, which train.py reads as a chat that ends in the completion."""
        prompt = self.task.prompt
        context = [] if self.played else prompt.input_ids  # an episode's text is whole already
        reply = parser_for(tokenizer).parse(self.text, context, prompt.tools)
        record = {
            "prompt_index": self.task.prompt_index,
            "prompt": prompt.text,
            "completion": reply.body,
            "references": prompt.references,
        }
        optional = {
            "reasoning": reply.reasoning,
            "raw_completion": reply.text if reply.text != reply.body else None,
            "finish_reason": self.finish_reason,
            "diffusion_steps": self.steps,
            "messages": prompt.as_record(),
            "tools": prompt.tools,
            "prompted_with": prompt.template_kwargs,
        }
        record |= {key: value for key, value in optional.items() if value}
        record |= self.played or {}
        return completions_file.with_columns(record, prompt.columns)


class Job:
    """All the tasks of a command, and the completions so far. Every process has the same."""

    def __init__(
        self,
        tasks: list[Task],
        tokenizer: PreTrainedTokenizerBase,
        world: distributed.World,
        progress: ProgressFile | None,
    ) -> None:
        self.tasks = tasks
        self.tokenizer = tokenizer
        self.world = world
        self.progress = progress
        # Lines of the progress file, by their task's number and their diffusion steps.
        self.entries: dict[tuple[int, int | None], Record] = {}
        if progress and progress.entries:
            self.entries = {(entry["number"], entry["steps"]): entry for entry in progress.entries}
            console.say(
                f"Going on after the {len(self.entries):,} completions of a job that was stopped."
            )

    def complete(self, write: Writer, steps: int | None, show_progress: bool) -> float:
        """Write this process's tasks and gather the others'. Returns the seconds that it took."""
        numbers = self._numbers_to_write(steps)
        started = time.perf_counter()
        with terminal.progress_bar(len(numbers) if show_progress else 0) as bar:

            def on_done(row: int, text: str, reply: Reply, played: Record | None = None) -> None:
                self._save(numbers[row], steps, text, reply, played)
                bar.update()
                stopping.check()

            write([self.tasks[number] for number in numbers], steps, on_done)
        for entries in self.world.gather(dict(self.entries)):
            self.entries |= entries
        return time.perf_counter() - started

    def _numbers_to_write(self, steps: int | None) -> list[int]:
        """This process's unfinished tasks. It takes every nth prompt, with all its samples."""
        numbers = []
        for number, task in enumerate(self.tasks):
            is_mine = task.prompt_index % self.world.size == self.world.rank
            if is_mine and (number, steps) not in self.entries:
                numbers.append(number)
        return numbers

    def _save(
        self, number: int, steps: int | None, text: str, reply: Reply, played: Record | None
    ) -> None:
        entry: Record = {
            "number": number,
            "steps": steps,
            "text": text,
            "ids": reply.ids,
            "finish_reason": reply.finish_reason,
        }
        if played:
            entry["played"] = played
        self.entries[number, steps] = entry
        is_lost = played and "error" in played["episode"]  # a job that goes on plays it again
        if self.progress and not is_lost:
            self.progress.add(entry)

    def completions(self, step_counts: list[int | None]) -> list[Completion]:
        """The finished completions, in the order of the input and then of `step_counts`."""
        completions = []
        for number, task in enumerate(self.tasks):
            for steps in step_counts:
                entry = self.entries.get((number, steps))
                if entry:
                    written = entry["text"], entry["ids"], entry["finish_reason"]
                    completions.append(Completion(task, steps, *written, entry.get("played")))
        return completions

    @contextlib.contextmanager
    def printed_if_stopped(self, step_counts: list[int | None]) -> Iterator[None]:
        """For a job with no output file: print what is finished if the block ends early."""
        with stopping.catching(None):
            try:
                with stopping.working_alone():
                    yield
            except BaseException as error:
                records = [one.as_record(self.tokenizer) for one in self.completions(step_counts)]
                terminal.print_records(records, with_steps=len(step_counts) > 1)
                if isinstance(error, stopping.Stopped):
                    sys.exit(128 + stopping.received_by_any())
                raise
