"""The examples of docs/forking.md, taken from the page itself."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import datasets
import jobs
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers

from packtrain.data import batches

PAGE = (jobs.ROOT / "docs/forking.md").read_text()


def blocks(language, page=PAGE):
    return re.findall(rf"```{language}\n(.*?)```", page, flags=re.DOTALL)


def patched(script, diff, name, folder, monkeypatch):
    """Write a copy of the script with the diff applied. Returns the module's name."""
    source = script.read_text()
    for hunk in diff.split("@@\n"):
        old, new = (
            "".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-"
        )
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / f"fork_{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    return f"fork_{name}"


def fork(heading, *where):
    """train.py with the diff of that section of the page."""
    (diff,) = blocks("diff", PAGE.split(f"## {heading}\n")[1].split("\n## ")[0])
    added = re.findall(r"^\+.*", diff, flags=re.MULTILINE)
    assert len(added) < 25 and not re.search(r"\._(?!_init__)", "".join(added))
    return patched(jobs.ROOT / "train.py", diff, heading.split()[-1], *where)


@pytest.fixture
def packed(model_dir, chats, tmp_path):
    jobs.run("--model", model_dir, *chats, "--output_dir", tmp_path / "packed", script="pack_data")
    return datasets.load_from_disk(tmp_path / "packed")["train"]


def pairs_of(packed):
    examples = (
        example for row in packed.with_format("numpy") for example in batches.split_row(row)
    )
    return [(one["input_ids"], one.get("labels", one["input_ids"])) for one in examples]


def trained(script, flags, folder):
    """The losses of four steps on all the data, stopped and resumed half-way."""
    flags = [
        *flags,
        "--output_dir",
        folder / "run",
        "--global_batch_size",
        99,
        "--micro_batch_size",
        4,
    ]
    flags += [
        "--max_steps",
        4,
        "--save_steps",
        2,
        "--max_grad_norm",
        0,
        "--lr_scheduler_type",
        "constant",
    ]
    with jobs.stopping_after(2), pytest.raises(jobs.Stopped):
        jobs.run(*flags, "--learning_rate", 1e-2, script=script)
    jobs.run(*flags, "--learning_rate", 1e-2, script=script)
    return [line["loss"] for line in jobs.records(folder / "run")]


def plain_loop(
    pairs, token_loss, optimizers=lambda model: [torch.optim.SGD(model.parameters(), lr=1e-2)]
):
    """token_loss takes an example's number, tokens, logits, mask of targets, and targets."""
    model, history = tiny.model(), []
    stepping = optimizers(model)
    for _ in range(4):
        parts = []
        for number, (ids, labels) in enumerate(pairs):
            ids, labels = torch.tensor(ids)[None], torch.tensor(labels[1:])
            scored = labels != -100
            parts.append(
                token_loss(number, ids, model(ids).logits[0, :-1][scored], scored, labels[scored])
            )
        loss = torch.cat(parts).mean()
        history.append(loss.item())
        model.zero_grad()
        loss.backward()
        for optimizer in stepping:
            optimizer.step()
    return history


@pytest.mark.lengthy
def test_the_first_command_works_as_typed(model_dir, tmp_path):
    for path in jobs.ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    for folder in ("examples", "packtrain"):
        shutil.copytree(jobs.ROOT / folder, tmp_path / folder)
    # To spare the download.
    script = blocks("bash")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_dir)
    script = script.replace("python ", f"{shlex.quote(sys.executable)} ")
    env = jobs.ENV | {"PYTHONPATH": "", "HF_HOME": str(tmp_path / "home")}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(jobs.records(tmp_path / "runs/mine")) == 5


def test_a_z_loss(model_dir, chats, packed, tmp_path, monkeypatch):
    def z_loss(number, ids, logits, scored, targets):
        return F.cross_entropy(logits, targets, reduction="none") + 0.1 * logits.logsumexp(-1) ** 2

    flags = ["--model", model_dir, *chats, "--optim", "sgd", "--z_loss", 0.1]
    got = trained(fork("Another token loss", tmp_path, monkeypatch), flags, tmp_path)
    assert got == pytest.approx(plain_loop(pairs_of(packed), z_loss), rel=1e-5)


@pytest.mark.parametrize(
    "more", [["--train_on", "all"], ["--attention", "stock"]], ids=["shared targets", "stock"]
)
def test_a_weight_for_each_example(model_dir, chats, tmp_path, monkeypatch, more):
    with open(chats[1]) as lines:
        records = [
            json.loads(line) | {"quality": number % 5 / 2} for number, line in enumerate(lines)
        ]
    (tmp_path / "rated.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = [
        "--model",
        model_dir,
        "--data",
        tmp_path / "rated.jsonl",
        *chats[2:],
        "--extra_columns",
        "quality",
    ]
    jobs.run(
        *flags, *more * ("all" in more), "--output_dir", tmp_path / "packed", script="pack_data"
    )
    rows = datasets.load_from_disk(tmp_path / "packed")["train"]
    qualities = [records[number]["quality"] for row in rows for number in row["example_ids"]]

    def weighted(number, ids, logits, scored, targets):
        return qualities[number] * F.cross_entropy(logits, targets, reduction="none")

    got = trained(
        fork("A weight for each example", tmp_path, monkeypatch),
        [*flags, *more, "--optim", "sgd"],
        tmp_path,
    )
    assert got == pytest.approx(plain_loop(pairs_of(rows), weighted), rel=1e-5)


def test_examples_of_a_scripts_own(model_dir, chats, tmp_path, monkeypatch):
    model, expected = tiny.model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    for number in range(1, 5):
        texts = [
            " ".join(str(start - i) for i in range(start))
            for start in range(number + 2, number + 12)
        ]
        parts = [
            F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            * torch.arange(1, len(ids))
            / len(ids)
            for ids in map(torch.tensor, tiny.tokenizer()(texts).input_ids)
        ]
        expected.append(torch.cat(parts).mean())
        optimizer.zero_grad()
        expected[-1].backward()
        optimizer.step()
    name, flags = (
        fork("Examples of your own", tmp_path, monkeypatch),
        ["--model", model_dir, *chats, "--optim", "sgd"],
    )
    assert trained(name, flags, tmp_path) == pytest.approx(torch.stack(expected).tolist(), rel=1e-5)

    # The check of compiled code runs the script's worst rows. The data's have no emphasis.
    monkeypatch.setattr(torch, "compile", lambda function: function)
    got = jobs.run(
        *flags, "--compile", "--max_steps", 1, "--output_dir", tmp_path / "checked", script=name
    )
    assert got["loss"] == pytest.approx(expected[0].item(), rel=1e-5)


def test_a_second_model(model_dir, chats, packed, tmp_path, monkeypatch):
    reference = tiny.model("gemma2", hidden_size=64).eval()

    def selective(number, ids, logits, scored, targets):
        own, its = (
            F.cross_entropy(x, targets, reduction="none")
            for x in (logits, reference(ids).logits[0, :-1][scored])
        )
        return own * (own > its)

    flags = ["--model", model_dir, *chats, "--optim", "sgd"]
    flags += ["--reference", tiny.save(tmp_path / "reference", "gemma2", hidden_size=64)]
    got = trained(fork("A second model", tmp_path, monkeypatch), flags, tmp_path)
    assert got == pytest.approx(plain_loop(pairs_of(packed), selective), rel=1e-5) and got[-1] > 0


def test_a_new_method_with_a_score_of_its_own(model_dir, chats, packed, tmp_path, monkeypatch):
    def weighted_by_probability(number, ids, logits, scored, targets):
        nll = F.cross_entropy(logits, targets, reduction="none")
        return nll * (-nll).exp().detach()

    name = fork("A new method", tmp_path, monkeypatch)
    flags = ["--model", model_dir, *chats, "--optim", "sgd"]
    expected = plain_loop(pairs_of(packed), weighted_by_probability)
    assert trained(name, flags, tmp_path) == pytest.approx(expected, rel=1e-5)

    flags += ["--split", "8,2", "--max_steps", 3, "--eval_steps", 1]
    flags += ["--learning_rate", 1, "--metric_for_best_model", "probability"]
    result = jobs.run(*flags, "--output_dir", tmp_path / "best", script=name)
    scores = [line["eval_probability"] for line in jobs.records(tmp_path / "best", "validation")]
    assert result["eval_probability"] == max(scores) > min(scores) and "eval_loss" in result


def test_patches_alone_gives_trainer_exact_packing(packed, tmp_path):
    model, stock = tiny.model(), tiny.model()
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    options = {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": len(packed),
        "max_steps": 1,
    }
    options |= {
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "save_strategy": "no",
        "use_cpu": True,
    }
    args = transformers.TrainingArguments(tmp_path / "trainer", report_to="none", **options)
    (example,) = blocks("python")
    exec(example, {"model": model, "args": args, "dataset": packed})
    tiny.stock_loss(stock, pairs_of(packed)).backward()
    assert (
        tiny.error(
            before - torch.nn.utils.parameters_to_vector(model.parameters()), tiny.gradient(stock)
        )
        < 1e-5
    )
    assert model.generate(torch.tensor([[7, 8]]), min_new_tokens=2, max_new_tokens=2).shape == (
        1,
        4,
    )
