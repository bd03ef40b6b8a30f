"""The families that people train: stop, resume, export, open with stock libraries and generate."""

import json
import shutil
from unittest import mock

import jobs
import peft
import pytest
import tiny
import torch
import transformers
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

import models
import older_transformers
import runs
import sampling
import train
import vocabulary
from arguments import ModelArguments
from cli import UserError

pytestmark = pytest.mark.slow
TEXT = {
    "vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256,
    "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
# Deeper than the text model, as a small model's tower is.
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
IMAGE = VISION | {"image_size": 16, "patch_size": 4}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 32}

FAMILIES = {
    "llama": TEXT | {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "llama4": {
        "text_config": TEXT | EXPERTS | {
            "intermediate_size_mlp": 48, "interleave_moe_layer_step": 2, "no_rope_layer_interval": 2,
            "attention_chunk_size": 8,
        },
        "vision_config": IMAGE | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "qwen3": TEXT | {"tie_word_embeddings": True},
    "qwen3_moe": TEXT | EXPERTS | {"moe_intermediate_size": 16},
    "qwen3_5": {
        "text_config": TEXT | HYBRID | {
            "head_dim": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
        },
        "vision_config": {
            "depth": 4, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4,
            "out_hidden_size": 32, "num_position_embeddings": 16,
        },
    },
    "gemma3": {"text_config": TEXT | WINDOWS, "vision_config": IMAGE, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": TEXT | WINDOWS | {
            "num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2,
            "global_head_dim": 16, "vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 8,
            "final_logit_softcapping": 3.0,
        },
        "vision_config": VISION | {
            "num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 16,
            "use_clipped_linears": True,
        },
        "audio_config": VISION | {"num_hidden_layers": 1, "subsampling_conv_channels": [8, 4], "output_proj_dims": 16},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": IMAGE | {"model_type": "pixtral"},
        "tie_word_embeddings": False, "image_token_index": 3,
    },
    "gpt_oss": TEXT | WINDOWS | EXPERTS | {"intermediate_size": 32, "max_position_embeddings": 131072},
    "smollm3": TEXT | {"no_rope_layer_interval": 2},
    "olmo3": TEXT | WINDOWS,
    "granitemoehybrid": TEXT | HYBRID | EXPERTS | {
        "shared_intermediate_size": 16, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8,
        "mamba_chunk_size": 16, "logits_scaling": 2.0, "embedding_multiplier": 3.0, "tie_word_embeddings": True,
    },
    "glm4_moe": TEXT | ROUTED,
    "deepseek_v3": TEXT | ROUTED | {
        "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
        "v_head_dim": 8, "n_group": 2, "topk_group": 1,
    },
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}  # fmt: skip
IDS = torch.tensor([[4, 20, 30, 5, 60, 40, 21, 22, 23, 24, 25]])
PROCESSOR = '{"size": 16}'


def auto_class(family):
    wrapped = "text_config" in FAMILIES[family]
    return transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM


def save(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(FAMILIES[family])))
    model = auto_class(family).from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    older_transformers.arrange_weights(model)  # as the published models have them
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if "text_config" in FAMILIES[family]:
        (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return folder


def stock(folder, family):
    model, report = auto_class(family).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def stopped_and_resumed(folder, *flags):
    """The run's folder, and the logits of the model as training left it."""
    logits, export = [], runs.Run.test_and_export

    def keep_logits(run, score):
        with torch.no_grad(), sampling.on_stock_attention(run.net.bare):
            logits.append(run.net.bare(IDS).logits)
        return export(run, score)

    flags = [*flags, "--max_steps", 2, "--global_batch_size", 1, "--save_steps", 1, "--precision", "fp32"]
    flags += ["--learning_rate", 1e-2, "--weight_decay", 0.1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs.Run, "test_and_export", keep_logits)
        jobs.run(*flags, "--output_dir", folder / "unbroken")
    (folder / "run").mkdir()  # as a kill after the first step leaves it
    shutil.copytree(folder / "unbroken/checkpoint-1", folder / "run/checkpoint-1")
    jobs.run(*flags, "--output_dir", folder / "run")
    assert [record["step"] for record in jobs.records(folder / "run")] == [2]
    torch.testing.assert_close(jobs.weights(folder / "run"), jobs.weights(folder / "unbroken"))
    return folder / "run", logits[0]


def generated(folder):
    jobs.run("--model", folder, "--prompt", "Hi", "--max_new_tokens", 4, "--output_file", folder / "out.jsonl",
             "--precision", "fp32", script="generate")  # fmt: skip
    return json.loads((folder / "out.jsonl").read_text())["completion"]


def generated_by_stock(model):
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    output = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=4, eos_token_id=[2, 5], do_sample=False)
    return tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)


@pytest.fixture(scope="module", params=FAMILIES)
def untrained(request, tmp_path_factory):
    """A family's name, its folder and its logits."""
    base = save(tmp_path_factory.mktemp("base"), request.param)
    return request.param, base, stock(base, request.param)(IDS).logits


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
        assert all(x.any() for x in weights.values()), "a linear layer that text never reaches would keep its zeros"
        assert not any(".experts." in name for name in weights)
        jobs.run("--model", run, "--merge_lora", "--output_dir", whole := tmp_path / "merged", script="export")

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
        towers = [name for name in before if any(word in name for word in ("vis", "audio", "projector"))]
        assert towers and all(torch.equal(before[name], after[name]) for name in towers)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_experts_are_adapted_when_they_are_named(family, chats, tmp_path, capsys):
    flags = ["--model", save(tmp_path / "base", family), *chats, "--use_lora", "--lora_rank", 2]
    jobs.run(*flags, "--dry_run")
    advice = capsys.readouterr().err.partition("For them, add ")[2].splitlines()[0].split()
    assert advice == ["--lora_target_parameters", "experts.down_proj", "experts.gate_up_proj"]

    run, expected = stopped_and_resumed(tmp_path, *flags, *advice)
    assert "leaves out" not in capsys.readouterr().err
    experts = [x for name, x in jobs.weights(run).items() if ".experts." in name]
    assert len(experts) >= 4 and all(x.any() for x in experts)
    assert tiny.error(peft.AutoPeftModelForCausalLM.from_pretrained(run)(input_ids=IDS).logits, expected) < 1e-5
    jobs.run("--model", run, "--merge_lora", "--output_dir", tmp_path / "merged", script="export")
    assert tiny.error(stock(tmp_path / "merged", family)(IDS).logits, expected) < 1e-5
    with pytest.raises(UserError, match=r"no expert\. Choose from experts\.down_proj"):
        jobs.run(*flags, "--dry_run", "--lora_target_parameters", "expert")


def test_new_tokens_get_trained_rows_in_each_of_gemma_4s_tables(chats, tmp_path):
    new = [f"<{number}>" for number in range(10)] + ["yes"]  # one more than the spare rows
    flags = ["--model", save(tmp_path / "base", "gemma4"), *chats, "--use_lora", "--added_tokens", *new]
    jobs.run(*flags, "--max_steps", 1, "--global_batch_size", 1, "--output_dir", tmp_path / "run")
    ids, args = torch.tensor([[4, 272, 30]]), ModelArguments(model=str(tmp_path / "run"))
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")(input_ids=ids).logits
    assert tiny.error(models.load_for_inference(args, "cpu", torch.float32)(ids).logits, expected) < 1e-5


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_that_was_trained_without_the_wrapper_opens(tmp_path, with_config):
    text = transformers.AutoModelForCausalLM.from_pretrained(save(tmp_path / "base", "qwen3_5"))
    adapter = peft.get_peft_model(text, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    adapter.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    adapter.save_pretrained(tmp_path / "adapter")
    if with_config:
        text.config.to_json_file(tmp_path / "adapter/base_config.json")
    args = ModelArguments(model=str(tmp_path / "adapter"))
    assert vocabulary.load_config(args).get_text_config().hidden_size == 32  # before a default 9B model is built
    assert tiny.error(models.load_for_inference(args, "cpu", torch.float32)(IDS).logits, adapter(IDS).logits) < 1e-5


def test_overrides_reach_a_wrappers_text_model(tmp_path):
    flags = {"model": str(save(tmp_path, "mistral3")), "dry_run": True}
    config = vocabulary.load_config(train.Args(**flags, config_overrides="max_position_embeddings=999,rope_theta=7.0"))
    assert vocabulary.sequence_limit(config, None) == 999 and config.text_config.rope_parameters["rope_theta"] == 7
    assert config.vision_config.hidden_size == config.text_config.hidden_size == 32


def test_a_folder_with_tekken_json_gives_transformers_own_tokenizer(tmp_path, monkeypatch):
    save(tmp_path, "mistral3")
    (tmp_path / "tekken.json").write_text("{}")
    # As if mistral-common were installed. Its class is then transformers' choice.
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral3", "MistralCommonBackend")
    with mock.patch("transformers.tokenization_mistral_common.MistralCommonBackend.from_pretrained") as theirs:
        assert transformers.AutoTokenizer.from_pretrained(tmp_path) is theirs.return_value
    tokenizer = vocabulary.load_tokenizer(ModelArguments(model=str(tmp_path), added_tokens=["<new>"]))
    assert tokenizer.encode("<new>") == [tiny.VOCAB] and tokenizer.chat_template == tiny.TEMPLATE
