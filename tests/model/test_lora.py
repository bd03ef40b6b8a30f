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

from packtrain import train
from packtrain.console import UserError
from packtrain.flags.run import ModelArguments
from packtrain.model import loading, unlearned_tokens

IDS = torch.tensor([[4, 20, 30, 5, 262, 40]])


def opened(folder):
    return loading.load_for_inference(
        ModelArguments(model=str(folder)).source, "cpu", torch.float32
    )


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
            with_weights=not args.dry_run,
            stop_token_ids=stops,
        )
        for parameter in model.parameters():
            # B starts at zero
            parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        return model

    stock = adapter()
    stock.set_attn_implementation("eager")
    # With token 5.
    pairs = [
        (ids % 12, labels - (labels >= 0) * (ids - ids % 12)) for ids, labels in with_prefixes()
    ]
    check(stock, *fast(adapter()), pairs)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "phi"])  # tied; and untied, with a bias
def test_an_adapter_with_new_tokens_opens_merges_and_continues(family, chats, tmp_path):
    base, run = tiny.save(tmp_path / "base", family), tmp_path / "run"
    flags = [
        *chats,
        "--split",
        "8,2",
        "--max_steps",
        3,
        "--learning_rate",
        1e-2,
        "--precision",
        "fp32",
    ]
    jobs.run(
        "--model",
        base,
        *flags,
        "--output_dir",
        run,
        "--use_lora",
        "--lora_rank",
        2,
        "--added_tokens",
        "yes",
    )
    config = json.loads((run / "adapter_config.json").read_text())
    assert config["r"] == 2 and all(
        ids == [5, 262] for ids in config["trainable_token_indices"].values()
    )
    assert sum(x.numel() for x in jobs.weights(run).values()) < 3000

    expected = peft.AutoPeftModelForCausalLM.from_pretrained(run)(IDS).logits
    assert tiny.error(tiny.model(family)(IDS[:, :4]).logits, expected[:, :4, :262]) > 0.01
    jobs.run("--model", run, "--merge_lora", "--output_dir", tmp_path / "merged", script="export")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for model in (merged, opened(run), opened(run / "checkpoint-3")):
        assert tiny.error(model(IDS).logits, expected) < 1e-5
        assert 5 in model.generation_config.eos_token_id

    jobs.run(
        "--model",
        run,
        *flags,
        "--output_dir",
        tmp_path / "more",
        "--learning_rate",
        0,
        "--merge_lora",
    )
    losses = [
        jobs.records(folder, "validation")[-1]["eval_loss"] for folder in (run, tmp_path / "more")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert tiny.error(opened(tmp_path / "more")(IDS).logits, expected) < 1e-5
    with pytest.raises(UserError, match="--lora_rank can't change"):
        jobs.run("--model", run, *flags, "--output_dir", tmp_path / "other", "--lora_rank", 4)


@pytest.mark.slow
@pytest.mark.parametrize("held", [[], ["--load_in_4bit"]])
def test_dora_and_rslora_start_as_the_base_and_end_as_stock_peft_has_them(
    model_dir, chats, tmp_path, held, capsys
):
    flags = ["--model", model_dir, *chats, "--split", "8,2", *held]
    before = jobs.run(*flags, "--eval_only")["eval_loss"]
    flags += [
        "--use_lora",
        "--max_steps",
        2,
        "--learning_rate",
        1e-2,
        "--eval_on_start",
        "--output_dir",
        tmp_path,
    ]
    after = jobs.run(*flags, "--use_dora", "--use_rslora")["eval_loss"]
    assert "has not learned: '<|im_end|>'." in capsys.readouterr().out
    assert (
        jobs.records(tmp_path, "validation")[0]["eval_loss"] == pytest.approx(before, rel=1e-6)
        and after < before
    )
    jobs.run(
        "--model", tmp_path, "--merge_lora", "--output_dir", tmp_path / "merged", script="export"
    )
    merged = jobs.run("--model", tmp_path / "merged", *chats, "--split", "8,2", "--eval_only")
    assert merged["eval_loss"] == pytest.approx(after, rel=1e-5)
    with pytest.raises(UserError, match="--use_rslora was True and is now False"):
        jobs.run(*flags, "--use_dora", "--max_steps", 3)
    if not held:
        stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)
        layer = stock.base_model.model.model.layers[0].mlp.up_proj
        assert layer.scaling["default"] == 32 / 16**0.5 and layer.use_dora["default"]
        assert tiny.error(opened(tmp_path)(IDS[:, :4]).logits, stock(IDS[:, :4]).logits) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("held", [[], ["--load_in_4bit"]])
def test_use_lora_false_merges_an_adapter_and_trains_all_weights(model_dir, chats, tmp_path, held):
    flags, targets = (
        [*chats, "--split", "8,2", "--max_steps", 1],
        ["--lora_target_modules", r".*\.[qv]_proj"],
    )
    adapter, full = tmp_path / "adapter", tmp_path / "full"
    end = jobs.run(
        "--model", model_dir, *flags, *targets, *held, "--use_lora", "--output_dir", adapter
    )["eval_loss"]
    jobs.run("--model", adapter, *flags, *targets, "--dry_run")
    with pytest.raises(UserError, match="--lora_target_modules can't change"):
        jobs.run("--model", adapter, *flags, "--lora_target_modules", "q_proj", "--dry_run")
    flags += ["--model", adapter, "--use_lora", "false"]
    jobs.run(*flags, "--dry_run")
    jobs.run(*flags, "--eval_on_start", "--output_dir", full)
    assert jobs.records(full, "validation")[0]["eval_loss"] == pytest.approx(end, rel=1e-6)
    assert (
        jobs.records(full)[0]["learning_rate"] == 2e-5
        and "--use_lora false" in (full / "README.md").read_text()
    )
    before, after = opened(adapter).state_dict(), jobs.weights(full)
    assert after.keys() == jobs.weights(model_dir).keys()
    assert held or not any(torch.equal(before[name], after[name]) for name in after)


@pytest.mark.slow
def test_the_base_is_frozen_in_bf16_and_the_adapter_is_not(model_dir, chats, tmp_path, monkeypatch):
    seen, build = set(), train.build_optimizer
    monkeypatch.setattr(
        train,
        "build_optimizer",
        lambda net, args: (
            seen.update((p.requires_grad, p.dtype) for p in net.parameters()) or build(net, args)
        ),
    )
    jobs.run(
        "--model",
        model_dir,
        *chats,
        "--output_dir",
        tmp_path,
        "--use_lora",
        "--precision",
        "bf16",
        "--max_steps",
        1,
    )
    assert seen == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.slow
def test_an_end_token_that_the_base_never_learned_is_learned(tmp_path):
    model = tiny.model("mistral")
    model.lm_head.weight.data[2:6] = 0  # as base models leave their chat tokens
    model.save_pretrained(tiny.save(tmp_path / "base", "mistral"))
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "ping", "completion": "pong"}))
    jobs.run(
        "--model", tmp_path / "base", "--data", tmp_path / "data.jsonl", "--cache_dir", tmp_path, "--use_lora",
        "--max_steps", 60, "--learning_rate", 1e-2, "--output_dir", tmp_path / "run",
    )  # fmt: skip
    tokenizer = tiny.tokenizer()
    output = opened(tmp_path / "run").generate(
        torch.tensor([tokenizer.encode("ping")]), max_new_tokens=20
    )
    assert tokenizer.decode(output[0]) == "pingpong</s>"


def base_with_unlearned_tags(folder):
    """<think> has a zero row, </think> the row of a spare token, and the letter q is zero too. <a> is learned."""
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
    return [
        "--model",
        folder,
        "--data",
        data,
        "--cache_dir",
        folder,
        "--use_lora",
        "--learning_rate",
        1e-2,
    ]


def trained_rows(folder):
    return json.loads((folder / "adapter_config.json").read_text())["trainable_token_indices"][
        "lm_head"
    ]


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
        "--model",
        tmp_path / "adapter",
        "--merge_lora",
        "--output_dir",
        tmp_path / "merged",
        script="export",
    )
    for model in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        opened(tmp_path / "adapter"),
    ):
        assert tiny.error(model(IDS[:, :4]).logits, adapter(IDS[:, :4]).logits) < 1e-5
