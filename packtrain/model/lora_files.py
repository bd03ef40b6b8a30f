"""Reading and writing LoRA adapters in peft's format."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain import console
from packtrain.flags.specs import ModelSource
from packtrain.model import lora, model_files
from packtrain.model.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from packtrain.model.origin import origin_of

if TYPE_CHECKING:
    from peft import PeftModel

# The fields of LoraConfig that give peft's logits here, merged or not. Those that end in _config
# only say how the adapter began. Any field that is not listed must be at its default.
_SUPPORTED_FIELDS = {
    *model_files.VOLATILE, "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora",
    "peft_type", "auto_mapping", "target_modules", "exclude_modules", "target_parameters",
    "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern", "fan_in_fan_out",
    "bias", "lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying",
    "qalora_group_size", "eva_config", "corda_config", "loftq_config", "lora_ga_config",
    "astra_config",
}  # fmt: skip
# Fields of which only these values are supported, beside the default.
_SUPPORTED_VALUES = {
    # peft's other initializations change the base in ways that the adapter alone can't repeat.
    "init_lora_weights": (False, "gaussian", "orthogonal", "eva", "olora", "pissa"),
    "task_type": ("CAUSAL_LM", "SEQ_CLS"),
}


def reopen(
    base: PreTrainedModel, source: ModelSource, with_weights: bool
) -> tuple["PeftModel", dict[str, Tensor]]:
    """Wrap the base in the adapter that `source` names. Also returns what it carries."""
    import peft

    _check_supported(source)
    with model_files.loading(f"the adapter {source.name}"):
        hub_options = model_files.hub_options(source, source.name)
        config = peft.LoraConfig.from_pretrained(source.name, **hub_options)
    model = lora.wrap(base, config, config.base_model_name_or_path)

    adapted = [module for module in model.modules() if hasattr(module, "lora_A")]
    if config.lora_bias and any(module.base_layer.bias is None for module in adapted):
        raise console.UserError(
            f"The adapter {source.name} sets lora_bias on layers with no bias, so it can't be "
            "merged."
        )
    generation_file = model_files.find_file(source, source.name, "generation_config.json")
    if generation_file:
        generation = transformers.GenerationConfig.from_pretrained(generation_file.parent)
        model.get_base_model().generation_config = generation
    carried = _read_weights(model, source) if with_weights else {}
    return model, carried


def _check_supported(source: ModelSource) -> None:
    import peft

    settings = model_files.read_json(source, source.name, ADAPTER_CONFIG)
    kind = settings.get("peft_type")
    if kind != "LORA":
        raise console.UserError(
            f"--model {source.name} is a {kind} adapter, and only LoRA is supported."
        )
    defaults = peft.LoraConfig().to_dict()
    for name, value in settings.items():
        if not value or name in _SUPPORTED_FIELDS:
            continue
        if value not in (defaults.get(name), *_SUPPORTED_VALUES.get(name, ())):
            raise console.UserError(
                f"The adapter {source.name} sets {name} to {value}, which packtrain does not "
                "support."
            )


def _read_weights(model: "PeftModel", source: ModelSource) -> dict[str, Tensor]:
    """Load the adapter's weights. Returns the base's frozen weights that are stored with them."""
    import peft

    name = source.name
    if not source.access.allow_pickle and not model_files.find_file(source, name, ADAPTER_WEIGHTS):
        raise console.UserError(
            f"{name} has no safetensors. For pickled weights you trust, pass --allow_pickle."
        )
    with model_files.loading(f"the adapter {name}"):
        stored = peft.load_peft_weights(name, device="cpu", **model_files.hub_options(source, name))
        report = peft.set_peft_model_state_dict(model, stored)

    # peft stores these parts of resized embeddings under two names.
    stored_twice = r"\.(modules_to_save|token_adapter)\."
    misfits = [key for key in report.unexpected_keys if not re.search(stored_twice, key)]
    misfits += [key for key in report.missing_keys if "lora_" in key]
    if misfits:
        raise console.UserError(f"The adapter {name} does not fit its base model, at {misfits[0]}.")
    # peft also stores frozen embeddings, if they were resized or have an adapter.
    frozen = model.state_dict().keys() - _adapter_state(model).keys()
    return {key: stored[key] for key in stored.keys() & frozen}


def saved_with_classifier(source: ModelSource) -> tuple[str, ...]:
    """How the names end of the modules that a classifier's adapter holds whole, if it is one."""
    settings = model_files.read_json(source, source.name, ADAPTER_CONFIG)
    if not settings:
        return ()
    return ("classifier", "score", *(settings.get("modules_to_save") or ()))  # peft adds those two


def stored_rows(base: PreTrainedModel, source: ModelSource) -> int | None:
    """The size of the vocabulary, if the adapter's file holds the embeddings or the head whole."""
    tables = {base.get_input_embeddings(), base.get_output_embeddings()}
    names = "|".join(re.escape(name) for name, module in base.named_modules() if module in tables)
    pattern = rf"base_model\.model\.({names})(\.token_adapter)?(\.base_layer)?\.weight"
    for key, tensor in model_files.read_tensors(source, source.name, ADAPTER_WEIGHTS).items():
        if re.fullmatch(pattern, key):
            return len(tensor)
    return None


def save(model: "PeftModel", folder: Path, dtype: torch.dtype, added: list[nn.Parameter]) -> None:
    """Write the adapter as peft stores it, and beside it the `added` weights, if there are any."""
    tensors = _adapter_state(model) | origin_of(model).adapter_carried
    _write(tensors, folder / ADAPTER_WEIGHTS, dtype)
    is_added = set(added)
    named = model.get_base_model().named_parameters()
    extra = {name: weight for name, weight in named if weight in is_added}
    _write(extra, folder / model_files.EXTRA, dtype)


def _write(tensors: dict[str, Tensor], path: Path, dtype: torch.dtype) -> None:
    copies = {}
    for name, tensor in tensors.items():
        copies[name] = tensor.detach().to(dtype, copy=True).contiguous()
    if copies:
        safetensors.torch.save_file(copies, path, {"format": "pt"})


def _adapter_state(model: "PeftModel") -> dict[str, Tensor]:
    import peft

    with warnings.catch_warnings(action="ignore"):
        # The whole embeddings are not needed, since the adapter has the new rows.
        return peft.get_peft_model_state_dict(model, save_embedding_layers=False)
