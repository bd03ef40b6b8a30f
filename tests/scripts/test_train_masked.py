"""Masked diffusion: the loss and the bound against stock code, the sampler, and whole runs."""

import copy
import functools
import itertools
import json
import math
import shutil

import fake_gpu
import jobs
import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from diffusion_runs import make_home, read, reversing, words
from exactness import ARGS
from hypothesis import given
from hypothesis import strategies as st

from packtrain import console, distributed, patches, train_masked
from packtrain.data import batches
from packtrain.data.prompts import Prompt
from packtrain.flags.diffusion import MaskedSettings, UnmaskingArguments
from packtrain.methods import masked_model, masked_sampler
from packtrain.model import lm_head
from packtrain.training import speedups

MASK = 3
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
NO_DROPOUT = {
    "intermediate_size": 48,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
FAMILIES = {
    "roberta": {},
    "bert": NO_DROPOUT,
    "modernbert": {
        "intermediate_size": 48,
        "local_attention": 8,
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "distilbert": {"hidden_dim": 48, "dropout": 0.0, "attention_dropout": 0.0},
    "llama": {},
    "gpt2": {},
    "gemma2": {},  # a window, and softcaps
    "qwen3_moe": EXPERTS | {"num_key_value_heads": 2},
}


def build(family):
    torch.manual_seed(0)
    config, encoder = tiny.config(family, **FAMILIES[family]), "bert" in family
    MaskedSettings(MASK, not encoder, 8).store(config)
    auto = transformers.AutoModelForMaskedLM if encoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def fast(model):
    net, world = masked_model.MaskedLoss(model, lm_head.cross_entropy), distributed.World()
    speedups.pack_attention(net, ARGS.execution, world, 256)
    return net, masker_for(world, 8, MaskedSettings.read(model.config))


def masker_for(world, size, settings):
    """masker(rows, mask, seed) makes a step."""
    batcher = batches.Batcher(world, patches.PackingCollator(), size)
    return lambda rows, mask, seed="": masked_model.masked_step(batcher, rows, settings, mask, seed)


def stock_nll(model, ids, masked):
    """Each masked token's, on one example."""
    ids, places = torch.as_tensor(ids), torch.as_tensor(np.flatnonzero(masked))
    logits = model(input_ids=ids.index_fill(0, places, MASK)[None], use_cache=False).logits[0]
    return F.cross_entropy(
        logits[places - int(model.can_generate())], ids[places], reduction="none"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradients_equal_stock_on_one_example_at_a_time(family):
    stock, (net, masker), pairs, drawn = build(family), fast(build(family)), tiny.examples(), []

    def recording(n, rng):
        drawn.append(train_masked.training_mask(n, rng))
        return drawn[-1]

    step = masker([tiny.row(pairs)], recording, "1")
    loss = net(step.batches[0]) / step.targets
    loss.backward()
    expected, maskable = 0, [np.flatnonzero(labels[1:] != -100) + 1 for _, labels in pairs]
    for (ids, _), places, (chosen, weight) in zip(pairs, maskable, drawn, strict=True):
        masked = np.isin(np.arange(len(ids)), places[chosen])
        expected += weight * stock_nll(stock, ids, masked).sum() / sum(map(len, maskable))
    expected.backward()
    assert not net.why_not_packed and 0 < len(step.batches[0].targets) < step.targets
    assert tiny.error(loss, expected) < 1e-5
    assert tiny.error(tiny.gradient(net), tiny.gradient(stock)) < 1e-5

    early = [stock(input_ids=torch.tensor([[7, 8, last]])).logits[0, 0] for last in (9, 10)]
    assert not torch.allclose(*early), "stock transformers must look ahead too"


@pytest.mark.compile
@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_compiled_on_a_fused_kernel_it_is_the_same(family):
    rows, (plain, masker) = [tiny.row(tiny.examples())], fast(build(family))
    batch = masker(rows, train_masked.training_mask, "1").batches[0]
    with fake_gpu.pretending() as gpu:
        net = fast(build(family))[0]
        net.compiler.enable()
        speedups.wrap_layers(net, ARGS.execution, distributed.World())
        net(batch).backward()
    plain(batch).backward()
    assert (
        net.attention.kernel == "torch varlen_attn"
        and gpu.graphs
        and not (net.compiler.failed or gpu.report()["breaks"])
    )
    assert tiny.error(tiny.gradient(net), tiny.gradient(plain)) < 1e-5


@given(st.lists(st.integers(2, 20), min_size=1, max_size=6), st.integers(0, 99), st.integers(1, 3))
def test_a_mask_spares_the_prompt_and_depends_on_the_example_alone(lengths, seed, ranks):
    pairs, settings = tiny.examples(lengths, seed=seed), MaskedSettings(MASK, False, 8)

    def seen(rows, world):
        masker = masker_for(world, 2, settings)
        step, found = masker(rows, train_masked.training_mask, str(seed)), set()
        for batch in step.batches:
            assert torch.equal(batch.at, (batch.inputs["input_ids"][0] == MASK).nonzero()[:, 0])
            columns = (
                batch.example_ids[batch.examples],
                batch.positions,
                batch.targets,
                batch.weights,
            )
            found |= set(zip(*(column.tolist() for column in columns), strict=True))
        return step.targets, found

    count, whole = seen([tiny.row(pairs)], distributed.World())
    rows = [tiny.row([pair]) | {"example_ids": np.array([i])} for i, pair in enumerate(pairs)][::-1]
    counts, parts = zip(
        *(seen(rows, distributed.World(rank=rank, size=ranks)) for rank in range(ranks)),
        strict=True,
    )
    assert set().union(*parts) == whole and set(counts) == {count}
    assert all(pairs[example][1][place] == token for example, place, token, _ in whole)


class Scripted:
    """Stands in for the generator, so that bound_mask goes through every k and every subset."""

    def __init__(self, bits):
        self.bits = bits

    def random(self):
        return 0.5

    def permutation(self, count):
        return np.argsort(np.argsort(~self.bits, kind="stable"))


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_the_bound_equals_the_mean_over_all_orders_of_five_tokens(family):
    stock = build(family).eval()
    net, masker = fast(build(family))
    ids = np.array([0, 11, 22, 33, 44, 55])
    with torch.no_grad():
        subsets = [
            np.array(bits) for bits in itertools.product([False, True], repeat=5) if any(bits)
        ]
        nll = {
            tuple(np.flatnonzero(bits)): stock_nll(stock, ids, np.r_[False, bits]).double()
            for bits in subsets
        }
        orders = [
            sum(nll[tuple(sorted(order[i:]))][sorted(order[i:]).index(order[i])] for i in range(5))
            for order in itertools.permutations(range(5))
        ]

        bound = 0
        for bits in subsets:
            drawn = train_masked.bound_mask(5, Scripted(bits), draw=bits.sum() - 1, draws=5)
            step = masker([tiny.row([(ids, ids)])], lambda n, rng, drawn=drawn: drawn)
            bound += float(net(step.batches[0])) / 5 / math.comb(5, bits.sum())
    assert bound == pytest.approx(float(np.mean(orders)), rel=1e-6)
    # The true NLL under a random order.
    assert bound > -math.log(np.mean(np.exp(-np.array(orders))))


def test_both_kinds_of_mask_weigh_each_target_by_one_on_average():
    rng = np.random.default_rng(0)
    for mask in (train_masked.training_mask, train_masked.bound_mask):
        weights = np.mean([np.multiply(*mask(4, rng)) for _ in range(40_000)], axis=0)
        assert weights == pytest.approx(np.ones(4), abs=0.05)


# ---------------------------------------------------------------- sampling


@given(st.integers(1, 40), st.integers(1, 50), st.none() | st.integers(1, 45))
def test_the_steps_reveal_every_mask_and_never_cross_a_block(masks, steps, block):
    counts = masked_sampler.reveal_counts(masks, steps, block)
    starts = range(block or masks, masks, block or masks)
    assert sum(counts) == masks and min(counts) > 0 and set(starts) <= set(np.cumsum(counts))
    assert len(counts) <= max(steps, len(starts) + 1) and (
        block or len(counts) == min(steps, masks)
    )


@pytest.mark.parametrize("family", ["roberta", "modernbert", "llama"])
@pytest.mark.parametrize(
    "options", [{}, {"block_length": 4}, {"confidence_threshold": 0.015}], ids=str
)
def test_a_padded_batch_unmasks_as_a_plain_loop_does(family, options):
    model, tokenizer, expected = build(family).eval(), tiny.tokenizer(), []
    prompts = [Prompt("", tokenizer.encode(text)) for text in ("a", "a longer one", "third")]
    for prompt in prompts:
        ids = torch.tensor(prompt.input_ids + [MASK] * 8)
        while len(places := (ids == MASK).nonzero()[:, 0]):
            blocks = (places - len(prompt.input_ids)) // options.get("block_length", 8)
            places = places[blocks == blocks[0]]
            logits = model(input_ids=ids[None]).logits[0, places - int(model.can_generate())]
            confidence, tokens = (
                logits.index_fill(1, torch.tensor(MASK), -math.inf).softmax(-1).max(-1)
            )
            count = max(1, (confidence > 0.015).sum()) if "confidence_threshold" in options else 2
            ids[places[confidence.topk(count).indices]] = tokens[confidence.topk(count).indices]
        new = itertools.takewhile(lambda token: token != 2, ids[len(prompt.input_ids) :].tolist())
        expected.append(tokenizer.decode(list(new), skip_special_tokens=True))
    sampler = masked_sampler.MaskedSampler(model, tokenizer, args=UnmaskingArguments(**options))
    assert sampler.complete(prompts, 4, seeds=[0, 1, 2]) == expected and any(expected)


@pytest.mark.parametrize("options", [{}, {"confidence_threshold": 0.9}], ids=str)
def test_end_tokens_wait_for_the_words_however_sure_they_are(options, monkeypatch):
    tokenizer, drafts = tiny.tokenizer(), []
    args = UnmaskingArguments(**options)
    sampler = masked_sampler.MaskedSampler(build("bert"), tokenizer, args=args)
    word = tokenizer.vocab["a"]
    logits = torch.zeros(9, tiny.VOCAB)
    logits[1:3, word], logits[3:, tokenizer.eos_token_id] = torch.tensor([4.0, 5.0]), 20
    monkeypatch.setattr(sampler, "_logits", lambda texts, places: [logits[places[0]]])
    texts = sampler.complete(
        [Prompt("", [0])], 8, seeds=[0], watch=lambda *view: drafts.append(view[2][0])
    )
    assert texts == ["aa"] and drafts[:2] == ["░a░░░░░░", "aa░░░░░░"]
    assert len(drafts) == (3 if options else 8)


def test_a_reply_that_fills_its_masks_without_ending_is_cut_short(monkeypatch):
    tokenizer = tiny.tokenizer()
    sampler = masked_sampler.MaskedSampler(build("bert"), tokenizer, gap_marker="gap")
    word, end = tokenizer.vocab["a"], tokenizer.eos_token_id
    logits = torch.zeros(9, tiny.VOCAB)
    logits[:4, word], logits[4:, end] = 5, 5
    monkeypatch.setattr(sampler, "_logits", lambda texts, places: [logits[places[0]]])
    prompts = [Prompt("", [0]), Prompt("", [0, word]), Prompt("b<gap:1>c", [])]
    seen = []
    sampler.complete(
        prompts,
        2,
        seeds=[0, 1, 2],
        max_new_tokens=3,
        batch_size=1,
        on_reply=lambda *reply: seen.append(reply),
    )
    reasons = [(index, text, reply.finish_reason) for index, text, reply in seen]
    assert reasons == [(0, "aaa", "length"), (1, "aa", "stop"), (2, "bac", "stop")]
    assert [reply.ids for _, _, reply in seen[:2]] == [[word] * 3, [word, word, end]]


def test_draws_depend_on_the_seed_alone_and_the_live_view_shows_the_masks():
    tokenizer, views = tiny.tokenizer(), []
    prompts = [Prompt("", tokenizer.encode(text)) for text in ("a", "a longer one", "a")]
    args = UnmaskingArguments(unmask_order="random")
    softmax = functools.partial(torch.softmax, dim=-1)
    sampler = masked_sampler.MaskedSampler(
        build("bert"), tokenizer, args=args, probabilities=softmax
    )
    texts = sampler.complete(prompts, 4, seeds=[5, 6, 7], watch=lambda *view: views.append(view))
    assert (
        texts == sampler.complete(prompts, 4, seeds=[5, 6, 7], batch_size=1)
        and texts[0] != texts[2]
    )
    assert [(step, steps, drafts[0].count("░")) for step, steps, drafts in views] == [
        (step, 4, 8 - 2 * step) for step in (1, 2, 3, 4)
    ]


# ---------------------------------------------------------------- whole runs


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return make_home(tmp_path_factory.mktemp("diffusion"))


def train(home, output, flags="", model="roberta", data="few"):
    return jobs.run(*words(home, output, flags, model, data), script="train_masked")


def write(model, *flags):
    output = model.parent / "out.jsonl"
    given = ["--model", model, "--output_file", output, "--overwrite_output_file"]
    jobs.run(*given, *flags, script="generate")
    return [record["completion"] for record in read(output)]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("family", "schedule"),
    [
        ("roberta", "--max_steps 100 --learning_rate 8e-3"),
        ("llama", "--max_steps 400 --learning_rate 4e-3 --warmup_steps 20"),
    ],
    ids=["roberta", "llama"],
)
def test_a_tiny_model_learns_to_reverse_unseen_strings(home, tmp_path, family, schedule):
    flags = f"{reversing(family)} {schedule}"
    flags += f" --validation_file {home / 'test.jsonl'} --metrics exact_match --eval_draws 1"
    scores = train(home, tmp_path / "run", flags, family, "train")
    assert scores["eval_exact_match"] >= 0.95 and 1 < scores["eval_perplexity"] < 1.1
    wanted = [record["completion"] for record in read(home / "test.jsonl")]
    for how in (
        ["--unmask_order", "random"],
        ["--confidence_threshold", 0.9],
        ["--block_length", 3, "--top_p", 0.5],
    ):
        texts = write(tmp_path / "run", "--data", home / "test.jsonl", "--batch_size", 200, *how)
        assert np.mean([text == truth for text, truth in zip(texts, wanted, strict=True)]) >= 0.95
    assert write(tmp_path / "run", "--prompt", "catt<gap:1>c<gap:2>") == ["cattac"]


@pytest.mark.distributed
def test_processes_accumulation_and_a_resume_change_nothing(home, tmp_path):
    layouts = {
        "encoder": ("roberta", "few", "--metrics exact_match --gradient_checkpointing"),
        "decoder": ("llama", "text", ""),
        "adapter": ("gpt2", "few", "--use_lora"),
    }
    plan = {}
    for name, (model, data, flags) in layouts.items():
        flags += " --split 19,2 --eval_steps 2 --max_steps 4 --save_steps 2"
        train(home, tmp_path / name, flags, model, data)
        with jobs.stopping_after(2), pytest.raises(jobs.Stopped):
            train(home, tmp_path / f"{name}-resumed", flags, model, data)
        jobs.run("--config", tmp_path / f"{name}-resumed/args.json", script="train_masked")
        resumed, whole = jobs.weights(tmp_path / f"{name}-resumed"), jobs.weights(tmp_path / name)
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        given = words(home, tmp_path / f"{name}-2", f"{flags} --micro_batch_size 1", model, data)
        plan[name] = {"flags": given, "script": "train_masked"}
    assert jobs.launch(tmp_path, plan, 2) == dict.fromkeys(layouts)
    stock = "--split 19,2 --eval_steps 2 --max_steps 4 --attention stock"
    train(home, tmp_path / "stock", stock, "llama", "text")
    for other, name in [("stock", "decoder"), *((f"{name}-2", name) for name in layouts)]:
        jobs.assert_same_run(tmp_path / other, tmp_path / name)


@pytest.mark.parametrize("flags", ["", "--use_lora", "--use_lora --load_in_4bit"])
def test_a_decoder_gets_a_mask_token_and_learns_it(home, tmp_path, flags):
    tokenizer = tiny.tokenizer()
    tokenizer.mask_token = None
    # With spare rows, as Qwen has.
    tiny.model("llama", vocab_size=tiny.VOCAB + 10).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    train(home, tmp_path / "run", flags + " --merge_lora" * bool(flags), tmp_path / "base")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run").mask_token_id == tiny.VOCAB
    stored = json.loads((tmp_path / "run/config.json").read_text())["masked_diffusion"]
    assert stored == {
        "version": 1,
        "mask_token_id": tiny.VOCAB,
        "shifted": True,
        "max_target_length": 7,
    }
    before, after = (
        jobs.weights(tmp_path / name)["model.embed_tokens.weight"] for name in ("base", "run")
    )
    assert not torch.equal(before[tiny.VOCAB], after[tiny.VOCAB])
    texts = [write(tmp_path / name, "--prompt", "abc") for name in ("run", "run/checkpoint-3")]
    assert texts[0] == texts[1]


def test_bert_with_its_own_kind_of_tokenizer(home, tmp_path, capsys):
    letters = [prefix + letter for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz"]
    vocab = {
        token: i for i, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters])
    }
    transformers.BertTokenizer(vocab).save_pretrained(tmp_path / "bert")
    config = tiny.config("bert", **NO_DROPOUT, pad_token_id=0, bos_token_id=None, eos_token_id=None)
    transformers.BertForPreTraining(config).save_pretrained(tmp_path / "bert")
    train(home, tmp_path / "run", "--dry_run --max_target_length 9", tmp_path / "bert")
    assert "[SEP] [SEP] [SEP]⟧" in capsys.readouterr().out.replace("][", "] [")
    train(home, tmp_path / "run", "--use_lora", tmp_path / "bert")
    merged = tmp_path / "merged"
    jobs.run("--model", tmp_path / "run", "--merge_lora", "--output_dir", merged, script="export")
    assert transformers.AutoModelForMaskedLM.from_pretrained(merged).config.masked_diffusion
    prompt = ["--prompt", "ab <gap:3> c"]
    assert write(tmp_path / "run", *prompt) == write(merged, *prompt)


def test_what_does_not_fit_is_refused_by_name(home, tmp_path):
    train(home, tmp_path / "masked", model="llama")
    jobs.run(*words(home, tmp_path / "simplex", ""), script="train_diffusion")
    jobs.run(*words(home, tmp_path / "adapter", "--use_lora", "llama"))
    tiny.save(
        tmp_path / "lfm2", "lfm2", num_key_value_heads=2, layer_types=["conv", "full_attention"]
    )
    tiny.save(tmp_path / "bloom", "bloom")
    for model, script, message in [
        ("masked", "train", "further with train_masked.py"),
        ("masked", "train_diffusion", "further with train_masked.py"),
        ("simplex", "train_masked", "further with train_diffusion.py"),
        ("adapter", "train_masked", "Merge it first"),
        ("lfm2", "train_masked", "only from left to right"),
        ("bloom", "train_masked", "two-way attention"),
    ]:
        with pytest.raises(console.UserError, match=message):
            jobs.run(*words(home, tmp_path / "out", "", tmp_path / model), script=script)
    for model, flag in [
        ("masked", "--num_beams"),
        ("simplex", "--block_length"),
        ("adapter", "--block_length"),
    ]:
        with pytest.raises(console.UserError, match=f"{flag} is"):
            write(tmp_path / model, "--prompt", "a", flag, 2)
    with pytest.raises(console.UserError, match="is a masked diffusion model"):
        judge = ["--metrics", "perplexity", "--autoregressive_eval_model", tmp_path / "masked"]
        write(tmp_path / "adapter", "--prompt", "a", "--max_new_tokens", 2, *judge)
    with pytest.raises(console.UserError, match="tied to"):
        train(home, tmp_path / "out", "--use_lora --trainable_modules lm_head")
    later = copy.deepcopy(build("llama").config)
    later.masked_diffusion["version"] = 2
    with pytest.raises(console.UserError, match="Upgrade packtrain"):
        MaskedSettings.read(later)


def test_a_stored_run_resumes_and_is_sampled(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(jobs.ROOT / "tests/stored/v1", tmp_path / "v1"))
    shutil.copytree(jobs.ROOT / "tests/stored/v1-masked", ".", dirs_exist_ok=True)
    expected = json.loads((tmp_path / "v1/masked.json").read_text())
    assert (
        write(tmp_path / "v1/masked/checkpoint-2", "--prompt", "1 + 1?", "--top_p", 0.9)
        == expected["samples"]
    )
    jobs.run(*expected["flags"].split(), "--output_dir", "masked", script="train_masked")
    assert [line["loss"] for line in jobs.records("masked")] == pytest.approx(
        expected["losses"], rel=1e-4
    )
