"""What a line of generate.py's output holds of an episode. data/generated_lines.py reads it back.

An episode is stored as chats, in which each reply that the model wrote follows the very messages
that it was written to. That is one chat, unless an agent rewrote its history or began another.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from packtrain.data.chat_formats import Message
from packtrain.data.generated_lines import EPISODE_VERSION, is_episode
from packtrain.data.items import Chat
from packtrain.data.prompts import Prompt
from packtrain.data.reply_parser import ParsedReply
from packtrain.data.template_jinja import Tools
from packtrain.data.templates import with_system_prompt
from packtrain.inference.generating.completions_file import Record, prompt_of
from packtrain.inference.playing import episode_results
from packtrain.inference.playing.episode_results import Result
from packtrain.inference.playing.episodes import Episode, Turn
from packtrain.inference.playing.transcripts import is_echo


def line_keys(episode: Episode, result: Result) -> Record:
    """The keys that an episode adds to the line of its last reply, or changes there."""
    keys: Record = {"finish_reason": _finish_reason(result)}
    is_joined_text = episode.prompt.text and not episode.prompt.messages
    if result.opening and not is_joined_text:
        keys["messages"] = _as_prompted(result.opening, episode)
    if result.tools:
        keys["tools"] = list(result.tools)
    keys["episode"] = {
        "format_version": EPISODE_VERSION,
        "outcome": result.outcome,
        **({"error": result.error} if result.is_lost else {}),
        "turns": result.turns,
        "calls": result.calls,
        "failed_calls": result.failed_calls,
        "reward": result.reward,
        "chats": [_as_stored(chat, episode) for chat in _merged(episode.turns)],
        "earlier": result.earlier and episode.prompt.as_record(result.earlier),
    }
    return keys


def _finish_reason(result: Result) -> str:
    if result.is_lost:
        return "error"
    return "length" if result.cut_short or result.outcome != "finished" else "stop"


def result_of(line: Record, prompt: Prompt) -> Result:
    """What a line keeps of its episode for rewards and figures. That is none of its tokens."""
    episode = line["episode"]
    text = line["completion"]
    return Result(
        prompt=prompt,
        outcome=episode["outcome"],
        error=episode.get("error"),
        traceback="",
        cut_short=line.get("finish_reason") == "length" and episode["outcome"] != "out_of_turns",
        branches=[],
        sampled_tokens=0,
        prompt_tokens=0,
        reply=ParsedReply(text=text, reasoning="", body=text, answer=text),
        ids=[],
        opening=prompt.messages or None,
        earlier=episode["earlier"],
        environment=None,
        reward=episode.get("reward"),
        messages=[],
        side_conversations=[],
        tools=prompt.tools,
        turns=episode["turns"],
        calls=episode["calls"],
        failed_calls=episode["failed_calls"],
    )


def statistics(lines: Sequence[Record]) -> dict[str, float]:
    """The turns, calls and failures of those lines that are episodes, as training logs them."""
    results = [result_of(line, prompt_of(line, "")) for line in lines if is_episode(line)]
    clipped = sum(result.cut_short for result in results) / len(results)
    return {"completions/clipped_ratio": clipped} | episode_results.statistics(results)


# ---------------------------------------------------------------- from turns to chats


@dataclass
class _Chat:
    """A request with its reply, and the earlier ones that it goes on from."""

    tools: Tools
    messages: list[Message] = field(default_factory=list)
    turns: dict[int, Turn] = field(default_factory=dict)  # by the index of their replies

    def begins(self, turn: Turn) -> bool:
        """Whether the turn was asked with all of this chat, as the model had written it."""
        last = len(self.messages) - 1
        if len(turn.messages) <= last or list(turn.tools) != list(self.tools):
            return False
        is_kept = is_echo(turn.messages[last], self.turns[last].parsed)
        return is_kept and turn.messages[:last] == self.messages[:last]


def _merged(turns: Sequence[Turn]) -> list[_Chat]:
    """The fewest chats that hold each turn once."""
    chats: list[_Chat] = []
    # An agent's calls may have run side by side, and ended in any order.
    for turn in sorted(turns, key=_order):
        begun = [chat for chat in chats if chat.begins(turn)]
        chat = max(begun, key=lambda one: len(one.messages), default=None)
        if chat is None:
            chat = _Chat(turn.tools)
            chats.append(chat)
        chat.messages = [*turn.messages, _reply_of(turn)]
        chat.turns[len(turn.messages)] = turn
    return chats


def _reply_of(turn: Turn) -> Message:
    """The turn's message. Where no tool was offered, what looks like a call is only text."""
    if turn.tools or not turn.parsed.calls:
        return turn.message
    message = turn.message | {"content": turn.parsed.body}
    del message["tool_calls"]
    return message


def _order(turn: Turn) -> tuple[int, str, list[int]]:
    return len(turn.messages), json.dumps(turn.messages, sort_keys=True), turn.reply.ids


def _as_stored(chat: _Chat, episode: Episode) -> Record:
    """A chat in which any reply that the model did not write there has a weight of 0."""
    messages = []
    for index, message in enumerate(chat.messages):
        turn = chat.turns.get(index)
        if turn and turn.cut_short:
            message = message | {"finish_reason": "length"}
        elif not turn and message["role"] == "assistant":
            message = message | {"weight": 0}
        messages.append(message)
    stored: Record = {"messages": _as_prompted(messages, episode)}
    if chat.tools:
        stored["tools"] = list(chat.tools)
    return stored


def _as_prompted(messages: list[Message], episode: Episode) -> list[Message]:
    """The messages after any --system_prompt, which the model saw but an agent did not send."""
    chat = with_system_prompt(Chat(messages), episode.rules.renderer.args, set())
    return episode.prompt.as_record(chat.messages)
