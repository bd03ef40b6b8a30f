"""What TRL, transformers' Trainer, LLaMA-Factory and Axolotl call their options, as tables.

other_trainers.py looks settings up here, and works out those that take more than a look-up.
"""

from collections.abc import Mapping

Settings = Mapping[str, object]

# A setting is translated to a mapping of our flags. Under this key the mapping may also hold a
# sentence on how those flags differ from the setting, or on why there are none.
WHY = "#"

# Their name, and ours for the same option.
ALIASES = {
    "model_name_or_path": "model",
    "base_model": "model",
    "revision_of_model": "model_revision",
    "tokenizer_config": "tokenizer_name",
    "tokens": "added_tokens",
    "hf_hub_token": "token",
    "hub_token": "token",
    "data_path": "data",
    "dataset_name": "data",
    "dataset_config": "dataset_config_name",
    "dataset_streaming": "streaming",
    "dataset_text_field": "text_column",
    "chat_template_path": "template",
    "default_system": "system_prompt",
    "default_system_message": "system_prompt",
    "dataset_num_proc": "preprocessing_num_workers",
    "dataset_processes": "preprocessing_num_workers",
    "excess_length_strategy": "overlong",
    "max_samples": "max_train_samples",
    "image_max_pixels": "max_pixels",
    "media_dir": "image_folder",
    "num_epochs": "num_train_epochs",
    "optimizer": "optim",
    "lr_scheduler": "lr_scheduler_type",
    "evaluation_strategy": "eval_strategy",
    "torch_compile": "compile",
    "activation_checkpointing": "gradient_checkpointing",
    "enable_liger_kernel": "use_liger_kernel",
    "use_peft": "use_lora",
    "lora_r": "lora_rank",
    "lora_target": "lora_target_modules",
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
    "lora_modules_to_save": "trainable_modules",
    "modules_to_save": "trainable_modules",
    "additional_target": "trainable_modules",
    "pref_loss": "loss_type",
    "dpo_loss_type": "loss_type",
    "pref_beta": "beta",
    "rl_beta": "beta",
    "orpo_alpha": "beta",
    "ref_model_name_or_path": "ref_model",
    "pref_ftx": "sft_weight",
    "rpo_alpha": "sft_weight",
    "cpo_alpha": "sft_weight",
    "dpo_label_smoothing": "label_smoothing",
    "kto_desirable_weight": "desirable_weight",
    "kto_chosen_weight": "desirable_weight",
    "kto_undesirable_weight": "undesirable_weight",
    "kto_rejected_weight": "undesirable_weight",
    "tools": "tool_funcs",
}

# In the next two tables, a key is a regular expression for their names, and the first match counts.

# Our flags for each value of a setting. No flags means that the value changes nothing here.
CHOICES: dict[str, Mapping[str, Settings]] = {
    "finetuning_type|adapter": {
        "lora": {"use_lora": True},
        "qlora": {"use_lora": True, "load_in_4bit": True},
        "full": {"use_lora": False},
    },
    "freeze_language_model": {"true": {"freeze_model": True}, "false": {}},
    "quantization_bit": {"4": {"load_in_4bit": True}},
    "chat_template": {
        "tokenizer_default": {},
        "chatml": {"template": "chatml"},
        "alpaca": {"template": "alpaca"},
    },
    "enable_thinking": {
        "true": {"chat_template_kwargs": '{"enable_thinking": true}'},
        "false": {"chat_template_kwargs": '{"enable_thinking": false}'},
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
    "top_k": {"0": {}},
    "sync_ref_model|seq_kd|use_uld_loss": {"false": {}},
    "teacher_model_revision": {"main": {}},
    "(sample_|neat_|eval_|eval_sample_)?packing|padding_free": {"true": {}},
    "do_train|plot_loss|save_safetensors": {"true": {}},
    "packing_strategy|pad_to_.*|group_by_length": {"false": {}},
    "load_in_8bit|tf32|pure_bf16|push_to_hub|use_vllm|strict": {"false": {}},
}

# Why a setting, or a value of it that CHOICES lacks, has no equivalent.
REASONS = {
    "finetuning_type|adapter|loraplus_.*|pissa_.*": (
        "Only LoRA is built; see also --trainable_modules."
    ),
    "lora_task_type|(tokenizer|processor|model)_type|use_fast_tokenizer": (
        "It follows from --model."
    ),
    "load_in_8bit|.*quantization.*|bnb_.*|use_bnb_.*": (
        "There is only --load_in_4bit: NF4, with double quantization."
    ),
    "neftune_noise_alpha|label_smoothing.*": (
        "It is not built; docs/forking.md shows how to change the loss."
    ),
    "(chat_)?template(_jinja)?": (
        "The model's own is used. --template takes chat, chatml, a .jinja file or a model."
    ),
    "assistant_only_loss": "Only replies are supervised; --train_on all adds the prompts.",
    "max_prompt_len(gth)?": "--max_source_length counts a prompt's own text, without the template.",
    "dataset_test_split": "Use --validation_file, or --split such as 95,5.",
    ".*packing.*|padding_free|pad_to_.*|group_by_length": (
        "Examples are always packed, which changes no result."
    ),
    "(eos|pad)_token|(special|eot)_tokens|resize_vocab": (
        "Nothing is padded, and the end token is the template's."
    ),
    "dataset_prepared_path|tokenized_path|overwrite_cache": (
        "Packed data is cached by its content, in --cache_dir."
    ),
    "image_(min_pixels|size|resize_algorithm|do_pan_and_scan)|crop_to_patches": (
        "The model's processor resizes images, within --max_pixels."
    ),
    "(video|audio)_.*|use_audio_in_video": "Video and audio are not read.",
    "data_seed": "--seed orders the rows, and --split_seed makes the split.",
    "(per_device_)?eval_batch_size|auto_find_batch_size": (
        "A micro-batch is fitted to the free memory."
    ),
    "tf32|pure_bf16|(torch_)?dtype": (
        "--precision sets the arithmetic, and --save_dtype the result's type."
    ),
    "flash_attn.*|attn_implementation|(flash|sdp|xformers|flex)_attention": (
        "--attention picks the fastest kernel."
    ),
    "lora_.*_kernel|use_unsloth|liger_.*|plugins": "On CUDA the layers and the loss are compiled.",
    "(gradient|activation)_checkpointing_kwargs": (
        "Whole layers are checkpointed, and never reentrantly."
    ),
    "deepspeed|fsdp.*|ddp_.*|local_rank": (
        "Under torchrun the model is sharded by FSDP2; see --sharding."
    ),
    "dataloader_.*|remove_unused_columns": "There is no data loader.",
    "use_vllm|vllm.*": "The model that is being trained does its own sampling.",
    "top_[pk]|min_p|repetition_penalty|generation_kwargs": (
        "The loss needs samples of the model's own distribution."
    ),
    "steps_per_generation|generation_batch_size": (
        "Each step samples its own --global_batch_size prompts."
    ),
    "sync_ref_model|ref_model_(mixup_alpha|sync_steps)": "The reference never changes.",
    "log_(completions.*|unique_prompts)|num_completions_to_print": (
        "Some are always written to completions.jsonl."
    ),
    "reward_model.*": "Give --reward_funcs a model or an adapter that has its trained head.",
    "rollout_func": "Write the loop on an OpenAI client, and give it as --agent FILE.py:FUNCTION.",
    "max_concurrent_rollouts": "--max_concurrent_episodes limits the episodes in each process.",
    "max_staleness|weight_sync_steps|rollout_worker_timeout": (
        "Each step's episodes are played by the weights that it trains."
    ),
    "teacher_model_(revision|init_kwargs)": (
        "--teacher takes a Hub name or a folder, and is held in --precision or in 4 bits."
    ),
    "seq_kd|use_uld_loss|uld_.*|teacher_tokenizer_.*": (
        "Have the teacher write the replies with generate.py, and train on its output."
    ),
    "do_(train|eval|predict)": (
        "Any validation and test split is scored; --eval_only does only that."
    ),
    "strict": "A key that is unknown is always an error.",
    "greater_is_better": "Each metric's direction is known.",
    "resume_from_checkpoint|auto_resume_from_checkpoints": "The same command again resumes.",
    "save_(strategy|safetensors)": (
        "The last step is always saved, as safetensors; see --save_total_limit."
    ),
    "loss_watchdog_.*": "Five steps in a row that are not finite stop a run.",
    "logging_(strategy|first_step|dir)|plot_loss": (
        "The log and loss.png are in --output_dir; see --logging_steps."
    ),
    "wandb_.*|run_name|project": (
        "Use --report_to wandb, and its variables, such as WANDB_PROJECT or WANDB_NAME."
    ),
    "push_to_hub|hub_.*": "Afterwards, run export.py --push_to_hub --hub_model_id NAME.",
}

# Their names for five things that take more than a look-up.
LENGTH_KEYS = ("max_length", "cutoff_len", "sequence_len")
ADAPTER_KEYS = ("adapter_name_or_path", "lora_model_dir")
VALIDATION_SIZE_KEYS = ("val_size", "val_set_size", "test_split_size")
FREEZE_VISION_KEYS = ("freeze_vision_tower", "freeze_multi_modal_projector")
BATCH_KEYS = ("gradient_accumulation_steps", "per_device_train_batch_size", "micro_batch_size")

# Flags of ours that another trainer also has, with another meaning or other values. Any other flag,
# such as a fork's, is taken as it is given.
SHARED_FLAGS = (
    "model_type",
    "template",
    "loss_type",
    "lora_target_modules",
    "reward_funcs",
    "micro_batch_size",
    "optim",
    "lr_scheduler_type",
    "eval_strategy",
    "save_strategy",
    "temperature",
    "lora_dropout",
    "num_iterations",
)

# Flags that delete or publish, which only a config of our own may set. Each has the values that do
# neither, and what the key means to the others. Their `save_total_limit` means what ours does.
_OFF = ("false", "0")
ONLY_IF_OURS = {
    "overwrite_output_dir": (
        _OFF,
        "There it only turns off resuming. To delete the run, give --overwrite_output_dir.",
    ),
    "save_only_model": (
        _OFF,
        "There it only makes checkpoints smaller. To delete them at the end, give "
        "--save_only_model.",
    ),
    "push_to_hub": (_OFF, "It was meant for another run. To upload, give --push_to_hub."),
    "hub_private_repo": (
        ("true", "1"),
        "It was meant for another run. To publish, give --hub_private_repo false.",
    ),
}

# For some of our flags: their spelling of a value, and ours.
VALUE_ALIASES: dict[str, Settings] = {
    "report_to": {"none": [], "['none']": []},
    "optim": {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_bnb_8bit": "adamw_8bit"},
    "overlong": {"raise": "error"},
    "scale_rewards": {"true": "group", "false": "none"},
}

# Besides our flags, these are offered in place of a mistyped key.
KNOWN_KEYS = [
    *ALIASES,
    *LENGTH_KEYS,
    *ADAPTER_KEYS,
    *VALIDATION_SIZE_KEYS,
    *FREEZE_VISION_KEYS,
    *BATCH_KEYS,
    *"|".join(CHOICES).split("|"),
    "datasets",
    "warmup_ratio",
]
