"""The rows of `make gpu` that sample, serve and label. Each compares with stock transformers.

Rounding can change a draw, and all the text after it. So no row compares texts. Stock code is given
the tokens that were sampled, and must find the same log-probabilities for them.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import games
import jobs
import numpy as np
import tiny
import torch
import transformers
import vision_models

from packtrain.data import images
from packtrain.data.labelled_texts import Encoded
from packtrain.inference.classifying import TrainedHead
from packtrain.inference.sampler.engine import Engine
from packtrain.inference.sampling import Reply, Request

Sizes = Mapping[str, object]

# Of the mean difference. bf16 gives about a hundredth, and a wrong context several tenths.
TOLERANCE = 0.05
REPLY_TOKENS = 24  # the sampler replays a graph only after 16
# Kept keys are reused in whole pages, so a prompt must fill one.
SYSTEM_PROMPT = " ".join(map(str, range(100)))
EPISODES = ["--system_prompt", SYSTEM_PROMPT, "--max_turn_length", REPLY_TOKENS]
QUESTIONS = [f"Part {number}{'?' * number}" for number in range(1, 7)]  # of unequal lengths


class Call(NamedTuple):
    """A request to the engine, with its reply."""

    request: Request
    reply: Reply


# ---------------------------------------------------------------- models and data


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _save_model(folder: Path, auto: type, sizes: Sizes, **changes: object) -> Path:
    """A random model on the byte tokenizer. With the usual small weights, context hardly shows."""
    tokenizer = tiny.tokenizer()
    settings = {**sizes, **changes, "vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    settings |= {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(**settings)
    config.initializer_range = config.hidden_size**-0.5
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _save_policy(folder: Path, sizes: Sizes) -> Path:
    return _save_model(folder / "model", transformers.AutoModelForCausalLM, sizes)


def _save_classifier(folder: Path, sizes: Sizes, outputs: int) -> Path:
    auto = transformers.AutoModelForSequenceClassification
    return _save_model(folder / "classifier", auto, sizes, num_labels=outputs)


def _stock(auto: type, folder: Path) -> transformers.PreTrainedModel:
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.to(_device()).eval()


def _data_flags(folder: Path, records: Sequence[Mapping[str, str]]) -> list[object]:
    """Write the records, and return the flags that read them."""
    (folder / "data.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in records))
    return ["--data", folder / "data.jsonl", "--cache_dir", folder / "cache"]


def _question_flags(folder: Path) -> list[object]:
    return _data_flags(folder, [{"prompt": question} for question in QUESTIONS])


def _game_flags(folder: Path) -> list[object]:
    """The flags for episodes of two or three turns, which their environment rewards."""
    (folder / "game.py").write_text(games.GAME)
    environment = ["--environment_factory", f"{folder / 'game.py'}:Game"]
    return [*_question_flags(folder), *environment, *EPISODES]


def _image_flags(folder: Path, kind: str) -> list[object]:
    """The flags for a vision-language model, and two questions on each of a few images."""
    shutil.copytree(vision_models.folder(kind), folder / "model")
    records = []
    for number, question in enumerate(QUESTIONS):
        vision_models.picture(number // 2).save(folder / f"{number // 2}.png")
        records.append({"image": f"{number // 2}.png", "question": question})
    return ["--model", folder / "model", *_data_flags(folder, records)]


def _lines(path: Path) -> list[dict]:
    with path.open() as file:
        return [json.loads(line) for line in file]


# ---------------------------------------------------------------- comparing


@contextlib.contextmanager
def _recording() -> Iterator[list[Call]]:
    """Yield a list, which after the block has every request that an engine answered in it."""
    submitted: list[tuple[Request, Future[Reply]]] = []
    submit = Engine.submit

    def keeping(engine: Engine, request: Request) -> Future[Reply]:
        future = submit(engine, request)
        submitted.append((request, future))
        return future

    calls: list[Call] = []
    with mock.patch.object(Engine, "submit", keeping):
        yield calls
    for request, future in submitted:
        # An engine's own trials and its warm-up have short, made-up prompts.
        is_ours = len(request.prompt) > len(QUESTIONS[0]) and request.budget == REPLY_TOKENS
        if is_ours and not future.cancelled():
            calls.append(Call(request, future.result(timeout=0)))


def _agreement(what: str, ours: Sequence[float], stock: Sequence[float]) -> str:
    """Say how far apart the two lists are, and fail if it is more than rounding."""
    assert len(ours) == len(stock) > 0, f"{len(ours)} {what}, and {len(stock)} from stock code"
    error = np.abs(np.subtract(ours, stock)).mean()
    result = f"{len(ours):,} {what} within {error:.1e} of stock code's"
    assert error < TOLERANCE, result
    return result


@torch.no_grad()
def _stock_log_probs(
    model: transformers.PreTrainedModel, inputs: Mapping[str, torch.Tensor], reply: list[int]
) -> list[float]:
    """The log-probabilities of the reply's tokens, with which `inputs` ends."""
    on_device = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    logits = model(**on_device, use_cache=False).logits[0, -len(reply) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply].tolist()


def _compare_replies(calls: list[Call], folder: Path) -> str:
    """Compare the turns of conversations, whose later turns must have reused their keys."""
    assert any(reply.reused for _, reply in calls), "no request reused kept keys"
    model = _stock(transformers.AutoModelForCausalLM, folder)
    ours, stock = [], []
    for request, reply in calls:
        inputs = {"input_ids": torch.tensor([[*request.prompt, *reply.ids]])}
        stock += _stock_log_probs(model, inputs, reply.ids)
        ours += reply.log_probs
    return _agreement("log-probabilities", ours, stock)


def _compare_replies_to_images(calls: list[Call], folder: Path, kind: str) -> str:
    """Compare with the model's own processor, so that the images' positions are stock code's.

    The engine never draws an image's token, which alone makes a difference of about 0.005.
    """
    _, processor = vision_models.build(kind)
    tokenizer = processor.tokenizer
    model = _stock(transformers.AutoModelForImageTextToText, folder / "model")
    ours, stock = [], []
    for request, reply in calls:
        # Stock code could take a token that opens an image for one more image.
        if not set(reply.ids).isdisjoint(_image_tokens(tokenizer)):
            continue
        asked = tokenizer.decode([token for token in request.prompt if token < images.FIRST_ID])
        number = next(i for i, question in enumerate(QUESTIONS) if question in asked)
        parts = [{"type": "image"}, {"type": "text", "text": QUESTIONS[number]}]
        messages = [{"role": "user", "content": parts}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        picture = vision_models.picture(number // 2)
        prompt = processor(
            text=[text], images=[[picture]], add_special_tokens=False, return_tensors="pt"
        )
        stock += _stock_log_probs(model, _followed_by(prompt, reply.ids), reply.ids)
        ours += reply.log_probs
    return _agreement("log-probabilities", ours, stock)


def _image_tokens(tokenizer: transformers.PreTrainedTokenizerBase) -> range:
    """The ids that vision_models.py adds to the byte tokenizer."""
    return range(tiny.VOCAB, len(tokenizer))


def _followed_by(prompt: Mapping[str, torch.Tensor], reply: list[int]) -> dict[str, torch.Tensor]:
    """A processor's output for a prompt, with a reply's tokens added as text."""
    inputs = {name: tensor for name, tensor in prompt.items() if name != "attention_mask"}
    inputs["input_ids"] = torch.cat([prompt["input_ids"], torch.tensor([reply])], dim=1)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(reply)))
    return inputs


def _reinforce(folder: Path, *flags: object) -> list[Call]:
    """Run two steps of GRPO, and check that training finds the sampler's probabilities."""
    # At this rate the weights stay within rounding of the saved ones, which stock code reads.
    steps = ["--max_steps", 2, "--learning_rate", 1e-7, "--output_dir", folder / "run"]
    groups = ["--global_batch_size", 2, "--num_generations", 4]
    with _recording() as calls:
        jobs.run(*flags, *steps, *groups, script="train_grpo")
    lines = jobs.records(folder / "run")
    assert any(line["grad_norm"] > 0 for line in lines), "no step had a gradient"
    mismatch = max(line["sampler_mismatch"] for line in lines)
    assert mismatch < TOLERANCE, (
        f"training's log-probabilities are {mismatch:.2g} from the sampler's"
    )
    return calls


def _generate(folder: Path, *flags: object) -> list[Call]:
    """Have generate.py write two samples of each question."""
    samples = ["--num_return_sequences", 2, "--output_file", folder / "out.jsonl"]
    with _recording() as calls:
        jobs.run(*flags, *samples, script="generate")
    assert len(_lines(folder / "out.jsonl")) == 2 * len(QUESTIONS)
    return calls


# ---------------------------------------------------------------- the rows


def served(folder: Path, sizes: Sizes) -> str:
    """Several clients chat for two turns at once, each at its own pace."""
    import serving  # it needs the openai client, and without that only this row fails

    def converse(question: str) -> None:
        messages = [{"role": "system", "content": SYSTEM_PROMPT}]
        for turn in (question, "Go on."):
            messages.append({"role": "user", "content": turn})
            answer = server.chat(messages, max_tokens=REPLY_TOKENS, temperature=1, seed=len(turn))
            messages.append({"role": "assistant", "content": answer.choices[0].message.content})

    model = _save_policy(folder, sizes)
    with (
        _recording() as calls,
        serving.real("--model", model, "--batch_size", 4) as server,
        ThreadPoolExecutor(len(QUESTIONS)) as clients,
    ):
        list(clients.map(converse, QUESTIONS))
    assert len(calls) == 2 * len(QUESTIONS)
    return _compare_replies(calls, model)


def generated_episodes(folder: Path, sizes: Sizes) -> str:
    model = _save_policy(folder, sizes)
    calls = _generate(folder, "--model", model, *_game_flags(folder))
    assert len(calls) > 2 * len(QUESTIONS), "no episode had a second turn"
    return _compare_replies(calls, model)


def reinforced_episodes(folder: Path, sizes: Sizes) -> str:
    model = _save_policy(folder, sizes)
    calls = _reinforce(folder, "--model", model, *_game_flags(folder))
    return _compare_replies(calls, model)


def generated_after_images(folder: Path, kind: str) -> str:
    calls = _generate(folder, *_image_flags(folder, kind), "--max_new_tokens", REPLY_TOKENS)
    return _compare_replies_to_images(calls, folder, kind)


def reinforced_after_images(folder: Path, kind: str) -> str:
    (folder / "total.py").write_text(
        "def total(completion_ids, **_):\n    return [sum(ids) for ids in completion_ids]"
    )
    flags = ["--reward_funcs", f"{folder / 'total.py'}:total"]
    flags += [*_image_flags(folder, kind), "--max_completion_length", REPLY_TOKENS]
    return _compare_replies_to_images(_reinforce(folder, *flags), folder, kind)


@torch.no_grad()
def labelled(folder: Path, sizes: Sizes) -> str:
    """generate.py labels packed texts, and stock code each text alone."""
    classifier = _save_classifier(folder, sizes, outputs=3)
    texts = [f"{SYSTEM_PROMPT[: 20 * number]} {number}" for number in range(12)]
    flags = _data_flags(folder, [{"text": text} for text in texts])
    jobs.run(
        "--model", classifier, *flags, "--output_file", folder / "out.jsonl", script="generate"
    )

    model = _stock(transformers.AutoModelForSequenceClassification, classifier)
    tokenizer = tiny.tokenizer()
    ours, stock = [], []
    for text, line in zip(texts, _lines(folder / "out.jsonl"), strict=True):
        input_ids = torch.tensor([tokenizer.encode(text)], device=model.device)
        stock += model(input_ids).logits[0].log_softmax(-1).tolist()
        ours += [np.log(line["predicted_scores"][name]) for name in model.config.id2label.values()]
    return _agreement("log-probabilities of labels", ours, stock)


def rewarded_by_a_model(folder: Path, sizes: Sizes) -> str:
    """GRPO's reward model scores packed groups beside the policy, and stock code each one alone."""
    judge = _save_classifier(folder, sizes, outputs=1)
    texts: list[list[int]] = []
    ours: list[float] = []
    logits_of = TrainedHead.logits

    def keeping(head: TrainedHead, examples: Sequence[Encoded]) -> np.ndarray:
        logits = logits_of(head, examples)
        texts.extend(example.ids.tolist() for example in examples)
        ours.extend(logits[:, 0].tolist())
        return logits

    flags = ["--model", _save_policy(folder, sizes), *_question_flags(folder)]
    flags += ["--reward_funcs", judge, "--max_completion_length", REPLY_TOKENS]
    with mock.patch.object(TrainedHead, "logits", keeping):
        _reinforce(folder, *flags)

    model = _stock(transformers.AutoModelForSequenceClassification, judge)
    with torch.no_grad():
        stock = [model(torch.tensor([ids], device=model.device)).logits.item() for ids in texts]
    return _agreement("rewards", ours, stock)
