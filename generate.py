"""Generate text with a causal or a diffusion model, and score it.

python generate.py --model runs/demo --prompt "Why is the sea salty?"      # one answer, as it is written
python generate.py --model runs/demo --temperature 0.7                     # no prompt: a chat
python generate.py --model runs/demo --data test.jsonl --output_file out.jsonl --metrics exact_match,rouge
python generate.py --output_file out.jsonl --metrics bleu                  # score that file again
python generate.py --model runs/demo --data problems.jsonl --output_file good.jsonl \\
    --num_return_sequences 8 --reward_funcs final_number --min_reward 1    # data to train on
torchrun --nproc_per_node 8 generate.py --model runs/diffusion --data test.jsonl --output_file out.jsonl \\
    --num_inference_diffusion_steps 1 10 100 --metrics rouge               # quality against time
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Literal, cast

from packtrain import cli, console
from packtrain.console import UserError
from packtrain.flags.data import RecordArguments
from packtrain.flags.diffusion import SamplerArguments, UnmaskingArguments
from packtrain.flags.run import MetricArguments, ModelArguments
from packtrain.inference.metrics import needs_tokenizer


@dataclass(kw_only=True)
class Args(RecordArguments, MetricArguments, SamplerArguments, UnmaskingArguments):
    """Generating.

    The flags that name columns and templates are in data_arguments.py, and diffusion's in diffusion_arguments.py.
    """

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # prompts, in any form that training reads; replies are references
    data: list[str] = field(default_factory=list)
    # such as exact_match,rouge; docs/evaluation.md lists them
    metrics: list[str] = field(default_factory=list)
    # one prompt, in place of --data; with neither, a chat
    prompt: str | None = None
    # the system message for --prompt or the chat
    system_prompt: str | None = None
    # JSON lines to write; with only --metrics beside it, the file to score again
    output_file: str | None = None
    # replace it if it exists
    overwrite_output_file: bool = False
    # use only the first N prompts of --data
    max_predict_samples: int | None = None
    # (default: 256, or the reply length that a diffusion model was trained with)
    max_new_tokens: int | None = None
    # 0 is greedy (default: 0, or 1 with --top_p, --top_k or several samples)
    temperature: float | None = None
    # sample from the likeliest tokens that hold this much probability
    top_p: float | None = None
    # causal and masked models: sample from this many tokens
    top_k: int | None = None
    # causal models: the width of a beam search
    num_beams: int = 1
    # end a completion before any of these
    stop_strings: list[str] = field(default_factory=list)
    # completions at a time in a process (default: what fits; 8 in diffusion)
    batch_size: int | None = None
    # auto: fp32 on CPU; on a GPU bf16, or else fp16
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    # a JSON file of the tools that the model may call
    tools: str | None = None
    # samples of each prompt; the metrics then have pass@k
    num_return_sequences: int = 1
    # causal models: above 1, a token that has come before is less likely
    repetition_penalty: float = 1.0
    # names of metrics, and FILE.py:FUNCTION
    reward_funcs: list[str | Callable] = field(default_factory=list)
    # one for each of them (default: 1)
    reward_weights: list[float] = field(default_factory=list)
    # keep only the completions with at least this reward
    min_reward: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(
            1,
            "max_predict_samples",
            "max_new_tokens",
            "top_k",
            "num_beams",
            "batch_size",
            "num_return_sequences",
        )
        self.at_least(0, "temperature")
        self.reward_funcs = cast(list[str | Callable], console.listed(self.reward_funcs))
        sampled = self.changed("top_p", "top_k", "num_return_sequences")
        counted = self.changed("num_inference_diffusion_steps")
        chat = not (self.has_input or self.rescores)
        if self.rescores:
            useful = [
                "output_file",
                "cache_dir",
                "token",
                "allow_pickle",
                *_own_flags(MetricArguments),
            ]
            if needs_tokenizer(self.metrics):
                useful += [name for name in _own_flags(ModelArguments) if name != "load_in_4bit"]
                if not (self.model or self.tokenizer_name or self.vocab_file):
                    raise UserError(
                        "repetition and zipf count tokens. Give the --model that wrote the file."
                    )
            if unused := self.changed(
                *(item.name for item in fields(self) if item.name not in useful)
            ):
                raise UserError(
                    f"{unused[0]} does nothing when a file is scored again. To generate, give --data."
                )
        reading = [name for name in _own_flags(RecordArguments) if name not in _RENDERING]
        # Python may ask many
        reading += ["max_predict_samples"] if chat else ["max_predict_samples", "batch_size"]
        if not self.data and (unused := self.changed(*reading)):
            raise UserError(f"{unused[0]} needs --data.")
        console.refuse(
            (not self.model and not self.rescores, "Give --model: a Hub name or a folder."),
            (self.data and self.prompt is not None, "Give either --prompt or --data."),
            (
                self.data and self.system_prompt is not None,
                "--data has its own system messages; see --system_column.",
            ),
            (
                chat and (self.output_file or self.metrics),
                "--output_file and --metrics need --data or --prompt.",
            ),
            (chat and self.reward_funcs, "--reward_funcs needs --data or --prompt."),
            (
                not self.reward_funcs and self.changed(*_REWARDING[1:]),
                "Weights and --min_reward need --reward_funcs.",
            ),
            (
                not 0 < self.repetition_penalty < float("inf"),
                "--repetition_penalty must be above 0.",
            ),
            (
                self.overwrite_output_file and not self.output_file,
                "--overwrite_output_file needs --output_file.",
            ),
            (
                self.top_p is not None and not 0 < self.top_p <= 1,
                "--top_p must be above 0 and at most 1.",
            ),
            (
                sampled and self.temperature == 0,
                f"--temperature 0 is greedy. Raise it, or drop {' and '.join(sampled)}.",
            ),
            (
                self.num_beams > 1 and (sampled or self.temperature),
                "Give either --num_beams or sampling flags.",
            ),
            (
                counted and self.changed("confidence_threshold"),
                "--confidence_threshold sets the count of steps.",
            ),
            ("" in self.stop_strings, "--stop_strings can't hold an empty string."),
        )
        if self.temperature is None and sampled:
            self.temperature = 1.0

    @property
    def has_input(self) -> bool:
        return bool(self.data) or self.prompt is not None

    @property
    def rescores(self) -> bool:
        return bool(self.output_file and self.metrics) and not self.has_input


_REWARDING = ("reward_funcs", "reward_weights", "min_reward")
# These need no --data.
_RENDERING = ("template", "source_prefix", "max_source_length", "split_special_tokens")


def _own_flags(cls: type) -> list[str]:
    return list(inspect.get_annotations(cls))


if __name__ == "__main__":
    cli.start(Args)

import datetime
import functools
import hashlib
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers import PreTrainedTokenizerBase

from packtrain import distributed
from packtrain.data import templates
from packtrain.data.chat_formats import Message
from packtrain.data.prompts import (
    Prompt,
    load_prompts,
    prompt_tokenizer,
    read_tools,
    render_prompt,
    stop_token_ids,
)
from packtrain.inference import completions_file, decoding, metrics, rewarding, terminal
from packtrain.inference.completions_file import Record, Scores
from packtrain.inference.sampling import Reply
from packtrain.methods import masked_sampler, simplex_sampler
from packtrain.model import configs, families, loading, model_files, products, tokenization

# A prompt, its place in the whole input, and which of its samples this is.
_Job = tuple[Prompt, int, int]
# Takes a job's place in the list, its text and any tokens.
_Done = Callable[[int, str, Reply | None], None]
_SUGGESTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "num_beams",
    "repetition_penalty",
    "no_repeat_ngram_size",
)


def next_token_probabilities(logits: torch.Tensor, args: Args) -> torch.Tensor:
    """Logits (rows, vocabulary) to the distributions that its next tokens are drawn from."""
    logits = logits - logits.amax(-1, keepdim=True)  # so that a tiny temperature can't overflow
    logits /= max(args.temperature or 0, 1e-30)
    if args.top_k:
        kth_best = logits.topk(min(args.top_k, logits.shape[-1])).values[:, -1:]
        logits = logits.masked_fill(logits < kth_best, -torch.inf)
    if args.top_p and args.top_p < 1:
        ranked, order = logits.softmax(-1).sort(descending=True)
        # The likelier tokens hold enough without it.
        beyond = ranked.cumsum(-1) - ranked >= args.top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return logits.softmax(-1)


class Generator:
    """A model that is loaded once, at the first call: Generator(Args(model="runs/demo"))(["Why is the sea salty?"])."""

    def __init__(self, args: Args) -> None:
        self.args, self.tokenizer = (
            args,
            prompt_tokenizer(args, tokenization.load_tokenizer(args.source)),
        )
        self.tools = [] if args.tools is None else read_tools(args.tools)
        self.kind = families.kind(configs.load_config(args.source))
        simplex, masked = _own_flags(SamplerArguments), _own_flags(UnmaskingArguments)
        if self.kind == "causal" and (unused := args.changed(*simplex, *masked)):
            raise UserError(
                f"{unused[0]} is for diffusion models, and {args.model} is a causal one."
            )
        guidance = sorted({*simplex} - {"num_inference_diffusion_steps", "gap_marker"})
        others = guidance if self.kind == "masked" else ["top_k", *masked]
        if self.kind != "causal" and (
            unused := args.changed("num_beams", "repetition_penalty", *others)
        ):
            raise UserError(
                f"{unused[0]} is not for {args.model}, which is a {self.kind} diffusion model."
            )
        counted = self.kind != "causal" and args.confidence_threshold is None
        self.counts: list[int | None] = (
            list(dict.fromkeys(args.num_inference_diffusion_steps)) if counted else [None]
        )

    def __call__(self, prompts: Sequence[str | list[Message]]) -> list[str]:
        """The completions of texts or conversations, in order, with each one's samples side by side."""
        if isinstance(prompts, str) or len(self.counts) > 1:
            raise UserError(
                "A Generator takes a list of prompts, and one value of --num_inference_diffusion_steps."
            )
        return self.write(
            self.jobs([self.render(prompt) for prompt in prompts]), self.counts[0], lambda *_: None
        )

    @functools.cached_property
    def complete(self) -> Callable[..., list[str]]:
        """Loads the model, and gives it to its kind's way of writing."""
        args, tokenizer, device = (
            self.args,
            self.tokenizer,
            distributed.pick_device(float64=self.kind == "simplex"),
        )
        dtype = distributed.pick_dtype(args.precision, device)
        if self.kind == "simplex":
            loaded = simplex_sampler.load_sampler(args, tokenizer, device, dtype)
            return functools.partial(
                simplex_sampler.complete,
                loaded,
                temperature=args.temperature or 0.0,
                top_p=args.top_p,
            )
        if self.kind == "causal":
            decoding.check_causal(configs.load_config(args.source), f"--model {args.model}")
        model, ends = (
            loading.load_for_inference(args.source, device, dtype),
            stop_token_ids(args, tokenizer),
        )
        sampling = (
            functools.partial(next_token_probabilities, args=args) if args.temperature else None
        )
        if self.kind == "masked":
            return masked_sampler.MaskedSampler(
                model, tokenizer, ends, args, args.gap_marker, sampling
            ).complete
        defaults = model.generation_config.to_diff_dict()
        ignored = ", ".join(f"{key}={defaults[key]}" for key in _SUGGESTIONS if key in defaults)
        if ignored and not args.changed("temperature", "num_beams"):
            console.notice(
                f"Decoding is greedy, as the flags say. The model's own defaults are unused: {ignored}."
            )
        return functools.partial(
            decoding.complete, model, tokenizer, stop_token_ids=ends, probabilities=sampling
        )

    def write(
        self, jobs: list[_Job], steps: int | None, done: _Done, show: terminal.Show | None = None
    ) -> list[str]:
        """done() takes each completion as it ends, and show() the text so far."""
        args, texts = self.args, [""] * len(jobs)
        if self.kind == "causal":
            return self.complete(
                [prompt.input_ids for prompt, _, _ in jobs],
                max_new_tokens=args.max_new_tokens or 256,
                batch_size=args.batch_size,
                repetition_penalty=args.repetition_penalty,
                num_beams=args.num_beams,
                seed=args.seed,
                indices=[place for _, place, _ in jobs],
                samples=[sample for _, _, sample in jobs],
                stop_strings=args.stop_strings,
                on_text=show if args.num_beams == 1 else None,
                on_reply=done,
            )
        # The longest first, so that a prompt that doesn't fit shows at once.
        order = sorted(range(len(jobs)), key=lambda row: -len(jobs[row][0].input_ids))
        batch_size = args.batch_size or 8
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            with products.at_full_rate(distributed.pick_device()):
                batch = self.complete(
                    [jobs[row][0] for row in rows],
                    steps or 1,  # there is none with --confidence_threshold
                    seeds=[(args.seed << 32) + (jobs[row][2] << 24) + jobs[row][1] for row in rows],
                    max_new_tokens=args.max_new_tokens,
                    batch_size=batch_size,
                    watch=terminal.draw_draft if show and sys.stdout.isatty() else None,
                )
            for row, text in zip(rows, batch, strict=True):
                texts[row] = decoding.before_stop(text, args.stop_strings)
                done(row, texts[row], None)
        return texts

    def render(self, prompt: str | list[Message]) -> Prompt:
        """A lone text stays a string, which a model that was trained on plain text continues."""
        if self.args.system_prompt is not None:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prompt = [{"role": "system", "content": self.args.system_prompt}, *messages]
        return render_prompt(self.args, self.tokenizer, prompt, self.tools)

    def jobs(self, prompts: list[Prompt]) -> list[_Job]:
        samples = range(self.args.num_return_sequences)
        return [
            (prompt, place, sample) for place, prompt in enumerate(prompts) for sample in samples
        ]

    def stream(self, job: _Job, steps: int | None, done: _Done = lambda *_: None) -> str:
        """Complete one prompt, printing the text as it comes."""
        return terminal.stream(lambda show: self.write([job], steps, done, show)[0])


def _chat(generator: Generator) -> None:
    if unused := generator.args.changed("batch_size", "num_return_sequences"):
        raise UserError(f"{unused[0]} needs --data.")
    if len(generator.counts) > 1:
        raise UserError("A chat takes one value of --num_inference_diffusion_steps.")
    if not (remembers := bool(generator.render("?").messages)):
        console.notice("This model continues plain text, so each line stands alone.")
    history: list[Message] = []
    generator.complete  # noqa: B018  (loads the model before the user is asked to type)
    for turn, text in enumerate(terminal.chat_lines()):
        if text.strip() == "/new":
            history = []
        elif text.strip():
            try:
                asked = [*history, {"role": "user", "content": text}]
                reply = generator.stream(
                    (generator.render(asked if history else text), turn, 0), generator.counts[0]
                )
                thought, answer = templates.own_template(generator.tokenizer).split_reply(reply)
                if remembers:
                    history = [
                        *asked,
                        {
                            "role": "assistant",
                            "content": answer.strip(),
                            "reasoning_content": thought,
                        },
                    ]
            except KeyboardInterrupt:
                print("\n[stopped, and left out of the conversation]")
            except UserError as error:
                if not (history and sys.stdin.isatty()):
                    raise
                console.notice(f"{error} /new starts a new conversation.")


def _digest(args: Args, prompts: list[Prompt]) -> str:
    """Of all that decides the text. So a job can go on with another batch size, or with a mended reward."""
    free = {
        "model",
        "data",
        "output_file",
        "overwrite_output_file",
        "batch_size",
        "cache_dir",
        "token",
    }
    free |= {*_REWARDING, *_own_flags(MetricArguments)}
    flags = {item.name: getattr(args, item.name) for item in fields(args) if item.name not in free}
    flags = {name: value for name, value in flags.items() if args.changed(name)}
    job = (
        model_files.model_identity(args.source),
        sorted(flags.items()),
        [prompt.input_ids for prompt in prompts],
    )
    return hashlib.sha256(repr(job).encode()).hexdigest()[:16]


def _complete(
    generator: Generator,
    jobs: list[_Job],
    world: distributed.World,
    progress: completions_file.ProgressFile | None,
) -> tuple[list[Record], Scores]:
    """An entry for each job and number of diffusion steps, in input order; and the seconds of each number."""
    args, times = generator.args, {}
    entries = (
        world.on_rank_zero(lambda: progress.read(args.overwrite_output_file)) if progress else []
    )
    if entries:
        console.say(f"Going on after the {len(entries):,} completions of a job that was stopped.")
    found = {(entry["number"], entry["steps"]): entry for entry in entries}

    def done(numbers: list[int], row: int, text: str, reply: Reply | None) -> None:
        entry: Record = {"number": numbers[row], "steps": steps, "text": text}
        entry["ids"] = (
            reply.ids if reply else generator.tokenizer.encode(text, add_special_tokens=False)
        )
        found[numbers[row], steps] = entry = entry | {
            "finish_reason": reply and reply.finish_reason
        }
        if progress:
            progress.add(entry)
        bar.update()

    generator.complete  # noqa: B018  (loads the model before the clock starts)
    for steps in generator.counts:
        # Each process takes every nth prompt, with all its samples.
        mine = [
            n
            for n, job in enumerate(jobs)
            if job[1] % world.size == world.rank and (n, steps) not in found
        ]
        started = time.perf_counter()
        with terminal.progress_bar(len(mine) if args.data else 0) as bar:
            if args.data:
                generator.write([jobs[n] for n in mine], steps, functools.partial(done, mine))
            else:
                print(f"[diffusion steps: {steps}]\n" * (len(generator.counts) > 1), end="")
                for n in mine:
                    generator.stream(jobs[n], steps, functools.partial(done, [n]))
        found = {key: entry for part in world.gather(found) for key, entry in part.items()}
        times[steps] = {"seconds": time.perf_counter() - started}
    return [found[n, steps] for n in range(len(jobs)) for steps in generator.counts], times


def _record(job: _Job, entry: Record, tokenizer: PreTrainedTokenizerBase) -> Record:
    """A line of the output, which train.py reads as a chat that ends in the completion."""
    (prompt, place, _), (thought, answer) = (
        job,
        templates.own_template(tokenizer).split_reply(entry["text"]),
    )
    record = {
        "prompt_index": place,
        "prompt": prompt.text,
        "completion": answer,
        "references": prompt.references,
    }
    optional = {
        "reasoning": thought,
        "finish_reason": entry["finish_reason"],
        "diffusion_steps": entry["steps"],
    }
    optional |= {"messages": prompt.messages, "tools": prompt.tools}
    return completions_file.with_columns(
        record | {key: value for key, value in optional.items() if value}, prompt.columns
    )


def _generate(generator: Generator, world: distributed.World, path: Path | None) -> Scores:
    args, tokenizer = generator.args, generator.tokenizer
    prompts = (
        load_prompts(args, tokenizer, generator.tools)
        if args.data
        else [generator.render(args.prompt or "")]
    )
    prompts = prompts[: args.max_predict_samples]
    metrics.check_metrics(args.metrics, all(prompt.references for prompt in prompts))
    rewards = rewarding.Rewards(args.reward_funcs, args.reward_weights, tokenizer)
    rewards.check(prompts)
    jobs = generator.jobs(prompts)
    progress = (
        completions_file.ProgressFile(path, _digest(args, prompts)) if path and args.data else None
    )
    entries, times = _complete(generator, jobs, world, progress)
    if world.rank > 0:  # the first process scores and writes
        return {}

    owners = [jobs[entry["number"]] for entry in entries]
    kept = records = [
        _record(job, entry, tokenizer) for job, entry in zip(owners, entries, strict=True)
    ]
    rewarded = rewards(
        [job[0] for job in owners], [x["text"] for x in entries], [x["ids"] for x in entries]
    )
    for n, total in enumerate(rewarded.total):
        parts = {f"rewards/{name}": values[n] for name, values in rewarded.by_function.items()}
        records[n] |= {
            "reward": total,
            "scores": parts | {key: values[n] for key, values in rewarded.columns.items()},
        }
    if args.min_reward is not None:
        kept = [
            record
            for record in records
            if record["reward"] is not None and record["reward"] >= args.min_reward
        ]
        console.say(
            f"{len(kept):,} of {len(records):,} completions have a reward of {args.min_reward:g} or more."
        )
    try:
        scores = _score(args, records, tokenizer)
    finally:  # the completions outlive a failure in scoring
        if path:
            completions_file.write_records(path, kept)
        elif args.data:
            _print_records(kept, with_steps=len(times) > 1)
        if progress:
            progress.path.unlink(missing_ok=True)
    scores = {steps: times[steps] | found for steps, found in scores.items()}
    if path and (args.metrics or args.reward_funcs or len(scores) > 1):
        completions_file.save_scores(
            path, scores, {"model": args.model, "data": args.data, "count": len(jobs)}
        )
    return scores


def _print_records(records: list[Record], with_steps: bool) -> None:
    for record in records:
        shown = ["diffusion_steps"] * with_steps + ["reasoning", "reward"]
        notes = "".join(f"[{key}: {record[key]}]\n" for key in shown if key in record)
        print(terminal.printable(f"> {record['prompt']}\n{notes}{record['completion']}\n"))


def _score(args: Args, records: list[Record], tokenizer: PreTrainedTokenizerBase | None) -> Scores:
    """For each number of diffusion steps. Each record gets its own scores too."""
    scores: Scores = {}
    device = distributed.pick_device()
    for steps in dict.fromkeys(record.get("diffusion_steps") for record in records):
        chosen = [record for record in records if record.get("diffusion_steps") == steps]
        prompts, texts, references = (
            [x[key] for x in chosen] for key in ("prompt", "completion", "references")
        )
        with products.at_full_rate(device):  # for a judge
            found = metrics.score(args.metrics, prompts, texts, references, tokenizer, args, device)
        for key, score in found.items():
            for record, value in zip(chosen, score.each, strict=False):
                record.setdefault("scores", {})[key] = value if math.isfinite(value) else None
        if args.reward_funcs:
            found["reward"] = metrics.Score.mean(
                math.nan if x["reward"] is None else x["reward"] for x in chosen
            )
        scores[steps] = {
            **metrics.by_prompt(
                found, [x.get("prompt_index", -1 - n) for n, x in enumerate(chosen)]
            )
        }
    return scores


def main(args: Args) -> dict[str, float]:
    """Returns the scores, with `seconds`. With several counts of diffusion steps, a key is such as rouge1/10."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    path = Path(args.output_file) if args.output_file else None
    world = distributed.World(
        rank=int(os.environ.get("RANK", 0)), size=int(os.environ.get("WORLD_SIZE", 1))
    )
    if world.size > 1 and not args.data:
        raise UserError("Several processes need --data to share. Run this with plain python.")
    if path and args.rescores:
        records = completions_file.read_records(path)
        scores = _score(
            args,
            records,
            tokenization.load_tokenizer(args.source) if needs_tokenizer(args.metrics) else None,
        )
        completions_file.save_scores(path, scores, {"count": len(records) // len(scores)}, records)
    elif not args.has_input:
        _chat(Generator(args))
        return {}
    else:
        if path:
            completions_file.check_output(path, args, args.overwrite_output_file)
        if world.size > 1:  # only text is exchanged, and one process may finish long before another
            dist.init_process_group("gloo", timeout=datetime.timedelta(days=7))
        distributed.tune_process(distributed.pick_device())
        scores = _generate(Generator(args), world, path)
        if world.size > 1:
            dist.destroy_process_group()
    if scores and (args.metrics or args.reward_funcs or len(scores) > 1):
        print(completions_file.table(scores))
    several = len(scores) > 1
    return {
        f"{key}/{steps}" if several else key: float(x)
        for steps, row in scores.items()
        for key, x in row.items()
    }


if __name__ == "__main__":
    cli.run(main, Args)
