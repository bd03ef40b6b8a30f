"""train.py as a user runs it, in one process."""

import json
import math
import shutil
from pathlib import Path

import jobs
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from packtrain import cli, train
from packtrain.console import UserError
from packtrain.data import batches, sources
from packtrain.model import loading, tokenization
from packtrain.training import optimization


@pytest.fixture
def flags(model_dir, chats, tmp_path):
    files = ["--model", model_dir, *chats, "--output_dir", tmp_path / "run"]
    return [*files, "--global_batch_size", 4, "--precision", "fp32"]


def packed(flags):
    args = cli.parse(train.Args, flags)
    tokenizer = tokenization.load_tokenizer(args.source)
    return sources.open_data(args, tokenizer, args.max_seq_length, tiny.VOCAB)


def pairs_of(rows):
    examples = [example for row in rows for example in batches.split_row(row)]
    return [(example["input_ids"], example["labels"]) for example in examples]


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 99))
def test_an_epoch_has_each_row_once(rows, size, seed):
    steps = math.ceil(rows / size)
    for first in (1, steps + 1):
        seen = []
        for step in range(first, first + steps):
            seen += batches.step_rows(rows, step, size, seed)
        assert sorted(seen) == list(range(rows))


def test_the_order_of_rows_is_part_of_the_checkpoint_format():
    order = [batches.step_rows(6, step, 4, 42) for step in (1, 2, 3)]
    assert order == [[3, 5, 4, 0], [1, 2], [5, 0, 2, 1]]


@given(st.lists(st.integers(3, 30), min_size=1, max_size=20), st.integers(1, 5), st.integers(1, 4))
def test_ranks_get_every_row_once_and_equal_work(lengths, ranks, size):
    rows = [{"input_ids": [1] * length} for length in lengths]
    by_rank = batches.split_across_ranks(rows, ranks, size)
    assert len({len(micro_batches) for micro_batches in by_rank}) == 1

    lengths_by_rank = []
    for micro_batches in by_rank:
        assert all(1 <= len(group) <= size for group in micro_batches)
        # Only the dummy rows have labels.
        real = [row for group in micro_batches for row in group if "labels" not in row]
        lengths_by_rank.append([len(row["input_ids"]) for row in real])
    assert sorted(length for own in lengths_by_rank for length in own) == sorted(lengths)
    tokens = [sum(own) for own in lengths_by_rank]
    assert max(tokens) - min(tokens) <= max(lengths)


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("linear", None, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", None, [0, 0.5, 1, 0.853553, 0.5, 0.146447]),
        ("cosine_with_restarts", '{"num_cycles": 2}', [0, 0.5, 1, 0.5, 1, 0.5]),
        ("polynomial", '{"power": 2, "lr_end": 0}', [0, 0.5, 1, 0.5625, 0.25, 0.0625]),
        ("constant_with_warmup", None, [0, 0.5, 1, 1, 1, 1]),
        ("constant", None, [1] * 6),
    ],
)
def test_schedules(kind, options, expected):
    warmup = 0 if kind == "constant" else 2
    args = train.Args(
        model="m",
        dry_run=True,
        lr_scheduler_type=kind,
        lr_scheduler_kwargs=options,
        warmup_steps=warmup,
    )
    schedule = optimization.schedule(args, 6)
    assert [schedule(step) for step in range(1, 7)] == pytest.approx(expected, abs=1e-6)


def test_a_run_equals_a_plain_loop_over_single_examples(flags, tmp_path):
    flags += ["--split", "8,1,1", "--max_steps", 5]
    flags += ["--learning_rate", 3e-3, "--weight_decay", 0.5, "--warmup_steps", 1]
    flags += ["--adam_epsilon", 1e-5]  # or Adam would blow rounding up into whole steps
    jobs.run(*flags)
    data = packed(flags)
    stock = tiny.model()
    vectors = [weight for weight in stock.parameters() if weight.dim() == 1]
    matrices = [weight for weight in stock.parameters() if weight.dim() == 2]
    groups = [{"params": vectors, "weight_decay": 0.0}, {"params": matrices, "weight_decay": 0.5}]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, eps=1e-5)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 5)
    rows = data.splits["train"]
    assert len(rows) < 16  # so the run goes into the second epoch
    log = jobs.records(tmp_path / "run")
    assert [record["step"] for record in log] == [1, 2, 3, 4, 5]
    for record in log:
        pairs = pairs_of(rows[i] for i in batches.step_rows(len(rows), record["step"], 4, 42))
        loss = tiny.stock_loss(stock, pairs)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert record["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        assert record["tokens"] == sum(len(ids) for ids, _ in pairs) > record["shared_tokens"] > 0
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    for split in ("validation", "test"):
        (record,) = jobs.records(tmp_path / "run", split)
        expected = tiny.stock_loss(stock, pairs_of(data.splits[split])).item()
        assert record["eval_loss"] == pytest.approx(expected, rel=1e-5)
        assert record["eval_perplexity"] == pytest.approx(math.exp(record["eval_loss"]))

    final = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    flat = [torch.nn.utils.parameters_to_vector(model.parameters()) for model in (final, stock)]
    assert tiny.error(*flat) < 1e-5
    assert final.lm_head.weight is final.model.embed_tokens.weight
    assert set(final.generation_config.eos_token_id) == {2, 5}


@pytest.mark.parametrize(
    "change",
    [
        ["--micro_batch_size", 1],
        ["--micro_batch_size", 3],
        ["--share_prefixes", "false"],
        ["--attention", "stock"],
        ["--gradient_checkpointing"],
        ["--cpu_offload"],
        ["--profile"],
    ],
    ids=str,
)
def test_how_a_step_is_computed_changes_nothing(flags, tmp_path, change):
    flags += ["--split", "8,2", "--max_steps", 3, "--learning_rate", 1e-3]
    jobs.run(*flags)
    jobs.run(*flags, *change, "--output_dir", tmp_path / "other")
    jobs.assert_same_run(tmp_path / "other", tmp_path / "run")
    assert (tmp_path / "other/trace.json").exists() == (change == ["--profile"])


def test_without_block_diagonal_attention_rows_are_sequences(flags, tmp_path):
    jobs.run(*flags, "--max_steps", 1, "--block_diag_attn", "false")
    rows = packed(flags).splits["train"]
    pairs = [(row["input_ids"], row["labels"]) for row in batches.rows_of_step(rows, 1, 4, 42)]
    expected = tiny.stock_loss(tiny.model(), pairs).item()
    assert jobs.records(tmp_path / "run")[0]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        ["--optim", "adafactor"],
        ["--optim", "sgd", "--learning_rate", 0.5],
        ["--precision", "bf16"],
        ["--precision", "fp16"],
    ],
    ids=str,
)
def test_each_optimizer_and_precision_learns_and_resumes(flags, tmp_path, change):
    flags += ["--max_steps", 10, "--learning_rate", 2e-2, "--save_steps", 5, *change]
    jobs.run(*flags)
    log = jobs.records(tmp_path / "run")
    assert log[-1]["loss"] < 0.92 * log[0]["loss"]
    with jobs.stopping_after(7), pytest.raises(jobs.Stopped):
        jobs.run(*flags, "--output_dir", tmp_path / "other")
    jobs.run(*flags, "--output_dir", tmp_path / "other")
    torch.testing.assert_close(
        jobs.weights(tmp_path / "other"), jobs.weights(tmp_path / "run"), rtol=0, atol=0
    )


def test_tiny_updates_add_up_on_a_half_precision_model(flags, tmp_path):
    tiny.model().bfloat16().save_pretrained(tiny.save(tmp_path / "half"))
    flags += ["--model", tmp_path / "half", "--precision", "bf16"]
    jobs.run(*flags, "--learning_rate", 1e-6, "--max_steps", 3)
    before = jobs.weights(tmp_path / "half")["model.norm.weight"]
    after = jobs.weights(tmp_path / "run")["model.norm.weight"]
    assert after.dtype == torch.float32
    assert 0 < (after - before).abs().max() < 1e-5


def test_a_half_precision_file_is_trained_as_float32_would_read_it(flags, tmp_path):
    tiny.model("gemma3_text").bfloat16().save_pretrained(tiny.save(tmp_path / "half"))
    jobs.run(*flags, "--model", tmp_path / "half", "--eval_only")
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "half", dtype=torch.float32
    )
    expected = tiny.stock_loss(stock, pairs_of(packed(flags).splits["train"])).item()
    record = jobs.records(tmp_path / "run", "train")[0]
    assert record["eval_loss"] == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2", "mixtral", "roberta"])
def test_initial_weights_are_distributed_as_in_stock_transformers(family):
    auto = transformers.AutoModelForCausalLM
    if family == "roberta":
        auto = transformers.AutoModelForMaskedLM
    config = tiny.config(family, hidden_size=64)
    args = train.Args(model="m", from_scratch=True, dry_run=True)
    model = loading.load_model(
        args.source,
        args.tuning,
        config,
        tiny.tokenizer(),
        with_weights=True,
        options=loading.LoadOptions(auto),
    )
    assert all(parameter.is_meta for parameter in model.parameters())
    initial = loading.initial_weights(model, seed=1)
    for name, expected in auto.from_config(config).named_parameters():
        assert initial(name).std() == pytest.approx(expected.std().item(), rel=0.3), name
        assert initial(name).mean() == pytest.approx(expected.mean().item(), abs=0.01), name
    name = next(name for name, _ in model.named_parameters())
    assert torch.equal(initial(name), loading.initial_weights(model, 1)(name))
    assert not torch.equal(initial(name), loading.initial_weights(model, 2)(name))


def test_from_scratch_with_a_tokenizer_from_two_files(chats, tmp_path):
    tokens = [*sorted(tiny.pre_tokenizers.ByteLevel.alphabet()), "ye", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    (tmp_path / "merges.txt").write_text("#version: 0.2\ny e\n")
    flags = ["--model_type", "gpt2", "--config_overrides", "n_embd=16,num_hidden_layers=1,n_head=2"]
    flags += ["--vocab_file", tmp_path / "vocab.json", "--merge_file", tmp_path / "merges.txt"]
    flags += [*chats, "--template", "tulu", "--max_steps", 2]
    flags += ["--save_dtype", "bf16", "--token", "secret-token"]
    jobs.run(*flags, "--output_dir", tmp_path / "run")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    assert model.config.n_layer == 1
    assert model.config.vocab_size == 258
    assert model.config.eos_token_id == 257
    assert model.dtype == torch.bfloat16
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    assert tokenizer.tokenize("yes") == ["ye", "s"]
    assert "<|assistant|>" in tokenizer.chat_template
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not any(b"secret-token" in path.read_bytes() for path in files)


def test_freezing(flags, tmp_path, model_dir):
    def changed(name, *more):
        jobs.run(*flags, "--max_steps", 1, "--output_dir", tmp_path / name, *more)
        before = jobs.weights(model_dir)
        after = jobs.weights(tmp_path / name)
        return {key for key in before if not torch.equal(before[key], after[key])}

    names = set(jobs.weights(model_dir))
    assert changed("a", "--freeze_embedding") == names - {"model.embed_tokens.weight"}
    second_layer = {name for name in names if "layers.1." in name}
    assert changed("b", "--trainable_modules", "layers.1") == second_layer


def test_validation_loss_for_each_source(flags, tmp_path, chats):
    texts = tmp_path / "text.jsonl"
    texts.write_text("".join(json.dumps({"text": f"line {i} " * 5}) + "\n" for i in range(9)))

    def scores(name, *data):
        scoring = [*flags[:2], *chats[2:], "--data", *data, "--eval_only"]
        jobs.run(*scoring, "--output_dir", tmp_path / name)
        (record,) = jobs.records(tmp_path / name, "train")
        return record

    both = scores("both", chats[1], texts)
    text = scores("text", texts)
    chat_loss, text_loss = (value for key, value in both.items() if key.startswith("eval_loss/"))
    assert text_loss == pytest.approx(text["eval_loss"], rel=1e-5)
    assert min(chat_loss, text_loss) < both["eval_loss"] < max(chat_loss, text_loss)


def test_a_dry_run_explains_and_writes_nothing(flags, tmp_path, capsys):
    jobs.run(*flags, "--dry_run", "--use_lora")
    out = capsys.readouterr().out
    assert "example by example" in out
    assert "accumulation" in out
    assert "GB a process" in out
    assert "assistant\n⟦" in out
    assert "<|im_end|>⟧" in out
    assert not (tmp_path / "run").exists()


def test_pickled_weights_and_remote_code_each_take_a_flag(flags, tmp_path, model_dir):
    folder = Path(shutil.copytree(model_dir, tmp_path / "model"))
    (folder / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict(), folder / "pytorch_model.bin")
    flags += ["--model", folder, "--max_steps", 1]
    with pytest.raises(UserError, match="--allow_pickle"):
        jobs.run(*flags)
    jobs.run(*flags, "--allow_pickle")

    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config |= {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    flags += ["--allow_pickle", "--output_dir", tmp_path / "remote"]
    with pytest.raises(UserError, match="--trust_remote_code"):
        jobs.run(*flags)
    jobs.run(*flags, "--trust_remote_code")
    jobs.assert_same_run(tmp_path / "remote", tmp_path / "run")
    assert (tmp_path / "remote/own.py").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--eval_steps", 2], "needs validation data"),
        (["--lora_rank", 4], "needs --use_lora"),
        (["--use_lora", "--lora_target_modules", "qproj"], "Choose from down_proj"),
        (["--attention", "varlen"], "needs a CUDA device"),
        (["--use_liger_kernel"], "needs CUDA"),
        (["--tensor_parallel", 2], "does not divide the 1 process"),
        (["--config_overrides", "hiden_size=8"], "Did you mean hidden_size"),
        (["--config_overrides", "hidden_size=8"], "--from_scratch"),
        (["--lr_scheduler_kwargs", '{"cycles": 2}'], "cycles"),
        (["--freeze_model"], "nothing to train"),
        (["--model", "./no/such/folder"], "neither a folder nor a Hub name"),
    ],
    ids=str,
)
def test_mistakes_are_explained(flags, change, message, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    with pytest.raises(UserError, match=message):
        jobs.run(*flags, *change)
