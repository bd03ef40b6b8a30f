"""Opening a model from a Hub name, folder, adapter or checkpoint; starting one from scratch; saving one.

Weights stay mapped from their files, or on the meta device, until parallel.shard() gives each rank its part.
"""

import contextlib
import copy
import dataclasses
import functools
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import torch
import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console, distributed
from packtrain.data.rows import Rows
from packtrain.flags.specs import ModelSource, TuningSpec
from packtrain.model import (
    checkpoint,
    configs,
    families,
    lora,
    model_files,
    quantization,
    tokenization,
)
from packtrain.model.origin import ModelOrigin, origin_of, set_origin

if TYPE_CHECKING:
    from peft import PeftModel


Model: TypeAlias = "PreTrainedModel | PeftModel"
AutoClass: TypeAlias = "type[transformers.models.auto.auto_factory._BaseAutoModelClass]"
# ModelOrigin.carried is what a result needs from its base and the model itself lacks. A checkpoint has it in this file.
CARRIED = "carried.safetensors"
# Then a key of the base's files that transformers has no place for, such as an MTP layer's.
UNREAD = "unread/"
# Then the name of a weight that stays in float32. It has its value if it is frozen.
FLOAT32 = "float32/"
Tensors = dict[str, Tensor]
# Adds or replaces submodules. The new weights are trained and saved.
Extend = Callable[[PreTrainedModel], None] | None


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """How to open a model that is not a plain language model."""

    auto_class: "AutoClass | None" = None
    extend: Extend = None


def vocabulary_size(
    source: ModelSource, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> int:
    """How many token ids the model will take."""
    if source.from_scratch:
        _fit_to_tokenizer(config := copy.deepcopy(config), tokenizer, source)
    return max(config.get_text_config().vocab_size, len(tokenizer))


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
    """The model to train, with exactly the weights that should learn requiring gradients.

    Given the training rows, a new adapter also trains the tokens that they supervise and the base never learned.
    With --load_in_4bit the weights are only marked here, and parallel.shard() quantizes them.
    """
    torch.manual_seed(tuning.seed)  # for new rows, adapters and extensions: the same on every rank
    if source.from_scratch:
        _fit_to_tokenizer(config, tokenizer, source)
    weights = with_weights and not source.from_scratch
    model, added = _open(source, config, len(tokenizer), options, weights)
    identity = model_files.model_identity(source) if weights else None
    if lora.is_adapter(model) and tuning.use_lora is False and not source.legacy:
        console.say(
            "--use_lora is false, so the adapter is merged into its base, and all weights are trained."
        )
        quantization.take_settings(model.config)
        model = (merged(model, lambda *_: None) if weights else model.unload()).requires_grad_(True)
        for parameter in model.parameters():  # a dry run has no values to dequantize
            vars(parameter).pop("in_4_bits", None)
    base_files = model_files.base_files(source) if with_weights and not tuning.eval_only else {}
    origin = dataclasses.replace(origin_of(model), identity=identity, base_files=base_files)
    set_origin(model, origin)
    if lora.is_adapter(model):
        lora.check_continued(
            model, source, tuning, new_tokens=bool(vars(tokenizer).get("to_learn"))
        )
    elif tuning.use_lora:
        tokens = [] if tuning.freeze_embedding else tuning.token_rows
        if tokens is None:
            tokens = lora.unlearned(model, source, tokenizer, stop_token_ids, rows)
        model = lora.add(model, source, tuning, tokens)
        model.config.base_identity = identity
        if learned := lora.trained_tokens(model):
            names = [repr(tokenizer.decode([token])) for token in sorted(learned)]
            more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
            console.say(
                f"LoRA also trains the embeddings of what the base has not learned: {', '.join(names[:8])}{more}."
            )
    elif unused := tuning.lora.changed_flags:
        raise console.UserError(f"{unused[0]} needs --use_lora.")
    elif quantization.marked(model) and not tuning.eval_only:
        other = (
            "leave out --load_in_4bit"
            if source.load_in_4bit
            else "dequantize them with --load_in_4bit false"
        )
        raise console.UserError(f"Weights in 4 bits can't be trained. Add --use_lora, or {other}.")
    else:
        _freeze(model, tuning)
    for parameter in added:
        parameter.requires_grad_(True)
    for name, parameter in model.named_parameters():  # training in bf16 would round a frozen one
        if FLOAT32 + name in origin.carried:
            origin.carried[FLOAT32 + name] = (
                torch.empty(0) if parameter.requires_grad else parameter.detach().float()
            )
    if (
        not any(parameter.requires_grad for parameter in model.parameters())
        and not tuning.eval_only
    ):
        raise console.UserError(
            "Everything is frozen, so there is nothing to train. See --trainable_modules."
        )
    learns = any(parameter.requires_grad for parameter in model.get_input_embeddings().parameters())
    if len(tokenizer) > origin.rows_as_stored and not (learns or tuning.eval_only):
        console.notice(
            "the tokenizer has new tokens, and the embeddings are frozen, so those tokens won't be learned."
        )

    if (generation := getattr(model, "generation_config", None)) is not None:
        generation.eos_token_id = (
            list(dict.fromkeys([*stop_token_ids, *console.listed(generation.eos_token_id)])) or None
        )
    return model.train()


def load_for_inference(
    source: ModelSource,
    device: torch.device | str,
    dtype: torch.dtype,
    options: LoadOptions = LoadOptions(),
) -> Model:
    """A stock model in evaluation mode, with any adapter merged into it; in 4 bits, the adapter stays in its layers."""
    model, _ = open_as_stored(source, options)
    if quantization.marked(model):
        quantization.place(model, torch.device(device), dtype)
        model = model.get_base_model() if lora.is_adapter(model) else model
    elif lora.is_adapter(model):
        model = lora.merge(model, lambda layer, _: layer.to(dtype))
    return _cast(model, dtype).to(device).requires_grad_(False).eval()


def merged(model: Model, cast: Callable[[nn.Module, str], object]) -> PreTrainedModel:
    """Without an adapter, and with no weight in 4 bits. cast(layer, name) gets each layer that this makes float32."""
    model = lora.merge(model, cast) if lora.is_adapter(model) else model
    marked = set(quantization.marked(model))
    for name, module in model.named_modules():
        if module in marked:
            quantization.dequantize(module, torch.float32)
            cast(module, name)
    return model


def _cast(model: Model, dtype: torch.dtype) -> Model:
    # Not model.to(dtype), which would round the rotary frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(
            dtype if parameter.is_floating_point() else parameter.dtype
        )
    return model


# ---------------------------------------------------------------- opening


def open_as_stored(
    source: ModelSource, options: LoadOptions = LoadOptions()
) -> tuple[Model, list[nn.Parameter]]:
    tokens = len(tokenization.load_tokenizer(source)) if source.tokenizer.added_tokens else 0
    return _open(source, configs.load_config(source), tokens, options)


def _open(
    source: ModelSource,
    config: PreTrainedConfig,
    tokens: int,
    options: LoadOptions,
    weights: bool = True,
) -> tuple[Model, list[nn.Parameter]]:
    """The model with room for `tokens` ids and with its adapter, and the parameters that extend() gave it."""
    base = None if source.from_scratch else model_files.adapter_base(source)
    weights_name, config, dtype = base or source.name, copy.deepcopy(config), config.dtype
    if base and weights:
        _check_base(source, base, config)
    tokens = max(tokens, config.get_text_config().vocab_size)
    stored = model_files.stored_config(source, base) if base else copy.deepcopy(config)
    for name, size in vars(stored.get_text_config()).items():
        if name.startswith("vocab_size"):  # an adapter may have grown the embeddings
            setattr(config.get_text_config(), name, size)
    on_disk, held = _formats(source, weights_name, stored, config)
    model, misfits = (
        _skeleton(options.auto_class or families.auto_class(config), config, source),
        set[str](),
    )
    if weights:
        model, added, misfits, carried = _with_weights(
            model, source, weights_name, options.extend, on_disk
        )
    else:
        added, carried = _extended(model, options.extend), {}
    # Cut down on purpose.
    if carried and _outline(config) != _outline(model_files.stored_config(source, weights_name)):
        carried = {key: tensor for key, tensor in carried.items() if not key.startswith(UNREAD)}
    if held:
        _hold_in_4_bits(model, held, list(added.values()), weights)
    elif quantization.marked(model):
        quantization.dequantize(model, model.get_input_embeddings().weight.dtype)

    rows_as_stored = model.get_input_embeddings().weight.shape[0]
    # An adapter from elsewhere.
    if base and not model_files.find_file(source, source.name, model_files.BASE_CONFIG):
        rows = lora.stored_rows(model, source) or max(
            rows_as_stored, len(tokenization.load_tokenizer(source))
        )
        tokens = (
            rows
            if tokens <= stored.get_text_config().vocab_size and not source.tokenizer.added_tokens
            else max(rows, tokens)
        )
    # Spare rows are padding for speed, and adapters count on them.
    elif tokens >= stored.get_text_config().vocab_size:
        tokens = max(tokens, rows_as_stored)
    if tokens != rows_as_stored:
        with silenced():
            _cast(model.get_input_embeddings(), torch.float32)
            _cast(model.get_output_embeddings(), torch.float32)
            model.resize_token_embeddings(tokens, mean_resizing=weights)

    adapter_carried: Tensors = {}
    if base:
        model, adapter_carried = lora.reopen(
            model, source, weights and not checkpoint.is_checkpoint(source.name)
        )
        for parameter in added.values():
            parameter.requires_grad_(True).data = parameter.data.float()
        if weights and checkpoint.is_checkpoint(source.name):
            _load_checkpoint(
                source,
                source.name,
                {name: p for name, p in model.named_parameters() if p.requires_grad},
            )
            adapter_carried = model_files.read_tensors(source, source.name, CARRIED)
            model.load_state_dict(adapter_carried, strict=False)
            misfits.clear()
        elif weights and (added or misfits):
            extras = {name: model.get_base_model().get_parameter(name) for name in misfits} | added
            misfits -= _fill(
                extras, model_files.read_tensors(source, source.name, model_files.EXTRA)
            )
    if misfits:
        raise console.UserError(
            f"The weights of {weights_name} lack {min(misfits)}, or have it in another shape ({len(misfits)} in all). "
            "To change the architecture, use --from_scratch."
        )
    set_origin(
        model,
        ModelOrigin(
            rows_as_stored=rows_as_stored,
            dtype_as_stored=dtype,
            carried=carried,
            adapter_carried=adapter_carried,
        ),
    )
    return model, list(added.values())


def _outline(config: PreTrainedConfig) -> tuple[str, int]:
    return config.model_type, getattr(config.get_text_config(), "num_hidden_layers", 0)


def _check_base(source: ModelSource, base: str, config: PreTrainedConfig) -> None:
    """Refuse an adapter whose base is not the one that it was trained on. The config then records today's."""
    then, config.base_identity = (
        getattr(config, "base_identity", None),
        model_files.model_identity(source, base),
    )
    if then not in (None, config.base_identity):
        changed = f"{base} has changed since the adapter {source.name} was trained on it"
        if not source.access.allow_base_change:
            raise console.UserError(
                f"{changed}. Put the earlier model back, or name its copy as base_model_name_or_path in "
                "adapter_config.json. To go on with the base as it is now, add --allow_base_change."
            )
        console.notice(f"{changed}, so the two may not fit together.")


def _formats(
    source: ModelSource, weights_name: str, stored: PreTrainedConfig, config: PreTrainedConfig
) -> tuple[quantization.Settings, quantization.Settings]:
    """How the weights are quantized in their files, and how in memory. An adapter's config remembers the latter."""
    on_disk, remembered = quantization.take_settings(stored), quantization.take_settings(config)
    if source.from_scratch:
        return {}, {}
    quantization.check_stored(on_disk, weights_name)
    wanted = (
        quantization.is_4bit(remembered) if source.load_in_4bit is None else source.load_in_4bit
    )
    default = quantization.NF4_WITHOUT_EXPERTS if source.legacy else quantization.NF4
    held = next(filter(quantization.is_4bit, (on_disk, remembered, default))) if wanted else {}
    if on_disk and held is not on_disk:
        method = on_disk.get("quant_method", "bitsandbytes")
        console.notice(
            f"{weights_name} is stored as {method}, which can't be trained, so it is dequantized as it is loaded."
        )
    return on_disk, held


def _hold_in_4_bits(
    model: PreTrainedModel,
    settings: quantization.Settings,
    added: list[nn.Parameter],
    weights: bool,
) -> None:
    if weights:
        quantization.bitsandbytes()  # say now if it is missing
    if not quantization.marked(model):  # else its files were in 4 bits, and they decide
        # Or a merge would round them for nothing.
        towers = nn.ModuleList(families.towers(model).values())
        quantization.mark(model, settings, spared=[*added, *towers.parameters()])
    if not quantization.marked(model):
        raise console.UserError(
            "--load_in_4bit quantizes plain linear layers, and this model has none. Leave it out."
        )
    model.config.quantization_config = settings  # an adapter's base_config.json will have it


@console.working("Opening the model")
def _with_weights(
    model: Model,
    source: ModelSource,
    weights_name: str,
    extend: Extend,
    on_disk: quantization.Settings,
) -> tuple[Model, dict[str, nn.Parameter], set[str], Tensors]:
    """A skeleton, extended and filled from a model or a checkpoint; what extend() added; and what is lacking."""
    if not checkpoint.is_checkpoint(weights_name):
        tensors = model_files.read_tensors(source, weights_name)
        model, misfits = _pretrained(model, source, weights_name, on_disk, tensors)
        carried = _carry(model, tensors, quantized=bool(on_disk))
        added = _extended(model, extend)
        for name in _fill(added, tensors):
            carried.pop(UNREAD + name, None)
        return model, added, misfits, carried
    for parameter in list(model.parameters()):
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty_like(parameter, device="cpu")))
    with contextlib.suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(weights_name)
    added, stored = _extended(model, extend), model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    _load_checkpoint(source, weights_name, dict(model.named_parameters()) | buffers)
    carried = model_files.read_tensors(source, weights_name, CARRIED)
    _fill({FLOAT32 + name: parameter for name, parameter in model.named_parameters()}, carried)
    return model, added, set(), carried


def _extended(model: Model, extend: Extend) -> dict[str, nn.Parameter]:
    before = set(model.parameters())
    if extend:
        extend(model)
    return {
        name: parameter for name, parameter in model.named_parameters() if parameter not in before
    }


class _Unallocated(torch.overrides.TorchFunctionMode):
    """In transformers' constructors, a large blank tensor of floats is about to become a weight. Made and freed, each
    would leave a hole in the heap, and a process whose heap is larger than the memory can't fork.
    """

    def __torch_function__(
        self, func: Callable, _: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        make = functools.partial(func, *args, **kwargs or {})
        if func in (torch.empty, torch.zeros):
            blank = make(device="meta")
            if blank.is_floating_point() and blank.numel() >= 2**20:
                return blank
        return make()


def _skeleton(auto_class: AutoClass, config: PreTrainedConfig, source: ModelSource) -> Model:
    """The architecture: float32 buffers, and parameters on the meta device."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        empty = (
            parameter
            if parameter.is_meta
            else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        )
        # A hint that saves time: there are no values to initialize.
        vars(empty)["_is_hf_initialized"] = True
        return empty

    options = {"dtype": torch.float32, "trust_remote_code": source.access.trust_remote_code}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # stock SDPA has no softcap
    # Remote code may set its initial weights anywhere, so only its constructor can be trusted to. That is also the way
    # if transformers renames the private method that initial_weights() calls.
    by_layer = type(config).__module__.startswith("transformers.") and hasattr(
        PreTrainedModel, "_init_weights"
    )
    real = source.from_scratch and not by_layer
    hook: Callable[..., RemovableHandle] = (
        nn.modules.module.register_module_parameter_registration_hook
    )
    with (
        model_files.loading(f"a {config.model_type} model"),
        contextlib.nullcontext() if real else hook(to_meta),
        _Unallocated() if by_layer else contextlib.nullcontext(),
    ):
        return auto_class.from_config(config, **options)


def _pretrained(
    skeleton: PreTrainedModel,
    source: ModelSource,
    name: str,
    on_disk: quantization.Settings,
    tensors: Tensors,
) -> tuple[Model, set[str]]:
    """The model in its files' own dtype, which transformers maps without copying; and the weights that it lacks."""
    config = copy.deepcopy(skeleton.config)
    config.dtype = None
    options: dict[str, object] = {"dtype": "auto"}
    if on_disk:  # the files' first tensor may be a code or a scale, so their dtype is the config's
        dtype = model_files.stored_config(source, name).dtype or torch.bfloat16
        options = {"dtype": dtype, "device_map": "cpu"}
        if _dequantize_fp8(tensors, on_disk.get("weight_block_size"), dtype):
            options["state_dict"] = dict(tensors)
            if model_files.find_file(source, name, "generation_config.json"):
                hub = model_files.hub_options(source, name)
                options["generation_config"] = transformers.GenerationConfig.from_pretrained(
                    name, **hub
                )
        else:
            config.quantization_config = on_disk | (
                {} if quantization.is_4bit(on_disk) else {"dequantize": True}
            )
    if quantization.is_4bit(on_disk):
        quantization.bitsandbytes()
        if families.expert_weights(skeleton) and any(
            re.search(r"experts\.\d+\..*absmax", key) for key in tensors
        ):
            raise console.UserError(
                f"{name} stores its experts in 4 bits one by one, which transformers 5 can't read. Use the model that "
                "it was made from, with --use_lora --load_in_4bit."
            )
    with model_files.loading(f"the weights of {name}"), silenced():
        model, report = type(skeleton).from_pretrained(
            None if "state_dict" in options else name,
            config=config,
            use_safetensors=None if source.access.allow_pickle else True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            # Else transformers may fetch code from the Hub, and it undoes wrap_layers().
            use_kernels=False,
            **options | model_files.hub_options(source, name),
        )
    if quantization.is_4bit(on_disk):
        quantization.adopt(model, skeleton)
    # transformers 5.17 keeps how it dequantized them, and would undo that when it saves
    if on_disk:
        vars(model).pop("_weight_conversions", None)
    stored = model.state_dict().keys()
    for path, buffer in skeleton.named_buffers():
        if path not in stored:  # computed, and in half precision transformers has rounded some
            owner, _, attribute = path.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
    stack = {module: path for path, module in model.named_modules()}.get(families.layers(model), "")
    if left := [key for key in report["unexpected_keys"] if key.startswith(f"{stack}.")]:
        console.notice(
            f"the model has no place for {len(left)} of the weights in {name}, such as {min(left)}."
        )
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _dequantize_fp8(tensors: Tensors, block: list[int] | None, dtype: torch.dtype) -> bool:
    """In place, if all scales are of FP8 blocks. transformers guesses their size, and fails if the last is short."""
    scaled = [key for key in tensors if f"{key}_scale_inv" in tensors]
    kinds = {
        (tensors[key].dtype, tensors[f"{key}_scale_inv"].is_floating_point()) for key in scaled
    }
    if not block or kinds != {(torch.float8_e4m3fn, True)}:
        return False
    for key in scaled:
        rows, columns = (
            torch.arange(size) // side
            for size, side in zip(tensors[key].shape[-2:], block, strict=True)
        )
        scales = tensors.pop(f"{key}_scale_inv").float()[..., rows, :][..., columns]
        tensors[key] = (tensors[key].float() * scales).to(dtype)
    return True


def _carry(model: PreTrainedModel, tensors: Tensors, quantized: bool) -> Tensors:
    """Return what to carry, and undo the rounding of what a half-precision file has in float32."""
    state = model.state_dict(keep_vars=True)
    is_half = any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in tensors.values())
    strict = () if is_half else getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    carried = {
        FLOAT32 + name: torch.empty(0) for name in state if any(part in name for part in strict)
    }
    for key, name in _loaded_names(model, state, list(tensors)).items():
        tensor = tensors[key]
        is_code_or_scale = quantized and (
            tensor.itemsize == 1 or re.search(r"\.weight[._]|_scale(s|_inv)?$", key)
        )
        if (
            name in state
            and is_half
            and tensor.dtype == torch.float32
            and state[name].shape == tensor.shape
        ):
            state[name].data, carried[FLOAT32 + name] = tensor, torch.empty(0)
        elif name not in state and not is_code_or_scale:
            carried[UNREAD + key] = tensor
    return carried


def _loaded_names(model: PreTrainedModel, state: Tensors, keys: list[str]) -> dict[str, str]:
    """For each key of a model's files, the name that transformers gives it, whether or not the model has that."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import (
            WeightConverter,
            WeightRenaming,
            rename_source_key,
        )
    except ImportError:
        console.notice(
            "with this version of transformers, the result lacks any weights of its base that it leaves unread."
        )
        return {key: key for key in keys if key in state}
    changes = get_model_conversion_mapping(model)
    renamings, converters = (
        [x for x in changes if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    names = {
        key: rename_source_key(key, renamings, converters, model.base_model_prefix, state)[0]
        for key in keys
    }
    return {key: key if name not in state and key in state else name for key, name in names.items()}


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Without transformers' reports and bars; what matters in them is checked here."""
    log = transformers.utils.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity(level if "TRANSFORMERS_VERBOSITY" in os.environ else log.ERROR)
    log._tqdm_active = False  # disable_progress_bar() would hide the download's bar too
    try:
        yield
    finally:
        log.set_verbosity(level)
        log._tqdm_active = bars


def _load_checkpoint(source: ModelSource, folder: str, tensors: Tensors) -> None:
    is_checked = source.checked and folder == source.name
    if not is_checked and (problem := checkpoint.damage(Path(folder), distributed.World())):
        raise console.UserError(f"{folder} is damaged: {problem}. Use an earlier checkpoint.")
    checkpoint.load(
        Path(folder),
        {f"model/{name}": x.detach() for name, x in tensors.items()},
        distributed.World(),
    )


def _fill(parameters: dict[str, nn.Parameter], tensors: Tensors) -> set[str]:
    """Give their values to those parameters that `tensors` has in the same shape. Returns their names."""
    found = {
        name
        for name in parameters.keys() & tensors.keys()
        if tensors[name].shape == parameters[name].shape
    }
    for name in found:
        parameters[name].data = tensors[name].float()
    return found


def _freeze(model: Model, tuning: TuningSpec) -> None:
    if tuning.freeze_model or tuning.trainable_modules:
        model.requires_grad_(False)
    nn.ModuleList(lora.named_modules(model, tuning.trainable_modules).values()).requires_grad_(True)
    if tuning.freeze_embedding:
        model.get_input_embeddings().requires_grad_(False)
    if towers := families.towers(model):
        # Or weight decay alone would change them.
        nn.ModuleList(towers.values()).requires_grad_(False)
        console.say(f"Text does not reach {', '.join(towers)}, so that is kept as it is.")


# ---------------------------------------------------------------- from scratch


def _fit_to_tokenizer(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, source: ModelSource
) -> None:
    config = config.get_text_config()
    own = source.model_type or source.tokenizer.name or source.tokenizer.vocab_file
    if "vocab_size" in (source.config_overrides or "") and config.vocab_size < len(tokenizer):
        raise console.UserError(
            f"--config_overrides: vocab_size must be at least the tokenizer's {len(tokenizer)}."
        )
    if own and "vocab_size" not in (source.config_overrides or ""):
        config.vocab_size = len(tokenizer)
    if own:
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        # It counts positions from there.
        if not families.is_encoder(config) or tokenizer.pad_token_id is not None:
            # The padding token's embedding gets no gradient, which would not do for an end token.
            config.pad_token_id = (
                None if tokenizer.pad_token_id == tokenizer.eos_token_id else tokenizer.pad_token_id
            )


def initial_weights(model: Model, seed: int) -> Callable[[str], Tensor]:
    """Name -> the random value of a weight that is still on the meta device.

    transformers' own initialisation, one layer at a time and seeded by the layer's name, so alike in any layout.
    """
    twin: Model = (
        copy.deepcopy(model)
        if any(parameter.is_meta for parameter in model.parameters())
        else nn.Module()
    )
    stack = set(families.layers(twin))
    layer_names = [name for name, module in twin.named_modules() if module in stack]

    @functools.lru_cache(maxsize=1)
    def initialised(unit: str) -> nn.Module:
        module = (
            copy.deepcopy(twin.get_submodule(unit)).to_empty(device="cpu").requires_grad_(False)
        )
        for parameter in module.parameters():
            parameter.fill_(torch.nan)
        torch.manual_seed(zlib.crc32(f"{seed} {unit}".encode()))
        return module.apply(twin._init_weights)

    def value(name: str) -> Tensor:
        unit = next(
            (layer for layer in layer_names if name.startswith(f"{layer}.")),
            name.rpartition(".")[0],
        )
        weight = initialised(unit).get_parameter(name.removeprefix(f"{unit}."))
        if weight.isnan().any():
            raise console.UserError(
                f"transformers gives {name} no initial value, so this model can't start from scratch."
            )
        return weight

    return value


def weights_identity(model: nn.Module, legacy: bool) -> str | int:
    """What a run stores to know this model's weights again."""
    known = None if legacy else origin_of(model).identity
    return known or first_numbers(model)


def first_numbers(model: nn.Module) -> int:
    """What stands for a model's identity in a run that an earlier release began, or on a model made by hand."""
    crc = 0
    for name, parameter in model.named_parameters():
        crc = zlib.crc32(str(tuple(parameter.shape)).encode(), crc)
        # Those are random.
        if not parameter.is_meta and "lora_" not in name and "trainable_tokens" not in name:
            crc = zlib.crc32(parameter.detach().flatten()[:256].float().numpy().tobytes(), crc)
    return crc
