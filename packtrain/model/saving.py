"""Writing a model as stock transformers and peft open it."""

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain import console
from packtrain.flags.specs import ModelSource
from packtrain.model import lora, model_files, older_transformers, quantization
from packtrain.model.loading import (
    CARRIED,
    FLOAT32,
    UNREAD,
    LoadOptions,
    Model,
    Tensors,
    merged,
    open_as_stored,
    silenced,
)
from packtrain.model.origin import origin_of

if TYPE_CHECKING:
    pass


# ---------------------------------------------------------------- saving


def describe(model: Model, folder: Path) -> None:
    """Write all that a checkpoint needs beside its weights and its tokenizer, to be opened and exported."""
    origin = origin_of(model)
    _write_configs(model, folder, origin.base_files)
    if carried := origin.adapter_carried if lora.is_adapter(model) else origin.carried:
        safetensors.torch.save_file(
            {key: x.clone() for key, x in carried.items()}, folder / CARRIED
        )


def _write_configs(
    model: Model, folder: Path, base_files: dict[str, bytes], is_result: bool = False
) -> None:
    if lora.is_adapter(model):
        model.peft_config["default"].save_pretrained(folder)
    elif not type(model).__module__.startswith("transformers."):
        # Remote code goes along.
        transformers.dynamic_module_utils.custom_object_save(model, folder, model.config)
    # Beside it, a config.json would make from_pretrained look for whole weights.
    if lora.is_adapter(model):
        model.config.to_json_file(folder / model_files.BASE_CONFIG)
    else:
        _write_model_config(model, folder, is_result)
    for name, content in base_files.items():
        (folder / name).write_bytes(content)
    if getattr(model, "generation_config", None) is not None:
        generation = copy.deepcopy(model.generation_config)
        generation._from_model_config = False  # or its stop tokens would give way to the config's
        generation.to_json_file(folder / "generation_config.json")


def _write_model_config(model: PreTrainedModel, folder: Path, is_result: bool) -> None:
    """config.json, for transformers 4.57 too."""
    tied = None
    head = model.get_output_embeddings()
    if is_result and head is not None:  # while it trains, a rank may hold only one of the two
        tied = head.weight is model.get_input_embeddings().weight
    with silenced():
        lost = older_transformers.write_config(model.config, folder / "config.json", tied)
    if lost and is_result:
        console.notice(
            f"serve this model with transformers 5: version 4 would not follow {' or '.join(lost)}."
        )


def export(
    source: ModelSource,
    folder: Path,
    dtype: torch.dtype,
    merge: bool,
    options: LoadOptions = LoadOptions(),
) -> None:
    """Write --model as safetensors that stock transformers opens; an adapter for stock peft, unless merged."""
    model, added = open_as_stored(source, options)
    if lora.is_adapter(model) and not merge:
        lora.save(model, folder, dtype, added)
    else:
        model = _save_whole(model, folder, dtype)
    _write_configs(model, folder, model_files.base_files(source), is_result=True)


def _save_whole(model: Model, folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    carried, samples = (
        origin_of(model).carried,
        [torch.empty(0)],
    )

    def cast(module: nn.Module, prefix: str) -> None:
        for name, weight in module.named_parameters(prefix):
            if weight.is_floating_point() and FLOAT32 + name not in carried:
                if weight.dtype == torch.float32:
                    samples.append(weight.detach().flatten()[:: weight.numel() // 1000 + 1].clone())
                weight.data = weight.data.to(dtype)

    if quantization.take_settings(model.config):
        console.say(
            "The model is written with the values that its weights have in 4 bits, dequantized."
        )
    model = merged(model, cast)
    cast(model, "")
    _note_precision(torch.cat(samples), dtype, origin_of(model).dtype_as_stored)
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        # save_pretrained refuses many published ones
        model.generation_config = transformers.GenerationConfig()
    older_transformers.arrange_weights(model)
    with silenced():
        model.save_pretrained(folder)
    model.generation_config, model.config.dtype = generation, dtype
    _add_weights(
        folder,
        {key.removeprefix(UNREAD): x for key, x in carried.items() if key.startswith(UNREAD)},
    )
    return model


def _add_weights(folder: Path, tensors: Tensors) -> None:
    """Add to a saved model's last file, under their own keys: save_pretrained would rename or drop them."""
    index_file, last = (
        folder / "model.safetensors.index.json",
        max(folder.glob("model*.safetensors")),
    )
    index = json.loads(index_file.read_bytes()) if index_file.exists() else {}
    if tensors := {
        key: x.clone() for key, x in tensors.items() if key not in index.get("weight_map", ())
    }:
        safetensors.torch.save_file(
            tensors | safetensors.torch.load_file(last), folder / CARRIED, {"format": "pt"}
        )
        (folder / CARRIED).replace(last)
    if tensors and index:
        index["weight_map"] |= dict.fromkeys(tensors, last.name)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
        index_file.write_text(json.dumps(index, indent=2))


def _note_precision(weights: Tensor, dtype: torch.dtype, base_dtype: torch.dtype | None) -> None:
    """Say what half precision costs or would save, from a sample of the weights in float32.

    A base in half precision lies on that format's grid. An update much smaller than the grid's step leaves a weight
    next to its point, and is rounded away. The share that survives is the density of weights halfway between points.
    """
    half = base_dtype if dtype == torch.float32 else dtype
    if half not in (torch.bfloat16, torch.float16):
        return
    step = (
        torch.finfo(half).eps
        * weights.abs().clamp(min=torch.finfo(half).tiny).log2().floor().exp2()
    )
    # 0 if the weight did not move, and at most 0.5
    errors = (weights - weights.to(half)).abs() / step
    lost = (
        1 - 5 * (errors[errors > 0] > 0.4).float().mean().item() if (errors > 0).sum() > 200 else 0
    )
    name = "bf16" if half == torch.bfloat16 else "fp16"
    erased = "rounds away much of what training changed, as the changes are so small"
    if dtype == torch.float32:
        cost = (
            f", but {erased}. Serve it in fp32."
            if lost > 0.5
            else "; export.py takes that flag too."
        )
        saved = f"the base is stored in {name}, and this model is saved in fp32, at twice the size"
        console.notice(f"{saved}. --save_dtype {name} keeps the size{cost}")
    elif lost > 0.5:
        console.notice(
            f"--save_dtype {name} {erased}. Save in fp32, or train longer or with a higher --learning_rate."
        )
