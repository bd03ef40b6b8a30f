"""What TRL, transformers' Trainer, LLaMA-Factory and Axolotl call their options, and what each is here."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

Settings = Mapping[str, object]
_Entry = TypeVar("_Entry")
# Among the flags that a setting becomes: a sentence on how they differ from it, or on why there are
# none.
WHY = "#"
TEMPLATES = ("auto", "alpaca", "chatml", "tulu", "none")
_PAIR_LOSSES = ("dpo", "sigmoid", "ipo", "simpo", "orpo", "kto")


def _by_name(**names: str) -> dict[str, str]:
    return {theirs: ours for ours, words in names.items() for theirs in words.split()}


ALIASES = _by_name(
    model="model_name_or_path base_model", model_revision="revision_of_model", tokenizer_name="tokenizer_config",
    added_tokens="tokens", token="hf_hub_token hub_token", data="data_path dataset_name",
    dataset_config_name="dataset_config", streaming="dataset_streaming", text_column="dataset_text_field",
    template="chat_template_path", preprocessing_num_workers="dataset_num_proc dataset_processes",
    overlong="excess_length_strategy", max_train_samples="max_samples", num_train_epochs="num_epochs",
    optim="optimizer", lr_scheduler_type="lr_scheduler", eval_strategy="evaluation_strategy", compile="torch_compile",
    gradient_checkpointing="activation_checkpointing", use_liger_kernel="enable_liger_kernel",
    use_lora="use_peft", lora_rank="lora_r", lora_target_modules="lora_target", use_dora="peft_use_dora",
    use_rslora="peft_use_rslora", trainable_modules="lora_modules_to_save modules_to_save additional_target",
    loss_type="pref_loss dpo_loss_type", beta="pref_beta rl_beta orpo_alpha", ref_model="ref_model_name_or_path",
    sft_weight="pref_ftx rpo_alpha cpo_alpha", label_smoothing="dpo_label_smoothing",
    desirable_weight="kto_desirable_weight kto_chosen_weight",
    undesirable_weight="kto_undesirable_weight kto_rejected_weight",
)  # fmt: skip
# The keys that describe one data set, in Axolotl's and TRL's `datasets` and in LLaMA-Factory's dataset_info.json.
_DATA_KEYS = _by_name(
    dataset_config_name="name subset", dataset_split="split", dataset_revision="revision",
    max_train_samples="num_samples", text_column="field", messages_column="field_messages messages",
    prompt_column="field_instruction field_prompt prompt field_input query", system_column="field_system system",
    response_column="field_output field_completion field_chosen response chosen",
    rejected_column="field_rejected rejected",
)  # fmt: skip
_USUAL = "instruction|input|output|system|conversations|messages|text|chosen|rejected"  # of columns
# As key=value.
_IMPLIED = r"(system|chosen|rejected|tools|history|kto_tag)=\1|(kto_tag|label)=label|split=train"

# In the next two tables a key is a pattern for their names. First: our flags for each of a setting's values.
_LORA = {"use_lora": True}
_CHOICES: dict[str, Mapping[str, Settings]] = {
    "finetuning_type|adapter": {
        "lora": _LORA,
        "qlora": _LORA | {"load_in_4bit": True},
        "full": {"use_lora": False},
    },
    "quantization_bit": {"4": {"load_in_4bit": True}},
    "chat_template": {
        "tokenizer_default": {},
        "chatml": {"template": "chatml"},
        "alpaca": {"template": "alpaca"},
    },
    "train_on_prompt|train_on_inputs": {"true": {"train_on": "all"}, "false": {}},
    "mask_history": {"true": {"train_on": "last"}, "false": {}},
    "assistant_only_loss": {"true": {"train_on": "replies"}},
    "completion_only_loss": {"true": {"train_on": "replies"}, "false": {"train_on": "all"}},
    "bf16": {"true": {"precision": "bf16"}, "false": {"precision": "fp32"}, "auto": {}},
    "fp16": {"true": {"precision": "fp16"}, "false": {}},
    "(disable|no)_gradient_checkpointing": {"true": {"gradient_checkpointing": False}, "false": {}},
    "use_tensorboard": {"true": {"report_to": "tensorboard"}, "false": {}},
    "dataset_train_split": {"train": {}},
    "lora_target_linear": {"true": {}, "false": {}},
    "top_p|repetition_penalty|top_entropy_quantile": {"1": {}, "1.0": {}},
    "log_completions|disable_dropout|shuffle_dataset|use_bias_correction_kl": {"true": {}},
    "sync_ref_model": {"false": {}},
    "(sample_|neat_|eval_|eval_sample_)?packing|padding_free|do_train|plot_loss|save_safetensors": {
        "true": {}
    },
    "packing_strategy|pad_to_.*|group_by_length|load_in_8bit|tf32|pure_bf16|push_to_hub|use_vllm|strict": {
        "false": {}
    },
}
# Then: why a setting, or any other value of it, has no equivalent.
_REASONS = {
    "finetuning_type|adapter|loraplus_.*|pissa_.*": "Only LoRA is built; see also --trainable_modules.",
    "lora_task_type|(tokenizer|processor|model)_type|use_fast_tokenizer": "It follows from --model.",
    "load_in_8bit|.*quantization.*|bnb_.*|use_bnb_.*": "There is only --load_in_4bit: NF4, with double quantization.",
    "neftune_noise_alpha|label_smoothing.*": "It is not built; docs/forking.md shows how to change the loss.",
    "(chat_)?template(_jinja)?": "The model's own is used. --template takes chat, chatml, a .jinja file or a model.",
    "assistant_only_loss": "Only replies are supervised; --train_on all adds the prompts.",
    "max_prompt_len(gth)?": "--max_source_length counts a prompt's own text, without the template.",
    "dataset_test_split": "Use --validation_file, or --split such as 95,5.",
    ".*packing.*|padding_free|pad_to_.*|group_by_length": "Examples are always packed, which changes no result.",
    "(eos|pad)_token|(special|eot)_tokens|resize_vocab": "Nothing is padded, and the end token is the template's.",
    "dataset_prepared_path|tokenized_path|overwrite_cache": "Packed data is cached by its content, in --cache_dir.",
    "data_seed": "--seed orders the rows, and --split_seed makes the split.",
    "(per_device_)?eval_batch_size|auto_find_batch_size": "A micro-batch is fitted to the free memory.",
    "tf32|pure_bf16|(torch_)?dtype": "--precision sets the arithmetic, and --save_dtype the result's type.",
    "flash_attn.*|attn_implementation|(flash|sdp|xformers|flex)_attention": "--attention picks the fastest kernel.",
    "lora_.*_kernel|use_unsloth|liger_.*|plugins": "On CUDA the layers and the loss are compiled.",
    "(gradient|activation)_checkpointing_kwargs": "Whole layers are checkpointed, and never reentrantly.",
    "deepspeed|fsdp.*|ddp_.*|local_rank": "Under torchrun the model is sharded by FSDP2; see --sharding.",
    "dataloader_.*|remove_unused_columns": "There is no data loader.",
    "use_vllm|vllm.*": "The model that is being trained does its own sampling.",
    "top_[pk]|min_p|repetition_penalty|generation_kwargs": "The loss needs samples of the model's own distribution.",
    "steps_per_generation|generation_batch_size": "Each step samples its own --global_batch_size prompts.",
    "sync_ref_model|ref_model_(mixup_alpha|sync_steps)": "The reference never changes.",
    "log_(completions.*|unique_prompts)|num_completions_to_print": "Some are always written to completions.jsonl.",
    "reward_model.*": "Call it in a function, and give that as --reward_funcs FILE.py:FUNCTION.",
    "do_(train|eval|predict)": "Any validation and test split is scored; --eval_only does only that.",
    "strict": "A key that is unknown is always an error.",
    "greater_is_better": "Each metric's direction is known.",
    "resume_from_checkpoint|auto_resume_from_checkpoints": "The same command again resumes.",
    "save_(strategy|safetensors)": "The last step is always saved, as safetensors; see --save_total_limit.",
    "loss_watchdog_.*": "Five steps in a row that are not finite stop a run.",
    "logging_(strategy|first_step|dir)|plot_loss": "The log and loss.png are in --output_dir; see --logging_steps.",
    "wandb_.*|run_name|project": "Use --report_to wandb, and its variables, such as WANDB_PROJECT or WANDB_NAME.",
    "push_to_hub|hub_.*": "Afterwards, run export.py --push_to_hub --hub_model_id NAME.",
}
_LENGTHS = ("max_length", "cutoff_len", "sequence_len")
_ADAPTERS = ("adapter_name_or_path", "lora_model_dir")
_SHARES = ("val_size", "val_set_size", "test_split_size")
_BATCH = ("gradient_accumulation_steps", "per_device_train_batch_size", "micro_batch_size")
# Flags of ours that a peer also has, with another meaning or values. Any other, such as a fork's, is taken as given.
_SHARED = (
    "model_type|template|loss_type|lora_target_modules|reward_funcs|micro_batch_size|optim|lr_scheduler_type|"
    "(eval|save)_strategy|overwrite_output_dir|lora_dropout|num_iterations"
)
NAMES = [
    *ALIASES,
    *_LENGTHS,
    *_ADAPTERS,
    *_SHARES,
    *_BATCH,
    *"|".join(_CHOICES).split("|"),
    "datasets",
    "warmup_ratio",
]


def author(keys: Collection[str]) -> str | None:
    """Whose config has these keys, none of which is a flag here. `model_name_or_path` alone is also our spelling."""
    marks = {"Axolotl": "base_model", "LLaMA-Factory": "stage|finetuning_type"}
    if "model_name_or_path" in keys:
        marks["LLaMA-Factory"] += (
            "|dataset|cutoff_len|lora_target|pref_.*|adapter_name_or_path|val_size"
        )
        marks["TRL"] = (
            "dataset(s|_name|_text_field)|use_peft|lora_r|max_length|packing|per_device_.*|.*_only_loss"
        )
    return next(
        (
            peer
            for peer, pattern in marks.items()
            if any(re.fullmatch(pattern, key) for key in keys)
        ),
        None,
    )


class Translator:
    """Reads each setting as its own trainer would, in the light of the others."""

    def __init__(self, given: Settings, flags: Collection[str], peer: str | None) -> None:
        self.flags, self.keys = flags, given.keys()
        self.given = {
            self._our_name(key): value for key, value in given.items() if value is not None
        }
        # What a script trains shows in its flags, so a copy of it converts alike.
        marks = {"num_generations": "grpo", "simpo_gamma": "dpo", "eval_strategy": "sft"}
        self.method = next((method for flag, method in marks.items() if flag in flags), None)
        self.peer = peer if self.method else None
        self.adapter = next(
            (given[key] for key in _ADAPTERS if given.get(key) and key not in flags), None
        )
        kind = (
            self._text("finetuning_type")
            or self._text("adapter")
            or "lora" * (peer == "LLaMA-Factory")
        )
        self.lora = (
            self._text("use_lora") in ("true", "1")
            if "use_lora" in self.given
            else kind.endswith("lora")
        )
        self.loss = (
            self._text("rl") or self._text("stage").removeprefix("dpo") or self._text("loss_type")
        )

    def _our_name(self, key: str) -> str:
        return key if key in self.flags else ALIASES.get(key, key)

    def _text(self, name: str) -> str:
        return _text(self.given.get(name, ""))

    def _number(self, name: str, default: float = 0) -> float:
        with contextlib.suppress(ValueError):
            return float(self._text(name))
        return default

    def other_method(self) -> str | None:
        """The method that the settings ask for, if this script trains another."""
        foreign = [name for name in self.given if name not in self.flags]
        asked = self.method
        if named := [name for name in ("rl", "stage") if name in foreign]:
            asked = self._text(named[0])
        elif {"num_generations", "reward_funcs"} & {*foreign}:
            asked = "grpo"
        elif self.method == "sft" and (
            {"beta", "desirable_weight"} & {*foreign} or "loss_type" in foreign
        ):
            # Those are losses of TRL's SFT.
            asked = "sft" if self.loss.endswith(("nll", "dft")) else "dpo"
        asked = "dpo" if asked in _PAIR_LOSSES else "sft" if asked == "pt" else asked
        return asked if self.method and asked != self.method else None

    def defaults(self) -> Settings:
        """The peer's own defaults, where they change what is trained."""
        trainer = {"num_train_epochs": 3, "lr_scheduler_type": "linear", "warmup_steps": 0}
        found: dict[str, object] = {}
        if self.peer == "Axolotl":
            found = {"max_seq_length": self._row(512), "overlong": "drop"}
        elif self.peer == "LLaMA-Factory":
            found = {"learning_rate": 5e-5, "max_seq_length": self._row(2048), **trainer}
            found |= {"use_lora": True} if self.lora else {}
            found |= {"lora_rank": 8, "lora_alpha": 2 * self._number("lora_rank", 8)}
            if self.adapter and self.loss not in ("simpo", "orpo"):
                # It scores with the adapter switched off.
                found["ref_model"] = self.given.get("model")
        elif self.peer == "TRL":
            found = {"learning_rate": 2e-5 if self.method == "sft" else 1e-6, **trainer}
            found |= {"lora_dropout": 0.05} if self.method == "sft" else {}
            # peft's choice for Llama and its kin
            found |= {"lora_target_modules": ["q_proj", "v_proj"]}
            found |= (
                {}
                if self.method == "grpo" or "max_length" in self.keys
                else {"max_seq_length": self._row(1024)}
            )
            found |= (
                {"loss_type": "kto"}
                if self.given.keys() & {"desirable_weight", "undesirable_weight"}
                else {}
            )
        if self.peer in ("Axolotl", "TRL") and self.loss == "simpo":
            found["sft_weight"] = 1  # TRL's cpo_alpha
        if self.peer and self._text("eval_strategy") == "steps":
            found["eval_steps"] = self._number("logging_steps", 10 if self.peer == "TRL" else 500)
        return {
            name: value
            for name, value in found.items()
            if name in self.flags and not self._is_idle(name)
        }

    def _is_idle(self, key: str) -> bool:
        """Whether the peer itself ignores this key, beside the others."""
        name = self._our_name(key)
        if name == "trainable_modules":
            return key != name and not self.lora
        unvalidated = not (
            any(map(self._number, _SHARES)) or self.given.keys() & {"eval_dataset", "test_datasets"}
        )
        unvalidated &= not self.given.keys() & {"split", "validation_file"}
        idle = {
            "lora_(rank|alpha|dropout|target_.*)|use_(do|rslo)ra": not self.lora or self.adapter,
            "lora_dropout": self.method == "dpo",
            "num_train_epochs": self._number("max_steps") > 0,
            "warmup_(steps|ratio)": self._text("lr_scheduler_type") == "constant",
            "warmup_ratio": self._number("warmup_steps"),
            "eval_(steps|strategy)|evals_per_epoch": unvalidated
            and self.given.keys() & {"dataset", "datasets"},
        }
        return bool(self.peer) and any(
            holds and re.fullmatch(pattern, name) for pattern, holds in idle.items()
        )

    def translate(self, key: str, value: object) -> Settings | None:
        """Our flags for a setting: none if it changes nothing here, and None if no one is known to have it."""
        name, text = self._our_name(key), _text(value)
        if (
            key == "max_length"
            and value is None
            and "overlong" in self.flags
            and key not in self.flags
        ):
            # TRL cuts nothing
            return {"overlong": "error", "max_seq_length": min(8192, self._positions()) or None}
        if value is None:  # Axolotl's examples list many keys with no value
            return {name: None} if name in self.flags else {}
        if self._is_idle(key):
            return {}
        why = _look_up(_REASONS, name)
        reason = {WHY: f"no equivalent. {why}"} if why else None
        found = (
            self._work_out(key, value, reason)
            if key not in self.flags or re.fullmatch(_SHARED, key)
            else None
        )
        if found is None and name in self.flags:
            return {name: value}
        if found is None:
            choices = _look_up(_CHOICES, name)
            found = (
                choices.get(text, reason or {WHY: f"it takes {', '.join(choices)}."})
                if choices
                else reason
            )
        return found if found is None or found.keys() <= {*self.flags, WHY} else None

    def _work_out(self, key: str, value: object, reason: Settings | None) -> Settings | None:
        """The settings that take more than a look-up."""
        name, text, given = self._our_name(key), _text(value), self.given
        number = self._number(name, -1)
        match name:
            case "rl" | "stage" if self.method:
                return {"loss_type": text} if text in _PAIR_LOSSES[1:] else {}
            case "loss_type" if self.method == "sft" and text.endswith("nll"):
                return {}
            case "loss_type" | "loss_weights" if isinstance(value, list):
                losses = _items(
                    given.get("loss_type", "sigmoid") if name == "loss_weights" else value
                )
                terms = dict(
                    zip(losses, _items(given.get("loss_weights", [1] * len(losses))), strict=False)
                )
                extra = {"sft_weight": terms.pop("sft")} if "sft" in terms else {}
                if list(map(_text, terms.values())) in (["1"], ["1.0"]):
                    return {"loss_type": next(iter(terms)), **extra}
                return {
                    WHY: "no equivalent. There is one --loss_type, to which --sft_weight adds the NLL."
                }
            case "model" | "adapter_name_or_path" | "lora_model_dir" if self.adapter:
                return {"model": self.adapter}  # an adapter knows its base
            case "model_type" if re.search("^Auto|For[A-Z]", str(value)) or self.peer == "Axolotl":
                return reason  # a class, where ours is an architecture to train from scratch
            case "template" if value not in (*TEMPLATES, "chat") and not re.search("[/.]", text):
                return None if os.path.exists(str(value)) else reason
            case "save_strategy" if str(value) in ("no", "best"):
                return reason
            case "lora_target_modules" if key == "lora_target":
                return {} if text == "all" else {name: ",".join(map(str, _items(value)))}
            case "lora_target_modules" if self._text("lora_target_linear") == "true":
                return {name: ["all-linear", *_items(value)]}
            case "datasets" | "test_datasets" | "pretraining_dataset":
                entries = [x if isinstance(x, dict) else {"path": x} for x in _items(value)]
                return _sources(entries, "validation_file" if name == "test_datasets" else "data")
            case "dataset" | "eval_dataset":
                return self._registered(value, "data" if name == "dataset" else "validation_file")
            case "dataset_dir":
                return {}
            case "dataset_train_split" if text != "train":
                return {"dataset_split": value}
            case "max_completion_length":
                return {
                    "max_target_length": value,
                    WHY: "--max_target_length keeps the end token of a reply it cuts.",
                }
            case _ if name in _LENGTHS:
                return {
                    "max_seq_length": self._row(int(number))
                    if self.method == "dpo" and number > 0
                    else value
                }
            case _ if name in _SHARES and 0 <= number < 1:
                return {"split": f"{1 - number:g},{number:g}"} if number else {}
            case _ if name in _SHARES:
                return {
                    "split": "95,5",
                    "max_eval_samples": value,
                    WHY: "--split takes shares, so at most 5% is held.",
                }
            case "eval_strategy" if text in ("steps", "epoch") and "dataset_name" in self.keys:
                why = "TRL validates on the test split, which here is scored at the end. So --split 95,5 is added."
                return (
                    None
                    if given.keys() & {"split", "validation_file"}
                    else {name: text, "split": "95,5", WHY: why}
                )
            case "micro_batch_size" if (
                "base_model" not in self.keys or "global_batch_size" in given
            ):
                return None
            case _ if name in _BATCH:
                return self._batch(name)
            case "evals_per_epoch" | "saves_per_epoch":
                times = number * self._number("num_train_epochs", 1)
                if number == 1 or (times > 1 and self._number("max_steps") <= 0):
                    return (
                        {f"{name[:4]}_strategy": "epoch"}
                        if number == 1
                        else {f"{name[:4]}_steps": 1 / times}
                    )
                return {WHY: f"use --{name[:4]}_steps, a count or a share of the run."}
            case "warmup_ratio":
                return (
                    {"warmup_steps": value}
                    if number < 1
                    else {WHY: "use --warmup_steps, with a count."}
                )
            case "cosine_min_lr_ratio" | "lr_scheduler_type" if floor := self._number(
                "cosine_min_lr_ratio"
            ):
                if self._text("lr_scheduler_type") in ("", "cosine"):
                    return {
                        "lr_scheduler_type": "cosine_with_min_lr",
                        "lr_scheduler_kwargs": {"min_lr_rate": floor},
                    }
            case "optim" if text.startswith("paged_adamw"):
                return {
                    name: "adamw_8bit" if "8bit" in text else "adamw",
                    WHY: "the same optimizer, but not paged.",
                }
            case "bf16" if text == "false" and self._text("fp16") == "true":
                return {}
            case "load_best_model_at_end":
                best = given.get("metric_for_best_model")
                if text == "true":
                    return {"metric_for_best_model": best or "loss"}
                return (
                    {WHY: "no equivalent. --metric_for_best_model always ends with the best."}
                    if best
                    else {}
                )
            case "overwrite_output_dir" if text == "true" and self._text(
                "resume_from_checkpoint"
            ) not in ("", "false"):
                return {WHY: "leave it out to resume: here it deletes the checkpoints."}
            case "lora_dropout" if self.peer and self.method == "grpo" and number > 0:
                return {
                    WHY: "no equivalent. The loss needs the very probabilities that were sampled from."
                }
            case "num_iterations" if self.peer and number > 1:
                return {
                    name: value,
                    WHY: "a step is all these updates, so divide --max_steps and the like by them.",
                }
            case "reward_funcs" if self.peer and re.search(
                r"'(trl\.rewards\.\w+|\w+_reward)'", text
            ):
                return {
                    name: value,
                    WHY: "import TRL's own rewards in a file, and name each as FILE.py:FUNCTION.",
                }
            case "reward_funcs" if self.peer and isinstance(value, list):
                paths = [re.fullmatch(r"([\w.]+)\.(\w+)", str(item)) or item for item in value]
                return {
                    name: [
                        f"{x[1].replace('.', '/')}.py:{x[2]}" if isinstance(x, re.Match) else x
                        for x in paths
                    ]
                }
        return None

    def _positions(self) -> int:
        """The most tokens that the model takes, or 0 if its config is not at hand."""
        with contextlib.suppress(OSError, ValueError):
            config = json.loads(Path(str(self.given.get("model")), "config.json").read_bytes())
            return config.get("text_config", config).get("max_position_embeddings") or config.get(
                "n_positions", 0
            )
        return 0

    def _row(self, length: int) -> int:
        """A row for their length, which limits each side of a pair, where a row holds both."""
        length *= 2 if self.method == "dpo" and self.loss != "kto" else 1
        return min(length, self._positions() or length)

    def _batch(self, name: str) -> Settings:
        each = self._number(
            _BATCH[1], self._number(_BATCH[2], 1 if "base_model" in self.keys else 8)
        )
        step = each * self._number(_BATCH[0], 1) * (world := int(os.environ.get("WORLD_SIZE", 1)))
        if self.method == "grpo":
            step, why = (
                max(1, step // self._number("num_generations", 8)),
                "It counts prompts, not completions.",
            )
        elif (
            any(self._text(f"{kind}packing") == "true" for kind in ("", "sample_", "neat_"))
            or self.loss == "pt"
        ):
            why = "It counts rows, as that packed run did."
        else:
            why = (
                "But it counts rows, each packed with many examples. For the same examples in a step, multiply it by "
                "the mean example's tokens / --max_seq_length; --dry_run prints the examples in a step."
            )
        why = f"with a world size of {world}, a step is --global_batch_size {step:g}. {why}"
        # One sentence does for all three keys.
        first = next(key for key in _BATCH if key in self.given)
        return {"global_batch_size": self.given.get("global_batch_size", step)} | (
            {WHY: why} if name == first else {}
        )

    def _registered(self, names: object, flag: str) -> Settings:
        """LLaMA-Factory's data sets, which are names in a dataset_info.json."""
        file = Path(str(self.given.get("dataset_dir", "data")), "dataset_info.json")
        wanted = re.findall(r"[^,\s]+", ",".join(map(str, _items(names))))
        try:
            info = (
                {x: {"path": x} for x in wanted}
                if file.parent.name == "ONLINE"
                else json.loads(file.read_bytes())
            )
            entries = [{"path": info[name].get("hf_hub_url"), **info[name]} for name in wanted]
            entries = [
                entry | {"path": entry["path"] or str(file.parent / entry["file_name"])}
                for entry in entries
            ]
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return {
                WHY: f"{file} does not give its files. Give them, or Hub data sets, as --{flag}."
            }
        return _sources(entries, flag)


def _sources(entries: list[dict[str, object]], flag: str) -> Settings:
    """Their descriptions of data sets. Our flags hold for all sources, so only what all agree on is kept."""
    paths, each, lost = list[object](), list[dict[str, object]](), set[str]()
    for entry in entries:
        nested = [part for key in ("type", "columns") if isinstance(part := entry.get(key), dict)]
        entry = {
            key: x for part in (entry, *nested) for key, x in part.items() if x and x not in nested
        }
        path, kind = entry.pop("path", None), str(entry.pop("type", "completion"))
        # Whose files can't be picked out here.
        is_on_hub = "/" in str(path) and not os.path.exists(str(path))
        paths += _items(path if is_on_hub else entry.pop("data_files", path))
        lost |= (
            set()
            if re.match("alpaca$|chat_template|completion|pretrain", kind)
            else {f"type {kind}"}
        )
        options: dict[str, object] = {"template": "alpaca"} if kind == "alpaca" else {}
        columns = [
            value for key, value in entry.items() if _DATA_KEYS.get(key, "").endswith("_column")
        ]
        usual = all(re.fullmatch(_USUAL, str(column)) for column in columns)
        for key, value in entry.items():
            name = (
                "text_column" if key == "prompt" and len(columns) == 1 else _DATA_KEYS.get(key, "")
            )
            if re.fullmatch(_IMPLIED, f"{key.removeprefix('field_')}={value}") or (
                usual and name.endswith("_column")
            ):
                continue
            if name == "prompt_column":
                options[name] = [
                    entry[key] for key in _DATA_KEYS if _DATA_KEYS[key] == name and key in entry
                ]
            elif name:
                options[name] = value
            elif not re.fullmatch("file_name|.*_hub_url|ds_type|formatting|ranking|tags", key):
                lost.add(key)
        each.append(options)
    shared = {
        name: x
        for options in each
        for name, x in options.items()
        if all(o.get(name) == x for o in each)
    }
    shared = shared if flag == "data" else {}
    lost |= {f"--{name}" for options in each for name in options.keys() - shared.keys()}
    why = f"converted without {', '.join(sorted(lost))}. Check how it is read with pack_data.py --show."
    return {flag: paths, **shared} | ({WHY: why} if lost else {})


def _look_up(table: Mapping[str, _Entry], name: str) -> _Entry | None:
    return next((entry for pattern, entry in table.items() if re.fullmatch(pattern, name)), None)


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _text(value: object) -> str:
    text = str(value).lower()
    return {"yes": "true", "no": "false"}.get(text, text)


def usual_value(name: str, value: object) -> object:
    """Our spelling of a value that is ordinary there."""
    if name == "split" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if name == "lr_scheduler_kwargs" and isinstance(value, dict):  # a file's numbers are still text
        return re.sub(
            r'"(-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)"', lambda x: str(float(x[1])), json.dumps(value)
        )
    same: dict[str, Settings] = {
        "report_to": {"none": [], "['none']": []},
        "optim": {
            "adamw_torch": "adamw",
            "adamw_torch_fused": "adamw",
            "adamw_bnb_8bit": "adamw_8bit",
        },
        "overlong": {"raise": "error"},
        "scale_rewards": {"true": "group", "false": "none"},
    }
    return same.get(name, {}).get(_text(value), value)
