"""generate.py's chat: it reads the user's lines, and keeps the conversation."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from packtrain import console
from packtrain.data.chat_formats import Message
from packtrain.data.reply_parser import ParsedReply

# Takes a first line or a whole conversation, and the line's number. Prints and returns the reply.
Respond = Callable[[str | list[Message], int], ParsedReply]


def converse(respond: Respond, remembers: bool) -> None:
    """Answer each line of the input. Unless the chat `remembers`, each line stands alone."""
    history: list[Message] = []
    for turn, text in enumerate(_lines()):
        if text.strip() == "/new":
            history = []
            continue
        if not text.strip():
            continue
        messages = [*history, {"role": "user", "content": text}]
        try:
            reply = respond(messages if history else text, turn)
            if remembers:
                history = [*messages, _as_message(reply)]
        except KeyboardInterrupt:
            print("\n[stopped, and left out of the conversation]")
        except console.UserError as error:
            # Such as a conversation that has outgrown the context, which a person can start anew.
            if not (history and sys.stdin.isatty()):
                raise
            console.notice(f"{error} /new starts a new conversation.")


def _as_message(reply: ParsedReply) -> Message:
    return {
        "role": "assistant",
        "content": reply.body.strip(),
        "reasoning_content": reply.reasoning,
    }


def _lines() -> Iterator[str]:
    """Yield what the user types or pipes in, up to /quit or the end of the input."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print(
            "Type a message. /new forgets the conversation, Ctrl-C stops a reply, "
            "and /quit or Ctrl-D leaves."
        )
    while True:
        try:
            text = input("> " if is_typed else "")
        except EOFError:
            return
        if text.strip() == "/quit":
            return
        yield text
