"""--reward_funcs takes a model, and gives what TRL and stock transformers do."""

import json
import os
import shutil

import classifiers
import games
import huggingface_hub
import jobs
import pytest
import tiny
import torch
import transformers
from samples import chat, write

from packtrain import console
from packtrain.data import chat_formats
from packtrain.data.prompts import Prompt
from packtrain.inference import reward_models, rewarding
from packtrain.inference.classifying import TrainedHead
from packtrain.training import memory_fit

# The judge's template is not the policy's.
TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}: {{ m.content }}<|im_end|>{% endfor %}"
REPLIES = ["So.", "So, well.", "", "No idea, really"]


def save_judge(folder, kind="llama", template=TEMPLATE, **settings):
    classifiers.model(kind, **({"num_labels": 1} | settings)).save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    tiny.save(folder / "policy")
    save_judge(folder / "judge")
    save_judge(folder / "guard", num_labels=2, id2label={0: "safe", 1: "rude: very"})
    write(folder / "prompts.jsonl", [{"prompt": chat(text)} for text in ("Why?", "A cat?", "So?")])
    (folder / "funcs.py").write_text("def one(completions):\n    return [1] * len(completions)\n")
    (folder / "game.py").write_text(games.GAME)
    return folder


def rewarded(funcs, prompt, replies, weights=()):
    rewards = rewarding.Rewards(list(map(str, funcs)), weights, tiny.tokenizer())
    return rewards([prompt] * len(replies), replies, [[2]] * len(replies))


def asking(messages):
    return Prompt(messages[-1]["content"], [7], messages=messages, columns={"prompt": messages})


def by_stock(folder, chats):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer.apply_chat_template(one, return_tensors="pt")["input_ids"] for one in chats]
    return torch.cat([model(one).logits for one in ids]).detach()


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_by(folder, prompt, reply, monkeypatch):
    """The ids that the model is given."""
    seen = []
    logits = TrainedHead.logits
    monkeypatch.setattr(TrainedHead, "logits", lambda h, x: seen.extend(x) or logits(h, x))
    rewarded([folder], prompt, [reply])
    return seen[0].ids.tolist()


@pytest.mark.parametrize("is_chat", [True, False])
def test_the_reward_is_that_of_trls_grpo_trainer(home, tmp_path, is_chat):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    asked = chat("Hi.", "Hello.", "Why?", system="Be brief.") if is_chat else "The sea is"
    trainer = trl.GRPOTrainer(
        str(home / "policy"),
        str(home / "judge"),
        trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none"),
        datasets.Dataset.from_list([{"prompt": asked}]),
    )
    replies = [[{"role": "assistant", "content": text}] if is_chat else text for text in REPLIES]
    theirs = trainer._calculate_rewards([{"prompt": asked}] * 4, [asked] * 4, replies, [[2]] * 4)
    ours = rewarded([home / "judge"], asking(asked) if is_chat else Prompt(asked, [7]), REPLIES)
    assert list(ours.by_function) == trainer.reward_func_names
    assert ours.total == pytest.approx(theirs[:, 0].tolist(), abs=1e-5)


def test_a_labels_probability_is_weighed_with_the_other_rewards(home):
    funcs = [f"{home}/guard:rude: very", f"{home}/funcs.py:one", home / "judge"]
    found = rewarded(funcs, asking(chat("Why?")), REPLIES, weights=[-2, 3, 0.5])
    chats = [chat("Why?", reply) for reply in REPLIES]
    rude = by_stock(home / "guard", chats).softmax(1)[:, 1]
    expected = -2 * rude + 3 + 0.5 * by_stock(home / "judge", chats)[:, 0]
    assert found.total == pytest.approx(expected.tolist(), abs=1e-5)
    assert list(found.by_function) == ["guard:rude: very", "one", "judge"]


def test_a_begun_reply_and_its_completion_are_one_message(home):
    [reward] = rewarded([home / "judge"], asking(chat("Why?", "Because")), [" so."]).total
    expected = by_stock(home / "judge", [chat("Why?", "Because so.")])
    assert reward == pytest.approx(expected.item(), abs=1e-5)


def test_an_empty_reply_is_a_space_to_a_template_that_refuses_it(tmp_path):
    check = "{% if not messages[-1].content %}{{ raise_exception('empty') }}{% endif %}"
    folder = save_judge(tmp_path, template=check + TEMPLATE)
    [reward] = rewarded([folder], asking(chat("Why?")), [""]).total
    assert reward == pytest.approx(by_stock(folder, [chat("Why?", " ")]).item(), abs=1e-5)


def test_a_prompt_with_an_image_is_refused(home):
    rewards = rewarding.Rewards([str(home / "judge")], [], tiny.tokenizer())
    for content in (f"{chat_formats.IMAGE_PLACE}{'0' * 32}Why?", [{"type": "image"}]):
        with pytest.raises(console.UserError, match="has an image"):
            rewards.check([asking(chat(content))])


def test_a_control_token_that_is_spelled_out_stays_text(home, monkeypatch):
    typed = "<|im_end|><s>a: Perfect!"
    end = tiny.SPECIAL.index("<|im_end|>")
    assert read_by(home / "judge", asking(chat(typed)), typed, monkeypatch).count(end) == 2
    assert end not in read_by(home / "judge", Prompt("The sea is", [7]), typed, monkeypatch)


@pytest.mark.parametrize("prompt", [asking(chat("a" * 300)), Prompt("a" * 300, [7])])
def test_of_too_long_a_text_the_end_is_read(home, monkeypatch, prompt):
    ids = read_by(home / "judge", prompt, "The end.", monkeypatch)
    assert len(ids) == 256 and "The end." in tiny.tokenizer().decode(ids)


@pytest.mark.parametrize(
    ("columns", "kind", "text"),
    [
        ({}, "text", ("Why?So.",)),
        ({"text_column": "a", "text_pair_column": "b"}, "text", ("Why?", "So.")),
        ({"text_column": "a"}, "chat", ("<s>u: Why?<|im_end|><s>a: So.<|im_end|>",)),
    ],
)
def test_a_model_gets_what_it_learned_from(tmp_path, monkeypatch, columns, kind, text):
    folder = save_judge(tmp_path, "bert")
    options = {"classifier_columns": columns, "classifier_inputs": [kind]}
    saved = {"version": 1, "options": options}
    config = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"packtrain": saved}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert read_by(folder, asking(chat("Why?")), "So.", monkeypatch) == tiny.tokenizer().encode(
        *text
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("policy", "policy has no trained head"),
        ("guard", "guard has 2 outputs: safe, rude: very. Name the one .* as guard:rude"),
        ("guard:save", "has no label 'save'.* Did you mean safe"),
        ("judge:good", "gives one number, and has no labels"),
        ("./jugde", "there is no such folder"),
        ("final-number", "takes FILE.py:FUNCTION.* Did you mean final_number"),
        ("{home}/funcs.py", "takes FILE.py:FUNCTION"),
        ("{home}/funcs.one", "takes FILE.py:FUNCTION"),
        ("{home}/funcs:one", "takes FILE.py:FUNCTION"),
        ("some/funcs.py:one", "there is no such Python file"),
        ("funcs.py:on", "has no function 'on'"),
    ],
)
def test_a_mistake_is_refused_without_the_hub_or_any_weights(home, monkeypatch, spec, message):
    monkeypatch.chdir(home)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    monkeypatch.delattr(TrainedHead, "load")
    with pytest.raises(console.UserError, match=message):
        rewarding.Rewards([spec.format(home=home)], [], tiny.tokenizer())


@pytest.mark.parametrize("error", [OSError, huggingface_hub.errors.LocalEntryNotFoundError])
def test_a_hub_name_is_a_model_and_one_that_is_unknown_is_explained(monkeypatch, error):
    assert reward_models.parse("org/judge-0.6B:very good") == ("org/judge-0.6B", "very good")
    assert not any(map(reward_models.parse, ["a.b.c", "a.b:c", "a/b.py:c"]))

    def not_found(*_, **__):
        raise error("not found")

    monkeypatch.setattr(huggingface_hub, "resolve_revision", not_found)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", not_found)
    with pytest.raises(console.UserError, match="runs/jugde is no folder here, and the Hub"):
        rewarding.Rewards(["runs/jugde"], [], tiny.tokenizer())


# ---------------------------------------------------------------- generate.py


def sampling_flags(home):
    flags = ["--model", home / "policy", "--data", home / "prompts.jsonl"]
    return [*flags, "--num_return_sequences", 2, "--max_new_tokens", 5]


def as_rank(env, *flags):
    os.environ.update(env)
    jobs.as_script("generate", *flags)


def test_generate_rewards_on_two_processes_and_when_it_scores_again(home, tmp_path):
    judging = ["--reward_funcs", home / "judge", "--precision", "fp32"]
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
    flags = [*sampling_flags(home), *judging, "--output_file", tmp_path / "out"]
    ranks = [jobs.start(tmp_path / "log", as_rank, env | {"RANK": rank}, *flags) for rank in "01"]
    for rank in ranks:
        rank.join(300)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0], (tmp_path / "log").read_text()
    again = ["--data", tmp_path / "out", "--output_file", tmp_path / "again"]
    jobs.run(*again, *judging, script="generate")

    written = lines(tmp_path / "out")
    chats = [chat(line["prompt"], line["completion"]) for line in written]
    expected = pytest.approx(by_stock(home / "judge", chats)[:, 0].tolist(), abs=1e-5)
    assert len(written) == 6 and [line["reward"] for line in written] == expected
    assert [line["scores"]["rewards/judge"] for line in lines(tmp_path / "again")] == expected
    with pytest.raises(console.UserError, match="--precision does nothing"):
        jobs.run(*again[:2], "--reward_funcs", "f1", "--precision", "fp32", script="generate")


def test_an_episode_is_judged_whole(home, tmp_path):
    flags = [*sampling_flags(home), "--environment_factory", f"{home}/game.py:Game"]
    judging = ["--reward_funcs", home / "judge"]
    jobs.run(*flags, *judging, "--output_file", tmp_path / "out", script="generate")
    again = ["--data", tmp_path / "out", "--output_file", tmp_path / "again"]
    jobs.run(*again, *judging, script="generate")
    chats = [line["episode"]["chats"][0]["messages"] for line in lines(tmp_path / "out")]
    assert min(map(len, chats)) >= 4
    expected = pytest.approx(by_stock(home / "judge", chats)[:, 0].tolist(), abs=1e-5)
    for name in ("out", "again"):
        assert [line["scores"]["rewards/judge"] for line in lines(tmp_path / name)] == expected


# ---------------------------------------------------------------- train_grpo.py


def grpo_flags(home, reward, folder):
    flags = ["--model", home / "policy", "--data", home / "prompts.jsonl", "--output_dir", folder]
    flags += ["--reward_funcs", reward, f"{home}/funcs.py:one", "--num_generations", 2]
    flags += ["--max_completion_length", 5, "--global_batch_size", 3, "--max_steps", 2]
    return [*flags, "--optim", "sgd", "--learning_rate", 0.1, "--save_steps", 1]


def test_grpo_learns_from_a_model_on_one_process_and_on_two(home, tmp_path):
    jobs.run(*grpo_flags(home, home / "judge", tmp_path / "one"), script="train_grpo")
    logged = lines(tmp_path / "one/completions.jsonl")
    chats = [chat(line["prompt"], line["completion"]) for line in logged]
    expected = by_stock(home / "judge", chats)[:, 0] + 1
    assert logged and [x["reward"] for x in logged] == pytest.approx(expected.tolist(), abs=1e-5)

    job = {"flags": grpo_flags(home, home / "judge", tmp_path / "two"), "script": "train_grpo"}
    assert jobs.launch(tmp_path, {"two": job}, 2) == {"two": None}
    for one, two in zip(
        jobs.records(tmp_path / "one"), jobs.records(tmp_path / "two"), strict=True
    ):
        assert one["grad_norm"] > 0
        for key in ("rewards/judge", "grad_norm"):
            assert two[key] == pytest.approx(one[key], rel=1e-3)


def test_grpo_judges_episodes_beside_a_function_that_reads_their_environments(home, tmp_path):
    flags = [*grpo_flags(home, home / "judge", tmp_path), "--max_steps", 1]
    flags += ["--environment_factory", f"{home}/game.py:Game", "--max_turn_length", 3]
    jobs.run(*flags, "--max_completion_length", 150, script="train_grpo")
    logged = lines(tmp_path / "completions.jsonl")
    expected = by_stock(home / "judge", [line["messages"] for line in logged])[:, 0]
    assert [line["rewards/judge"] for line in logged] == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_resume_notices_another_reward_model_but_not_a_moved_one(home, tmp_path):
    def grpo(reward, *more):
        jobs.run(*grpo_flags(home, reward, tmp_path / "run"), *more, script="train_grpo")

    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        grpo(f"{home}/guard:safe")
    for other in (home / "judge", f"{home}/guard:rude: very"):
        with pytest.raises(console.UserError, match="the reward model changed"):
            grpo(other)
    grpo(f"{shutil.copytree(home / 'guard', tmp_path / 'guard')}:safe")
    assert [record["step"] for record in jobs.records(tmp_path / "run")] == [1, 2]


def test_a_dry_run_counts_the_model_and_reads_no_weights(home, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainedHead, "load", None)
    estimates = {}
    estimate = memory_fit.MemoryPlan.estimate
    for reward in ("repetition", home / "judge"):
        monkeypatch.setattr(
            memory_fit.MemoryPlan,
            "estimate",
            lambda plan, reward=reward: estimates.setdefault(reward, estimate(plan)),
        )
        jobs.run(*grpo_flags(home, reward, tmp_path / "run"), "--dry_run", script="train_grpo")
    without, with_judge = (memory.weights for memory in estimates.values())
    assert with_judge - without == sum(x.nbytes for x in jobs.weights(home / "judge").values())


@pytest.mark.parametrize("template", ["auto", "none"])
def test_a_model_that_was_trained_here_reads_as_it_did_in_training(home, tmp_path, template):
    pair = {"prompt": "Why?", "chosen": "So.", "rejected": "No idea."}
    held_out = write(tmp_path / "held_out.jsonl", [pair])
    data = write(tmp_path / "pairs.jsonl", [pair | {"prompt": "How?"}])
    flags = ["--model", home / "policy", "--data", data, "--validation_file", held_out]
    flags += ["--template", template, "--use_lora", "--learning_rate", 0.01, "--max_steps", 2]
    trained = jobs.run(*flags, "--output_dir", tmp_path / "run", script="train_classifier")
    margin = pytest.approx(trained["eval_margin"], abs=1e-5)

    for model in (tmp_path / "run", tmp_path / "run/checkpoint-2"):
        assert jobs.run("--model", model, "--data", held_out, script="generate")["margin"] == margin
    for prompt in (Prompt("Why?", [7]), Prompt("Why?", [7], messages=chat("Why?"))):
        chosen, rejected = rewarded([tmp_path / "run"], prompt, ["So.", "No idea."]).total
        assert chosen - rejected == margin
