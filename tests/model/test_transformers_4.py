"""A saved model gives the same logits in transformers 4.57, which servers and converters still use.

Version 4.57 runs in one process of its own: this file as a script, which answers one line of JSON
with another.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import classifiers
import jobs
import pytest
import tiny
import torch
import transformers

INSTALLED = Path(os.environ.get("TRANSFORMERS_4_FOLDER", Path(sys.prefix, "transformers-4")))
pytestmark = [
    pytest.mark.skipif(
        not (INSTALLED / "transformers").is_dir(),
        reason=f"transformers 4.57 is not in {INSTALLED}. "
        "Run `make test`, or set TRANSFORMERS_4_FOLDER",
    ),
]
IDS = torch.arange(10, 50)[None]

# The bases, in the words of version 4.57.
SIZES = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
TEXT = SIZES | {"rope_theta": 77.0, "head_dim": 8}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
IMAGE = VISION | {"image_size": 16, "patch_size": 4}
LINEAR = {"rope_type": "linear", "factor": 3.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 3, "long_factor": [3.0] * 3}
GEMMA3 = TEXT | WINDOWS
GEMMA3 |= {"rope_local_base_freq": 20.0, "rope_scaling": LINEAR, "query_pre_attn_scalar": 8}
DYNAMIC = {"type": "dynamic", "factor": 2.0}
MROPE = {"rope_type": "default", "mrope_section": [2, 1, 1]}
BASES = {
    "llama": TEXT | {"rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "mistral": TEXT | {"sliding_window": 5},
    "qwen2": TEXT | {"rope_scaling": YARN},
    "qwen3": TEXT | {"max_position_embeddings": 32, "rope_scaling": DYNAMIC},
    "qwen3_moe": TEXT | EXPERTS,
    "olmo2": TEXT | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "olmo3": TEXT | WINDOWS | {"rope_theta": 5e5, "rope_scaling": YARN},
    "phi": TEXT | {"partial_rotary_factor": 0.25},
    "phi3": {
        **TEXT,
        "partial_rotary_factor": 0.75,
        "rope_scaling": LONGROPE,
        "original_max_position_embeddings": 32,
    },
    "gpt_neox": SIZES | {"rotary_emb_base": 77, "rotary_pct": 0.5},
    "gpt_oss": {
        **TEXT,
        **WINDOWS,
        "num_local_experts": 4,
        "rope_scaling": YARN | {"truncate": False},
    },
    "gemma3_text": GEMMA3,
    "gemma3": {"text_config": GEMMA3, "vision_config": IMAGE, "mm_tokens_per_image": 4},
    "mamba2": {
        **SIZES,
        "num_heads": 8,
        "head_dim": 8,
        "n_groups": 1,
        "state_size": 8,
        "chunk_size": 16,
    },
    "granitemoehybrid": {
        **TEXT,
        **MAMBA,
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "rope",
    },
    "qwen3_vl_moe": {
        "text_config": TEXT | EXPERTS | {"rope_scaling": MROPE},
        "vision_config": {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "patch_size": 4,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [0],
        },
    },
}


# ---------------------------------------------------------------- in either version


def auto_class(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def write_model(folder, family, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = auto_class(config).from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def read_logits(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = auto_class(config).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        return model(input_ids=IDS, use_cache=False).logits.tolist()


def read_labels(folder, texts):
    classify = transformers.pipeline("text-classification", folder, batch_size=len(texts))
    return [[found["label"], round(found["score"], 4)] for found in classify(texts)]


def serve():
    assert transformers.__version__.startswith("4.57.")
    answers = sys.stdout
    sys.stdout = sys.stderr  # so that nothing that transformers prints is taken for an answer
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = {"result": globals()[name](*arguments)}
        except Exception as error:
            answer = {"error": repr(error)}
        print(json.dumps(answer), file=answers, flush=True)


# ---------------------------------------------------------------- in version 5


class Version4:
    def __init__(self, process):
        self.process = process

    def call(self, function, folder, *arguments):
        request = json.dumps([function.__name__, str(folder), *arguments])
        print(request, file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer["result"]

    def base(self, folder, family):
        self.call(write_model, folder, family, BASES[family])
        tiny.tokenizer().save_pretrained(folder)
        return folder

    def logits(self, folder):
        return torch.tensor(self.call(read_logits, folder))

    def assert_agrees(self, folder):
        assert tiny.error(self.logits(folder), torch.tensor(read_logits(folder))) < 1e-5


@pytest.fixture(scope="module")
def old():
    support = Path(jobs.__file__).parent  # this file imports from there
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(INSTALLED), str(support)]),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__], env=env, text=True, **pipes) as process:
        yield Version4(process)
        process.kill()  # the workers that a run forks may still hold its input open


def export(model, output, *flags):
    jobs.run("--model", model, "--output_dir", output, *flags, script="export")
    return output


def train(chats, output, *flags):
    jobs.run(*chats, "--max_steps", 1, "--global_batch_size", 1, "--output_dir", output, *flags)
    return output


def config_in_5(folder):
    """The config without what an export sets: its path, its dtype, and the tying for 4.57."""
    settings = transformers.AutoConfig.from_pretrained(folder).to_dict()
    del settings["_name_or_path"]
    settings.get("text_config", {}).pop("tie_word_embeddings", None)
    for part in (settings, settings.get("text_config", {}), settings.get("vision_config", {})):
        part.pop("dtype", None)
    return settings


@pytest.mark.parametrize("family", BASES)
def test_an_export_gives_the_logits_of_its_base(family, old, tmp_path, capsys):
    base = old.base(tmp_path / "base", family)
    result = export(base, tmp_path / "result")
    assert torch.equal(old.logits(result), old.logits(base))
    assert "version 4" not in capsys.readouterr().err

    assert config_in_5(result) == config_in_5(base)
    assert read_logits(result) == read_logits(base)


@pytest.mark.parametrize(
    "family, flags", [("llama", ["--use_lora", "--merge_lora"]), ("gemma3", [])]
)
def test_a_trained_model_agrees(family, flags, old, chats, tmp_path):
    base = old.base(tmp_path / "base", family)
    old.assert_agrees(train(chats, tmp_path / "run", "--model", base, *flags))


@pytest.mark.parametrize("kind", ["llama", "roberta", "modernbert"])
def test_a_classifier_agrees(kind, old, tmp_path):
    auto = transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModel
    base = classifiers.save(tmp_path / "base", classifiers.model(kind, auto))
    run = str(classifiers.train(base, tmp_path / "run"))
    assert old.call(read_labels, run, classifiers.TEXTS) == read_labels(run, classifiers.TEXTS)


def test_a_model_from_scratch_agrees(old, chats, model_dir, tmp_path):
    overrides = (
        "hidden_size=32,intermediate_size=48,num_hidden_layers=1,num_attention_heads=4,"
        "num_key_value_heads=2,initializer_range=0.2,rope_theta=50.0,"
        f"rope_parameters={json.dumps(LINEAR)}"
    )
    flags = ["--from_scratch", "--model_type", "llama", "--tokenizer_name", model_dir]
    flags += ["--config_overrides", overrides]
    old.assert_agrees(train(chats, tmp_path / "run", *flags))


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "phi"])
def test_a_second_generation_keeps_nothing_of_the_rope_before(family, old, chats, tmp_path):
    first = export(old.base(tmp_path / "base", family), tmp_path / "first")
    rope = {"rope_type": "default", "rope_theta": 9.0}
    if family != "llama":
        rope["partial_rotary_factor"] = 0.75
    overrides = f"rope_parameters={json.dumps(rope)}"
    second = train(chats, tmp_path / "second", "--model", first, "--config_overrides", overrides)
    assert config_in_5(second)["rope_parameters"] == rope
    old.assert_agrees(second)


@pytest.mark.parametrize("tied", [True, False])
def test_export_mends_a_model_that_only_version_5_reads_rightly(tied, old, tmp_path):
    text = SIZES | {"model_type": "llama", "rope_theta": 77.0, "tie_word_embeddings": False}
    vision = IMAGE | {"model_type": "clip_vision_model"}
    earlier = tmp_path / "earlier"
    settings = {"text_config": text, "vision_config": vision, "tie_word_embeddings": tied}
    write_model(earlier, "llava", settings)
    tiny.tokenizer().save_pretrained(earlier)
    mended = export(earlier, tmp_path / "mended")
    old.assert_agrees(mended)
    assert read_logits(mended) == read_logits(earlier)


def test_every_part_of_a_wrapper_opens_in_the_dtype_that_was_saved(old, tmp_path):
    half = export(old.base(tmp_path / "base", "gemma3"), tmp_path / "half", "--save_dtype", "bf16")
    old.assert_agrees(export(half, tmp_path / "full"))


def test_what_version_4_has_no_name_for_gets_a_note(tmp_path, capsys):
    rope = {"full_attention": {"rope_type": "default"}, "sliding_attention": dict(LINEAR)}
    export(tiny.save(tmp_path / "base", "gemma3_text", rope_parameters=rope), tmp_path / "result")
    notes = capsys.readouterr().err
    assert "version 4 would not follow the RoPE scaling of its sliding layers" in notes


if __name__ == "__main__":
    serve()
