"""Opening a model from a Hub name, a folder, an adapter or a checkpoint, or from scratch.

Weights stay mapped from their files, or on the meta device, until fsdp.shard() gives each rank
its part. skeleton.py builds the architecture, weights.py fills it, and tuning.py chooses the
weights that learn.
"""

import copy
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Sequence

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console
from packtrain.data.rows import Rows
from packtrain.flags.specs import ModelSource, TuningSpec
from packtrain.model import (
    checkpoint,
    configs,
    families,
    kinds,
    lora,
    lora_files,
    model_files,
    quantization,
    rounding,
    skeleton,
    tokenization,
    weights,
)
from packtrain.model.lora import Model
from packtrain.model.origin import CARRIED, FLOAT32, ModelOrigin, origin_of, set_origin
from packtrain.model.tuning import choose_trained_weights


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """How to open a model that is not a plain language model."""

    auto_class: "skeleton.AutoClass | None" = None  # by default, the one that suits its config
    extend: weights.Extend | None = None
    configure: Callable[[PreTrainedConfig], None] | None = None  # changes a copy of its config

    @property
    def classifies(self) -> bool:
        """Whether the model is opened with a classifier's head, in place of a language model's."""
        return self.auto_class is transformers.AutoModelForSequenceClassification


def load_model(
    source: ModelSource,
    tuning: TuningSpec,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    *,
    with_weights: bool,
    stop_token_ids: Sequence[int] = (),
    rows: Rows | None = None,
    options: LoadOptions = LoadOptions(),
) -> Model:
    """The model to train, in which exactly the weights that should learn require gradients.

    Without weights it is on the meta device, which is enough to count and to plan. Given the
    training `rows`, a new adapter also trains the tokens that they supervise and the base never
    learned. Weights that go into 4 bits are only marked here, and fsdp.shard() quantizes them.
    """
    torch.manual_seed(tuning.seed)  # for new rows, adapters and extensions: alike on every rank
    if source.from_scratch:
        configs.fit_to_tokenizer(config, tokenizer, source)
    reads_weights = with_weights and not source.from_scratch
    model, added = _open(source, config, len(tokenizer), options, reads_weights)
    identity = model_files.model_identity(source) if reads_weights else None
    if lora.is_adapter(model) and tuning.use_lora is False and not source.legacy:
        model = _merged_for_training(model, reads_weights)

    will_be_saved = with_weights and not tuning.eval_only
    base_files = model_files.base_files(source) if will_be_saved else {}
    origin = dataclasses.replace(origin_of(model), identity=identity, base_files=base_files)
    set_origin(model, origin)

    model = choose_trained_weights(model, source, tuning, tokenizer, stop_token_ids, rows, added)
    _carry_frozen_float32_weights(model)
    _add_stop_tokens(model, stop_token_ids)
    return model.train()


def load_for_inference(
    source: ModelSource,
    device: torch.device | str,
    dtype: torch.dtype,
    options: LoadOptions = LoadOptions(),
) -> Model:
    """A stock model in evaluation mode, with any adapter merged into it.

    In 4 bits, the adapter stays in its layers instead.
    """
    model, _ = open_as_stored(source, options)
    if quantization.marked(model):
        quantization.place(model, torch.device(device), dtype)
        if lora.is_adapter(model):
            model = model.get_base_model()
    elif lora.is_adapter(model):
        model = lora.merge(model, lambda layer, _: rounding.cast_merged_layer(layer, dtype))
    _cast_for_inference(model, dtype)
    return model.to(device).requires_grad_(False).eval()


def open_as_stored(
    source: ModelSource, options: LoadOptions = LoadOptions()
) -> tuple[Model, list[nn.Parameter]]:
    """The model with any adapter and added tokens, and the parameters that extend() gave it."""
    token_count = len(tokenization.load_tokenizer(source)) if source.tokenizer.added_tokens else 0
    return _open(source, configs.load_config(source), token_count, options, with_weights=True)


def merged(model: Model, cast: Callable[[nn.Module, str], object]) -> PreTrainedModel:
    """The model without an adapter, and with no weight in 4 bits.

    cast(layer, name) gets each layer as soon as this has made it float32.
    """
    if lora.is_adapter(model):
        model = lora.merge(model, cast)
    marked = set(quantization.marked(model))
    for name, module in model.named_modules():
        if module in marked:
            quantization.dequantize(module, torch.float32)
            cast(module, name)
    return model


def check_kind(
    source: ModelSource, config: PreTrainedConfig, options: LoadOptions = LoadOptions()
) -> None:
    """Refuse a model that would lose its head, or that is opened as a causal one and is none.

    It needs no weights, so it can come before the data is read.
    """
    if source.checked or source.old_reading:  # a run that has begun must be able to finish
        return
    if options.classifies:
        kinds.check_classifies(source, config)
        return
    kinds.check_no_head(source, config)
    if families.kind(config) == "causal" and not options.auto_class:
        kinds.check_causal(source, config)


def vocabulary_size(
    source: ModelSource, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> int:
    """How many token ids the model will take."""
    if source.from_scratch:
        config = copy.deepcopy(config)
        configs.fit_to_tokenizer(config, tokenizer, source)
    return max(config.get_text_config().vocab_size, len(tokenizer))


def _merged_for_training(adapter: Model, with_weights: bool) -> PreTrainedModel:
    console.say(
        "--use_lora is false, so the adapter is merged into its base, and all weights are trained."
    )
    quantization.take_settings(adapter.config)
    model = merged(adapter, lambda *_: None) if with_weights else adapter.unload()
    model.requires_grad_(True)
    for parameter in model.parameters():  # a dry run has no values to dequantize
        vars(parameter).pop("in_4_bits", None)
    return model


def _carry_frozen_float32_weights(model: Model) -> None:
    """Keep the value of each frozen weight that must stay float32, since bf16 would round it."""
    carried = origin_of(model).carried
    for name, parameter in model.named_parameters():
        if FLOAT32 + name in carried:
            value = torch.empty(0) if parameter.requires_grad else parameter.detach().float()
            carried[FLOAT32 + name] = value


def _add_stop_tokens(model: Model, stop_token_ids: Sequence[int]) -> None:
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        eos_ids = [*stop_token_ids, *console.listed(generation.eos_token_id)]
        generation.eos_token_id = list(dict.fromkeys(eos_ids)) or None


def _cast_for_inference(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """A classifier's head stays in float32, since close scores would round to the same."""
    head = nn.ModuleList(families.classifier_head(model).values())
    in_head = set(head.parameters())
    _cast_parameters(in_head, torch.float32)
    _cast_parameters(set(model.parameters()) - in_head, dtype)
    for part in head:
        part.register_forward_pre_hook(lambda _, args: tuple(states.float() for states in args))


def _cast_parameters(parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
    """Unlike module.to(dtype), this leaves buffers such as the rotary frequencies unrounded."""
    for parameter in parameters:
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


# ---------------------------------------------------------------- opening


def _open(
    source: ModelSource,
    config: PreTrainedConfig,
    token_count: int,
    options: LoadOptions,
    with_weights: bool,
) -> tuple[Model, list[nn.Parameter]]:
    """The model with its adapter and room for `token_count` ids, and what extend() added."""
    check_kind(source, config, options)
    base_name = None if source.from_scratch else model_files.adapter_base(source)
    weights_name = base_name or source.name
    config = copy.deepcopy(config)
    has_trained_head = kinds.has_trained_head(source, config)
    dtype_as_stored = config.dtype
    if base_name and with_weights:
        _check_base(source, base_name, config)
    token_count = max(token_count, config.get_text_config().vocab_size)

    # An adapter may have grown the embeddings. Its base is first opened at the size of its files.
    stored = model_files.stored_config(source, base_name) if base_name else copy.deepcopy(config)
    for name, size in vars(stored.get_text_config()).items():
        if name.startswith("vocab_size"):
            setattr(config.get_text_config(), name, size)
    if options.configure:
        options.configure(config)
    base = _open_base(source, weights_name, config, stored, options, with_weights)
    if options.classifies:
        _fit_to_head(base, source, stored, has_trained_head)
    if not (base_name or source.old_reading):
        kinds.check_no_head_among(base.unread, source)

    model = base.model
    rows_as_stored = model.get_input_embeddings().weight.shape[0]
    rows = _embedding_rows(model, source, token_count, stored, is_adapter=bool(base_name))
    if rows != rows_as_stored:
        _resize_embeddings(model, rows, with_weights)

    adapter_carried: weights.Tensors = {}
    if base_name:
        model, adapter_carried = _with_adapter(base, source, with_weights)
    if base.misfits:
        raise console.UserError(
            f"The weights of {weights_name} lack {min(base.misfits)}, or have it in another shape "
            f"({len(base.misfits)} in all). To change the architecture, use --from_scratch."
        )
    origin = ModelOrigin(
        rows_as_stored=rows_as_stored,
        dtype_as_stored=dtype_as_stored,
        carried=base.carried,
        adapter_carried=adapter_carried,
    )
    set_origin(model, origin)
    return model, list(base.added.values())


def _fit_to_head(
    base: weights.Base, source: ModelSource, stored: PreTrainedConfig, is_trained: bool
) -> None:
    """Excuse the files for lacking those parts of a classifier's head that come from elsewhere."""
    _cast_parameters(families.head_weights(base.model), torch.float32)
    from_elsewhere = list(families.classifier_head(base.model))
    if is_trained:
        in_adapter = lora_files.saved_with_classifier(source)
        from_elsewhere = [name for name in from_elsewhere if name.endswith(in_adapter)]
    prefixes = tuple(f"{name}." for name in from_elsewhere)
    base.misfits = {name for name in base.misfits if not name.startswith(prefixes)}
    if not families.names_classifier(stored):  # the language model's head is left behind
        base.drop_unread()


def _check_base(source: ModelSource, base_name: str, config: PreTrainedConfig) -> None:
    """Refuse an adapter whose base has changed since training, and record the present base."""
    trained_on = getattr(config, "base_identity", None)
    config.base_identity = model_files.model_identity(source, base_name)
    if trained_on in (None, config.base_identity):
        return
    changed = f"{base_name} has changed since the adapter {source.name} was trained on it"
    if not source.access.allow_base_change:
        raise console.UserError(
            f"{changed}. Put the earlier model back, or name its copy as base_model_name_or_path "
            "in adapter_config.json. To go on with the base as it is now, add --allow_base_change."
        )
    console.notice(f"{changed}, so the two may not fit together.")


def _open_base(
    source: ModelSource,
    name: str,
    config: PreTrainedConfig,
    stored: PreTrainedConfig,
    options: LoadOptions,
    with_weights: bool,
) -> weights.Base:
    """The model `name`, built from `config`. `stored` is the config of its files."""
    on_disk, in_memory = _take_quantization(source, name, stored, config)
    model = skeleton.build(options.auto_class or families.auto_class(config), config, source)
    if with_weights:
        base = weights.read_base(model, source, name, options.extend, on_disk)
    else:
        base = weights.Base(model, weights.extend_model(model, options.extend))

    # A model that was cut down on purpose does not carry the weights that it lost.
    if base.carried and _outline(config) != _outline(model_files.stored_config(source, name)):
        base.drop_unread()

    if in_memory:
        _mark_for_4_bits(base, in_memory, with_weights)
    elif quantization.marked(base.model):
        quantization.dequantize(base.model, base.model.get_input_embeddings().weight.dtype)
    return base


def _outline(config: PreTrainedConfig) -> tuple[str, int]:
    return config.model_type, getattr(config.get_text_config(), "num_hidden_layers", 0)


def _take_quantization(
    source: ModelSource, name: str, stored: PreTrainedConfig, config: PreTrainedConfig
) -> tuple[quantization.Settings, quantization.Settings]:
    """How the weights are quantized in their files, and how they will be in memory.

    Both configs lose their settings. An adapter's remembers how its base was held in training.
    """
    on_disk = quantization.take_settings(stored)
    remembered = quantization.take_settings(config)
    if source.from_scratch:
        return {}, {}
    quantization.check_stored(on_disk, name)

    in_4_bits = source.load_in_4bit
    if in_4_bits is None:
        in_4_bits = quantization.is_4bit(remembered)
    if in_4_bits and quantization.is_4bit(on_disk):
        return on_disk, on_disk
    if on_disk:
        method = on_disk.get("quant_method", "bitsandbytes")
        console.notice(
            f"{name} is stored as {method}, which can't be trained, so it is dequantized as it is "
            "loaded."
        )
    if not in_4_bits:
        return on_disk, {}
    if quantization.is_4bit(remembered):
        return on_disk, remembered
    return on_disk, quantization.NF4_WITHOUT_EXPERTS if source.legacy else quantization.NF4


def _mark_for_4_bits(
    base: weights.Base, settings: quantization.Settings, with_weights: bool
) -> None:
    model = base.model
    if with_weights:
        quantization.bitsandbytes()  # say now if it is missing
    if not quantization.marked(model):  # else its files were in 4 bits, and they decide
        # Text never reaches the towers, so a merge would round them for nothing.
        towers = nn.ModuleList(families.towers(model).values())
        quantization.mark(model, settings, spared=[*base.added.values(), *towers.parameters()])
    if not quantization.marked(model):
        raise console.UserError(
            "--load_in_4bit quantizes plain linear layers, and this model has none. Leave it out."
        )
    model.config.quantization_config = settings  # an adapter's base_config.json will have it


def _embedding_rows(
    model: PreTrainedModel,
    source: ModelSource,
    token_count: int,
    stored: PreTrainedConfig,
    is_adapter: bool,
) -> int:
    """How many rows the embeddings should have, given those that the model was opened with."""
    rows_as_stored = model.get_input_embeddings().weight.shape[0]
    stored_vocab_size = stored.get_text_config().vocab_size
    if is_adapter and not model_files.find_file(source, source.name, model_files.BASE_CONFIG):
        # Another trainer's adapter does not record the size that it was trained with.
        trained_rows = lora_files.stored_rows(model, source)
        if not trained_rows:
            trained_rows = max(rows_as_stored, len(tokenization.load_tokenizer(source)))
        if token_count <= stored_vocab_size and not source.tokenizer.added_tokens:
            return trained_rows
        return max(trained_rows, token_count)
    if token_count >= stored_vocab_size:
        # Spare rows are padding for speed, and adapters count on them.
        return max(token_count, rows_as_stored)
    return token_count


def _resize_embeddings(model: PreTrainedModel, rows: int, with_weights: bool) -> None:
    with model_files.silenced():
        _cast_parameters(model.get_input_embeddings().parameters(), torch.float32)
        _cast_parameters(families.head_weights(model), torch.float32)
        model.resize_token_embeddings(rows, mean_resizing=with_weights)


def _with_adapter(
    base: weights.Base, source: ModelSource, with_weights: bool
) -> tuple[Model, weights.Tensors]:
    """The base inside the adapter that `source` names, and the tensors that the adapter carries.

    Weights that were trained with the adapter are taken off base.misfits.
    """
    is_checkpoint = checkpoint.is_checkpoint(source.name)
    model, carried = lora_files.reopen(base.model, source, with_weights and not is_checkpoint)
    for parameter in base.added.values():
        parameter.requires_grad_(True)
        parameter.data = parameter.data.float()

    if with_weights and is_checkpoint:
        named = model.named_parameters()
        trained = {name: parameter for name, parameter in named if parameter.requires_grad}
        weights.read_checkpoint(source, source.name, trained)
        carried = model_files.read_tensors(source, source.name, CARRIED)
        model.load_state_dict(carried, strict=False)
        base.misfits.clear()
    elif with_weights and (base.added or base.misfits):
        lacking = {name: base.model.get_parameter(name) for name in base.misfits}
        extra = model_files.read_tensors(source, source.name, model_files.EXTRA)
        base.misfits -= weights.fill(lacking | base.added, extra)
    return model, carried


# ---------------------------------------------------------------- from scratch


def initial_weights(model: Model, seed: int) -> Callable[[str], Tensor]:
    """A function from the name of a weight on the meta device to its random starting value.

    It runs transformers' own initialization on one layer at a time, seeded by the layer's name, so
    the values are alike in any layout.
    """
    has_meta_weights = any(parameter.is_meta for parameter in model.parameters())
    blueprint: Model = copy.deepcopy(model) if has_meta_weights else nn.Module()
    layers = set(families.layers(blueprint))
    layer_names = [name for name, module in blueprint.named_modules() if module in layers]

    @functools.lru_cache(maxsize=1)
    def initialized(module_name: str) -> nn.Module:
        module = copy.deepcopy(blueprint.get_submodule(module_name))
        module.to_empty(device="cpu").requires_grad_(False)
        for parameter in module.parameters():
            parameter.fill_(torch.nan)  # to notice a weight that is given no value
        torch.manual_seed(zlib.crc32(f"{seed} {module_name}".encode()))
        return module.apply(blueprint._init_weights)

    def value(name: str) -> Tensor:
        own_layers = (layer for layer in layer_names if name.startswith(f"{layer}."))
        module_name = next(own_layers, name.rpartition(".")[0])
        weight = initialized(module_name).get_parameter(name.removeprefix(f"{module_name}."))
        if weight.isnan().any():
            raise console.UserError(
                f"transformers gives {name} no initial value, so this model can't start from "
                "scratch."
            )
        return weight

    return value


# ---------------------------------------------------------------- identity


def weights_identity(model: nn.Module, legacy: bool) -> str | int:
    """What a run stores, to know the weights that it started from again."""
    identity = None if legacy else origin_of(model).identity
    return identity or first_numbers(model)


def first_numbers(model: nn.Module) -> int:
    """A checksum of each weight's shape and first values.

    It stands for the identity of a model that was made by hand, and in a run that began before
    models had one.
    """
    crc = 0
    for name, parameter in model.named_parameters():
        crc = zlib.crc32(str(tuple(parameter.shape)).encode(), crc)
        is_random = "lora_" in name or "trainable_tokens" in name
        if not (parameter.is_meta or is_random):
            first_values = parameter.detach().flatten()[:256].float()
            crc = zlib.crc32(first_values.numpy().tobytes(), crc)
    return crc
