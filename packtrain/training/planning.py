"""From the flags to a run that is ready: packed, sharded, compiled, and fitted to the memory.

None of those choices changes a result, so they are made here, unless a flag fixes them. A script
goes through four calls:

    with planning.open_run(args) as setup:
        setup.load_data()  # or load_prompts()
        net = SomeLoss(setup.load_model())
        run, batcher = setup.prepare(net, forward_backward)
"""

import contextlib
import dataclasses
import errno
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from transformers import PreTrainedModel

from packtrain import console, disk
from packtrain.data import batches, images, sources, templates
from packtrain.data.batches import Batch, Batcher, Step
from packtrain.data.prompts import Prompt
from packtrain.data.rows import Row, divide
from packtrain.data.sources import Data
from packtrain.distributed import World
from packtrain.flags.run import Start
from packtrain.flags.specs import ParallelDims
from packtrain.flags.training import TrainingArguments
from packtrain.inference import metrics
from packtrain.model import configs, heads, kinds, loading, products, tokenization
from packtrain.model.compiling import is_out_of_memory
from packtrain.model.loading import LoadOptions
from packtrain.model.nets import Net
from packtrain.model.origin import origin_of
from packtrain.parallel import fsdp, parallelize, process_groups
from packtrain.training import (
    compile_choice,
    costs,
    evaluation,
    image_runs,
    memory_check,
    reporting,
    run_folder,
    speedups,
    step_size,
    summary,
)
from packtrain.training.compile_choice import ForwardBackward
from packtrain.training.frozen_models import Frozen
from packtrain.training.identity import identity
from packtrain.training.memory_fit import MemoryPlan
from packtrain.training.results import ResultFiles
from packtrain.training.runs import MakeStep, Run, Score

_Args = TypeVar("_Args", bound=TrainingArguments)
_Net = TypeVar("_Net", bound=Net)
# worst_rows(count) makes that many rows, each as costly as one can be, alike on every rank.
WorstRows = Callable[[int], list[Row]]

_OUT_OF_MEMORY = (
    "Out of memory. These help, and change no result: --micro_batch_size 1, "
    "--gradient_checkpointing, more processes, --cpu_offload. These help, but change the result: "
    "--use_lora, --load_in_4bit, --optim adamw_8bit or adafactor, --precision bf16 and a lower "
    "--max_seq_length."
)


@contextlib.contextmanager
def open_run(
    args: _Args,
    dims: ParallelDims | None = None,
    *,
    log_files: Sequence[str] = (),
    float64: bool = False,
) -> Iterator["Setup[_Args]"]:
    """Join the other processes, lock the run folder, and read the model's config and tokenizer.

    A script with flags for model parallelism gives `dims`. One that writes files of its own into
    the run folder names them in `log_files`, so that a user's file in their way is found at once.
    `float64` says that the method needs a device with that type.
    """
    launching = process_groups.launch(
        dims or ParallelDims(),
        precision=args.precision,
        sharding=args.sharding,
        cpu_offload=args.cpu_offload,
        float64=float64,
    )
    with launching as world, _explaining_limits(args), contextlib.ExitStack() as stack:
        if args.report_to and (args.eval_only or args.dry_run):
            console.notice("--report_to logs training, and there is none to log.")
        reporting.check_reporters(args.report_to)
        metrics.check_metrics(args.metrics, has_references=True)

        start = Start()
        if args.output_dir and not args.dry_run:
            launchers = run_folder.launchers_of_job(world)
            claiming = run_folder.claim(args, launchers, log_files)
            world.on_rank_zero(lambda: stack.enter_context(claiming))
            start = world.on_rank_zero(lambda: run_folder.read_start(args, launchers))
        stack.enter_context(products.at_full_rate(world.device))
        yield Setup(args, world, stack, start, can_split_rows=dims is not None)


@contextlib.contextmanager
def _explaining_limits(args: TrainingArguments) -> Iterator[None]:
    """Turn a full memory or a full disk into a message that says what to do."""
    carry_on = run_folder.how_to_carry_on(args)
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise console.UserError(_OUT_OF_MEMORY) from error
        raise
    except disk.WriteError as error:
        raise console.UserError(f"{error}\n{carry_on}") from error
    except OSError as error:
        if error.errno in (errno.EFBIG, errno.ENOSPC, errno.EDQUOT):
            raise console.UserError(f"{error.strerror}. Make room.\n{carry_on}") from error
        raise


def plain_step(batcher: Batcher, rows: list[Row], step_number: int) -> Step[Batch]:
    """Cut the rows into micro-batches as they are. It is prepare()'s default make_step."""
    return batcher(rows)


class Setup(Generic[_Args]):
    """A run before it is ready. All ranks call each method."""

    data: Data  # set by load_data() or load_prompts(), or by a script that has its own

    def __init__(
        self,
        args: _Args,
        world: World,
        stack: contextlib.ExitStack,
        start: Start,
        can_split_rows: bool,
    ) -> None:
        self.args = args
        self.world = world
        self.start = start
        self.source = dataclasses.replace(
            args.source, legacy=start.legacy, old_reading=start.old_reading
        )
        self.tuning = dataclasses.replace(args.tuning, token_rows=start.token_rows)
        self.config = configs.load_config(self.source)
        self.tokenizer = tokenization.load_tokenizer(self.source)
        # A script adds here, under "--flag", what else a resume must leave as it is.
        self.identity: dict[str, object] = {}
        self._stack = stack
        self._can_split_rows = can_split_rows
        self._load_options = LoadOptions()
        self._frozen: list[Frozen] = []
        self._loaders: list[Callable[[], object]] = []
        self._frozen_bytes = 0.0
        self._checked_frozen_bytes = 0.0  # as they were when the memory was last checked

    def require_causal(self) -> None:
        """Refuse an encoder or a diffusion model now, and not after the data is tokenized."""
        if not self.start.old_reading:
            kinds.check_causal(self.source, self.config)

    # ------------------------------------------------------------ the data

    def load_data(
        self,
        args: _Args | None = None,
        row_length: int | None = None,
        options: LoadOptions | None = None,
    ) -> Data:
        """Read --data as packed rows that the model can take.

        Where the model decides a data flag's default, a script gives a copy of its `args` with that
        filled in. The run then has those flags, and stores them.

        Before hours of tokenizing, it checks that the weights fit the device. So it takes any
        `options` that load_model() will be given.
        """
        self.args = args = args or self.args
        self._load_options = options or LoadOptions()
        loading.check_kind(self.source, self.config, self._load_options)
        if not args.dry_run:
            self._refuse_what_cannot_fit(row_length=0)
        known_labels = None
        if self._load_options.classifies:
            read_labels = heads.trained_labels if args.eval_only else heads.stored_labels
            known_labels = read_labels(self.source, self.config)
        self.data = sources.open_data(
            args,
            self.tokenizer,
            row_length or configs.sequence_limit(self.config, args.max_seq_length),
            loading.vocabulary_size(self.source, self.config, self.tokenizer),
            check_length=functools.partial(configs.sequence_limit, self.config),
            longest_example=None if row_length else configs.longest_example(self.config),
            start=self.start,
            known_labels=known_labels,
        )
        args.check_splits(self.data.splits)
        self._note_images()
        evaluation.check_references(args, self.data)
        self._size_steps()
        return self.data

    def load_prompts(
        self, max_completion_length: int, tools: templates.Tools = ()
    ) -> dict[str, list[Prompt]]:
        """Read --data as prompts, by split, for a script in which the model writes the replies.

        In self.data each prompt is a row, and max_seq_length has room for the longest with a reply.
        """
        args, config = self.args, self.config
        self.require_causal()
        loading.check_kind(self.source, config)
        limit = self._length_limit()
        self.data, prompts = sources.open_prompts(
            args, self.tokenizer, limit - 1, tools, start=self.start
        )
        args.check_splits(self.data.splits)
        if args.row_tokens:
            raise console.UserError("--row_tokens can't apply: only prompts are read.")
        self._note_images()
        self._size_steps()

        every_prompt = [prompt for split in prompts.values() for prompt in split]
        lengths = [len(prompt.input_ids) + max_completion_length for prompt in every_prompt]
        cramped = sum(length > limit for length in lengths)
        if cramped:
            console.notice(
                f"the limit of {limit:,} tokens leaves {cramped:,} of the prompts "
                f"less room than --max_completion_length {max_completion_length}."
            )
        self.data.max_seq_length = min(limit, max(lengths))
        return prompts

    def lengthen_rows(self, tokens: int) -> None:
        """After load_prompts(): make room for this many more tokens in a row, within its limit."""
        self.data.max_seq_length = min(self._length_limit(), self.data.max_seq_length + tokens)

    def _length_limit(self) -> int:
        """The most tokens that a prompt and its replies may have."""
        wanted = self.args.max_seq_length or configs.position_limit(self.config)
        return configs.sequence_limit(self.config, wanted)

    def _note_images(self) -> None:
        """Check the flags and the model against the data's images, or its lack of any."""
        image_runs.check_flags(self.args, self.world, self.data)
        if self.data.processor:
            image_runs.fit_config(self.config, self.data.processor, self.args)
            self.tuning = dataclasses.replace(self.tuning, has_images=True)

    def _size_steps(self) -> None:
        """Fill in the flags that size a step, in the run's copy of them, and divide the rows."""
        splits = self.data.splits
        labels = self.data.labels
        self.args = self.args.with_values(num_train_epochs=step_size.epochs(self.args, labels))
        size = step_size.choose(self.args, self.start, splits.get("train"), labels)
        self.args = self.args.with_values(**size._asdict())
        if size.row_tokens and "train" in splits:
            is_plain_text = self.data.prompts and self.data.prompts.continuation
            cuts_text = is_plain_text and not (self.data.has_prompts or self.args.max_seq_length)
            splits["train"] = divide(splits["train"], size.row_tokens, bool(cuts_text))

    # ------------------------------------------------------------ the models

    def load_model(self, options: LoadOptions | None = None) -> PreTrainedModel:
        """Open --model, with any adapter. Its weights stay in their files until prepare().

        The data decides the model's stop tokens and what an adapter must learn. So --data is read
        first, if the script has loaded none.
        """
        if not hasattr(self, "data"):
            self.load_data()
        self._load_options = options or LoadOptions()
        self._refuse_what_cannot_fit(self._longest_row())
        return loading.load_model(
            self.source,
            self.tuning,
            self.config,
            self.tokenizer,
            with_weights=not self.args.dry_run,
            stop_token_ids=self.data.stop_token_ids,
            rows=self.data.splits.get("train"),
            options=self._load_options,
        )

    def load_frozen(self, flag: str, load_in_4bit: bool | None = None, remedy: str = "") -> Frozen:
        """Open the second model that a flag names, such as a teacher.

        prepare() places and checks it as it does the first. It is never trained or saved. Run it
        inside its call(), since it may be sharded.
        """
        args = self.args
        source = self.source.another(getattr(args, flag), load_in_4bit)
        frozen = Frozen(
            flag,
            source,
            self.tokenizer,
            seed=args.seed,
            with_weights=not args.dry_run,
            remedy=remedy,
        )
        frozen.check_no_larger()
        memory = costs.Memory.of(
            frozen, costs.Size.of(frozen), self.world, "none", args.cpu_offload
        )
        self._frozen_bytes += memory.weights + memory.working
        is_quantized = "quantization_config" in vars(frozen.model.config)
        self.identity[f"--{flag}"] = [origin_of(frozen.model).identity, is_quantized]
        self._frozen.append(frozen)
        return frozen

    def hold_beside(self, size_in_bytes: float, load: Callable[[], object]) -> None:
        """Count in the memory plan something that every process holds, such as a reward model.

        prepare() calls `load`, unless the run is a dry one.
        """
        self._frozen_bytes += size_in_bytes
        if not self.args.dry_run:
            self._loaders.append(load)

    def place(self, net: Net, check_rows: Callable[[list[Row]], object] | None = None) -> None:
        """Pack a net's attention, load this process's part of its weights, and check the result."""
        args, world, processor = self.args, self.world, self.data.processor
        speedups.pack_attention(net, args.execution, world, self.data.max_seq_length, processor)
        if args.dry_run:
            return
        initial_weights = loading.initial_weights(net.model, args.seed)
        # A frozen tower is not sharded, or every micro-batch would gather it, even for kept images.
        unsharded = image_runs.frozen_weights(net) if processor else set()
        fsdp.shard(net, world, initial_weights, parallelize.split, args.cpu_offload, unsharded)
        if processor:
            image_runs.attach(net)
        speedups.check_packing(net, world, args.execution, check_rows, processor)

    def _longest_row(self) -> int:
        return min(self.data.max_seq_length, max(self.data.tokens.values()))

    def _refuse_what_cannot_fit(self, row_length: int) -> None:
        args = self.args
        check = memory_check.MemoryCheck(
            args=args,
            world=self.world,
            config=self.config,
            tokenizer=self.tokenizer,
            settings=memory_check.Settings(
                self.source, self.tuning, args.execution, args.optim, args.cpu_offload
            ),
            load_options=self._load_options,
            frozen_bytes=self._frozen_bytes,
            can_split_rows=self._can_split_rows,
        )
        check.refuse_what_cannot_fit(row_length)
        self._checked_frozen_bytes = self._frozen_bytes

    # ------------------------------------------------------------ the run

    def prepare(
        self,
        net: _Net,
        forward_backward: ForwardBackward,
        *,
        make_step: MakeStep = plain_step,
        score: Score | None = None,
        share_prefixes: bool = True,
        block_diag_attn: bool = True,
        worst_rows: WorstRows | None = None,
        check_rows: Callable[[list[Row]], object] | None = None,
        lines: Mapping[str, str] | None = None,
    ) -> tuple[Run[_Args, _Net], Batcher]:
        """Pack, shard, check and compile the net, fit it to the memory, and print the summary.

        forward_backward(run, step, 0) is tried here, to measure memory and check compiled code.
        make_step(batcher, rows, step_number) makes a step's data. By default it is batcher(rows).
        score(run, batcher, split) scores a split, in place of evaluation.causal_scores().
        worst_rows is for a script whose rows are not those of the data.
        check_rows is for a net that takes no Batch, as in speedups.check_packing().
        lines join the printed plan, or replace its lines of the same names.
        """
        if not self.args.global_batch_size:  # the script made its data by itself
            self.args = self.args.with_values(global_batch_size=self.args.batch_size)
        args, world, data = self.args, self.world, self.data
        if self._frozen_bytes != self._checked_frozen_bytes:  # one came after load_model()
            self._refuse_what_cannot_fit(self._longest_row())
        for frozen in self._frozen:
            frozen.check(data)
            frozen.check_images(data)

        # These three look at the whole model, so they come before it is split.
        run_identity = identity(args, self.start, net.model, data) | self.identity
        model_size = costs.Size.of(net, data.largest_image)
        flops = costs.Flops.of(net.model)

        self.place(net, check_rows)
        for frozen in self._frozen:
            self.place(frozen)
        for load in self._loaders:
            load()
        batcher = speedups.causal_batcher(
            net, world, args.execution, block_diag_attn, share_prefixes, self._frozen
        )
        memory = MemoryPlan(
            args=args,
            world=world,
            net=net,
            batcher=batcher,
            row_length=max(data.max_seq_length, data.longest_record),
            model_size=model_size,
            frozen_bytes=self._frozen_bytes,
        )
        run = Run(
            args=args,
            world=world,
            net=net,
            data=data,
            start=self.start,
            stack=self._stack,
            identity=run_identity,
            memory=memory,
            flops=flops,
            result_files=ResultFiles(args, net, data, self._load_options),
            step_maker=make_step,
            scorer=functools.partial(_evaluated, score or evaluation.causal_scores),
        )

        why_eager = self._wrap_layers(run)
        why_eager = _fit_and_check(run, forward_backward, worst_rows) or why_eager
        if data.processor:  # only now, so that no trial's features are kept
            image_runs.keep_features([net, *self._frozen], args)
        summary.print_plan(run, why_eager, share_prefixes, lines or {})
        return run, batcher

    def _wrap_layers(self, run: Run) -> str | None:
        """Compile or fuse the layers of all models. Returns why they are eager, if they are."""
        args, world = self.args, self.world
        reason = compile_choice.why_not_compiled(run)
        if not any(world.gather(reason)):
            run.net.compiler.enable()
        speedups.wrap_layers(run.net, args.execution, world)
        for frozen in self._frozen:
            speedups.wrap_frozen_layers(frozen, run.net, args.attention, world)
        if run.net.compiler.enabled:
            return None
        return reason or "as on another process"


def _evaluated(score: Score, run: Run, batcher: Batcher, split: str) -> dict[str, float]:
    """Call a script's score() without gradients or dropout."""
    with evaluation.evaluating(run.net):
        return score(run, batcher, split)


def _fit_and_check(
    run: Run[Any, Any], forward_backward: ForwardBackward, worst_rows: WorstRows | None
) -> str | None:
    """Fit the run to the memory, and check compiled code. Returns why it is eager now."""
    make_rows = worst_rows or functools.partial(_unshared_rows, run.data)
    if run.data.processor:
        make_rows = image_runs.TrialRows(run.net, run.data, make_rows)

    def trial(count: int) -> Callable[[], object]:
        step = run.make_step(run.batcher, make_rows(count), 0)
        return functools.partial(forward_backward, run, step, 0)

    run.memory.fit(trial)
    if not (run.net.compiler.enabled and run.trains):
        return None

    count = min(run.batcher.size * run.world.dp_size, run.args.rows_per_step)
    has_targets = run.data.splits["train"].supervised  # prompts alone have none
    rows = run.rows_of(1)[:count] if has_targets and not worst_rows else make_rows(count)
    difference = compile_choice.compiled_difference(run, forward_backward, rows)
    if not difference:
        return None
    console.notice(
        f"compiled code gave a wrong result here ({difference}), so the run is eager, and slower."
    )
    run.net.compiler.enabled = False
    run.memory.fit(trial)  # eager layers take more memory
    return "compiled code gave a wrong result"


def _unshared_rows(data: Data, count: int) -> list[Row]:
    """Make full rows of one example each, with nothing to share and every token a target."""
    real = batches.split_row(data.splits["train"][0])[0]  # for the columns that a loss may read
    # Any frozen model knows the tokens up to the largest of a real example.
    vocab_size = images.plain_ids(real["input_ids"]).max() + 1
    tokens = np.random.RandomState(0).randint(vocab_size, size=(count, data.max_seq_length))
    return [real | batches.example(ids, [-100, *ids[1:]]) for ids in tokens]
