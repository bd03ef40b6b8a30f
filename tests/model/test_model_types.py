"""The families that people train: stop, resume, export, open with stock code and generate."""

import re
from unittest import mock

import jobs
import peft
import pytest
import tiny
import torch
import transformers
from model_types import (
    FAMILIES,
    IDS,
    PROCESSOR,
    auto_class,
    generated,
    generated_by_stock,
    save,
    stopped_and_resumed,
)
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from packtrain import train
from packtrain.console import UserError
from packtrain.flags.run import ModelArguments
from packtrain.model import configs, loading, tokenization


def stock(folder, family):
    """The folder's model, which transformers must open with no missing or unexpected weight."""
    model, report = auto_class(family).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.fixture(scope="module", params=FAMILIES)
def untrained(request, tmp_path_factory):
    """A family's name, its folder and its logits."""
    base = save(tmp_path_factory.mktemp("base"), request.param)
    return request.param, base, stock(base, request.param)(IDS).logits


@pytest.mark.lengthy
@pytest.mark.parametrize("use_lora", [False, True], ids=["full", "lora"])
def test_a_family_goes_the_whole_way(untrained, use_lora, chats, tmp_path):
    family, base, first_logits = untrained
    run, expected = stopped_and_resumed(tmp_path, "--model", base, *chats, "--use_lora", use_lora)
    assert tiny.error(first_logits, expected) > 0.01
    whole = run
    if use_lora:
        adapter = peft.AutoPeftModelForCausalLM.from_pretrained(run)
        assert tiny.error(adapter(input_ids=IDS).logits, expected) < 1e-5
        weights = jobs.weights(run)
        assert all(weight.any() for weight in weights.values()), (
            "a linear layer that text never reaches would keep its zeros"
        )
        assert not any(".experts." in name for name in weights)
        whole = tmp_path / "merged"
        jobs.run("--model", run, "--merge_lora", "--output_dir", whole, script="export")

    model = stock(whole, family)
    assert tiny.error(model(IDS).logits, expected) < 1e-5
    assert generated(run) == generated_by_stock(model)

    # The same files and tensors as the base had, and what text does not reach as it was.
    before, after = jobs.weights(base), jobs.weights(whole)
    assert {path.name for path in base.iterdir()} <= {path.name for path in whole.iterdir()}
    assert before.keys() == after.keys()
    assert model.config.architectures == transformers.AutoConfig.from_pretrained(base).architectures
    if "text_config" in FAMILIES[family]:
        assert (whole / "preprocessor_config.json").read_text() == PROCESSOR
        towers = [name for name in before if re.search("vis|audio|projector", name)]
        assert towers and all(torch.equal(before[name], after[name]) for name in towers)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_experts_are_adapted_when_they_are_named(family, chats, tmp_path, capsys):
    flags = ["--model", save(tmp_path / "base", family), *chats, "--use_lora", "--lora_rank", 2]
    jobs.run(*flags, "--dry_run")
    advice = capsys.readouterr().err.partition("For them, add ")[2].splitlines()[0].split()
    assert advice == ["--lora_target_parameters", "experts.down_proj", "experts.gate_up_proj"]

    run, expected = stopped_and_resumed(tmp_path, *flags, *advice)
    assert "leaves out" not in capsys.readouterr().err
    experts = [weight for name, weight in jobs.weights(run).items() if ".experts." in name]
    assert len(experts) >= 4 and all(weight.any() for weight in experts)
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(run)
    assert tiny.error(adapter(input_ids=IDS).logits, expected) < 1e-5
    jobs.run("--model", run, "--merge_lora", "--output_dir", tmp_path / "merged", script="export")
    assert tiny.error(stock(tmp_path / "merged", family)(IDS).logits, expected) < 1e-5
    with pytest.raises(UserError, match=r"no expert\. Choose from experts\.down_proj"):
        jobs.run(*flags, "--dry_run", "--lora_target_parameters", "expert")


def test_new_tokens_get_trained_rows_in_each_of_gemma_4s_tables(chats, tmp_path):
    new = [f"<{number}>" for number in range(10)] + ["yes"]  # one more than the spare rows
    base = save(tmp_path / "base", "gemma4")
    flags = ["--model", base, *chats, "--use_lora", "--added_tokens", *new]
    jobs.run(*flags, "--max_steps", 1, "--global_batch_size", 1, "--output_dir", tmp_path / "run")
    ids = torch.tensor([[4, 272, 30]])
    source = ModelArguments(model=str(tmp_path / "run")).source
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")(input_ids=ids).logits
    model = loading.load_for_inference(source, "cpu", torch.float32)
    assert tiny.error(model(ids).logits, expected) < 1e-5


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_that_was_trained_without_the_wrapper_opens(tmp_path, with_config):
    text = transformers.AutoModelForCausalLM.from_pretrained(save(tmp_path / "base", "qwen3_5"))
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapter = peft.get_peft_model(text, config)
    adapter.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    adapter.save_pretrained(tmp_path / "adapter")
    if with_config:
        text.config.to_json_file(tmp_path / "adapter/base_config.json")
    source = ModelArguments(model=str(tmp_path / "adapter")).source
    # This comes first, so that a failure does not go on to build the default 9B model.
    assert configs.load_config(source).get_text_config().hidden_size == 32
    model = loading.load_for_inference(source, "cpu", torch.float32)
    assert tiny.error(model(IDS).logits, adapter(IDS).logits) < 1e-5


def test_overrides_reach_a_wrappers_text_model(tmp_path):
    folder = str(save(tmp_path, "mistral3"))
    overrides = "max_position_embeddings=999,rope_theta=7.0"
    args = train.Args(model=folder, dry_run=True, config_overrides=overrides)
    config = configs.load_config(args.source)
    assert configs.sequence_limit(config, None) == 999
    assert config.text_config.rope_parameters["rope_theta"] == 7
    assert config.vision_config.hidden_size == config.text_config.hidden_size == 32


def test_a_folder_with_tekken_json_gives_transformers_own_tokenizer(tmp_path, monkeypatch):
    save(tmp_path, "mistral3")
    (tmp_path / "tekken.json").write_text("{}")
    # As if mistral-common were installed. Its class is then transformers' choice.
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral3", "MistralCommonBackend")
    with mock.patch(
        "transformers.tokenization_mistral_common.MistralCommonBackend.from_pretrained"
    ) as theirs:
        assert transformers.AutoTokenizer.from_pretrained(tmp_path) is theirs.return_value
    source = ModelArguments(model=str(tmp_path), added_tokens=["<new>"]).source
    tokenizer = tokenization.load_tokenizer(source)
    assert tokenizer.encode("<new>") == [tiny.VOCAB] and tokenizer.chat_template == tiny.TEMPLATE
