"""Filling a model's skeleton with weights, from transformers' files or from a checkpoint."""

import contextlib
import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain import console, distributed
from packtrain.flags.specs import ModelSource
from packtrain.model import checkpoint, families, model_files, quantization
from packtrain.model.origin import CARRIED, FLOAT32, UNREAD

Tensors = dict[str, Tensor]
# Adds or replaces submodules. The new weights are trained and saved.
Extend = Callable[[PreTrainedModel], None]


@dataclass
class Base:
    """A model that has no adapter yet, and what was found while it was filled."""

    model: PreTrainedModel
    added: dict[str, nn.Parameter]  # the parameters that extend() gave it
    carried: Tensors = field(default_factory=dict)  # see ModelOrigin
    # The weights that its files lack, or have in another shape.
    misfits: set[str] = field(default_factory=set)
    unread: set[str] = field(default_factory=set)  # the weights in its files that it has no use for

    def drop_unread(self) -> None:
        """Leave the weights that it has no use for out of the result."""
        carried = self.carried.items()
        self.carried = {key: tensor for key, tensor in carried if not key.startswith(UNREAD)}


def extend_model(model: PreTrainedModel, extend: Extend | None) -> dict[str, nn.Parameter]:
    """Call extend(model), and return the parameters that are new."""
    before = set(model.parameters())
    if extend:
        extend(model)
    return {name: weight for name, weight in model.named_parameters() if weight not in before}


@console.working("Opening the model")
def read_base(
    skeleton: PreTrainedModel,
    source: ModelSource,
    name: str,
    extend: Extend | None,
    on_disk: quantization.Settings,
) -> Base:
    """Extend a skeleton and fill it from `name`, which is a model or a checkpoint.

    `on_disk` says how the files are quantized.
    """
    if checkpoint.is_checkpoint(name):
        return _from_checkpoint(skeleton, source, name, extend)
    tensors = model_files.read_tensors(source, name)
    model, misfits, unread = _from_pretrained(skeleton, source, name, on_disk, tensors)
    carried = _carry(model, tensors, quantized=bool(on_disk))
    added = extend_model(model, extend)
    for key in fill(added, tensors):
        carried.pop(UNREAD + key, None)
    return Base(model, added, carried, misfits, unread - added.keys())


def fill(parameters: dict[str, nn.Parameter], tensors: Tensors) -> set[str]:
    """Give their values to the parameters that `tensors` has in the same shape, and name those."""
    filled = set()
    for name in parameters.keys() & tensors.keys():
        if tensors[name].shape == parameters[name].shape:
            parameters[name].data = tensors[name].float()
            filled.add(name)
    return filled


# ---------------------------------------------------------------- checkpoints


def read_checkpoint(source: ModelSource, folder: str, tensors: Mapping[str, Tensor]) -> None:
    """Overwrite `tensors` with a checkpoint's values for them, in this process alone."""
    is_checked = source.checked and folder == source.name
    if not is_checked:
        problem = checkpoint.damage(Path(folder), distributed.World())
        if problem:
            raise console.UserError(f"{folder} is damaged: {problem}. Use an earlier checkpoint.")
    state = {f"model/{name}": tensor.detach() for name, tensor in tensors.items()}
    checkpoint.load(Path(folder), state, distributed.World())


def _from_checkpoint(
    model: PreTrainedModel, source: ModelSource, folder: str, extend: Extend | None
) -> Base:
    for parameter in list(model.parameters()):
        blank = nn.Parameter(torch.empty_like(parameter, device="cpu"))
        torch.utils.swap_tensors(parameter, blank)
    if not families.is_classifier(model):
        with contextlib.suppress(OSError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    added = extend_model(model, extend)

    stored = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    new = _initialize_new_head(model, source, folder)
    parameters = {name: weight for name, weight in model.named_parameters() if weight not in new}
    read_checkpoint(source, folder, parameters | buffers)
    carried = model_files.read_tensors(source, folder, CARRIED)
    fill({FLOAT32 + name: weight for name, weight in model.named_parameters()}, carried)
    return Base(model, added, carried)


def _initialize_new_head(
    model: PreTrainedModel, source: ModelSource, folder: str
) -> set[nn.Parameter]:
    """Start a classifier's head on a language model's checkpoint. Returns its weights."""
    head = nn.ModuleList(families.classifier_head(model).values())
    if not head or families.names_classifier(model_files.stored_config(source, folder)):
        return set()
    head.apply(model._init_weights)
    return set(head.parameters())


# ---------------------------------------------------------------- transformers' files


def _from_pretrained(
    skeleton: PreTrainedModel,
    source: ModelSource,
    name: str,
    on_disk: quantization.Settings,
    tensors: Tensors,
) -> tuple[PreTrainedModel, set[str], set[str]]:
    """The model, the weights that its files lack or have in another shape, and those left over.

    It has its files' own dtype, so that transformers maps them without copying.
    """
    config = copy.deepcopy(skeleton.config)
    config.dtype = None
    options: dict[str, object] = {"dtype": "auto"}
    if on_disk:
        options = _options_for_quantized(source, name, on_disk, tensors)
    if quantization.is_4bit(on_disk):
        _check_4_bit_files(skeleton, name, tensors)
    if on_disk and "state_dict" not in options:
        config.quantization_config = dict(on_disk)
        if not quantization.is_4bit(on_disk):
            config.quantization_config["dequantize"] = True

    with model_files.loading(f"the weights of {name}"), model_files.silenced():
        model, report = type(skeleton).from_pretrained(
            None if "state_dict" in options else name,
            config=config,
            use_safetensors=None if source.access.allow_pickle else True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            # Else transformers may fetch code from the Hub, and it undoes wrap_layers().
            use_kernels=False,
            **options,
            **model_files.hub_options(source, name),
        )
    if quantization.is_4bit(on_disk):
        quantization.adopt(model, skeleton)
    if on_disk:
        # transformers 5.17 keeps how it dequantized the weights, and would undo that when it saves.
        vars(model).pop("_weight_conversions", None)
    _take_computed_buffers(model, skeleton)
    _note_unused_layer_weights(model, name, report["unexpected_keys"])
    mismatched = [key for key, *_ in report["mismatched_keys"]]
    return model, {*report["missing_keys"], *mismatched}, set(report["unexpected_keys"])


def _options_for_quantized(
    source: ModelSource, name: str, on_disk: quantization.Settings, tensors: Tensors
) -> dict[str, object]:
    """from_pretrained's options for quantized files. FP8 is dequantized here, and handed over."""
    # The files' first tensor may be a code or a scale, so the dtype is the config's.
    dtype = model_files.stored_config(source, name).dtype or torch.bfloat16
    options: dict[str, object] = {"dtype": dtype, "device_map": "cpu"}
    if _dequantize_fp8(tensors, on_disk.get("weight_block_size"), dtype):
        options["state_dict"] = dict(tensors)
        if model_files.find_file(source, name, "generation_config.json"):
            hub_options = model_files.hub_options(source, name)
            generation = transformers.GenerationConfig.from_pretrained(name, **hub_options)
            options["generation_config"] = generation
    return options


def _dequantize_fp8(tensors: Tensors, block: list[int] | None, dtype: torch.dtype) -> bool:
    """Dequantize `tensors` in place if all their scales are of FP8 blocks. Returns whether it did.

    transformers guesses the size of a block, and fails if the last one is short.
    """
    scaled = [key for key in tensors if f"{key}_scale_inv" in tensors]
    if not block or not scaled:
        return False
    for key in scaled:
        has_float_scales = tensors[f"{key}_scale_inv"].is_floating_point()
        if tensors[key].dtype != torch.float8_e4m3fn or not has_float_scales:
            return False

    block_height, block_width = block
    for key in scaled:
        height, width = tensors[key].shape[-2:]
        block_of_row = torch.arange(height) // block_height
        block_of_column = torch.arange(width) // block_width
        block_scales = tensors.pop(f"{key}_scale_inv").float()
        scales = block_scales[..., block_of_row, :][..., block_of_column]
        tensors[key] = (tensors[key].float() * scales).to(dtype)
    return True


def _check_4_bit_files(skeleton: PreTrainedModel, name: str, tensors: Tensors) -> None:
    quantization.bitsandbytes()  # say now if it is missing
    has_single_experts = any(re.search(r"experts\.\d+\..*absmax", key) for key in tensors)
    if has_single_experts and families.expert_weights(skeleton):
        raise console.UserError(
            f"{name} stores its experts in 4 bits one by one, which transformers 5 can't read. "
            "Use the model that it was made from, with --use_lora --load_in_4bit."
        )


def _take_computed_buffers(model: PreTrainedModel, skeleton: PreTrainedModel) -> None:
    """Use the skeleton's float32 buffers where no file has them, as transformers rounded some."""
    stored = model.state_dict().keys()
    for path, buffer in skeleton.named_buffers():
        if path not in stored:
            owner, _, attribute = path.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)


def _note_unused_layer_weights(model: PreTrainedModel, name: str, unexpected: set[str]) -> None:
    paths = {module: path for path, module in model.named_modules()}
    layers_path = paths.get(families.layers(model), "")
    unused = [key for key in unexpected if key.startswith(f"{layers_path}.")]
    if unused:
        console.notice(
            f"the model has no place for {len(unused)} of the weights in {name}, "
            f"such as {min(unused)}."
        )


def _carry(model: PreTrainedModel, tensors: Tensors, quantized: bool) -> Tensors:
    """What a result must take over from the model's files, as ModelOrigin.carried.

    This also undoes the rounding of the weights that half-precision files hold in float32.
    """
    state = model.state_dict(keep_vars=True)
    is_half = any(tensor.dtype in (torch.bfloat16, torch.float16) for tensor in tensors.values())
    carried = {}
    if not is_half:
        kept_in_float32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        for name in state:
            if any(part in name for part in kept_in_float32):
                carried[FLOAT32 + name] = torch.empty(0)

    for key, name in _loaded_names(model, state, list(tensors)).items():
        tensor = tensors[key]
        if name not in state:
            if not (quantized and _is_code_or_scale(key, tensor)):
                carried[UNREAD + key] = tensor
        elif is_half and tensor.dtype == torch.float32 and state[name].shape == tensor.shape:
            state[name].data = tensor
            carried[FLOAT32 + name] = torch.empty(0)
    return carried


def _is_code_or_scale(key: str, tensor: Tensor) -> bool:
    return tensor.itemsize == 1 or bool(re.search(r"\.weight[._]|_scale(s|_inv)?$", key))


def _loaded_names(model: PreTrainedModel, state: Tensors, keys: list[str]) -> dict[str, str]:
    """The name that transformers gives each key of the files, whether or not the model has it."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import (
            WeightConverter,
            WeightRenaming,
            rename_source_key,
        )
    except ImportError:
        console.notice(
            "with this version of transformers, the result lacks any weights of its base that it "
            "leaves unread."
        )
        return {key: key for key in keys if key in state}

    changes = get_model_conversion_mapping(model)
    renamings = [change for change in changes if isinstance(change, WeightRenaming)]
    converters = [change for change in changes if isinstance(change, WeightConverter)]
    names = {}
    for key in keys:
        name = rename_source_key(key, renamings, converters, model.base_model_prefix, state)[0]
        names[key] = key if name not in state and key in state else name
    return names
