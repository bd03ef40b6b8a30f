"""Tiny configs of the model types that the tests cover."""

import json
import shutil

import jobs
import pytest
import tiny
import torch
import transformers

from packtrain.inference import sampling
from packtrain.model import older_transformers
from packtrain.training import runs

TEXT = {
    "vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "max_position_embeddings": 256, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
# Deeper than the text model, as a small model's tower is.
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
}
IMAGE = VISION | {"image_size": 16, "patch_size": 4}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
}

FAMILIES = {
    "llama": TEXT | {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "llama4": {
        "text_config": TEXT | EXPERTS | {
            "intermediate_size_mlp": 48, "interleave_moe_layer_step": 2,
            "no_rope_layer_interval": 2, "attention_chunk_size": 8,
        },
        "vision_config": IMAGE | {
            "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16,
        },
    },
    "qwen3": TEXT | {"tie_word_embeddings": True},
    "qwen3_moe": TEXT | EXPERTS | {"moe_intermediate_size": 16},
    "qwen3_5": {
        "text_config": TEXT | HYBRID | {
            "head_dim": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
            "linear_num_key_heads": 2, "linear_num_value_heads": 4,
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1],
            },
        },
        "vision_config": {
            "depth": 4, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4,
            "out_hidden_size": 32, "num_position_embeddings": 16,
        },
    },
    "gemma3": {"text_config": TEXT | WINDOWS, "vision_config": IMAGE, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": TEXT | WINDOWS | {
            "num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2,
            "num_kv_shared_layers": 2, "global_head_dim": 16, "vocab_size_per_layer_input": 272,
            "hidden_size_per_layer_input": 8, "final_logit_softcapping": 3.0,
        },
        "vision_config": VISION | {
            "num_key_value_heads": 2, "head_dim": 16, "patch_size": 4,
            "position_embedding_size": 16, "use_clipped_linears": True,
        },
        "audio_config": VISION | {
            "num_hidden_layers": 1, "subsampling_conv_channels": [8, 4], "output_proj_dims": 16,
        },
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": IMAGE | {"model_type": "pixtral"},
        "tie_word_embeddings": False, "image_token_index": 3,
    },
    "gpt_oss": TEXT | WINDOWS | EXPERTS | {
        "intermediate_size": 32, "max_position_embeddings": 131072,
    },
    "smollm3": TEXT | {"no_rope_layer_interval": 2},
    "olmo3": TEXT | WINDOWS,
    "granitemoehybrid": TEXT | HYBRID | EXPERTS | {
        "shared_intermediate_size": 16, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8,
        "mamba_chunk_size": 16, "logits_scaling": 2.0, "embedding_multiplier": 3.0,
        "tie_word_embeddings": True,
    },
    "glm4_moe": TEXT | ROUTED,
    "deepseek_v3": TEXT | ROUTED | {
        "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8, "v_head_dim": 8, "n_group": 2, "topk_group": 1,
    },
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}  # fmt: skip
IDS = torch.tensor([[4, 20, 30, 5, 60, 40, 21, 22, 23, 24, 25]])
PROCESSOR = '{"size": 16}'


def auto_class(family):
    if "text_config" in FAMILIES[family]:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save(folder, family):
    """Write a tiny model of the family to the folder, with the files that a published one has."""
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


def stopped_and_resumed(folder, *flags):
    """Check that a run resumes exactly. Returns its folder, and its trained model's logits."""
    logits = []
    export = runs.Run.test_and_export

    def keep_logits(run):
        with torch.no_grad(), sampling.on_stock_attention(run.net.bare):
            logits.append(run.net.bare(IDS).logits)
        return export(run)

    flags = [*flags, "--max_steps", 2, "--global_batch_size", 1, "--save_steps", 1]
    flags += ["--precision", "fp32", "--learning_rate", 1e-2, "--weight_decay", 0.1]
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
    """The reply that generate.py writes to "Hi"."""
    flags = ["--model", folder, "--prompt", "Hi", "--max_new_tokens", 4, "--precision", "fp32"]
    jobs.run(*flags, "--output_file", folder / "out.jsonl", script="generate")
    return json.loads((folder / "out.jsonl").read_text())["completion"]


def generated_by_stock(model):
    """The reply that transformers' own generate() writes to "Hi"."""
    tokenizer = tiny.tokenizer()
    messages = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    output = model.generate(
        input_ids=torch.tensor([prompt]), max_new_tokens=4, eos_token_id=[2, 5], do_sample=False
    )
    return tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)
