"""Runs on images equal stock transformers on one example at a time, and open there."""

import json
import re
import shutil

import jobs
import peft
import pytest
import torch
import transformers
import vision_models
from out_of_memory import running_out
from samples import chat, write

from packtrain import console
from packtrain.data import images
from packtrain.methods import preference, rollouts
from packtrain.model import vision
from packtrain.training import memory_fit

PICTURES = {
    "a.png": vision_models.picture(0),
    "b.png": vision_models.picture(1),
    "c.png": vision_models.picture(2, 48, 16),
}
# A question, its pictures, a good reply and a bad one.
RECORDS = [
    ("What colour?", ["a.png"], "Red.", "Blue, I think."),
    ("How many?", ["a.png"], "Three of them.", "None."),
    ("What colour?", ["b.png"], "Green.", "Grey."),
    ("Compare them.", ["c.png", "a.png"], "It is taller.", "Alike."),
    ("No picture here.", [], "Then I can't say.", "Red."),
]
# With these flags a step takes the gradient from the weights, as it is.
PLAIN = ["--optim", "sgd", "--learning_rate", 1, "--lr_scheduler_type", "constant"]
PLAIN += ["--max_grad_norm", 0, "--global_batch_size", 8]
REWARDS = """
def by_corner(completion_ids, images):
    corners = [sum(picture.getpixel((0, 0))[0] for picture in shown or []) for shown in images]
    return [1000 * corner + sum(ids) % 5 for corner, ids in zip(corners, completion_ids)]
"""


def as_record(question, names, reply=None):
    texts = ["<image>" * len(names) + question, *([reply] if reply else [])]
    return {"messages": chat(*texts), "images": names}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for name, picture in PICTURES.items():
        picture.save(folder / name)
    write(folder / "chats.jsonl", [as_record(*record[:3]) for record in RECORDS])
    write(folder / "two.jsonl", [as_record(*record[:3]) for record in RECORDS[3:]])
    write(folder / "prompts.jsonl", [as_record(*record[:2]) for record in RECORDS[1:]])
    pairs = []
    for question, names, chosen, rejected in RECORDS:
        prompt = as_record(question, names)["messages"]
        pairs.append({"prompt": prompt, "images": names, "chosen": chosen, "rejected": rejected})
    write(folder / "pairs.jsonl", pairs)
    (folder / "rewards.py").write_text(REWARDS)
    return folder


def flags(home, output, kind="idefics3", data="chats.jsonl"):
    model = vision_models.folder(kind) if kind in vision_models.KINDS else kind
    given = ["--model", model, "--data", home / data, "--cache_dir", home / "cache"]
    return [*given, "--output_dir", output]


def open_stock(folder):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)


def stock_inputs(processor, question, names, reply=""):
    parts = [*({"type": "image"} for _ in names), {"type": "text", "text": question}]
    messages = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True) + reply
    shown = [[PICTURES[name] for name in names]] if names else None
    return processor(text=[text], images=shown, return_tensors="pt", add_special_tokens=False)


def stock_log_probs(model, processor, question, names, reply):
    """Those of the reply's tokens, which are its bytes and the end of the turn."""
    inputs = stock_inputs(processor, question, names, f"{reply}<|im_end|>")
    count = len(reply) + 1
    log_probs = model(**inputs).logits[0, -count - 1 : -1].log_softmax(-1)
    return log_probs[range(count), inputs["input_ids"][0, -count:]]


def stock_loss(model, processor, records=RECORDS):
    parts = [stock_log_probs(model, processor, *record[:3]) for record in records]
    return -torch.cat(parts).mean()


def assert_took_step(output, stock, loss, train_vision):
    """The run's one step had this loss, and moved exactly the chosen weights by its gradient."""
    assert jobs.records(output)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()
    parts = vision.parts(stock)
    frozen = {"none": parts.tower | parts.projector, "projector": parts.tower, "all": {}}
    trained = dict(open_stock(output).named_parameters())
    largest = max(weight.grad.norm() for weight in stock.parameters() if weight.grad is not None)
    for name, start in stock.named_parameters():
        if name in frozen[train_vision] or start.grad is None:
            assert torch.equal(trained[name], start), name
        else:
            error = (start - trained[name] - start.grad).norm()
            assert error < 1e-4 * start.grad.norm() + 1e-5 * largest, name


@pytest.fixture
def encoded(monkeypatch):
    """The images that went through a tower, each time, without those of the checks and trials."""
    encode = vision.Vision._encode
    names = []

    def counting(self, group, tensors):
        files = [file.name.rpartition("/")[2] for image in group for file in image.files]
        names.extend(name for name in files if name in PICTURES)
        return encode(self, group, tensors)

    monkeypatch.setattr(vision.Vision, "_encode", counting)
    return names


# ---------------------------------------------------------------- train.py


@pytest.mark.parametrize(
    ("kind", "train_vision", "more"),
    [
        ("llava_next", "none", []),  # it has a weight for images outside all their modules
        ("qwen3_vl", "projector", []),
        ("gemma3", "all", ["--gradient_checkpointing"]),
    ],
)
def test_a_step_is_stocks_on_the_chosen_weights(home, tmp_path, kind, train_vision, more):
    chosen = [] if train_vision == "none" else ["--train_vision", train_vision]
    jobs.run(*flags(home, tmp_path, kind), *PLAIN, "--max_steps", 1, *chosen, *more)
    stock = open_stock(vision_models.folder(kind))
    loss = stock_loss(stock, vision_models.build(kind)[1])
    assert_took_step(tmp_path, stock, loss, train_vision)


def test_two_processes_take_that_step_although_one_has_no_image(home, tmp_path):
    alone = ["--row_tokens", 1, "--micro_batch_size", 1]
    runs = {
        "none": ("idefics3", "chats.jsonl", "none", alone),
        "projector": ("idefics3", "two.jsonl", "projector", alone),
        "all": ("qwen3_vl", "chats.jsonl", "all", alone),
    }
    # One of each kind of tower, positions and attention. These share prefixes.
    kinds = ["smolvlm", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_moe", "glm4v", "internvl"]
    kinds += ["gemma3", "gemma4", "gemma4:small", "llava_onevision"]
    for kind in kinds:
        runs[kind.replace(":", "_")] = (kind, "chats.jsonl", "all", ["--gradient_checkpointing"])

    def job(name, kind, data, train_vision, more):
        given = [*flags(home, tmp_path / name, kind, data), *PLAIN, "--max_steps", 1]
        return [*given, "--train_vision", train_vision, *more]

    launched = {name: job(name, *run) for name, run in runs.items()}
    for flag in ("tensor", "pipeline", "context"):
        launched[flag] = [*job(flag, *runs["none"]), f"--{flag}_parallel", 2]
    errors = jobs.launch(tmp_path, launched, processes=2)

    for name, (kind, data, train_vision, _) in runs.items():
        assert errors[name] is None
        stock = open_stock(vision_models.folder(kind))
        records = RECORDS[3:] if data == "two.jsonl" else RECORDS
        loss = stock_loss(stock, vision_models.build(kind)[1], records)
        assert_took_step(tmp_path / name, stock, loss, train_vision)
    assert "--tensor_parallel can't be trusted with this model" in errors["tensor"]
    assert "--pipeline_parallel can't take data with images" in errors["pipeline"]
    assert "--context_parallel can't take data with images" in errors["context"]


@pytest.mark.parametrize(("kind", "train_vision"), [("gemma4", "all"), ("qwen3_vl", "projector")])
def test_an_adapter_trains_the_chosen_parts_and_opens_in_peft(home, tmp_path, kind, train_vision):
    tuning = ["--use_lora", "--train_vision", train_vision, "--learning_rate", 0.01]
    held_out = ["--validation_file", home / "two.jsonl"]
    scores = jobs.run(*flags(home, tmp_path, kind), *tuning, *held_out, "--max_steps", 2)

    base = open_stock(vision_models.folder(kind))
    adapter = peft.PeftModel.from_pretrained(open_stock(vision_models.folder(kind)), tmp_path)
    loss = stock_loss(adapter, vision_models.build(kind)[1], RECORDS[3:])
    assert loss.item() == pytest.approx(scores["eval_loss"], rel=1e-4)
    merged = dict(adapter.merge_and_unload().named_parameters())
    parts = vision.parts(base)
    assert not any(torch.equal(merged[name], start) for name, start in parts.projector.items())
    moved = [name for name, start in parts.tower.items() if not torch.equal(merged[name], start)]
    assert any("q_proj" in name for name in moved) if train_vision == "all" else not moved

    with pytest.raises(console.UserError, match=f"can't change the adapter .* has {train_vision}"):
        jobs.run(*flags(home, tmp_path / "next", tmp_path), "--train_vision", "none")


def test_every_result_has_the_size_and_the_template_of_training(home, tmp_path, capsys):
    run = tmp_path / "run"
    settings = ["--max_pixels", 64, "--system_prompt", "Look.", "--use_lora", "--max_steps", 1]
    settings += ["--validation_file", home / "two.jsonl", "--learning_rate", 0.01]
    expected = jobs.run(*flags(home, run), *settings)["eval_loss"]
    out, notes = capsys.readouterr()
    assert re.search(r"images +up to 1 token.* are frozen", out)
    assert "did nothing" not in notes
    merged = tmp_path / "merged"
    jobs.run(
        "--model", run / "checkpoint-1", "--merge_lora", "--output_dir", merged, script="export"
    )

    for folder, weights in ((run, run), (merged, merged), (run / "checkpoint-1", merged)):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        loss = stock_loss(open_stock(weights), processor, RECORDS[3:])
        assert loss.item() == pytest.approx(expected, rel=1e-4)
    again = jobs.run(*flags(home, tmp_path / "again", merged, "two.jsonl"), "--eval_only")
    assert again["eval_loss"] == pytest.approx(expected, rel=1e-4)

    jobs.run(*flags(home, tmp_path / "larger", merged), "--max_pixels", 1024, "--dry_run")
    assert "--max_pixels 1024 did nothing" in capsys.readouterr().err


def test_a_run_resumes_exactly_and_only_as_it_began(home, tmp_path):
    settings = ["--max_steps", 3, "--save_steps", 1, "--row_tokens", 1, "--global_batch_size", 1]
    settings += ["--learning_rate", 0.01, "--train_vision", "projector", "--freeze_model"]
    jobs.run(*flags(home, tmp_path / "whole", data="two.jsonl"), *settings)
    command = [*flags(home, tmp_path / "cut", data="two.jsonl"), *settings]
    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        jobs.run(*command)

    with pytest.raises(console.UserError, match="--train_vision was projector and is now all"):
        jobs.run(*command, "--train_vision", "all")
    with pytest.raises(console.UserError, match="--max_pixels was None and is now 64"):
        jobs.run(*command, "--max_pixels", 64, "--allow_data_change")
    jobs.run(*command)
    got, expected = jobs.weights(tmp_path / "cut"), jobs.weights(tmp_path / "whole")
    assert all(torch.equal(got[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    ("more", "times"),
    [([], 1), (["--image_cache_gb", 0], 2), (["--train_vision", "projector"], 2)],
    ids=str,
)
def test_features_are_kept_if_they_never_change(home, tmp_path, encoded, more, times):
    jobs.run(*flags(home, tmp_path, data="two.jsonl"), "--num_train_epochs", 2, *more)
    assert sorted(encoded) == ["a.png"] * times + ["c.png"] * times


def test_a_step_that_runs_out_of_memory_is_done_again(home, tmp_path, monkeypatch, capsys):
    running_out(monkeypatch, above=60)
    jobs.run(*flags(home, tmp_path), *PLAIN, "--max_steps", 1, "--train_vision", "all")
    assert "with --gradient_checkpointing" in capsys.readouterr().err
    stock = open_stock(vision_models.folder("idefics3"))
    assert_took_step(tmp_path, stock, stock_loss(stock, vision_models.build("idefics3")[1]), "all")


def test_the_memory_plan_counts_the_tower_and_its_trials_are_full_of_images(
    home, tmp_path, monkeypatch
):
    fit = memory_fit.MemoryPlan.fit
    plans = {}

    def watched_fit(plan, trial):
        fit(plan, trial)
        plans[plan.args.train_vision] = plan.estimate()
        if not plan.args.dry_run:
            work = trial(2)
            assert work().isfinite()
            ids = torch.cat([batch.inputs["input_ids"][0] for batch in work.args[1].batches])
            assert len(ids) == 2 * 256 and images.is_image(ids).float().mean() > 0.8
            assert len(set(ids[images.is_image(ids)].tolist())) == images.is_image(ids).sum()

    monkeypatch.setattr(memory_fit.MemoryPlan, "fit", watched_fit)
    command = [*flags(home, tmp_path, "qwen2_5_vl"), "--max_seq_length", 256, "--max_steps", 1]
    jobs.run(*command, "--dry_run")
    jobs.run(*command, "--train_vision", "all")
    frozen, trained = plans[None], plans["all"]
    assert 0 < frozen.tower == frozen.checkpointed_tower
    # A token has 4 patches of 96 values, in 2 layers that are 16 wide, with MLPs of 24.
    assert trained.tower == 4 * (8 * 96 + 2 * 4 * (18 * 16 + 4 * 24))
    assert trained.weights > frozen.weights


def test_flags_that_cannot_apply_are_refused(home, tmp_path, model_dir, chats):
    text = ["--model", model_dir, *chats, "--dry_run"]
    shown = [*flags(home, tmp_path), "--dry_run"]
    refused = {
        "--train_vision needs images": [*text, "--train_vision", "all"],
        "--image_cache_gb needs images": [*text, "--image_cache_gb", 1],
        "has no image processor": [*shown, "--model", model_dir],
        "--train_vision changes": [*shown, "--train_vision", "all", "--image_cache_gb", 1],
        "tower of --from_scratch random": [*shown, "--from_scratch", "--train_vision", "none"],
        "For connector, use --train_vision": [*shown, "--trainable_modules", "connector"],
        "Add --merge_lora": [
            *flags(home, tmp_path, "llava_next"),
            "--use_lora",
            "--max_pixels",
            512,
        ],
    }
    for message, command in refused.items():
        with pytest.raises(console.UserError, match=message):
            jobs.run(*command)


# ---------------------------------------------------------------- train_dpo.py


def test_dpo_is_stocks_and_encodes_an_image_once(home, tmp_path, encoded):
    processor = vision_models.build("qwen2_vl")[1]
    stock = open_stock(vision_models.folder("qwen2_vl"))
    reference = open_stock(vision_models.folder("qwen2_vl")).requires_grad_(False)
    for weight in reference.parameters():
        weight *= 0.9
    shutil.copytree(vision_models.folder("qwen2_vl"), tmp_path / "reference")
    reference.save_pretrained(tmp_path / "reference")
    command = [*flags(home, tmp_path / "run", "qwen2_vl", "pairs.jsonl"), *PLAIN, "--max_steps", 1]
    jobs.run(*command, "--ref_model", tmp_path / "reference", script="train_dpo")
    assert sorted(encoded) == sorted([*PICTURES, *PICTURES])  # once in each model

    def log_ratio(*example):
        sums = [stock_log_probs(one, processor, *example).sum() for one in (stock, reference)]
        return sums[0] - sums[1]

    margins = [
        log_ratio(question, names, chosen) - log_ratio(question, names, rejected)
        for question, names, chosen, rejected in RECORDS
    ]
    loss = -torch.nn.functional.logsigmoid(0.1 * torch.stack(margins)).mean()
    assert_took_step(tmp_path / "run", stock, loss, "none")

    settings = tmp_path / "reference" / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_std": [1, 1, 1]}))
    command.append("--dry_run")
    with pytest.raises(console.UserError, match=r"--ref_model .* prepares images differently"):
        jobs.run(*command, "--ref_model", tmp_path / "reference", script="train_dpo")


def test_the_reference_is_computed_again_for_other_images(home, tmp_path, capsys):
    for name in [*PICTURES, "pairs.jsonl"]:
        shutil.copy(home / name, tmp_path)
    command = [*flags(tmp_path, tmp_path / "run", data="pairs.jsonl"), "--allow_data_change"]
    jobs.run(*command, "--max_steps", 1, script="train_dpo")
    before = json.loads((tmp_path / "run" / "reference.json").read_text())
    vision_models.picture(9).save(tmp_path / "b.png")
    jobs.run(*command, "--max_steps", 2, script="train_dpo")
    after = json.loads((tmp_path / "run" / "reference.json").read_text())
    assert after["log_probs"] != before["log_probs"]


def test_orpo_has_no_image_token_as_a_target(home, tmp_path):
    command = [*flags(home, tmp_path, data="pairs.jsonl"), *PLAIN, "--max_steps", 1]
    jobs.run(*command, "--loss_type", "orpo", script="train_dpo")
    stock = open_stock(vision_models.folder("idefics3"))
    processor = vision_models.build("idefics3")[1]
    losses = []
    for question, names, chosen, _ in RECORDS:
        inputs = stock_inputs(processor, question, names, f"{chosen}<|im_end|>")
        targets = inputs["input_ids"][0, 1:]
        each = torch.nn.functional.cross_entropy(
            stock(**inputs).logits[0, :-1], targets, reduction="none"
        )
        losses.append(each[targets != stock.config.image_token_id])
    expected = torch.cat(losses).mean().item()
    assert jobs.records(tmp_path)[0]["nll_loss"] == pytest.approx(expected, rel=1e-5)


def test_ktos_mismatched_examples_keep_their_own_images_and_cut_none():
    def row(image, later):
        ids = [7, *images.FIRST_ID + image + torch.arange(2).numpy(), 8, 9, *later]
        labels = [-100, -100, -100, 8, 9] + [-100] * len(later)
        numbers = {"example_ids": 0, "source_ids": 0, preference.PREFERENCE: 1}
        return preference.batches.example(ids, labels, **numbers)

    rows = [row(0, []), row(1 << 16, [6, images.FIRST_ID, images.FIRST_ID + 1])]
    _, mixed = preference.batches.split_row(preference._with_mismatched(rows, 7, 0))
    assert mixed["input_ids"].tolist() == [*rows[0]["input_ids"].tolist(), 6]


# ---------------------------------------------------------------- train_grpo.py, train_distill.py


def test_grpo_encodes_an_image_once_and_trains_under_the_samplers_ban(
    home, tmp_path, encoded, monkeypatch
):
    play = rollouts.Task.play
    played = []
    monkeypatch.setattr(
        rollouts.Task, "play", lambda *args: played.append(play(*args)) or played[-1]
    )
    command = [*flags(home, tmp_path, "qwen3_vl", "prompts.jsonl"), *PLAIN, "--max_steps", 1]
    command += ["--reward_funcs", f"{home}/rewards.py:by_corner", "--num_generations", 3]
    command += ["--max_completion_length", 4, "--beta", 0.1, "--num_iterations", 2]
    jobs.run(*command, script="train_grpo")
    assert sorted(encoded) == list(PICTURES)
    assert jobs.records(tmp_path)[0]["sampler_mismatch"] < 1e-4
    assert all(len(line) < 400 for line in (tmp_path / "completions.jsonl").open())

    stock = open_stock(vision_models.folder("qwen3_vl"))
    processor = vision_models.build("qwen3_vl")[1]
    banned = [stock.config.image_token_id, stock.config.video_token_id]
    for episode, reward in zip(played[0].episodes, played[0].columns["reward"], strict=True):
        question, names, *_ = next(one for one in RECORDS[1:] if one[0] in episode.prompt.text)
        assert reward // 1000 == sum(PICTURES[name].getpixel((0, 0))[0] for name in names)
        logits = stock(**stock_inputs(processor, question, names)).logits[0, -1].detach()
        logits[banned] = -torch.inf
        drawn = episode.branches[0].log_probs[-len(episode.ids)]
        assert drawn == pytest.approx(logits.log_softmax(-1)[episode.ids[0]].item(), abs=1e-4)


def test_a_teacher_sees_the_images_through_its_own_tower(home, tmp_path):
    teacher = open_stock(vision_models.folder("idefics3")).requires_grad_(False)
    for weight in vision.parts(teacher).projector.values():
        weight *= -1
    shutil.copytree(vision_models.folder("idefics3"), tmp_path / "teacher")
    teacher.save_pretrained(tmp_path / "teacher")
    command = [*flags(home, tmp_path / "run"), *PLAIN, "--max_steps", 1]
    jobs.run(*command, "--teacher", tmp_path / "teacher", script="train_distill")

    stock = open_stock(vision_models.folder("idefics3"))
    processor = vision_models.build("idefics3")[1]
    terms = []
    for question, names, reply, _ in RECORDS:
        inputs = stock_inputs(processor, question, names, reply)
        kept = (0, slice(-len(reply) - 1, None), slice(len(processor.tokenizer)))
        log_q, log_p = (one(**inputs).logits[kept].log_softmax(-1) for one in (stock, teacher))
        terms.append((log_p.exp() * (log_p - log_q)).sum(-1))
    assert_took_step(tmp_path / "run", stock, torch.cat(terms).mean(), "none")
