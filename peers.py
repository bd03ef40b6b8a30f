"""What TRL, transformers' Trainer, LLaMA-Factory and Axolotl call their options, and what each is here."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

__all__: list[str] = []

Settings = Mapping[str, object]
# From a value, as text, and the other settings: our flags that mean exactly that; or else a sentence on what to do.
_Rule = Callable[[str, Settings], Settings | str]

TEMPLATES = ("auto", "alpaca", "chatml", "tulu", "none")

# Our flag, and the names that have its exact meaning.
_ALIASES = {
    "model": "model_name_or_path base_model",
    "model_revision": "revision_of_model",
    "tokenizer_name": "tokenizer_config",
    "added_tokens": "tokens",
    "token": "hf_hub_token hub_token",
    "data": "data_path dataset_name",
    "dataset_config_name": "dataset_config",
    "streaming": "dataset_streaming",
    "text_column": "dataset_text_field",
    "template": "chat_template_path",
    "preprocessing_num_workers": "dataset_num_proc dataset_processes",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "eval_strategy": "evaluation_strategy",
    "use_lora": "use_peft",
    "lora_rank": "lora_r",
    "trainable_modules": "lora_modules_to_save modules_to_save additional_target",
    "compile": "torch_compile",
    "use_liger_kernel": "enable_liger_kernel",
    "beta": "pref_beta rl_beta",
    "ref_model": "ref_model_name_or_path",
}
ALIASES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}


def _by_value(otherwise: str, **values: Settings) -> _Rule:
    """With an empty mapping, that value asks for what always happens here."""
    return lambda text, _: values.get({"yes": "true", "no": "false"}.get(text.lower(), text.lower()), otherwise)


def _say(sentence: str) -> _Rule:
    return lambda text, _: sentence.replace("{}", text)


def _number(text: object) -> float:
    return float(str(text)) if re.fullmatch(r"\d*\.?\d+", str(text)) else -1


def _row_length(text: str, given: Settings) -> Settings | str:
    if "loss_type" not in given:
        return {"max_seq_length": text}
    return f"that limits one side of a pair, and a row here holds both. Use --max_seq_length {2 * _number(text):g}."


def _batch(_: str, given: Settings) -> str:
    size = _number(given.get("per_device_train_batch_size") or given.get("micro_batch_size"))
    total = size * _number(given.get("gradient_accumulation_steps") or 1) * int(os.environ.get("WORLD_SIZE", 1))
    step = f"{total:g}" if min(size, total) > 0 else "N"  # their defaults differ
    return (
        f"a step there is {step} examples, and here it is --global_batch_size rows, each packed with many. If that "
        f"run packed too, use --global_batch_size {step}. If not, use {step} × the mean example's tokens / "
        "--max_seq_length; --dry_run prints the examples in a step. Accumulation is automatic."
    )


def _held_out(text: str, _: Settings) -> Settings | str:
    if 0 <= (share := _number(text)) < 1:
        return {"split": f"{1 - share:g},{share:g}"} if share else {}
    return f"--split takes proportions, such as 95,5. To limit the count, add --max_eval_samples {text}."


def _per_epoch(what: str) -> _Rule:
    def rule(text: str, given: Settings) -> Settings | str:
        times = _number(text) * _number(given.get("num_train_epochs") or given.get("num_epochs") or 1)
        if text == "1":
            return {f"{what}_strategy": "epoch"}
        if times > 1 and _number(given.get("max_steps")) < 0:
            return {f"{what}_steps": 1 / times}
        return f"use --{what}_steps, a count or a share of the run."

    return rule


def _datasets(text: str, _: Settings) -> str:
    paths = " ".join(re.findall(r"'path': '(.*?)'", text)) or "FILE"
    more = {"name": "--dataset_config_name", "split": "--dataset_split and --max_train_samples"}
    advice = "".join(f" For its {key}, use {flags}." for key, flags in more.items() if f"'{key}':" in text)
    return f"use --data {paths}. A record's shape is recognised, so it needs no type.{advice}"


def _resume(_: str, given: Settings) -> str:
    if _is_on(given.get("overwrite_output_dir")):
        return "remove it, and also overwrite_output_dir, which deletes the checkpoints. The same command then resumes."
    return "remove it. The same command again resumes."


def _bf16(text: str, given: Settings) -> Settings | str:
    if text.lower() == "false":
        return {} if _is_on(given.get("fp16")) else {"precision": "fp32"}
    return _by_value("use --precision.", true={"precision": "bf16"}, auto={})(text, given)


def _best_at_end(text: str, given: Settings) -> Settings | str:
    if _is_on(text):
        return {"metric_for_best_model": given.get("metric_for_best_model") or "loss"}
    return "remove it. --metric_for_best_model always ends with the best." if given.get("metric_for_best_model") else {}


def _is_on(value: object) -> bool:
    return str(value).lower() in ("true", "yes", "1")


def _unless(other: str, rule: _Rule) -> _Rule:
    return lambda text, given: f"it contradicts {other}. Keep one." if given.get(other) else rule(text, given)


_PACKS = "examples are always packed, which changes no result. Remove it."
_DEFAULT = "remove it. To train on replies alone is the default; --train_on all also trains on prompts."
_KERNEL = "remove it. The fastest attention kernel that is exact is chosen; see --attention."
_NO_PUSH = "remove it, and afterwards run export.py --push_to_hub --hub_model_id NAME."
_ON, _OFF = {"true": dict[str, object]()}, {"false": dict[str, object]()}
_LORA: Settings = {"use_lora": True}

# A pattern for their names. The first match counts.
_RULES: dict[str, _Rule] = {
    # The model and the method.
    "stage|rl": lambda text, given: (
        {}
        if text in (("dpo",) if "loss_type" in given else ("sft", "pt"))
        else "remove it. train.py fine-tunes and pretrains; train_dpo.py --loss_type does DPO, KTO and their kin."
    ),
    "finetuning_type": _by_value("use --use_lora or --trainable_modules.", lora=_LORA, full={"use_lora": False}),
    "adapter": _by_value("only LoRA is built: --use_lora.", lora=_LORA, qlora={**_LORA, "load_in_4bit": True}),
    "lora_target": lambda text, _: {} if text == "all" else {"lora_target_modules": text},
    "lora_target_linear": _unless("lora_target_modules", _by_value("use --lora_target_modules instead.", **_ON)),
    "lora_model_dir|adapter_name_or_path": _say("an adapter knows its base, so use --model {}"),
    "use_dora|use_rslora|peft_use_(dora|rslora)": _by_value("only plain LoRA is built. Remove it.", **_OFF),
    "lora_task_type|tokenizer_type|use_fast_tokenizer": _say("remove it. It follows from --model."),
    "load_in_8bit": _by_value("there are no 8-bit weights. Remove it, or use --load_in_4bit.", **_OFF),
    "quantization_bit": _by_value("only 4 bits are built: --load_in_4bit.", **{"4": {"load_in_4bit": True}}),
    "quantization_(method|type)|double_quantization|bnb_.*|use_bnb_nested_quant": _say(
        "remove it. --load_in_4bit is always bitsandbytes' NF4 with double quantization."
    ),
    "pref_loss": _say("use train_dpo.py --loss_type, which takes sigmoid, ipo, simpo, orpo or kto."),
    "neftune_noise_alpha|label_smoothing.*": _say("it is not built. Remove it, or see docs/forking.md."),
    # The data.
    "dataset|dataset_dir": _say("there is no dataset_info.json. Give the files or Hub data sets as --data."),
    "datasets": _datasets,
    "eval_dataset|test_datasets|dataset_test_split": _say("use --validation_file, or --split such as 95,5."),
    "dataset_train_split": _by_value("use --dataset_split, which leaves the other splits out.", train={}),
    "max_length|cutoff_len|sequence_len": _row_length,
    "max_prompt_length": _say("use --max_source_length, which counts a prompt's own text, without the template."),
    "max_completion_length": _say("use --max_target_length {}, which keeps the end token of a reply that it cuts."),
    "val_size|val_set_size": _held_out,
    "max_samples": _say("use --max_train_samples {}, which counts after any --split."),
    "chat_template": _by_value(
        "remove it to use the model's own. --template takes chatml, a .jinja file, or a model to borrow from.",
        tokenizer_default={},
        chatml={"template": "chatml"},
    ),
    "train_on_prompt|train_on_inputs": _by_value(_DEFAULT, true={"train_on": "all"}, **_OFF),
    "mask_history": _by_value(_DEFAULT, true={"train_on": "last"}, **_OFF),
    "assistant_only_loss|completion_only_loss": _unless("train_on", _by_value(_DEFAULT, **_ON)),
    "(sample_|neat_|eval_|eval_sample_)?packing|padding_free": _by_value(_PACKS, **_ON),
    "packing_strategy|pad_to_sequence_len|pad_to_multiple_of|group_by_length": _by_value(_PACKS, **_OFF),
    "eos_token|pad_token|special_tokens|resize_vocab": _say(
        "remove it. Nothing is padded, and the end token is the template's. New tokens go in --added_tokens."
    ),
    "dataset_prepared_path|tokenized_path|overwrite_cache": _say(
        "remove it. Packed data is cached by its content, in --cache_dir; pack_data.py writes a folder of it."
    ),
    "data_seed": _say("--seed orders the rows, and --split_seed makes the split."),
    # The step.
    "per_device_train_batch_size|gradient_accumulation_steps": _batch,
    "(per_device_)?eval_batch_size|auto_find_batch_size": _say("remove it. A pass is fitted to the free memory."),
    "cosine_min_lr_ratio": _say("use --lr_scheduler_type cosine_with_min_lr, with min_lr_rate {} in its kwargs."),
    "warmup_ratio": lambda text, _: (
        {"warmup_steps": text} if _number(text) < 1 else "use --warmup_steps, with a count."
    ),
    "bf16": _bf16,
    "fp16": _by_value("use --precision.", true={"precision": "fp16"}, **_OFF),
    "tf32|pure_bf16": _by_value("remove it. --precision sets the arithmetic; trained weights stay float32.", **_OFF),
    "dtype|torch_dtype": _say("remove it. --precision sets the arithmetic, and --save_dtype the result's."),
    "flash_attention|flash_attn|attn_implementation|(sdp|xformers|flex)_attention": _say(_KERNEL),
    "lora_.*_kernel|use_unsloth|liger_.*|plugins": _say("remove it. On CUDA the layers and the loss are compiled."),
    "(disable|no)_gradient_checkpointing": _by_value("remove it.", true={"gradient_checkpointing": False}),
    "gradient_checkpointing_kwargs": _say("remove it. Checkpointing is never reentrant."),
    "deepspeed|fsdp.*|ddp_.*|local_rank": _say(
        "remove it. Under torchrun the model is sharded by FSDP2; see --sharding."
    ),
    "dataloader_.*|remove_unused_columns": _say("remove it. There is no data loader."),
    # The run.
    "do_train|plot_loss": _by_value("remove it. To train nothing, use --eval_only; matplotlib draws loss.png.", **_ON),
    "do_eval|do_predict": _say("remove it. Any validation and test split is scored."),
    "evals_per_epoch": _per_epoch("eval"),
    "saves_per_epoch": _per_epoch("save"),
    "load_best_model_at_end": _best_at_end,
    "strict": _say("remove it. A key that is unknown is always an error."),
    "greater_is_better": _say("remove it. Each metric's direction is known."),
    "resume_from_checkpoint|auto_resume_from_checkpoints": _resume,
    "save_only_model": _by_value("remove it. A checkpoint has the optimizer; see --save_total_limit.", **_OFF),
    "save_safetensors": _by_value("remove it. The model is always in safetensors.", **_ON),
    "loss_watchdog_.*": _say("remove it. Five steps in a row that are not finite stop a run."),
    "logging_(strategy|first_step|dir)": _say("remove it. The log is in --output_dir, every --logging_steps."),
    "wandb_.*|run_name|project": _say("use --report_to wandb, and its variables, such as WANDB_PROJECT or WANDB_NAME."),
    "use_tensorboard": _by_value("use --report_to.", true={"report_to": "tensorboard"}, **_OFF),
    "push_to_hub|hub_.*": _by_value(_NO_PUSH, **_OFF),
}
NAMES = [*ALIASES, *(name for pattern in _RULES if re.fullmatch(r"[\w|]+", pattern) for name in pattern.split("|"))]


def translate(name: str, value: object, given: Settings, flags: Collection[str]) -> Settings | str | None:
    """Our flags for a setting, or a sentence on what to do instead, or None if no one is known to have it."""
    if name in flags or ALIASES.get(name) in flags:
        name = name if name in flags else ALIASES[name]
        return (value is not None and _other_meaning(name, str(value), given)) or {name: value}
    rule = next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name)), None)
    if rule is None or value is None:  # Axolotl's examples list many keys with no value
        return rule and {}
    # For a rule, loss_type is there if the script tunes on preferences.
    given = {key: item for key, item in given.items() if key != "loss_type"}
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    found = rule(text, given | dict.fromkeys({"loss_type"} & {*flags}))
    return found if isinstance(found, str) or found.keys() <= {*flags} else None


def _other_meaning(name: str, text: str, given: Settings) -> str | None:
    """Where one of our own names has a value that only they would give it."""
    if name == "model_type" and re.search("^Auto|ForCausalLM$", text):
        return "remove it. Here it names an architecture to train from scratch, such as llama."
    if name == "template" and not (text in TEMPLATES or re.search(r"[/.]", text) or Path(text).exists()):
        choices = ", ".join(TEMPLATES)
        return f"remove it to use the model's own. It takes {choices}, a .jinja file, or a model to borrow from."
    if name == "optim" and text.startswith("paged_"):
        return "nothing is paged. Use adamw, or adamw_8bit."
    validates = name == "eval_strategy" and text in ("steps", "epoch") and "dataset_name" in given
    if validates and not given.keys() & {"split", "validation_file"}:
        return (
            "TRL validates on the test split, which here is scored only at the end. Add --split, such as 95,5; "
            "or if the data set has a validation split, give it as --data."
        )
    if name == "save_strategy" and text in ("no", "best"):
        return "remove it. The last step is always saved; see --save_total_limit and --metric_for_best_model."
    from_axolotl = name == "micro_batch_size" and "base_model" in given
    if from_axolotl and not given.keys() & {"gradient_accumulation_steps", "global_batch_size"}:
        return _batch(text, given)
    return None


def usual_value(name: str, value: object) -> object:
    """Our spelling of a value that is ordinary there."""
    if name == "split" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if name == "lr_scheduler_kwargs" and isinstance(value, dict):  # a YAML file's numbers are still text
        return re.sub(
            r'"(-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)"', lambda number: str(float(number[1])), json.dumps(value)
        )
    if name == "report_to" and value in ("none", ["none"]):
        return []
    if name == "optim":
        same = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_bnb_8bit": "adamw_8bit"}
        return same.get(str(value), value)
    return value
