"""Configs and flags as other trainers write them."""

import re

import pytest
import yaml

import cli
import generate
import optimization
import peers
import train
import train_dpo

BASE = {"model": "m", "data": "d", "output_dir": "o"}


def parse(tmp_path, config, *flags, cls=train.Args):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return cli.parse(cls, ["--config", tmp_path / "c.yaml", *flags])


def problems(tmp_path, config, *flags, cls=train.Args):
    with pytest.raises(cli.UserError) as caught:
        parse(tmp_path, config, *flags, cls=cls)
    return str(caught.value).replace(f"{tmp_path / 'c.yaml'}: ", "")


# The keys of each tool's stock LoRA example; those that the one report must name; and what it says to add.
TRL = {"model_name_or_path": "m", "dataset_name": "a/b", "learning_rate": 2e-4, "num_train_epochs": 1, "packing": True}
TRL |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "gradient_checkpointing": True}
TRL |= {"eos_token": "<|im_end|>", "eval_strategy": "steps", "eval_steps": 100, "use_peft": True, "lora_r": 32}
TRL |= {"lora_alpha": 16, "output_dir": "o", "push_to_hub": True}
FACTORY = {"model_name_or_path": "m", "stage": "sft", "do_train": True, "finetuning_type": "lora", "lora_rank": 32}
FACTORY |= {"lora_target": "all", "dataset": "identity", "template": "llama3", "cutoff_len": 2048, "max_samples": 9}
FACTORY |= {"dataloader_num_workers": 4, "output_dir": "o", "plot_loss": True, "save_only_model": False, "bf16": True}
FACTORY |= {"report_to": "none", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}
FACTORY |= {"warmup_ratio": 0.1, "ddp_timeout": 99, "resume_from_checkpoint": None, "val_size": 0.1}
AXOLOTL = {"base_model": "m", "model_type": "LlamaForCausalLM", "load_in_8bit": True, "load_in_4bit": False}
AXOLOTL |= {"datasets": [{"path": "a/b", "type": "alpaca"}], "val_set_size": 0.05, "output_dir": "o", "adapter": "lora"}
AXOLOTL |= {"sequence_len": 4096, "sample_packing": True, "lora_model_dir": None, "lora_r": 32, "wandb_name": None}
AXOLOTL |= {"lora_target_linear": True, "lora_modules_to_save": ["lm_head"], "gradient_accumulation_steps": 8}
AXOLOTL |= {"micro_batch_size": 2, "num_epochs": 4, "optimizer": "adamw_bnb_8bit", "lr_scheduler": "cosine"}
AXOLOTL |= {"bf16": "auto", "tf32": False, "flash_attention": True, "evals_per_epoch": 4, "saves_per_epoch": 1}
AXOLOTL |= {"special_tokens": {"pad_token": "<pad>"}}
BATCH = "per_device_train_batch_size gradient_accumulation_steps"


@pytest.mark.parametrize(
    ("config", "named", "added"),
    [
        (TRL, f"{BATCH} eos_token eval_strategy push_to_hub", {"split": "95,5"}),
        (FACTORY, f"dataset template max_samples dataloader_num_workers {BATCH} ddp_timeout", {"data": "d"}),
        (
            AXOLOTL,
            "model_type load_in_8bit datasets gradient_accumulation_steps flash_attention special_tokens",
            {"data": "a/b"},
        ),
    ],
    ids=["TRL", "LLaMA-Factory", "Axolotl"],
)
def test_a_stock_lora_example_needs_one_round_of_edits(tmp_path, config, named, added):
    report = problems(tmp_path, config)
    assert re.findall(r"^- (\w+):", report, flags=re.MULTILINE) == named.split()
    assert report.startswith(f"{len(named.split())} problems") and "--global_batch_size 16" in report
    assert all(f"--{flag}" in report for flag in added)
    sized = ["--global_batch_size", 16]
    args = parse(tmp_path, {key: x for key, x in config.items() if key not in named.split()} | added, *sized)
    assert (args.model, args.use_lora, args.lora_rank) == ("m", True, 32)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"report_to": "none"}, {}),
        ({"optim": "adamw_torch", "max_steps": -1, "bf16": "auto", "lora_target_modules": None}, {}),
        ({"bf16": True, "fp16": False}, {"precision": "bf16"}),
        ({"bf16": False, "local_rank": None, "s2_attention": None}, {"precision": "fp32"}),
        ({"lr_scheduler_kwargs": {"power": ".5"}}, {"lr_scheduler_kwargs": '{"power": 0.5}'}),
        ({"lora_target": ["q", "v"], "tokens": ["<a>"]}, {"lora_target_modules": "q,v", "added_tokens": "<a>"}),
        ({"split": [98, 1, 1]}, {"split": "98,1,1"}),
        ({"val_set_size": 0.05}, {"split": "0.95,0.05"}),
        ({"lr_scheduler_kwargs": {"num_cycles": 2}}, {"lr_scheduler_kwargs": '{"num_cycles": 2.0}'}),
        ({"adapter": "qlora"}, {"use_lora": True, "load_in_4bit": True}),
        ({"evals_per_epoch": 4, "num_epochs": 2}, {"eval_steps": 0.125, "num_train_epochs": 2}),
        ({"saves_per_epoch": 1}, {"save_strategy": "epoch"}),
        ({"load_best_model_at_end": True}, {"metric_for_best_model": "loss"}),
        ({"train_on_inputs": True, "cutoff_len": 64}, {"train_on": "all", "max_seq_length": 64}),
    ],
    ids=str,
)
def test_their_spelling_gives_our_arguments(tmp_path, theirs, ours):
    assert parse(tmp_path, BASE | theirs) == train.Args(**BASE, **ours)


def test_their_names_work_as_flags_and_their_values_from_python(tmp_path):
    flags = ["--use-peft", "--lora_r=4", "--max_steps", -1, "--packing", "--data", "a", "--data_path", "b"]
    args = parse(tmp_path, BASE | {"lora_rank": 8}, *flags)
    assert (args.use_lora, args.lora_rank, args.data, args.needless) == (True, 4, ["a", "b"], ["packing"])
    usual = train.Args(**BASE, optim="adamw_torch", report_to="none", split=(9, 1), eval_steps=5.0)
    assert repr(usual) == repr(train.Args(**BASE, split="9,1", eval_steps=5))


def test_mistakes_of_every_kind_come_in_one_report(tmp_path):
    config = BASE | {"sequence_length": 9, "optim": "adam", "lora_dropout": 2, "seed": -1, "lora_r": 4, "lora_rank": 8}
    report = problems(tmp_path, config | {"packing": False}, "--lerning_rate", 1)
    wanted = ["mean sequence_len?", "mean adamw?", "both set --lora_rank", "always packed", "mean --learning_rate?"]
    assert report.startswith("7 problems") and all(part in report for part in [*wanted, "--seed", "--lora_dropout"])
    assert "Did you mean" not in problems(tmp_path, BASE | {"base_model_config": "m"})


@pytest.mark.parametrize(
    ("theirs", "said"),
    [
        ({"resume_from_checkpoint": "o/checkpoint-5", "overwrite_output_dir": True}, "deletes the checkpoints"),
        ({"lora_target_linear": True, "lora_target_modules": ["q"]}, "contradicts"),
        ({"load_best_model_at_end": False, "metric_for_best_model": "loss"}, "always ends with the best"),
        ({"per_device_train_batch_size": 4}, "--global_batch_size 4."),
        ({"base_model": "m", "micro_batch_size": 2}, "--global_batch_size 2."),
        ({"datasets": [{"path": "a/b", "name": "c"}]}, "--dataset_config_name"),
    ],
    ids=str,
)
def test_what_would_mean_something_else_here_is_said(tmp_path, theirs, said):
    assert said in problems(tmp_path, BASE | theirs)


@pytest.mark.slow
def test_a_name_means_what_it_means_to_this_script(tmp_path):
    dpo = BASE | {"stage": "dpo", "pref_beta": 0.2}
    assert parse(tmp_path, dpo, cls=train_dpo.Args).beta == 0.2
    assert "train_dpo.py" in problems(tmp_path, dpo)
    assert "--max_seq_length 1024" in problems(tmp_path, BASE | {"max_length": 512}, cls=train_dpo.Args)
    assert "unknown key cutoff_len" in problems(tmp_path, {"model": "m", "cutoff_len": 9}, cls=generate.Args)


def test_the_table_names_only_flags_that_exist():
    flags = {*train.Args.__dataclass_fields__, *train_dpo.Args.__dataclass_fields__, "push_to_hub", "hub_model_id"}
    said = [rule(text, {}) for rule in peers._RULES.values() for text in ("true", "false", "1", "0.5", "lora")]
    named = {name for x in said for name in (re.findall(r"--(\w+)", x) if isinstance(x, str) else x)}
    assert named | set(peers.ALIASES.values()) <= flags


def test_a_cosine_with_a_floor(tmp_path):
    floor = {"lr_scheduler_type": "cosine_with_min_lr", "warmup_steps": 0}
    schedule = optimization.schedule(parse(tmp_path, BASE | floor | {"lr_scheduler_kwargs": {"min_lr": 5e-6}}), 10)
    assert [schedule(step) for step in (1, 6, 11)] == pytest.approx([1, 0.625, 0.25])
    assert "needs its floor" in problems(tmp_path, BASE | floor)
