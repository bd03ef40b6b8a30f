"""Choosing which of a model's weights learn: all of them, some modules, or a LoRA adapter."""

from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console
from packtrain.data.rows import Rows
from packtrain.flags.specs import ModelSource, TuningSpec
from packtrain.model import families, lora, quantization, tokenization, unlearned_tokens
from packtrain.model.lora import Model
from packtrain.model.origin import origin_of

_TOKENS_TO_SHOW = 8


def choose_trained_weights(
    model: Model,
    source: ModelSource,
    tuning: TuningSpec,
    tokenizer: PreTrainedTokenizerBase,
    stop_token_ids: Sequence[int],
    rows: Rows | None,
    added: Sequence[nn.Parameter],
) -> Model:
    """Freeze what should not learn, and return the model, in a new adapter if one is asked for.

    `added` are the parameters that packtrain gave the model, which always learn.
    """
    if lora.is_adapter(model):
        has_control_tokens = bool(tokenization.control_tokens(tokenizer))
        lora.check_continued(model, source, tuning, has_control_tokens)
    elif tuning.use_lora:
        tokens = [] if tuning.freeze_embedding else tuning.token_rows
        if tokens is None:
            tokens = unlearned_tokens.find(model, source, tokenizer, stop_token_ids, rows)
        model = lora.add(model, source, tuning, tokens)
        model.config.base_identity = origin_of(model).identity
        _announce_trained_tokens(lora.trained_tokens(model), tokenizer)
    else:
        _check_without_adapter(model, source, tuning)
        _freeze(model, tuning)

    for parameter in added:
        parameter.requires_grad_(True)
    if not tuning.eval_only:
        _check_that_it_learns(model, tokenizer)
    return model


def _announce_trained_tokens(tokens: set[int], tokenizer: PreTrainedTokenizerBase) -> None:
    if not tokens:
        return
    shown = ", ".join(repr(tokenizer.decode([token])) for token in sorted(tokens)[:_TOKENS_TO_SHOW])
    if len(tokens) > _TOKENS_TO_SHOW:
        shown += f" and {len(tokens) - _TOKENS_TO_SHOW:,} more"
    console.say(f"LoRA also trains the embeddings of what the base has not learned: {shown}.")


def _check_without_adapter(model: PreTrainedModel, source: ModelSource, tuning: TuningSpec) -> None:
    if tuning.lora.changed_flags:
        raise console.UserError(f"{tuning.lora.changed_flags[0]} needs --use_lora.")
    if quantization.marked(model) and not tuning.eval_only:
        if source.load_in_4bit:
            remedy = "leave out --load_in_4bit"
        else:
            remedy = "dequantize them with --load_in_4bit false"
        raise console.UserError(f"Weights in 4 bits can't be trained. Add --use_lora, or {remedy}.")


def _freeze(model: PreTrainedModel, tuning: TuningSpec) -> None:
    if tuning.freeze_model or tuning.trainable_modules:
        model.requires_grad_(False)
    for module in lora.trainable_modules(model, tuning.trainable_modules):
        module.requires_grad_(True)
    for part in families.classifier_head(model).values():
        part.requires_grad_(True)
    if tuning.freeze_embedding:
        model.get_input_embeddings().requires_grad_(False)

    towers = families.towers(model)
    for tower in towers.values():
        tower.requires_grad_(False)  # or weight decay alone would change it
    if towers:
        console.say(f"Text does not reach {', '.join(towers)}, so that is kept as it is.")


def _check_that_it_learns(model: Model, tokenizer: PreTrainedTokenizerBase) -> None:
    if not _learns(model):
        raise console.UserError(
            "Everything is frozen, so there is nothing to train. See --trainable_modules."
        )
    has_new_tokens = len(tokenizer) > origin_of(model).rows_as_stored
    if has_new_tokens and not _learns(model.get_input_embeddings()):
        console.notice(
            "the tokenizer has new tokens, and the embeddings are frozen, so those tokens won't be "
            "learned."
        )


def _learns(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
