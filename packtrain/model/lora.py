"""Adding, checking and merging LoRA adapters, through peft. It is imported only if there is one."""

import contextlib
import copy
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain import console
from packtrain.flags.specs import LoraSpec, ModelSource, TuningSpec
from packtrain.model import families, model_files, quantization, token_rows, vision
from packtrain.model.origin import origin_of

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from peft.utils import ModulesToSaveWrapper

Model: TypeAlias = "PreTrainedModel | PeftModel"
_ModuleNames = dict[nn.Module, str]


def is_adapter(model: nn.Module) -> bool:
    """Whether the model is inside peft's wrapper."""
    return hasattr(model, "get_base_model")


def trained_tokens(model: "PeftModel") -> set[int]:
    """The tokens whose rows of the embeddings the adapter trains."""
    ids = model.peft_config["default"].trainable_token_indices or []
    if isinstance(ids, dict):  # a list for each table
        return {token for of_table in ids.values() for token in of_table}
    return set(ids)


# ---------------------------------------------------------------- naming modules


def trainable_modules(model: nn.Module, suffixes: Sequence[str]) -> list[nn.Module]:
    """The modules that --trainable_modules names."""
    modules = dict(model.named_modules())
    for suffix in suffixes:
        if not _matches(modules, suffix):
            hint = console.nearest(suffix, _last_parts(modules))
            raise console.UserError(
                f"--trainable_modules: the model has no module called {suffix}.{hint}"
            )
    return [modules[name] for name in _matches(modules, *suffixes)]


def _matches(names: Iterable[str], *suffixes: str) -> list[str]:
    """The dotted names that end in one of the suffixes, which is how peft matches them."""
    dotted = tuple(f".{suffix}" for suffix in suffixes)
    return [name for name in names if f".{name}".endswith(dotted)]


def _last_parts(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}


def _split_names(texts: Sequence[str]) -> list[str]:
    """The names in a flag's values, which commas may separate too. all-linear is not a name."""
    names = [name.strip() for text in texts for name in text.split(",")]
    return [name for name in names if name != "all-linear"]


def _expand_targets(
    texts: Sequence[str], module_names: Iterable[str], all_linear: list[str]
) -> list[str]:
    """--lora_target_modules as names. As in peft, a lone value may be a regular expression."""
    is_pattern = len(texts) == 1 and not re.fullmatch(r"[\w.,\s-]*", texts[0])
    if not is_pattern:
        names = _split_names(texts)
        if "all-linear" in "".join(texts):
            names += all_linear
        return list(dict.fromkeys(names))

    pattern = texts[0]
    try:
        return [name for name in module_names if re.fullmatch(pattern, name)] or [pattern]
    except re.error as error:
        raise console.UserError(
            f"--lora_target_modules {pattern} is no regular expression: {error}."
        ) from error


# ---------------------------------------------------------------- a new adapter


def add(
    model: PreTrainedModel, source: ModelSource, tuning: TuningSpec, tokens: list[int]
) -> "PeftModel":
    """Wrap the model in a new adapter.

    The adapter also trains the embeddings of `tokens`, and copies of --trainable_modules. With
    --train_vision it trains a copy of the projector, and for "all" it covers the tower too.
    """
    import peft

    spec = tuning.lora
    towers = families.towers(model)
    in_towers = {module for tower in towers.values() for module in tower.modules()}
    names = {module: name for name, module in model.named_modules() if module not in in_towers}
    experts = families.expert_weights(model)

    all_linear = _all_linear(model, names)
    target_modules = _target_modules(model, spec, names, all_linear)
    target_parameters = _target_parameters(model, spec)
    trained_whole = _trained_whole(model, tuning, names)
    tables = [table for table in _token_tables(model) if table not in trained_whole]
    trained_rows = {names[table]: tokens for table in tables} if tokens else {}
    _check_tables_are_no_targets(model, names, target_modules, trains_rows=bool(trained_rows))

    # Without a task, peft opens the class that auto_mapping names: the multimodal wrapper, and not
    # its text model.
    task_type = "CAUSAL_LM" if model.can_generate() and not towers else None
    if families.is_classifier(model):
        task_type = "SEQ_CLS"
    own_class = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    copied = [names[module] for module in trained_whole]
    if tuning.train_vision in ("projector", "all"):
        copied += _projector_modules(model)
    tower_targets = _tower_linear_layers(model) if tuning.train_vision == "all" else []
    linear_layers = families.linear_layers(model)
    config = peft.LoraConfig(
        task_type=task_type,
        auto_mapping=own_class if towers else None,
        r=spec.rank,
        lora_alpha=int(spec.alpha) if spec.alpha % 1 == 0 else spec.alpha,
        lora_dropout=spec.dropout,
        use_rslora=spec.use_rslora,
        use_dora=spec.use_dora,
        target_modules=(target_modules or all_linear) + tower_targets,
        target_parameters=target_parameters or None,
        exclude_modules=_pattern_inside(towers, but=tower_targets) if towers else None,
        fan_in_fan_out=any(isinstance(layer, transformers.Conv1D) for layer in linear_layers),
        trainable_token_indices=trained_rows or None,
        modules_to_save=sorted(copied) or None,
        revision=model_files.commit(source),
    )
    if _ties_head(model) and model.get_output_embeddings() in trained_whole:
        # wrap() ties the two copies, since peft's ensure_weight_tying knows only Llama's names.
        model.config.ties_trained_copies = True

    folder = Path(source.name)
    adapter = wrap(model, config, str(folder.resolve()) if folder.exists() else source.name)
    if spec.use_dora:
        _set_dora_magnitudes(adapter)
    _note_experts_left_out(adapter, experts)
    return adapter


def _pattern_inside(towers: Iterable[str], but: Iterable[str]) -> str:
    """A regular expression for the names of all that is in the towers, but for some modules."""
    inside = rf"({'|'.join(map(re.escape, towers))})(\..*)?"
    in_any_layer = {re.sub(r"(?<=\.)\d+\b", r"\\d+", re.escape(name)) for name in but}
    return f"(?!({'|'.join(sorted(in_any_layer))})$){inside}" if in_any_layer else inside


def _tower_linear_layers(model: PreTrainedModel) -> list[str]:
    """The names of the vision tower's plain linear layers. Subclasses may never be called."""
    tower = vision.parts(model).tower
    modules = model.named_modules()
    return [
        name for name, module in modules if type(module) is nn.Linear and f"{name}.weight" in tower
    ]


def _projector_modules(model: PreTrainedModel) -> list[str]:
    """The names of the projector's outermost modules that have weights of their own.

    peft can copy only modules, and only those that are called with a positional input.
    """
    projector = set(vision.parts(model).projector.values())
    if any(map(quantization.is_marked, projector)):
        raise console.UserError(
            "--train_vision can't train a projector that is stored in 4 bits. Start from the "
            "model that was quantized, with --load_in_4bit."
        )
    found: list[str] = []
    for name, module in model.named_modules():
        has_own_weights = bool(list(module.parameters(recurse=False)))
        is_inside_another = any(name.startswith(f"{outer}.") for outer in found)
        if has_own_weights and projector.issuperset(module.parameters()) and not is_inside_another:
            found.append(name)
    return found


def _all_linear(model: PreTrainedModel, names: _ModuleNames) -> list[str]:
    """Targets that match the linear layers and nothing else: their last parts, or full names."""
    linear = families.linear_layers(model)
    last_parts = _last_parts(linear.values())
    others = [name for module, name in names.items() if module not in linear]
    # peft takes a name such as down_proj to mean the experts too.
    others += families.expert_weights(model).values()
    if _matches(others, *last_parts):
        return sorted(set(linear.values()))
    return sorted(last_parts)


def _target_modules(
    model: PreTrainedModel, spec: LoraSpec, names: _ModuleNames, all_linear: list[str]
) -> list[str]:
    targets = _expand_targets(spec.target_modules, names.values(), all_linear)
    choices = _last_parts(families.linear_layers(model).values())
    _check_targets_exist("--lora_target_modules", targets, names.values(), choices)
    return targets


def _target_parameters(model: PreTrainedModel, spec: LoraSpec) -> list[str]:
    targets = _split_names(spec.target_parameters)
    in_layers = families.layers(model).named_parameters()
    matrices = [name for name, weight in in_layers if weight.dim() > 1]
    choices = set(families.expert_weights(model).values())
    _check_targets_exist("--lora_target_parameters", targets, matrices, choices)
    for flag in ("--lora_dropout", "--use_dora"):
        if targets and flag in spec.changed_flags:
            raise console.UserError(
                f"peft can't combine {flag} with --lora_target_parameters. Leave one out."
            )
    return targets


def _check_targets_exist(
    flag: str, targets: list[str], known: Collection[str], choices: set[str]
) -> None:
    hint = "It is for a mixture's experts."
    if choices:
        hint = f"Choose from {', '.join(sorted(choices))}."
    for target in targets:
        if not _matches(known, target):
            raise console.UserError(f"{flag}: there is no {target}. {hint}")


def _trained_whole(
    model: PreTrainedModel, tuning: TuningSpec, names: _ModuleNames
) -> set[nn.Module]:
    """The modules of which peft trains a copy, beside the adapter."""
    modules = names.keys() & trainable_modules(model, tuning.trainable_modules)
    modules.update(families.classifier_head(model).values())
    tables = {model.get_input_embeddings(), model.get_output_embeddings()}
    if modules & tables and _ties_head(model):
        modules |= tables

    inside = set(nn.ModuleList(modules).modules())
    weights = {weight for module in inside for weight in module.parameters(recurse=False)}
    for module, name in names.items():
        if module not in inside and weights.intersection(module.parameters(recurse=False)):
            raise console.UserError(
                f"--trainable_modules names weights that are tied to {name}. Train without LoRA."
            )
    if tuning.freeze_embedding and model.get_input_embeddings() in inside:
        raise console.UserError(
            "--trainable_modules would train the embeddings. Leave out --freeze_embedding."
        )
    if any(map(quantization.is_marked, weights)):
        raise console.UserError(
            "--trainable_modules names a linear layer that --load_in_4bit holds in 4 bits. "
            "Drop one."
        )
    return modules


def _ties_head(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def _embeddings_and_head(model: PreTrainedModel) -> list[nn.Module]:
    """A classifier has only the first."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return [table for table in tables if table is not None]


def _token_tables(model: PreTrainedModel) -> list[nn.Module]:
    """The modules with a row for each token, of which an adapter may train some rows."""
    embeddings = model.get_input_embeddings()
    # peft trains a tied head through the embeddings' rows.
    tables = [embeddings] if _ties_head(model) else _embeddings_and_head(model)
    if embeddings.num_embeddings > origin_of(model).rows_as_stored:
        tables += families.other_token_tables(model)
    return tables


def _check_tables_are_no_targets(
    model: PreTrainedModel, names: _ModuleNames, targets: list[str], trains_rows: bool
) -> None:
    """The embeddings and the head can take LoRA only if they are separate and otherwise frozen."""
    if _ties_head(model):
        reason = "the embeddings and the head are tied"
    elif trains_rows:
        reason = "some of its rows are trained whole"
    else:
        return
    for table in _embeddings_and_head(model):
        if _matches([names[table]], *targets):
            raise console.UserError(
                f"--lora_target_modules can't have {names[table]} here: {reason}."
            )


def _set_dora_magnitudes(model: "PeftModel") -> None:
    """peft measures them in the files' precision, and on weights that are not yet in 4 bits."""
    import peft

    for module in model.modules():
        if isinstance(module, peft.tuners.lora.Linear) and not module.base_layer.weight.is_meta:
            module.lora_magnitude_vector["default"].weight.data = _magnitudes(module.base_layer)


def _magnitudes(layer: nn.Module) -> Tensor:
    """The norm of each output's weights, with the values that they have in training, (outputs,)."""
    as_trained = copy.deepcopy(layer)
    vars(as_trained.weight).update(vars(layer.weight))  # a copy loses its mark for 4 bits
    quantization.dequantize(as_trained, torch.float32)
    input_dim = 0 if isinstance(layer, transformers.Conv1D) else 1
    return as_trained.get_parameter("weight").detach().float().norm(dim=input_dim)


def _note_experts_left_out(model: "PeftModel", experts: dict[nn.Parameter, str]) -> None:
    adapted = {module.get_param() for module in model.modules() if hasattr(module, "get_param")}
    left_out = sorted({name for weight, name in experts.items() if weight not in adapted})
    if left_out:
        console.notice(
            "the adapter leaves out the experts. For them, add --lora_target_parameters "
            + " ".join(left_out)
        )


def wrap(model: PreTrainedModel, config: "LoraConfig", base_name: str) -> "PeftModel":
    """The model inside peft's wrapper, with its trained weights in float32."""
    import peft

    with contextlib.suppress(console.UserError):
        # If bitsandbytes is installed peft imports it, and would let it fetch code.
        quantization.bitsandbytes()
    config.base_model_name_or_path = None
    config.inference_mode = False
    # A model without weights is only counted. Drawing an adapter for it would take seconds.
    is_skeleton = model.get_input_embeddings().weight.is_meta
    with model_files.loading("the adapter"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ensure_weight_tying")
        adapter = peft.get_peft_model(
            model, config, revision=config.revision, low_cpu_mem_usage=is_skeleton
        )
    adapter.peft_config["default"].base_model_name_or_path = base_name

    for module in adapter.modules():
        if isinstance(module, peft.utils.ModulesToSaveWrapper):
            _share_configs(module)
    token_rows.install(adapter)
    if getattr(adapter.config, "ties_trained_copies", False):
        embeddings = _trained_copy(adapter.get_input_embeddings())
        _trained_copy(adapter.get_output_embeddings()).weight = embeddings.weight
    for parameter in adapter.parameters():
        if parameter.requires_grad:  # peft gives some of them the base's half precision
            parameter.data = parameter.data.float()
    return adapter


def _trained_copy(wrapper: "ModulesToSaveWrapper") -> nn.Module:
    return wrapper.modules_to_save["default"]


def _share_configs(wrapper: "ModulesToSaveWrapper") -> None:
    """Give a trained copy the model's own config, or it would never switch to packed attention."""
    originals = wrapper.original_module.modules()
    for original, trained in zip(originals, _trained_copy(wrapper).modules(), strict=True):
        if "config" in vars(original):
            trained.config = original.config


# ---------------------------------------------------------------- an adapter trained further


def check_continued(
    model: "PeftModel", source: ModelSource, tuning: TuningSpec, has_control_tokens: bool
) -> None:
    """An adapter keeps the shape that it has. Refuse the flags that would change it."""
    conflicts = _conflicting_lora_flags(model, tuning.lora)
    if not _trains_new_rows(model):
        if source.tokenizer.added_tokens:
            conflicts.append("--added_tokens")
        elif has_control_tokens:
            conflicts.append("--template")
    copied = [name for name, module in model.named_modules() if hasattr(module, "original_module")]
    if not all(_matches(copied, suffix) for suffix in tuning.trainable_modules):
        conflicts.append("--trainable_modules")
    if tuning.freeze_model:
        conflicts.append("--freeze_model")
    if conflicts:
        raise console.UserError(
            f"{conflicts[0]} can't change the adapter {source.name}. Merge it with export.py, and "
            "start anew."
        )


def _conflicting_lora_flags(model: "PeftModel", spec: LoraSpec) -> list[str]:
    config = model.peft_config["default"]
    differs = {
        "--lora_rank": spec.rank != config.r,
        "--lora_alpha": spec.alpha != config.lora_alpha,
        "--lora_dropout": spec.dropout != config.lora_dropout,
        "--use_rslora": spec.use_rslora != config.use_rslora,
        "--use_dora": spec.use_dora != config.use_dora,
    }
    conflicts = [flag for flag in differs if differs[flag] and flag in spec.changed_flags]

    modules = dict(model.get_base_model().named_modules())
    adapted = [name for name, module in modules.items() if _adapts_a_module(module)]
    target_modules = _expand_targets(spec.target_modules, modules, all_linear=adapted)
    if target_modules and _matches(modules, *target_modules) != adapted:
        conflicts.append("--lora_target_modules")
    target_parameters = set(_split_names(spec.target_parameters))
    if target_parameters and target_parameters != set(config.target_parameters or ()):
        conflicts.append("--lora_target_parameters")
    return conflicts


def _adapts_a_module(module: nn.Module) -> bool:
    """peft's wrapper of a single parameter, such as the experts', has get_param."""
    return hasattr(module, "lora_A") and not hasattr(module, "get_param")


def _trains_new_rows(model: "PeftModel") -> bool:
    """Whether the adapter trains every row that the embeddings have gained over the base's."""
    if hasattr(model.get_input_embeddings(), "modules_to_save"):
        return True
    new_rows = range(origin_of(model).rows_as_stored, model.config.get_text_config().vocab_size)
    return trained_tokens(model).issuperset(new_rows)


# ---------------------------------------------------------------- merging


def merge(model: "PeftModel", cast: Callable[[nn.Module, str], object]) -> PreTrainedModel:
    """The base model with the adapter added in. Tied weights come apart if it treats them apart.

    Sums are taken in float32. The linear layers, which are most of a model, go to
    cast(layer, name) one at a time.
    """
    base = model.get_base_model()
    _untie_adapted_head(base)
    _merge_linear_layers(base, cast)
    for module in base.modules():
        if hasattr(module, "base_layer"):  # the rest: embeddings, the head and experts
            quantization.dequantize(module, torch.float32)
            module.float()
    merged = model.merge_and_unload()

    config = merged.config
    for key in ("ties_trained_copies", "base_identity"):
        vars(config).pop(key, None)
    embeddings = merged.get_input_embeddings()
    head = merged.get_output_embeddings()
    was_tied = head is not None and getattr(config, "tie_word_embeddings", False)
    if was_tied and not torch.equal(embeddings.weight, head.weight):
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
    return merged


def _untie_adapted_head(base: PreTrainedModel) -> None:
    """If the embeddings or a tied head have LoRA, each would get the other's update too."""
    embeddings = base.get_input_embeddings()
    head = base.get_output_embeddings()
    if _ties_head(base) and (hasattr(embeddings, "lora_A") or hasattr(head, "lora_A")):
        plain_head = getattr(head, "base_layer", head)
        plain_head.weight = nn.Parameter(plain_head.weight.detach().clone())


def _merge_linear_layers(base: PreTrainedModel, cast: Callable[[nn.Module, str], object]) -> None:
    adapted = {module for module in families.layers(base).modules() if hasattr(module, "lora_A")}
    for name, module in list(base.named_modules()):
        if module in adapted and isinstance(module.base_layer, nn.Linear | transformers.Conv1D):
            # The adapter learned beside the values that the weights have in 4 bits.
            quantization.dequantize(module, torch.float32)
            module.float().merge()
            base.set_submodule(name, module.base_layer)
            cast(module.base_layer, name)
