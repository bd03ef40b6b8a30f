"""Refusing a model of the wrong kind: one that sees the tokens ahead, or has a head for a task."""

import copy
import re
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from packtrain import console, patches
from packtrain.flags.specs import ModelSource
from packtrain.model import checkpoint, families, model_card, model_files, skeleton, tiny_copy

# How transformers, peft, TRL and OpenRLHF name a class with a task's head, that task, and the head.
_CLASS_WITH_HEAD = re.compile(
    "Classif|QuestionAnswering|MultipleChoice|Regression|Reward|Critic|ValueHead"
)
_TASKS_WITH_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_HEAD = re.compile(r"score|classifi|qa_outputs|multiple_choice|regression|reward|v(alue)?_head")
TASK = "packtrain_task"  # in the config of a classifier that was trained here: its problem type
_TRIED: dict[str, bool] = {}  # by config, since a run opens its model several times


# ---------------------------------------------------------------- heads


def has_trained_head(source: ModelSource, config: PreTrainedConfig) -> bool:
    """Whether the source says that it is a classifier. Loading checks that it has the weights."""
    if source.from_scratch or not families.names_classifier(config):
        return False
    if checkpoint.is_checkpoint(source.name):  # a language model's may name its base's class
        return hasattr(config, TASK)
    adapter = model_files.read_json(source, source.name, model_files.ADAPTER_CONFIG)
    return not adapter or adapter.get("task_type") == "SEQ_CLS"


def check_classifies(source: ModelSource, config: PreTrainedConfig) -> None:
    """Refuse a model that can't have a classifier's head, or that would lose another for it."""
    has_stock_class = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    has_own_class = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    if not (has_stock_class or has_own_class):
        raise console.UserError(
            f"transformers has no classifier of the type {config.model_type}, so nothing could "
            "open the result. Name a model of another type, such as llama, qwen3 or roberta."
        )
    if families.kind(config) != "causal":
        raise console.UserError(
            f"{source.name} is a diffusion model, which takes no head. Name the model that it was "
            "made from."
        )
    if source.from_scratch or has_trained_head(source, config):
        return
    if model_files.adapter_base(source):
        raise console.UserError(
            f"{source.name} is an adapter whose task_type is not SEQ_CLS, so it keeps no "
            "head. If it is a language model's, merge it first: export.py --merge_lora"
        )
    check_no_head(source, config)


def check_no_head(source: ModelSource, config: PreTrainedConfig) -> None:
    """Refuse a model or an adapter whose config or files show a head other than a language model's.

    This downloads no weights, so a Hub model's are checked when they are read.
    """
    if has_trained_head(source, config):
        remedy = "Train it further with train_classifier.py, or name a language model."
        raise _head_error(source.name, f"it is a {config.architectures[0]}", remedy)
    if source.from_scratch or checkpoint.is_checkpoint(source.name):
        return
    adapter = model_files.read_json(source, source.name, model_files.ADAPTER_CONFIG)
    check_no_head_among(adapter.get("modules_to_save") or [], source)
    if adapter.get("task_type") in _TASKS_WITH_HEAD:
        raise _head_error(source.name, f"it sets task_type to {adapter['task_type']}")
    classes = list(filter(_CLASS_WITH_HEAD.search, config.architectures or []))
    # A causal adapter was trained without its base's head.
    if classes and adapter.get("task_type") != "CAUSAL_LM":
        raise _head_error(source.name, f"it is a {classes[0]}")

    if Path(source.name).is_dir():
        # Some trainers keep a head in a file of its own, such as value_head.safetensors.
        files = [*Path(source.name).glob("*.safetensors"), *Path(source.name).glob("*.bin")]
        check_no_head_among([file.name for file in files], source)
        check_no_head_among(model_files.read_tensors(source, source.name), source)


def check_no_head_among(names: Iterable[str], source: ModelSource) -> None:
    """Refuse a model if one of these weights, modules or files is named as a task's head is."""
    heads = sorted(filter(_HEAD.match, names))
    if not heads:
        return
    # A result of version 0.1.0 is a language model, though it may hold its base's head, unread.
    card = model_files.find_file(source, source.name, model_card.CARD)
    if not (card and model_card.is_card(card)):
        raise _head_error(source.name, f"it has {heads[0]}")


def _head_error(model_name: str, evidence: str, remedy: str = "") -> console.UserError:
    remedy = remedy or "Name a language model, such as the one that it was made from."
    return console.UserError(
        f"{model_name} has a head for another task than writing text ({evidence}), which would be "
        f"dropped. {remedy}"
    )


# ---------------------------------------------------------------- attention


def check_causal(source: ModelSource, config: PreTrainedConfig, flag: str = "--model") -> None:
    """Refuse any model but one that predicts each token from those before it. `flag` named it."""
    name = f"{flag} {source.name}" if source.name else f"--model_type {source.model_type}"
    kind = families.kind(config)
    if kind != "causal":
        script = "train_masked.py" if kind == "masked" else "train_diffusion.py"
        raise console.UserError(
            f"{name} is a {kind} diffusion model, not a causal one. Train it further with {script}."
        )
    if has_trained_head(source, config):
        check_no_head(source, config)
    if _sees_ahead(source, config):
        what = "is an encoder" if families.is_masked_lm(config) else "attends both ways"
        raise console.UserError(
            f"{name} {what} ({config.model_type}), so it would see the tokens that it is to "
            "predict. Name a causal model, or train this one with train_masked.py or "
            "train_classifier.py."
        )


def _sees_ahead(source: ModelSource, config: PreTrainedConfig) -> bool:
    """Whether a token's logits depend on later tokens."""
    if not getattr(config.get_text_config(), "is_causal", True):
        return True
    if not patches.why_not_packable(config, max_length=1):  # the tests vouch for this family
        return families.is_masked_lm(config)
    key = config.to_json_string(use_diff=False)
    if key not in _TRIED:
        _TRIED[key] = _tiny_copy_sees_ahead(source, config)
    return _TRIED[key]


def _tiny_copy_sees_ahead(source: ModelSource, config: PreTrainedConfig) -> bool:
    try:
        with tiny_copy.quietly():
            model = skeleton.build(families.auto_class(config), copy.deepcopy(config), source)
            with tiny_copy.without_gpu_kernels(model):
                tiny = tiny_copy.make_tiny_copy(model, short_lengths=False)
                return _last_token_reaches_earlier_logits(tiny)
    except Exception:  # an unknown model can fail in any way, and most encoders have no such class
        return families.is_masked_lm(config)


def _last_token_reaches_earlier_logits(model: PreTrainedModel) -> bool:
    """This takes a gradient, which is exactly zero in a causal model, whatever the rounding."""
    ids = torch.arange(8, 14)[None]  # the first ids are special
    last_id = ids[0, -1]
    nudge = torch.zeros((), requires_grad=True)

    def nudge_last_token(module: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
        is_last = (inputs[0] == last_id)[..., None]
        return embedded + nudge * is_last * torch.randn_like(embedded)

    model.get_input_embeddings().register_forward_hook(nudge_last_token)
    earlier = model(input_ids=ids, use_cache=False).logits[0, :-1]
    [gradient] = torch.autograd.grad(earlier, nudge, torch.randn_like(earlier))
    return bool(gradient.abs() > 1e-4)
