"""Opening a model from a Hub name, folder, adapter or checkpoint; starting one from scratch; saving one.

Weights stay mapped from their files, or on the meta device, until parallel.place() gives each rank its part.
"""

import contextlib
import copy
import functools
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import safetensors
import torch
import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

import checkpoint
import cli
import families
import lora
import parallel
import quantization
import vocabulary
from arguments import ModelArguments, RunArguments
from packing import Rows

if TYPE_CHECKING:
    from peft import PeftModel

__all__ = ["describe", "export", "initial_weights", "load_for_inference", "load_model", "vocabulary_size"]

Model: TypeAlias = "PreTrainedModel | PeftModel"
_AutoClass: TypeAlias = "type[transformers.models.auto.auto_factory._BaseAutoModelClass]"
_LORA_FLAGS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_target_parameters")
# Adds or replaces submodules. The new weights are trained and saved.
_Extend = Callable[[PreTrainedModel], None] | None


def vocabulary_size(args: RunArguments, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    """How many token ids the model will take."""
    if args.from_scratch:
        _fit_to_tokenizer(config := copy.deepcopy(config), tokenizer, args)
    return max(config.get_text_config().vocab_size, len(tokenizer))


def load_model(
    args: RunArguments,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    stop_token_ids: Sequence[int] = (),
    auto_class: "_AutoClass | None" = None,
    extend: _Extend = None,
    rows: Rows | None = None,
) -> Model:
    """The model to train, with exactly the weights that should learn requiring gradients.

    Given the training rows, a new adapter also trains the tokens that they supervise and the base never learned.
    With --load_in_4bit the weights are only marked here, and parallel.shard() quantizes them.
    """
    torch.manual_seed(args.seed)  # for new rows, adapters and extensions: the same on every rank
    if args.from_scratch:
        _fit_to_tokenizer(config, tokenizer, args)
    weights = not (args.from_scratch or args.dry_run)
    model, added = _open(args, config, len(tokenizer), auto_class, extend, weights)
    if lora.is_adapter(model):
        lora.check_continued(model, args, new_tokens=bool(vars(tokenizer).get("to_learn")))
    elif args.use_lora:
        tokens = [] if args.freeze_embedding else args.run_start.token_rows
        if tokens is None:
            tokens = lora.unlearned(model, args, tokenizer, stop_token_ids, rows)
        model = lora.add(model, args, tokens)
    elif unused := args.changed(*_LORA_FLAGS, "merge_lora"):
        raise cli.UserError(f"{unused[0]} needs --use_lora.")
    elif quantization.marked(model) and not args.eval_only:
        other = "leave out --load_in_4bit" if args.load_in_4bit else "dequantize them with --load_in_4bit false"
        raise cli.UserError(f"Weights in 4 bits can't be trained. Add --use_lora, or {other}.")
    else:
        _freeze(model, args)
    for parameter in added:
        parameter.requires_grad_(True)
    if not any(parameter.requires_grad for parameter in model.parameters()) and not args.eval_only:
        raise cli.UserError("Everything is frozen, so there is nothing to train. See --trainable_modules.")
    learns = any(parameter.requires_grad for parameter in model.get_input_embeddings().parameters())
    if len(tokenizer) > model.rows_as_stored and not (learns or args.eval_only):
        cli.notice("the tokenizer has new tokens, and the embeddings are frozen, so those tokens won't be learned.")

    if (generation := getattr(model, "generation_config", None)) is not None:
        known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        ends = dict.fromkeys([*stop_token_ids, *known])
        generation.eos_token_id = [token for token in ends if token is not None] or None
    return model.train()


def load_for_inference(
    args: ModelArguments,
    device: torch.device | str,
    dtype: torch.dtype,
    auto_class: "_AutoClass | None" = None,
    extend: _Extend = None,
) -> Model:
    """A stock model in evaluation mode, with any adapter merged into it; in 4 bits, the adapter stays in its layers."""
    model, _ = _open_as_stored(args, auto_class, extend)
    if quantization.marked(model):
        quantization.place(model, torch.device(device), dtype)
        model = model.get_base_model() if lora.is_adapter(model) else model
    elif lora.is_adapter(model):
        model = lora.merge(model, dtype)
    return _cast(model, dtype).to(device).requires_grad_(False).eval()


def _cast(model: Model, dtype: torch.dtype) -> Model:
    for parameter in model.parameters():  # not model.to(dtype), which would round the rotary frequencies too
        parameter.data = parameter.data.to(dtype if parameter.is_floating_point() else parameter.dtype)
    return model


# ---------------------------------------------------------------- opening


def _from_scratch(args: ModelArguments) -> bool:
    return isinstance(args, RunArguments) and args.from_scratch


def _open_as_stored(
    args: ModelArguments, auto_class: "_AutoClass | None", extend: _Extend
) -> tuple[Model, list[nn.Parameter]]:
    tokens = len(vocabulary.load_tokenizer(args)) if args.added_tokens else 0
    return _open(args, vocabulary.load_config(args), tokens, auto_class, extend)


def _open(
    args: ModelArguments,
    config: PreTrainedConfig,
    tokens: int,
    auto_class: "_AutoClass | None",
    extend: _Extend,
    weights: bool = True,
) -> tuple[Model, list[nn.Parameter]]:
    """The model with room for `tokens` ids and with its adapter, and the parameters that extend() gave it."""
    base = None if _from_scratch(args) else vocabulary.adapter_base(args)
    source, config = base or args.model, copy.deepcopy(config)
    tokens = max(tokens, config.get_text_config().vocab_size)
    stored = vocabulary.stored_config(args, base) if base else copy.deepcopy(config)
    for name, size in vars(stored.get_text_config()).items():
        if name.startswith("vocab_size"):  # an adapter may have grown the embeddings
            setattr(config.get_text_config(), name, size)
    on_disk, held = _formats(args, source, stored, config)
    model, misfits = _skeleton(auto_class or families.auto_class(config), config, args), set[str]()
    if weights:
        model, added, misfits = _with_weights(model, args, source, extend, on_disk)
    else:
        added = _extended(model, extend)
    if held:
        _hold_in_4_bits(model, held, list(added.values()), weights)
    elif quantization.marked(model):
        quantization.dequantize(model, model.get_input_embeddings().weight.dtype)

    model.processor_files = {}  # the result goes wherever its base did, so describe() writes them again
    for name in [source, args.model] if args.model and families.towers(model) else []:
        paths = (vocabulary.find_file(args, name, file) for file in vocabulary.PROCESSOR_FILES)
        model.processor_files |= {path.name: path.read_bytes() for path in paths if path}
    model.rows_as_stored = model.get_input_embeddings().weight.shape[0]
    if tokens > model.rows_as_stored:  # never fewer: spare rows are padding for speed, and adapters count on them
        with _silenced():
            _cast(model.get_input_embeddings(), torch.float32)
            _cast(model.get_output_embeddings(), torch.float32)
            model.resize_token_embeddings(tokens, mean_resizing=weights)

    if base:
        model = lora.reopen(model, args, weights and not checkpoint.is_checkpoint(args.model))
        for parameter in added.values():
            parameter.requires_grad_(True).data = parameter.data.float()
        if weights and checkpoint.is_checkpoint(args.model):
            _load_checkpoint(args.model, {name: p for name, p in model.named_parameters() if p.requires_grad})
            misfits.clear()
        elif weights and (added or misfits):
            extras = {name: model.get_base_model().get_parameter(name) for name in misfits} | added
            misfits -= _load_safetensors(args, args.model, "extra.safetensors", extras)
    if misfits:
        raise cli.UserError(
            f"The weights of {source} lack {min(misfits)}, or have it in another shape ({len(misfits)} in all). "
            "To change the architecture, use --from_scratch."
        )
    return model, list(added.values())


def _formats(
    args: ModelArguments, source: str, stored: PreTrainedConfig, config: PreTrainedConfig
) -> tuple[quantization.Settings, quantization.Settings]:
    """How the weights are quantized in their files, and how in memory. An adapter's config remembers the latter."""
    on_disk, remembered = quantization.take_settings(stored), quantization.take_settings(config)
    if _from_scratch(args):
        return {}, {}
    quantization.check_stored(on_disk, source)
    wanted = quantization.is_4bit(remembered) if args.load_in_4bit is None else args.load_in_4bit
    held = next(filter(quantization.is_4bit, (on_disk, remembered, quantization.NF4))) if wanted else {}
    if on_disk and held is not on_disk:
        method = on_disk.get("quant_method", "bitsandbytes")
        cli.notice(f"{source} is stored as {method}, which can't be trained, so it is dequantized as it is loaded.")
    return on_disk, held


def _hold_in_4_bits(
    model: PreTrainedModel, settings: quantization.Settings, added: list[nn.Parameter], weights: bool
) -> None:
    if weights:
        quantization.bitsandbytes()  # say now if it is missing
    if not quantization.marked(model):  # else its files were in 4 bits, and they decide
        towers = nn.ModuleList(families.towers(model).values())  # or a merge would round them for nothing
        quantization.mark(model, settings, spared=[*added, *towers.parameters()])
    if not quantization.marked(model):
        raise cli.UserError("--load_in_4bit quantizes plain linear maps, and this model has none. Leave it out.")
    model.config.quantization_config = settings  # an adapter's base_config.json will have it


@cli.working("Opening the model")
def _with_weights(
    model: Model, args: ModelArguments, source: str, extend: _Extend, on_disk: quantization.Settings
) -> tuple[Model, dict[str, nn.Parameter], set[str]]:
    """A skeleton, extended and filled from a model or a checkpoint; what extend() added; and what is lacking."""
    if not checkpoint.is_checkpoint(source):
        model, misfits = _pretrained(model, args, source, on_disk)
        if added := _extended(model, extend):
            _load_safetensors(args, source, "model.safetensors", added)
        return model, added, misfits
    for parameter in list(model.parameters()):
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty_like(parameter, device="cpu")))
    with contextlib.suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    added, stored = _extended(model, extend), model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    _load_checkpoint(source, dict(model.named_parameters()) | buffers)
    return model, added, set()


def _extended(model: Model, extend: _Extend) -> dict[str, nn.Parameter]:
    before = set(model.parameters())
    if extend:
        extend(model)
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in before}


def _skeleton(auto_class: _AutoClass, config: PreTrainedConfig, args: ModelArguments) -> Model:
    """The architecture: float32 buffers, and parameters on the meta device."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    options = {"dtype": torch.float32, "trust_remote_code": args.trust_remote_code}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # stock SDPA has no softcap
    # Remote code may set its initial weights anywhere, so only its constructor can be trusted to.
    real = _from_scratch(args) and not type(config).__module__.startswith("transformers.")
    hook: Callable[..., RemovableHandle] = nn.modules.module.register_module_parameter_registration_hook
    with vocabulary.loading(f"a {config.model_type} model"), contextlib.nullcontext() if real else hook(to_meta):
        return auto_class.from_config(config, **options)


def _pretrained(
    skeleton: PreTrainedModel, args: ModelArguments, name: str, on_disk: quantization.Settings
) -> tuple[Model, set[str]]:
    """The model in its files' own dtype, which transformers maps without copying; and the weights that it lacks."""
    config = copy.deepcopy(skeleton.config)
    config.dtype = None
    options: dict[str, object] = {"dtype": "auto"}
    if on_disk:  # the files' first tensor may be a code or a scale, so their dtype is the config's
        options = {"dtype": vocabulary.stored_config(args, name).dtype or torch.bfloat16, "device_map": "cpu"}
        config.quantization_config = on_disk | ({} if quantization.is_4bit(on_disk) else {"dequantize": True})
    if quantization.is_4bit(on_disk):
        quantization.bitsandbytes()
    with vocabulary.loading(f"the weights of {name}"), _silenced():
        model, report = type(skeleton).from_pretrained(
            name,
            config=config,
            use_safetensors=None if args.allow_pickle else True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # else transformers may fetch code from the Hub, and it undoes speed_up_layers()
            **options | vocabulary.hub_options(args, name),
        )
    if quantization.is_4bit(on_disk):
        quantization.adopt(model, skeleton)
    stored = model.state_dict().keys()
    for path, buffer in skeleton.named_buffers():
        if path not in stored:  # computed, and in half precision transformers has rounded some
            owner, _, attribute = path.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
    stack = {module: path for path, module in model.named_modules()}.get(parallel.layers(model), "")
    if left := [key for key in report["unexpected_keys"] if key.startswith(f"{stack}.")]:
        cli.notice(f"the model has no place for {len(left)} of the weights in {name}, such as {min(left)}.")
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Without transformers' reports and bars; what matters in them is checked here."""
    log = transformers.utils.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log._tqdm_active = False  # disable_progress_bar() would hide the download's bar too
    try:
        yield
    finally:
        log.set_verbosity(level)
        log._tqdm_active = bars


def _load_checkpoint(folder: str, tensors: dict[str, Tensor]) -> None:
    if problem := checkpoint.damage(Path(folder), parallel.World()):
        raise cli.UserError(f"{folder} is damaged: {problem}. Use an earlier checkpoint.")
    checkpoint.load(Path(folder), {f"model/{name}": x.detach() for name, x in tensors.items()}, parallel.World())


def _load_safetensors(args: ModelArguments, name: str, file: str, parameters: dict[str, nn.Parameter]) -> set[str]:
    """Fill those parameters that the file, or its shards, hold in the same shape. Returns their names."""
    files, found = [file], set()
    if index := vocabulary.find_file(args, name, f"{file}.index.json"):
        files = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    for path in filter(None, (vocabulary.find_file(args, name, each) for each in files)):
        with safetensors.safe_open(path, "pt") as stored:
            for key in parameters.keys() & stored.keys():
                if list(parameters[key].shape) == stored.get_slice(key).get_shape():
                    parameters[key].data = stored.get_tensor(key).float()
                    found.add(key)
    return found


def _freeze(model: Model, args: RunArguments) -> None:
    if args.freeze_model or args.trainable_modules:
        model.requires_grad_(False)
    nn.ModuleList(lora.named_modules(model, args.trainable_modules).values()).requires_grad_(True)
    if args.freeze_embedding:
        model.get_input_embeddings().requires_grad_(False)
    if towers := families.towers(model):
        nn.ModuleList(towers.values()).requires_grad_(False)  # or weight decay alone would change them
        cli.say(f"Text does not reach {', '.join(towers)}, so that is kept as it is.")


# ---------------------------------------------------------------- from scratch


def _fit_to_tokenizer(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, args: RunArguments) -> None:
    config = config.get_text_config()
    own = args.model_type or args.tokenizer_name or args.vocab_file
    if "vocab_size" in (args.config_overrides or "") and config.vocab_size < len(tokenizer):
        raise cli.UserError(f"--config_overrides: vocab_size must be at least the tokenizer's {len(tokenizer)}.")
    if own and "vocab_size" not in (args.config_overrides or ""):
        config.vocab_size = len(tokenizer)
    if own:
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        if not families.is_encoder(config) or tokenizer.pad_token_id is not None:  # it counts positions from there
            # The padding token's embedding gets no gradient, which would not do for an end token.
            config.pad_token_id = None if tokenizer.pad_token_id == tokenizer.eos_token_id else tokenizer.pad_token_id


def initial_weights(model: Model, seed: int) -> Callable[[str], Tensor]:
    """Name -> the random value of a weight that is still on the meta device.

    transformers' own initialisation, one layer at a time and seeded by the layer's name, so alike in any layout.
    """
    twin: Model = copy.deepcopy(model) if any(parameter.is_meta for parameter in model.parameters()) else nn.Module()
    stack = set(parallel.layers(twin))
    layer_names = [name for name, module in twin.named_modules() if module in stack]

    @functools.lru_cache(maxsize=1)
    def initialised(unit: str) -> nn.Module:
        module = copy.deepcopy(twin.get_submodule(unit)).to_empty(device="cpu").requires_grad_(False)
        for parameter in module.parameters():
            parameter.fill_(torch.nan)
        torch.manual_seed(zlib.crc32(f"{seed} {unit}".encode()))
        return module.apply(twin._init_weights)

    def value(name: str) -> Tensor:
        unit = next((layer for layer in layer_names if name.startswith(f"{layer}.")), name.rpartition(".")[0])
        weight = initialised(unit).get_parameter(name.removeprefix(f"{unit}."))
        if weight.isnan().any():
            raise cli.UserError(f"transformers gives {name} no initial value, so this model can't start from scratch.")
        return weight

    return value


# ---------------------------------------------------------------- saving


def describe(model: Model, folder: Path) -> None:
    """Write the configs that let the weights beside them be opened."""
    if lora.is_adapter(model):
        model.peft_config["default"].save_pretrained(folder)
    elif not type(model).__module__.startswith("transformers."):
        transformers.dynamic_module_utils.custom_object_save(model, folder, model.config)  # remote code goes along
    # Beside an adapter, a config.json would make from_pretrained look for whole weights.
    model.config.to_json_file(folder / (vocabulary.BASE_CONFIG if lora.is_adapter(model) else "config.json"))
    for name, content in getattr(model, "processor_files", {}).items():
        (folder / name).write_bytes(content)
    if getattr(model, "generation_config", None) is not None:
        generation = copy.deepcopy(model.generation_config)
        generation._from_model_config = False  # or its stop tokens would give way to the config's
        generation.to_json_file(folder / "generation_config.json")


def export(
    args: ModelArguments,
    folder: Path,
    dtype: torch.dtype,
    merge: bool,
    auto_class: "_AutoClass | None" = None,
    extend: _Extend = None,
) -> None:
    """Write --model as safetensors that stock transformers opens; an adapter for stock peft, unless merged."""
    model, added = _open_as_stored(args, auto_class, extend)
    half = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(vocabulary.load_config(args).dtype)
    if half and dtype == torch.float32 and (merge or not lora.is_adapter(model)):
        cli.notice(
            f"the base is stored in {half}, and this model is saved in fp32, at twice the size. "
            f"--save_dtype {half} keeps the size; export.py takes that flag too."
        )
    generation = getattr(model, "generation_config", None)
    if lora.is_adapter(model) and not merge:
        lora.save(model, folder, dtype, added)
    else:
        if quantization.take_settings(model.config):
            cli.say("The model is written with the values that its weights have in 4 bits, dequantized.")
        model = lora.merge(model, dtype) if lora.is_adapter(model) else model
        quantization.dequantize(model, dtype)
        if generation is not None:
            model.generation_config = transformers.GenerationConfig()  # save_pretrained refuses many published ones
        with _silenced():
            _cast(model, dtype).save_pretrained(folder)
        model.generation_config = generation
    describe(model, folder)
