"""Text, with the character spans to supervise, to tokens.

An example is one int32 array, in which an unsupervised token is stored as ~id, so is negative.
"""

import bisect
import copy
import functools
import hashlib
import itertools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from packtrain.console import UserError

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase


Span = tuple[int, int]
# Quoted, since importing transformers takes seconds.
Tokenizer: TypeAlias = "PreTrainedTokenizerBase"
# Pairs of Unicode noncharacters, which no text holds. Both are removed on the way to tokens.
# Put inside a control token's spelling, so that neither template nor tokenizer sees it.
ESCAPE = "\ufdd0\ufdee"
_CUT = "\ufdd1\ufdef"  # no token may cross it


def mark(ids: ArrayLike, supervised: ArrayLike) -> np.ndarray:
    ids = np.asarray(ids, dtype=np.int32)
    return np.where(supervised, ids, ~ids)


def unmark(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """input_ids and labels."""
    tokens = np.asarray(tokens, dtype=np.int64)
    return np.where(tokens < 0, ~tokens, tokens), np.where(tokens < 0, -100, tokens)


def vocabulary_digest(tokenizer: Tokenizer, size: int) -> str:
    """What the first `size` ids mean. Tokens that are added later don't change it."""
    entries = sorted(
        (index, token) for token, index in tokenizer.get_vocab().items() if index < size
    )
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()


class Encoder:
    """A tokenizer that adds nothing by itself, and honours the two marks above."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.added = {
            token.content: index for index, token in tokenizer.added_tokens_decoder.items()
        }
        self.special = {
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        }
        self.end = (
            tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        )
        if self.end is None:
            raise UserError(
                "The tokenizer has no end token. Set eos_token in its tokenizer_config.json."
            )
        bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        # BOS, if it adds one.
        self.start: list[int] = whole[: whole.index(bare[0])] if bare and bare[0] in whole else []
        self.unknown = (
            None
            if tokenizer.unk_token_id in (self.end, tokenizer.bos_token_id)
            else tokenizer.unk_token_id
        )

    @functools.cached_property
    def plain(self) -> "tokenizers.Tokenizer | None":
        if backend := copy.deepcopy(getattr(self.tokenizer, "backend_tokenizer", None)):
            backend.no_padding()
            backend.no_truncation()
            backend.post_processor = None  # it would trim the spaces off offsets
        return backend

    @functools.cached_property
    def _marked(self) -> "tokenizers.Tokenizer":
        """Added tokens are matched before the normalizer runs, so it mends a broken spelling too late for them."""
        plain = cast("tokenizers.Tokenizer", self.plain)
        config = json.loads(plain.to_str())
        # The others would find the token whole.
        mended = "" if config["model"]["type"] == "BPE" else _CUT
        mend = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": mended}
        cut = {"type": "Split", "pattern": {"String": _CUT}, "behavior": "Removed", "invert": False}
        for stage, steps, first in [
            ("normalizer", "normalizers", mend),
            ("pre_tokenizer", "pretokenizers", cut),
        ]:
            config[stage] = {
                "type": "Sequence",
                steps: [step for step in (first, config[stage]) if step],
            }
        config["added_tokens"] = [token | {"normalized": False} for token in config["added_tokens"]]
        return plain.from_str(json.dumps(config))

    def lacks_start(self, ids: np.ndarray) -> bool:
        """Whether a text's tokens still need BOS. With --split_special_tokens false, it may spell its own."""
        return unmark(ids[: len(self.start)])[0].tolist() != self.start

    def encode(self, texts: list[str], spans: list[list[Span] | None]) -> list[np.ndarray]:
        """Each text is tokenized once, whole. With None for its spans, all of it is supervised."""
        if self.plain is None:
            return [
                self._encode_in_pieces(text, span) for text, span in zip(texts, spans, strict=True)
            ]
        # The latter has no offsets.
        encode = self.plain.encode_batch if any(spans) else self.plain.encode_batch_fast
        examples = []
        for text, span, encoding in zip(
            texts, spans, encode(texts, add_special_tokens=False), strict=True
        ):
            tokens, crossed = _supervise(encoding, span)
            examples.append(
                self._encode_marked(text, span) if crossed or ESCAPE in text else tokens
            )
        return examples

    def _encode_marked(self, text: str, spans: list[Span] | None) -> np.ndarray:
        tokens, crossed = _supervise(self._marked.encode(text, add_special_tokens=False), spans)
        # At inference a prompt or reply ends there, so no token can hold both sides.
        if crossed and spans:
            text = _CUT.join(text[a:b] for a, b in itertools.pairwise([0, *crossed, len(text)]))
            moved = [
                at + len(_CUT) * bisect.bisect_right(crossed, at) for span in spans for at in span
            ]
            spans = list(zip(moved[::2], moved[1::2], strict=True))
            tokens, _ = _supervise(self._marked.encode(text, add_special_tokens=False), spans)
        return tokens

    def _encode_in_pieces(self, text: str, spans: list[Span] | None) -> np.ndarray:
        """For tokenizers written in Python, which give no offsets."""
        edges = [
            0,
            *(at for span in ([(0, len(text))] if spans is None else spans) for at in span),
            len(text),
        ]
        pieces = [
            mark(self.tokenizer.encode(piece, add_special_tokens=False), i % 2 == 1)
            for i, (a, b) in enumerate(itertools.pairwise(edges))
            for piece in text[a:b].split(ESCAPE)
        ]
        return np.concatenate(pieces)

    def shorten(self, text: str, limit: int) -> str:
        """As much of the text as makes `limit` tokens."""
        if self.plain is None:
            ids = self.tokenizer.encode(text, add_special_tokens=False)
            return text if len(ids) <= limit else self.tokenizer.decode(ids[:limit])
        encoding = (self._marked if ESCAPE in text else self.plain).encode(
            text, add_special_tokens=False
        )
        return text if len(encoding) <= limit else text[: encoding.offsets[limit][0]]


def _supervise(
    encoding: "tokenizers.Encoding", spans: list[Span] | None
) -> tuple[np.ndarray, list[int]]:
    """The tokens, and those edges of spans that fall inside a token."""
    tokens, crossed = np.array(encoding.ids, dtype=np.int32), []
    if spans is None:
        return tokens, []
    supervised, every = np.zeros(len(tokens), dtype=bool), range(len(tokens))
    chars = cast(Callable[[int], Span], encoding.token_to_chars)  # None only past the end
    # A search, since turning every offset into a Python tuple costs as much as tokenizing.
    for start, end in spans:
        first = bisect.bisect_right(every, start, key=lambda i: chars(i)[1])
        after = bisect.bisect_left(every, end, first, key=lambda i: chars(i)[0])
        supervised[first:after] = True
        if first < after:
            crossed += [start] * (chars(first)[0] < start) + [end] * (chars(after - 1)[1] > end)
    return mark(tokens, supervised), crossed
