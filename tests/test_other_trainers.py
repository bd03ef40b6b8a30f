"""Configs and flags as other trainers write them."""

import dataclasses
import json
import math
import re
from pathlib import Path

import jobs
import pytest
import yaml

from packtrain import (
    cli,
    console,
    export,
    generate,
    other_trainers,
    other_trainers_data,
    other_trainers_methods,
    other_trainers_names,
    train,
    train_classifier,
    train_distill,
    train_dpo,
    train_grpo,
)
from packtrain.training import optimization

BASE = {"model": "m", "data": "d", "output_dir": "o"}


def parse(tmp_path, config, *flags, cls=train.Args):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return cli.parse(cls, ["--config", tmp_path / "c.yaml", *flags])


def problems(tmp_path, config, *flags, cls=train.Args):
    with pytest.raises(console.UserError) as caught:
        parse(tmp_path, config, *flags, cls=cls)
    return str(caught.value).replace(f"{tmp_path / 'c.yaml'}: ", "")


def converted(tmp_path, config, cls=train.Args):
    """From the report: the script that it names, its config, and the keys commented out there."""
    text = problems(tmp_path, config, cls=cls).partition("\n\n")[2]
    script = re.match(r"# .* python (\w+)\.py --config", text)[1]
    (tmp_path / "packtrain.yaml").write_text(text)
    # It needs no edit.
    cli.parse(jobs.script_module(script).Args, ["--config", tmp_path / "packtrain.yaml"])
    return script, yaml.safe_load(text), re.findall(r"^# (\w+):", text, flags=re.MULTILINE)


def has(args, **expected):
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.fixture(autouse=True)
def dataset_info(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ranked_columns = {
        "messages": "conversations",
        "chosen": "chosen",
        "rejected": "rejected",
        "kto_tag": "label",
    }
    info = {
        "identity": {"file_name": "identity.json"},
        "hub": {"hf_hub_url": "a/b", "subset": "en", "split": "sft"},
        "qa": {
            "file_name": "qa.csv",
            "columns": {"query": "context", "prompt": "q", "response": "a"},
        },
        "wiki": {"file_name": "wiki.json", "columns": {"prompt": "body"}},
        "ranked": {
            "file_name": "r.json",
            "ranking": True,
            "formatting": "sharegpt",
            "columns": ranked_columns,
        },
    }
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(info))


# The keys of each tool's stock LoRA example.
TRL = {
    "model_name_or_path": "m",
    "dataset_name": "a/b",
    "learning_rate": 2e-4,
    "num_train_epochs": 1,
    "packing": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 8,
    "gradient_checkpointing": True,
    "eos_token": "<|im_end|>",
    "eval_strategy": "steps",
    "eval_steps": 100,
    "use_peft": True,
    "lora_r": 32,
    "lora_alpha": 16,
    "output_dir": "o",
    "push_to_hub": True,
}
FACTORY = {
    "model_name_or_path": "m",
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "lora",
    "lora_rank": 32,
    "lora_target": "all",
    "dataset": "identity",
    "template": "llama3",
    "cutoff_len": 2048,
    "max_samples": 9,
    "dataloader_num_workers": 4,
    "output_dir": "o",
    "plot_loss": True,
    "save_only_model": False,
    "bf16": True,
    "report_to": "none",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 8,
    "warmup_ratio": 0.1,
    "ddp_timeout": 99,
    "resume_from_checkpoint": None,
    "val_size": 0.1,
}
AXOLOTL = {
    "base_model": "m",
    "model_type": "LlamaForCausalLM",
    "load_in_8bit": True,
    "load_in_4bit": False,
    "datasets": [{"path": "a/b", "type": "alpaca"}],
    "val_set_size": 0.05,
    "output_dir": "o",
    "adapter": "lora",
    "sequence_len": 4096,
    "sample_packing": True,
    "lora_model_dir": None,
    "lora_r": 32,
    "wandb_name": None,
    "lora_target_linear": True,
    "lora_modules_to_save": ["lm_head"],
    "gradient_accumulation_steps": 8,
    "micro_batch_size": 2,
    "num_epochs": 4,
    "optimizer": "adamw_bnb_8bit",
    "lr_scheduler": "cosine",
    "bf16": "auto",
    "tf32": False,
    "flash_attention": True,
    "evals_per_epoch": 4,
    "saves_per_epoch": 1,
    "special_tokens": {"pad_token": "<pad>"},
}
LORA = {"model": "m", "output_dir": "o", "use_lora": True, "lora_rank": 32, "global_batch_size": 16}
LINEAR = {"lr_scheduler_type": "linear"}


@pytest.mark.parametrize(
    ("config", "expected", "comments"),
    [
        (
            TRL,
            {
                "data": ["a/b"],
                "learning_rate": 2e-4,
                "num_train_epochs": 1,
                "gradient_checkpointing": True,
                "eval_strategy": "steps",
                "eval_steps": 100,
                "split": "95,5",
                "lora_alpha": 16,
                "lora_dropout": 0.05,
                "lora_target_modules": ["q_proj", "v_proj"],
                "max_seq_length": 1024,
                "warmup_steps": 0,
                **LINEAR,
            },
            "packing eos_token push_to_hub",
        ),
        (
            FACTORY,
            {
                "data": ["data/identity.json"],
                "max_seq_length": 2048,
                "max_train_samples": 9,
                "save_only_model": False,
                "precision": "bf16",
                "report_to": [],
                "warmup_steps": 0.1,
                "split": "0.9,0.1",
                "lora_alpha": 64,
                "learning_rate": 5e-5,
                "num_train_epochs": 3,
                **LINEAR,
            },
            "stage do_train lora_target template dataloader_num_workers plot_loss ddp_timeout",
        ),
        (
            AXOLOTL,
            {
                "data": ["a/b"],
                "template": "alpaca",
                "load_in_4bit": False,
                "split": "0.95,0.05",
                "overlong": "drop",
                "max_seq_length": 4096,
                "trainable_modules": ["lm_head"],
                "num_train_epochs": 4,
                "optim": "adamw_8bit",
                "lr_scheduler_type": "cosine",
                "eval_steps": 1 / 16,
                "save_strategy": "epoch",
            },
            "model_type load_in_8bit sample_packing lora_target_linear bf16 tf32 flash_attention "
            "special_tokens",
        ),
    ],
    ids=["TRL", "LLaMA-Factory", "Axolotl"],
)
def test_a_stock_lora_example_is_converted_whole(tmp_path, config, expected, comments):
    assert converted(tmp_path, config) == ("train", LORA | expected, comments.split())
    assert "--global_batch_size 16" in problems(tmp_path, config)


OUT = {"data": "d", "output_dir": "o"}
AS_TRL = {"model_name_or_path": "m", "dataset_name": "d", "output_dir": "o"}
AS_FACTORY = {"model_name_or_path": "m", "stage": "sft", **OUT}
AS_AXOLOTL = {"base_model": "m", **OUT}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            AS_FACTORY,
            {
                "use_lora": True,
                "lora_rank": 8,
                "lora_alpha": 16,
                "learning_rate": 5e-5,
                "warmup_steps": 0,
            },
        ),
        (
            AS_FACTORY | {"lora_rank": 4, "max_steps": 9},
            {"lora_alpha": 8, "num_train_epochs": None},
        ),
        (
            AS_FACTORY | {"max_steps": 9, "num_train_epochs": 2},
            {"max_steps": 9, "num_train_epochs": None},
        ),
        (
            AS_FACTORY | {"finetuning_type": "full", "lora_rank": 4},
            {"use_lora": False, "lora_rank": 16},
        ),
        (
            AS_FACTORY | {"finetuning_type": "full", "additional_target": "lm_head"},
            {"trainable_modules": []},
        ),
        (
            AS_FACTORY | {"additional_target": "lm_head,norm"},
            {"trainable_modules": ["lm_head", "norm"]},
        ),
        (
            AS_FACTORY | {"adapter_name_or_path": "a", "lora_rank": 4},
            {"model": "a", "lora_rank": 16, "lora_alpha": 32},
        ),
        (AS_FACTORY | {"eval_strategy": "steps", "logging_steps": 5}, {"eval_steps": 5}),
        (
            AS_AXOLOTL,
            {"use_lora": None, "max_seq_length": 512, "overlong": "drop", "num_train_epochs": None},
        ),
        (
            AS_AXOLOTL | {"lora_modules_to_save": ["lm_head"], "lora_r": 4},
            {"trainable_modules": [], "lora_rank": 16},
        ),
        (
            AS_AXOLOTL | {"adapter": "lora", "peft_use_dora": True},
            {"use_dora": True, "use_rslora": False},
        ),
        (AS_AXOLOTL | {"excess_length_strategy": "raise"}, {"overlong": "error"}),
        (
            AS_AXOLOTL | {"lr_scheduler": "constant", "warmup_steps": 9},
            {"lr_scheduler_type": "constant"},
        ),
        (AS_AXOLOTL | {"warmup_steps": 9, "warmup_ratio": 0.5}, {"warmup_steps": 9}),
        (
            AS_AXOLOTL | {"lr_scheduler": "cosine", "cosine_min_lr_ratio": 0.1},
            {
                "lr_scheduler_type": "cosine_with_min_lr",
                "lr_scheduler_kwargs": '{"min_lr_rate": 0.1}',
            },
        ),
        (AS_TRL | {"max_length": None}, {"overlong": "error", "max_seq_length": None}),
        (
            AS_TRL | {"lora_modules_to_save": ["lm_head"], "loss_type": "nll"},
            {"trainable_modules": []},
        ),
        (
            AS_TRL | {"use_peft": True, "activation_checkpointing": True},
            {"gradient_checkpointing": True},
        ),
        (AS_TRL | {"use_peft": True}, {"learning_rate": 2e-5, "num_train_epochs": 3}),
        (
            {"model_name_or_path": "m", "use_lora": True, **OUT},
            {"learning_rate": 2e-4, "num_train_epochs": None},
        ),
    ],
    ids=str,
)
def test_a_key_that_is_left_out_or_ignored_is_as_it_is_there(tmp_path, config, expected):
    has(parse(tmp_path, config), **expected)


@pytest.mark.parametrize("key", ["use_lora", "use_peft"])
def test_use_lora_without_a_value_leaves_the_choice_to_the_other_keys(tmp_path, key):
    assert parse(tmp_path, AS_FACTORY | {key: None}).use_lora is True
    assert parse(tmp_path, AS_AXOLOTL | {key: None, "adapter": "lora"}).use_lora is True
    assert parse(tmp_path, BASE | {key: None}).use_lora is None


def test_flags_override_another_trainers_defaults_and_a_note_names_the_rest(tmp_path, capsys):
    args = parse(tmp_path, AS_FACTORY, "--lora_rank", 2, "--max_steps", 5)
    has(args, lora_alpha=4, num_train_epochs=None)
    has(parse(tmp_path, AS_FACTORY, "--use_lora", "false"), use_lora=False, lora_rank=16)
    args = train.Args.from_config(tmp_path / "c.yaml", learning_rate=1e-3, data=Path("e"))
    has(args, learning_rate=1e-3, data=["e"], lora_rank=8, config=str(tmp_path / "c.yaml"))
    said = capsys.readouterr().err
    assert "LLaMA-Factory's defaults apply: " in said
    assert "--lora_rank 8" in said
    assert "learning_rate" not in said
    assert train.Args.from_config(AS_FACTORY, learning_rate=1e-3, data="e") == args
    with pytest.raises(console.UserError, match="the config: unknown key lora_rnak"):
        train.Args.from_config(BASE | {"lora_rnak": 4})


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            AS_AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.2},
            {"loss_type": "orpo", "beta": 0.2, "max_seq_length": 1024},
        ),
        (
            AS_AXOLOTL | {"rl": "simpo", "sequence_len": 64},
            {"sft_weight": 1, "max_seq_length": 128},
        ),
        (AS_AXOLOTL | {"rl": "simpo", "cpo_alpha": 0}, {"loss_type": "simpo", "sft_weight": 0}),
        (
            AS_AXOLOTL | {"rl": "kto", "kto_undesirable_weight": 2},
            {"undesirable_weight": 2, "max_seq_length": 512},
        ),
        (
            AS_AXOLOTL | {"rl": "dpo", "adapter": "lora", "lora_dropout": 0.1},
            {"loss_type": "sigmoid", "use_lora": True},
        ),
        (
            AS_FACTORY | {"stage": "kto", "kto_chosen_weight": 3},
            {"loss_type": "kto", "desirable_weight": 3},
        ),
        (
            AS_FACTORY | {"stage": "dpo", "pref_beta": 0.2, "pref_ftx": 0.5},
            {"beta": 0.2, "sft_weight": 0.5},
        ),
        (
            AS_FACTORY | {"stage": "dpo", "dpo_label_smoothing": 0.1},
            {"label_smoothing": 0.1, "ref_model": None},
        ),
        (
            AS_FACTORY | {"stage": "dpo", "adapter_name_or_path": "a"},
            {"model": "a", "ref_model": "m"},
        ),
        (
            AS_FACTORY | {"stage": "dpo", "adapter_name_or_path": "a", "ref_model": "r"},
            {"ref_model": "r"},
        ),
        (
            AS_FACTORY | {"stage": "dpo", "adapter_name_or_path": "a", "pref_loss": "simpo"},
            {"ref_model": None},
        ),
        (
            AS_TRL | {"loss_type": ["sigmoid"], "use_peft": True},
            {"loss_type": "sigmoid", "learning_rate": 1e-6},
        ),
        (
            AS_TRL | {"loss_type": ["ipo", "sft"], "loss_weights": [1.0, 0.3]},
            {"loss_type": "ipo", "sft_weight": 0.3},
        ),
        (AS_TRL | {"desirable_weight": 3}, {"loss_type": "kto", "desirable_weight": 3}),
        (
            {"model_name_or_path": "m", "loss_type": "kto", "desirable_weight": 3, **OUT},
            {"desirable_weight": 3},
        ),
    ],
    ids=str,
)
def test_a_preference_config_runs_in_train_dpo_and_is_sent_there_by_train(
    tmp_path, config, expected
):
    direct = parse(tmp_path, config, cls=train_dpo.Args)
    has(direct, **expected)
    assert converted(tmp_path, config)[0] == "train_dpo"
    assert train_dpo.Args.from_config(tmp_path / "packtrain.yaml") == direct


GRPO = {
    "num_generations": 4,
    "max_completion_length": 9,
    "reward_funcs": ["my.rewards.tidy"],
    "scale_rewards": False,
    "reward_weights": [2.0],
    "beta": 0.01,
    "epsilon_high": 0.28,
    "loss_type": "dr_grpo",
    "temperature": 0.9,
    "num_iterations": 2,
    "mask_truncated_completions": True,
    "importance_sampling_level": "sequence",
}
NO_EQUIVALENT = {
    "use_vllm": True,
    "vllm_mode": "colocate",
    "top_k": 50,
    "num_completions_to_print": 2,
}
SAME = {"top_p": 1.0, "log_completions": True, "sync_ref_model": False}
TRL_KEYS = GRPO | NO_EQUIVALENT | SAME
GRPO_CONFIGS = [
    AS_AXOLOTL | {"rl": "grpo", "trl": TRL_KEYS, "micro_batch_size": 12, "adapter": "lora"},
    AS_TRL | TRL_KEYS | {"per_device_train_batch_size": 12, "use_peft": True},
]


@pytest.mark.parametrize("config", GRPO_CONFIGS, ids=["Axolotl", "TRL"])
def test_a_method_goes_to_its_script_if_there_is_one(tmp_path, monkeypatch, config):
    expected = GRPO | {
        "scale_rewards": "none",
        "global_batch_size": 3,
    }
    for cls, more in [(train.Args, {}), (train_grpo.Args, {"lora_dropout": 0.1})]:
        name, _, comments = converted(tmp_path, config | more, cls)
        args = train_grpo.Args.from_config(tmp_path / "packtrain.yaml")
        has(args, **expected, use_lora=True, lora_dropout=0)
        assert name == "train_grpo" and {*NO_EQUIVALENT, *more} <= {*comments}
        report = problems(tmp_path, config, cls=cls).partition("\n\n")[0]
        assert not [key for key in SAME if key in report]

    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert problems(tmp_path, config).endswith(
        "the method grpo, which this version of packtrain does not have."
    )


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        (
            {"datasets": [{"path": "json", "data_files": ["a", "b"]}, {"path": "c"}]},
            {"data": ["a", "b", "c"]},
        ),
        (
            {"datasets": [{"path": "a/b", "name": "c", "split": "train"}]},
            {"dataset_config_name": "c"},
        ),
        (
            {"datasets": [{"path": "a", "type": "completion", "field": "body"}]},
            {"text_column": "body"},
        ),
        (
            {"datasets": [{"path": "a", "field_messages": "turns", "field_chosen": "chosen"}]},
            {"messages_column": "turns"},
        ),
        (
            {
                "datasets": [
                    {
                        "path": "a",
                        "type": {"field_output": "y", "field_input": "x", "field_instruction": "w"},
                    }
                ]
            },
            {"prompt_column": ["w", "x"], "response_column": "y"},
        ),
        (
            {"datasets": ["a"], "test_datasets": [{"path": "b", "split": "train"}]},
            {"validation_file": ["b"]},
        ),
        ({"datasets": ["a"], "val_set_size": 0, "evals_per_epoch": 4}, {"eval_steps": None}),
        (
            {"dataset": "identity, ranked"},
            {"data": ["data/identity.json", "data/r.json"], "messages_column": None},
        ),
        (
            {"dataset": "hub"},
            {"data": ["a/b"], "dataset_config_name": "en", "dataset_split": "sft"},
        ),
        ({"dataset": "qa"}, {"prompt_column": ["q", "context"], "response_column": "a"}),
        ({"dataset": "wiki", "eval_dataset": "identity"}, {"text_column": "body"}),
        ({"dataset": "a/b", "dataset_dir": "ONLINE"}, {"data": ["a/b"]}),
    ],
    ids=str,
)
def test_their_data_sets_become_files_and_columns(tmp_path, theirs, expected):
    has(parse(tmp_path, {"base_model": "m", "output_dir": "o"} | theirs), **expected)


def test_what_is_left_out_of_a_converted_config_is_a_comment_and_a_secret_is_not_shown(tmp_path):
    config = AS_AXOLOTL | {
        "model_type": "Gemma3ForConditionalGeneration",
        "optimizer": "lion_8bit",
        "odd": "a\nb: c",
        "hf_hub_token": "hf_hidden",
        "swanlab_api_key": "hidden",
        "output_dir": "\x1b: #é🙂",
        "seed": -1,
        "overwrite_output_dir": True,
        "resume_from_checkpoint": "o/checkpoint-5",
    }
    _, ours, comments = converted(tmp_path, config)
    assert ours == {
        "model": "m",
        "data": ["d"],
        "output_dir": "\x1b: #é🙂",
        "max_seq_length": 512,
        "overlong": "drop",
    }
    assert comments == list(config)[3:] and "hidden" not in problems(tmp_path, config)
    # A config of our own needs no converting.
    assert "\n" not in problems(tmp_path, BASE | {"lora_rnak": 1})


def test_converted_configs_train_what_they_would_there(tmp_path, model_dir, chats):
    def trained(config, name):
        """Convert and train. Returns the layers that got LoRA or, without LoRA, the weights."""
        config = config | {"output_dir": name, "max_steps": 2, "learning_rate": 0.01}
        script, *_ = converted(tmp_path, config)
        jobs.run("--config", "packtrain.yaml", *chats[4:], script=script)
        weights = jobs.weights(name)
        adapted = {
            re.sub(r".*\.(\w+)\.lora_[AB].*", r"\1", key) for key in weights if "lora_" in key
        }
        return adapted or weights

    axolotl = {
        "base_model": model_dir,
        "datasets": [{"path": "json", "data_files": chats[1]}],
        "micro_batch_size": 2,
    }
    before = jobs.weights(model_dir)
    after = trained(axolotl | {"lora_modules_to_save": ["norm"]}, "full")
    assert before.keys() == after.keys()
    assert not any(after[key].equal(before[key]) for key in before)

    axolotl |= {"adapter": "lora"}
    union = axolotl | {"lora_target_linear": True, "lora_target_modules": ["q_proj"]}
    all_linear = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert trained(union, "union") == all_linear
    regex = axolotl | {"lora_target_modules": r".*\.\d{1,2}\.mlp\.(up|down)_proj"}
    assert trained(regex, "regex") == {"up_proj", "down_proj"}

    trl = {
        "model_name_or_path": model_dir,
        "dataset_name": chats[1],
        "use_peft": True,
        "max_length": None,
    }
    assert trained(trl | {"gradient_accumulation_steps": 1}, "trl") == {"q_proj", "v_proj"}

    pair = {"conversations": [{"from": "human", "value": "Hi"}]}
    pair |= {side: {"from": "gpt", "value": side} for side in ("chosen", "rejected")}
    Path("data/r.json").write_text(json.dumps([pair]))
    factory = {"model_name_or_path": model_dir, "stage": "dpo", "dataset": "ranked", "pref_beta": 1}
    assert len(trained(factory, "new")) == 7
    adapter = json.loads(Path("new/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (8, 16)
    # Against the base, the adapter is ahead from the start.
    trained(factory | {"adapter_name_or_path": "new"}, "more")
    assert jobs.records("new")[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert jobs.records("more")[0]["loss"] < 0.6


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"report_to": "none"}, {}),
        (
            {"optim": "adamw_torch", "max_steps": -1, "bf16": "auto", "lora_target_modules": None},
            {},
        ),
        ({"bf16": True, "fp16": False}, {"precision": "bf16"}),
        ({"bf16": False, "local_rank": None, "s2_attention": None}, {"precision": "fp32"}),
        ({"lr_scheduler_kwargs": {"power": ".5"}}, {"lr_scheduler_kwargs": '{"power": 0.5}'}),
        (
            {"lora_target": ["q", "v"], "tokens": ["<a>"]},
            {"lora_target_modules": "q,v", "added_tokens": "<a>"},
        ),
        ({"split": [98, 1, 1]}, {"split": "98,1,1"}),
        ({"val_set_size": 0.05}, {"split": "0.95,0.05"}),
        (
            {"lr_scheduler_kwargs": {"num_cycles": 2}},
            {"lr_scheduler_kwargs": '{"num_cycles": 2.0}'},
        ),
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
    flags = ["--use-peft", "--lora_r=4", "--max_steps", -1, "--packing"]
    args = parse(tmp_path, BASE | {"lora_rank": 8}, *flags, "--data", "a", "--data_path", "b")
    has(args, use_lora=True, lora_rank=4, data=["a", "b"], needless=["packing"])
    usual = train.Args(**BASE, optim="adamw_torch", report_to="none", split=(9, 1), eval_steps=5.0)
    assert repr(usual) == repr(train.Args(**BASE, split="9,1", eval_steps=5))


def test_a_forks_own_flag_is_never_read_as_another_trainers(tmp_path):
    own = {
        "max_length": None,
        "dataset": "x",
        "warmup_ratio": 3.0,
        "stage": "two",
        "lora_model_dir": "y",
        "beta": 1.0,
    }
    fields = [(name, type(value or 1) | None, None) for name, value in own.items()]
    fork = dataclasses.make_dataclass("Fork", fields, bases=(train.Args,))
    args = parse(tmp_path, {"model_name_or_path": "m", **OUT, **own}, cls=fork)
    assert args == fork(model="m", **OUT, **own)


def test_mistakes_of_every_kind_come_in_one_report(tmp_path):
    config = BASE | {
        "sequence_length": 9,
        "optim": "adam",
        "lora_dropout": 2,
        "seed": -1,
        "lora_r": 4,
        "lora_rank": 8,
    }
    report = problems(tmp_path, config | {"packing": False}, "--lerning_rate", 1)
    wanted = [
        "mean sequence_len?",
        "mean adamw?",
        "both set --lora_rank",
        "always packed",
        "mean --learning_rate?",
        "--seed",
        "--lora_dropout",
    ]
    assert report.startswith("7 problems")
    assert all(part in report for part in wanted)
    assert "Did you mean" not in problems(tmp_path, BASE | {"base_model_config": "m"})


@pytest.mark.parametrize(
    ("theirs", "said"),
    [
        (
            {"stage": "ppo"},
            "asks for the method ppo, which this version of packtrain does not have.",
        ),
        ({"rl": "my.method"}, "asks for the method my.method, which this version"),
        ({"loss_type": ["sigmoid", "hinge"]}, "There is one --loss_type"),
        (
            {"load_best_model_at_end": False, "metric_for_best_model": "loss"},
            "always ends with the best",
        ),
        ({"per_device_train_batch_size": 4}, "--global_batch_size 4."),
        ({"base_model": "m", "micro_batch_size": 2}, "--global_batch_size 2."),
        (
            {"data": None, "datasets": [{"path": "a/b", "name": "c"}, {"path": "d"}]},
            "without --dataset_config_name",
        ),
        (
            {"data": None, "datasets": [{"path": "a/b", "data_files": "c", "shards": 2}]},
            "without data_files, shards",
        ),
        (
            {"data": None, "datasets": [{"path": "a", "type": "chatml.intel"}]},
            "without type chatml.intel",
        ),
        ({"dataset": "unlisted"}, "dataset_info.json does not give its files"),
    ],
    ids=str,
)
def test_what_would_mean_something_else_here_is_said(tmp_path, theirs, said):
    assert said in problems(tmp_path, BASE | theirs)


DELETING = {"overwrite_output_dir": True, "save_only_model": "yes", "save_total_limit": 2}


@pytest.mark.parametrize(
    "config",
    [
        AS_TRL,
        AS_FACTORY,
        AS_AXOLOTL,
        {"model_name_or_path": "m", **OUT},
        BASE | {"report_to": "none"},
    ],
    ids=["TRL", "LLaMA-Factory", "Axolotl", "Trainer", "one value of theirs"],
)
def test_their_keys_delete_only_what_they_would_there(tmp_path, config):
    kept = {"overwrite_output_dir": False, "save_only_model": False, "save_total_limit": 2}
    args = parse(tmp_path, config | DELETING)
    has(args, **kept)
    assert "only turns off resuming" in args.reading_notes[0]
    has(train.Args.from_config(config | DELETING), **kept)
    converted(tmp_path, config | DELETING | {"ddp_timeout": 9})
    has(train.Args.from_config(tmp_path / "packtrain.yaml"), **kept)

    flags = ["--overwrite_output_dir", "--save_only_model"]
    for args in (parse(tmp_path, config | DELETING, *flags), parse(tmp_path, BASE | DELETING)):
        has(args, overwrite_output_dir=True, save_only_model=True)
        assert "not followed" not in str(args.reading_notes)


def test_their_config_resumes_and_keeps_its_checkpoints(tmp_path, model_dir, chats):
    config = {"model_name_or_path": model_dir, "output_dir": "run", "max_steps": 2, "save_steps": 1}
    Path("c.yaml").write_text(yaml.safe_dump(config | DELETING))
    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        jobs.run("--config", "c.yaml", *chats)
    written = Path("run/checkpoint-1/checkpoint.json").stat().st_mtime_ns
    jobs.run("--config", "c.yaml", *chats)
    with pytest.raises(console.UserError, match="holds a finished run"):
        jobs.run("--config", "c.yaml", *chats)
    assert Path("run/checkpoint-1/checkpoint.json").stat().st_mtime_ns == written
    assert Path("run/checkpoint-2").is_dir()


def test_their_config_publishes_nothing(tmp_path):
    publishing = {"output_dir": "o", "push_to_hub": True, "hub_private_repo": False}
    theirs = {"model_name_or_path": "m", **publishing}
    has(parse(tmp_path, theirs, cls=export.Args), push_to_hub=False)
    has(parse(tmp_path, theirs, "--push_to_hub", cls=export.Args), hub_private_repo=True)
    ours = parse(tmp_path, {"model": "m", **publishing}, cls=export.Args)
    has(ours, push_to_hub=True, hub_private_repo=False)


@pytest.mark.parametrize(
    ("theirs", "ours", "said"),
    [
        (["accuracy", "a.b"], ["math_verify", "a.b"], "Our accuracy compares whole labels"),
        ("accuracy_reward", ["math_verify"], "accuracy_reward in TRL checks mathematics"),
        (["think_format_reward"], ["trl.rewards.think_format_reward"], "taken from TRL"),
        (["format", "f1", "cosine"], ["format", "f1", "cosine"], "Not built in: format, cosine."),
        (["repetition"], ["repetition"], "negative weight"),
    ],
    ids=str,
)
def test_their_name_of_a_reward_is_not_taken_for_ours(tmp_path, theirs, ours, said):
    rewards = {"reward_funcs": theirs}
    for config in (
        AS_TRL | rewards,
        {"model_name_or_path": "m", **OUT, **rewards},
        AS_AXOLOTL | {"rl": "grpo", "trl": rewards},
    ):
        assert said in problems(tmp_path, config, cls=train_grpo.Args)
        assert converted(tmp_path, config, train_grpo.Args)[1]["reward_funcs"] == ours


def test_our_name_of_a_reward_and_a_dotted_one_stay_as_they_are(tmp_path):
    dotted = {"reward_funcs": ["a.b.c", "a.b:c", "a/b.py:c", "trl.rewards.accuracy_reward"]}
    has(parse(tmp_path, AS_TRL | dotted, cls=train_grpo.Args), **dotted)
    accuracy = {"reward_funcs": ["accuracy"]}
    has(parse(tmp_path, BASE | accuracy | {"bf16": True}, cls=train_grpo.Args), **accuracy)
    has(parse(tmp_path, AS_TRL, "--reward_funcs", "accuracy", cls=train_grpo.Args), **accuracy)


def test_trls_environment_and_tools_convert_and_need_no_reward_function(tmp_path):
    episodes = {"environment_factory": "shop.Shop", "max_tool_calling_iterations": 3}
    config = AS_TRL | episodes | {"tools": ["shop.search"]}
    has(parse(tmp_path, config, cls=train_grpo.Args), **episodes, tool_funcs=["shop.search"])
    assert converted(tmp_path, config)[0] == "train_grpo"
    has(train_grpo.Args.from_config(tmp_path / "packtrain.yaml"), **episodes, turn_limit=4)
    assert "--agent" in problems(tmp_path, config | {"rollout_func": "a.b"}, cls=train_grpo.Args)


def test_a_templates_variables_keep_their_types_from_any_config(tmp_path):
    variables = {"enable_thinking": False, "budget": 64, "mode": "false", "of": {"année": [0.5]}}
    nested = {"rl": "grpo", "trl": {"reward_funcs": ["f1"], "chat_template_kwargs": variables}}
    config = AS_TRL | {"chat_template_kwargs": variables}
    Path("c.json").write_text(json.dumps(config))
    converted(tmp_path, config | {"ddp_timeout": 9})
    for args in (
        parse(tmp_path, config),
        parse(tmp_path, AS_AXOLOTL | nested, cls=train_grpo.Args),
        parse(
            tmp_path,
            {"model": "m", "data": "d", "chat_template_kwargs": variables},
            cls=generate.Args,
        ),
        train.Args.from_config("c.json"),
        train.Args.from_config("packtrain.yaml"),
        train.Args(**BASE, chat_template_kwargs=variables),
    ):
        assert json.loads(args.chat_template_kwargs) == variables


def test_their_system_prompts_and_switch_for_reasoning_reach_our_flags(tmp_path):
    args = parse(tmp_path, AS_FACTORY | {"default_system": "No.", "enable_thinking": False})
    assert json.loads(args.chat_template_kwargs) == {"enable_thinking": False}
    has(args, system_prompt="No.")
    has(parse(tmp_path, AS_AXOLOTL | {"default_system_message": "a\nb"}), system_prompt="a\nb")
    converted(tmp_path, AS_TRL | {"system_prompt": "a\n\nb: c", "ddp_timeout": 9})
    has(train.Args.from_config("packtrain.yaml"), system_prompt="a\n\nb: c")


TAUGHT = AS_TRL | {"teacher_model_name_or_path": "t"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            TAUGHT | {"max_completion_length": 8, "temperature": 0.7, "top_k": 0},
            {"on_policy": True, "beta": 1, "learning_rate": 1e-6, "max_seq_length": None},
        ),
        (
            TAUGHT | {"lmbda": 1.0, "max_new_tokens": 9, "seq_kd": False, "temperature": 1},
            {"on_policy": True, "beta": 0.5, "learning_rate": 2e-5, "max_completion_length": 9},
        ),
        (
            TAUGHT | {"lmbda": 0, "max_new_tokens": 9, "temperature": 0.9, "beta": 0.1},
            {"on_policy": False, "beta": 0.1, "temperature": 1, "max_seq_length": 1024},
        ),
    ],
    ids=["DistillationTrainer", "GKD on policy", "GKD on text"],
)
def test_a_distillation_config_runs_in_train_distill_and_is_sent_there(tmp_path, config, expected):
    direct = parse(tmp_path, config, cls=train_distill.Args)
    has(direct, teacher="t", **expected)
    for cls in (train.Args, train_grpo.Args):
        assert converted(tmp_path, config, cls)[0] == "train_distill"
        assert train_distill.Args.from_config(tmp_path / "packtrain.yaml") == direct


@pytest.mark.parametrize(
    ("theirs", "said"),
    [
        ({"lmbda": 0.25}, "with a lmbda of 0.25, GKD mixes"),
        ({"max_new_tokens": 9}, "with a lmbda of 0.5, GKD mixes"),
        ({"lmbda": 1, "temperature": 0.9}, "GKD only samples at it"),
        ({"lmbda": 0, "seq_kd": True}, "Have the teacher write the replies"),
        ({"teacher_model_name_or_path": {"a": "t"}}, "one --teacher"),
        ({"teacher_model_revision": "v2"}, "teacher_model_revision: no equivalent"),
        ({"per_device_train_batch_size": 4}, "--global_batch_size 4. It counts prompts"),
    ],
    ids=str,
)
def test_distillation_that_would_differ_here_is_reported(tmp_path, theirs, said):
    assert said in problems(tmp_path, TAUGHT | theirs, cls=train_distill.Args)


def test_a_config_for_fine_tuning_is_distilled_on_its_text(tmp_path):
    has(parse(tmp_path, AS_FACTORY, "--teacher", "t", cls=train_distill.Args), on_policy=False)


@pytest.mark.parametrize(
    ("theirs", "train_vision"),
    [
        ({"freeze_vision_tower": True, "freeze_multi_modal_projector": True}, None),
        ({"freeze_multi_modal_projector": False}, "projector"),
        ({"freeze_vision_tower": False, "freeze_multi_modal_projector": False}, "all"),
    ],
    ids=str,
)
def test_llama_factorys_settings_for_images(tmp_path, theirs, train_vision):
    entry = {"file_name": "shown.json", "columns": {"messages": "messages", "images": "photos"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"shown": entry}))
    config = AS_FACTORY | {"dataset": "shown", "dataset_dir": ".", "media_dir": "data"}
    del config["data"]
    config |= {"image_max_pixels": 262144, "freeze_language_model": False}
    args = parse(tmp_path, config | theirs)
    has(args, train_vision=train_vision, max_pixels=262144, image_folder="data")
    has(args, image_column="photos", messages_column=None)


def test_a_tower_that_trains_without_its_projector_is_reported(tmp_path):
    config = AS_FACTORY | {"freeze_vision_tower": False, "video_max_pixels": 16384}
    report = problems(tmp_path, config)
    assert "trains the projector too" in report and "Video and audio are not read" in report
    assert converted(tmp_path, config)[1]["train_vision"] == "all"


def test_a_name_means_what_it_means_to_this_script(tmp_path):
    dpo = BASE | {"stage": "dpo", "pref_beta": 0.2}
    assert parse(tmp_path, dpo, cls=train_dpo.Args).beta == 0.2
    assert "train_dpo.py" in problems(tmp_path, dpo)
    assert parse(tmp_path, BASE | {"max_length": 512}, cls=train_dpo.Args).max_seq_length == 1024
    assert converted(tmp_path, AS_FACTORY, cls=train_dpo.Args)[0] == "train"
    report = problems(tmp_path, {"model": "m", "cutoff_len": 9}, cls=generate.Args)
    assert "unknown key cutoff_len" in report


def test_the_tables_name_only_flags_that_exist():
    flags = {"show"}  # of pack_data.py
    for script in (export, train, train_distill, train_dpo, train_grpo):
        flags.update(script.Args.__dataclass_fields__)

    named = {*other_trainers_names.ALIASES.values(), *other_trainers_data._DATA_KEYS.values()}
    named.update(other_trainers_names.ONLY_IF_OURS)
    for module in (
        other_trainers,
        other_trainers_data,
        other_trainers_methods,
        other_trainers_names,
    ):
        named.update(re.findall(r"--([a-z]\w+)", Path(module.__file__).read_text()))
    for choices in other_trainers_names.CHOICES.values():
        for ours in choices.values():
            named.update(ours)
    assert not named - flags


def test_a_cosine_with_a_floor(tmp_path):
    floor = {"lr_scheduler_type": "cosine_with_min_lr", "warmup_steps": 0}
    args = parse(tmp_path, BASE | floor | {"lr_scheduler_kwargs": {"min_lr": 5e-6}})
    schedule = optimization.schedule(args, 10)
    assert [schedule(step) for step in (1, 6, 11)] == pytest.approx([1, 0.625, 0.25])
    assert "needs its floor" in problems(tmp_path, BASE | floor)


@pytest.mark.parametrize("key", other_trainers_methods.REWARD_MODEL_KEYS)
def test_a_reward_model_comes_before_the_functions(tmp_path, key):
    config = AS_TRL | {key: "org/judge"}
    has(parse(tmp_path, config, cls=train_grpo.Args), reward_funcs=["org/judge"])
    assert converted(tmp_path, config)[0] == "train_grpo"
    both = config | {"reward_funcs": ["accuracy_reward"], "reward_weights": [2.0, 1.0]}
    ours = converted(tmp_path, both, train_grpo.Args)[1]
    assert ours["reward_funcs"] == ["org/judge", "math_verify"]
    flags = [f"--{key}", "org/judge", "--reward_funcs", "accuracy"]
    has(parse(tmp_path, BASE, *flags, cls=train_grpo.Args), reward_funcs=["org/judge", "accuracy"])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            TRL | {"lora_task_type": "SEQ_CLS", "max_length": 512, "lora_dropout": 0.1},
            {"global_batch_size": 16, "max_seq_length": 512, "use_lora": True, "lora_dropout": 0},
        ),
        (
            AS_TRL | {"center_rewards_coefficient": 0.01},
            {"center_rewards_coefficient": 0.01, "learning_rate": 1e-4, "max_seq_length": 1024},
        ),
        (
            FACTORY | {"stage": "rm", "dataset": "ranked", "cutoff_len": 300},
            {"data": ["data/r.json"], "max_seq_length": 300, "lora_rank": 32},
        ),
        (AS_AXOLOTL | {"reward_model": True, "num_labels": 1}, {"max_seq_length": 512}),
    ],
)
def test_a_reward_models_config_goes_to_train_classifier(tmp_path, config, expected):
    script, _, commented = converted(tmp_path, config)
    assert script == "train_classifier"
    assert not [key for key in commented if f"unknown key {key}" in problems(tmp_path, config)]
    has(train_classifier.Args.from_config(tmp_path / "packtrain.yaml"), **expected)


def test_train_classifier_takes_trls_config_and_sends_another_methods_on(tmp_path):
    config = AS_TRL | {"lora_task_type": "SEQ_CLS"}
    has(parse(tmp_path, config, cls=train_classifier.Args), learning_rate=1e-4, num_train_epochs=3)
    assert converted(tmp_path, FACTORY, train_classifier.Args)[0] == "train"
