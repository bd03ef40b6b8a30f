"""Choosing which of a model's weights learn: all of them, some modules, or a LoRA adapter."""

from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console
from packtrain.data.rows import Rows
from packtrain.flags.specs import ModelSource, TrainedVision, TuningSpec
from packtrain.model import families, lora, quantization, tokenization, unlearned_tokens, vision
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
    if tuning.has_images:
        _check_vision(model, source, tuning)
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
        if tuning.has_images:
            _unfreeze_vision(model, "all" if source.from_scratch else tuning.train_vision)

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
    if towers and not (tuning.has_images or tuning.eval_only):
        console.say(f"Text does not reach {', '.join(towers)}, so that is kept as it is.")


def _unfreeze_vision(model: PreTrainedModel, choice: TrainedVision | None) -> None:
    parts = vision.parts(model)
    for weight in parts.projector.values():
        weight.requires_grad_(choice in ("projector", "all"))
    for weight in parts.tower.values():
        weight.requires_grad_(choice == "all")


def trained_vision(model: Model) -> TrainedVision:
    """The value of --train_vision that describes this model."""
    parts = vision.parts(model)
    if any(weight.requires_grad for weight in parts.tower.values()):
        return "all"
    if any(weight.requires_grad for weight in parts.projector.values()):
        return "projector"
    return "none"


def _check_vision(model: Model, source: ModelSource, tuning: TuningSpec) -> None:
    """Refuse a model that can't see the data's images, and flags that its tower can't follow."""
    parts = vision.parts(model)
    in_vision = {*parts.tower.values(), *parts.projector.values()}
    if not in_vision:
        raise console.UserError(f"The data has images, and {source.name} has no vision tower.")
    if lora.is_adapter(model):
        if tuning.train_vision not in (None, trained_vision(model)):
            raise console.UserError(
                f"--train_vision can't change the adapter {source.name}, which has "
                f"{trained_vision(model)}. Merge it with export.py, and start anew."
            )
        return
    for suffix in tuning.trainable_modules:
        named = nn.ModuleList(lora.trainable_modules(model, [suffix]))
        if in_vision.issuperset(named.parameters()):
            raise console.UserError(
                f"--trainable_modules is for the language model. For {suffix}, use --train_vision."
            )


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
