"""The final answer in a text, as a number for `final_number` or as a formula for `math_verify`.

A completion is read leniently, since a model words its answer in any way. A reference is read
strictly: one that may be misread is refused, or wrong answers would be rewarded.
"""

import functools
import multiprocessing
import re
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal
from typing import TypeVar

from packtrain import console

_T = TypeVar("_T")

# Such as 7, .5, 1e-05 or -$1,250.00. A minus after a word, a digit or a bracket is not a sign.
_NUMBER = re.compile(
    r"(?:(?<![\w)}])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?"
)
# GSM8K's mark, to the end of its line. Before a word, or "1. Add", it is Markdown's heading.
_MARKED = re.compile(r"####\s*+(?!\d+[.)] +\S)((?:[-$.\d(\[]|\\).*)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_FONT = re.compile(r"\\(?:textbf|mathbf|text|mathrm)\s*\{([^{}]*)\}")
# The typographic minus, and how LaTeX writes the signs in a number.
_SPELLINGS = {"\u2212": "-", "{,}": ",", "\\!": "", "\\,": "", "\\$": "$", "\\%": "%"}
_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}|[\u3040-\u9fff]")
_CONTEXT = 40  # characters on each side of a number that can make it part of something larger

# What makes a number one part of a fraction, a power or a root.
_PART_BEFORE = re.compile(r"(?:[\w)}]\s*/|\^|√|sqrt|\\[dt]?frac|\}\{)[\s{(]*$")
_PART_AFTER = re.compile(r"[\s})]*(?:\^(?!\{?\\circ)|\\sqrt|\\pi\b|[√π²³])")
# A reference's number may have signs of currency, emphasis and brackets, and be what x equals.
_ALONE_BEFORE = re.compile(r"(?:[^\W\d]\s*=|[^a-zA-Z]*=)?[\s$€£¥*(\\]*")
_ALONE_AFTER = re.compile(r"[\s$%°*)\\]*(?:\.|!{2,})?\s*")
_UNIT_AFTER = re.compile(r"(?:\s|\\[ ;])+[^\W\d_]|/?[^\W\d_]{2}|[\u3040-\u9fff]|\^\{?\\circ|°")
# In a sentence, words or punctuation must stand between it and anything else.
_SENTENCE_BEFORE = re.compile(
    r"(?:^|\n|(?<![\\\w])[^\W\d_]{2,}(?:[,:]?\s|[:>])|[\u3040-\u9fff：]|[.:!?]\s|=|>>)[\s$€£¥*(\\]*$"
)
_SENTENCE_AFTER = re.compile(r"(?:[\s$%°*).,!?。]|\\[)\]])*(?:$|</|/?[^\W\d_]{2}|[\u3040-\u9fff])")
_QUALIFIED_BEFORE = re.compile(
    r"(?:\d[\s$%]*,?\s*(?:or|and|to)|\b(?:than|least|most|minus|negative|sqrt|root of|log|ln|over))"
    r"[\s$(]*$"
)
_QUALIFIED_AFTER = re.compile(
    r"\s*(?:hundred|thousand|[mb]illion|trillion|squared|cubed|pi\b|halves|thirds|or more|or less)"
)


def _marked(text: str) -> str | None:
    """The rest of the line after GSM8K's ####. A later box shows that it was a heading."""
    marked = _MARKED.search(text)
    return marked[1] if marked and not _BOX.search(text, marked.end()) else None


def _stated(text: str) -> str | None:
    """The answer that a text sets apart: after ####, or else in its last \\boxed{}."""
    marked = _marked(text)
    stated = _last_box(marked or text) or marked
    return stated and re.sub(r"^\s*-\s+", "-", stated)


def _last_box(text: str) -> str | None:
    starts = [box.end() for box in _BOX.finditer(text)]
    if not starts:
        return None
    depth = 1
    for brace in re.compile("[{}]").finditer(text, starts[-1]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[starts[-1] : brace.start()]
    return None


# ---------------------------------------------------------------- numbers


def _plain(text: str) -> str:
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    return _FONT.sub(r" \1", text)


def _value(number: re.Match[str]) -> Decimal:
    return Decimal(re.sub("[,$]", "", number[0]))


def _around(number: re.Match[str]) -> tuple[str, str]:
    text, start, end = number.string, number.start(), number.end()
    return text[max(start - _CONTEXT, 0) : start], text[end : end + _CONTEXT]


def final_number(text: str) -> Decimal | None:
    """The number that a completion gives as its answer: the one that it sets apart, or the last.

    A part of a fraction, a power or a root is none, and neither is one of several in a box.
    """
    text = _plain(text)
    stated = _stated(text)
    numbers = list(_NUMBER.finditer(text if stated is None else stated))
    if not numbers:
        return None
    number = numbers[-1]
    before, after = _around(number)
    if stated is not None and len(numbers) > 1 and not before.rstrip(" $").endswith("="):
        # After #### a sentence may go on, as in "#### 18 eggs in 2 days".
        number = numbers[0]
        before, after = _around(number)
        if not re.match(r"\.?\s*(?!or\b|and\b)[^\W\d_]{2}", after):
            return None
    if _PART_BEFORE.search(before) or _PART_AFTER.match(after):
        return None
    is_boxed = stated is not None and _BOX.search(text)
    if is_boxed and not _fills_box(before, after):
        return None
    return _value(number)


def _fills_box(before: str, after: str) -> bool:
    """Whether a box holds only this number, perhaps with words or a unit, unlike x+2 or 2i."""
    is_result = re.search(r"(?:=|\\approx|\([A-E]\))[\s$\\]*$", before)  # or a lettered choice
    opens = is_result or _ALONE_BEFORE.fullmatch(before) or _SENTENCE_BEFORE.search(before)
    closes = _ALONE_AFTER.fullmatch(after) or _UNIT_AFTER.match(after)
    return bool(opens and closes)


@functools.lru_cache(1 << 16)
def reference_number(text: str) -> Decimal | None:
    """The number that a reference is, or that its working ends in; None if it is anything else."""
    text = _plain(text)
    answer = (_stated(text) or text).strip()
    numbers = list(_NUMBER.finditer(answer))
    if not numbers:
        return None
    number = numbers[-1]
    if _WORD.search(answer):
        is_whole = _stands_alone_in_sentence(*_around(number)) and _concludes(number)
    else:
        before, after = answer[: number.start()], answer[number.end() :]
        is_whole = bool(_ALONE_BEFORE.fullmatch(before) and _ALONE_AFTER.fullmatch(after))
    # A completion that repeats the reference must be right.
    return _value(number) if is_whole and final_number(text) == _value(number) else None


def _concludes(number: re.Match[str]) -> bool:
    """Whether a working's last number is its result, unlike the 2 of "5 hours for 2 people"."""
    before = number.string[: number.start()]
    if re.search(r"(?:=|>>|:|\b(?:is|are|be))[\s$€£¥*(\\]*$", before[-_CONTEXT:]):
        return True
    sentence = re.split(r"\n|[.!?]\s", before)[-1]
    is_answered = re.search(r"answer(?: is|:)", before, re.IGNORECASE)
    return not (re.search(r"\d|\\[a-z]", sentence) or is_answered)


def _stands_alone_in_sentence(before: str, after: str) -> bool:
    if _QUALIFIED_BEFORE.search(before) or _QUALIFIED_AFTER.match(after):
        return False
    return bool(_SENTENCE_BEFORE.search(before) and _SENTENCE_AFTER.match(after))


# ---------------------------------------------------------------- formulas

_DELIMITED = re.compile(r"(?<!\\)\$\$?[^$]+\$|\\\(|\\\[")
_FORMULA = re.compile(r"[\w \\^{}()\[\]+*/=,.<>|&%!$-]+")


def _for_math_verify(text: str) -> str:
    """Put a text's final formula in a box, unless it is in delimiters already.

    math-verify reads LaTeX only inside those, and takes 5 from a bare 5\\sqrt{2}.
    """
    text = re.sub(r"(?<=\d)\\,(?=\d{3})", "", text)  # it would read 1\,000 as a product
    text = re.sub(r"√(\d+)", r"\\sqrt{\1}", text)
    if marked := _marked(text):
        text = marked.rstrip("!")  # which would be a factorial
    if _last_box(text) or _DELIMITED.search(text):
        return text
    without_commands = re.sub(r"\\[a-z]+\{[a-zA-Z ]*\}", lambda found: "#" * len(found[0]), text)
    words = [word for word in _WORD.finditer(without_commands) if _is_prose(word)]
    rest = text[words[-1].end() if words else 0 :].strip()
    formula = rest.lstrip(":,* \n").rstrip(".。* \n")
    is_spaceless = bool(words) and "\u3040" <= words[-1][0][-1] <= "\u9fff"  # Chinese or Japanese
    is_formula = (
        not words
        or is_spaceless
        or (_FORMULA.fullmatch(formula) and re.search(r"[a-z\\^,]", formula))
    )
    return rf"\boxed{{{formula}}}" if formula and is_formula else text


def _is_prose(word: re.Match[str]) -> bool:
    """Whether these letters are a word, and not a product such as the xy in 2 + xy."""
    before, after = _around(word)
    return not (re.search(r"[-+*/=^(]\s*$", before) or re.match(r"\s*[+*/=^]|\(", after))


@functools.lru_cache(1 << 14)
def _reference_formula(reference: str) -> list[object]:
    """What math-verify makes of a reference. It is empty if that is no formula."""
    library = console.require("math_verify", "math")
    number = reference_number(reference)
    if number is not None and "%" not in reference[-_CONTEXT:]:
        reference = rf"\boxed{{{number:f}}}"
    # Without a box, it would take any number from prose, or any formula from a working.
    text = _for_math_verify(reference)
    has_several = len(_DELIMITED.findall(text)) > 1 and not re.search("answer", text, re.I)
    if has_several and not _BOX.search(text) and len(_WORD.findall(text)) > 1:
        return []
    if number is not None:
        return library.parse(text)
    parsed = library.parse(text, [library.LatexExtractionConfig()], extraction_mode="first_match")
    # What it can't parse it compares as text, which will do only for a box's contents.
    is_parsed = any(not isinstance(reading, str) for reading in parsed)
    return parsed if is_parsed or _BOX.search(text) else []


def _has_formula(reference: str) -> bool:
    return bool(_reference_formula(reference))


def _same_formula(text: str, references: list[str]) -> bool:
    library = console.require("math_verify", "math")
    answer = library.parse(_for_math_verify(text))
    return any(library.verify(_reference_formula(reference), answer) for reference in references)


def has_formula(reference: str) -> bool:
    """Whether math-verify can tell the answer that a reference gives."""
    return reference_number(reference) is not None or _in_a_main_thread(_has_formula, reference)


def same_formula(text: str, references: list[str]) -> bool:
    """Whether a completion's answer equals a reference's, by math-verify."""
    return _in_a_main_thread(_same_formula, text, references)


def _in_a_main_thread(function: Callable[..., _T], *args: object) -> _T:
    """math-verify limits its time with SIGALRM, which only a process's main thread can handle."""
    if threading.current_thread() is threading.main_thread():
        return function(*args)
    return _worker().submit(function, *args).result()


@functools.cache
def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
