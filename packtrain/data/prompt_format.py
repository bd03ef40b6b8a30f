"""How a model was prompted in training, as it is saved with its tokenizer."""

import dataclasses
from typing import Any

from packtrain.console import UserError
from packtrain.data.span_encoder import Tokenizer
from packtrain.flags.data import RecordArguments

_VERSION = 1
_SAVED_FLAGS = (
    "source_prefix",
    "max_source_length",
    "add_t5_tags",
    "split_special_tokens",
    "system_prompt",
)


@dataclasses.dataclass
class PromptFormat:
    """What the template doesn't say about how a model was prompted.

    It is stored under "packtrain" in tokenizer_config.json, and in a packed folder's manifest.
    """

    continuation: bool = False  # trained on plain or joined text, so a prompt is text to continue
    template_pairs: bool = False  # prompt and completion records went through the template, too
    # The flags that shaped prompts, where they were not at their defaults.
    options: dict[str, object] = dataclasses.field(default_factory=dict)
    version: int = _VERSION

    @classmethod
    def from_flags(cls, args: RecordArguments, continuation: bool) -> "PromptFormat":
        """The format of a model that is trained with these flags."""
        options = {}
        for name in _SAVED_FLAGS:
            value = getattr(args, name)
            if value != getattr(RecordArguments, name):
                options[name] = value
        return cls(continuation, args.template != "auto", options)

    @classmethod
    def from_saved(cls, values: dict[str, Any] | None) -> "PromptFormat | None":
        """The format that these stored values describe, or None if there are none."""
        if not values:
            return None
        if values.get("version") != _VERSION:
            raise UserError(
                f"The saved prompt format has version {values.get('version')}. Upgrade packtrain."
            )
        return cls(**values)

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> "PromptFormat":
        """The saved format. Without one, a model is asked through its chat template, if any."""
        saved = cls.from_saved(tokenizer.init_kwargs.get("packtrain"))
        has_template = bool(tokenizer.chat_template)
        return saved or cls(continuation=not has_template, template_pairs=has_template)

    def inherited_flags(self, args: RecordArguments) -> dict[str, object]:
        """The saved flags that `args` does not set anew."""
        inherited = {}
        for name, value in self.options.items():
            if name in _SAVED_FLAGS and not args.changed(name):
                inherited[name] = value
        return inherited
