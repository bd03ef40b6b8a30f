"""Tokenize text, and mark the tokens that lie in the character spans to supervise.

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


Span = tuple[int, int]  # start and end, in characters
# Quoted, since importing transformers takes seconds.
Tokenizer: TypeAlias = "PreTrainedTokenizerBase"

# Two markers, which the encoder removes. They are Unicode noncharacters, which no text holds.
# ESCAPE goes inside a control token's spelling, so that neither template nor tokenizer sees it.
ESCAPE = "\ufdd0\ufdee"
# _CUT is a boundary that no token may cross.
_CUT = "\ufdd1\ufdef"


def mark(ids: ArrayLike, supervised: ArrayLike) -> np.ndarray:
    """An example's tokens: each id as it is if it is supervised, or else ~id."""
    ids = np.asarray(ids, dtype=np.int32)
    return np.where(supervised, ids, ~ids)


def unmark(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The input_ids and the labels of marked tokens."""
    tokens = np.asarray(tokens, dtype=np.int64)
    unsupervised = tokens < 0
    return np.where(unsupervised, ~tokens, tokens), np.where(unsupervised, -100, tokens)


def vocabulary_digest(tokenizer: Tokenizer, size: int) -> str:
    """A hash of what the first `size` ids mean. Tokens that are added later don't change it."""
    vocabulary = tokenizer.get_vocab()
    entries = sorted((index, token) for token, index in vocabulary.items() if index < size)
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()


class Encoder:
    """Wraps a tokenizer so that it adds no tokens by itself, and honours the two markers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added_tokens = tokenizer.added_tokens_decoder
        # The added tokens' ids by their spellings, and the spellings of those that are special.
        self.added = {token.content: index for index, token in added_tokens.items()}
        self.special = {token.content for token in added_tokens.values() if token.special}
        self.end = _end_id(tokenizer)
        self.start = _start_ids(tokenizer)
        # Some tokenizers name BOS or EOS as their unknown token, and there it shows no lost text.
        is_shared = tokenizer.unk_token_id in (self.end, tokenizer.bos_token_id)
        self.unknown = None if is_shared else tokenizer.unk_token_id

    @functools.cached_property
    def plain(self) -> "tokenizers.Tokenizer | None":
        """A copy of the Rust tokenizer that only splits text; None for a tokenizer in Python."""
        backend = copy.deepcopy(getattr(self.tokenizer, "backend_tokenizer", None))
        if backend:
            backend.no_padding()
            backend.no_truncation()
            backend.post_processor = None  # it would trim the spaces off offsets
        return backend

    @functools.cached_property
    def _with_markers(self) -> "tokenizers.Tokenizer":
        """A copy of `plain` that removes ESCAPE, and splits at _CUT.

        Added tokens are matched before the normalizer runs, so it mends an escaped spelling too
        late for that to become a control token.
        """
        plain = cast("tokenizers.Tokenizer", self.plain)
        config = json.loads(plain.to_str())
        # A model other than BPE would find the mended token whole in its vocabulary.
        replacement = "" if config["model"]["type"] == "BPE" else _CUT
        mend = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": replacement}
        cut = {"type": "Split", "pattern": {"String": _CUT}, "behavior": "Removed", "invert": False}
        normalizers = [step for step in (mend, config["normalizer"]) if step]
        pre_tokenizers = [step for step in (cut, config["pre_tokenizer"]) if step]
        config["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        config["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": pre_tokenizers}
        config["added_tokens"] = [token | {"normalized": False} for token in config["added_tokens"]]
        return plain.from_str(json.dumps(config))

    def lacks_start(self, ids: np.ndarray) -> bool:
        """Whether a text still needs BOS. With --split_special_tokens false, it may spell one."""
        first_ids, _ = unmark(ids[: len(self.start)])
        return first_ids.tolist() != self.start

    def encode(self, texts: list[str], spans: list[list[Span] | None]) -> list[np.ndarray]:
        """Tokenize each text whole, and mark its tokens. With None for its spans, supervise all."""
        if self.plain is None:
            return list(itertools.starmap(self._encode_in_pieces, zip(texts, spans, strict=True)))
        # The fast one gives no offsets.
        encode_batch = self.plain.encode_batch if any(spans) else self.plain.encode_batch_fast
        encodings = encode_batch(texts, add_special_tokens=False)
        examples = []
        for text, text_spans, encoding in zip(texts, spans, encodings, strict=True):
            tokens, crossed = _mark_spans(encoding, text_spans)
            if crossed or ESCAPE in text:
                tokens = self._encode_with_markers(text, text_spans)
            examples.append(tokens)
        return examples

    def _encode_with_markers(self, text: str, spans: list[Span] | None) -> np.ndarray:
        """Encode a text that holds ESCAPE, or in which a token crosses the edge of a span."""
        encoding = self._with_markers.encode(text, add_special_tokens=False)
        tokens, crossed = _mark_spans(encoding, spans)
        # At inference a prompt or a reply ends at such an edge, so no token can hold both sides.
        if crossed and spans:
            text, spans = _insert_cuts(text, spans, crossed)
            encoding = self._with_markers.encode(text, add_special_tokens=False)
            tokens, _ = _mark_spans(encoding, spans)
        return tokens

    def _encode_in_pieces(self, text: str, spans: list[Span] | None) -> np.ndarray:
        """Encode each span and each gap by itself, since a tokenizer in Python gives no offsets."""
        if spans is None:
            spans = [(0, len(text))]
        edges = [0, *itertools.chain.from_iterable(spans), len(text)]
        pieces = []
        for i, (start, end) in enumerate(itertools.pairwise(edges)):
            is_span = i % 2 == 1  # gaps and spans alternate
            for piece in text[start:end].split(ESCAPE):
                ids = self.tokenizer.encode(piece, add_special_tokens=False)
                pieces.append(mark(ids, is_span))
        return np.concatenate(pieces)

    def shorten(self, text: str, limit: int) -> str:
        """Cut a text to its first `limit` tokens."""
        if self.plain is None:
            ids = self.tokenizer.encode(text, add_special_tokens=False)
            return text if len(ids) <= limit else self.tokenizer.decode(ids[:limit])
        backend = self._with_markers if ESCAPE in text else self.plain
        encoding = backend.encode(text, add_special_tokens=False)
        if len(encoding) <= limit:
            return text
        cut, _ = encoding.offsets[limit]
        return text[:cut]


def _end_id(tokenizer: Tokenizer) -> int:
    """The token that ends a text: EOS, or else the separator."""
    if tokenizer.eos_token_id is not None:
        return tokenizer.eos_token_id
    if tokenizer.sep_token_id is not None:
        return tokenizer.sep_token_id
    raise UserError("The tokenizer has no end token. Set eos_token in its tokenizer_config.json.")


def _start_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokens that the tokenizer puts before a text: BOS, if it adds one."""
    bare = tokenizer.encode("a", add_special_tokens=False)
    whole = tokenizer.encode("a")
    if bare and bare[0] in whole:
        return whole[: whole.index(bare[0])]
    return []


def _mark_spans(
    encoding: "tokenizers.Encoding", spans: list[Span] | None
) -> tuple[np.ndarray, list[int]]:
    """The marked tokens, and those edges of spans that fall inside a token."""
    ids = np.array(encoding.ids, dtype=np.int32)
    if spans is None:
        return ids, []
    supervised = np.zeros(len(ids), dtype=bool)
    crossed = []
    indices = range(len(ids))
    span_of_token = cast(Callable[[int], Span], encoding.token_to_chars)  # None only past the end
    # A binary search, since turning every offset into a Python tuple costs as much as tokenizing.
    for start, end in spans:
        first = bisect.bisect_right(indices, start, key=lambda i: span_of_token(i)[1])
        stop = bisect.bisect_left(indices, end, first, key=lambda i: span_of_token(i)[0])
        if first == stop:
            continue
        supervised[first:stop] = True
        if span_of_token(first)[0] < start:
            crossed.append(start)
        if span_of_token(stop - 1)[1] > end:
            crossed.append(end)
    return mark(ids, supervised), crossed


def _insert_cuts(text: str, spans: list[Span], cuts: list[int]) -> tuple[str, list[Span]]:
    """Insert _CUT at these ascending positions, and move the spans with their text."""

    def moved(position: int) -> int:
        return position + len(_CUT) * bisect.bisect_right(cuts, position)

    pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
    return _CUT.join(pieces), [(moved(start), moved(end)) for start, end in spans]
