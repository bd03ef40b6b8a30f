"""LoRA adapters, through peft, which is imported only when there is one."""

import contextlib
import copy
import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console
from packtrain.data.rows import Rows
from packtrain.flags.specs import ModelSource, TuningSpec
from packtrain.model import families, model_files, quantization, token_rows
from packtrain.model.origin import origin_of

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from peft.utils import ModulesToSaveWrapper


SETTINGS = {  # each flag's name in peft's LoraConfig
    "lora_rank": "r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}  # fmt: skip
# The other fields of LoraConfig that give peft's logits here, merged or not. Those that end in _config only say
# how the adapter began. Any field that is not listed must be at its default.
_SUPPORTED = {
    *SETTINGS.values(), *model_files.VOLATILE, "peft_type", "auto_mapping", "target_modules", "exclude_modules",
    "target_parameters", "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern", "fan_in_fan_out",
    "bias", "lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "qalora_group_size",
    "eva_config", "corda_config", "loftq_config", "lora_ga_config", "astra_config",
}  # fmt: skip
# peft's other starts change the base in ways that can't be done again from the adapter alone
_CHOICES = {
    "init_lora_weights": (False, "gaussian", "orthogonal", "eva", "olora", "pissa"),
    "task_type": ("CAUSAL_LM",),
}
_ROWS_TO_SCAN = 100_000  # for supervised tokens; a larger corpus is sampled evenly


def is_adapter(model: nn.Module) -> bool:
    return hasattr(model, "get_base_model")


def unlearned(
    model: PreTrainedModel,
    source: ModelSource,
    tokenizer: PreTrainedTokenizerBase,
    stop_token_ids: Sequence[int],
    rows: Rows | None = None,
) -> list[int]:
    """Tokens that frozen embeddings could not do justice to: new ones, and targets that the base never learned."""
    added = [*source.tokenizer.added_tokens, *vars(tokenizer).get("to_learn", [])]
    ids = {
        *range(origin_of(model).rows_as_stored, len(tokenizer)),
        *tokenizer.convert_tokens_to_ids(added),
    }
    ends = getattr(getattr(model, "generation_config", None) or model.config, "eos_token_id", None)
    ids |= set(stop_token_ids) - set(console.listed(ends))
    # One, if they are tied.
    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    if not any(table.is_meta for table in tables):  # a dry run has no weights to look at
        targets = {*stop_token_ids, *(_supervised(rows) if rows else [])} - ids
        markup = targets & {*stop_token_ids, *tokenizer.added_tokens_decoder}
        for table in tables:
            ids |= _untrained_rows(table.detach(), targets, sorted(markup))
    return sorted(ids)


def _supervised(rows: Rows) -> set[int]:
    tokens: set[int] = set()
    for index in range(0, len(rows), math.ceil(len(rows) / _ROWS_TO_SCAN)):
        tokens.update(np.unique(rows[index]["labels"]).tolist())
    return tokens - {-100}


def _untrained_rows(table: Tensor, targets: set[int], markup: list[int]) -> set[int]:
    """Rows that were never a target stay at zero, or drift together until they look alike.

    Only markup is compared with the other rows: for a whole vocabulary that would take minutes.
    """
    directions = F.normalize(table[markup].float())
    norms, lookalikes = [], torch.zeros(len(markup))
    for part in table.split(4096):  # never a float32 copy of the whole
        norms.append(part.float().norm(dim=1))
        lookalikes += (F.normalize(part.float()) @ directions.T > 0.999).sum(0)
    norm = torch.cat(norms)
    zero = (norm <= norm.median() / 100).nonzero().flatten().tolist()
    # 1 is the row itself
    alike = {token for token, count in zip(markup, lookalikes, strict=True) if count > 1}
    return alike | targets.intersection(zero)


def named_modules(model: nn.Module, suffixes: Sequence[str]) -> dict[str, nn.Module]:
    """The modules that --trainable_modules names."""
    modules = dict(model.named_modules())
    for wanted in suffixes:
        if not _matches(modules, wanted):
            hint = console.nearest(wanted, {name.rpartition(".")[2] for name in modules})
            raise console.UserError(
                f"--trainable_modules: the model has no module called {wanted}.{hint}"
            )
    return {name: modules[name] for name in _matches(modules, *suffixes)}


def add(
    model: PreTrainedModel, source: ModelSource, tuning: TuningSpec, tokens: list[int]
) -> "PeftModel":
    """Wrap the model in a new adapter, which also trains the embeddings of `tokens`, and --trainable_modules."""
    import peft

    towers = families.towers(model)
    unused = {module for tower in towers.values() for module in tower.modules()}
    names = {module: name for name, module in model.named_modules() if module not in unused}
    linear, experts = families.linear_layers(model), families.expert_weights(model)
    leaves = {name.rpartition(".")[2] for name in linear.values()}
    # peft matches by suffix, and takes a name such as down_proj to mean the experts too.
    others = [*(name for module, name in names.items() if module not in linear), *experts.values()]
    every = sorted(set(linear.values()) if _matches(others, *leaves) else leaves)
    targets, parameters = (
        _targets(tuning.lora.target_modules, names.values(), every),
        _split(tuning.lora.target_parameters),
    )
    matrices = [name for name, p in families.layers(model).named_parameters() if p.dim() > 1]
    for flag, asked, known, choices in (
        ("--lora_target_modules", targets, names.values(), leaves),
        ("--lora_target_parameters", parameters, matrices, experts.values()),
    ):
        if missing := [name for name in asked if not _matches(known, name)]:
            hint = (
                f"Choose from {', '.join(sorted(set(choices)))}."
                if choices
                else "It is for a mixture's experts."
            )
            raise console.UserError(f"{flag}: there is no {missing[0]}. {hint}")
    unfit = [flag for flag in tuning.lora.changed_flags if flag in ("--lora_dropout", "--use_dora")]
    if parameters and unfit:
        raise console.UserError(
            f"peft can't combine {unfit[0]} with --lora_target_parameters. Leave one out."
        )

    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head.weight is embeddings.weight
    # peft trains a tied head through the embeddings' rows
    tables = [embeddings] if tied else [embeddings, head]
    if embeddings.num_embeddings > origin_of(model).rows_as_stored:
        tables += families.other_token_tables(model)
    whole = _trained_whole(model, tuning, names)
    tables = [table for table in tables if table not in whole]
    tokens = tokens if tables else []
    for module in (embeddings, head):
        if (tokens or tied) and _matches([names[module]], *targets):
            raise console.UserError(
                f"--lora_target_modules can't have {names[module]} here: "
                + (
                    "the embeddings and the head are tied."
                    if tied
                    else "some of its rows are trained whole."
                )
            )
    own_class = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config = peft.LoraConfig(
        # Without a task, peft opens the class that auto_mapping names: the wrapper, not its text model.
        task_type="CAUSAL_LM" if model.can_generate() and not towers else None,
        auto_mapping=own_class if towers else None,
        r=tuning.lora.rank,
        lora_alpha=int(tuning.lora.alpha) if tuning.lora.alpha % 1 == 0 else tuning.lora.alpha,
        lora_dropout=tuning.lora.dropout,
        use_rslora=tuning.lora.use_rslora,
        use_dora=tuning.lora.use_dora,
        target_modules=targets or every,
        target_parameters=parameters or None,
        exclude_modules=rf"({'|'.join(map(re.escape, towers))})(\..*)?" if towers else None,
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in linear),
        trainable_token_indices={names[table]: tokens for table in tables} if tokens else None,
        modules_to_save=sorted(names[module] for module in whole) or None,
        revision=model_files.commit(source),
    )
    if tied and head in whole:
        # peft's ensure_weight_tying knows only Llama's names
        model.config.ties_trained_copies = True
    model = _wrap(
        model,
        config,
        str(Path(source.name).resolve()) if Path(source.name).exists() else source.name,
    )
    for module in model.modules() if tuning.lora.use_dora else ():
        if isinstance(module, peft.tuners.lora.Linear) and not module.base_layer.weight.is_meta:
            module.lora_magnitude_vector["default"].weight.data = _magnitudes(module.base_layer)
    adapted = {module.get_param() for module in model.modules() if hasattr(module, "get_param")}
    if left := sorted({name for weight, name in experts.items() if weight not in adapted}):
        console.notice(
            f"the adapter leaves out the experts. For them, add --lora_target_parameters {' '.join(left)}"
        )
    return model


def _magnitudes(layer: nn.Module) -> Tensor:
    """DoRA's start, (outputs,). peft would take it in the files' precision, and from weights not yet in 4 bits."""
    held = copy.deepcopy(layer)
    vars(held.weight).update(vars(layer.weight))  # with its mark
    quantization.dequantize(held, torch.float32)
    return (
        held.get_parameter("weight")
        .detach()
        .float()
        .norm(dim=0 if isinstance(layer, transformers.Conv1D) else 1)
    )


def trained_tokens(model: "PeftModel") -> set[int]:
    """The tokens whose rows of the embeddings the adapter trains."""
    ids = model.peft_config["default"].trainable_token_indices or []
    return {token for own in ids.values() for token in own} if isinstance(ids, dict) else set(ids)


def _trained_whole(
    model: PreTrainedModel, tuning: TuningSpec, names: dict[nn.Module, str]
) -> set[nn.Module]:
    """The modules of which peft trains a copy, beside the adapter."""
    tables = {model.get_input_embeddings(), model.get_output_embeddings()}
    whole = {
        module
        for module in named_modules(model, tuning.trainable_modules).values()
        if module in names
    }
    if whole & tables and len({table.weight for table in tables}) == 1:
        whole |= tables
    inside = set(nn.ModuleList(whole).modules())
    weights = {weight for module in inside for weight in module.parameters(recurse=False)}
    if sharing := [
        name
        for m, name in names.items()
        if m not in inside and weights & {*m.parameters(recurse=False)}
    ]:
        raise console.UserError(
            f"--trainable_modules names weights that are tied to {sharing[0]}. Train without LoRA."
        )
    if tuning.freeze_embedding and model.get_input_embeddings() in inside:
        raise console.UserError(
            "--trainable_modules would train the embeddings. Leave out --freeze_embedding."
        )
    if any(map(quantization.is_marked, weights)):
        raise console.UserError(
            "--trainable_modules names a linear layer that --load_in_4bit holds in 4 bits. Drop one."
        )
    return whole


def _split(texts: Sequence[str]) -> list[str]:
    return [
        name.strip() for text in texts for name in text.split(",") if name.strip() != "all-linear"
    ]


def _targets(texts: Sequence[str], modules: Iterable[str], every: list[str]) -> list[str]:
    """--lora_target_modules: names, of which all-linear stands for `every`; or as in peft, one regular expression."""
    if len(texts) != 1 or re.fullmatch(r"[\w.,\s-]*", texts[0]):
        return list(
            dict.fromkeys(_split(texts) + (every if "all-linear" in "".join(texts) else []))
        )
    try:
        return [name for name in modules if re.fullmatch(texts[0], name)] or list(texts)
    except re.error as error:
        raise console.UserError(
            f"--lora_target_modules {texts[0]} is no regular expression: {error}."
        ) from error


def _matches(names: Iterable[str], *suffixes: str) -> list[str]:
    """The names whose last parts are one of these."""
    ends = tuple(f".{suffix}" for suffix in suffixes)
    return [name for name in names if f".{name}".endswith(ends)]


def _wrap(model: PreTrainedModel, config: "LoraConfig", base: str) -> "PeftModel":
    import peft

    with contextlib.suppress(console.UserError):
        # If it is installed peft imports it, and would let it fetch code.
        quantization.bitsandbytes()
    config.base_model_name_or_path, config.inference_mode = None, False
    with model_files.loading("the adapter"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ensure_weight_tying")
        model = peft.get_peft_model(model, config, revision=config.revision)
    for wrapper in [
        module for module in model.modules() if isinstance(module, peft.utils.ModulesToSaveWrapper)
    ]:
        for original, trained in zip(
            wrapper.original_module.modules(), _copy_in(wrapper).modules(), strict=True
        ):
            if "config" in vars(original):  # or the copy would never switch to packed attention
                trained.config = original.config
    token_rows.install(model)
    if getattr(model.config, "ties_trained_copies", False):
        _copy_in(model.get_output_embeddings()).weight = _copy_in(
            model.get_input_embeddings()
        ).weight
    model.peft_config["default"].base_model_name_or_path = base
    for parameter in model.parameters():
        if parameter.requires_grad:  # peft gives some of them the base's half precision
            parameter.data = parameter.data.float()
    return model


def _copy_in(wrapper: "ModulesToSaveWrapper") -> nn.Module:
    return wrapper.modules_to_save["default"]


def reopen(
    model: PreTrainedModel, source: ModelSource, weights: bool
) -> tuple["PeftModel", dict[str, Tensor]]:
    """Wrap the base model in the adapter that --model names. Also returns what that carries."""
    import peft

    settings, defaults = (
        model_files.read_json(source, source.name, "adapter_config.json"),
        peft.LoraConfig().to_dict(),
    )
    if (kind := settings.get("peft_type")) != "LORA":
        raise console.UserError(
            f"--model {source.name} is a {kind} adapter, and only LoRA is supported."
        )
    for name, value in settings.items():
        if (
            value
            and name not in _SUPPORTED
            and value not in (defaults.get(name), *_CHOICES.get(name, ()))
        ):
            raise console.UserError(
                f"The adapter {source.name} sets {name} to {value}, which packtrain does not support."
            )
    with model_files.loading(f"the adapter {source.name}"):
        config = peft.LoraConfig.from_pretrained(
            source.name, **model_files.hub_options(source, source.name)
        )
    model = _wrap(model, config, config.base_model_name_or_path)
    if config.lora_bias and any(
        m.base_layer.bias is None for m in model.modules() if hasattr(m, "lora_A")
    ):
        raise console.UserError(
            f"The adapter {source.name} sets lora_bias on layers with no bias, so it can't be merged."
        )
    if generation := model_files.find_file(source, source.name, "generation_config.json"):
        model.get_base_model().generation_config = transformers.GenerationConfig.from_pretrained(
            generation.parent
        )
    carried = {}
    if weights:
        if not source.access.allow_pickle and not model_files.find_file(
            source, source.name, "adapter_model.safetensors"
        ):
            raise console.UserError(
                f"{source.name} has no safetensors. For pickled weights you trust, pass --allow_pickle."
            )
        with model_files.loading(f"the adapter {source.name}"):
            stored = peft.load_peft_weights(
                source.name, device="cpu", **model_files.hub_options(source, source.name)
            )
            report = peft.set_peft_model_state_dict(model, stored)
        # Of resized embeddings, peft stores these under two names.
        twice = r"\.(modules_to_save|token_adapter)\."
        unexpected = [key for key in report.unexpected_keys if not re.search(twice, key)]
        if wrong := [*unexpected, *(key for key in report.missing_keys if "lora_" in key)]:
            raise console.UserError(
                f"The adapter {source.name} does not fit its base model, at {wrong[0]}."
            )
        # peft also stores frozen embeddings, if they were resized or have an adapter.
        carried = {
            key: stored[key]
            for key in stored.keys() & model.state_dict().keys() - _state(model).keys()
        }
    return model, carried


def stored_rows(model: PreTrainedModel, source: ModelSource) -> int | None:
    """The size of the vocabulary, if the adapter that --model names holds the embeddings or the head whole."""
    tables = {model.get_input_embeddings(), model.get_output_embeddings()}
    names = "|".join(re.escape(name) for name, module in model.named_modules() if module in tables)
    pattern = rf"base_model\.model\.({names})(\.token_adapter)?(\.base_layer)?\.weight"
    stored = model_files.read_tensors(source, source.name, "adapter_model.safetensors")
    return next((len(tensor) for key, tensor in stored.items() if re.fullmatch(pattern, key)), None)


def check_continued(
    model: "PeftModel", source: ModelSource, tuning: TuningSpec, new_tokens: bool = False
) -> None:
    """An adapter keeps the shape that it has; refuse the flags that would change it."""
    config = model.peft_config["default"]
    has = {flag: getattr(config, name) for flag, name in SETTINGS.items()}
    wrong = [
        f"--{flag}"
        for flag, value in has.items()
        if f"--{flag}" in tuning.lora.changed_flags
        and getattr(tuning.lora, flag.removeprefix("lora_")) != value
    ]
    modules = dict(model.get_base_model().named_modules())
    adapted = [
        name for name, m in modules.items() if hasattr(m, "lora_A") and not hasattr(m, "get_param")
    ]
    asked = _targets(tuning.lora.target_modules, modules, adapted)
    if asked and adapted != _matches(modules, *asked):
        wrong.append("--lora_target_modules")
    if set(_split(tuning.lora.target_parameters)) not in (
        set(),
        set(config.target_parameters or ()),
    ):
        wrong.append("--lora_target_parameters")
    new = range(origin_of(model).rows_as_stored, model.config.get_text_config().vocab_size)
    whole_table = hasattr(model.get_input_embeddings(), "modules_to_save")
    if (source.tokenizer.added_tokens or new_tokens) and not (
        whole_table or trained_tokens(model) >= set(new)
    ):
        wrong.append("--added_tokens" if source.tokenizer.added_tokens else "--template")
    whole = [name for name, module in model.named_modules() if hasattr(module, "original_module")]
    if not all(_matches(whole, name) for name in tuning.trainable_modules):
        wrong.append("--trainable_modules")
    if tuning.freeze_model:
        wrong.append("--freeze_model")
    if wrong:
        raise console.UserError(
            f"{wrong[0]} can't change the adapter {source.name}. Merge it with export.py, and start anew."
        )


def merge(model: "PeftModel", cast: Callable[[nn.Module, str], object]) -> PreTrainedModel:
    """The base model with the adapter added in. Tied weights come apart if the adapter treats them differently.

    Sums are taken in float32. The linear layers, which are most of a model, go to cast(layer, name) one at a time.
    """
    base = model.get_base_model()
    modules = (base.get_input_embeddings(), base.get_output_embeddings())
    if modules[0].weight is modules[1].weight and any(
        hasattr(module, "lora_A") for module in modules
    ):
        head = getattr(modules[1], "base_layer", modules[1])
        # Or each would get the other's update too.
        head.weight = nn.Parameter(head.weight.detach().clone())
    adapted = {module for module in families.layers(base).modules() if hasattr(module, "lora_A")}
    for name, module in list(base.named_modules()):
        if module in adapted and isinstance(module.base_layer, nn.Linear | transformers.Conv1D):
            # The adapter learned beside these values.
            quantization.dequantize(module, torch.float32)
            module.float().merge()
            base.set_submodule(name, module.base_layer)
            cast(module.base_layer, name)
    for module in base.modules():
        if hasattr(module, "base_layer"):  # the rest: embeddings, the head and experts
            quantization.dequantize(module, torch.float32)
            module.float()
    merged = model.merge_and_unload()
    for key in ("ties_trained_copies", "base_identity"):
        vars(merged.config).pop(key, None)
    embeddings, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    if getattr(merged.config, "tie_word_embeddings", False) and not torch.equal(
        embeddings.weight, head.weight
    ):
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = (
            False
        )
    return merged


def _state(model: "PeftModel") -> dict[str, Tensor]:
    import peft

    with warnings.catch_warnings(action="ignore"):
        # New rows are in the adapter.
        return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def save(model: "PeftModel", folder: Path, dtype: torch.dtype, extras: list[nn.Parameter]) -> None:
    """The adapter as peft stores it, and beside it any other weights that were trained with it."""
    extra = {name: p for name, p in model.get_base_model().named_parameters() if p in set(extras)}
    for file, tensors in (
        ("adapter_model.safetensors", _state(model) | origin_of(model).adapter_carried),
        (model_files.EXTRA, extra),
    ):
        if tensors:
            copies = {
                name: tensor.detach().to(dtype, copy=True).contiguous()
                for name, tensor in tensors.items()
            }
            safetensors.torch.save_file(copies, folder / file, {"format": "pt"})
