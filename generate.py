"""Generate text with a causal or a diffusion model, and score it.

python generate.py --model runs/demo --prompt "Why is the sea salty?"  # one answer, as it comes
python generate.py --model runs/demo --temperature 0.7                 # no prompt: a chat
python generate.py --model runs/demo --data test.jsonl --output_file out.jsonl \\
    --metrics exact_match,rouge                                        # answer a file, and score it
python generate.py --output_file out.jsonl --metrics bleu              # score that file again
python generate.py --model runs/demo --data problems.jsonl --output_file samples.jsonl \\
    --num_return_sequences 8 --max_new_tokens 2048                     # sample, and with no model
python generate.py --data samples.jsonl --output_file good.jsonl \\
    --reward_funcs final_number --min_reward 1                         # keep what to train on
torchrun --nproc_per_node 8 generate.py --model runs/diffusion --data test.jsonl \\
    --output_file out.jsonl --metrics rouge \\
    --num_inference_diffusion_steps 1 10 100                           # quality against time
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Literal, cast

from packtrain import cli, console
from packtrain.console import UserError
from packtrain.flags.data import RecordArguments
from packtrain.flags.diffusion import SamplerArguments, UnmaskingArguments
from packtrain.flags.run import MetricArguments, ModelArguments, Start
from packtrain.inference.metrics import needs_tokenizer


@dataclass(kw_only=True)
class Args(RecordArguments, MetricArguments, SamplerArguments, UnmaskingArguments):
    """Generating.

    The flags that name columns and templates are in packtrain/flags/data.py, and diffusion's are
    in packtrain/flags/diffusion.py.
    """

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # prompts, in any form that training reads; replies are references. Without --model: output
    # files to score and filter
    data: list[str] = field(default_factory=list)
    # such as exact_match,rouge; docs/evaluation.md lists them
    metrics: list[str] = field(default_factory=list)
    # one prompt, in place of --data; with neither, a chat
    prompt: str | None = None
    # JSON lines to write; with no --data or --prompt, the file to score again
    output_file: str | None = None
    # replace it if it exists
    overwrite_output_file: bool = False
    # use only the first N prompts of --data
    max_predict_samples: int | None = None
    # (default: 256 for --data, else 2,048; for diffusion, the reply length it was trained with)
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
    # keep only the whole completions with at least this reward, without duplicates
    min_reward: float | None = None
    # the most seconds that one call of a reward function may take
    call_timeout: float = 600.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "max_predict_samples", "max_new_tokens", "top_k", "num_beams")
        self.at_least(1, "batch_size", "num_return_sequences")
        self.at_least(0, "temperature")
        self.reward_funcs = cast(list[str | Callable], console.listed(self.reward_funcs))
        if self.rescores:
            self._check_rescoring()
        else:
            self._check_input()
        if not self.data:
            self._check_without_data()
        self._check_output_and_rewards()
        self._check_decoding()
        if self.temperature is None and self.changed(*_SAMPLING_FLAGS):
            self.temperature = 1.0

    @property
    def has_input(self) -> bool:
        """Whether the flags give prompts to complete."""
        return bool(self.data) or self.prompt is not None

    @property
    def rescores(self) -> bool:
        """Whether the command only scores completions: those of --data, or of --output_file."""
        if not (self.metrics or self.reward_funcs or self.min_reward is not None):
            return False
        return not self.model if self.data else bool(self.output_file) and self.prompt is None

    @property
    def is_chat(self) -> bool:
        """Whether the prompts come from the terminal."""
        return not (self.has_input or self.rescores)

    @property
    def scores_calls(self) -> bool:
        return "tool_call" in [*self.metrics, *self.reward_funcs]

    @property
    def names_tokenizer(self) -> bool:
        return bool(self.model or self.tokenizer_name or self.vocab_file)

    def _check_rescoring(self) -> None:
        useful = ["data", "output_file", "cache_dir", "token", "allow_pickle", *_SCORING_FLAGS]
        if self.data:
            useful.append("overwrite_output_file")
        counts_tokens = needs_tokenizer([*self.metrics, *map(str, self.reward_funcs)])
        if counts_tokens or self.reward_funcs:
            useful += [name for name in _own_flags(ModelArguments) if name != "load_in_4bit"]
        if counts_tokens and not self.names_tokenizer:
            raise UserError(
                "repetition and zipf count tokens. "
                "Give --tokenizer_name, with the model that wrote the completions."
            )
        unused = self.changed(*(flag.name for flag in fields(self) if flag.name not in useful))
        if unused:
            raise UserError(
                f"{unused[0]} does nothing when a file is scored again. "
                "To generate, give --model and --data."
            )
        if self.min_reward is not None and not (self.data and self.output_file):
            raise UserError(
                "--min_reward writes what it keeps to a new file. "
                f"Give --data {self.output_file or self.data[0]} --output_file NEW.jsonl."
            )

    def _check_without_data(self) -> None:
        for_data = [name for name in _own_flags(RecordArguments) if name not in _RENDERING_FLAGS]
        for_data.append("max_predict_samples")
        # A Generator in Python has a chat's flags, and may be given many prompts.
        if not self.is_chat:
            for_data.append("batch_size")
        unused = self.changed(*for_data)
        if unused:
            raise UserError(f"{unused[0]} needs --data.")

    def _check_input(self) -> None:
        if not self.model:
            raise UserError("Give --model: a Hub name or a folder.")
        if self.data and self.prompt is not None:
            raise UserError("Give either --prompt or --data.")
        if self.is_chat and (self.output_file or self.metrics):
            raise UserError("--output_file and --metrics need --data or --prompt.")
        if self.is_chat and self.reward_funcs:
            raise UserError("--reward_funcs needs --data or --prompt.")
        if self.min_reward is not None and not self.reward_funcs:
            raise UserError("--min_reward needs --reward_funcs.")

    def _check_output_and_rewards(self) -> None:
        unused = self.changed("reward_weights", "call_timeout")
        if unused and not self.reward_funcs:
            raise UserError(f"{unused[0]} needs --reward_funcs.")
        if not self.call_timeout > 0:
            raise UserError("--call_timeout must be above 0.")
        if self.overwrite_output_file and not self.output_file:
            raise UserError("--overwrite_output_file needs --output_file.")

    def _check_decoding(self) -> None:
        sampling_flags = self.changed(*_SAMPLING_FLAGS)
        if not 0 < self.repetition_penalty < float("inf"):
            raise UserError("--repetition_penalty must be above 0.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError("--top_p must be above 0 and at most 1.")
        if sampling_flags and self.temperature == 0:
            raise UserError(
                f"--temperature 0 is greedy. Raise it, or drop {' and '.join(sampling_flags)}."
            )
        if self.num_beams > 1 and (sampling_flags or self.temperature):
            raise UserError("Give either --num_beams or sampling flags.")
        if self.changed("num_inference_diffusion_steps") and self.changed("confidence_threshold"):
            raise UserError("--confidence_threshold sets the count of steps.")
        if "" in self.stop_strings:
            raise UserError("--stop_strings can't hold an empty string.")


# Any of these asks for sampling, and not for greedy decoding.
_SAMPLING_FLAGS = ("top_p", "top_k", "num_return_sequences")
# These say how a prompt is rendered, and so need no --data.
_RENDERING_FLAGS = ["template", "chat_template_kwargs", "system_prompt", "source_prefix"]
_RENDERING_FLAGS += ["max_source_length", "split_special_tokens"]


def _own_flags(cls: type) -> list[str]:
    """The flags that this class declares, without those that it inherits."""
    return list(inspect.get_annotations(cls))


# These say how completions are scored, and change no text.
_SCORING_FLAGS = ["reward_funcs", "reward_weights", "min_reward", "call_timeout"]
_SCORING_FLAGS += _own_flags(MetricArguments)


if __name__ == "__main__":
    cli.start(Args)

import contextlib
import datetime
import functools
import hashlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from packtrain import decoding, distributed, rewarding, sampling
from packtrain.data.chat_formats import Message
from packtrain.data.prompts import (
    Prompt,
    load_prompts,
    prompt_tokenizer,
    read_tools,
    render_prompt,
    stop_token_ids,
)
from packtrain.data.reply_parser import ParsedReply, parser_for
from packtrain.inference import chat, completions_file, metrics, rescoring, scoring, terminal
from packtrain.inference.completions_file import Record
from packtrain.inference.output_file import OutputFile
from packtrain.inference.progress_file import ProgressFile
from packtrain.inference.scores_file import Scores
from packtrain.inference.tasks import Completion, Job, OnDone, Task, note_cut_short, tasks_for
from packtrain.methods import masked_sampler, simplex_sampler
from packtrain.model import configs, families, kinds, loading, model_files, products, tokenization

# A causal model's --max_new_tokens: for a file, and for an answer that someone is watching.
_MAX_NEW_TOKENS = 256
_MAX_STREAMED_TOKENS = 2048

# ---------------------------------------------------------------- the model


def next_token_probabilities(logits: torch.Tensor, args: Args) -> torch.Tensor:
    """Turn logits (rows, vocabulary) into the distributions that the next tokens are drawn from.

    Edit this for another kind of sampling. Greedy decoding and simplex models don't call it.
    """
    logits = logits - logits.amax(-1, keepdim=True)  # so that a tiny temperature can't overflow
    logits /= max(args.temperature or 0, 1e-30)
    logits = sampling.keep_top_k(logits, args.top_k)
    logits = sampling.keep_top_p(logits, args.top_p)
    return logits.softmax(-1)


def _load(args: Args, kind: str, tokenizer: PreTrainedTokenizerBase) -> Callable[..., list[str]]:
    """Load the model, and return the `complete` function of its kind, bound to it."""
    device = distributed.pick_device(float64=kind == "simplex")
    dtype = distributed.pick_dtype(args.precision, device)
    if kind == "simplex":
        sampler = simplex_sampler.load_sampler(args, tokenizer, device, dtype)
        return functools.partial(
            simplex_sampler.complete, sampler, temperature=args.temperature or 0.0, top_p=args.top_p
        )

    if kind == "causal":
        kinds.check_causal(args.source, configs.load_config(args.source))
    model = loading.load_for_inference(args.source, device, dtype)
    eos_ids = stop_token_ids(args, tokenizer)
    probabilities = None  # greedy
    if args.temperature:
        probabilities = functools.partial(next_token_probabilities, args=args)
    if kind == "masked":
        return masked_sampler.MaskedSampler(
            model, tokenizer, eos_ids, args, args.gap_marker, probabilities
        ).complete

    if not args.changed("temperature", "num_beams"):
        _note_unused_defaults(model)
    return functools.partial(
        decoding.complete, model, tokenizer, stop_token_ids=eos_ids, probabilities=probabilities
    )


def _note_unused_defaults(model: PreTrainedModel) -> None:
    """Say so if generation_config.json asks for something other than greedy decoding."""
    defaults = model.generation_config.to_diff_dict()
    keys = ["temperature", "top_p", "top_k", "num_beams"]
    keys += ["repetition_penalty", "no_repeat_ngram_size"]
    unused = ", ".join(f"{key}={defaults[key]}" for key in keys if key in defaults)
    if unused:
        console.notice(
            "Decoding is greedy unless --temperature is given. "
            f"The model's own defaults are unused: {unused}."
        )


def _check_flags_suit(kind: str, args: Args) -> None:
    """Refuse the flags that are for another kind of model."""
    simplex_flags = _own_flags(SamplerArguments)
    masked_flags = _own_flags(UnmaskingArguments)
    if kind == "causal":
        unused = args.changed(*simplex_flags, *masked_flags)
        problem = f"is for diffusion models, and {args.model} is a causal one"
    else:
        if kind == "masked":
            others = sorted({*simplex_flags} - {"num_inference_diffusion_steps", "gap_marker"})
        else:
            others = ["top_k", *masked_flags]
        unused = args.changed("num_beams", "repetition_penalty", *others)
        problem = f"is not for {args.model}, which is a {kind} diffusion model"
    if unused:
        raise UserError(f"{unused[0]} {problem}.")


class Generator:
    """Writes completions with a model of any kind, which is loaded once, at the first call.

    For example: Generator(Args(model="runs/demo"))(["Why is the sea salty?"])
    """

    def __init__(self, args: Args) -> None:
        self.args = args
        self.tokenizer = prompt_tokenizer(args, tokenization.load_tokenizer(args.source))
        self.tools = [] if args.tools is None else read_tools(args.tools)
        self.config = configs.load_config(args.source)
        self.kind = families.kind(self.config)
        _check_flags_suit(self.kind, args)
        if self.kind != "causal":
            decoding.check_stop_strings(self.tokenizer, args.stop_strings)
        # The numbers of diffusion steps to write each completion with; None where there is none.
        self.step_counts: list[int | None] = [None]
        if self.kind != "causal" and args.confidence_threshold is None:
            self.step_counts = list(dict.fromkeys(args.num_inference_diffusion_steps))
        self._complete: Callable[..., list[str]] | None = None

    def __call__(self, prompts: Sequence[str | list[Message]]) -> list[str]:
        """The completions of texts or conversations, in order. A prompt's are side by side."""
        if isinstance(prompts, str) or len(self.step_counts) > 1:
            raise UserError(
                "A Generator takes a list of prompts, "
                "and one value of --num_inference_diffusion_steps."
            )
        rendered = [self.render(prompt) for prompt in prompts]
        tasks = tasks_for(rendered, self.args.num_return_sequences)
        reasons: list[str] = []

        def on_done(row: int, text: str, reply: sampling.Reply) -> None:
            reasons.append(reply.finish_reason)

        texts = self.write(tasks, self.step_counts[0], on_done)
        note_cut_short(reasons)
        return texts

    def load(self) -> Callable[..., list[str]]:
        """Load the model, unless that is done. Returns its `complete` function."""
        if self._complete is None:
            self._complete = _load(self.args, self.kind, self.tokenizer)
        return self._complete

    def render(self, prompt: str | list[Message]) -> Prompt:
        """Tokenize a text or a conversation, with the system message and the tools."""
        return render_prompt(self.args, self.tokenizer, prompt, self.tools)

    def write(
        self,
        tasks: list[Task],
        steps: int | None,
        on_done: OnDone,
        show: terminal.Show | None = None,
    ) -> list[str]:
        """Complete the tasks. `on_done` gets each one as it ends, and `show` the text so far."""
        if self.kind == "causal":
            return self._write_causal(tasks, on_done, show)
        return self._write_diffusion(tasks, steps, on_done, live=bool(show) and sys.stdout.isatty())

    def _write_causal(
        self, tasks: list[Task], on_done: OnDone, show: terminal.Show | None
    ) -> list[str]:
        args = self.args
        complete = self.load()
        return complete(
            [task.prompt.input_ids for task in tasks],
            max_new_tokens=args.max_new_tokens or self._default_length(tasks, bool(show)),
            batch_size=args.batch_size,
            repetition_penalty=args.repetition_penalty,
            num_beams=args.num_beams,
            seed=args.seed,
            indices=[task.prompt_index for task in tasks],
            samples=[task.sample for task in tasks],
            stop_strings=args.stop_strings,
            on_text=show if args.num_beams == 1 else None,
            on_reply=on_done,
        )

    def _default_length(self, tasks: list[Task], is_streamed: bool) -> int:
        if not is_streamed:
            return _MAX_NEW_TOKENS
        context = configs.position_limit(self.config)
        if not context:
            return _MAX_STREAMED_TOKENS
        room = context - len(tasks[0].prompt.input_ids)
        return max(min(_MAX_STREAMED_TOKENS, room), 1)  # a prompt that leaves none is refused

    def _write_diffusion(
        self, tasks: list[Task], steps: int | None, on_done: OnDone, live: bool
    ) -> list[str]:
        args = self.args
        # The longest go first, so that a prompt that doesn't fit shows at once.
        order = sorted(range(len(tasks)), key=lambda row: -len(tasks[row].prompt.input_ids))
        seeds = [(args.seed << 32) + (task.sample << 24) + task.prompt_index for task in tasks]
        texts = [""] * len(tasks)

        def on_reply(place: int, text: str, reply: sampling.Reply) -> None:
            row = order[place]
            texts[row] = decoding.before_stop(text, args.stop_strings)
            if texts[row] != text:  # it ends at the stop string, whatever followed
                ids = self.tokenizer.encode(texts[row], add_special_tokens=False)
                reply = sampling.Reply(ids, [], "stop")
            on_done(row, texts[row], reply)

        complete = self.load()
        with products.at_full_rate(distributed.pick_device()):
            complete(
                [tasks[row].prompt for row in order],
                steps or 1,  # there is no number with --confidence_threshold
                seeds=[seeds[row] for row in order],
                max_new_tokens=args.max_new_tokens,
                batch_size=args.batch_size or 8,
                watch=terminal.draw_draft if live else None,
                on_reply=on_reply,
            )
        return texts

    def stream(
        self, tasks: list[Task], steps: int | None, on_done: OnDone | None = None
    ) -> list[str]:
        """Like `write`, but one task at a time, and printing its text as it comes."""
        if len(self.step_counts) > 1:
            print(f"[diffusion steps: {steps}]")
        texts = []
        for row, task in enumerate(tasks):
            text, reply = self._stream_one(task, steps)
            note_cut_short([reply.finish_reason])
            if on_done:
                on_done(row, text, reply)
            texts.append(text)
        return texts

    def _stream_one(self, task: Task, steps: int | None) -> tuple[str, sampling.Reply]:
        replies = []

        def on_done(row: int, text: str, reply: sampling.Reply) -> None:
            replies.append(reply)

        text = terminal.stream(lambda show: self.write([task], steps, on_done, show)[0])
        return text, replies[0]


# ---------------------------------------------------------------- completing --data or --prompt


def _generate(args: Args, world: distributed.World, output: OutputFile | None) -> Scores:
    """Complete the prompts, and then reward, score and write the completions."""
    generator = Generator(args)
    tokenizer = generator.tokenizer
    step_counts = generator.step_counts
    progress = None
    if not args.data:
        prompts = [generator.render(args.prompt or "")]
    elif output:
        prompts, progress = _take_up_job(generator, world, output)
    else:
        prompts = _read_prompts(generator, Start())
    metrics.check_references(args.metrics, prompts, tokenizer)
    rewards = rewarding.Rewards(
        args.reward_funcs, args.reward_weights, tokenizer, timeout=args.call_timeout
    )
    rewards.check(prompts)

    job = Job(tasks_for(prompts, args.num_return_sequences), tokenizer, world, progress)
    generator.load()  # before the clock starts
    write = generator.write if args.data else generator.stream
    prints_records = bool(args.data) and not output
    with job.printed_if_stopped(step_counts) if prints_records else contextlib.nullcontext():
        seconds = {steps: job.complete(write, steps, bool(args.data)) for steps in step_counts}
        if world.rank > 0:  # the first process scores and writes
            return {}
        completions = job.completions(step_counts)
        if args.data:
            note_cut_short([completion.finish_reason for completion in completions])
        records = _rewarded_records(completions, rewards, tokenizer)

    kept = scoring.worth_training_on(records, args.min_reward)
    try:
        scores = scoring.score_records(records, args, tokenizer, bool(args.reward_funcs))
    finally:  # the completions outlive a failure in scoring
        if output:
            output.write(kept)
        if prints_records:
            terminal.print_records(kept, with_steps=len(step_counts) > 1)
        if progress:
            progress.delete()
    scores = {steps: {"seconds": seconds[steps]} | by_name for steps, by_name in scores.items()}
    if output and _are_worth_reporting(scores, args):
        metadata = {"model": args.model, "data": args.data, "count": len(job.tasks)}
        output.scores.write(scores, metadata)
    return scores


def _read_prompts(generator: Generator, start: Start) -> list[Prompt]:
    """The prompts of --data, as they were read when the job began."""
    args = generator.args.with_values(old_reading=start.old_reading)
    if args.min_reward is not None and not (args.dataset_split or start.old_reading):
        args = args.with_values(dataset_split="train")  # what is kept will be trained on
    prompts = load_prompts(args, generator.tokenizer, generator.tools, date=start.date)
    return prompts[: args.max_predict_samples]


def _take_up_job(
    generator: Generator, world: distributed.World, output: OutputFile
) -> tuple[list[Prompt], ProgressFile]:
    """The prompts, and the progress file, which holds what a stopped attempt had finished."""
    args = generator.args
    progress = world.on_rank_zero(lambda: ProgressFile(output.path))
    prompts = _read_prompts(generator, progress.start)
    if progress.take_over(world.on_rank_zero(lambda: _digest(args, prompts))):
        return prompts, progress
    world.on_rank_zero(lambda: progress.discard(args.overwrite_output_file))
    return _take_up_job(generator, world, output)  # a new job, with today's date


def _digest(args: Args, prompts: list[Prompt]) -> str:
    """A hash of all that decides the completions' text, which a progress file stores.

    It leaves out the rest, so a stopped job can go on with another batch size or a mended reward.
    """
    ignored = {"model", "data"}  # their contents count, and not their names
    ignored |= {"output_file", "overwrite_output_file", "batch_size", "cache_dir", "token"}
    ignored.update(_SCORING_FLAGS)
    names = sorted(flag.name for flag in fields(args) if flag.name not in ignored)
    flags = [(name, getattr(args, name)) for name in names if args.changed(name)]
    input_ids = [prompt.input_ids for prompt in prompts]
    described = repr((model_files.model_identity(args.source), flags, input_ids))
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _rewarded_records(
    completions: list[Completion], rewards: rewarding.Rewards, tokenizer: PreTrainedTokenizerBase
) -> list[Record]:
    """The lines of the output, with their rewards if there are any."""
    records = [completion.as_record(tokenizer) for completion in completions]
    scoring.add_rewards(
        records,
        rewards,
        [completion.task.prompt for completion in completions],
        [completion.text for completion in completions],
        [completion.ids for completion in completions],
    )
    return records


def _are_worth_reporting(scores: Scores, args: Args) -> bool:
    """Whether the scores hold more than one figure of seconds."""
    is_scored = args.rescores or args.metrics or args.reward_funcs
    return bool(scores) and bool(is_scored or len(scores) > 1)


# ---------------------------------------------------------------- the three commands


def _run_job(args: Args, world: distributed.World) -> Scores:
    """Complete --data or --prompt, as one of the job's processes."""
    output = OutputFile(Path(args.output_file)) if args.output_file else None
    with contextlib.ExitStack() as held:
        if world.size > 1:  # only text is exchanged, and one process may finish long before another
            dist.init_process_group("gloo", timeout=datetime.timedelta(days=7))
            held.callback(dist.destroy_process_group)
        if output:
            world.on_rank_zero(lambda: held.enter_context(output.claim()))
            world.on_rank_zero(lambda: output.check(args, args.overwrite_output_file))
        distributed.tune_process(distributed.pick_device())
        return _generate(args, world, output)


def _rescore(args: Args) -> Scores:
    """Score the completions of --data into --output_file, or else those of that file in place."""
    output = OutputFile(Path(args.output_file)) if args.output_file else None
    with output.claim() if output else contextlib.nullcontext():
        if output and args.data:
            output.check(args, args.overwrite_output_file)
        by_place = rescoring.read_completions(args.data, args.output_file)
        records = list(by_place.values())
        tokenizer = tokenization.load_tokenizer(args.source) if args.names_tokenizer else None
        prompts = [completions_file.prompt_of(line, place) for place, line in by_place.items()]
        metrics.check_references(args.metrics, prompts, tokenizer)
        if args.reward_funcs:
            rescoring.add_rewards(
                by_place, args.reward_funcs, args.reward_weights, tokenizer, args.call_timeout
            )
        with_reward = bool(args.reward_funcs) or args.min_reward is not None
        if with_reward and not any("reward" in record for record in records):
            raise UserError(f"{args.data[0]} has no rewards for --min_reward. Give --reward_funcs.")

        scores = scoring.score_records(records, args, tokenizer, with_reward)
        count = len(records) // len(scores)
        if output and args.data:
            output.write(scoring.worth_training_on(records, args.min_reward))
            output.scores.write(scores, {"data": args.data, "count": count})
        elif output:
            output.add_scores(records, scores, {"count": count})
    return scores


def _chat(args: Args) -> None:
    """Answer what the user types."""
    generator = Generator(args)
    unused = args.changed("batch_size", "num_return_sequences")
    if unused:
        raise UserError(f"{unused[0]} needs --data.")
    if len(generator.step_counts) > 1:
        raise UserError("A chat takes one value of --num_inference_diffusion_steps.")
    remembers = bool(generator.render("?").messages)
    if not remembers:
        console.notice("This model continues plain text, so each line stands alone.")

    def respond(prompt: str | list[Message], turn: int) -> ParsedReply:
        task = Task(generator.render(prompt), prompt_index=turn)
        [text] = generator.stream([task], generator.step_counts[0])
        return parser_for(generator.tokenizer).parse(text, task.prompt.input_ids)

    generator.load()  # before the user is asked to type
    chat.converse(respond, remembers)


def main(args: Args) -> dict[str, float]:
    """Do what the flags say, and return the scores, with `seconds`.

    With several numbers of diffusion steps, a score's key is such as rouge1/10.
    """
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    rank = int(os.environ.get("RANK", 0))
    world = distributed.World(rank=rank, size=int(os.environ.get("WORLD_SIZE", 1)))
    if world.size > 1 and not (args.data and args.model):
        raise UserError("Several processes need --model and --data. Run this with plain python.")
    if args.is_chat:
        _chat(args)
        return {}
    scores = _rescore(args) if args.rescores else _run_job(args, world)
    if _are_worth_reporting(scores, args):
        print(terminal.score_table(scores))
    return scoring.flattened(scores)


if __name__ == "__main__":
    cli.run(main, Args)
