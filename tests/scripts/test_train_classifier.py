"""train_classifier.py equals stock transformers on one example at a time, in any layout."""

import json

import jobs
import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from out_of_memory import running_out
from samples import write

from packtrain import console

NAMES = ["blue", "green", "red"]
TEXTS = [f"Tell me, item {number}" + " and more" * (number % 5) for number in range(11)]
TASKS = {
    "single_label_classification": [
        {"text": text, "label": NAMES[number % 3]} for number, text in enumerate(TEXTS)
    ],
    "multi_label_classification": [
        {"text": text, "labels": NAMES[number % 3 : number % 4]}
        for number, text in enumerate(TEXTS)
    ],
    "regression": [{"text": text, "label": number / 4 - 0.9} for number, text in enumerate(TEXTS)],
    "preference": [
        {
            "prompt": [{"role": "user", "content": text}],
            "chosen": [{"role": "assistant", "content": "Yes" + "!" * (number % 3)}],
            "rejected": [{"role": "assistant", "content": "No" + " no" * (number % 4)}],
            "margin": number / 10,
        }
        for number, text in enumerate(TEXTS)
    ],
}
CENTERING = 0.3
# After one such step over all the data, each weight has lost exactly its gradient.
ONE_STEP = ["--optim", "sgd", "--learning_rate", 1, "--lr_scheduler_type", "constant"]
ONE_STEP += ["--max_grad_norm", 0, "--max_steps", 1, "--global_batch_size", 99]
TRAINING = ["--max_steps", 4, "--global_batch_size", 3, "--learning_rate", 1e-3, "--split", "7,3"]


def classify(*flags):
    return jobs.run(*flags, script="train_classifier")


def opened(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, attn_implementation="eager"
    )


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """start(task, family) gives the flags for the task's data and a model with a head for it."""
    root = tmp_path_factory.mktemp("classifiers")

    def flags(task, family="llama", records=None):
        folder = root / f"{family}-{task}"
        if not folder.exists():
            labels = {"num_labels": 1, "problem_type": "regression"}
            if task.endswith("classification"):
                labels = {"id2label": dict(enumerate(NAMES)), "problem_type": task}
            torch.manual_seed(0)
            config = tiny.config(family, **labels)
            model = transformers.AutoModelForSequenceClassification.from_config(config)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter += 0.1 * torch.randn_like(parameter)
            model.save_pretrained(folder)
            tiny.tokenizer().save_pretrained(folder)
        records = records or TASKS[task]
        data = write(root / f"{task}-{len(records)}.jsonl", records)
        more = ["--center_rewards_coefficient", CENTERING] if task == "preference" else []
        return ["--model", folder, "--data", data, "--cache_dir", root / "cache", *more]

    return flags


@pytest.mark.parametrize(
    ("task", "flags", "expected"),
    [
        ("regression", [], "steps      300 (3.00 epochs of 100)"),
        ("regression", ["--num_train_epochs", 1], "steps      200 (1.00 epochs of 200)"),
        ("regression", ["--max_steps", 7], "steps      7 (1.00 epochs of 7)"),
        ("preference", [], "steps      40 (1.00 epochs of 40)"),
    ],
)
def test_a_new_head_gets_enough_steps_and_pairs_one_epoch(start, capsys, task, flags, expected):
    records = [TASKS[task][number % 11] for number in range(200)]
    classify(*start(task, records=records), "--dry_run", *flags)
    assert expected in capsys.readouterr().out


def stock_loss(model, task, record):
    tokenizer = tiny.tokenizer()
    if task == "preference":
        rewards = []
        for side in ("chosen", "rejected"):
            chat = tokenizer.apply_chat_template(record["prompt"] + record[side])
            rewards.append(model(torch.tensor([chat["input_ids"]])).logits[0, 0])
        chosen, rejected = rewards
        centering = CENTERING * (chosen + rejected) ** 2
        return -F.logsigmoid(chosen - rejected - record["margin"]) + centering
    if task == "regression":
        label = record["label"]
    elif task == "single_label_classification":
        label = NAMES.index(record["label"])
    else:
        label = [float(name in record["labels"]) for name in NAMES]
    ids = torch.tensor([tokenizer(record["text"])["input_ids"]])
    return model(ids, labels=torch.tensor([label])).loss


def assert_stock_step(folder, model_folder, task, records=None):
    stock = opened(model_folder)
    loss = torch.stack(
        [stock_loss(stock, task, record) for record in records or TASKS[task]]
    ).mean()
    loss.backward()
    weights = zip(stock.parameters(), opened(folder).parameters(), strict=True)
    gradient = torch.cat([(before - after).flatten() for before, after in weights])
    assert jobs.records(folder)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert tiny.error(gradient, tiny.gradient(stock)) < 2e-5


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", []),
        ("roberta", ["--micro_batch_size", 1, "--max_seq_length", 128]),
        ("llama", ["--attention", "stock"]),
    ],
)
def test_the_loss_and_its_gradient_are_stock(start, tmp_path, task, family, layout):
    flags = start(task, family)
    classify(*flags, *ONE_STEP, *layout, "--output_dir", tmp_path)
    assert_stock_step(tmp_path, flags[1], task)


@pytest.mark.distributed
def test_two_processes_are_stock_too(start, tmp_path):
    cases = {task: (task, "llama", TASKS[task]) for task in TASKS}
    cases["encoder"] = ("regression", "roberta", TASKS["regression"])
    # In these two, one process runs a filler.
    cases["one pair"] = ("preference", "llama", TASKS["preference"][3:4])
    cases["stock"] = ("multi_label_classification", "llama", TASKS["multi_label_classification"])
    plans = {name: [*start(*case), *ONE_STEP] for name, case in cases.items()}
    plans["stock"] += ["--attention", "stock"]
    plans["scores"] = [*start("single_label_classification"), *TRAINING, "--use_lora"]
    classify(*plans["scores"], "--output_dir", tmp_path / "alone")

    launched = {
        name: {"flags": [*flags, "--output_dir", tmp_path / name], "script": "train_classifier"}
        for name, flags in plans.items()
    }
    few = TASKS["preference"][:4]
    trial = [*start("preference", records=few), *ONE_STEP, "--global_batch_size", 4]
    trial += ["--compile", "false", "--max_seq_length", 128, "--output_dir", tmp_path / "trial"]
    card = {"free": [10**11] * 2, "token_bytes": 10**7}
    launched["trial"] = {"flags": trial, "script": "train_classifier", "card": card}
    reports = jobs.launch(tmp_path, launched, 2)
    assert reports.pop("trial")[0]["trials"]
    assert not any(reports.values())

    for name, (task, _, records) in cases.items():
        assert_stock_step(tmp_path / name, plans[name][1], task, records)
    assert_stock_step(tmp_path / "trial", trial[1], "preference", few)
    jobs.assert_same_run(tmp_path / "scores", tmp_path / "alone")
    counts = [(tmp_path / name / "classes.json").read_text() for name in ("scores", "alone")]
    assert counts[0] == counts[1]


def test_a_pair_has_its_prompt_computed_once(start, tmp_path):
    classify(*start("preference"), *ONE_STEP, "--output_dir", tmp_path)
    assert jobs.records(tmp_path)[0]["shared_tokens"] > sum(map(len, TEXTS))


def test_a_file_sorted_by_label_gives_mixed_steps(model_dir, tmp_path, monkeypatch):
    from packtrain.methods import classification

    records = [{"text": f"{number:03}", "label": NAMES[number // 40]} for number in range(120)]
    make_step, seen = classification.LabelledBatching.make_step, []

    def watched(self, batcher, rows, step_number):
        seen.append((len(rows), {float(row["label"][0]) for row in rows}))
        return make_step(self, batcher, rows, step_number)

    monkeypatch.setattr(classification.LabelledBatching, "make_step", watched)
    data = write(tmp_path / "sorted.jsonl", records)
    classify("--model", model_dir, "--data", data, "--max_steps", 3, "--output_dir", tmp_path / "o")
    assert seen == [(32, {0, 1, 2})] * 3


@pytest.mark.parametrize("more", [[], ["--use_lora"]])
def test_a_new_head_resumes_exactly(tmp_path, more):
    model = tiny.save(tmp_path / "base", "roberta", hidden_dropout_prob=0.1)
    data = write(tmp_path / "data.jsonl", TASKS["single_label_classification"])
    flags = ["--model", model, "--data", data, *TRAINING, "--save_steps", 2, *more]
    classify(*flags, "--output_dir", tmp_path / "whole")
    with jobs.stopping_after(2), pytest.raises(jobs.Stopped):
        classify(*flags, "--output_dir", tmp_path / "resumed")
    classify(*flags, "--output_dir", tmp_path / "resumed")

    jobs.assert_same_run(tmp_path / "resumed", tmp_path / "whole", tolerance=0)
    whole, resumed = jobs.weights(tmp_path / "whole"), jobs.weights(tmp_path / "resumed")
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


def test_out_of_memory_redoes_the_step(start, tmp_path, monkeypatch, capsys):
    flags = [*start("preference"), *ONE_STEP, "--share_prefixes", "false", "--max_seq_length", 128]
    running_out(monkeypatch, above=300)
    classify(*flags, "--output_dir", tmp_path)
    assert "out of memory in step 1" in capsys.readouterr().err
    assert_stock_step(tmp_path, flags[1], "preference")


@pytest.mark.plot
@pytest.mark.parametrize("stop", [None, 3])
def test_the_report_is_of_the_best_model(start, tmp_path, capsys, stop):
    """The model starts right on the validation data, and training teaches it another class."""
    task = "single_label_classification"
    first = transformers.pipeline("text-classification", str(start(task)[1]))
    known = first(f"{TEXTS[0]}?")[0]["label"]
    other = NAMES[NAMES.index(known) - 1]
    held_out = [{"text": f"{text}?", "label": known} for text in TEXTS[:5]]
    records = [{"text": text, "label": other} for text in TEXTS * 2]
    records.append({"text": "Odd", "label": known})
    flags = [*start(task, records=records), "--output_dir", tmp_path / "run"]
    flags += ["--validation_file", write(tmp_path / "held_out.jsonl", held_out)]
    flags += ["--max_steps", 6, "--learning_rate", 6e-4, "--eval_steps", 1, "--save_steps", 1]
    flags += ["--metric_for_best_model", "loss"]
    if stop:
        with jobs.stopping_after(stop), pytest.raises(jobs.Stopped):
            classify(*flags)
    metrics = classify(*flags)

    validations = jobs.records(tmp_path / "run", "validation")
    assert metrics["eval_loss"] == validations[0]["eval_loss"] < validations[-1]["eval_loss"]
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "run"))
    said = [pipeline(record["text"])[0]["label"] for record in held_out]
    counts = json.loads((tmp_path / "run" / "classes.json").read_text())["validation"]
    assert counts[known]["taken_for"] == {name: said.count(name) for name in set(said)}
    assert metrics["eval_accuracy"] == said.count(known) / 5 != validations[-1]["eval_accuracy"]
    assert (tmp_path / "run" / "confusion_matrix.png").read_bytes().startswith(b"\x89PNG")
    assert "precision  recall" in capsys.readouterr().out


@pytest.mark.plot
@pytest.mark.parametrize("task", TASKS)
def test_eval_only_gives_the_stock_loss(start, tmp_path, task):
    flags = start(task)
    metrics = classify(*flags, "--eval_only", "--output_dir", tmp_path)
    stock = opened(flags[1])
    losses = [stock_loss(stock, task, record).item() for record in TASKS[task]]
    assert metrics["eval_loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert (tmp_path / "eval_confusion_matrix.png").exists() == task.endswith("classification")


def test_a_dry_run_names_the_task(start, capsys):
    classify(*start("single_label_classification"), "--dry_run")
    assert "blue (4), green (4), red (3)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("regression", ["--metric_for_best_model", "accuracy"], "loss, mae, rmse"),
        ("regression", ["--center_rewards_coefficient", 1], "is for pairs"),
        ("preference", ["--metrics", "accuracy"], "scores written text"),
        ("preference", ["--row_tokens", 100], "examples or pairs"),
    ],
)
def test_flags_that_do_not_suit_the_task_are_refused(start, tmp_path, task, flags, message):
    with pytest.raises(console.UserError, match=message):
        classify(*start(task), *TRAINING, *flags, "--output_dir", tmp_path)
