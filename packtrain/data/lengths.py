"""Apply the limits on length to an example or a preference record: keep, cut or drop it."""

import bisect
from typing import NamedTuple

import numpy as np

from packtrain.console import UserError
from packtrain.data import image_store
from packtrain.data.image_rows import computed_length
from packtrain.data.images import is_image
from packtrain.data.outcomes import Example, Outcome, reply_spans
from packtrain.data.span_encoder import unmark
from packtrain.data.tokenization_config import TokenizationConfig


def _has_target(tokens: np.ndarray) -> bool:
    """Whether any token is predicted. The first one never is."""
    return bool((tokens[1:] >= 0).any())


def _has_images(tokens: np.ndarray) -> bool:
    return bool(is_image(~tokens).any())  # they are never supervised


def _has_whole_images(tokens: np.ndarray) -> bool:
    return not _has_images(tokens) or image_store.are_whole(unmark(tokens)[0])


def _without_cut_image(tokens: np.ndarray) -> np.ndarray:
    """The start of an example, less any image that it ends in. Empty if no reply is left then."""
    if _has_whole_images(tokens):
        return tokens
    end = reply_spans(tokens)[-1][1] if _has_target(tokens) else 0
    return tokens[:end] if _has_whole_images(tokens[:end]) else tokens[:0]


def _has_replies(tokens: np.ndarray, config: TokenizationConfig) -> bool:
    """Whether the supervised stretches are replies, and not all the text there is."""
    if config.args.train_on == "all" and _has_images(tokens):
        return False
    return bool(tokens.min() < 0)


def _too_long(tokens: np.ndarray, limit: int) -> str:
    """The note on an example that is dropped for its length."""
    hint = " with its images (see --max_pixels)" if _has_images(tokens) else ""
    return f"dropped: longer than --max_seq_length {limit}{hint}"


def is_split_like_text(tokens: np.ndarray, config: TokenizationConfig) -> bool:
    """Whether pre-tokenized data is too long and all supervised, and so is split across rows."""
    if config.args.overlong != "turns" or config.args.old_reading:
        return False
    return len(tokens) > config.max_seq_length and bool(tokens.min() >= 0)


def fit(tokens: np.ndarray, config: TokenizationConfig, outcome: Outcome) -> np.ndarray:
    """Apply --max_target_length and --overlong. A dropped example is returned empty."""
    args = config.args
    limit = config.max_seq_length
    if not _has_target(tokens):
        outcome.count("dropped: no reply to train on")
        return tokens[:0]
    if args.max_target_length:
        tokens = _fit_replies(tokens, args.max_target_length, config, outcome)
    if len(tokens) <= limit or config.preference:  # join_sides treats both sides alike
        return tokens
    start = _without_cut_image(tokens[:limit])
    if len(start) and tokens[limit:].max() < 0:  # no supervised token can see what is cut
        return start

    _refuse_if_asked(len(tokens), config, outcome)
    if args.truncates and len(start) == limit:  # short of that, it would end in an image
        return _truncate(tokens, config, outcome)
    if args.overlong != "drop" and not args.pad_to_max_target_length:
        end = _end_of_whole_turns(tokens, config)
        if end:
            outcome.count(f"cut to the whole turns that fit --max_seq_length {limit}")
            return tokens[:end]
    outcome.count(_too_long(tokens, limit))
    return tokens[:0]


def _end_of_whole_turns(tokens: np.ndarray, config: TokenizationConfig) -> int:
    """Where the last reply that fits with its end token ends, or 0 if none does."""
    if not _has_replies(tokens, config):
        return 0
    for start, end in reversed(reply_spans(tokens)):
        if end <= config.max_seq_length and np.isin(tokens[start:end], config.stop_ids).any():
            return end if _has_whole_images(tokens[:end]) else 0
    return 0


def _truncate(tokens: np.ndarray, config: TokenizationConfig, outcome: Outcome) -> np.ndarray:
    """Keep the start of an example, as --overlong truncate asks."""
    limit = config.max_seq_length
    is_padded = config.args.pad_to_max_target_length and tokens.min() < 0
    if is_padded or not _has_target(tokens[:limit]):
        flag = "--max_pixels" if _has_images(tokens) else "--max_source_length"
        outcome.count(
            f"dropped: the prompt leaves the reply no room in --max_seq_length {limit} (see {flag})"
        )
        return tokens[:0]
    outcome.count(f"truncated to --max_seq_length {limit}")
    return tokens[:limit]


def _fit_replies(
    tokens: np.ndarray, length: int, config: TokenizationConfig, outcome: Outcome
) -> np.ndarray:
    """Cut each reply to `length` tokens, and if the flags ask, pad the last one to that length.

    With padding, the length is all the room that diffusion has, so --overlong applies to it.
    """
    args = config.args
    if not _has_replies(tokens, config):
        outcome.count(
            "--max_target_length cut nothing: where every token is supervised, none is a reply"
        )
        return tokens
    excess = []
    for start, end in reply_spans(tokens):
        if end - start > length:
            excess.append(np.arange(start + length - 1, end - 1))  # a reply's end token stays
    may_cut = args.truncates or args.old_reading or not args.pad_to_max_target_length
    if excess and not may_cut:
        problem = f"a reply is longer than --max_target_length {length}"
        if args.overlong == "error":
            raise UserError(f"{outcome.where}: {problem}. Raise that, or give --overlong drop.")
        outcome.count(f"dropped: {problem}")
        return tokens[:0]
    if excess:
        tokens = np.delete(tokens, np.concatenate(excess))
        outcome.count("a reply was cut to --max_target_length")
    if args.pad_to_max_target_length:
        return _fill_last_reply(tokens, length, config, outcome)
    return tokens


def _fill_last_reply(
    tokens: np.ndarray, length: int, config: TokenizationConfig, outcome: Outcome
) -> np.ndarray:
    """Pad the last reply to `length`, or as in sampling, to the room that its prompt leaves."""
    start, end = reply_spans(tokens)[-1]
    if not config.args.old_reading:
        has_ended = np.isin(tokens[start:end], config.stop_ids).any()
        goes_on = end < len(tokens) and ~tokens[end] not in config.stop_ids
        if goes_on and not has_ended:  # padding would teach it to end here
            outcome.count("dropped: the end of a reply is masked, so it can't be filled")
            return tokens[:0]
        length = min(length, config.max_seq_length - start)
    pad_id = config.encoder.tokenizer.pad_token_id
    if pad_id is None:
        pad_id = config.encoder.end
    padding = np.full(max(start + length - end, 0), pad_id, dtype=np.int32)
    return np.concatenate([tokens[:end], padding])


def _refuse_if_asked(length: int, config: TokenizationConfig, outcome: Outcome) -> None:
    """Under --overlong error, stop at this example, which is too long."""
    if config.args.overlong == "error":
        smaller = " lower --max_pixels," if outcome.image_files else ""
        raise UserError(
            f"{outcome.where}: the example has {length:,} tokens, "
            f"and a row holds {config.max_seq_length:,}. "
            f"Raise --max_seq_length,{smaller} or give --overlong truncate or drop."
        )


# Preference records.


class _Member(NamedTuple):
    """One example of a preference record. A side has several if its turns are rendered apart."""

    chosen: bool
    tokens: np.ndarray


def join_sides(outcome: Outcome, config: TokenizationConfig) -> Example:
    """A preference record's examples as one Example that fits a row."""
    first = outcome.examples[0]
    limit = config.max_seq_length
    dropped = Example(first.tokens[:0], first.kind)
    if not all(len(example.tokens) for example in outcome.examples):  # fit has said why
        return dropped

    members = []
    for example in outcome.examples:
        _, end = reply_spans(example.tokens)[-1]  # no target sees what follows the last reply
        tokens = example.tokens[:end] if _has_whole_images(example.tokens[:end]) else example.tokens
        members.append(_Member(example.chosen_length > 0, tokens))
    sides = len({member.chosen for member in members})
    if _count_distinct_sides(members) < sides:
        outcome.count("dropped: the chosen and the rejected reply are equal")
        return dropped

    if _total_length(members) > limit:
        _refuse_if_asked(_total_length(members), config, outcome)
        too_long = _too_long(first.tokens, limit)
        members = _truncate_members(members, limit) if config.args.truncates else []
        if not members and (outcome.image_files or not config.args.truncates):
            outcome.count(too_long)
            return dropped
        if _count_distinct_sides(members) < sides:
            outcome.count(
                f"dropped: --max_seq_length {limit}, for both sides together, "
                "leaves no replies that differ"
            )
            return dropped
        outcome.count(f"truncated to --max_seq_length {limit}, for both sides together")

    return Example(
        np.concatenate([member.tokens for member in members]),
        first.kind,
        first.group,
        members=[len(tokens) if chosen else -len(tokens) for chosen, tokens in members],
        chosen_length=sum(len(tokens) for chosen, tokens in members if chosen),
    )


def _total_length(members: list[_Member]) -> int:
    """The room that they take in a row. Their images count once."""
    examples = [member.tokens for member in members]
    return computed_length(examples) if any(map(_has_images, examples)) else sum(map(len, examples))


def _count_distinct_sides(members: list[_Member]) -> int:
    chosen = b"".join(member.tokens.tobytes() for member in members if member.chosen)
    rejected = b"".join(member.tokens.tobytes() for member in members if not member.chosen)
    return len({chosen, rejected} - {b""})


def _truncate_members(members: list[_Member], limit: int) -> list[_Member]:
    """Cut all at the greatest length at which they fit together. Those left without a target go."""

    def cut_at(length: int) -> list[_Member]:
        cut = [_Member(chosen, _without_cut_image(tokens[:length])) for chosen, tokens in members]
        return [member for member in cut if _has_target(member.tokens)]

    lengths = range(limit + 1)
    too_long = bisect.bisect(lengths, limit, key=lambda length: _total_length(cut_at(length)))
    return cut_at(too_long - 1)
