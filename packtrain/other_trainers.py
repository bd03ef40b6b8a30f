"""Reads settings as TRL, transformers' Trainer, LLaMA-Factory or Axolotl would, into our flags.

The tables of their names are in other_trainers_names.py. other_trainers_data.py reads their
descriptions of data sets, and other_trainers_methods.py their rewards and teachers.
"""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

from packtrain import other_trainers_data, other_trainers_methods
from packtrain.console import listed
from packtrain.other_trainers_data import as_list
from packtrain.other_trainers_methods import GKD_KEYS, REWARD_MODEL_KEYS, TEACHER_KEY
from packtrain.other_trainers_names import (
    ADAPTER_KEYS,
    ALIASES,
    BATCH_KEYS,
    CHOICES,
    FREEZE_VISION_KEYS,
    LENGTH_KEYS,
    ONLY_IF_OURS,
    REASONS,
    SHARED_FLAGS,
    VALIDATION_SIZE_KEYS,
    VALUE_ALIASES,
    WHY,
    Settings,
)

_Entry = TypeVar("_Entry")

TEMPLATES = ("auto", "alpaca", "chatml", "tulu", "none")  # the values of --template that are names
_PREFERENCE_LOSSES = ("sigmoid", "ipo", "simpo", "orpo", "kto")
# What a script trains shows in its flags, so a copy of it converts alike. The first match counts.
_METHOD_BY_FLAG = {
    "num_generations": "grpo",
    "simpo_gamma": "dpo",
    "problem_type": "rm",  # their name for training a reward model
    "eval_strategy": "sft",
}
_SCRIPTS = {"sft": "train", "rm": "train_classifier"}  # any other is named for its method
# TRL and LLaMA-Factory both build on transformers' Trainer.
_TRAINER_DEFAULTS = {"num_train_epochs": 3, "lr_scheduler_type": "linear", "warmup_steps": 0}


def detect(keys: Collection[str]) -> str | None:
    """The trainer that a config was written for, judged by its keys that are no flags of ours."""

    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, key) for key in keys)

    if has("base_model"):
        return "Axolotl"
    if has("stage|finetuning_type"):
        return "LLaMA-Factory"
    # The two below both have this key. On its own it says nothing, since it is also our spelling.
    if not has("model_name_or_path"):
        return None
    if has(f"{TEACHER_KEY}|reward_model_name_or_path"):
        return "TRL"
    if has("dataset|cutoff_len|lora_target|pref_.*|adapter_name_or_path|val_size"):
        return "LLaMA-Factory"
    if has(
        "dataset(s|_name|_text_field)|use_peft|lora_r|max_length|packing|per_device_.*|.*_only_loss"
    ):
        return "TRL"
    return None


def script_for(method: str) -> str:
    """The name that the script has, or would have, which trains this method."""
    return _SCRIPTS.get(method, f"train_{method}")


def is_theirs(settings: Settings, flags: Collection[str]) -> bool:
    """Whether a config has any key or value that only another trainer would write."""
    return any(
        key not in flags or _as_text(value) in VALUE_ALIASES.get(key, {})
        for key, value in settings.items()
    )


def flattened(settings: Settings) -> dict[str, object]:
    """A config in which the keys that Axolotl nests under `trl` are at the top."""
    flat = dict(settings)
    nested = flat.get("trl")
    if isinstance(nested, dict):
        del flat["trl"]
        flat |= nested
    return flat


def our_spelling(name: str, value: object) -> object:
    """Our spelling of a value that other trainers give the flag `name`, or else the value."""
    if name == "split" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if name == "chat_template_kwargs" and isinstance(value, dict):
        return json.dumps(value, default=str, ensure_ascii=False)  # YAML has dates
    if name == "lr_scheduler_kwargs" and isinstance(value, dict):
        quoted_number = r'"(-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)"'  # a file's numbers are still text
        return re.sub(quoted_number, lambda found: str(float(found[1])), json.dumps(value))
    return VALUE_ALIASES.get(name, {}).get(_as_text(value), value)


class Translator:
    """Reads each setting as its own trainer would, in the light of the other settings.

    `given` holds all settings, `flags` the names of the script's flags, and `trainer` the result
    of detect(). `is_theirs` says that the settings to translate were not written for packtrain,
    even if it is not known for which trainer.
    """

    def __init__(
        self, given: Settings, flags: Collection[str], trainer: str | None, is_theirs: bool = False
    ) -> None:
        self.flags = flags
        self.is_theirs = is_theirs
        self.keys = given.keys()  # as they were written, even those without a value
        self.given = {
            self._our_name(key): value for key, value in given.items() if value is not None
        }
        methods = [method for flag, method in _METHOD_BY_FLAG.items() if flag in flags]
        self.method = methods[0] if methods else None  # what this script trains
        self.trainer = trainer if self.method else None
        self.distills = "teacher" in flags  # such a script also takes the configs of "sft"
        adapters = [given[key] for key in ADAPTER_KEYS if given.get(key) and key not in flags]
        self.adapter = adapters[0] if adapters else None  # a trained adapter to start from
        self.lora = self._trains_lora(trainer)
        stage = self._text("stage").removeprefix("dpo")  # "dpo" leaves the loss to `loss_type`
        self.loss = self._text("rl") or stage or self._text("loss_type")

    def _our_name(self, key: str) -> str:
        return key if key in self.flags else ALIASES.get(key, key)

    def _text(self, name: str) -> str:
        """A setting as lower-case text, which is empty if it was not given."""
        return _as_text(self.given.get(name, ""))

    def _number(self, name: str, default: float = 0) -> float:
        """A setting as a number, or `default` if it was not given or is no number."""
        try:
            return float(self._text(name))
        except ValueError:
            return default

    def _has_any(self, *names: str) -> bool:
        return any(name in self.given for name in names)

    def _trains_lora(self, trainer: str | None) -> bool:
        if "use_lora" in self.given:
            return self._text("use_lora") in ("true", "1")
        tuning = self._text("finetuning_type") or self._text("adapter")
        if tuning:
            return tuning.endswith("lora")
        return trainer == "LLaMA-Factory"  # its default

    # ------------------------------------------------------------ the method

    def other_method(self) -> str | None:
        """The method that the settings ask for, if this script trains another."""
        if not self.method:
            return None
        asked = self._asked_method()
        if asked in _PREFERENCE_LOSSES:
            asked = "dpo"
        elif asked == "pt":  # LLaMA-Factory's pretraining
            asked = "sft"
        return asked if asked != self.method else None

    def _asked_method(self) -> str | None:
        """The method, in their words, that the settings ask for. By default it is the script's."""
        foreign = {name for name in self.given if name not in self.flags}
        if TEACHER_KEY in foreign:
            return self.method if self.distills else "distill"
        if "rl" in foreign:
            return self._text("rl")
        if "stage" in foreign:
            return self._text("stage")
        trains_head = (
            self._text("lora_task_type") == "seq_cls" or self._text("reward_model") == "true"
        )
        if trains_head or "center_rewards_coefficient" in foreign:
            return "rm"
        if foreign & {"num_generations", "reward_funcs", "environment_factory"}:
            return "grpo"
        if self._reward_models():
            return "grpo"
        if self.method == "sft" and foreign & {"beta", "desirable_weight", "loss_type"}:
            is_sft_loss = self.loss.endswith(("nll", "dft"))  # TRL's SFT has a `loss_type` too
            return "sft" if is_sft_loss else "dpo"
        return self.method

    def _reward_models(self) -> list[object]:
        """The models that are named as rewards. Axolotl's `reward_model` is a switch instead."""
        keys = [key for key in REWARD_MODEL_KEYS if key not in self.flags]
        return [self.given[key] for key in keys if self._text(key) not in ("", "true", "false")]

    # ------------------------------------------------------------ what a config leaves out

    def defaults(self) -> Settings:
        """The other trainer's own defaults, where they change what is trained."""
        defaults: dict[str, object] = {}
        if self.trainer == "Axolotl":
            defaults = {"max_seq_length": self._row_length(512), "overlong": "drop"}
        elif self.trainer == "LLaMA-Factory":
            defaults = self._llama_factory_defaults()
        elif self.trainer == "TRL":
            defaults = self._trl_defaults()
        if self.trainer in ("Axolotl", "TRL") and self.loss == "simpo":
            defaults["sft_weight"] = 1  # TRL's cpo_alpha
        if self.trainer and self._text("eval_strategy") == "steps":
            default_logging_steps = 10 if self.trainer == "TRL" else 500
            defaults["eval_steps"] = self._number("logging_steps", default_logging_steps)
        used = [name for name in defaults if name in self.flags and not self._is_ignored(name)]
        return {name: defaults[name] for name in used}

    def _llama_factory_defaults(self) -> dict[str, object]:
        defaults: dict[str, object] = {
            "learning_rate": 5e-5,
            "max_seq_length": self._row_length(2048),
            **_TRAINER_DEFAULTS,
        }
        if self.lora:  # otherwise it stays None, since False would merge an adapter in --model
            defaults["use_lora"] = True
        defaults["lora_rank"] = 8
        defaults["lora_alpha"] = 2 * self._number("lora_rank", 8)
        if self.adapter and self.loss not in ("simpo", "orpo"):
            # Its reference is the model with the adapter switched off.
            defaults["ref_model"] = self.given.get("model")
        return defaults

    def _trl_defaults(self) -> dict[str, object]:
        defaults: dict[str, object] = {"learning_rate": 1e-6, **_TRAINER_DEFAULTS}
        if self.method == "sft":
            defaults["learning_rate"] = 2e-5
            defaults["lora_dropout"] = 0.05
        elif self.method == "rm":
            defaults["learning_rate"] = 1e-4
        defaults["lora_target_modules"] = ["q_proj", "v_proj"]  # peft's, for Llama and its kin
        if self.method != "grpo" and "max_length" not in self.keys:
            defaults["max_seq_length"] = self._row_length(1024)
        if self._has_any("desirable_weight", "undesirable_weight"):
            defaults["loss_type"] = "kto"
        if self._has_any(*GKD_KEYS):
            defaults |= {"beta": 0.5, "max_completion_length": 128, "lora_dropout": 0}
        elif self._has_any(TEACHER_KEY):
            defaults["learning_rate"] = 1e-6
            defaults.pop("max_seq_length", None)  # its prompts are not cut
        return defaults

    def _is_ignored(self, key: str) -> bool:
        """Whether the other trainer itself ignores this key, given the other settings."""
        name = self._our_name(key)
        if name == "trainable_modules":  # under their names, these are trained only beside LoRA
            return key != name and not self.lora
        if not self.trainer:
            return False
        if name in ("max_new_tokens", "temperature") and self._number("lmbda", 1) == 0:
            return True  # GKD then samples nothing
        if name == "lora_dropout" and self.method == "dpo":
            return True
        if name == "lora_dropout" and (self.trainer, self.method) == ("TRL", "rm"):
            return True
        if re.fullmatch("lora_(rank|alpha|dropout|target_.*)|use_dora|use_rslora", name):
            return not self.lora or bool(self.adapter)
        if name == "num_train_epochs":
            return self._number("max_steps") > 0
        if name == "warmup_ratio" and self._number("warmup_steps"):
            return True
        if name in ("warmup_steps", "warmup_ratio"):
            return self._text("lr_scheduler_type") == "constant"
        if name in ("eval_steps", "eval_strategy", "evals_per_epoch"):
            return self._has_any("dataset", "datasets") and not self._has_validation_data()
        return False

    def _has_validation_data(self) -> bool:
        if any(self._number(key) for key in VALIDATION_SIZE_KEYS):
            return True
        return self._has_any("eval_dataset", "test_datasets", "split", "validation_file")

    # ------------------------------------------------------------ one setting

    def translate(self, key: str, value: object) -> Settings | None:
        """Our flags for one setting, perhaps with a sentence under WHY.

        The result is empty if the setting changes nothing here, and None if the key is unknown.
        """
        if value is None:
            return self._translate_null(key)
        if self._is_ignored(key):
            return {}
        name = self._our_name(key)
        translated = None
        if key not in self.flags or key in SHARED_FLAGS:
            translated = self._work_out(key, value)
        if translated is None:
            if name in self.flags:
                return {name: value}
            translated = _from_tables(name, value)
        if translated is None or not translated.keys() <= {*self.flags, WHY}:
            return None  # no one is known to have this key, or it is for another script
        return translated

    def why_not_followed(self, key: str, value: object) -> str | None:
        """The reason to leave out a setting that would delete or publish something here."""
        if not (self.is_theirs and key in self.flags and key in ONLY_IF_OURS):
            return None
        harmless_values, reason = ONLY_IF_OURS[key]
        return None if value is None or _as_text(value) in harmless_values else reason

    def _translate_null(self, key: str) -> Settings:
        """Our flags for a key without a value, of which Axolotl's examples list many."""
        if key == "max_length" and key not in self.flags and "overlong" in self.flags:
            # TRL then cuts nothing.
            longest = min(8192, self._max_positions())
            return {"overlong": "error", "max_seq_length": longest or None}
        name = self._our_name(key)
        if name == "use_lora":
            return {}  # its None means "not given", so another key or their default may set it
        return {name: None} if name in self.flags else {}

    def _work_out(self, key: str, value: object) -> Settings | None:
        """Translate a setting that takes more than a look-up. Returns None for any other."""
        name = self._our_name(key)
        text = _as_text(value)
        number = self._number(name, -1)
        match name:
            # The method and the loss
            case "rl" | "stage" if self.method:
                return {"loss_type": text} if text in _PREFERENCE_LOSSES else {}
            case "loss_type" if self.method == "sft" and text.endswith("nll"):
                return {}
            case "loss_type" if isinstance(value, list):
                return self._weighted_losses(value)
            case "loss_weights" if isinstance(value, list):
                return self._weighted_losses(as_list(self.given.get("loss_type", "sigmoid")))
            case "reward_funcs" if self._names_their_rewards() or self._reward_models():
                return self._rewards(value)
            case "reward_model" if text in ("true", "false") and self.method:
                return {}
            case _ if name in REWARD_MODEL_KEYS:
                rewards = self._rewards(self.given.get("reward_funcs"))
                return {"reward_funcs": rewards["reward_funcs"]}
            case "lora_task_type" | "num_labels" if self.method == "rm" and text in (
                "seq_cls",
                "1",
            ):
                return {}
            case "num_iterations" if self.trainer and number > 1:
                why = "a step is all these updates, so divide --max_steps and the like by them."
                return {name: value, WHY: why}

            # Distillation
            case "teacher_model_name_or_path":
                return other_trainers_methods.teacher(value, self.given)
            case "lmbda":
                return other_trainers_methods.student_share(number)
            case "max_new_tokens" if self.distills:
                return {"max_completion_length": value}
            case "temperature" if self._has_any(*GKD_KEYS) and self.distills and number != 1:
                return {WHY: "no equivalent. GKD only samples at it; ours also changes the loss."}

            # The model
            case "model" | "adapter_name_or_path" | "lora_model_dir" if self.adapter:
                return {"model": self.adapter}  # an adapter knows its base
            case "model_type" if self.trainer == "Axolotl" or _is_class_name(value):
                # Theirs is a class, and ours is an architecture to train from scratch.
                return _no_equivalent(name)
            case _ if name in FREEZE_VISION_KEYS:
                return self._train_vision(name)
            case "freeze_language_model" if text == "true" and self.lora:
                return {WHY: "no equivalent. An adapter always covers the language model."}
            case "bf16" if text == "false" and self._text("fp16") == "true":
                return {}
            case "lora_target_modules" if key == "lora_target":
                return {} if text == "all" else {name: ",".join(map(str, as_list(value)))}
            case "lora_target_modules" if self._text("lora_target_linear") == "true":
                return {name: ["all-linear", *as_list(value)]}
            case "lora_dropout" if self.trainer and self.method == "grpo" and number > 0:
                why = "The loss needs the very probabilities that were sampled from."
                return {WHY: f"no equivalent. {why}"}

            # The data
            case "datasets" | "pretraining_dataset":
                return other_trainers_data.from_list(value, "data")
            case "test_datasets":
                return other_trainers_data.from_list(value, "validation_file")
            case "dataset" | "eval_dataset":
                flag = "data" if name == "dataset" else "validation_file"
                dataset_dir = self.given.get("dataset_dir", "data")
                return other_trainers_data.from_registry(value, dataset_dir, flag)
            case "dataset_dir":
                return {}
            case "dataset_train_split" if text != "train":
                return {"dataset_split": value}
            case "template" if not _is_our_template(value):
                return _no_equivalent(name)
            case "max_completion_length":
                why = "--max_target_length keeps the end token of a reply it cuts."
                return {"max_target_length": value, WHY: why}
            case _ if name in LENGTH_KEYS:
                return self._max_length(name, value)
            case _ if name in VALIDATION_SIZE_KEYS:
                return self._validation_size(name, value)

            # The optimization
            case "micro_batch_size" if "base_model" not in self.keys:
                return None  # it is our flag, and not Axolotl's
            case "micro_batch_size" if "global_batch_size" in self.given:
                return None
            case _ if name in BATCH_KEYS:
                return self._batch_size(name)
            case "warmup_ratio":
                if number < 1:
                    return {"warmup_steps": value}
                return {WHY: "use --warmup_steps, with a count."}
            case "cosine_min_lr_ratio" | "lr_scheduler_type":
                return self._cosine_with_floor()
            case "optim" if text.startswith("paged_adamw"):
                optimizer = "adamw_8bit" if "8bit" in text else "adamw"
                return {name: optimizer, WHY: "the same optimizer, but not paged."}

            # Evaluating and saving
            case "eval_strategy" if text in ("steps", "epoch") and "dataset_name" in self.keys:
                return self._trl_eval_strategy(text)
            case "evals_per_epoch":
                return self._interval("eval", number)
            case "saves_per_epoch":
                return self._interval("save", number)
            case "save_strategy" if str(value) in ("no", "best"):
                return _no_equivalent(name)
            case "load_best_model_at_end":
                return self._load_best_model(text == "true")
        return None

    def _names_their_rewards(self) -> bool:
        is_for_trl_or_its_kin = self.is_theirs and "model_name_or_path" in self.keys
        return bool(self.trainer) or is_for_trl_or_its_kin

    def _rewards(self, functions: object) -> Settings:
        """Our --reward_funcs. As in TRL, a model comes first, and so takes the first weight."""
        rewards = [*self._reward_models(), *listed(functions)]
        if self._names_their_rewards():
            return other_trainers_methods.reward_funcs(rewards)
        return {"reward_funcs": rewards}

    def _train_vision(self, name: str) -> Settings:
        """LLaMA-Factory freezes the tower and the projector unless it is told otherwise."""
        trains_tower, trains_projector = (self._text(key) == "false" for key in FREEZE_VISION_KEYS)
        if not trains_tower:
            return {"train_vision": "projector"} if trains_projector else {}
        if trains_projector or name != "freeze_vision_tower":
            return {"train_vision": "all"}
        return {"train_vision": "all", WHY: "--train_vision all trains the projector too."}

    def _weighted_losses(self, losses: list[object]) -> Settings:
        """TRL sums a list of losses. We have one loss at weight 1, and a weight for the NLL."""
        weights = as_list(self.given.get("loss_weights", [1] * len(losses)))
        weight_of = dict(zip(losses, weights, strict=False))
        nll = {"sft_weight": weight_of.pop("sft")} if "sft" in weight_of else {}
        if len(weight_of) == 1:
            loss, weight = weight_of.popitem()
            if _as_text(weight) in ("1", "1.0"):
                return {"loss_type": loss, **nll}
        return {WHY: "no equivalent. There is one --loss_type, to which --sft_weight adds the NLL."}

    def _max_length(self, name: str, value: object) -> Settings:
        length = self._number(name)
        if self.method == "dpo" and length > 0:
            return {"max_seq_length": self._row_length(int(length))}
        return {"max_seq_length": value}

    def _row_length(self, length: int) -> int:
        """Our row length for their limit. That is for each side of a pair, and a row holds both."""
        if self.method == "dpo" and self.loss != "kto":
            length *= 2
        return min(length, self._max_positions() or length)

    def _max_positions(self) -> int:
        """The most tokens that the model takes, or 0 if its config is not at hand."""
        try:
            config = json.loads(Path(str(self.given.get("model")), "config.json").read_bytes())
        except (OSError, ValueError):
            return 0
        text_config = config.get("text_config", config)
        return text_config.get("max_position_embeddings") or config.get("n_positions", 0)

    def _validation_size(self, name: str, value: object) -> Settings:
        """Their size of the validation split is a share if below 1, and otherwise a count."""
        size = self._number(name, -1)
        if size == 0:
            return {}
        if 0 < size < 1:
            return {"split": f"{1 - size:g},{size:g}"}
        why = "--split takes shares, so at most 5% is held."
        return {"split": "95,5", "max_eval_samples": value, WHY: why}

    def _batch_size(self, name: str) -> Settings:
        """Our --global_batch_size, from their micro-batch size and their accumulation steps."""
        default_size = 1 if "base_model" in self.keys else 8  # Axolotl's, or the Trainer's
        micro_batch_size = self._number("micro_batch_size", default_size)
        micro_batch_size = self._number("per_device_train_batch_size", micro_batch_size)
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        size = micro_batch_size * self._number("gradient_accumulation_steps", 1) * world_size
        if self.method == "grpo":
            size = max(1, size // self._number("num_generations", 8))

        translated = {"global_batch_size": self.given.get("global_batch_size", size)}
        first_key = next(key for key in BATCH_KEYS if key in self.given)
        if name == first_key:  # one sentence does for all three keys
            translated[WHY] = (
                f"with a world size of {world_size}, a step is --global_batch_size {size:g}. "
                + self._what_a_batch_counts()
            )
        return translated

    def _what_a_batch_counts(self) -> str:
        if self.method == "grpo":
            return "It counts prompts, not completions."
        if self.method == "rm":
            return "It counts pairs, as there."
        if self._has_any(TEACHER_KEY) and self._number("lmbda", 1) > 0:
            return "It counts prompts, as there."
        packing_keys = ("packing", "sample_packing", "neat_packing")
        if any(self._text(key) == "true" for key in packing_keys) or self.loss == "pt":
            return "It counts rows, as that packed run did."
        return (
            "But it counts rows, each packed with many examples. For the same examples in a step, "
            "multiply it by the mean example's tokens / --max_seq_length; --dry_run prints the "
            "examples in a step."
        )

    def _cosine_with_floor(self) -> Settings | None:
        floor = self._number("cosine_min_lr_ratio")
        if not floor or self._text("lr_scheduler_type") not in ("", "cosine"):
            return None
        return {
            "lr_scheduler_type": "cosine_with_min_lr",
            "lr_scheduler_kwargs": {"min_lr_rate": floor},
        }

    def _trl_eval_strategy(self, strategy: str) -> Settings | None:
        if self._has_any("split", "validation_file"):
            return None
        why = (
            "TRL validates on the test split, which here is scored at the end. "
            "So --split 95,5 is added."
        )
        return {"eval_strategy": strategy, "split": "95,5", WHY: why}

    def _interval(self, action: str, per_epoch: float) -> Settings:
        """Our flags to do `action`, which is "eval" or "save", so many times in an epoch."""
        if per_epoch == 1:
            return {f"{action}_strategy": "epoch"}
        per_run = per_epoch * self._number("num_train_epochs", 1)
        if per_run > 1 and self._number("max_steps") <= 0:
            return {f"{action}_steps": 1 / per_run}
        return {WHY: f"use --{action}_steps, a count or a share of the run."}

    def _load_best_model(self, is_wanted: bool) -> Settings:
        metric = self.given.get("metric_for_best_model")
        if is_wanted:
            return {"metric_for_best_model": metric or "loss"}
        if metric:
            return {WHY: "no equivalent. --metric_for_best_model always ends with the best."}
        return {}


def _is_class_name(value: object) -> bool:
    return bool(re.search("^Auto|For[A-Z]", str(value)))


def _is_our_template(value: object) -> bool:
    """Whether this is one of our templates, a file or a model, and not LLaMA-Factory's name."""
    if value in (*TEMPLATES, "chat"):
        return True
    return bool(re.search("[/.]", str(value))) or os.path.exists(str(value))


def _from_tables(name: str, value: object) -> Settings | None:
    """Our flags for a setting according to CHOICES, or else the reason that there are none."""
    choices = _look_up(CHOICES, name)
    if not choices:
        return _no_equivalent(name)
    text = _as_text(value)
    if text in choices:
        return choices[text]
    return _no_equivalent(name) or {WHY: f"it takes {', '.join(choices)}."}


def _no_equivalent(name: str) -> Settings | None:
    """The reason that a setting has no equivalent, if one is known."""
    reason = _look_up(REASONS, name)
    return {WHY: f"no equivalent. {reason}"} if reason else None


def _look_up(table: Mapping[str, _Entry], name: str) -> _Entry | None:
    """The first entry whose key, a regular expression, matches the name."""
    for pattern, entry in table.items():
        if re.fullmatch(pattern, name):
            return entry
    return None


def _as_text(value: object) -> str:
    """A value in lower case, with YAML's yes and no as true and false."""
    text = str(value).lower()
    return {"yes": "true", "no": "false"}.get(text, text)
