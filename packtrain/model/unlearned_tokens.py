"""Finding the tokens that a base model has not learned, whose embeddings an adapter must train."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console
from packtrain.data.rows import Rows
from packtrain.flags.specs import ModelSource
from packtrain.model import families, tokenization
from packtrain.model.origin import origin_of

_ROWS_TO_SCAN = 100_000  # for supervised tokens; a larger corpus is sampled evenly


def find(
    model: PreTrainedModel,
    source: ModelSource,
    tokenizer: PreTrainedTokenizerBase,
    stop_token_ids: Sequence[int],
    rows: Rows | None = None,
) -> list[int]:
    """New tokens, stop tokens that the base does not stop at, and targets with untrained rows."""
    added = [*source.tokenizer.added_tokens, *tokenization.control_tokens(tokenizer)]
    ids = set(tokenizer.convert_tokens_to_ids(added))
    ids.update(range(origin_of(model).rows_as_stored, len(tokenizer)))
    if families.is_classifier(model):  # it writes no tokens
        return sorted(ids)
    generation = getattr(model, "generation_config", None) or model.config
    eos_ids = console.listed(getattr(generation, "eos_token_id", None))
    ids |= set(stop_token_ids) - set(eos_ids)

    embeddings = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    if embeddings.is_meta or head.is_meta:  # a dry run has no weights to look at
        return sorted(ids)
    supervised = _supervised_tokens(rows) if rows else set()
    targets = {*stop_token_ids, *supervised} - ids
    markup = targets & {*stop_token_ids, *tokenizer.added_tokens_decoder}
    ids |= _untrained_rows(head.detach(), targets, sorted(markup))
    if embeddings is not head:
        # The head alone shows whether a token can be written. An embedding learns only from the
        # targets that follow it, so that of a well-learned end of turn may never have moved.
        read_in_replies = targets - set(stop_token_ids)
        ids |= _untrained_rows(
            embeddings.detach(), read_in_replies, sorted(markup & read_in_replies)
        )
    return sorted(ids)


def _supervised_tokens(rows: Rows) -> set[int]:
    tokens: set[int] = set()
    stride = math.ceil(len(rows) / _ROWS_TO_SCAN)
    for index in range(0, len(rows), stride):
        tokens.update(np.unique(rows[index]["labels"]).tolist())
    return tokens - {-100}


def _untrained_rows(table: Tensor, targets: set[int], markup: list[int]) -> set[int]:
    """The `targets` whose rows are about zero, and the `markup` whose rows look like another's.

    The rows of tokens that were never a target stay at zero, or drift together. Only markup is
    compared with the other rows: for a whole vocabulary that would take minutes.
    """
    directions = F.normalize(table[markup].float())  # (markup, d)
    part_norms = []
    lookalikes = torch.zeros(len(markup))
    for part in table.split(4096):  # never a float32 copy of the whole
        part_norms.append(part.float().norm(dim=1))
        cosines = F.normalize(part.float()) @ directions.T  # (part, markup)
        lookalikes += (cosines > 0.999).sum(0)

    norms = torch.cat(part_norms)
    near_zero = (norms <= norms.median() / 100).nonzero().flatten().tolist()
    # Each row looks like itself.
    alike = {token for token, count in zip(markup, lookalikes, strict=True) if count > 1}
    return alike | targets.intersection(near_zero)
