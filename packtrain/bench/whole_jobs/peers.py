"""The same jobs with transformers, TRL and peft, at the best settings that were found for them.

python -m packtrain.bench.whole_jobs.peers FUNCTION '{"its": "keywords"}'

Each function imports only what it needs, and nothing of packtrain, as its start-up is timed too.
"""

import contextlib
import importlib
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import datasets
    import torch
    import transformers

_OUTPUT = "out"
_RECORDS_WORTH_WORKERS = 10_000


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _inference_dtype() -> str:
    """That of packtrain's --precision auto."""
    return "bfloat16" if _has_gpu() else "float32"


def _import_bitsandbytes_offline() -> None:
    """peft imports it if it is installed, and it would then ask the Hub for a kernel to run."""
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    with contextlib.suppress(ImportError):
        importlib.import_module("bitsandbytes")
    del sys.modules["kernels"]
    if kernels:
        sys.modules["kernels"] = kernels


def _read(path: str) -> "datasets.Dataset":
    import datasets

    if os.path.isdir(path):
        return datasets.load_from_disk(path)
    suffix = Path(path).suffixes[0]
    builder = {".jsonl": "json", ".txt": "text"}.get(suffix, suffix.removeprefix("."))
    return datasets.load_dataset(builder, data_files=path, split="train")


def read_lines(path: str) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def _write_lines(records: list) -> None:
    Path("out.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


# ---------------------------------------------------------------- training


def _settings(step_size: int, cpu_batch_size: int = 1) -> dict[str, object]:
    """For one epoch. On a CPU, padding costs more than larger batches gain."""
    batch_size = step_size if _has_gpu() else min(cpu_batch_size, step_size)
    return {
        "output_dir": _OUTPUT,
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": batch_size,
        "gradient_accumulation_steps": step_size // batch_size,
        "gradient_checkpointing": False,
        "bf16": _has_gpu(),
        "use_cpu": not _has_gpu(),
        "logging_steps": 1,
        "disable_tqdm": True,  # so that each step's line is printed
        "report_to": "none",
    }


def _causal_model(name: str, **changes: object) -> "transformers.PreTrainedModel":
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", use_safetensors=True, **changes
    )


def _train(trainer: "transformers.Trainer", resumes: bool = False) -> None:
    """Leave a checkpoint to go on from, and the model, as packtrain does."""
    trainer.train(resume_from_checkpoint=resumes)
    trainer.save_model()


def sft(model: str, data: str, step_size: int, lora: bool = False, **more: object) -> None:
    import peft
    from trl import SFTConfig, SFTTrainer

    adapter = None
    if lora:
        _import_bitsandbytes_offline()
        adapter = peft.LoraConfig(r=16, target_modules="all-linear")
    config = SFTConfig(**_settings(step_size) | more)
    resumes = any(Path(_OUTPUT).glob("checkpoint-*"))
    trainer = SFTTrainer(
        _causal_model(model), config, train_dataset=_read(data), peft_config=adapter
    )
    _train(trainer, resumes)


def sft_in_python(model: str, data: str, step_size: int) -> None:
    import datasets
    from trl import SFTConfig, SFTTrainer

    records = datasets.Dataset.from_list(read_lines(data))
    print("ready")
    config = SFTConfig(**_settings(step_size))
    _train(SFTTrainer(_causal_model(model), config, train_dataset=records))


def evaluate(model: str, data: str) -> None:
    from trl import SFTConfig, SFTTrainer

    records = _read(data)
    config = SFTConfig(**_settings(step_size=8))
    trainer = SFTTrainer(
        _causal_model(model), config, train_dataset=records.take(1), eval_dataset=records
    )
    print(trainer.evaluate())


def _processor(model: str, side: int) -> "transformers.ProcessorMixin":
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(
        model, size={"longest_edge": side}, do_image_splitting=False
    )


def sft_on_images(model: str, data: str, step_size: int, side: int) -> None:
    import peft
    from transformers import AutoModelForImageTextToText
    from trl import SFTConfig, SFTTrainer

    _import_bitsandbytes_offline()
    net = AutoModelForImageTextToText.from_pretrained(model, dtype="float32", use_safetensors=True)
    trainer = SFTTrainer(
        net,
        SFTConfig(**_settings(step_size, cpu_batch_size=2), max_length=None),
        train_dataset=_read(data),
        processing_class=_processor(model, side),
        peft_config=peft.LoraConfig(r=16, target_modules=r".*text_model.*_proj"),
    )
    _train(trainer)


def dpo(model: str, data: str, step_size: int) -> None:
    from trl import DPOConfig, DPOTrainer

    config = DPOConfig(**_settings(step_size), precompute_ref_log_probs=True)
    _train(DPOTrainer(_causal_model(model), args=config, train_dataset=_read(data)))


def reward(completion_ids: list[list[int]], **_: object) -> list[int]:
    """As good as random, so that no group's rewards are equal, and none can be skipped."""
    return [sum(ids) % 97 for ids in completion_ids]


def grpo(model: str, data: str, tokens: int) -> None:
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(**_settings(8, cpu_batch_size=8), max_completion_length=tokens)
    _train(GRPOTrainer(_causal_model(model), reward, config, train_dataset=_read(data)))


def distill(model: str, data: str, step_size: int, layers: int) -> None:
    from transformers import AutoTokenizer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    trainer = GKDTrainer(
        _causal_model(model, num_hidden_layers=layers),
        _causal_model(model),
        GKDConfig(**_settings(step_size), lmbda=0.0, beta=0.0, temperature=1.0),
        train_dataset=_read(data),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    _train(trainer)


def reward_model(model: str, data: str, step_size: int) -> None:
    from trl import RewardConfig, RewardTrainer

    loading = {"dtype": "float32", "use_safetensors": True}
    config = RewardConfig(**_settings(step_size), model_init_kwargs=loading)
    _train(RewardTrainer(model, config, train_dataset=_read(data)))


def encoder(model: str, data: str, step_size: int, task: str) -> None:
    """Train with transformers' Trainer. The task is classes, masked or simplex."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    records = _read(data).map(
        lambda texts: tokenizer(texts, truncation=True),
        input_columns="text",
        remove_columns="text",
        batched=True,
    )
    auto_class = transformers.AutoModelForSequenceClassification
    collator = None
    if task != "classes":
        auto_class = transformers.AutoModelForMaskedLM
        share = 0.5 if task == "masked" else 1.0  # the mean share of a text that is noised
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=share)
    net = auto_class.from_pretrained(model, dtype="float32", use_safetensors=True)
    if task == "simplex":
        net.get_input_embeddings().register_forward_hook(_embed_noisy_simplex)
    config = transformers.TrainingArguments(**_settings(step_size, cpu_batch_size=2))
    _train(transformers.Trainer(net, config, collator, records, processing_class=tokenizer))


def _embed_noisy_simplex(
    embeddings: "torch.nn.Embedding", inputs: tuple["torch.Tensor"], _: "torch.Tensor"
) -> "torch.Tensor":
    """The arithmetic that simplex diffusion adds: noise over the vocabulary, and its embedding."""
    import torch

    ids = inputs[0][..., None]  # (B, L, 1)
    logits = torch.randn(*inputs[0].shape, embeddings.num_embeddings, device=ids.device)
    logits.scatter_add_(2, ids, torch.ones_like(ids, dtype=logits.dtype))
    return logits.softmax(-1) @ embeddings.weight


# ---------------------------------------------------------------- generating


def _pipeline(task: str, model: str, **more: object) -> "transformers.Pipeline":
    from transformers import pipeline

    safe = {"use_safetensors": True}
    return pipeline(task, model, dtype=_inference_dtype(), model_kwargs=safe, **more)


def _stream(writer: "transformers.Pipeline", messages: list[dict], tokens: int) -> dict:
    """Print the greedy reply as it comes, and return its message."""
    from transformers import TextStreamer

    streamer = TextStreamer(writer.tokenizer, skip_prompt=True)
    [result] = writer(messages, max_new_tokens=tokens, do_sample=False, streamer=streamer)
    return result["generated_text"][-1]


def chat(model: str, tokens: int) -> None:
    """Answer each line of the input."""
    writer = _pipeline("text-generation", model)
    messages = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        messages.append(_stream(writer, messages, tokens))


def answer_in_python(model: str, data: str, tokens: int) -> None:
    writer = _pipeline("text-generation", model)
    writer([{"role": "user", "content": "Warm up."}], max_new_tokens=tokens, do_sample=False)
    print("ready")
    for record in read_lines(data):
        print(writer(record["prompt"], max_new_tokens=tokens, do_sample=False))


def answer_file(model: str, data: str, tokens: int) -> None:
    writer = _pipeline("text-generation", model)
    writer.tokenizer.padding_side = "left"
    prompts = [record["prompt"] for record in read_lines(data)]
    prompts.sort(key=lambda prompt: len(prompt[0]["content"]))  # for the least padding
    _write_lines(writer(prompts, max_new_tokens=tokens, do_sample=False, batch_size=40))


def answer_on_images(model: str, data: str, tokens: int, side: int) -> None:
    from transformers import AutoModelForImageTextToText

    processor = _processor(model, side)
    net = AutoModelForImageTextToText.from_pretrained(
        model, dtype=_inference_dtype(), use_safetensors=True, device_map="auto"
    )
    chats = []
    for record in read_lines(data):
        image = {"type": "image", "path": record["images"][0]}
        text = {"type": "text", "text": record["prompt"][0]["content"]}
        chats.append([{"role": "user", "content": [image, text]}])
    batch = processor.apply_chat_template(
        chats,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, "padding_side": "left"},
    )
    ids = net.generate(**batch.to(net.device), max_new_tokens=tokens, do_sample=False)
    _write_lines(processor.batch_decode(ids))


def label(model: str, data: str) -> None:
    labeller = _pipeline("text-classification", model)
    texts = sorted((record["text"] for record in read_lines(data)), key=len)
    _write_lines(labeller(texts, batch_size=16, truncation=True))


def score(data: str) -> None:
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer

    records = read_lines(data)
    completions = [record["completion"] for record in records]
    references = [record["references"][0] for record in records]
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True)
    _write_lines(list(map(scorer.score, references, completions)))
    print(sacrebleu.corpus_bleu(completions, [references]))


# ---------------------------------------------------------------- files


def merge(adapter: str) -> None:
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    _import_bitsandbytes_offline()
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32")
    model.merge_and_unload().save_pretrained(_OUTPUT)
    AutoTokenizer.from_pretrained(adapter).save_pretrained(_OUTPUT)


def pack(model: str, data: str, row_length: int, template: str | None = None) -> None:
    """An SFTTrainer tokenizes and packs as it is built. Its model is tiny, to cost nothing."""
    import transformers
    from trl import SFTConfig, SFTTrainer

    records = _read(data)
    if "question" in records.column_names:
        records = records.map(_as_chat, remove_columns=records.column_names)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if template:
        tokenizer.chat_template = Path(template).read_text()
    sizes = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1)
    workers = os.cpu_count() if len(records) >= _RECORDS_WORTH_WORKERS else None
    config = SFTConfig(
        **_settings(step_size=1), packing=True, max_length=row_length, dataset_num_proc=workers
    )
    tiny = transformers.GPT2LMHeadModel(sizes)
    trainer = SFTTrainer(tiny, config, train_dataset=records, processing_class=tokenizer)
    trainer.train_dataset.save_to_disk("packed")


def _as_chat(row: dict[str, str]) -> dict[str, object]:
    question = {"role": "user", "content": row["question"]}
    answer = {"role": "assistant", "content": row["answer"]}
    return {"messages": [question, answer]}


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    print("done")
