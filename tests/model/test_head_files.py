"""Opening and saving classifiers: what stock code makes of a result, and what is refused."""

import json
from pathlib import Path

import classifiers
import jobs
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from classifiers import NAMES, TEXTS
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from packtrain import patches
from packtrain.console import UserError
from packtrain.data.batches import Batcher
from packtrain.data.labels import Labels
from packtrain.distributed import World
from packtrain.flags.specs import ModelSource, TuningSpec
from packtrain.model import configs, families, heads, loading, pad_token, quantization

CLASSES = Labels("single_label_classification", tuple(sorted(NAMES)))
PAIRS = [
    {
        "prompt": [{"role": "user", "content": text}],
        "chosen": [{"role": "assistant", "content": "yes, gladly"}],
        "rejected": [{"role": "assistant", "content": "no"}],
    }
    for text in TEXTS
]


def base(folder, kind, **changes):
    """A language model, with no classifier's head."""
    auto = AutoModelForCausalLM if kind in classifiers.CAUSAL else AutoModelForMaskedLM
    return classifiers.save(folder / "base", classifiers.model(kind, auto, **changes))


def labels_of(folder):
    source = ModelSource(name=str(folder))
    return heads.stored_labels(source, configs.load_config(source))


def opened(folder, dtype=torch.float32):
    return heads.open_trained(ModelSource(name=str(folder)), torch.device("cpu"), dtype)


def rows_of(texts):
    return [classifiers.row(ids) for ids in tiny.tokenizer()(texts)["input_ids"]]


def our_logits(folder, texts=TEXTS, dtype=torch.float32):
    batch = Batcher(World(), patches.PackingCollator(), 1).collate(rows_of(texts))
    return opened(folder, dtype)(batch)


def padded_logits(folder, texts=TEXTS, **options):
    """By stock code, in one padded batch."""
    model = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    return model(**inputs).logits.detach()


def load(folder, labels=CLASSES, tuning=None, **source_options):
    source = ModelSource(name=str(folder), **source_options)
    tokenizer = tiny.tokenizer()
    options = heads.load_options(labels, tokenizer)
    config = configs.load_config(source)
    tuning = tuning or TuningSpec()
    return loading.load_model(source, tuning, config, tokenizer, with_weights=True, options=options)


def remove_weight(folder, name):
    path = Path(folder, "model.safetensors")
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
    del tensors[name]
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


# ---------------------------------------------------------------- results


@pytest.mark.parametrize("kind", ["qwen2", "bert", "deberta-v2"])
def test_a_result_opens_with_its_labels_and_scores(kind, tmp_path):
    run = classifiers.train(base(tmp_path, kind), tmp_path / "run")
    logits = our_logits(run)
    assert labels_of(run) == labels_of(run / "checkpoint-2") == CLASSES
    assert tiny.error(our_logits(run / "checkpoint-2"), logits) < 1e-5
    assert AutoConfig.from_pretrained(run).label2id == {"bad": 0, "good": 1, "mixed": 2}
    assert "pipeline_tag: text-classification" in (run / "README.md").read_text()

    found = transformers.pipeline("text-classification", str(run), batch_size=6)(TEXTS)
    best = logits.softmax(-1).max(-1)
    assert [each["label"] for each in found] == [CLASSES.names[index] for index in best.indices]
    assert [each["score"] for each in found] == pytest.approx(best.values.tolist(), abs=1e-5)
    # The language model's head is left behind, and nothing else is missing.
    _, report = AutoModelForSequenceClassification.from_pretrained(run, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("kind", ["llama", "bert", "modernbert"])
def test_an_adapter_keeps_its_whole_head(kind, tmp_path):
    peft = pytest.importorskip("peft")
    language_model = base(tmp_path, kind)
    run = classifiers.train(language_model, tmp_path / "run", "--use_lora")
    assert json.loads((run / "adapter_config.json").read_text())["task_type"] == "SEQ_CLS"
    assert labels_of(run) == CLASSES
    logits = our_logits(run / "checkpoint-2")
    assert tiny.error(our_logits(run), logits) < 1e-5
    if not transformers.__version__.startswith("5.17."):  # which loses any adapter's head
        assert tiny.error(padded_logits(run, num_labels=3), logits) < 1e-5

    config = AutoConfig.from_pretrained(run / "base_config.json")
    assert config.id2label[0] == "bad"
    stock = AutoModelForSequenceClassification.from_pretrained(language_model, config=config)
    stock = peft.PeftModel.from_pretrained(stock, run)
    assert tiny.error(classifiers.stock_logits(stock, rows_of(TEXTS)), logits) < 1e-5

    merged = tmp_path / "merged"
    jobs.run("--model", run, "--merge_lora", "--output_dir", merged, script="export")
    assert labels_of(merged) == CLASSES
    assert tiny.error(padded_logits(merged), logits) < 1e-5


def test_a_reward_model_is_a_regression_to_others_and_known_again_here(tmp_path):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    policy = base(tmp_path, "llama", pad_token_id=None)
    run = classifiers.train(policy, tmp_path / "run", records=PAIRS)
    assert labels_of(run) == Labels("preference")
    assert AutoConfig.from_pretrained(run).problem_type == "regression"
    assert AutoTokenizer.from_pretrained(run).eos_token == "</s>"

    prompts = [pair["prompt"] for pair in PAIRS]
    replies = [pair["chosen"] for pair in PAIRS]
    chats = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    texts = tiny.tokenizer().apply_chat_template(chats, tokenize=False)
    rewards = our_logits(run, texts)[:, 0].tolist()
    found = transformers.pipeline("text-classification", str(run), batch_size=6)(texts)
    assert [each["score"] for each in found] == pytest.approx(rewards, abs=1e-5)

    settings = trl.GRPOConfig(tmp_path / "grpo", use_cpu=True, bf16=False, report_to=[])
    records = [{"prompt": prompt} for prompt in prompts]
    trainer = trl.GRPOTrainer(
        policy, str(run), settings, train_dataset=datasets.Dataset.from_list(records)
    )
    given = trainer._calculate_rewards(records, prompts, replies, [[2]] * len(records))
    assert given[:, 0].tolist() == pytest.approx(rewards, abs=1e-5)


def test_a_trained_head_is_kept_by_a_run_that_goes_on_from_it(tmp_path):
    language_model = base(tmp_path, "roberta")
    whole = classifiers.train(language_model, tmp_path / "whole")
    adapter = classifiers.train(language_model, tmp_path / "adapter", "--use_lora")
    starts = [(whole, []), (whole, ["--use_lora"]), (whole / "checkpoint-2", []), (adapter, [])]
    starts += [(adapter / "checkpoint-2", []), (adapter, ["--use_lora", "false"])]
    never_bad = [record for record in classifiers.LABELLED if record["label"] != "bad"]
    for number, (start, flags) in enumerate(starts):
        run = tmp_path / f"again-{number}"
        classifiers.train(start, run, "--learning_rate", 1e-12, *flags, records=never_bad)
        assert labels_of(run) == CLASSES
        assert tiny.error(our_logits(run), our_logits(start)) < 1e-5


def test_a_head_starts_on_a_language_models_checkpoint(chats, model_dir, tmp_path):
    jobs.run(*chats, "--model", model_dir, "--max_steps", 1, "--output_dir", tmp_path / "chat")
    model = load(tmp_path / "chat" / "checkpoint-1")
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "chat")
    assert torch.equal(model.model.norm.weight, trained.model.norm.weight)
    assert model.score.weight.std().item() == pytest.approx(0.02, rel=0.3)


def test_a_model_from_scratch_has_new_labels(tmp_path):
    trained = classifiers.save(tmp_path / "trained", classifiers.model("bert", num_labels=5))
    run = classifiers.train(trained, tmp_path / "run", "--from_scratch")
    assert labels_of(run) == CLASSES
    assert tiny.error(padded_logits(run), our_logits(run)) < 1e-5


def test_two_processes_start_and_train_the_same_head(tmp_path):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    encoder = base(tmp_path, "bert", **no_dropout)
    decoder = base(tmp_path / "causal", "llama")
    cases = {
        "full": (encoder, classifiers.LABELLED, []),
        "lora": (encoder, classifiers.LABELLED, ["--use_lora"]),
        # Three pairs leave one process with a filler.
        "stock": (decoder, PAIRS, ["--attention", "stock"]),
    }
    launched = {}
    for name, (model, records, flags) in cases.items():
        classifiers.train(model, tmp_path / f"{name}-1", *flags, "--optim", "sgd", records=records)
        common = classifiers.flags(model, tmp_path / f"{name}-2", records)
        sharded = [*common, *flags, "--optim", "sgd", "--sharding", "full"]
        launched[name] = {"script": "train_classifier", "flags": sharded}
    assert jobs.launch(tmp_path, launched, 2) == dict.fromkeys(cases)
    for name in cases:
        alone, together = (our_logits(tmp_path / f"{name}-{count}") for count in (1, 2))
        assert tiny.error(together, alone) < 1e-5


# ---------------------------------------------------------------- which weights learn


def test_a_frozen_model_trains_only_its_head(tmp_path):
    model = load(base(tmp_path, "bert"), tuning=TuningSpec(freeze_model=True))
    trained = {name.rpartition(".")[0] for name, w in model.named_parameters() if w.requires_grad}
    assert trained == {"classifier", "bert.pooler.dense"}


def test_the_head_stays_out_of_4_bits(tmp_path):
    pytest.importorskip("bitsandbytes")
    encoder = base(tmp_path, "bert", hidden_size=64, intermediate_size=64)
    model = load(encoder, tuning=TuningSpec(use_lora=True), load_in_4bit=True)
    assert quantization.marked(model)
    assert not any(map(quantization.is_marked, families.head_weights(model)))

    run = classifiers.train(encoder, tmp_path / "run", "--use_lora", "--load_in_4bit")
    jobs.run("--model", run, "--merge_lora", "--output_dir", tmp_path / "merged", script="export")
    assert tiny.error(padded_logits(tmp_path / "merged"), our_logits(run)) < 1e-4


# ---------------------------------------------------------------- others' classifiers


@pytest.mark.parametrize("kind", ["bert", "gpt2", "deberta-v2"])
def test_a_classifier_without_a_problem_type_scores_as_stock_code_does(kind, tmp_path):
    changes = {"pad_token_id": None} if kind == "gpt2" else {}
    stock = classifiers.model(kind, num_labels=1, **changes)
    folder = classifiers.save(tmp_path, stock)
    expected = classifiers.stock_logits(stock, rows_of(TEXTS))
    assert labels_of(folder) == Labels("regression")
    assert bool(opened(folder).why_not_packed) == (kind == "deberta-v2")
    assert tiny.error(our_logits(folder), expected) < 1e-5

    half = our_logits(folder, dtype=torch.bfloat16)
    assert 1e-5 < tiny.error(half, expected) < 0.1
    assert not torch.equal(half, half.bfloat16().float())


def peft_adapter(folder, kind, **settings):
    peft = pytest.importorskip("peft")
    model = AutoModelForSequenceClassification.from_pretrained(base(folder, kind), num_labels=3)
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).eval()


def test_another_trainers_adapter_shows_its_outputs_in_its_weights(tmp_path):
    stock = peft_adapter(tmp_path, "roberta", task_type="SEQ_CLS")
    folder = classifiers.save(tmp_path / "adapter", stock)
    assert labels_of(folder).names == ("LABEL_0", "LABEL_1", "LABEL_2")
    assert tiny.error(our_logits(folder), classifiers.stock_logits(stock, rows_of(TEXTS))) < 1e-5


# ---------------------------------------------------------------- refusals


def test_a_head_that_would_be_random_is_refused(tmp_path):
    with pytest.raises(UserError, match="no trained head"):
        opened(base(tmp_path, "llama"))
    with pytest.raises(UserError, match="no trained head"):
        classifiers.train(base(tmp_path, "llama"), tmp_path / "run", "--eval_only")

    headless = classifiers.save(tmp_path / "headless", classifiers.model("llama"))
    remove_weight(headless, "score.weight")
    with pytest.raises(UserError, match=r"lack score\.weight"):
        opened(headless)

    taskless = classifiers.save(tmp_path / "taskless", peft_adapter(tmp_path / "a", "llama"))
    with pytest.raises(UserError, match="no trained head"):
        opened(taskless)
    with pytest.raises(UserError, match="not SEQ_CLS"):
        load(taskless)

    # peft does not save the pooler that this base lacks.
    adapter = peft_adapter(tmp_path / "b", "bert", task_type="SEQ_CLS")
    with pytest.raises(UserError, match=r"lack bert\.pooler"):
        opened(classifiers.save(tmp_path / "no-pooler", adapter))


def test_a_body_that_lacks_weights_is_refused(tmp_path):
    folder = base(tmp_path, "llama")
    remove_weight(folder, "model.norm.weight")
    with pytest.raises(UserError, match=r"lack model\.norm.weight"):
        load(folder)


def test_a_model_that_takes_no_classifiers_head_is_refused(tmp_path):
    with pytest.raises(UserError, match="no classifier of the type mamba"):
        AutoConfig.for_model("mamba").save_pretrained(tmp_path / "mamba")
        load(tmp_path / "mamba")
    tagger = classifiers.model("bert", transformers.AutoModelForTokenClassification)
    with pytest.raises(UserError, match="BertForTokenClassification"):
        load(classifiers.save(tmp_path / "tagger", tagger))
    several = classifiers.model("bert", num_labels=3, problem_type="regression")
    with pytest.raises(UserError, match="3 numbers"):
        labels_of(classifiers.save(tmp_path / "several", several))


def test_a_language_models_script_points_to_the_classifiers(chats, tmp_path):
    run = classifiers.train(base(tmp_path, "llama"), tmp_path / "run", "--use_lora")
    for model in (run, run / "checkpoint-2"):
        with pytest.raises(UserError, match=r"train_classifier\.py"):
            jobs.run(*chats, "--model", model, "--dry_run")


# ---------------------------------------------------------------- the pad token


def settled(config, tokenizer, template=None, for_adapter=False):
    pad_token.settle(config, tokenizer, template, for_adapter)
    assert config.pad_token_id == tokenizer.pad_token_id
    return tokenizer.pad_token


@pytest.mark.parametrize("pad", [None, "</s>", "<|im_end|>"])
def test_the_pad_token_is_none_that_examples_have(pad, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = pad
    tokenizer.padding_side = "left"
    config = tiny.config(pad_token_id=tokenizer.pad_token_id)
    chosen = settled(config, tokenizer)
    assert chosen not in (None, "</s>", "<|im_start|>", "<|im_end|>")
    tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert (saved.pad_token, saved.padding_side) == (chosen, "right")


def test_the_pad_token_stays_where_scores_depend_on_it():
    trained = tiny.config(pad_token_id=2, architectures=["LlamaForSequenceClassification"])
    assert settled(trained, tiny.tokenizer()) == "</s>"
    assert settled(tiny.config("roberta", pad_token_id=2), tiny.tokenizer()) == "</s>"
    assert settled(tiny.config(pad_token_id=2), tiny.tokenizer(), for_adapter=True) == "</s>"
    ends_in_eos = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    assert settled(tiny.config(pad_token_id=2), tiny.tokenizer(), ends_in_eos, True) == "<pad>"


def test_a_pad_token_that_must_end_examples_gets_a_note(capsys):
    from tokenizers import Tokenizer, models

    backend = Tokenizer(models.BPE({"a": 0, "</s>": 1}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert settled(tiny.config(pad_token_id=None), tokenizer) == "</s>"
    assert not capsys.readouterr().err
    ends_in_eos = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    assert settled(tiny.config(pad_token_id=None), tokenizer, ends_in_eos) == "</s>"
    assert "reads the token before it" in capsys.readouterr().err
