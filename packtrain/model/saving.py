"""Writing a model so that stock transformers and peft open it."""

import copy
import json
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain import console
from packtrain.flags.specs import ModelSource
from packtrain.model import (
    families,
    loading,
    lora,
    lora_files,
    model_files,
    older_transformers,
    quantization,
)
from packtrain.model.loading import LoadOptions
from packtrain.model.lora import Model
from packtrain.model.origin import CARRIED, FLOAT32, UNREAD, origin_of


def describe(model: Model, folder: Path) -> None:
    """Write what a checkpoint needs beside its weights and tokenizer, to be opened and exported."""
    origin = origin_of(model)
    _write_configs(model, folder, origin.base_files, is_result=False)
    carried = origin.adapter_carried if lora.is_adapter(model) else origin.carried
    if carried:
        copies = {key: tensor.clone() for key, tensor in carried.items()}
        safetensors.torch.save_file(copies, folder / CARRIED)


def export(
    source: ModelSource,
    folder: Path,
    dtype: torch.dtype,
    merge: bool,
    options: LoadOptions = LoadOptions(),
) -> None:
    """Write the model that `source` names as safetensors. An adapter stays one, unless `merge`."""
    model, added = loading.open_as_stored(source, options)
    if lora.is_adapter(model) and not merge:
        lora_files.save(model, folder, dtype, added)
        if families.is_classifier(model):
            console.notice(
                "transformers reads no label names from an adapter. For pipeline, TRL or vLLM, "
                "merge it with export.py --merge_lora."
            )
    else:
        model = _save_whole(model, folder, dtype)
    _write_configs(model, folder, model_files.base_files(source), is_result=True)


# ---------------------------------------------------------------- configs


def _write_configs(
    model: Model, folder: Path, base_files: dict[str, bytes], is_result: bool
) -> None:
    if lora.is_adapter(model):
        model.peft_config["default"].save_pretrained(folder)
        # Beside an adapter, a config.json would make from_pretrained look for whole weights.
        model.config.to_json_file(folder / model_files.BASE_CONFIG)
    else:
        if not type(model).__module__.startswith("transformers."):  # remote code goes along
            transformers.dynamic_module_utils.custom_object_save(model, folder, model.config)
        _write_model_config(model, folder, is_result)
    for name, content in base_files.items():
        (folder / name).write_bytes(content)
    if getattr(model, "generation_config", None) is not None:
        generation = copy.deepcopy(model.generation_config)
        generation._from_model_config = False  # or its stop tokens would give way to the config's
        generation.to_json_file(folder / "generation_config.json")


def _write_model_config(model: PreTrainedModel, folder: Path, is_result: bool) -> None:
    """Write a config.json that transformers 4.57 reads too."""
    tied = None
    head = model.get_output_embeddings()
    if is_result and head is not None:  # while it trains, a rank may hold only one of the two
        tied = head.weight is model.get_input_embeddings().weight
    with model_files.silenced():
        lost = older_transformers.write_config(model.config, folder / "config.json", tied)
    if lost and is_result:
        console.notice(
            f"serve this model with transformers 5: version 4 would not follow {' or '.join(lost)}."
        )


# ---------------------------------------------------------------- weights


def _save_whole(model: Model, folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    """Write all weights in `dtype`, with any adapter merged in. Returns the merged model."""
    origin = origin_of(model)
    samples = [torch.empty(0)]  # about 1,000 values of each float32 weight, before it is rounded

    def cast(module: nn.Module, prefix: str) -> None:
        for name, weight in module.named_parameters(prefix):
            if not weight.is_floating_point() or FLOAT32 + name in origin.carried:
                continue
            if weight.dtype == torch.float32:
                stride = weight.numel() // 1000 + 1
                samples.append(weight.detach().flatten()[::stride].clone())
            weight.data = weight.data.to(dtype)

    if quantization.take_settings(model.config):
        console.say(
            "The model is written with the values that its weights have in 4 bits, dequantized."
        )
    model = loading.merged(model, cast)
    cast(model, "")
    _note_precision(torch.cat(samples), dtype, origin.dtype_as_stored)
    _save_pretrained(model, folder)
    model.config.dtype = dtype

    unread = {}
    for key, tensor in origin.carried.items():
        if key.startswith(UNREAD):
            unread[key.removeprefix(UNREAD)] = tensor
    _add_weights(folder, unread)
    return model


def _save_pretrained(model: PreTrainedModel, folder: Path) -> None:
    # save_pretrained refuses many published generation configs, so it is given a blank one.
    generation = getattr(model, "generation_config", None)
    if generation is not None:
        model.generation_config = transformers.GenerationConfig()
    older_transformers.arrange_weights(model)
    with model_files.silenced():
        model.save_pretrained(folder)
    model.generation_config = generation


def _add_weights(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Add tensors to a saved model's last file. save_pretrained would rename or drop them."""
    index_file = folder / "model.safetensors.index.json"
    index = json.loads(index_file.read_bytes()) if index_file.exists() else {}
    saved_keys = index.get("weight_map", ())
    new = {key: tensor.clone() for key, tensor in tensors.items() if key not in saved_keys}
    if not new:
        return

    last_file = max(folder.glob("model*.safetensors"))
    temporary_path = folder / CARRIED
    together = new | safetensors.torch.load_file(last_file)
    safetensors.torch.save_file(together, temporary_path, {"format": "pt"})
    temporary_path.replace(last_file)
    if index:
        index["weight_map"] |= dict.fromkeys(new, last_file.name)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in new.values())
        index_file.write_text(json.dumps(index, indent=2))


def _note_precision(sample: Tensor, dtype: torch.dtype, base_dtype: torch.dtype | None) -> None:
    """Say what half precision costs or would save, from a sample of the weights in float32."""
    half = base_dtype if dtype == torch.float32 else dtype
    if half is None or half not in (torch.bfloat16, torch.float16):
        return
    name = "bf16" if half == torch.bfloat16 else "fp16"
    loses_much = _share_rounded_away(sample, half) > 0.5
    loss = "rounds away much of what training changed, as the changes are so small"
    if dtype == torch.float32:
        cost = (
            f", but {loss}. Serve it in fp32." if loses_much else "; export.py takes that flag too."
        )
        console.notice(
            f"the base is stored in {name}, and this model is saved in fp32, at twice the size. "
            f"--save_dtype {name} keeps the size{cost}"
        )
    elif loses_much:
        console.notice(
            f"--save_dtype {name} {loss}. Save in fp32, or train longer or with a higher "
            "--learning_rate."
        )


def _share_rounded_away(sample: Tensor, half: torch.dtype) -> float:
    """Estimate the share of training's changes that rounding to `half` would undo.

    A base in half precision lies on that format's grid. An update much smaller than the grid's
    spacing leaves a weight next to its point, and is rounded away. The share that survives is the
    density of weights halfway between points.
    """
    limits = torch.finfo(half)
    spacing = limits.eps * sample.abs().clamp(min=limits.tiny).log2().floor().exp2()
    errors = (sample - sample.to(half)).abs() / spacing  # at most 0.5
    moved = errors[errors > 0]
    if len(moved) <= 200:  # too few to tell
        return 0.0
    # Errors that were spread evenly would put a fifth of them above 0.4.
    return 1 - 5 * (moved > 0.4).float().mean().item()
