"""Adapters: exact, stock peft opens them, they merge and continue, and the model learns to stop."""

import json

import jobs
import peft
import pytest
import tiny
import torch
import transformers
from exactness import check, fast, with_prefixes
from samples import chat, write

from packtrain import optimization, train
from packtrain.console import UserError
from packtrain.flags.specs import ModelSource
from packtrain.model import loading, unlearned_tokens

IDS = torch.tensor([[4, 20, 30, 5, 262, 40]])


def opened(folder):
    return loading.load_for_inference(ModelSource(name=str(folder)), "cpu", torch.float32)


@pytest.mark.parametrize(
    ("family", "flags", "stops"),
    [
        ("llama", {}, [2, 5]),
        ("gpt2", {"use_dora": True}, [2]),
        ("gemma2", {"use_rslora": True}, [5]),
        ("phi", {}, [5]),
        ("mistral", {"lora_target_modules": ["lm_head"]}, []),
        ("mistral", {"lora_target_modules": ["lm_head", "q_proj"], "use_dora": True}, []),
    ],
)
def test_an_adapter_has_the_gradients_that_stock_peft_gives(family, flags, stops, tmp_path):
    args = train.Args(model=tiny.save(tmp_path, family), output_dir="-", use_lora=True, **flags)

    def adapter():
        model = loading.load_model(
            args.source,
            args.tuning,
            tiny.config(family),
            tiny.tokenizer(),
            with_weights=True,
            stop_token_ids=stops,
        )
        for parameter in model.parameters():
            # B starts at zero
            parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        return model

    stock = adapter()
    stock.set_attn_implementation("eager")
    # Small ids, so that token 5 is among them.
    pairs = [
        (ids % 12, labels - (labels >= 0) * (ids - ids % 12)) for ids, labels in with_prefixes()
    ]
    check(stock, *fast(adapter()), pairs)


@pytest.mark.parametrize("family", ["llama", "phi"])  # tied; and untied, with a bias
def test_an_adapter_with_new_tokens_opens_merges_and_continues(family, chats, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    run = tmp_path / "run"
    flags = [*chats, "--split", "8,2", "--max_steps", 3, "--learning_rate", 1e-2]
    flags += ["--precision", "fp32"]
    jobs.run(
        "--model", base, *flags, "--output_dir", run, "--use_lora", "--lora_rank", 2,
        "--added_tokens", "yes",
    )  # fmt: skip
    config = json.loads((run / "adapter_config.json").read_text())
    assert config["r"] == 2
    assert all(ids == [5, 262] for ids in config["trainable_token_indices"].values())
    assert sum(x.numel() for x in jobs.weights(run).values()) < 3000

    expected = peft.AutoPeftModelForCausalLM.from_pretrained(run)(IDS).logits
    assert tiny.error(tiny.model(family)(IDS[:, :4]).logits, expected[:, :4, :262]) > 0.01
    jobs.run("--model", run, "--merge_lora", "--output_dir", tmp_path / "merged", script="export")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for model in (merged, opened(run), opened(run / "checkpoint-3")):
        assert tiny.error(model(IDS).logits, expected) < 1e-5
        assert 5 in model.generation_config.eos_token_id

    jobs.run(
        "--model", run, *flags, "--output_dir", tmp_path / "more", "--learning_rate", 0,
        "--merge_lora",
    )  # fmt: skip
    losses = [
        jobs.records(folder, "validation")[-1]["eval_loss"] for folder in (run, tmp_path / "more")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert tiny.error(opened(tmp_path / "more")(IDS).logits, expected) < 1e-5
    with pytest.raises(UserError, match="--lora_rank can't change"):
        jobs.run("--model", run, *flags, "--output_dir", tmp_path / "other", "--lora_rank", 4)


@pytest.mark.parametrize("quantized", [[], ["--load_in_4bit"]])
def test_dora_and_rslora_start_as_the_base_and_end_as_stock_peft_has_them(
    model_dir, chats, tmp_path, quantized, capsys
):
    flags = ["--model", model_dir, *chats, "--split", "8,2", *quantized]
    before = jobs.run(*flags, "--eval_only")["eval_loss"]
    flags += ["--use_lora", "--max_steps", 2, "--learning_rate", 1e-2, "--eval_on_start"]
    flags += ["--output_dir", tmp_path]
    after = jobs.run(*flags, "--use_dora", "--use_rslora")["eval_loss"]
    assert "has not learned: '<|im_end|>'." in capsys.readouterr().out
    assert jobs.records(tmp_path, "validation")[0]["eval_loss"] == pytest.approx(before, rel=1e-6)
    assert after < before
    jobs.run(
        "--model", tmp_path, "--merge_lora", "--output_dir", tmp_path / "merged", script="export"
    )
    merged = jobs.run("--model", tmp_path / "merged", *chats, "--split", "8,2", "--eval_only")
    assert merged["eval_loss"] == pytest.approx(after, rel=1e-5)
    with pytest.raises(UserError, match="--use_rslora was True and is now False"):
        jobs.run(*flags, "--use_dora", "--max_steps", 3)
    if not quantized:
        stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
        layer = stock.base_model.model.model.layers[0].mlp.up_proj
        assert layer.scaling["default"] == 32 / 16**0.5 and layer.use_dora["default"]
        assert tiny.error(opened(tmp_path)(IDS[:, :4]).logits, stock(IDS[:, :4]).logits) < 1e-5


@pytest.mark.parametrize("quantized", [[], ["--load_in_4bit"]])
def test_use_lora_false_merges_an_adapter_and_trains_all_weights(
    model_dir, chats, tmp_path, quantized
):
    flags = [*chats, "--split", "8,2", "--max_steps", 1]
    targets = ["--lora_target_modules", r".*\.[qv]_proj"]
    adapter = tmp_path / "adapter"
    full = tmp_path / "full"
    end = jobs.run(
        "--model", model_dir, *flags, *targets, *quantized, "--use_lora", "--output_dir", adapter
    )["eval_loss"]
    jobs.run("--model", adapter, *flags, *targets, "--dry_run")
    with pytest.raises(UserError, match="--lora_target_modules can't change"):
        jobs.run("--model", adapter, *flags, "--lora_target_modules", "q_proj", "--dry_run")
    flags += ["--model", adapter, "--use_lora", "false"]
    jobs.run(*flags, "--dry_run")
    jobs.run(*flags, "--eval_on_start", "--output_dir", full)
    assert jobs.records(full, "validation")[0]["eval_loss"] == pytest.approx(end, rel=1e-6)
    assert jobs.records(full)[0]["learning_rate"] == 2e-5
    assert "--use_lora false" in (full / "README.md").read_text()
    before = opened(adapter).state_dict()
    after = jobs.weights(full)
    assert after.keys() == jobs.weights(model_dir).keys()
    assert quantized or not any(torch.equal(before[name], after[name]) for name in after)


def test_the_base_is_frozen_in_bf16_and_the_adapter_is_not(model_dir, chats, tmp_path, monkeypatch):
    seen = set()
    build = optimization.build_optimizer

    def noting_dtypes(net, args):
        seen.update((weight.requires_grad, weight.dtype) for weight in net.parameters())
        return build(net, args)

    monkeypatch.setattr(optimization, "build_optimizer", noting_dtypes)
    jobs.run(
        "--model", model_dir, *chats, "--output_dir", tmp_path, "--use_lora", "--precision", "bf16",
        "--max_steps", 1,
    )  # fmt: skip
    assert seen == {(True, torch.float32), (False, torch.bfloat16)}


def test_an_end_token_that_the_base_never_learned_is_learned(tmp_path):
    model = tiny.model("mistral")
    model.lm_head.weight.data[2:6] = 0  # as base models leave their chat tokens
    model.save_pretrained(tiny.save(tmp_path / "base", "mistral"))
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "ping", "completion": "pong"}))
    flags = ["--model", tmp_path / "base", "--data", tmp_path / "data.jsonl", "--use_lora"]
    flags += ["--template", "none"]
    flags += ["--cache_dir", tmp_path, "--max_steps", 60, "--learning_rate", 1e-2]
    jobs.run(*flags, "--output_dir", tmp_path / "run")
    tokenizer = tiny.tokenizer()
    output = opened(tmp_path / "run").generate(
        torch.tensor([tokenizer.encode("ping")]), max_new_tokens=20
    )
    assert tokenizer.decode(output[0]) == "pingpong</s>"


def base_with_unlearned_tags(folder):
    """Save a base and data for it, and return the flags that train it.

    In its head, <think> and the letter q have rows of zeros, and </think> has the row of a spare
    token. <a> is learned.
    """
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<spare>", "<a>"])
    tokenizer.chat_template = tiny.TEMPLATE.replace(
        "{{ m.content }}", "{{ '<think></think><a>' if m.role == 'assistant' }}{{ m.content }}"
    )
    model = tiny.model("mistral", vocab_size=len(tokenizer), sliding_window=None)
    head = model.lm_head.weight.data
    head[[262, *tokenizer.encode("qz")]] = 0
    head[263] = head[264]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    data = write(folder / "data.jsonl", [{"messages": chat("z?", "aq")}])
    flags = ["--model", folder, "--data", data, "--cache_dir", folder]
    return [*flags, "--use_lora", "--learning_rate", 1e-2]


def trained_rows(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    return config["trainable_token_indices"]["lm_head"]


def test_every_supervised_token_that_the_base_never_learned_is_learned(tmp_path):
    flags = base_with_unlearned_tags(tmp_path / "base")
    jobs.run(*flags, "--max_steps", 60, "--output_dir", tmp_path / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    assert tokenizer.decode(trained_rows(tmp_path / "run")) == "<|im_end|>q<think></think>"
    prompt = tokenizer.apply_chat_template(
        chat("z?"), add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    output = opened(tmp_path / "run").generate(prompt, max_new_tokens=9)
    assert tokenizer.decode(output[0, prompt.shape[1] :]) == "<think></think><a>aq<|im_end|>"


@pytest.mark.parametrize("chosen", [[5], []])
def test_a_resumed_run_keeps_the_token_rows_that_it_began_with(tmp_path, monkeypatch, chosen):
    flags = [*base_with_unlearned_tags(tmp_path / "base"), "--max_steps", 3, "--save_steps", 1]
    with monkeypatch.context() as patch:
        patch.setattr(unlearned_tokens, "find", lambda *_: chosen)  # as the first release chose
        jobs.run(*flags, "--output_dir", tmp_path / "unbroken")
        with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
            jobs.run(*flags, "--output_dir", tmp_path / "run")
    jobs.run(*flags, "--output_dir", tmp_path / "run")
    jobs.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied weights
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_an_outside_adapter_on_tied_weights_merges_to_pefts_logits(model_dir, tmp_path, options):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
    adapter = peft.get_peft_model(base, peft.LoraConfig(r=2, **options))
    for parameter in adapter.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapter.save_pretrained(tmp_path / "adapter")
    jobs.run(
        "--model", tmp_path / "adapter", "--merge_lora", "--output_dir", tmp_path / "merged",
        script="export",
    )  # fmt: skip
    for model in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        opened(tmp_path / "adapter"),
    ):
        assert tiny.error(model(IDS[:, :4]).logits, adapter(IDS[:, :4]).logits) < 1e-5
