"""From a base to a model that servers open: templates, the end token and the card."""

import os
import re
import shutil

import huggingface_hub
import jobs
import peft
import pytest
import tiny
import torch
import transformers

from packtrain import console
from packtrain.flags.specs import ModelSource
from packtrain.model import loading

LENT = "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|done|>{% endfor %}"
LENT += "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def base_model(folder, **changes):
    """With no chat template, and none of ChatML's tokens."""
    tiny.model("llama", **changes).save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(
        (folder / "tokenizer.json").read_text().replace("<|im_", "<|spare_")
    )
    return folder


def train(model, chats, output, *flags):
    two_steps = ["--max_steps", 2, "--warmup_steps", 0]
    return jobs.run("--model", model, *chats, *two_steps, "--output_dir", output, *flags)


@pytest.mark.parametrize("adapter", [[], ["--use_lora", "--merge_lora"]], ids=["full", "lora"])
@pytest.mark.parametrize("template", ["chatml", "lender"])
def test_a_base_model_learns_a_templates_tokens_and_ends_on_its_end_token(
    chats, tmp_path, template, adapter
):
    base = base_model(tmp_path / "base", tie_word_embeddings=False)
    new = ["<|im_start|>", "<|im_end|>"]
    if template == "lender":
        lender = tiny.tokenizer()
        new = ["<|user|>", "<|assistant|>", "<|done|>"]
        template = tmp_path / "lender"
        lender.add_tokens([new[0]])  # not special, as Qwen's <think> is not
        lender.add_tokens([*new[1:], "<|unused|>"], special_tokens=True)
        lender.chat_template = LENT
        lender.save_pretrained(template)
    for name, rate in (("start", 0), ("run", 1e-2)):
        train(
            base, chats, tmp_path / name, "--template", template, "--learning_rate", rate, *adapter
        )
    exported = ["--model", tmp_path / "run/checkpoint-2", "--output_dir", tmp_path / "exported"]
    exported += [*adapter[1:]]
    jobs.run(*exported, script="export")

    for folder in (tmp_path / "run", tmp_path / "exported"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        end = tiny.VOCAB + len(new) - 1
        assert tokenizer.convert_ids_to_tokens(range(tiny.VOCAB, len(tokenizer))) == new
        assert tokenizer.eos_token_id == model.config.eos_token_id == end
        assert end in model.generation_config.eos_token_id
        is_special = not tokenizer.decode([tiny.VOCAB], skip_special_tokens=True)
        assert is_special == (template == "chatml")
        ids = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], return_dict=False)
        assert end in ids and tiny.VOCAB in ids
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        before, after = (
            jobs.weights(tmp_path / run)[name][tiny.VOCAB :] for run in ("start", "run")
        )
        assert (before != after).any(1).all()
    jobs.run(
        "--model", base, "--template", template, "--prompt", "a", "--max_new_tokens", 2,
        script="generate",
    )  # fmt: skip


def test_new_tokens_on_frozen_embeddings_get_a_note(chats, tmp_path, capsys):
    base = base_model(tmp_path / "base")
    for flags in (
        [],
        ["--use_lora"],
        ["--use_lora", "--freeze_embedding"],
        ["--trainable_modules", "layers.1"],
    ):
        train(base, chats, tmp_path / "run", "--template", "chatml", "--dry_run", *flags)
        assert ("won't be learned" in capsys.readouterr().err) == (len(flags) == 2)


def test_a_lender_needs_a_template_and_plain_text_keeps_its_end_token(model_dir, chats, tmp_path):
    with pytest.raises(console.UserError, match="no chat template to borrow"):
        train(model_dir, chats, tmp_path / "run", "--template", base_model(tmp_path / "base"))
    (tmp_path / "text.txt").write_text("some words " * 40)
    train(model_dir, ["--data", tmp_path / "text.txt", *chats[2:]], tmp_path / "run")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run").eos_token == "</s>"


@pytest.mark.distributed
@pytest.mark.parametrize(
    ("family", "modules", "whole"),
    [
        ("llama", "lm_head", "embed_tokens"),  # tied
        ("gpt2", "lm_head", "wte"),
        ("mistral", "lm_head,model.norm", "lm_head|model.norm"),
        ("mistral", "embed_tokens layers.1", "embed_tokens|layers.1"),
    ],
)
def test_whole_modules_are_trained_beside_an_adapter(chats, tmp_path, family, modules, whole):
    base = tiny.save(tmp_path / "base", family, eos_token_id=[2, 5])
    target = "c_attn" if family == "gpt2" else "q_proj"
    flags = ["--use_lora", "--lora_target_modules", target, "--trainable_modules", *modules.split()]
    flags += ["--learning_rate", 1e-2, "--save_steps", 1, "--split", "8,2"]
    scores = train(base, chats, tmp_path / "run", *flags)
    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        train(base, chats, tmp_path / "merged", *flags, "--merge_lora")
    train(base, chats, tmp_path / "merged", *flags, "--merge_lora")
    before = jobs.weights(base)
    after = jobs.weights(tmp_path / "merged")
    changed = {name for name in after if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if re.search(f"{whole}|{target}.weight", name)}
    again = jobs.run("--model", tmp_path / "merged", *chats, "--split", "8,2", "--eval_only")
    assert again["eval_loss"] == pytest.approx(scores["eval_loss"], rel=1e-5)

    stock = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "run"
    )
    ours = loading.load_for_inference(ModelSource(name=str(tmp_path / "run")), "cpu", torch.float32)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    ids = torch.arange(9)[None]
    for model in (stock, ours):
        assert tiny.error(model(input_ids=ids).logits, merged(ids).logits) < 1e-5
    if family == "llama":
        given = ["--model", base, *chats, "--max_steps", 2, "--warmup_steps", 0]
        given += ["--output_dir", tmp_path / "two"]
        dora = [*given, *flags, "--use_dora", "--save_only_model"]
        dora += ["--output_dir", tmp_path / "dora"]
        errors = jobs.launch(tmp_path, {"two": [*given, *flags], "dora": dora}, 2)
        assert errors == {"two": None, "dora": None}
        jobs.run(*dora, "--output_dir", tmp_path / "dora alone")
        jobs.assert_same_run(tmp_path / "two", tmp_path / "run")
        jobs.assert_same_run(tmp_path / "dora", tmp_path / "dora alone")


def test_the_card_has_the_flags_and_metrics_and_replaces_no_file_of_the_users(
    model_dir, chats, tmp_path
):
    scores = train(
        model_dir, chats, tmp_path / "run", "--split", "8,2", "--token", "secret",
        "--share_prefixes", "no",
    )  # fmt: skip
    text = (tmp_path / "run/README.md").read_text()
    assert f"| eval_loss | {scores['eval_loss']:.5g} |" in text and "secret" not in text
    assert "from a local model on local data for 2 steps" in text
    assert huggingface_hub.ModelCard(text).data.base_model is None  # a folder is no name on the Hub
    command = text.partition("python train.py")[2].partition("```")[0].replace("\\", "")
    command = [*re.sub(r"--\w+ \.\.\.", "", command).split(), "--model", model_dir, *chats]
    assert (
        jobs.run(*command, "--output_dir", tmp_path / "again")["eval_loss"] == scores["eval_loss"]
    )

    edited = text + "A licence."
    (tmp_path / "run/README.md").write_text(edited)
    train(model_dir, chats, tmp_path / "run", "--split", "8,2", "--max_steps", 3)
    assert (tmp_path / "run/README.md").read_text() == edited

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/README.md").write_text("my notes")
    for more in ([], ["--overwrite_output_dir"]):
        train(model_dir, chats, tmp_path / "mine", *more)
        assert (tmp_path / "mine/README.md").read_text() == "my notes"
    jobs.run("--model", tmp_path / "mine", "--output_dir", tmp_path / "exported", script="export")
    assert not (tmp_path / "exported/README.md").exists()


def test_odd_names_and_values_train(model_dir, chats, tmp_path):
    pytest.importorskip("tensorboard")
    data = shutil.copy(chats[1], tmp_path / os.fsdecode(b"caf\xe9 '1'.jsonl"))
    flags = ["--data", data, chats[1], *chats[2:], "--split", "8,2"]
    flags += ["--report_to", "tensorboard"]
    train(model_dir, flags, tmp_path / "run", "--added_tokens=-x", "--added_tokens", "a\n```\\é")
    assert (tmp_path / "run/README.md").read_text().count("```") == 2
    with pytest.raises(console.UserError, match=r"UTF-8. Rename --output_dir .*caf"):
        train(model_dir, chats, tmp_path / os.fsdecode(b"caf\xe9"))


def test_a_half_precision_base_is_neither_doubled_nor_rounded_back_in_silence(
    chats, tmp_path, capsys
):
    tiny.model().bfloat16().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    small = ["--learning_rate", 1e-6]
    large = ["--learning_rate", 1e-2]
    half = ["--save_dtype", "bf16"]
    for name, (flags, doubled, erased) in {
        "full": (large, True, False),
        "slight": (small, True, True),
        "half": ([*large, *half], False, False),
        "erased": ([*small, *half], False, True),
        "adapter": (["--use_lora", *small], False, False),
    }.items():
        train(tmp_path / "base", chats, tmp_path / name, *flags)
        said = capsys.readouterr().err
        assert ("--save_dtype bf16 keeps the size" in said) == doubled
        assert ("rounds away much" in said) == erased
    for name, flags, note in [
        ("merged", [], "keeps the size"),
        ("merged in half", half, "bf16 rounds away much"),
    ]:
        flags = ["--model", tmp_path / "adapter", "--merge_lora", *flags]
        jobs.run(*flags, "--output_dir", tmp_path / name, script="export")
        assert note in capsys.readouterr().err
