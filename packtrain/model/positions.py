"""How many tokens a model takes in one sequence, as far as its config says."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# For a model without a limit, such as Mamba. No conversation that the readers accept is longer.
_UNLIMITED = 1 << 22


def longest_example(config: "PreTrainedConfig") -> int:
    """The most tokens that an example may have when no --max_seq_length is given."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if limit and "roberta" in config.model_type:
        limit -= config.pad_token_id + 1  # its positions start there
    return limit or _UNLIMITED
