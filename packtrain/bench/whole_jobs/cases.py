"""The rows of the table. Each is a function from a size to packtrain's job and its peer's."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from packtrain import console
from packtrain.bench import bench_serve, harness
from packtrain.bench.whole_jobs import peers
from packtrain.bench.whole_jobs.inputs import IMAGE_SIDE, Inputs, Record
from packtrain.bench.whole_jobs.stopwatch import Job, Program, Requests

Jobs = tuple[Job, Job]

_OUR_STEP = r"^step \d+/"
_THEIR_STEP = r"'loss':"
_ANY_TEXT = r"\S"

# Eight of these examples have about a thousand tokens, so both sides take as many steps.
_EXAMPLES_IN_A_STEP = 8
_ROWS_OF_A_STEP = {"max_seq_length": 512, "global_batch_size": 2}
_PAIRS_IN_A_STEP = 4
_REPLY_TOKENS = 32


def _script(name: str, **flags: object) -> Program:
    first = _OUR_STEP if name.startswith("train") and not flags.get("eval_only") else None
    return Program(["packtrain", name, *harness.as_flags(flags)], first)


def _trainer(name: str, **flags: object) -> Program:
    return _script(name, output_dir="out", **flags)


def _function(module: str, name: str, first: str | None, **keywords: object) -> Program:
    return Program([f"packtrain.bench.whole_jobs.{module}", name, json.dumps(keywords)], first)


_peer = partial(_function, "peers")
_ours_in_python = partial(_function, "in_python")

# ---------------------------------------------------------------- training


def _fine_tune(inputs: Inputs, records: list[Record], lora: bool = False) -> Jobs:
    shared = {"model": inputs.model, "data": inputs.file(records)}
    ours = _trainer("train", use_lora=lora, **shared, **_ROWS_OF_A_STEP)
    return ours, _peer("sft", _THEIR_STEP, step_size=_EXAMPLES_IN_A_STEP, lora=lora, **shared)


def _chats(inputs: Inputs, size: int) -> Jobs:
    return _fine_tune(inputs, inputs.chats(size))


def _lora(inputs: Inputs, size: int) -> Jobs:
    return _fine_tune(inputs, inputs.chats(size), lora=True)


def _text(inputs: Inputs, size: int) -> Jobs:
    return _fine_tune(inputs, inputs.documents(size))


def _images(inputs: Inputs, size: int) -> Jobs:
    shared = {"model": inputs.vision_model, "data": inputs.file(inputs.image_questions(size))}
    step = {"max_seq_length": 320, "global_batch_size": 1}  # about four questions
    ours = _trainer("train", use_lora=True, max_pixels=IMAGE_SIDE**2, **step, **shared)
    return ours, _peer("sft_on_images", _THEIR_STEP, step_size=4, side=IMAGE_SIDE, **shared)


def _evaluation(inputs: Inputs, size: int) -> Jobs:
    data = inputs.file(inputs.chats(size))
    ours = _script("train", model=inputs.model, validation_file=data, eval_only=True)
    return ours, _peer("evaluate", None, model=inputs.model, data=data)


def _resuming(inputs: Inputs, size: int) -> Jobs:
    """Go on from a checkpoint, and write one after each short step."""
    texts: list[Record] = [{"text": inputs.text(10)} for _ in range(16)]
    shared = {"model": inputs.model, "data": inputs.file(texts), "save_total_limit": 1}

    def up_to(steps: int) -> tuple[Program, Program]:
        saving = {"max_steps": steps, "save_steps": 1, **shared}
        ours = _trainer("train", max_seq_length=64, global_batch_size=1, **saving)
        return ours, _peer("sft", _THEIR_STEP, step_size=2, **saving)

    ours, theirs = up_to(1 + size)
    ours.after, theirs.after = up_to(1)
    return ours, theirs


def _dpo(inputs: Inputs, size: int) -> Jobs:
    shared = {"model": inputs.model, "data": inputs.file(inputs.pairs(size))}
    ours = _trainer("train_dpo", global_batch_size=_PAIRS_IN_A_STEP, **shared)
    return ours, _peer("dpo", _THEIR_STEP, step_size=_PAIRS_IN_A_STEP, **shared)


def _grpo(inputs: Inputs, size: int) -> Jobs:
    shared = {"model": inputs.model, "data": inputs.file(inputs.prompts(size))}
    reward = f"{peers.__file__}:reward"
    ours = _trainer(
        "train_grpo", reward_funcs=reward, max_completion_length=16, global_batch_size=1, **shared
    )
    return ours, _peer("grpo", _THEIR_STEP, tokens=16, **shared)


def _distillation(inputs: Inputs, size: int) -> Jobs:
    shared = {"model": inputs.model, "data": inputs.file(inputs.chats(size))}
    student = {"teacher": inputs.model, "config_overrides": "num_hidden_layers=2"}
    ours = _trainer("train_distill", **student, **shared, **_ROWS_OF_A_STEP)
    return ours, _peer("distill", _THEIR_STEP, step_size=_EXAMPLES_IN_A_STEP, layers=2, **shared)


def _classes(inputs: Inputs, size: int) -> Jobs:
    shared = {"model": inputs.encoder, "data": inputs.file(inputs.labelled(size))}
    ours = _trainer("train_classifier", global_batch_size=16, num_train_epochs=1, **shared)
    return ours, _peer("encoder", _THEIR_STEP, step_size=16, task="classes", **shared)


def _reward_model(inputs: Inputs, size: int) -> Jobs:
    shared = {"model": inputs.model, "data": inputs.file(inputs.pairs(size))}
    ours = _trainer("train_classifier", global_batch_size=_PAIRS_IN_A_STEP, **shared)
    return ours, _peer("reward_model", _THEIR_STEP, step_size=_PAIRS_IN_A_STEP, **shared)


def _diffusion(script: str, task: str, inputs: Inputs, size: int, **flags: object) -> Jobs:
    shared = {"model": inputs.encoder, "data": inputs.file(inputs.documents(size))}
    ours = _trainer(script, **shared, **flags, **_ROWS_OF_A_STEP)
    return ours, _peer("encoder", _THEIR_STEP, step_size=_EXAMPLES_IN_A_STEP, task=task, **shared)


# ---------------------------------------------------------------- generating


def _one_prompt(inputs: Inputs, size: int) -> Jobs:
    prompt = f"Write a long story that begins: {inputs.text(8)}"
    ours = _script("generate", model=inputs.model, prompt=prompt, max_new_tokens=size)
    theirs = _peer("chat", _ANY_TEXT, model=inputs.model, tokens=size)
    ours.first = _ANY_TEXT
    theirs.typed = prompt
    return ours, theirs


def _chat(inputs: Inputs, size: int) -> Jobs:
    ours = _script("generate", model=inputs.model, max_new_tokens=16)
    theirs = _peer("chat", _ANY_TEXT, model=inputs.model, tokens=16)
    ours.first = _ANY_TEXT
    ours.typed = theirs.typed = "".join(f"{inputs.question()['content']}\n" for _ in range(size))
    return ours, theirs


def _into_file(**flags: object) -> Program:
    return _script("generate", output_file="out.jsonl", **flags)


def _prompts(inputs: Inputs, size: int) -> Jobs:
    shared = {"model": inputs.model, "data": inputs.file(inputs.prompts(size))}
    ours = _into_file(max_new_tokens=_REPLY_TOKENS, **shared)
    return ours, _peer("answer_file", None, tokens=_REPLY_TOKENS, **shared)


def _image_prompts(inputs: Inputs, size: int) -> Jobs:
    shared = {"model": inputs.vision_model, "data": inputs.file(inputs.image_questions(size))}
    ours = _into_file(max_new_tokens=16, max_pixels=IMAGE_SIDE**2, **shared)
    return ours, _peer("answer_on_images", None, tokens=16, side=IMAGE_SIDE, **shared)


def _labelling(inputs: Inputs, size: int) -> Jobs:
    texts: list[Record] = [{"text": inputs.text(40)} for _ in range(size)]
    shared = {"model": inputs.classifier(), "data": inputs.file(texts)}
    return _into_file(**shared), _peer("label", None, **shared)


def _scoring(inputs: Inputs, size: int) -> Jobs:
    data = inputs.file(inputs.completions(size))
    return _into_file(data=data, metrics="rouge,bleu"), _peer("score", None, data=data)


# ---------------------------------------------------------------- files


def _merging(inputs: Inputs, size: int) -> Jobs:
    adapter = inputs.adapter(layers=size)
    ours = _script("export", model=adapter, merge_lora=True, output_dir="out")
    return ours, _peer("merge", None, adapter=adapter)


def _packing(container: str, inputs: Inputs, size: int) -> Jobs:
    flags = {}
    if container == "txt":
        records = inputs.documents(size)
        flags["line_by_line"] = True
    elif container == "csv":
        records = [{"question": inputs.text(20), "answer": inputs.text(40)} for _ in range(size)]
    else:
        records = inputs.chats(size)
    shared = {"model": inputs.model, "data": inputs.file(records, container)}
    ours = _script("pack_data", output_dir="out", max_seq_length=2048, **shared, **flags)
    return ours, _peer("pack", None, row_length=2048, **shared)


def _long_chats(inputs: Inputs, size: int) -> Jobs:
    """Qwen3's template rewrites past turns, so packtrain makes an example of each reply."""
    template = Path(console.require("trl", "bench").__path__[0], "chat_templates", "qwen3.jinja")
    data = inputs.file(inputs.chats(20, exchanges=size // 2))
    shared = {"model": inputs.model, "data": data, "template": str(template)}
    ours = _script("pack_data", output_dir="out", max_seq_length=2048, **shared)
    return ours, _peer("pack", None, row_length=2048, **shared)


# ---------------------------------------------------------------- Python, and the server


def _training_in_python(inputs: Inputs, size: int) -> Jobs:
    shared = {"model": inputs.model, "data": inputs.file(inputs.chats(size))}
    ours = _ours_in_python("fine_tune", _OUR_STEP, output_dir="out", **shared, **_ROWS_OF_A_STEP)
    return ours, _peer("sft_in_python", _THEIR_STEP, step_size=_EXAMPLES_IN_A_STEP, **shared)


def _calls_in_python(inputs: Inputs, size: int) -> Jobs:
    shared = {"model": inputs.model, "data": inputs.file(inputs.prompts(size))}
    ours = _ours_in_python("answer", None, tokens=_REPLY_TOKENS, **shared)
    return ours, _peer("answer_in_python", None, tokens=_REPLY_TOKENS, **shared)


def _serving(counts_start_up: bool, inputs: Inputs, size: int) -> Jobs:
    args = bench_serve.Args(model=inputs.model, clients=size)
    # For a lone client, transformers is faster without its continuous batching.
    theirs = bench_serve.transformers_server(args, harness.world_of("auto"), batching=size > 1)
    chats = [[inputs.question()] for _ in range(size)]
    asking = partial(Requests, chats=chats, tokens=64, counts_start_up=counts_start_up)
    return asking(bench_serve.our_server(args)), asking(theirs)


# ---------------------------------------------------------------- the table


@dataclass
class Case:
    name: str
    peer: str
    small: int  # the large size is ten times this
    unit: str  # of the size
    jobs: Callable[[Inputs, int], Jobs]


_CONTAINERS = ["jsonl", "jsonl.gz", "json", "csv", "txt", "parquet", "arrow"]
_MASKED = partial(_diffusion, "train_masked", "masked")
_SIMPLEX = partial(_diffusion, "train_diffusion", "simplex", log_generated_texts=False)

CASES = [
    Case("train.py, chats", "TRL", 8, "chats", _chats),
    Case("train.py, LoRA", "TRL", 8, "chats", _lora),
    Case("train.py, plain text", "TRL", 8, "texts", _text),
    Case("train.py, images", "TRL", 2, "questions", _images),
    Case("train.py, evaluation", "TRL", 16, "chats", _evaluation),
    Case("train.py, resuming and saving", "TRL", 1, "checkpoints", _resuming),
    Case("train_dpo.py", "TRL", 4, "pairs", _dpo),
    Case("train_grpo.py", "TRL", 1, "prompts", _grpo),
    Case("train_distill.py", "TRL", 8, "chats", _distillation),
    Case("train_classifier.py, classes", "Trainer", 16, "texts", _classes),
    Case("train_classifier.py, reward model", "TRL", 4, "pairs", _reward_model),
    Case("train_masked.py", "Trainer", 8, "texts", _MASKED),
    Case("train_diffusion.py", "Trainer", 8, "texts", _SIMPLEX),
    Case("generate.py, one prompt", "pipeline", 16, "tokens", _one_prompt),
    Case("generate.py, a chat", "pipeline", 1, "turns", _chat),
    Case("generate.py, a file", "pipeline", 16, "prompts", _prompts),
    Case("generate.py, images", "generate", 2, "questions", _image_prompts),
    Case("generate.py, labelling", "pipeline", 40, "texts", _labelling),
    Case("generate.py, scoring", "rouge-score, sacreBLEU", 500, "replies", _scoring),
    Case("export.py, merging", "peft", 6, "layers", _merging),
    *[
        Case(f"pack_data.py, {container}", "TRL", 3000, "records", partial(_packing, container))
        for container in _CONTAINERS
    ],
    Case("pack_data.py, Qwen3's template", "TRL", 100, "turns", _long_chats),
    Case("Python, train.main", "TRL", 4, "chats", _training_in_python),
    Case("Python, Generator", "pipeline", 1, "calls", _calls_in_python),
    Case("serve.py, from its start", "transformers serve", 1, "clients", partial(_serving, True)),
    Case("serve.py, running", "transformers serve", 1, "clients", partial(_serving, False)),
]
