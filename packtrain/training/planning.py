"""From the flags to a run that is ready: packed, sharded, compiled, and in micro-batches that fit the memory.

None of those choices changes a result, so they are made here from the device and the run. Flags override them.
"""

import contextlib
import copy
import dataclasses
import functools
import gc
import io
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from typing_extensions import TypeVar

from packtrain import console
from packtrain.data import batches
from packtrain.data.batches import Step
from packtrain.data.rows import Row
from packtrain.data.sources import Data
from packtrain.distributed import World
from packtrain.flags.data import DataArguments
from packtrain.flags.run import RunArguments
from packtrain.flags.specs import ExecutionSpec, ModelSource, ParallelDims, TuningSpec
from packtrain.inference import decoding, sampling
from packtrain.model import configs, families, loading, losses, products, tokenization
from packtrain.model.compiling import is_out_of_memory
from packtrain.model.loading import LoadOptions
from packtrain.model.nets import Net
from packtrain.model.origin import origin_of
from packtrain.parallel import fsdp, parallelize, process_groups
from packtrain.training import costs, optimization, runs, speedups
from packtrain.training.runs import Run

_T = TypeVar("_T")
# A script's, given the step and its number.
_ForwardBackward = Callable[[Run, Step[_T], int], Tensor]

# From an H100. Doubling a micro-batch of 16,384 tokens gained 2%, for 20 GB.
_MOST_TOKENS = 16_384
# A cold compile takes about a minute, and saves about 40% of a step.
_SECONDS_TO_REPAY = 150
# Eager, small models are bound by launching kernels, and large ones reach about 30% of the GPU's peak.
_EAGER_TOKENS_PER_SECOND, _EAGER_SHARE_OF_PEAK = 45_000, 0.3
# On a CPU, products run at full speed from here on, and a longer micro-batch only takes more memory.
_ENOUGH_ON_CPU = 640
_USABLE = 0.9  # of the free memory; the rest is for fragmentation


class _Batcher(Protocol[_T]):
    size: int  # rows in a micro-batch

    def __call__(self, rows: list[Row], /) -> Step[_T]: ...


_B = TypeVar("_B", bound=_Batcher[Any], default=batches.Batcher)
_WorstRows = Callable[[int], list[Row]]  # that many rows, each as costly as one can be

# ---------------------------------------------------------------- setting up


@contextlib.contextmanager
def open_run(
    args: RunArguments, dims: ParallelDims = ParallelDims(), float64: bool = False
) -> Iterator["Setup"]:
    """Join the other processes, hold the run folder, and read the model's config and tokenizer."""
    with (
        process_groups.launch(
            dims,
            precision=args.precision,
            sharding=args.sharding,
            cpu_offload=args.cpu_offload,
            float64=float64,
        ) as world,
        runs.guarded(args, world) as stack,
    ):
        stack.enter_context(products.at_full_rate(world.device))
        yield Setup(args, world, stack)


def source_of(args: RunArguments) -> ModelSource:
    """--model, as this run opened it when it first started."""
    return dataclasses.replace(args.source, legacy=args.run_start.legacy)


def tuning_of(args: RunArguments) -> TuningSpec:
    """What is trained, with the embedding rows that the run fixed when it first started."""
    return dataclasses.replace(args.tuning, token_rows=args.run_start.token_rows)


class Setup:
    """A run before it is ready. A script calls load_model(), gives the model its loss, and calls prepare()."""

    def __init__(self, args: RunArguments, world: World, stack: contextlib.ExitStack) -> None:
        self.args, self.world, self.stack = args, world, stack
        self.config = configs.load_config(args.source)
        self.tokenizer = tokenization.load_tokenizer(args.source)
        self.identity: dict[str, object] = {}  # what else a resume must leave as it is, by flag
        self._load_options = LoadOptions()
        self._frozen: list[Frozen] = []
        self._beside = 0.0  # the bytes of frozen models

    @functools.cached_property
    def data(self) -> Data:
        """--data as packed rows, read when it is first used. A script may set its own before that."""
        assert isinstance(self.args, DataArguments)
        if not self.args.dry_run:  # the weights alone, before hours of tokenizing
            refuse_what_cannot_fit(
                self.args, self.world, self.config, self.tokenizer, beside=self._beside
            )
        return runs.load_data(self.args, self.config, self.tokenizer)

    def load_model(self, options: LoadOptions = LoadOptions()) -> PreTrainedModel:
        """--model, with any adapter. Its weights are still in their files."""
        args, data, self._load_options = self.args, self.data, options
        self._refuse_what_cannot_fit()
        rows = data.splits.get("train")
        return loading.load_model(
            source_of(args),
            tuning_of(args),
            self.config,
            self.tokenizer,
            with_weights=not args.dry_run,
            stop_token_ids=data.stop_token_ids,
            rows=rows,
            options=options,
        )

    def _refuse_what_cannot_fit(self) -> None:
        row = min(self.data.max_seq_length, max(self.data.tokens.values()))
        model = (self.config, self.tokenizer)
        refuse_what_cannot_fit(
            self.args, self.world, *model, beside=self._beside, row=row, options=self._load_options
        )

    def load_frozen(
        self, flag: str, load_in_4bit: bool | None = None, remedy: str = ""
    ) -> "Frozen":
        """The second model that a flag names, such as a teacher. prepare() places and checks it as it does the first.

        It is never trained or saved. Run it by net.call(), since it may be sharded.
        """
        source = source_of(self.args).another(getattr(self.args, flag), load_in_4bit)
        net = Frozen(self.args, self.tokenizer, flag, source, remedy)
        if (
            set(range(net.shared_tokens, len(net.tokenizer)))
            - net.tokenizer.added_tokens_decoder.keys()
        ):
            raise console.UserError(
                f"{net.name} has a larger vocabulary than --model. {net.remedy}"
            )
        memory = costs.Memory.of(net, costs.Size.of(net), self.world, "none", self.args.cpu_offload)
        self._beside += memory.weights + memory.working
        if "data" in vars(self):  # or else load_model() is still to come, and checks
            self._refuse_what_cannot_fit()
        self.identity[f"--{flag}"] = [
            origin_of(net.model).identity,
            "quantization_config" in vars(net.model.config),
        ]
        self._frozen.append(net)
        return net

    def prepare(
        self,
        net: Net,
        forward_backward: _ForwardBackward[Any],
        batcher: Callable[[batches.Batcher], _B] = lambda plain: plain,  # type: ignore[assignment, return-value]
        *,
        worst_rows: _WorstRows | None = None,
        check_rows: Callable[[list[Row]], object] | None = None,
        **lines: str,
    ) -> tuple[Run, _B]:
        """Pack, shard, check and compile the net, fit its micro-batches to the memory, and print the plan.

        batcher(the plain one) makes a script's own. A script whose rows are not those of the data gives its
        worst_rows, and a net that takes no Batch gives check_rows, as for speedups.check_packing().
        `lines` join the plan.
        """
        args, world, data = self.args, self.world, self.data
        for frozen in self._frozen:
            frozen.check(data)
        run = Run(args, world, self.stack, net, data, self._load_options)
        run.identity |= self.identity
        run.flops, run.beside = costs.Flops.of(net.model), self._beside
        place(net, args, world, data.max_seq_length, check_rows)
        for frozen in self._frozen:
            place(frozen, args, world, data.max_seq_length)

        apart, share = (
            vars(args).get(name, True) for name in ("block_diag_attn", "share_prefixes")
        )
        made = batcher(
            speedups.causal_batcher(net, world, args.execution, apart, share, self._frozen)
        )
        compile_if_it_pays(run)
        for frozen in self._frozen:
            speedups.wrap_frozen_layers(frozen, net, args.attention, world)
        fit_pass_to_memory(run, made, forward_backward, worst_rows)
        print_plan(run, made, **lines)
        return run, made


class Frozen(losses.WithoutDropout):
    """The second model that a flag names. It must read the data's tokens as --model does."""

    def __init__(
        self,
        args: RunArguments,
        tokenizer: PreTrainedTokenizerBase,
        flag: str,
        source: ModelSource,
        remedy: str = "",
    ) -> None:
        """`args` and `tokenizer` are the run's, and `source` is this model's own."""
        try:
            config, own = configs.load_config(source), tokenization.load_tokenizer(source)
        except console.UserError as error:
            raise console.UserError(str(error).replace("--model ", f"--{flag} ")) from error
        self.source, self.tokenizer, self.name = source, own, f"--{flag} {source.name}"
        decoding.check_causal(config, self.name)
        self.remedy = remedy or "Use one with the same."
        differing = {index for _, index in tokenizer.get_vocab().items() - own.get_vocab().items()}
        if differing - tokenizer.added_tokens_decoder.keys():
            raise console.UserError(
                f"{self.name} has another vocabulary than --model. {self.remedy}"
            )
        # The ids below this mean the same to both.
        self.shared_tokens = min(differing, default=len(tokenizer))
        tuning = TuningSpec(eval_only=True, seed=args.seed)
        model = loading.load_model(source, tuning, config, own, with_weights=not args.dry_run)
        super().__init__(model.requires_grad_(False))

    def check(self, data: Data) -> None:
        """Refuse rows that are too long for it, or that hold one of --model's added tokens which it lacks."""
        if (limit := sampling.context_length(self.bare.config)) and limit < data.max_seq_length:
            raise console.UserError(
                f"{self.name} has only {limit} positions. Lower --max_seq_length to that."
            )
        for rows in data.splits.values() if self.shared_tokens < len(data.tokenizer) else ():
            if (last := max(int(row["input_ids"].max()) for row in rows)) >= self.shared_tokens:
                found = f"the data has {data.tokenizer.decode([last])!r}, which is past the tokens that they share"
                raise console.UserError(
                    f"{self.name} has another vocabulary than --model: {found}. {self.remedy}"
                )


def place(
    net: Net,
    args: RunArguments,
    world: World,
    length: int,
    check_rows: Callable[[list[Row]], object] | None = None,
) -> None:
    """Give a net packed attention, and each process its own part of the weights. Then check it against stock code."""
    speedups.pack_attention(net, args.execution, world, length)
    if not args.dry_run:
        fsdp.shard(
            net,
            world,
            loading.initial_weights(net.model, args.seed),
            parallelize.split,
            args.cpu_offload,
        )
        speedups.check_packing(net, world, args.execution, check_rows)


# ---------------------------------------------------------------- compiling


def compile_if_it_pays(run: Run) -> None:
    """Compile the layers and the loss if --compile says so; without that flag, on CUDA if the run is long enough."""
    reason = _why_not_compiled(run)
    if not any(run.world.gather(reason)):
        run.net.compiler.enable()
    run.notes["layers"] = (
        "compiled" if run.net.compiler.enabled else f"eager ({reason or 'as on another process'})"
    )
    speedups.wrap_layers(run.net, run.args.execution, run.world)


def _why_not_compiled(run: Run) -> str | None:
    args = run.args
    if args.compile is not None:
        return None if args.compile else "--compile is false"
    if not _compiles_by_default(run.world.device):
        return "--compile is the default on CUDA only"
    # A loop over tokens, as in some recurrent layers, would be unrolled for each length.
    if run.net.why_not_packed:
        return "on stock code"
    if args.use_liger_kernel:
        return "with Liger's kernels"
    if run.world.tensor > 1:  # torch fails to trace the backward pass of its tensor-parallel layers
        return "with --tensor_parallel"
    if _eager_seconds(run) < _SECONDS_TO_REPAY:
        return "the run is too short to repay --compile"
    return None


def _compiles_by_default(device: torch.device) -> bool:
    return device.type == "cuda"


def _eager_seconds(run: Run) -> float:
    """Roughly how long training would take uncompiled. A resumed run counts all its steps, and so decides alike."""
    if not run.steps:
        return 0.0
    world, rows = run.world, run.data.splits["train"]
    tokens = rows.tokens * run.steps / math.ceil(len(rows) / run.args.global_batch_size)
    flops = tokens * (4 * run.size.weights + 2 * run.size.trained) / world.size
    peak = costs.peak_flops(world) or 100e12
    return max(
        tokens / world.dp_size / _EAGER_TOKENS_PER_SECOND, flops / (_EAGER_SHARE_OF_PEAK * peak)
    )


# ---------------------------------------------------------------- memory


def refuse_what_cannot_fit(
    args: RunArguments,
    world: World,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    *,
    beside: float = 0,
    row: int = 0,
    options: LoadOptions = LoadOptions(),
) -> None:
    """Before any weight is read: stop if the weights, the optimizer and a row's activations exceed the GPU.

    `beside` is the bytes that other models take. The rest of the estimate is less sure, and refuses nothing.
    """
    if (capacity := costs.free_memory(world.device)) is None:
        return
    capacity = min(world.gather(capacity)) - beside

    def memory_with(changes: dict[str, Any]) -> costs.Memory:
        """With all the savings that the flags allow."""
        in_4bit = changes.get("load_in_4bit", args.load_in_4bit)
        source = dataclasses.replace(source_of(args), load_in_4bit=in_4bit)
        use_lora = changes.get("use_lora", args.use_lora)
        tuning = dataclasses.replace(tuning_of(args), use_lora=use_lora)
        allowed = {name: changes[name] for name in speedups.MEMORY_OPTIMIZATIONS if name in changes}
        execution = dataclasses.replace(args.execution, **allowed)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            net = Net(
                loading.load_model(
                    source,
                    tuning,
                    copy.deepcopy(config),
                    tokenizer,
                    with_weights=False,
                    options=options,
                )
            )
        net.compiler.enabled = (
            _compiles_by_default(world.device) if args.compile is None else args.compile
        )
        for name in _savings(execution, args.eval_only, net):
            speedups.save_memory(net, name)
        size = costs.Size.of(net)
        size = (
            dataclasses.replace(size, trained=0, trained_embeddings=0) if args.eval_only else size
        )
        optim = changes.get("optim", vars(args).get("optim", "adamw"))
        return costs.Memory.of(
            net, size, world, optim, changes.get("cpu_offload", args.cpu_offload)
        )

    memory, checkpointing = memory_with({}), args.gradient_checkpointing is not False
    certain = memory.weights + memory.optimizer
    if lacking := row and memory.offloaded and _host_lacks(memory, row, world):
        memory = dataclasses.replace(memory, offloaded=False)
    if certain + (0 if args.eval_only else memory.activations(row, checkpointing)) <= capacity:
        return
    ways: list[dict[str, object]] = (
        [{"optim": "adamw_8bit"}] if vars(args).get("optim") == "adamw" else []
    )
    ways += [
        dict.fromkeys(
            [name for name in speedups.MEMORY_OPTIMIZATIONS if vars(args)[name] is False], True
        )
    ]
    if not (args.from_scratch or args.freeze_model or args.trainable_modules):
        lora = {} if args.use_lora or args.eval_only else {"use_lora": True}
        ways += [{**lora}, {} if args.load_in_4bit else {**lora, "load_in_4bit": True}]
    ways.append({"cpu_offload": True})
    row, fitting = (
        row or vars(args).get("max_seq_length") or configs.sequence_limit(config, None),
        [],
    )
    for changes in filter(None, ways):
        flags = " ".join(
            f"--{name} {value}".removesuffix(" True") for name, value in changes.items()
        )
        with contextlib.suppress(console.UserError):  # this model can't take those flags
            other = memory_with(changes)
            other.offloaded &= not lacking
            if certain <= capacity:
                fitting.append(f"{flags} (to {other.longest(_USABLE * capacity):,})")
            elif (total := other.total(row, checkpointing=True)) <= _USABLE * capacity:
                fitting.append(f"{flags} (about {total / 1e9:.3g} GB)")
    free = f"{capacity / 1e9:.3g} are free" + (" beside the frozen model" if beside else "")
    if certain <= capacity:
        host = f" --activation_offloading {lacking}." if lacking else ""
        longest = memory.longest(_USABLE * capacity, checkpointing)
        split = (
            ["--context_parallel N, on N times the GPUs"]
            if "context_parallel" in vars(args)
            else []
        )
        problem = (
            f"A row of {row:,} tokens can't fit: it takes about {memory.total(row, checkpointing) / 1e9:.3g} GB on "
            f"each device, and {free}. The longest that should is {longest:,}.{host}\n"
            f"Lower --max_seq_length, or reach further with {', or with '.join([*fitting, *split])}."
        )
    else:
        shards = (
            "more processes" if args.sharding == "full" else "--sharding full over enough processes"
        )
        problem = (
            f"{args.model or args.model_type} can't fit: its weights, gradients and optimizer state take "
            f"{certain / 1e9:.3g} GB on each device, and {free}.\n"
            f"It should fit with {', or with '.join([*fitting, shards])}."
        )
    if not args.dry_run:
        raise console.UserError(problem)
    console.notice(problem)


def fit_pass_to_memory(
    run: Run,
    batcher: _Batcher[_T],
    forward_backward: _ForwardBackward[_T],
    worst_rows: _WorstRows | None = None,
) -> None:
    """Set batcher.size, and save memory as far as the smallest micro-batch needs. Check any compiled code."""
    args, world, net = run.args, run.world, run.net
    worst = worst_rows or functools.partial(_worst_rows, run)
    _fit(run, batcher, forward_backward, worst)
    if not net.compiler.enabled or args.dry_run or args.eval_only:
        return
    count = min(batcher.size * world.dp_size, args.rows_per_step)
    # Prompts alone have no targets.
    trains_on_data = not worst_rows and run.data.splits["train"].supervised
    rows = _first_rows(run)[:count] if trains_on_data else worst(count)
    if difference := _compiled_difference(run, batcher, forward_backward, rows):
        console.notice(
            f"compiled code gave a wrong result here ({difference}), so the run is eager, and slower."
        )
        net.compiler.enabled, run.notes["layers"] = (
            False,
            "eager (compiled code gave a wrong result)",
        )
        fit_pass_to_memory(run, batcher, forward_backward, worst_rows)


def _first_rows(run: Run) -> list[Row]:
    rows = run.data.splits["train"]
    return [
        rows[i] for i in batches.step_rows(len(rows), 1, run.args.global_batch_size, run.args.seed)
    ]


def _compiled_difference(
    run: Run, batcher: _Batcher[_T], forward_backward: _ForwardBackward[_T], rows: list[Row]
) -> str | None:
    """Compile on a real micro-batch, as kernels are tuned to the first sizes they see. Then compare on its ends."""
    net, whole, scale = run.net, batcher(rows), run.loss_scale.value
    buffers = {
        x: x.clone() for x in net.own_state().values() if not isinstance(x, torch.nn.Parameter)
    }
    run.loss_scale.value = min(scale, 2**8)  # fp16 starts at a scale that may overflow
    shrinking_on_out_of_memory(forward_backward, run, whole, 0, batcher)
    shared = any(run.world.gather(whole.shared))  # with a shared prefix, layers have another graph
    small = batcher([batches.shortened(row, start=16 * shared, end=32) for row in rows])
    difference = speedups.compare_with_eager(
        net, run.world, functools.partial(forward_backward, run, small, 0)
    )
    run.loss_scale.value = scale
    for buffer, value in buffers.items():
        buffer.copy_(value)
    return difference


def _fit(
    run: Run, batcher: _Batcher[_T], forward_backward: _ForwardBackward[_T], worst_rows: _WorstRows
) -> None:
    args, world, net, length = run.args, run.world, run.net, run.data.max_seq_length
    memory, capacity = _memory(run), costs.free_memory(world.device)
    if isinstance(batcher, batches.Batcher):
        batcher.row_length, batcher.shared_cost = length, memory.shared_cost
        if world.device.type == "cpu" and not (world.mesh or args.micro_batch_size or capacity):
            batcher.enough = _ENOUGH_ON_CPU
    if capacity is None:
        batcher.size = batches.rows_per_micro_batch(args, world, length)
        return

    budget = _USABLE * min(world.gather(capacity))
    most = (
        1 if net.why_not_packed else batches.rows_per_micro_batch(args, world, length, _MOST_TOKENS)
    )
    least = most if args.micro_batch_size else 1
    while memory.total(least * length, net.layer_options.checkpointing) > budget and _save_more(
        run, least * length
    ):
        memory = _memory(run)
    if world.mesh is None or args.dry_run or args.eval_only or args.micro_batch_size:
        fitting = (
            n
            for n in range(least, most + 1)
            if memory.total(n * length, net.layer_options.checkpointing) <= budget
        )
        size = max(fitting, default=least)
    else:
        size = _size_by_trial(
            run, batcher, forward_backward, worst_rows, budget - memory.optimizer, most
        )

    # The same number of micro-batches, evenly filled, takes less memory.
    each = math.ceil(args.rows_per_step / world.dp_size)
    batcher.size = size if args.micro_batch_size else math.ceil(each / math.ceil(each / size))
    while net.layer_options.activation_offloading and (
        lacking := _host_lacks(_memory(run), batcher.size * length, world)
    ):
        if batcher.size <= least:
            raise console.UserError(
                f"--activation_offloading {lacking}. Lower --max_seq_length, or add --context_parallel."
            )
        batcher.size -= 1


def _memory(run: Run) -> costs.Memory:
    optim = vars(run.args).get("optim", "adamw")  # a fork may have no such flag
    memory = costs.Memory.of(run.net, run.size, run.world, optim, run.args.cpu_offload)
    return dataclasses.replace(memory, weights=memory.weights + run.beside)


def _savings(execution: ExecutionSpec, eval_only: bool, net: Net) -> list[str]:
    """Those of speedups.MEMORY_OPTIMIZATIONS that are still off, that no flag rules out, and that would help this model."""
    helps = {
        "gradient_checkpointing": not eval_only,
        "tiled_mlp": bool(families.mlps(families.layers(net.bare))),
        "activation_offloading": not eval_only and execution.gradient_checkpointing is not False,
    }
    return [
        name
        for name in helps
        if helps[name]
        and getattr(execution, name) is not False
        and not speedups.saves_memory(net, name)
    ]


def _save_more(run: Run, tokens: int) -> str | None:
    """Switch on the next saving of memory, if one is left. Returns its flag."""
    for name in _savings(run.args.execution, run.args.eval_only, run.net)[:1]:
        if name == "activation_offloading" and (
            lacking := _host_lacks(_memory(run), tokens, run.world)
        ):
            console.notice(f"--activation_offloading might make room, but it {lacking}.")
            return None
        speedups.save_memory(run.net, name)
        return name
    return None


def _host_lacks(memory: costs.Memory, tokens: int, world: World) -> str | None:
    """Asked beforehand, since the system kills a process that takes too much, without a message."""
    needed, free = memory.on_host(tokens), min(world.gather(costs.free_host_memory()))
    if needed <= _USABLE * free:
        return None
    return f"needs {needed / 1e9:.3g} GB of host memory, and {free / 1e9:.3g} are free"


def _size_by_trial(
    run: Run,
    batcher: _Batcher[_T],
    forward_backward: _ForwardBackward[_T],
    worst_rows: _WorstRows,
    budget: float,
    most: int,
) -> int:
    """The largest size at which every process ran the worst micro-batch within the budget.

    A process that ran out of memory would leave the others waiting in a collective. So this starts at one row,
    and at most doubles it, as far as the last measurement shows to be safe.
    """
    world, net, length = run.world, run.net, run.data.max_seq_length
    proven, proven_peak, batcher.size = 1, 0, 1
    while True:
        # Enough micro-batches to meet the gradients of an earlier one, and to fill a pipeline.
        step = batcher(worst_rows(batcher.size * world.dp_size * (world.pipeline + 1)))
        resting, peak = costs.memory_during(
            world.device, functools.partial(forward_backward, run, step, 0)
        )
        net.zero_grad()
        # One more row takes no more than the mean of these did; nor than twice its estimate, or what the last took.
        last = (peak - proven_peak) / (batcher.size - proven) if batcher.size > proven else 0
        estimate = _memory(run).activations(length, net.layer_options.checkpointing)
        row = min((peak - resting) / batcher.size, max(2 * estimate, last))
        spare = min(world.gather(math.floor((budget - peak) / max(row, 1))))
        if spare < 0 and batcher.size == 1 and _save_more(run, length):
            continue
        if spare <= 0 or batcher.size == most:
            return proven if spare < 0 else batcher.size
        proven, proven_peak = batcher.size, peak
        batcher.size = min(most, proven + spare, 2 * proven)


def _worst_rows(run: Run, count: int) -> list[Row]:
    """Full rows of one example each, with nothing to share and every token a target."""
    length, real = run.data.max_seq_length, batches.split_row(run.data.splits["train"][0])[0]
    known = real["input_ids"].max() + 1  # to any frozen model too
    tokens = np.random.RandomState(0).randint(known, size=(count, length))
    return [real | batches.example(ids, [-100, *ids[1:]]) for ids in tokens]


def shrinking_on_out_of_memory(
    forward_backward: _ForwardBackward[_T],
    run: Run,
    step: Step[_T],
    number: int,
    batcher: _Batcher[_T],
) -> Tensor:
    """forward_backward(run, step, number). A lone process that runs out of memory tries again with less."""
    while True:
        if step.recut and step.size != batcher.size:  # it was cut before the size fell
            vars(step).update(vars(step.recut()))
        try:
            return forward_backward(run, step, number)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error) or run.world.mesh is not None:
                raise
            if batcher.size > 1 and not (run.args.micro_batch_size or run.net.why_not_packed):
                batcher.size = math.ceil(batcher.size / 2)
                remedy = f"in micro-batches of {console.counted(batcher.size, 'row')}"
            elif flag := _save_more(run, batcher.size * run.data.max_seq_length):
                remedy = f"with --{flag}"
            else:
                raise
        # Only now that the error is gone does its traceback let go of the activations.
        optimization.clear_gradients(run.net, run.world)
        gc.collect()
        torch.cuda.empty_cache()
        where = f"step {number}" if number else "a trial step"
        console.notice(
            f"out of memory in {where}. It is done again, and the run goes on, {remedy}."
        )


# ---------------------------------------------------------------- the first screen


def print_plan(run: Run, batcher: _Batcher[_T], **more: str) -> None:
    """Everything that was derived or chosen. `more` adds lines."""
    args, net = run.args, run.net
    lines = {
        "model": f"{args.model or args.model_type}: {run.size}",
        "attention": net.attention.kernel,
        **run.notes,
    }
    if isinstance(batcher, batches.Batcher):
        if not args.eval_only:
            rows = _first_rows(run)
            lines["a step"] = (
                f"{console.counted(len(rows), 'row')}; the first has {batcher.describe(rows)}"
            )
            if batcher.cuts_short(rows):
                lines["batching"] = (
                    f"gradient accumulation over micro-batches of about {batcher.enough:,} tokens"
                )
        wanted = vars(args).get("share_prefixes", True)
        unshared = speedups.why_not_shared(net) or (
            "the frozen model can't" if wanted else "--share_prefixes is false"
        )
        lines["prefixes"] = (
            "shared" if batcher.collator.share_prefixes else f"not shared: {unshared}"
        )
    if net.compiler.enabled and getattr(net.bare, "attention_breaks_graphs", False):
        lines["layers"] += " in pieces around flash-attn 4, which can't be traced"
    if net.compiler.failed:
        lines["layers"] += f", but for {' and '.join(sorted(net.compiler.failed))}"
    for name, word in zip(
        speedups.MEMORY_OPTIMIZATIONS,
        ("checkpointed", "MLPs tiled", "inputs in host memory"),
        strict=True,
    ):
        if speedups.saves_memory(net, name):
            lines["layers"] += f", {word}" + ("" if vars(args)[name] else " to fit the memory")
    capacity = costs.free_memory(run.world.device)
    if capacity or args.dry_run:
        lines["memory"] = _memory(run).describe(
            batcher.size * run.data.max_seq_length, net.layer_options.checkpointing
        )
        lines["memory"] += f"; {capacity / 1e9:.1f} are free" if capacity else ""
    lines |= {name.replace("_", " "): line for name, line in more.items() if line}
    runs.announce(args, run.world, net, run.data, run.steps, batcher.size, **lines)
