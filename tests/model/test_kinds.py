"""A model of the wrong kind is refused, and no causal one is."""

import json

import jobs
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from packtrain.console import UserError
from packtrain.flags.specs import ModelSource, TuningSpec
from packtrain.model import configs, loading, unlearned_tokens

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning")]  # peft's
HEAD = "has a head for another task"


def check(model_type, overrides=None):
    source = ModelSource(model_type=model_type, config_overrides=overrides, from_scratch=True)
    loading.check_kind(source, configs.load_config(source))


def opened(folder, with_weights=False, **settings):
    source = ModelSource(name=str(folder), **settings)
    config = configs.load_config(source)
    tuning = TuningSpec(eval_only=True, seed=0)
    return loading.load_model(source, tuning, config, tiny.tokenizer(), with_weights=with_weights)


def save(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("roberta", None),
        ("bert", None),
        ("modernbert", None),  # it has no causal class
        ("bert-generation", None),  # it has no masked class
        ("xlnet", None),
        ("gemma3_text", "use_bidirectional_attention=true"),
    ],
)
def test_a_model_that_sees_ahead_is_refused(model_type, overrides):
    with pytest.raises(UserError, match=f"--model_type {model_type} .* see the .*train_masked.py"):
        check(model_type, overrides)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("roberta", "is_decoder=true"),
        ("bert", "is_decoder=true"),
        ("xlm", "causal=true"),
        ("gpt_neox", None),  # its is_decoder is false, and unread
        ("bart", None),
        ("rwkv", None),
    ],
)
def test_a_causal_model_is_taken_whatever_its_family(model_type, overrides):
    check(model_type, overrides)


def test_a_decoder_whose_config_turns_causality_off_is_refused(tmp_path):
    with pytest.raises(UserError, match="attends both ways"):
        opened(save(tiny.model(is_causal=False), tmp_path))


@pytest.mark.parametrize(
    "task", ["SequenceClassification", "TokenClassification", "QuestionAnswering"]
)
def test_a_model_with_a_head_is_refused_unless_only_its_config_is_used(tmp_path, task):
    save(getattr(transformers, f"AutoModelFor{task}").from_config(tiny.config()), tmp_path)
    with pytest.raises(UserError, match=f"{HEAD}.*LlamaFor{task}"):
        opened(tmp_path)
    opened(tmp_path, from_scratch=True)
    opened(tmp_path, old_reading=True)


def test_a_value_head_is_found_among_the_weights(tmp_path):
    weights_file = save(tiny.model(), tmp_path) / "model.safetensors"
    weights = load_file(weights_file) | {"v_head.summary.weight": torch.ones(1, 32)}
    save_file(weights, weights_file, {"format": "pt"})
    with pytest.raises(UserError, match=f"{HEAD}.*v_head.summary.weight"):
        opened(tmp_path)

    # These are seen only as they are read, as a Hub model's are.
    torch.save(weights, tmp_path / "pytorch_model.bin")
    weights_file.unlink()
    with pytest.raises(UserError, match=f"{HEAD}.*v_head.summary.weight"):
        jobs.run("--model", tmp_path, "--allow_pickle", "--prompt", "Hi", script="generate")


@pytest.mark.parametrize("settings", [{"task_type": "SEQ_CLS"}, {"modules_to_save": ["score"]}])
def test_an_adapter_with_a_head_is_refused(tmp_path, settings):
    base = save(tiny.model(), tmp_path / "base")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    adapter = peft.get_peft_model(classifier, peft.LoraConfig(**settings))
    with pytest.raises(UserError, match=HEAD):
        opened(save(adapter, tmp_path / "adapter"))


@pytest.mark.parametrize("script", ["train", "train_dpo", "train_masked", "train_distill"])
def test_scripts_refuse_a_classifier_in_a_dry_run(tmp_path, script):
    model = transformers.AutoModelForSequenceClassification.from_config(tiny.config())
    flags = ["--model", save(model, tmp_path / "classifier")]
    if script == "train_distill":
        flags = ["--teacher", flags[1], "--model", save(tiny.model(), tmp_path / "student")]
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps(pair if script == "train_dpo" else {"text": "abc"}))
    with pytest.raises(UserError, match=f"classifier {HEAD}"):
        jobs.run(*flags, "--data", data, "--cache_dir", tmp_path, "--dry_run", script=script)


@pytest.mark.parametrize("script", ["train", "train_dpo", "train_grpo"])
def test_an_encoder_is_refused_before_the_data_is_read(tmp_path, script):
    (tmp_path / "data.jsonl").write_text("{not JSON")
    flags = ["--model", tiny.save(tmp_path / "model", "roberta"), "--data", tmp_path / "data.jsonl"]
    if script == "train_grpo":
        flags += ["--reward_funcs", "exact_match"]
    with pytest.raises(UserError, match=r"is an encoder .*train_masked.py"):
        jobs.run(*flags, "--dry_run", script=script)


def test_the_head_alone_shows_whether_an_end_of_turn_is_learned(tmp_path):
    model = opened(save(tiny.model(tie_word_embeddings=False), tmp_path), with_weights=True)
    model.generation_config.eos_token_id = end = 5

    def unlearned():
        return unlearned_tokens.find(model, ModelSource(), tiny.tokenizer(), [end])

    embeddings = model.get_input_embeddings().weight.data
    for row in (embeddings[3], 0):  # as a spare token's, or zero
        embeddings[end] = row
        assert unlearned() == []
    head = model.get_output_embeddings().weight.data
    head[end] = head[3]
    assert unlearned() == [end]
