"""A prompt's references, in the forms that metrics compare completions with."""

import functools
import hashlib
import json
import re
import string
from collections.abc import Callable
from decimal import Decimal
from typing import TYPE_CHECKING

from packtrain.console import UserError
from packtrain.inference import final_answers

if TYPE_CHECKING:
    from packtrain.data.call_forms import CallForm, ToolCall
    from packtrain.data.span_encoder import Tokenizer
    from packtrain.data.template_jinja import Tools

# All of ASCII's punctuation, but for that which changes a number: -2, 1.5, 3/4, and not 1,000.
_PUNCTUATION = re.compile(
    rf"(?!(?<![\w)])-\.?\d|(?<![\w.])\.\d|(?<=\d)(?:[./^:]|,(?!\d{{3}}\b))\d)"
    rf"[{re.escape(string.punctuation)}]"
)


def words(text: str) -> list[str]:
    """SQuAD's normalization, except that it changes no number, and never empties a text.

    The option "A" is an answer.
    """
    bare = _PUNCTUATION.sub("", text.lower())
    without_articles = re.sub(r"\b(a|an|the)\b", " ", bare)
    return without_articles.split() or bare.split() or text.split()


class References:
    """The right replies to a prompt. Each form is worked out once, however many completions come.

    A form that a metric can't do without raises a UserError, which completes "The metric ...".
    """

    def __init__(self, texts: list[str], tools: "Tools", tokenizer: "Tokenizer | None") -> None:
        self.texts = texts
        self._tools = tools
        self._tokenizer = tokenizer

    # ------------------------------------------------------------ tool calls

    @functools.cached_property
    def calls(self) -> set[tuple[str, ...]]:
        """The `digests` of each reference that makes calls."""
        return set(filter(None, map(self.digests, self.texts)))

    def digests(self, text: str) -> tuple[str, ...]:
        """A hash of each call in a reply, so that replies can be compared by their calls' values.

        The order of calls and of keys makes no difference, and 2.0 is 2.
        """

        def as_ratio(number: Decimal) -> dict[str, str]:
            return {"": str(number.as_integer_ratio())}

        found = self._calls_by_template(text)
        for form in self._other_forms:
            found = found or form.split(text, self._tools)[1]
        calls = json.loads(json.dumps(found), parse_int=Decimal, parse_float=Decimal)
        canonical = [json.dumps(call, sort_keys=True, default=as_ratio) for call in calls]
        return tuple(sorted(hashlib.sha256(call.encode()).hexdigest() for call in canonical))

    def _calls_by_template(self, text: str) -> list["ToolCall"]:
        from packtrain.data.reply_parser import parser_for

        if self._tokenizer is None:
            return []
        return parser_for(self._tokenizer).parse(text, (), self._tools).calls

    @functools.cached_property
    def _other_forms(self) -> list["CallForm"]:
        """The forms of the references' calls, where these are not the template's or it is unknown.

        A model that was trained on such references is right to write its calls like them.
        """
        from packtrain.data.call_forms import known_forms

        texts = [text for text in self.texts if not self._calls_by_template(text)]
        return [form for form in known_forms() if any(form.split(text)[1] for text in texts)]

    # ------------------------------------------------------------ words

    def as_prose(self, text: str) -> str:
        """A reply with tool calls becomes two words for each call. Any other stays as it is.

        The words are hashes, so no normalization can confuse them with another call's.
        """
        return " ".join(f"{digest[:32]} {digest[32:]}" for digest in self.digests(text)) or text

    @functools.cached_property
    def prose(self) -> list[str]:
        return [self.as_prose(text) for text in self.texts]

    @functools.cached_property
    def normalized(self) -> set[tuple[str, ...]]:
        return {tuple(words(text)) for text in self.prose}

    @functools.cached_property
    def labels(self) -> dict[str, None]:
        """The references as labels, in their order."""
        return dict.fromkeys(text.strip().lower() for text in self.prose)

    @functools.cached_property
    def latin_prose(self) -> list[str]:
        """`prose`, for rouge-score, which drops every letter but a to z."""

        def is_latin(text: str) -> bool:
            letters = [letter for letter in text if letter.isalpha()]
            return 2 * sum(map(str.isascii, letters)) >= len(letters)

        self._usable(is_latin, "reads only Latin letters, and not", "Use f1 or exact_match")
        return self.prose

    # ------------------------------------------------------------ numbers and formulas

    @functools.cached_property
    def numbers(self) -> list[Decimal]:
        def is_number(text: str) -> bool:
            return final_answers.reference_number(text) is not None

        remedy = "Use math_verify for formulas, or exact_match for words"
        texts = self._usable(is_number, "needs a number, and finds none alone in", remedy)
        numbers = map(final_answers.reference_number, texts)
        return [number for number in numbers if number is not None]

    @functools.cached_property
    def number_set(self) -> set[Decimal]:
        return set(self.numbers)

    @functools.cached_property
    def formulas(self) -> list[str]:
        """The references in which math-verify finds an answer."""
        remedy = r"Put the answer in \boxed{}, or use exact_match for words"
        return self._usable(final_answers.has_formula, "finds no one formula in", remedy)

    def _usable(self, is_usable: Callable[[str], bool], problem: str, remedy: str) -> list[str]:
        """The references that pass a test. One is enough, since others may be its aliases."""
        usable = list(filter(is_usable, self.texts))
        if not usable:
            text = self.texts[0]
            shown = text if len(text) <= 60 else "…" + text[-60:]
            raise UserError(
                f"{problem} the reference '{' '.join(shown.split())}'. "
                f"{remedy}, or name another column with --response_column."
            )
        return usable
