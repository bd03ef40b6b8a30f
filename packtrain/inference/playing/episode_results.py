"""What is kept of an episode once it has ended, and the figures that describe many."""

import math
import os
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from packtrain import console
from packtrain.data import images
from packtrain.data.chat_formats import Message, with_image_parts
from packtrain.data.prompt_rendering import Prompt
from packtrain.data.records import BadRecord
from packtrain.data.reply_parser import ParsedReply
from packtrain.data.template_jinja import Tools
from packtrain.inference.playing import transcripts
from packtrain.inference.playing.episodes import Episode, Outcome, Turn
from packtrain.inference.playing.transcripts import Branch
from packtrain.inference.user_code import Failure

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_NO_REPLY = ParsedReply(text="", reasoning="", body="", answer="")


@dataclass(kw_only=True)
class Result:
    """An ended episode. Without its environment, it can be sent to another process."""

    prompt: Prompt
    outcome: Outcome
    error: str | None  # why it failed or timed out, in a line
    traceback: str  # of that error, if there is more to say than the line
    cut_short: bool

    # For training.
    branches: list[Branch]
    sampled_tokens: int
    prompt_tokens: int  # in its first call

    # For the reward functions.
    reply: ParsedReply  # the last one
    ids: list[int]  # those of the last call after the first prompt, and then the reply's
    opening: list[Message] | None  # the first call's messages, where they are not the prompt's
    earlier: list[Message]  # between those and the last reply
    environment: object
    reward: float | None  # what the environment or the agent gave

    # For the logs.
    messages: list[Message]  # the whole of the last conversation
    side_conversations: list[list[Message]]  # those that an agent left, or rewrote
    tools: Tools
    turns: int
    calls: int
    failed_calls: int

    @classmethod
    def of(cls, episode: Episode) -> Self:
        turns = episode.turns
        has_own_opening = episode.opening != transcripts.opening(episode.prompt)
        return cls(
            prompt=episode.prompt,
            outcome=episode.outcome,
            error=None if episode.error is None else str(Failure(episode.error)),
            traceback=_users_traceback(episode.error),
            cut_short=episode.cut_short,
            branches=episode.transcript.branches(),
            sampled_tokens=episode.sampled_tokens,
            prompt_tokens=len(turns[0].context) if turns else 0,
            reply=turns[-1].parsed if turns else _NO_REPLY,
            ids=_ids_after_prompt(turns),
            opening=episode.opening if has_own_opening else None,
            earlier=_earlier_messages(episode),
            environment=episode.environment,
            reward=episode.reward if episode.error is None else None,
            messages=episode.messages,
            side_conversations=_side_conversations(turns),
            tools=episode.tools,
            turns=len(turns),
            calls=episode.calls,
            failed_calls=episode.failed_calls,
        )

    @property
    def is_lost(self) -> bool:
        """Whether it failed or timed out. It then gets no reward, and is not trained on."""
        return self.error is not None

    def transcript(self) -> dict[str, object]:
        """The keys that a saved line has for an episode that may have several turns."""
        line: dict[str, object] = {"outcome": self.outcome, "turns": self.turns}
        line["messages"] = list(map(with_image_parts, self.messages))
        if self.tools:
            line["tools"] = list(self.tools)
        if self.side_conversations:
            line["side_conversations"] = self.side_conversations
        if self.error:
            line["error"] = self.error
        return line


def _ids_after_prompt(turns: list[Turn]) -> list[int]:
    if not turns:
        return []
    first, last = turns[0], turns[-1]
    added = last.context[_shared_length(first.context, last.context) :]
    return images.plain_ids(added).tolist() + last.reply.ids


def _earlier_messages(episode: Episode) -> list[Message]:
    """The last call's messages after the first's. A reply's content is all that it wrote."""
    if not episode.turns:
        return []
    messages = list(episode.turns[-1].messages)
    for turn in episode.turns:
        place = len(turn.messages)
        if messages[place : place + 1] == [turn.message]:
            messages[place] = turn.message | {"content": turn.parsed.text}
            messages[place].pop("reasoning_content", None)
    return messages[_shared_length(episode.opening, messages) :]


def _side_conversations(turns: list[Turn]) -> list[list[Message]]:
    """The conversations that no later call went on with, except for the last."""
    ends: list[Turn] = []
    for turn in reversed(turns):
        length = len(turn.messages)
        longer = [end.messages for end in ends if len(end.messages) > length]
        if not any(messages[:length] == turn.messages for messages in longer):
            ends.append(turn)
    return [[*turn.messages, turn.message] for turn in reversed(ends[1:])]


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items two sequences begin with alike."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _users_traceback(error: BaseException | None) -> str:
    """An error's traceback without this package's frames, unless it has no others."""
    if error is None or isinstance(error, console.UserError | BadRecord):
        return ""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    return "".join(traceback.format_list(theirs or frames))


# ---------------------------------------------------------------- many episodes


def statistics(episodes: Sequence[Result]) -> dict[str, float]:
    """The figures of episodes that may have several turns. Those of tools have TRL's names."""
    count = len(episodes)
    outcomes = [episode.outcome for episode in episodes]
    figures = {
        "episodes/mean_turns": sum(episode.turns for episode in episodes) / count,
        "episodes/out_of_turns_ratio": outcomes.count("out_of_turns") / count,
        "episodes/failed_ratio": outcomes.count("failed") / count,
        "episodes/timed_out_ratio": outcomes.count("timed_out") / count,
    }
    if any(episode.tools or episode.calls for episode in episodes):
        calls = sum(episode.calls for episode in episodes)
        failed_calls = sum(episode.failed_calls for episode in episodes)
        figures["tools/call_frequency"] = calls / count
        figures["tools/failure_frequency"] = failed_calls / max(calls, 1)
    return figures


def entropy(episodes: Sequence[Result]) -> float:
    """The mean surprise of the draws, which estimates a token's entropy."""
    branches = [branch for episode in episodes for branch in episode.branches]
    drawn = [value for branch in branches for value in branch.log_probs if not math.isnan(value)]
    return -math.fsum(drawn) / len(drawn) if drawn else math.nan


def why_all_are_lost(episodes: Sequence[Result]) -> console.UserError | None:
    """The error to stop with if no episode is left to reward. It has the first traceback."""
    if not all(episode.is_lost for episode in episodes):
        return None
    first = next((episode for episode in episodes if episode.traceback), episodes[0])
    message = f"No episode came to its end. {_what_happened(first)}"
    if first.traceback:
        message += f"\nTraceback (most recent call last):\n{first.traceback}{first.error}"
    return console.UserError(message)


def note_losses(episodes: Sequence[Result], noted: set[str]) -> None:
    """Say why episodes were lost, once for each kind of error. `noted` has those that were said."""
    for episode in episodes:
        kind = episode.traceback or episode.outcome
        if episode.is_lost and kind not in noted:
            noted.add(kind)
            last_frame = episode.traceback.rpartition("  File ")[2].partition("\n")[0]
            place = f" ({last_frame})" if last_frame and _PACKAGE not in last_frame else ""
            console.notice(f"an episode gets no reward. {_what_happened(episode)}{place}")


def _what_happened(episode: Result) -> str:
    where = episode.prompt.where or "the prompt"
    return f"One of {where} {episode.outcome.replace('_', ' ')}: {episode.error}"
