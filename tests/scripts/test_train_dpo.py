"""train_dpo.py equals TRL on the same token ids, however a step is cut up, stopped or sharded."""

import gc
import json
import math
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import jobs
import numpy as np
import pytest
import tiny
import torch
import transformers
from exactness import fast
from out_of_memory import running_out
from samples import write

from packtrain import console, train_dpo
from packtrain.bench import bench_dpo, harness
from packtrain.data import batches
from packtrain.methods import preference, reference_cache
from packtrain.model import loading
from packtrain.training import optimization


def dpo(*flags):
    return jobs.run(*flags, script="train_dpo")


@pytest.fixture(scope="module")
def setup(tmp_path_factory, model_dir):
    """Flags for 14 uneven pairs in about 7 rows, and a reference that is not the model."""
    folder = tmp_path_factory.mktemp("pairs")
    records = [
        {
            "prompt": f"What is {i} + {i}?",
            "chosen": f" {2 * i}" + "!" * (i % 4),
            "rejected": f" {i}" + " no" * (i % 5),
        }
        for i in range(1, 15)
    ]
    reference = tiny.model()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    reference.save_pretrained(folder / "reference")
    tiny.tokenizer().save_pretrained(folder / "reference")
    flags = ["--model", model_dir, "--max_seq_length", 100, "--cache_dir", folder / "cache"]
    return [*flags, "--data", write(folder / "pairs.jsonl", records)], folder / "reference"


def first_step(monkeypatch, folder, *flags):
    """The log and the gradient of one step on all the data, and its examples."""
    clip = optimization.clip_gradients
    train = train_dpo.train
    found = {}

    def watched_clip(net, *args):
        found["gradient"] = tiny.gradient(net).clone()
        return clip(net, *args)

    def watched_train(args, run, *more):
        rows = run.data.splits["train"]
        found["examples"] = [example for row in rows for example in batches.split_row(row)]
        train(args, run, *more)

    with monkeypatch.context() as patch:
        patch.setattr(optimization, "clip_gradients", watched_clip)
        patch.setattr(train_dpo, "train", watched_train)
        with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
            dpo(*flags, "--max_steps", 2, "--global_batch_size", 99, "--output_dir", folder)
    return jobs.records(folder)[0], found["gradient"], found["examples"]


def padded(examples, prefix=""):
    def pad(name, value):
        sequences = [torch.tensor(example[name]) for example in examples]
        return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=value)

    ids = pad("input_ids", -1)
    labels = pad("labels", -100)
    batch = {"input_ids": ids.clamp(min=1), "attention_mask": (ids >= 0).long()}
    if prefix in ("chosen_", "rejected_"):
        batch["labels"] = labels
    else:
        batch["completion_mask"] = (labels >= 0).long()
    return {prefix + name: values for name, values in batch.items()}


def by_trl(loss_type, sft_weight, more, model, reference, examples, folder):
    """TRL's loss and logs for these examples as one padded batch."""
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    from trl.experimental import cpo, orpo

    chosen = [example for example in examples if example["preference"] == 1]
    rejected = [example for example in examples if example["preference"] == -1]
    mismatched = [example for example in examples if example["preference"] == 0]
    options = {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "beta": 0.3,
        "report_to": "none",
        "max_length": 128,
        **more,
    }
    # The trainers ask for a data set, which is never used.
    data = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2)
    given = {"model": model, "train_dataset": data, "processing_class": tiny.tokenizer()}
    if loss_type in ("simpo", "orpo"):
        if loss_type == "simpo":
            config = cpo.CPOConfig(loss_type="simpo", cpo_alpha=sft_weight, **options)
            trainer = cpo.CPOTrainer(args=config, **given)
        else:
            trainer = orpo.ORPOTrainer(args=orpo.ORPOConfig(**options), **given)
        batch = padded(chosen, "chosen_") | padded(rejected, "rejected_")
        return trainer.get_batch_loss_metrics(model, batch)
    given["ref_model"] = transformers.AutoModelForCausalLM.from_pretrained(reference)
    batch = padded(chosen + rejected)
    if loss_type == "kto":
        trainer = trl.KTOTrainer(args=trl.KTOConfig(**options), **given)
        batch |= padded(mismatched, "KL_")
        batch["label"] = torch.arange(len(batch["input_ids"])) < len(chosen)
    else:
        # TRL's sigmoid ignores label_smoothing. With e for it, TRL's "robust" is
        # ((1 - e) L+ - e L-) / (1 - 2e). So the smoothed (1 - e) L+ + e L- is a mixture of that
        # and of the plain L+.
        e = more.get("label_smoothing", 0)
        weights = [2 * (1 - e), 2 * e - 1] if e else [1, 0]
        config = trl.DPOConfig(
            loss_type=[loss_type, "robust", "sft"], loss_weights=[*weights, sft_weight], **options
        )
        trainer = trl.DPOTrainer(args=config, **given)
    loss = trainer.compute_loss(model.train(), batch)
    return loss, {name: values[0] for name, values in trainer._metrics["train"].items()}


@pytest.mark.parametrize(
    ("loss_type", "sft_weight", "more"),
    [
        ("sigmoid", 0, {}),
        ("sigmoid", 0.5, {"label_smoothing": 0.2}),
        ("ipo", 0, {}),
        ("simpo", 0.5, {"label_smoothing": 0.1}),
        ("orpo", 0, {}),
        ("kto", 0, {"desirable_weight": 1.5, "undesirable_weight": 0.4}),
    ],
)
def test_each_loss_and_its_gradient_are_trls(
    setup, model_dir, tmp_path, monkeypatch, loss_type, sft_weight, more
):
    flags, reference = setup
    flags = [*flags, "--loss_type", loss_type, "--sft_weight", sft_weight]
    flags += ["--beta", 0.3, "--template", "none"]
    flags += [f"--{name}={value}" for name, value in more.items()]
    if loss_type not in ("simpo", "orpo"):
        flags += ["--ref_model", reference]
    if loss_type == "kto":  # with replies that have no partner, too
        lone = [{"prompt": f"Say {i}.", "completion": " x" * i, "label": i != 2} for i in (1, 2, 3)]
        flags += ["--data", write(tmp_path / "lone.jsonl", lone)]
    log, gradient, examples = first_step(
        monkeypatch, tmp_path / "packed", *flags, "--micro_batch_size", 3
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
    loss, scores = by_trl(loss_type, sft_weight, more, model, reference, examples, tmp_path / "trl")
    loss.backward()
    assert log["shared_tokens"] > 0
    assert log.get("kl", 1) > 0
    names = [name for name in scores if name.startswith(("rewards/", "logps/", "kl"))]
    assert len(names) >= 5
    for name in names:
        assert log[name] == pytest.approx(scores[name], rel=1e-4), name
    stock = first_step(monkeypatch, tmp_path / "stock", *flags, "--attention", "stock")
    for got, got_gradient, _ in [(log, gradient, None), stock]:
        assert got["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert tiny.error(got_gradient, tiny.gradient(model)) < 1e-5


def assert_same(got, expected):
    jobs.assert_same_run(got, expected)
    for split in (None, "validation"):
        lines = zip(jobs.records(got, split), jobs.records(expected, split), strict=True)
        for ours, theirs in lines:
            names = [name for name in theirs if "rewards/" in name or "logps/" in name]
            if ours["step"] <= 1:  # at first, all pairs are ties
                names = [name for name in names if "accuracies" not in name]
            for name in names:
                assert ours[name] == pytest.approx(theirs[name], rel=1e-5, abs=1e-5), name


SGD = ["--optim", "sgd", "--learning_rate", 0.05]
TRAINING = ["--max_steps", 4, "--global_batch_size", 3, "--split", "8,2", *SGD]


@pytest.mark.distributed
def test_two_processes_train_as_one(setup, tmp_path):
    flags, reference = setup
    cases = {
        "plain": ([], ["--micro_batch_size", 1]),
        "kto": (["--loss_type", "kto", "--ref_model", reference, "--use_lora"], []),
        "stock": (["--sft_weight", 1], ["--attention", "stock"]),
        "trial": (["--loss_type", "orpo"], ["--compile"]),
    }
    plans = {}
    for name, (both, layout) in cases.items():
        dpo(*flags, *TRAINING, *both, "--output_dir", tmp_path / f"{name} alone")
        words = [*flags, *TRAINING, *both, *layout, "--output_dir", tmp_path / name]
        plans[name] = {"flags": words, "script": "train_dpo"}
    plans["trial"]["card"] = {"free": [10**11] * 2, "token_bytes": 10**7}
    reports = jobs.launch(tmp_path, plans, 2)
    trial = reports.pop("trial")[0]
    assert not any(reports.values())
    assert trial["trials"] == [[100, False], [200, False]]
    assert trial["layers"]
    assert not trial["breaks"]
    for name in cases:
        assert_same(tmp_path / name, tmp_path / f"{name} alone")


def test_out_of_memory_redoes_the_step(setup, tmp_path, monkeypatch, capsys):
    flags = [*setup[0], *TRAINING, "--share_prefixes", "false"]
    dpo(*flags, "--output_dir", tmp_path / "roomy")
    running_out(monkeypatch, above=100)
    dpo(*flags, "--output_dir", tmp_path / "tight")
    assert "in micro-batches of 1 row" in capsys.readouterr().err
    assert_same(tmp_path / "tight", tmp_path / "roomy")


def test_a_resumed_run_is_identical_and_keeps_its_reference(setup, tmp_path, monkeypatch, capsys):
    flags = [*setup[0], "--max_steps", 4, "--global_batch_size", 2]
    flags += ["--save_steps", 2, "--learning_rate", 1e-2]
    dpo(*flags, "--output_dir", tmp_path / "whole")
    with jobs.stopping_after(3), pytest.raises(jobs.Stopped):
        dpo(*flags, "--output_dir", tmp_path / "kept")
    for change in (["--loss_type", "ipo"], ["--ref_model", setup[1]]):
        with pytest.raises(console.UserError, match=f"Can't resume.*{change[0]}"):
            dpo(*flags, *change, "--output_dir", tmp_path / "kept")
    damaged = shutil.copytree(tmp_path / "kept", tmp_path / "damaged") / "reference.json"
    damaged.write_text(damaged.read_text().replace("[[-", "[[-1"))
    dpo(*flags, "--output_dir", tmp_path / "damaged")
    assert "is computed again" in capsys.readouterr().err
    monkeypatch.delattr(reference_cache.Reference, "_compute")
    dpo(*flags, "--output_dir", tmp_path / "kept")
    for name in ("kept", "damaged"):
        torch.testing.assert_close(
            jobs.weights(tmp_path / name), jobs.weights(tmp_path / "whole"), rtol=0, atol=0
        )
    assert "reference.json" in json.loads((tmp_path / "kept/run.json").read_text())["logs"]


def test_an_adapter_goes_on_from_fine_tuning_without_dropout_and_is_its_own_reference(
    setup, tmp_path, capsys
):
    flags = setup[0]
    base = tiny.save(tmp_path / "base", "gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    tuning = ["--use_lora", "--lora_dropout", 0.5, "--added_tokens", " no"]
    tuning += ["--learning_rate", 0.1, "--max_steps", 2]
    tuning += ["--prompt_column", "prompt", "--response_column", "rejected", "--template", "none"]
    jobs.run(*flags, "--model", base, *tuning, "--output_dir", tmp_path / "sft")
    more = ["--model", tmp_path / "sft", "--max_steps", 8, "--learning_rate", 3e-3]
    dpo(*flags, *more, "--output_dir", tmp_path / "dpo")
    scoring = ["--model", tmp_path / "dpo", "--ref_model", tmp_path / "sft", "--eval_only"]
    final = dpo(*flags, *scoring)
    first = jobs.records(tmp_path / "dpo")[0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert first["shared_tokens"]
    assert final["eval_rewards/accuracies"] > 0.7
    assert final["eval_loss"] < 0.68
    models = ["--model", tmp_path / "dpo", "--ref_model", tmp_path / "sft"]
    scored = dpo(*flags, *models, "--eval_only")
    assert scored == pytest.approx({name: final[name] for name in scored}, rel=1e-4)
    assert len(scored) > 6
    asking = ["--prompt", "1 + 1?", "--max_new_tokens", 2]
    jobs.run("--model", tmp_path / "dpo", *asking, script="generate")
    assert json.loads((tmp_path / "dpo/base_config.json").read_text())["resid_pdrop"] == 0.5


def test_a_model_is_known_by_its_content_with_its_adapter(setup, tmp_path, capsys):
    flags = [*setup[0], "--max_steps", 2, "--save_steps", 1]
    sft = tmp_path / "sft"
    dpo(*flags, "--use_lora", "--learning_rate", 0.1, "--output_dir", sft)
    more = ["--model", sft, "--output_dir", tmp_path / "dpo"]
    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):  # before any checkpoint
        dpo(*flags, *more, "--save_steps", 9)
    first = shutil.copytree(sft, tmp_path / "first")
    dpo(*flags, "--use_lora", "--learning_rate", 0.2, "--output_dir", sft, "--overwrite_output_dir")
    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        dpo(*flags, *more)
    assert jobs.records(tmp_path / "dpo")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    with pytest.raises(console.UserError, match="--model's weights changed"):
        dpo(*flags, *more, "--model", first)

    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        dpo(*flags, "--ref_model", sft, "--output_dir", tmp_path / "ref")
    with pytest.raises(console.UserError, match="--ref_model changed"):
        dpo(*flags, "--ref_model", first, "--output_dir", tmp_path / "ref")
    capsys.readouterr()
    moved = sft.rename(tmp_path / "moved")
    dpo(*flags, "--ref_model", f"{moved}/", "--output_dir", tmp_path / "ref")
    assert "Computing the reference" not in capsys.readouterr().out


def test_a_reference_that_is_not_finite_is_named(setup, tmp_path):
    broken = tiny.model()
    broken.model.norm.weight.data[0] = math.nan
    broken.save_pretrained(tiny.save(tmp_path / "broken"))
    flags = [*setup[0], "--ref_model", tmp_path / "broken", "--max_steps", 4]
    with pytest.raises(console.UserError, match=r"The reference, .*broken, gives"):
        dpo(*flags, "--output_dir", tmp_path / "run")


@pytest.mark.parametrize("kto", [False, True])
def test_a_side_of_several_examples_is_their_sum_and_a_repeated_record_counts_twice(kto):
    examples = tiny.examples((9, 14, 7, 11, 6, 8, 10), prefix=3)
    # Each side is its record, its sign, and the indices of its examples.
    sides = [(0, 1, [0, 1]), (0, -1, [2, 3, 4]), (1, 1, [5]), (1, -1, [6])]
    if kto:
        sides.insert(2, (1, 1, [5]))
    row = tiny.row([examples[index] for _, _, indices in sides for index in indices])
    row["example_ids"] = np.array([record for record, _, indices in sides for _ in indices])
    row["preference"] = np.array([sign for _, sign, indices in sides for _ in indices])
    net, plain = fast(tiny.model())
    net = preference.LogProbs(net.model)
    step = preference.PairBatching(kto).make_step(plain, [row], 1)
    assert step.terms == (5 if kto else 2)
    stock = tiny.model()
    for sign, got in zip((1, -1), net.replies(*step.batches), strict=True):
        own = [[examples[i] for i in side[2]] for side in sides if side[1] == sign]
        tokens = [sum((labels[1:] != -100).sum() for _, labels in side) for side in own]
        assert got.tokens.tolist() == tokens
        expected = [
            -count * tiny.stock_loss(stock, side).item()
            for side, count in zip(own, tokens, strict=True)
        ]
        assert got.logps.tolist() == pytest.approx(expected, rel=1e-5)


def test_4_bit_weights_with_an_8_bit_optimizer_and_a_4_bit_reference(setup, model_dir, tmp_path):
    pytest.importorskip("bitsandbytes")
    flags = ["--use_lora", "--load_in_4bit", "--optim", "adamw_8bit"]
    flags += ["--learning_rate", 1e-2, "--max_steps", 3]
    final = dpo(*setup[0], *flags, "--ref_model", model_dir, "--output_dir", tmp_path)
    assert jobs.records(tmp_path)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert final["loss"] < 0.68


def test_the_reference_is_gone_before_the_model_is_loaded(setup, tmp_path, monkeypatch):
    load = loading.load_model
    loaded = []
    alive = []

    def watched(*args, **kwargs):
        alive.extend(model() is not None for model in loaded)
        model = load(*args, **kwargs)
        loaded.append(weakref.ref(model))
        return model

    monkeypatch.setattr(loading, "load_model", watched)
    gc.disable()
    try:
        dpo(*setup[0], "--ref_model", setup[1], "--max_steps", 1, "--output_dir", tmp_path)
    finally:
        gc.enable()
    assert alive == [False]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).num_parameters()


def test_what_cannot_apply_is_refused(setup, tmp_path):
    lone = write(tmp_path / "lone.jsonl", [{"prompt": "q", "completion": "a", "label": True}])
    packing = [*setup[0][:2], "--data", lone, "--preference"]
    jobs.run(*packing, "--output_dir", tmp_path / "packed", script="pack_data")
    other = tiny.tokenizer()
    other.add_tokens(["new"])
    other.save_pretrained(shutil.copytree(setup[1], tmp_path / "other"))
    for flags, message in [
        (["--data", lone], "lone.jsonl, line 1: .* --loss_type kto"),
        (["--data", tmp_path / "packed"], "Example 0 of .*lone.jsonl .* --loss_type kto"),
        (["--model", tmp_path / "other", "--ref_model", setup[1]], "another vocabulary"),
        (["--loss_type", "orpo", "--ref_model", "m"], "--ref_model does nothing"),
        (["--eval_only"], "needs --ref_model"),
        (["--beta", 0], "above 0"),
        (["--label_smoothing", 0.5], "below 0.5"),
        (["--label_smoothing", 0.1, "--loss_type", "ipo"], "--label_smoothing does nothing"),
        (["--desirable_weight", 2], "--desirable_weight does nothing"),
        (["--metrics", "f1"], "--metrics"),
        (["--lora_dropout", 0.1], "--lora_dropout"),
        (["--simpo_gamma", 1], "--simpo_gamma"),
        (["--train_on", "all"], "--train_on"),
        (["--text_column", "a"], "--text_column"),
        (["--tensor_parallel", 2], "--tensor_parallel"),
    ]:
        data = [] if "--data" in flags else setup[0][-2:]
        with pytest.raises(console.UserError, match=message):
            dpo(*setup[0][:-2], *flags, *data, "--dry_run")


def test_the_benchmarks_contestants_do_the_same_work(model_dir, monkeypatch, capsys):
    pytest.importorskip("trl")
    monkeypatch.setattr(harness, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(bench_dpo, "_RATE", 1e-4)
    sizes = ["--pairs", 4, "--prompt_length", 12, "--reply_length", 12]
    jobs.run("--model", model_dir, *sizes, script="bench_dpo")
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    table = [line.split("|")[1:-1] for line in lines[2:]]  # without the heading
    results = [[float(cell) for cell in row[-2:]] for row in table]
    assert len(results) == 4
    assert results[0][1] < 0.69
    assert all(result == pytest.approx(results[0], rel=1e-3) for result in results)
