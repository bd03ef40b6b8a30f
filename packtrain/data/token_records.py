"""Read records that are tokenized already: input_ids, with optional labels, masks and lengths."""

import itertools

import numpy as np

from packtrain.data.items import Tokens
from packtrain.data.records import BadRecord, Fields, brief, parse_json

TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "attention_mask")


def read_tokens(fields: Fields) -> list[Tokens]:
    """The record's examples, without padding. A packed record has several."""
    ids = _integers(fields, "input_ids")
    columns = {}
    for name in ("labels", *TOKEN_MASKS):
        if fields.first(name):
            columns[name] = _integers(fields, name, len(ids))

    # 0 is padding. Some packers number the examples of a row here: 1 1 2 2 2 0.
    attention_mask = columns.pop("attention_mask", np.ones_like(ids))
    labels = columns.get("labels", ids)
    if ((labels != ids) & (labels != -100) & (attention_mask != 0)).any():
        raise BadRecord(
            "each label must be -100 or equal its input id. Don't shift labels: training does that"
        )
    masks = [values != (-100 if name == "labels" else 0) for name, values in columns.items()]
    supervised = np.all(masks, axis=0) if masks else None

    examples = []
    for start, end in _example_spans(fields, attention_mask) or [(0, 0)]:
        own = None if supervised is None else supervised[start:end]
        examples.append(Tokens(ids[start:end], own))
    return examples


def _example_spans(fields: Fields, attention_mask: np.ndarray) -> list[tuple[int, int]]:
    """Where each example starts and ends, by the attention mask and by seq_lengths."""
    size = len(attention_mask)
    cuts = np.flatnonzero(np.diff(attention_mask)) + 1
    if fields.first("seq_lengths"):
        lengths = _integers(fields, "seq_lengths")
        unpadded = np.flatnonzero(attention_mask)
        if lengths.sum() not in (size, len(unpadded)) or (lengths < 1).any():
            raise BadRecord(
                f"seq_lengths must be positive and sum to the {size} tokens, not {lengths.sum()}"
            )
        ends = np.cumsum(lengths)[:-1]
        counts_padding = lengths.sum() == size
        cuts = np.union1d(cuts, ends if counts_padding else unpadded[ends])
    spans = itertools.pairwise([0, *cuts, size])
    return [(start, end) for start, end in spans if start < end and attention_mask[start]]


def _integers(fields: Fields, name: str, length: int | None = None) -> np.ndarray:
    """A column as an int64 vector. A table's cell holds it as JSON."""
    value = fields.get(name)
    try:
        array = np.asarray(parse_json(value) if isinstance(value, str) else value)
    except ValueError:  # a ragged list
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise BadRecord(f"{name!r} must be a list of whole numbers, not {brief(value)}")
    if length is not None and len(array) != length:
        raise BadRecord(f"{name!r} has {len(array)} entries for {length} input_ids")
    return array.astype(np.int64)
