"""Generate text with a causal or a diffusion model, and score it; or label text with a classifier.

python generate.py --model runs/demo --prompt "Why is the sea salty?"  # one answer, as it comes
python generate.py --model runs/demo --temperature 0.7                 # no prompt: a chat
python generate.py --model runs/badges --image a.png --prompt "Team?"  # about an image
python generate.py --model runs/demo --data test.jsonl --output_file out.jsonl \\
    --metrics exact_match,rouge                                        # answer a file, and score it
python generate.py --output_file out.jsonl --metrics bleu              # score that file again
python generate.py --model runs/demo --data problems.jsonl --output_file samples.jsonl \\
    --num_return_sequences 8 --max_new_tokens 2048                     # sample, and with no model
python generate.py --data samples.jsonl --output_file good.jsonl \\
    --reward_funcs final_number --min_reward 1                         # keep what to train on
python generate.py --model runs/demo --tool_funcs tools.py             # chat, and run its calls
python generate.py --model runs/demo --data tasks.jsonl --output_file episodes.jsonl \\
    --environment_factory shop.py:Shop                                 # play episodes, and score
python generate.py --model runs/router --data new.csv \\
    --output_file labelled.jsonl                                       # label a file
torchrun --nproc_per_node 8 generate.py --model runs/diffusion --data test.jsonl \\
    --output_file out.jsonl --metrics rouge \\
    --num_inference_diffusion_steps 1 10 100                           # quality against time
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import cast

from packtrain import cli, console
from packtrain.console import UserError
from packtrain.flags.data import IMAGE_FLAGS, RecordArguments, Schema
from packtrain.flags.episodes import EpisodeArguments, name_of
from packtrain.flags.generation import DecodingArguments, own_flags
from packtrain.flags.labels import LabelColumnArguments
from packtrain.flags.run import MetricArguments, ModelArguments, Start
from packtrain.inference.metrics import needs_judge, needs_tokenizer


@dataclass(kw_only=True)
class Args(DecodingArguments, LabelColumnArguments, EpisodeArguments, MetricArguments):
    """Generating.

    The other flags are inherited from the classes in packtrain/flags/.
    """

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # prompts, in any form that training reads; their replies are the references. Without --model:
    # output files to score and filter
    data: list[str] = field(default_factory=list)
    # metrics for generated text, such as exact_match,rouge; docs/evaluation.md lists them
    metrics: list[str] = field(default_factory=list)
    # one prompt, in place of --data; with neither, the script starts a chat
    prompt: str | None = None
    # image files for --prompt or a chat's first message, put before its text or at each <image>
    image: list[str] = field(default_factory=list)
    # JSON lines to write; with no --data or --prompt, the file to score again
    output_file: str | None = None
    # replace --output_file if it exists
    overwrite_output_file: bool = False
    # use only the first N prompts of --data; with no --data, play N tasks of an environment
    max_predict_samples: int | None = None
    # the rewards: names of metrics, FILE.py:FUNCTION, MODULE:FUNCTION, or reward models as MODEL or
    # MODEL:LABEL
    reward_funcs: list[str | Callable] = field(default_factory=list)
    # a weight for each of --reward_funcs (default: 1)
    reward_weights: list[float] = field(default_factory=list)
    # keep only the finished completions with at least this reward, without duplicates
    min_reward: float | None = None
    # the most tokens in a whole episode after its prompt (default: 512, as in training; but with
    # --max_new_tokens, for --prompt and in a chat, all that the model's context holds)
    max_completion_length: int | None = None  # type: ignore[assignment]

    # Not a flag: it is true in the copy of the flags that a classifier's readers are given.
    has_head = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "max_predict_samples")
        self.reward_funcs = cast(list[str | Callable], console.listed(self.reward_funcs))
        self.reward_functions = self.reward_funcs
        self.image = cast(list[str], console.listed(self.image))
        if self.rescores:
            self._check_rescoring()
        else:
            self._check_input()
            self._check_images()
        if not self.data:
            self._check_without_data()
        self._check_output_and_rewards()
        self._check_episodes()

    @property
    def has_many_prompts(self) -> bool:
        """Whether the prompts are those of --data, or tasks that are made up as they are played."""
        makes_tasks = (self.environment_factory or self.agent) and self.prompt is None
        return bool(self.data or (makes_tasks and self.max_predict_samples))

    @property
    def has_input(self) -> bool:
        """Whether the flags give prompts to complete."""
        return self.has_many_prompts or self.prompt is not None

    @property
    def rescores(self) -> bool:
        """Whether the command only scores completions: those of --data, or of --output_file."""
        if not (self.metrics or self.reward_funcs or self.min_reward is not None):
            return False
        if self.data:
            return not self.model
        return bool(self.output_file) and not (self.has_input or self.way_flags)

    @property
    def only_reads_text(self) -> bool:
        """Whether one process scores files, and needs no tokenizer, reward or model for that."""
        needs_more = self.names_tokenizer or self.reward_funcs or needs_judge(self.metrics)
        return self.rescores and not needs_more and "WORLD_SIZE" not in os.environ

    @property
    def is_chat(self) -> bool:
        """Whether the prompts come from the terminal."""
        return not (self.has_input or self.rescores)

    @property
    def schema(self) -> Schema:
        return "labelled" if self.has_head else "examples"

    @property
    def scores_calls(self) -> bool:
        return "tool_call" in [*self.metrics, *self.reward_funcs]

    @property
    def names_tokenizer(self) -> bool:
        return bool(self.model or self.tokenizer_name or self.vocab_file)

    def check_labels(self) -> None:
        """Refuse the flags that do nothing with a classifier or a reward model."""
        useful = [*own_flags(ModelArguments), *own_flags(RecordArguments), *_LABELLING_FLAGS]
        useful = [name for name in useful if name not in _ONLY_FOR_WRITING]
        unused = self.changed(*(flag.name for flag in fields(self) if flag.name not in useful))
        if unused:
            raise UserError(
                f"{unused[0]} is not for {self.model}, which gives labels or scores, and writes no "
                "text. Leave it out."
            )

    def _check_rescoring(self) -> None:
        useful = ["data", "output_file", "cache_dir", "token", "allow_pickle", *_SCORING_FLAGS]
        if self.data:
            useful.append("overwrite_output_file")
        counts_tokens = needs_tokenizer([*self.metrics, *map(str, self.reward_funcs)])
        if counts_tokens or self.reward_funcs:
            useful += [name for name in own_flags(ModelArguments) if name != "load_in_4bit"]
        if self.reward_funcs:
            useful.append("precision")  # of a reward model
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
        for_data = [name for name in own_flags(RecordArguments) if name not in _RENDERING_FLAGS]
        for_data = [name for name in for_data if name not in _OPENING_FLAGS]
        for_data += own_flags(LabelColumnArguments)
        if not self.has_many_prompts:
            for_data += ["max_predict_samples", "max_concurrent_episodes"]
        # A Generator in Python has a chat's flags, and may be given many prompts.
        if not (self.is_chat or self.has_many_prompts):
            for_data.append("batch_size")
        unused = self.changed(*for_data)
        if unused:
            raise UserError(f"{unused[0]} needs --data.")

    def _check_input(self) -> None:
        if not self.model:
            raise UserError("Give --model: a Hub name or a folder.")
        if self.data and self.prompt is not None:
            raise UserError("Give either --prompt or --data.")
        inputs = "--data or --prompt"
        if self.environment_factory or self.agent:
            inputs = "--data, --prompt or, for tasks with no record, --max_predict_samples"
        if self.is_chat and (self.output_file or self.metrics):
            raise UserError(f"--output_file and --metrics need {inputs}.")
        if self.is_chat and self.changed("reward_funcs", "min_reward"):
            raise UserError(f"{self.changed('reward_funcs', 'min_reward')[0]} needs {inputs}.")
        has_rewards = self.reward_funcs or self.environment_factory or self.agent
        if self.min_reward is not None and not has_rewards:
            raise UserError("--min_reward needs --reward_funcs.")

    def _check_images(self) -> None:
        if self.image and self.has_many_prompts:
            raise UserError("--image is for --prompt or a chat. Records name their own images.")
        if self.image and self.agent:
            raise UserError("--image can't be used with --agent, which sends the model only text.")
        unused = self.changed(*_OPENING_FLAGS)
        # A Generator in Python has a chat's flags, and its messages may have images.
        if unused and not (self.image or self.data or self.is_chat):
            raise UserError(f"{unused[0]} needs --image or --data.")

    def _check_output_and_rewards(self) -> None:
        unused = self.changed("reward_weights")
        if not self.way_flags:
            unused += self.changed("call_timeout")
        if unused and not self.reward_funcs:
            raise UserError(f"{unused[0]} needs --reward_funcs.")
        if self.overwrite_output_file and not self.output_file:
            raise UserError("--overwrite_output_file needs --output_file.")

    def _check_episodes(self) -> None:
        if not self.way_flags:
            if self.max_completion_length:
                raise UserError("--max_completion_length is for episodes. Give --max_new_tokens.")
            return
        reasons = {
            "num_beams": "an episode's replies are drawn a token at a time",
            "stop_strings": "an episode goes on with all that the model wrote",
            "tools": "it lists tools that nothing would run",
        }
        for name, reason in reasons.items():
            if self.changed(name):
                raise UserError(f"--{name} can't be used with {self.way_flags[0]}: {reason}.")
        if self.max_new_tokens and self.max_turn_length:
            raise UserError("--max_new_tokens and --max_turn_length both limit a reply. Give one.")


# These say how a prompt is rendered, and so need no --data.
_RENDERING_FLAGS = ["template", "chat_template_kwargs", "system_prompt", "source_prefix"]
_RENDERING_FLAGS += ["max_source_length", "split_special_tokens"]


# These say how an image is opened, be it of --image or of a record.
_OPENING_FLAGS = ["max_pixels", "image_folder", "allow_image_urls"]


# These say how completions are scored, and change no text.
_SCORING_FLAGS = ["reward_funcs", "reward_weights", "min_reward", "call_timeout"]
_SCORING_FLAGS += own_flags(MetricArguments)


# A classifier takes these, and the flags for models and records but for those in the second list.
_LABELLING_FLAGS = ["prompt", "output_file", "overwrite_output_file", "max_predict_samples"]
_LABELLING_FLAGS += ["batch_size", "precision", *own_flags(LabelColumnArguments)]
_ONLY_FOR_WRITING = ["seed", "added_tokens", "source_lang", "target_lang", "source_prefix"]
_ONLY_FOR_WRITING += ["max_source_length", "add_t5_tags", *IMAGE_FLAGS]


def _score_files(
    args: Args,
    tokenizer: "transformers.PreTrainedTokenizerBase | None" = None,
    add_rewards: "Callable[[dict[str, Record]], None] | None" = None,
) -> "Scores":
    from packtrain.inference.generating import file_scoring

    return file_scoring.score_files(
        args,
        args.data,
        args.output_file,
        overwrite=args.overwrite_output_file,
        min_reward=args.min_reward,
        tokenizer=tokenizer,
        add_rewards=add_rewards,
    )


def _print_scores_of_files(args: Args) -> None:
    from packtrain.inference.generating import terminal

    print(terminal.score_table(_score_files(args)))


if __name__ == "__main__":
    if cli.parse(Args).only_reads_text:  # it would be done before torch had loaded
        cli.run(_print_scores_of_files, Args)
        sys.exit()
    cli.start(Args)

import contextlib
import dataclasses
import datetime
import functools
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from packtrain import distributed, rewarding, sampling
from packtrain.data.chat_formats import Message
from packtrain.data.prompts import Prompt, load_prompts, render_prompt
from packtrain.inference import classifying, metrics
from packtrain.inference.generating import chat, progress_file, rescoring, scoring, terminal
from packtrain.inference.generating.completions_file import Record
from packtrain.inference.generating.output_file import OutputFile
from packtrain.inference.generating.scores_file import Scores
from packtrain.inference.generating.tasks import Completion, Job, note_limits, tasks_for
from packtrain.inference.playing import episode_runner
from packtrain.inference.playing.episode_runner import Runner
from packtrain.inference.playing.episodes import Limits
from packtrain.methods import generator_chat
from packtrain.methods.generator import MAX_STREAMED_TOKENS
from packtrain.methods.generator import Generator as BaseGenerator
from packtrain.methods.generator_episodes import Player
from packtrain.methods.generator_labels import Labeller
from packtrain.model import model_files, tokenization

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


class Generator(BaseGenerator):
    """Writes completions with a model of any kind, which is loaded once, at the first call.

    For example: Generator(Args(model="runs/demo"))(["Why is the sea salty?"])
    """

    args: Args

    def __init__(self, args: Args) -> None:
        super().__init__(args, functools.partial(next_token_probabilities, args=args), args.image)
        for_labels = args.changed(*own_flags(LabelColumnArguments))
        if for_labels:
            raise UserError(f"{for_labels[0]} is for a classifier, and {args.model} is none.")
        if args.way_flags and self.kind != "causal":
            raise UserError(
                f"{args.way_flags[0]} is not for {args.model}, "
                f"which is a {self.kind} diffusion model."
            )

    def __call__(self, prompts: Sequence[str | list[Message]]) -> list[str]:
        if self.args.way_flags:
            raise UserError(
                f"A Generator plays no episodes. For {self.args.way_flags[0]}, call main."
            )
        return super().__call__(prompts)


@contextlib.contextmanager
def _opened(args: Args) -> Iterator[tuple[Generator, Runner]]:
    """The model, which is not loaded yet, and the runner of any tools, environment or agent."""
    generator = Generator(args)
    with episode_runner.open_runner(args) as runner:
        generator.tools = runner.way.tools or generator.tools
        yield generator, runner


def _limits(args: Args) -> Limits:
    """An episode's limits. Those of one that nobody watches are training's."""
    tokens = args.max_completion_length
    turn_tokens = args.max_turn_length or args.max_new_tokens
    if args.has_many_prompts and not args.max_new_tokens:
        tokens = tokens or EpisodeArguments.max_completion_length
    elif not tokens:
        turn_tokens = turn_tokens or MAX_STREAMED_TOKENS
        tokens = sys.maxsize
    limits = episode_runner.limits_of(args)
    return dataclasses.replace(limits, tokens=tokens, turn_tokens=turn_tokens)


# ---------------------------------------------------------------- completing --data or --prompt


def _generate(
    generator: Generator, runner: Runner, world: distributed.World, output: OutputFile | None
) -> Scores:
    """Complete the prompts, and then reward, score and write the completions."""
    args = generator.args
    tokenizer = generator.tokenizer
    step_counts = generator.step_counts
    is_watched = not args.has_many_prompts
    rewards = _open_rewards(args, tokenizer)
    progress = None
    if output and not is_watched:
        prompts, progress = progress_file.take_up(
            output.path,
            world,
            functools.partial(_read_prompts, generator),
            functools.partial(_digest, args, rewards),
            args.overwrite_output_file,
        )
    else:
        prompts = _read_prompts(generator, Start())
    metrics.check_references(args.metrics, prompts, tokenizer)
    rewards.check(prompts)
    rewards.load()

    player = None
    if args.way_flags:
        date = progress.start.date if progress else None
        player = Player(generator, runner, prompts, _limits(args), rewards, date)
        if args.min_reward is not None and not player.gives_rewards:
            raise UserError(
                "--min_reward needs --reward_funcs, as the environment gives no reward."
            )
    writer = player or generator
    write = writer.stream if is_watched else writer.write

    job = Job(tasks_for(prompts, args.num_return_sequences), tokenizer, world, progress)
    generator.load()  # before the clock starts
    prints_records = not (is_watched or output)
    with job.printed_if_stopped(step_counts) if prints_records else contextlib.nullcontext():
        seconds = {steps: job.complete(write, steps, not is_watched) for steps in step_counts}
        completions = job.completions(step_counts)
        scored = [] if player else _score_with_models(completions, rewards, world)
        if world.rank > 0:  # the first process scores and writes
            return {}
        records = [completion.as_record(tokenizer) for completion in completions]
        if not is_watched:
            note_limits(records)
        if player:  # it rewards each episode as that ends
            player.check_any_is_left(records)
        else:
            _add_rewards(records, completions, rewards, scored)

    has_rewards = bool(args.reward_funcs) or any(one.get("reward") is not None for one in records)
    kept = scoring.worth_training_on(records, args.min_reward)
    try:
        scores = scoring.score_records(records, args, tokenizer, has_rewards)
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
    """The prompts, as they were read when the job began."""
    args = generator.args.with_values(old_reading=start.old_reading)
    if args.prompt is not None:
        return [generator.render(args.prompt)]
    if not args.data:  # the environment makes up the tasks, so each begins as a blank message
        opening = [{"role": "user", "content": ""}]
        blank = render_prompt(args, generator.tokenizer, opening, generator.tools, start.date)
        numbers = range(1, (args.max_predict_samples or 0) + 1)
        return [dataclasses.replace(blank, where=f"task {number}") for number in numbers]
    if args.min_reward is not None and not (args.dataset_split or start.old_reading):
        args = args.with_values(dataset_split="train")  # what is kept will be trained on
    prompts = load_prompts(args, generator.tokenizer, generator.tools, date=start.date)
    return prompts[: args.max_predict_samples]


def _digest(args: Args, rewards: rewarding.Rewards, prompts: list[Prompt]) -> str:
    """A hash of all that decides the completions' text, which a progress file stores.

    It leaves out the rest, so a stopped job can go on with another batch size or a mended reward.
    But episodes are rewarded as they end, and their environments read the records' columns.
    """
    ignored = {"model", "data"}  # their contents count, and not their names
    ignored |= {"output_file", "overwrite_output_file", "batch_size", "cache_dir", "token"}
    ignored |= {"max_concurrent_episodes", "episode_timeout", *_SCORING_FLAGS}
    names = sorted(flag.name for flag in fields(args) if flag.name not in ignored)
    flags = [(name, getattr(args, name)) for name in names if args.changed(name)]
    input_ids = [prompt.input_ids for prompt in prompts]
    described = repr((model_files.model_identity(args.source), flags, input_ids))
    if args.way_flags:
        named = list(map(name_of, args.reward_funcs)), args.reward_weights
        described += repr((named, [prompt.columns for prompt in prompts]))
        described += "".join(rewards.model_identities)
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _open_rewards(args: Args, tokenizer: transformers.PreTrainedTokenizerBase) -> rewarding.Rewards:
    funcs, weights, timeout = args.reward_funcs, args.reward_weights, args.reward_timeout
    rewards = rewarding.Rewards(funcs, weights, tokenizer, timeout, args.source, args.precision)
    if args.rescores and args.changed("precision") and not rewards.models:
        raise UserError("--precision does nothing when a file is scored again without a model.")
    return rewards


def _score_with_models(
    completions: list[Completion], rewards: rewarding.Rewards, world: distributed.World
) -> list[rewarding.ModelScores]:
    """What any reward models say. Each process scores the completions that it wrote."""
    if not rewards.models:
        return []
    writers = [completion.task.prompt_index % world.size for completion in completions]
    own = [one for one, rank in zip(completions, writers, strict=True) if rank == world.rank]
    scored = rewards.score_replies([one.task.prompt for one in own], [one.text for one in own])
    by_rank = [iter(share) for share in world.gather(scored)]
    return [next(by_rank[rank]) for rank in writers]


def _add_rewards(
    records: list[Record],
    completions: list[Completion],
    rewards: rewarding.Rewards,
    scored: list[rewarding.ModelScores],
) -> None:
    prompts = [completion.task.prompt for completion in completions]
    texts = [completion.text for completion in completions]
    ids = [completion.ids for completion in completions]
    scoring.add_rewards(
        records, lambda part: rewards(prompts[part], texts[part], ids[part], scored=scored[part])
    )


def _are_worth_reporting(scores: Scores, args: Args) -> bool:
    """Whether the scores hold more than one figure of seconds."""
    is_scored = args.rescores or args.metrics or args.reward_funcs
    has_episodes = args.way_flags and args.has_many_prompts
    return bool(scores) and bool(is_scored or has_episodes or len(scores) > 1)


# ---------------------------------------------------------------- the four commands


@contextlib.contextmanager
def _as_job(args: Args, world: distributed.World, noun: str) -> Iterator[OutputFile | None]:
    """Join the job's other processes, and claim any --output_file, whose lines are `noun`s."""
    output = OutputFile(Path(args.output_file), noun) if args.output_file else None
    with contextlib.ExitStack() as held:
        if world.size > 1:  # only text is exchanged, and one process may finish long before another
            dist.init_process_group("gloo", timeout=datetime.timedelta(days=7))
            held.callback(dist.destroy_process_group)
        if output:
            world.on_rank_zero(lambda: held.enter_context(output.claim()))
            world.on_rank_zero(lambda: output.check(args, args.overwrite_output_file))
        distributed.tune_process(distributed.pick_device())
        yield output


def _run_job(args: Args, world: distributed.World) -> Scores:
    """Complete --data or --prompt, as one of the job's processes."""
    with _as_job(args, world, "completion") as output, _opened(args) as (generator, runner):
        return _generate(generator, runner, world, output)


def _label(args: Args, world: distributed.World) -> Scores:
    """Have a classifier or a reward model label --data, --prompt, or each line of the input."""
    args.check_labels()
    with _as_job(args, world, "record") as output:
        head = classifying.TrainedHead(args.source, args.precision, args.batch_size)
        labeller = Labeller(args.with_values(has_head=True), head)
        if args.data:
            limit, overwrite = args.max_predict_samples, args.overwrite_output_file
            return labeller.label_data(world, output, limit, overwrite)
        if args.prompt is not None:
            labeller.label_text(args.prompt, "--prompt", output)
        else:
            labeller.label_typed_lines()
    return {}


def _rescore(args: Args) -> Scores:
    """Score files, with any tokenizer and rewards that the flags name."""
    tokenizer = tokenization.load_tokenizer(args.source) if args.names_tokenizer else None

    def add_rewards(records: dict[str, Record]) -> None:
        rescoring.add_rewards(records, functools.partial(_open_rewards, args), tokenizer)

    return _score_files(args, tokenizer, add_rewards if args.reward_funcs else None)


def _chat(args: Args) -> None:
    """Answer what the user types."""
    unused = args.changed("batch_size", "num_return_sequences")
    if unused:
        raise UserError(f"{unused[0]} needs --data.")
    if not args.image and (unused := args.changed(*_OPENING_FLAGS)):
        raise UserError(f"{unused[0]} needs --image or --data.")
    with _opened(args) as (generator, runner):
        if len(generator.step_counts) > 1:
            raise UserError("A chat takes one value of --num_inference_diffusion_steps.")
        if args.way_flags:
            no_rewards = rewarding.Rewards([], [], generator.tokenizer)
            player = Player(generator, runner, [generator.render("?")], _limits(args), no_rewards)
            opening = generator_chat.with_episodes(player)
        else:
            opening = generator_chat.with_model(generator)
        with opening as partner:
            chat.converse(partner)


def main(args: Args) -> dict[str, float]:
    """Do what the flags say, and return the scores, with `seconds`.

    With several numbers of diffusion steps, a score's key is such as rouge1/10.
    """
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    rank = int(os.environ.get("RANK", 0))
    world = distributed.World(rank=rank, size=int(os.environ.get("WORLD_SIZE", 1)))
    if world.size > 1 and not (args.has_many_prompts and args.model):
        raise UserError("Several processes need --model and --data. Run this with plain python.")
    if not args.rescores and classifying.has_head(args.source):
        scores = _label(args, world)
        if scores:  # without a file, the standard output holds only the records
            print(terminal.score_table(scores), file=sys.stdout if args.output_file else sys.stderr)
        return scoring.flattened(scores)
    if args.is_chat:
        _chat(args)
        return {}
    scores = _rescore(args) if args.rescores else _run_job(args, world)
    if _are_worth_reporting(scores, args):
        print(terminal.score_table(scores))
    return scoring.flattened(scores)


if __name__ == "__main__":
    cli.run(main, Args)
