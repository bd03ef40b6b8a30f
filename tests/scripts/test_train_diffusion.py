"""Whole runs of train_diffusion.py and generate.py on tiny models."""

import json
import signal
import time

import jobs
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from diffusion_runs import make_home, read, reversing, words

from packtrain import cli, console, generate, train_diffusion
from packtrain.data.prompts import Prompt
from packtrain.flags.diffusion import Settings
from packtrain.methods import simplex_sampler
from packtrain.model import tokenization

MEAN = "--self_condition logits_mean"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return make_home(tmp_path_factory.mktemp("diffusion"))


def train(home, output, flags="", model="roberta", data="few"):
    train_diffusion.main(cli.parse(train_diffusion.Args, words(home, output, flags, model, data)))
    return read(output / "metrics.jsonl")


def write(model, *flags):
    output = model.parent / "out.jsonl"
    given = ["--model", model, "--output_file", output, "--overwrite_output_file"]
    given += ["--num_inference_diffusion_steps", 10]
    generate.main(cli.parse(generate.Args, [*given, *flags]))
    return read(output)


def load(model, *flags):
    args = cli.parse(generate.Args, ["--model", model, "--prompt", "", *flags])
    return simplex_sampler.load_sampler(
        args, tokenization.load_tokenizer(args.source), torch.device("cpu"), torch.float32
    )


def learn_to_reverse(home, output, family, flags):
    """Train a new model, and return the share of unseen strings that it reverses."""
    train(home, output, f"{reversing(family)} {flags}", family, "train")
    records = write(output, "--data", home / "test.jsonl", "--batch_size", 200)
    return sum(record["completion"] == record["prompt"][::-1] for record in records) / len(records)


@pytest.fixture(scope="module")
def reverser(home):
    flags = f"{MEAN} --max_steps 100 --learning_rate 8e-3 --classifier_free_uncond_input mask_token"
    return home / "reverser", learn_to_reverse(home, home / "reverser", "roberta", flags)


def test_an_encoder_learns_to_reverse_unseen_strings(reverser):
    assert reverser[1] >= 0.95


@pytest.mark.lengthy
def test_a_decoder_learns_to_reverse_unseen_strings(home, tmp_path):
    flags = f"{MEAN} --max_steps 260 --learning_rate 6e-3 --timestep_embed_lr 3e-2"
    assert learn_to_reverse(home, tmp_path / "run", "llama", flags) >= 0.95


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "flags",
    [
        "--use_model cdcd --self_condition logits_with_projection",
        "--use_model tokenwise_cdcd --self_condition logits --deepmind_conditional",
        "--use_model confidence --self_condition logits_max --self_condition_mix logits",
    ],
)
def test_the_variants_learn_it_too(home, tmp_path, flags):
    flags += " --max_steps 70 --learning_rate 8e-3"
    assert learn_to_reverse(home, tmp_path / "run", "roberta", flags) >= 0.95


def test_guided_and_sampled_replies_end_too(reverser):
    for flags in (["--guidance_scale", 2], ["--top_p", 0.9]):
        assert write(reverser[0], "--prompt", "cat", *flags)[0]["completion"] == "tac"


def test_infilling_keeps_the_text_around_the_gaps(reverser):
    (filled,) = write(reverser[0], "--prompt", "catt<gap:1>c<gap:2>")
    assert filled["completion"] == "cattac"
    (unmarked,) = write(reverser[0], "--prompt", "ab<gap:2>", "--gap_marker", "")
    assert not unmarked["completion"].startswith("ab")


def test_the_live_view_sees_every_step_and_a_prompt_must_fit(reverser):
    loaded, seen = load(reverser[0]), []
    prompt = Prompt("cat", loaded.tokenizer("cat")["input_ids"])
    texts = simplex_sampler.complete(
        loaded, [prompt], 3, seeds=[0], watch=lambda *view: seen.append(view)
    )
    assert [view[:2] for view in seen] == [(1, 3), (2, 3), (3, 3)]
    assert seen[-1][2] == texts == ["tac"]
    with pytest.raises(console.UserError, match="64 positions"):
        simplex_sampler.complete(loaded, [Prompt("x", [9] * 64)], 3, seeds=[0])


@pytest.mark.parametrize(("room", "text", "reason"), [(5, "tac", "stop"), (3, "tac", "length")])
def test_a_reply_without_room_for_its_end_is_cut_short(reverser, room, text, reason):
    loaded, seen = load(reverser[0]), []
    prompt = Prompt("cat", loaded.tokenizer("cat")["input_ids"])
    simplex_sampler.complete(
        loaded, [prompt], 3, seeds=[0], max_new_tokens=room, on_reply=lambda *one: seen.append(one)
    )
    [(index, written, reply)] = seen
    assert (index, written, reply.finish_reason) == (0, text, reason)


def test_a_classifier_steers_and_must_share_the_vocabulary(home, reverser, tmp_path):
    torch.manual_seed(0)
    config = tiny.config("roberta", id2label={0: "no", 1: "yes"}, label2id={"no": 0, "yes": 1})
    tokenizer = tiny.tokenizer()
    config.initializer_range = 0.1
    classifier = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    classifier.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    flags = ["--prompt", "cat", "--classifier_model_name_or_path", tmp_path]
    flags += ["--guidance_scale", 1e5, "--softmax_temperature", 5]
    texts = [
        write(reverser[0], *flags, "--classifier_label", label)[0]["completion"]
        for label in ("no", "yes")
    ]
    ids = [torch.tensor([[*tokenizer(f"cat{text}")["input_ids"][:6], 2, 1]]) for text in texts]
    no, yes = (classifier(each).logits.log_softmax(-1)[0, 1] for each in ids)
    assert no < yes
    with pytest.raises(console.UserError, match="not a trained classifier"):
        load(reverser[0], "--classifier_model_name_or_path", home / "roberta")
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(console.UserError, match="another vocabulary"):
        write(reverser[0], *flags)


def test_evaluation_scores_the_loss_the_simplex_and_replies(home, reverser, tmp_path):
    flags = "--eval_only --metrics exact_match --compute_eval_loss_with_simplex"
    (record,) = train(home, tmp_path, flags, "reverser", "test")
    assert record["eval_exact_match"] >= 0.95
    assert record["eval_loss"] < 0.2 and record["eval_simplex_loss"] < 0.5


LAYOUTS = {
    "encoder": (
        "roberta",
        "few",
        f"{MEAN} --use_model tokenwise_cdcd --metrics exact_match --gradient_checkpointing",
    ),
    "decoder": (
        "llama",
        "text",
        "--self_condition logits --conditional_generation ul2_with_unconditional",
    ),
    "adapter": (
        "roberta",
        "few",
        f"{MEAN} --use_lora --use_model cdcd --compute_eval_loss_with_simplex",
    ),
}


@pytest.mark.distributed
def test_processes_and_accumulation_change_nothing(home, tmp_path):
    plan = {}
    for name, (model, data, flags) in LAYOUTS.items():
        flags += " --split 19,2 --eval_steps 2 --max_steps 4 --num_inference_diffusion_steps 2"
        train(home, tmp_path / name, flags, model, data)
        given = words(home, tmp_path / f"{name}-2", f"{flags} --micro_batch_size 1", model, data)
        plan[name] = {"flags": given, "script": "train_diffusion"}
    assert jobs.launch(tmp_path, plan, 2) == dict.fromkeys(LAYOUTS)
    for name in LAYOUTS:
        jobs.assert_same_run(tmp_path / f"{name}-2", tmp_path / name)
        assert read(tmp_path / f"{name}-2" / "samples.jsonl") == read(
            tmp_path / name / "samples.jsonl"
        )


@pytest.mark.lengthy
def test_a_killed_run_ends_with_the_same_bits(home, tmp_path, capsys):
    flags = f"{MEAN} --use_model cdcd --max_steps 30 --save_steps 2 --save_total_limit 2"
    flags += " --split 9,1 --eval_steps 10"
    train(home, tmp_path / "whole", flags, "dropout", "text")
    given = words(home, tmp_path / "killed", flags, "dropout", "text")
    process = jobs.start(tmp_path / "output", jobs.as_script, "train_diffusion", *given)
    while process.is_alive() and not list(tmp_path.glob("killed/checkpoint-1[0-9]")):
        time.sleep(0.01)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not (tmp_path / "killed/checkpoint-30").exists()
    log = train(home, tmp_path / "killed", flags, "dropout", "text")
    assert f"Resuming from {tmp_path / 'killed'}" in capsys.readouterr().out
    assert [record["step"] for record in log if "loss" in record] == list(range(1, 31))
    torch.testing.assert_close(
        jobs.weights(tmp_path / "killed"), jobs.weights(tmp_path / "whole"), rtol=0, atol=0
    )
    assert read(tmp_path / "killed/samples.jsonl") == read(tmp_path / "whole/samples.jsonl")


def test_an_adapter_carries_the_diffusion_modules(home, tmp_path):
    flags = (
        "--use_lora --self_condition logits --resize_position_embeddings random --max_seq_length 80"
    )
    train(home, tmp_path / "adapter", f"{flags} --added_tokens xyz")
    train(home, tmp_path / "merged", f"{flags} --added_tokens xyz --merge_lora")
    merged = load(tmp_path / "merged").model.state_dict()
    assert merged["timestep_embed.weight"].any()
    for folder in ("adapter", "adapter/checkpoint-3"):
        torch.testing.assert_close(load(tmp_path / folder).model.state_dict(), merged)


@pytest.mark.parametrize(
    ("model", "how", "size"), [("roberta", "repeat", 142), ("gpt2", "random", 140)]
)
def test_position_tables_grow(home, tmp_path, model, how, size):
    flags = f"--resize_position_embeddings {how} --max_seq_length 140 --max_target_length 130"
    flags += " --learning_rate 0"
    train(home, tmp_path / "run", flags, model)
    (name,) = (name for name in jobs.weights(home / model) if "position" in name or "wpe" in name)
    old, new = jobs.weights(home / model)[name], jobs.weights(tmp_path / "run")[name]
    assert len(new) == size and torch.equal(new[:66], old)
    assert torch.equal(new[66:132], old) == (how == "repeat")
    assert len(write(tmp_path / "run", "--prompt", "abc")) == 1


def test_freezing_and_the_time_embedding_rate(home, tmp_path):
    def changed(name, flags):
        train(home, tmp_path / name, flags)
        old, new = jobs.weights(home / "roberta"), jobs.weights(tmp_path / name)
        return {key for key, weight in new.items() if (weight != old.get(key, 0)).any()}

    assert changed("model", "--freeze_model") == {"timestep_embed.weight", "timestep_embed.bias"}
    keys = changed("embedding", "--freeze_embedding --timestep_embed_lr 0")
    assert keys and not any("word_embeddings" in key or "timestep" in key for key in keys)


@pytest.mark.parametrize(
    ("exchanges", "replies"), [("first", 1), ("pairs", 3), ("multiturn", 3), ("sliding_window", 6)]
)
def test_conversations(home, tmp_path, capsys, exchanges, replies):
    flags = f"--exchanges {exchanges} --template tulu --max_target_length 10 --max_seq_length 150"
    flags += " --dry_run --resize_position_embeddings random"
    jobs.run(*words(home, tmp_path, flags, data="chat"), script="train_diffusion")
    assert f"({10 * replies} supervised)" in capsys.readouterr().out


def test_a_tess_2_checkpoint_loads_as_it_is(tmp_path):
    tiny.save(tmp_path, "mistral")
    time_map = {"timestep_embed.weight": torch.randn(32, 1)}
    safetensors.torch.save_file(
        jobs.weights(tmp_path) | time_map, tmp_path / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((tmp_path / "config.json").read_text()) | {
        "architectures": ["MistralForDiffusionLM"]
    }
    config |= {
        "self_condition": "logits_mean",
        "self_condition_mix_before_weights": True,
        "is_causal": False,
    }
    config |= {
        "classifier_free_uncond_input": "empty_token",
        "self_condition_zeros_after_softmax": True,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = load(tmp_path)
    expected = Settings(
        num_diffusion_steps=5000, self_condition="logits_mean", self_condition_mix="probabilities"
    )
    assert loaded.denoiser.settings == expected
    assert torch.equal(loaded.model.timestep_embed.weight, time_map["timestep_embed.weight"])
    with pytest.raises(console.UserError, match="classifier_free_uncond_input"):
        load(tmp_path, "--guidance_scale", 2)


@pytest.mark.parametrize(
    ("flags", "model", "data", "message"),
    [
        ("--is_causal", "roberta", "few", "is for decoders"),
        ("--max_seq_length 65", "roberta", "few", "--resize_position_embeddings"),
        ("--resize_position_embeddings random", "llama", "few", "learned table"),
        ("--conditional_generation seq2seq", "llama", "text", "needs prompts"),
        ("--deepmind_conditional", "llama", "few", "concatenates"),
        ("--attention stock", "llama", "few", "takes one of"),
        ("--truncation_length 9 --max_target_length 9", "llama", "few", "no target"),
        ("--eval_context_size 2", "llama", "few", "is for plain text"),
    ],
)
def test_refusals(home, tmp_path, flags, model, data, message):
    with pytest.raises(console.UserError, match=message):
        train(home, tmp_path, flags, model, data)
