"""A result's model card. It may be uploaded, so it shows only what flags/public.py allows."""

import importlib.util
import re
import shlex
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import huggingface_hub

from packtrain import __version__, console
from packtrain.flags import public

CARD = "README.md"
TITLE = "# A model trained with packtrain"
# A card ends with its version, and the checksum of the text before that. Version 1 has no number.
SIGNATURE = re.compile(r"<!-- packtrain card (?:v(?P<version>\d+) )?(?P<checksum>\d+) -->\n?")
_VERSION = 2
# What a classifier's card says of its outputs, by problem type.
_HEADS = {
    "single_label_classification": "It gives a text one class: take a softmax of its logits.",
    "multi_label_classification": "It gives a text several labels: take each logit's sigmoid.",
    "regression": "It gives a text a number, which is its one logit.",
    "preference": "It is a reward model: of two replies to a prompt, it gives the better one the "
    "higher logit.",
}


def card(
    script: str,
    flags: Mapping[str, object],
    hub_ids: Collection[str],
    step: int,
    scores: Mapping[str, float],
    problem_type: str | None = None,
) -> str:
    """The text of a result's README. `flags` are those that the run set, as they may be shown.

    Only a classifier has a `problem_type`.
    """
    base = flags.get("model") if not flags.get("from_scratch") else None
    data = console.listed(flags.get("data"))
    header = huggingface_hub.ModelCardData(
        base_model=str(base) if base in hub_ids else None,
        datasets=[str(name) for name in data if name in hub_ids] or None,
        pipeline_tag="text-classification" if problem_type else None,
        tags=["packtrain", "reward-model"] if problem_type == "preference" else ["packtrain"],
    )
    steps = console.counted(step, "step")
    paragraphs = [
        f"---\n{header.to_yaml()}\n---",
        TITLE,
        f"{origin(flags, hub_ids)} for {steps}, with packtrain {__version__}.",
        *([_HEADS[problem_type]] if problem_type else []),
        _score_table(scores, hub_ids),
        command(script, flags),
    ]
    return signed("\n\n".join(paragraphs) + "\n\n")


def is_card(path: Path) -> bool:
    """Whether a run wrote this README, whatever was edited since."""
    return bool(SIGNATURE.search(path.read_text(encoding="utf-8", errors="replace")))


def is_edited(path: Path) -> bool:
    """Whether this README is anything but a card as a run wrote it."""
    text = path.read_text(encoding="utf-8", errors="replace")
    signatures = list(SIGNATURE.finditer(text))  # a score's name may look like one
    if not signatures or signatures[-1].end() != len(text):
        return True
    body = text[: signatures[-1].start()]
    return zlib.crc32(body.encode()) != int(signatures[-1]["checksum"])


def signed(body: str) -> str:
    """The whole card, with the signature by which it is known again."""
    return f"{body}<!-- packtrain card v{_VERSION} {zlib.crc32(body.encode())} -->\n"


def origin(flags: Mapping[str, object], hub_ids: Collection[str]) -> str:
    """The start of the sentence that says what the model was trained from, and on what."""
    base = f"`{flags['model']}`" if str(flags.get("model")) in hub_ids else "a local model"
    if flags.get("from_scratch"):
        base = "random weights"
    data = console.listed(flags.get("data"))
    sources = [f"`{name}`" for name in data if name in hub_ids]
    if public.WITHHELD in data or not sources:
        sources.append("local data")
    return f"Trained from {base} on {', '.join(sources)}"


def _score_table(scores: Mapping[str, float], hub_ids: Collection[str]) -> str:
    lines = ["| metric | value |", "| --- | --- |"]
    for name, shown in public.score_names(scores, hub_ids).items():
        if name not in ("step", "tokens_per_second"):
            lines.append(f"| {as_text(shown)} | {scores[name]:.5g} |")
    return "\n".join(lines)


def as_text(name: str) -> str:
    """A name as a table's cell, in which nothing is read as markdown."""
    if re.fullmatch(r"[^\W_]+([_/ -][^\W_]+)*", name):
        return name
    escaped = repr(name)[1:-1].replace("`", r"\x60").replace("|", r"\x7c")
    return f"`{escaped}`"


def command(script: str, flags: Mapping[str, object]) -> str:
    """A code block of the run's command, with one flag on each line."""
    module = script.removesuffix(".py")
    is_ours = module.isidentifier() and importlib.util.find_spec(f"packtrain.{module}")
    lines = [f"python {script if is_ours else public.WITHHELD}"]
    for name, value in flags.items():
        lines.append(shlex.join([f"--{name}", *_flag_words(value)]))
    text = " \\\n    ".join(lines)
    return f"```bash\n{text}\n```"


def _flag_words(value: object) -> list[str]:
    """What follows a flag's name on the command line."""
    if value is True:
        return []
    if value is False:
        return ["false"]
    return [str(item) for item in console.listed(value)]
