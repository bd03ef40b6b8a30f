"""A model's identity, what a result keeps of its base, stored formats, and others' adapters."""

import copy
import json
import os
import re
import shutil
import subprocess
from unittest import mock

import huggingface_hub
import jobs
import model_types
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file

from packtrain import disk
from packtrain.console import UserError
from packtrain.flags.run import ModelArguments
from packtrain.flags.specs import ModelSource, TuningSpec
from packtrain.model import checkpoint, configs, loading, model_files, quantization, uploading
from packtrain.model.origin import origin_of

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning")]  # peft's
IDS = torch.arange(10, 22)[None]


def identity(folder):
    return model_files.model_identity(ModelSource(name=str(folder)))


def opened(folder, **flags):
    source = ModelArguments(model=str(folder), **flags).source
    return loading.load_for_inference(source, "cpu", torch.float32)


def train(model, chats, output, *flags):
    one_step = ["--max_steps", 1, "--global_batch_size", 1]
    return jobs.run("--model", model, *chats, *one_step, "--output_dir", output, *flags)


def export(model, output, *flags):
    jobs.run("--model", model, "--output_dir", output, *flags, script="export")
    return output


def rewrite(folder, weights):
    save_file(
        {name: x.clone() for name, x in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


# ---------------------------------------------------------------- identity


def test_an_identity_follows_the_content_and_not_the_path_or_the_sharding(model_dir, tmp_path):
    model = tiny.model()
    model.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert identity(tmp_path / "shards") == identity(model_dir) == identity(f"{model_dir}/")
    model.model.embed_tokens.weight.data[131, 7] += 1e-3
    model.save_pretrained(tmp_path / "nudged")
    edit(tmp_path / "shards/config.json", rms_norm_eps=0.1)
    identities = {identity(model_dir), identity(tmp_path / "nudged"), identity(tmp_path / "shards")}
    assert len(identities) == 3


def test_a_large_model_is_sampled(tmp_path, monkeypatch):
    size = 140 * 10**9 // 700
    read = []
    sample = disk.sample
    header = json.dumps(
        {f"w{i}": {"data_offsets": [i * size, (i + 1) * size]} for i in range(700)}
    ).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)

    class Counting:
        def seek(self, _):
            pass

        def read(self, count):
            return read.append(count) or b""

    monkeypatch.setattr(disk, "sample", lambda file, *more: sample(Counting(), *more))
    identity(tmp_path)
    assert 700 <= len(read) < 20_000 and sum(read) < 140e6


def test_a_models_origin_outlasts_an_adapter_a_copy_and_a_merge(model_dir):
    source = ModelSource(name=str(model_dir))
    tuning = TuningSpec(use_lora=True)
    config = configs.load_config(source)
    adapter = loading.load_model(source, tuning, config, tiny.tokenizer(), with_weights=True)
    origin = origin_of(adapter)
    assert origin.identity == identity(model_dir) and origin.rows_as_stored == tiny.VOCAB
    assert origin_of(copy.deepcopy(adapter)) is origin
    assert origin_of(loading.merged(adapter, lambda *_: None)) is origin
    assert origin_of(tiny.model()).identity is None  # made by hand


def test_an_adapter_knows_its_base(chats, tmp_path, capsys):
    base = tmp_path / "base"
    adapter = tmp_path / "adapter"
    train(tiny.save(base), chats, adapter, "--use_lora")
    before = identity(adapter)
    edit(
        adapter / "adapter_config.json",
        base_model_name_or_path=str(base.rename(tmp_path / "moved")),
    )
    assert identity(adapter) == before
    merged = export(adapter, tmp_path / "merged", "--merge_lora")
    assert "base_identity" not in (merged / "config.json").read_text()
    rewrite(
        tmp_path / "moved", {name: x * 1.01 for name, x in jobs.weights(tmp_path / "moved").items()}
    )
    assert identity(adapter) != before
    with pytest.raises(UserError, match=r"moved has changed since .* --allow_base_change"):
        opened(adapter)
    train(adapter, chats, tmp_path / "more", "--allow_base_change")
    assert "may not fit together" in capsys.readouterr().err
    opened(tmp_path / "more")


def test_the_hub_is_asked_once_a_minute_for_a_commit_and_for_each_file(monkeypatch):
    resolve = mock.Mock(return_value="main")
    download = mock.Mock(side_effect=huggingface_hub.errors.EntryNotFoundError("no such file"))
    clock = mock.Mock(**{"monotonic_ns.return_value": 0})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "resolve_revision", resolve)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(model_files, "time", clock)
    source = ModelSource(name="me/asked-often")

    for seconds, requests in [(0, 1), (59, 1), (61, 2)]:
        clock.monotonic_ns.return_value = seconds * 10**9
        assert model_files.adapter_base(source) is None
        assert resolve.call_count == download.call_count == requests


def test_an_upload_makes_the_process_ask_the_hub_again(tmp_path, monkeypatch):
    resolve = mock.Mock(return_value="main")
    monkeypatch.setattr(huggingface_hub, "resolve_revision", resolve)
    monkeypatch.setattr(huggingface_hub, "HfApi", mock.MagicMock())
    monkeypatch.setattr(model_files, "_period", lambda: 0)
    huggingface_hub.HfApi().create_repo().repo_id = "me/pushed"
    source = ModelSource(name="me/pushed")

    model_files.hub_options(source, source.name)
    with uploading.pushing(tmp_path, source.name, True, None):
        model_files.hub_options(source, source.name)
    assert resolve.call_count == 1
    model_files.hub_options(source, source.name)
    assert resolve.call_count == 2


def test_an_adapter_opens_a_hub_base_at_the_commit_that_it_was_trained_on(
    chats, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cache = tmp_path / "hub"
    flags = [*chats[:4], "--cache_dir", tmp_path / "hub"]

    def release(commit, **changes):
        folder = cache / "models--me--base/snapshots" / commit
        tiny.save(folder, **changes)
        (folder / "LICENSE").write_text(commit)
        (cache / "models--me--base/refs").mkdir(exist_ok=True)
        (cache / "models--me--base/refs/main").write_text(commit)

    release("a" * 40)
    train("me/base", flags, tmp_path / "adapter", "--use_lora")
    expected = opened(tmp_path / "adapter", cache_dir=str(cache))(IDS).logits
    release("b" * 40, initializer_range=0.5)
    merged = export(tmp_path / "adapter", tmp_path / "merged", "--merge_lora", *flags[4:])
    assert torch.equal(opened(merged)(IDS).logits, expected)
    assert (merged / "LICENSE").read_text() == "a" * 40


# ---------------------------------------------------------------- a result is whole


def published(folder, family):
    """A model as on the Hub: mostly bf16, with a layer that transformers skips, and more files."""
    if family in model_types.FAMILIES:
        model_types.save(folder, family)
    elif family == "ernie4_5_moe":
        experts = {"moe_num_experts": 4, "moe_k": 2, "moe_layer_start_index": 0}
        tiny.save(folder, family, **experts, moe_intermediate_size=16, intermediate_size=32)
    else:
        tiny.save(folder, family)
    weights = jobs.weights(folder)
    exact = (
        "A_log",
        "e_score_correction_bias",
        "1.post_attention_layernorm.weight",
        "1.self_attn.o_proj.weight",
    )
    stored = {name: x if name.endswith(exact) else x.bfloat16() for name, x in weights.items()}
    stored |= {
        name.replace("layers.1.", "layers.2."): x
        for name, x in stored.items()
        if "model.layers.1." in name
    }
    rewrite(folder, stored | {"mtp.fc.weight": torch.randn(4, 4).bfloat16()})
    edit(folder / "config.json", dtype="bfloat16")
    for name in ("tokenizer.model", "merges.txt", "LICENSE.txt"):
        (folder / name).write_text(name)
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    return folder


@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_moe", "gemma3", "ernie4_5_moe", "mixtral"])
def test_a_result_has_all_the_files_and_weights_of_its_base(family, chats, tmp_path):
    base = published(tmp_path / "base", family)
    files = set(os.listdir(base))
    weights = {name: x.clone() for name, x in jobs.weights(base).items()}
    (base / "my notes.txt").write_text("private")
    still = ["--learning_rate", 0, "--save_dtype", "bf16"]
    train(base, chats, tmp_path / "adapter", "--use_lora", "--freeze_embedding", *still)
    merged = export(tmp_path / "adapter", tmp_path / "merged", "--merge_lora", *still[2:])
    train(
        base, chats, tmp_path / "full", *still, "--trainable_modules", "layers.0",
        "--precision", "bf16",
    )  # fmt: skip
    shutil.rmtree(base)  # a checkpoint needs no base
    exported = export(tmp_path / "full/checkpoint-1", tmp_path / "exported", *still[2:])
    for result in (merged, tmp_path / "full", exported):
        assert files <= set(os.listdir(result)) and not (result / "my notes.txt").exists()
        torch.testing.assert_close(jobs.weights(result), weights, rtol=0, atol=0)
        assert (result / "tokenizer.model").read_text() == "tokenizer.model"
        assert json.loads((result / "config.json").read_text())["dtype"] == "bfloat16"
        special_tokens = json.loads((result / "special_tokens_map.json").read_text())
        assert special_tokens["eos_token"] == "<|im_end|>"


def test_unread_weights_join_a_sharded_result_but_layers_that_were_cut_off_do_not(
    chats, tmp_path, monkeypatch
):
    base = published(tmp_path / "base", "llama")
    save = transformers.PreTrainedModel.save_pretrained
    monkeypatch.setattr(
        transformers.PreTrainedModel, "save_pretrained", lambda *a: save(*a, max_shard_size="30KB")
    )
    index = json.loads(
        (export(base, tmp_path / "shards") / "model.safetensors.index.json").read_text()
    )
    assert (
        index["weight_map"].keys()
        == jobs.weights(tmp_path / "shards").keys()
        == jobs.weights(base).keys()
    )
    train(base, chats, tmp_path / "cut", "--config_overrides", "num_hidden_layers=1")
    assert not [
        name for name in jobs.weights(tmp_path / "cut") if "layers.1" in name or "layers.2" in name
    ]


def test_the_tokenizer_is_written_as_transformers_4_reads_it(tmp_path):
    """Set PACKTRAIN_TRANSFORMERS_4 to a Python that has that version, and it opens them too."""
    letters = ["<pad>", "<eos>", "<bos>", "<unk>", "<s>", "</s>", "<mask>", "▁", "a", "b"]
    vocab = {"vocab": {token: i for i, token in enumerate(letters)}, "merges": []}
    tokenizers = [
        tiny.tokenizer(),
        transformers.GemmaTokenizer(**vocab),
        transformers.LlamaTokenizer(**vocab, add_bos_token=True),
        transformers.LlamaTokenizer(**vocab, add_bos_token=False),
        transformers.Qwen2Tokenizer(**vocab),
        transformers.RobertaTokenizer(**vocab),
    ]
    code = "import sys, transformers as t\n"
    code += "for x in sys.argv[1:]: print(t.AutoTokenizer.from_pretrained(x).encode('ab<x>'))"
    expected = []
    results = []
    for number, tokenizer in enumerate(tokenizers):
        tokenizer.add_special_tokens({"extra_special_tokens": ["<x>"]})
        tiny.model(vocab_size=270).save_pretrained(tmp_path / f"{number}")
        tokenizer.save_pretrained(tmp_path / f"{number}")
        results.append(export(tmp_path / f"{number}", tmp_path / f"{number} exported"))
        saved = json.loads((results[-1] / "tokenizer_config.json").read_text())
        assert saved["additional_special_tokens"] == ["<x>"] and "extra_special_tokens" not in saved
        assert saved["tokenizer_class"] != "TokenizersBackend"
        assert "<x>" in str(saved["added_tokens_decoder"])
        before, after = map(
            transformers.AutoTokenizer.from_pretrained, (tmp_path / f"{number}", results[-1])
        )
        assert after("ab<x>", "a") == before("ab<x>", "a")
        assert after.all_special_tokens == before.all_special_tokens
        expected.append(str(before.encode("ab<x>")))
    if python := os.environ.get("PACKTRAIN_TRANSFORMERS_4"):
        printed = subprocess.check_output([python, "-c", code, *results], text=True)
        assert printed.splitlines() == expected


# One rope, and one for each kind of layer.
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_long_rows_get_a_note_whose_rope_scaling_is_trained_and_saved(
    family, chats, tmp_path, capsys
):
    rope = {}
    if family == "llama":
        rope["rope_parameters"] = {"rope_type": "default", "rope_theta": 77.0}
    base = tiny.save(tmp_path / "base", family, max_position_embeddings=40, **rope)
    plain = jobs.run("--model", base, *chats, "--eval_only")["eval_loss"]
    [overrides] = set(
        re.findall(r"than the 40 positions .* --config_overrides '(.*)'", capsys.readouterr().err)
    )
    flags = ["--config_overrides", overrides, "--validation_file", chats[1], "--learning_rate", 0]
    (tmp_path / "other.txt").write_text("Other text than what is held out.")
    other = ["--data", tmp_path / "other.txt", *chats[2:]]
    trained = train(base, other, tmp_path / "full", *flags)["eval_loss"]
    train(base, other, tmp_path / "adapter", *flags, "--use_lora")
    assert "positions" not in capsys.readouterr().err and trained != pytest.approx(plain, rel=1e-5)
    expected = opened(tmp_path / "adapter")(IDS).logits
    for result in (
        tmp_path / "full",
        export(tmp_path / "adapter", tmp_path / "merged", "--merge_lora"),
    ):
        stock = transformers.AutoModelForCausalLM.from_pretrained(result)
        assert "yarn" in str(stock.config.rope_parameters)
        assert tiny.error(stock(IDS).logits, expected) < 1e-5
        assert family != "llama" or stock.config.rope_parameters["rope_theta"] == 77
    again = jobs.run("--model", result, *chats, "--eval_only", "--attention", "stock")
    assert again["eval_loss"] == pytest.approx(trained, rel=1e-5)
    with pytest.raises(UserError, match="than the 256 positions that the model has"):
        configs.sequence_limit(tiny.config("gpt2"), 257)


# ---------------------------------------------------------------- stored formats


def test_fp8_blocks_may_be_cut_short_at_the_edge(tmp_path):
    """48 rows in blocks of 32. The unread layer is dequantized too, as the result has no scales."""
    base = published(tmp_path / "base", "llama")
    stored = jobs.weights(base)
    expected = {name: x.float() for name, x in jobs.weights(base).items()}
    for name in [name for name in stored if "mlp" in name]:
        scales = 2.0 ** -torch.randint(3, 9, [-(-size // 32) for size in stored[name].shape])
        each = torch.kron(scales, torch.ones(32, 32))[: len(stored[name]), : stored[name].shape[1]]
        stored[name] = (stored[name] / each).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        expected[name] = stored[name].float() * each
    rewrite(base, stored)
    edit(
        base / "config.json",
        quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]},
    )
    edit(base / "generation_config.json", top_k=7, do_sample=True, _from_model_config=False)
    result = export(base, tmp_path / "result")
    torch.testing.assert_close(jobs.weights(result), expected, rtol=0, atol=0, check_dtype=False)
    assert transformers.GenerationConfig.from_pretrained(result).top_k == 7


def test_experts_that_transformers_4_stored_in_4_bits_are_named_as_the_cause(tmp_path):
    base = model_types.save(tmp_path, "qwen3_moe")
    quantize = quantization.bitsandbytes().functional.quantize_4bit
    stored = jobs.weights(base)
    for name in [name for name in stored if "_proj" in name]:
        stored[name], state = quantize(stored[name], blocksize=64, quant_type="nf4")
        stored |= {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    rewrite(base, stored)
    edit(
        base / "config.json",
        quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True},
    )
    with pytest.raises(UserError, match="stores its experts in 4 bits"):
        opened(base)


# ---------------------------------------------------------------- adapters from elsewhere


def outside(base, folder, rows=None, **options):
    """Saves an adapter as stock peft makes it, and returns its logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tokenizer = tiny.tokenizer()
    if rows:
        tokenizer.add_tokens(["<tide>"] * (rows > tiny.VOCAB))
        model.resize_token_embeddings(rows)
        tokenizer.save_pretrained(folder)
    options = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "v_proj"]} | options
    adapter = peft.get_peft_model(model, peft.LoraConfig(**options))
    for parameter in adapter.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapter.save_pretrained(folder)
    return adapter.eval()(IDS).logits


@pytest.fixture(scope="module")
def bases(tmp_path_factory, model_dir):
    return {
        "llama": model_dir,
        "phi": tiny.save(tmp_path_factory.mktemp("phi"), "phi", vocab_size=270),
    }


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "llama",
            {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True},
        ),
        (
            "llama",
            {
                "layers_to_transform": [1],
                "layers_pattern": "layers",
                "use_dora": True,
                "lora_dropout": 0.5,
            },
        ),
        (
            "llama",
            {
                "target_modules": r".*_proj",
                "exclude_modules": ["k_proj"],
                "init_lora_weights": "gaussian",
            },
        ),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"init_lora_weights": "pissa"}),
        ("llama", {"init_lora_weights": "olora"}),
        ("llama", {"target_modules": [], "target_parameters": ["mlp.up_proj.weight"]}),
        ("phi", {"bias": "all", "init_lora_weights": "orthogonal"}),
        ("phi", {"bias": "lora_only", "lora_bias": True}),
        ("llama", {"rows": 263, "trainable_token_indices": [11, 262]}),
        ("llama", {"rows": 320}),  # frozen, and padded
        ("phi", {"rows": 272, "modules_to_save": ["embed_tokens", "lm_head"]}),
        # Cut down to the tokenizer.
        ("phi", {"rows": 262, "target_modules": ["embed_tokens", "lm_head"]}),
    ],
)
def test_an_outside_adapter_has_pefts_logits_merged_and_trained_on(
    bases, chats, tmp_path, family, options
):
    expected = outside(bases[family], tmp_path / "adapter", **options)
    train(tmp_path / "adapter", chats, tmp_path / "more", "--learning_rate", 0)
    merged = export(tmp_path / "more", tmp_path / "merged", "--merge_lora")
    for model in (
        opened(tmp_path / "adapter"),
        transformers.AutoModelForCausalLM.from_pretrained(merged),
    ):
        assert tiny.error(model(IDS).logits, expected) < 1e-5


def test_any_other_setting_is_refused_by_name(model_dir, tmp_path):
    outside(model_dir, tmp_path)
    plain = (tmp_path / "adapter_config.json").read_text()
    for name, value in {
        "layer_replication": [[0, 2], [1, 2]],
        "alora_invocation_tokens": [4],
        "lora_bias": True,
        "init_lora_weights": "pissa_niter_4",
        "task_type": "SEQ_CLS",
        "use_qalora": True,
        "arrow_config": {"top_k": 2},
        "of_a_later_peft": True,
    }.items():
        (tmp_path / "adapter_config.json").write_text(json.dumps(json.loads(plain) | {name: value}))
        with pytest.raises(UserError, match=f"sets {name} "):
            opened(tmp_path)


# ---------------------------------------------------------------- from scratch, and the export


def test_a_model_starts_from_scratch_if_transformers_renames_its_private_initializer(
    model_dir, chats, tmp_path
):
    renamed = transformers.PreTrainedModel._init_weights
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(transformers.PreTrainedModel, "_init_weights")
        patch.setattr(
            transformers.PreTrainedModel,
            "_initialize_weights",
            lambda self, x, *_: renamed(self, x),
        )
        train(model_dir, chats, tmp_path, "--from_scratch", "--learning_rate", 0)
    weights = jobs.weights(tmp_path)
    assert weights["model.embed_tokens.weight"].std() == pytest.approx(
        tiny.config().initializer_range, rel=0.1
    )
    assert weights["model.norm.weight"].eq(1).all()


def test_only_a_checkpoint_that_the_run_has_just_written_is_exported_unchecked(
    model_dir, chats, tmp_path
):
    with mock.patch.object(checkpoint, "damage", wraps=checkpoint.damage) as damage:
        train(model_dir, chats, tmp_path / "run")
        assert not damage.called
        train(tmp_path / "run/checkpoint-1", chats, tmp_path / "adapter", "--use_lora")
        assert [call.args[0].parent.name for call in damage.call_args_list] == ["run", "run"]
