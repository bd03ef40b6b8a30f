"""How model types differ. It is found from the model where it can be, and checked against the stock code."""

from transformers import PreTrainedConfig

__all__: list[str] = []

# ---------------------------------------------------------------- positions


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether diffusion opens it as a masked model, whose output i predicts token i."""
    return "roberta" in config.model_type
