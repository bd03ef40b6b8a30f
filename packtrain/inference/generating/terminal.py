"""What generate.py prints: progress, completions, scores, and diffusion's live view."""

import io
import math
import os
import re
import shutil
import sys
import textwrap
import threading
import time
from collections.abc import Callable

from tqdm import tqdm

from packtrain.data.chat_formats import Message, with_image_parts
from packtrain.data.generated_lines import is_episode
from packtrain.inference.generating.completions_file import Record
from packtrain.inference.generating.scores_file import Scores
from packtrain.inference.metrics import Score

Show = Callable[[str], None]  # takes the whole text so far

# What ends an episode that does not end by itself, by its outcome.
LIMIT_FLAGS = {
    "out_of_turns": "see --max_turns",
    "out_of_tokens": "see --max_completion_length, or the model's context",
}
_CLEAR_BELOW = "\033[J"
_WRAP_OFF = "\033[?7l"
_WRAP_ON = "\033[?7h"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def progress_bar(total: int | None, plural: str = "completions") -> tqdm:
    """On a terminal, a bar. In a log, a line at the start, every 20 seconds, and at the end.

    Without a `total`, it only counts.
    """
    wanted = (total is None or total > 1) and os.environ.get("RANK", "0") == "0"
    if wanted and not sys.stderr.isatty():
        return _LoggedProgress(total, plural)
    return tqdm(total=total, leave=False, disable=not wanted)


class _LoggedProgress(tqdm):
    """A progress bar that prints whole lines, and never redraws one."""

    def __init__(self, total: int | None, plural: str) -> None:
        count = "{n:,} of {total:,}" if total else "{n:,}"
        super().__init__(
            total=total,
            file=io.StringIO(),  # on stderr, tqdm would erase and redraw it around every note
            bar_format=f"{count} {plural} after {{elapsed}}",
            mininterval=math.inf,
            leave=False,
            disable=False,
        )
        # A thread keeps the time, because minutes may pass in which no reply ends.
        threading.Thread(target=self.keep_logging, daemon=True).start()

    def keep_logging(self) -> None:
        while not self.disable:  # until it is closed
            time.sleep(20)
            self.refresh()

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        print(self, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """A model's text, made safe to print: a terminal must not obey its control characters."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text) if sys.stdout.isatty() else text


def print_records(records: list[Record], with_steps: bool) -> None:
    """Print each prompt and its completion, in place of writing an output file."""
    keys = ["diffusion_steps", "reasoning", "reward"] if with_steps else ["reasoning", "reward"]
    for record in records:
        notes = "".join(f"[{key}: {record[key]}]\n" for key in keys if key in record)
        prompt, text = record["prompt"], record["completion"]
        if is_episode(record):
            prompt, text = _episode_opening(record), _episode_text(record)
        print(printable(f"> {prompt}\n{notes}{text}\n"))


def _episode_opening(record: Record) -> str:
    """The last message of an episode's first prompt, which its environment may have written."""
    return _content_text(record["messages"][-1]) if "messages" in record else record["prompt"]


def _content_text(message: Message) -> str:
    """A message's content, with [image] for each of its images."""
    content = with_image_parts(message)["content"]
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "[image]") for part in content)


def _episode_text(record: Record) -> str:
    """All that follows an episode's first prompt, and how it ended unless that was by itself."""
    episode = record["episode"]
    lines = [*map(message_text, episode["earlier"]), record["completion"]]
    if episode["outcome"] != "finished":
        lines.append(ending_text(episode["outcome"], episode.get("error")))
    return "\n".join(lines)


def message_text(message: Message) -> str:
    """A message of an episode. Any but the model's follows the name of its tool, or its role."""
    if message["role"] == "assistant":
        return message["content"]
    return f"[{message.get('name') or message['role']}] {_content_text(message)}"


def ending_text(outcome: str, error: str | None) -> str:
    """Why an episode did not come to its end."""
    return f"[{outcome.replace('_', ' ')}: {error or LIMIT_FLAGS[outcome]}]"


def score_table(scores: Scores) -> str:
    """A line for each score and number of diffusion steps, with its standard error and count."""
    lines = []
    width = max(24, *(len(name) for by_name in scores.values() for name in by_name))
    for steps, by_name in scores.items():
        for name, value in by_name.items():
            label = f"{name}/{steps}" if steps and len(scores) > 1 else name
            error = count = ""
            if isinstance(value, Score):
                count = f" of {value.count:,}"
                if value.stderr is not None and value.stderr > 0:
                    error = f" ± {value.stderr:.4f}"
            lines.append(f"{label:{width}} {value:9.4f}{error:10}{count}".rstrip())
    return "\n".join(lines)


def stream(write: Callable[[Show], str]) -> str:
    """Call `write(show)`, print its text as it comes, and return that text."""
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        print(printable(text[len(shown) :]), end="", flush=True)
        shown = max(shown, text, key=len)

    try:
        text = write(show)
    finally:
        if sys.stdout.isatty():
            print(_CLEAR_BELOW, end="")  # erases the last draft of the live view
    show(text + "\n")
    return text


def draw_draft(step: int, steps: int, texts: list[str]) -> None:
    """Draw diffusion's text as it now stands, and go back up so that the next one replaces it."""
    columns, rows = shutil.get_terminal_size()
    wrapped = textwrap.wrap(printable(texts[0]), max(columns - 1, 1))
    lines = [f"[step {step}/{steps}]", *wrapped][: max(rows - 1, 1)]
    draft = "\n".join(lines) + "\n"
    go_up = f"\033[{len(lines)}A"
    # With wrapping on, a line of wide characters would take more rows than were counted.
    print(_CLEAR_BELOW + _WRAP_OFF + draft + _WRAP_ON + go_up, end="", flush=True)
