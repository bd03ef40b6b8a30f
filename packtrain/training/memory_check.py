"""Refusing a run that can't fit the GPU, before any weight is read, and saying what would fit.

Only the surest parts of the estimate refuse a run: the weights, the optimizer's state, and one
row's activations under every memory optimization that the flags allow.
"""

import contextlib
import copy
import io
from dataclasses import dataclass, replace

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from packtrain import console
from packtrain.distributed import World
from packtrain.flags.specs import ExecutionSpec, ModelSource, TuningSpec
from packtrain.flags.training import TrainingArguments
from packtrain.model import configs, loading
from packtrain.model.loading import LoadOptions
from packtrain.model.nets import Net
from packtrain.training import compile_choice, costs, memory_fit, speedups
from packtrain.training.memory_fit import USABLE_SHARE


@dataclass(frozen=True)
class Settings:
    """All that decides a run's memory, beside the length of its rows."""

    source: ModelSource
    tuning: TuningSpec
    execution: ExecutionSpec
    optim: str
    cpu_offload: bool


@dataclass(kw_only=True)
class MemoryCheck:
    """Estimates a run's memory on a model without weights. All ranks take part."""

    args: TrainingArguments
    world: World
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    settings: Settings
    load_options: LoadOptions
    frozen_bytes: float  # what frozen models take on the device
    can_split_rows: bool  # whether the script has --context_parallel

    def refuse_what_cannot_fit(self, row_length: int = 0) -> None:
        """Without a row_length, only the weights count. A dry run gets a notice, and goes on."""
        free = costs.free_memory(self.world.device)
        if free is None:
            return
        capacity = min(self.world.gather(free)) - self.frozen_bytes

        memory = self._estimate(self.settings)
        shortage = None
        if row_length and memory.offloaded:
            shortage = memory_fit.host_shortage(memory, row_length, self.world)
        if shortage:
            memory = replace(memory, offloaded=False)

        fixed = memory.weights + memory.optimizer
        activations = (
            0 if self.args.eval_only else memory.activations(row_length, self._checkpoints)
        )
        row_length = row_length or self._usual_row_length()  # for the message
        if fixed > capacity:
            problem = self._explain_weights(fixed, capacity, row_length, shortage)
        elif fixed + activations > capacity:
            problem = self._explain_row(memory, capacity, row_length, shortage)
        else:
            return
        if not self.args.dry_run:
            raise console.UserError(problem)
        console.notice(problem)

    def _usual_row_length(self) -> int:
        return self.args.max_seq_length or configs.sequence_limit(self.config, None)

    @property
    def _checkpoints(self) -> bool:
        return self.args.gradient_checkpointing is not False

    def _estimate(self, settings: Settings) -> costs.Memory:
        """The memory under these settings, with every optimization that they allow switched on."""
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            model = loading.load_model(
                settings.source,
                settings.tuning,
                copy.deepcopy(self.config),
                self.tokenizer,
                with_weights=False,
                options=self.load_options,
            )
        net = Net(model)
        compiles = self.args.compile
        if compiles is None:
            compiles = compile_choice.compiles_by_default(self.world.device)
        net.compiler.enabled = compiles
        for flag in memory_fit.unused_optimizations(settings.execution, self.args.eval_only, net):
            speedups.save_memory(net, flag)

        size = costs.Size.of(net)
        if self.args.eval_only:
            size = replace(size, trained=0, trained_embeddings=0)
        return costs.Memory.of(net, size, self.world, settings.optim, settings.cpu_offload)

    # ------------------------------------------------------------ what else the user could do

    def _other_settings(self) -> dict[str, Settings]:
        """Settings that take less memory, under the flags that ask for them."""
        args, now = self.args, self.settings
        others = {}
        if args.optim == "adamw":
            others["--optim adamw_8bit"] = replace(now, optim="adamw_8bit")

        ruled_out = [
            flag for flag in speedups.MEMORY_OPTIMIZATIONS if getattr(now.execution, flag) is False
        ]
        if ruled_out:
            allowed = replace(
                now.execution,
                gradient_checkpointing=None,
                tiled_mlp=None,
                activation_offloading=None,
            )
            others[" ".join(f"--{flag}" for flag in ruled_out)] = replace(now, execution=allowed)

        if not (args.from_scratch or args.freeze_model or args.trainable_modules):
            flags, frozen = "", now
            if not (args.use_lora or args.eval_only):
                flags, frozen = (
                    "--use_lora",
                    replace(now, tuning=replace(now.tuning, use_lora=True)),
                )
                others[flags] = frozen
            if not args.load_in_4bit:
                in_4_bits = replace(frozen, source=replace(now.source, load_in_4bit=True))
                others[f"{flags} --load_in_4bit".strip()] = in_4_bits

        others["--cpu_offload"] = replace(now, cpu_offload=True)
        return others

    def _other_estimates(self, shortage: str | None) -> dict[str, costs.Memory]:
        estimates = {}
        for flags, settings in self._other_settings().items():
            try:
                memory = self._estimate(settings)
            except console.UserError:  # this model can't take those flags
                continue
            estimates[flags] = replace(memory, offloaded=False) if shortage else memory
        return estimates

    def _explain_weights(
        self, fixed: float, capacity: float, row_length: int, shortage: str | None
    ) -> str:
        args = self.args
        remedies = []
        for flags, memory in self._other_estimates(shortage).items():
            total = memory.total(row_length, checkpointing=True)
            if total <= USABLE_SHARE * capacity:
                remedies.append(f"{flags} (about {total / 1e9:.3g} GB)")
        if args.sharding == "full":
            remedies.append("more processes")
        else:
            remedies.append("--sharding full over enough processes")
        return (
            f"{args.model or args.model_type} can't fit: its weights, gradients and optimizer "
            f"state take {fixed / 1e9:.3g} GB on each device, and {self._free(capacity)}.\n"
            f"It should fit with {', or with '.join(remedies)}."
        )

    def _explain_row(
        self, memory: costs.Memory, capacity: float, row_length: int, shortage: str | None
    ) -> str:
        budget = USABLE_SHARE * capacity
        remedies = [
            f"{flags} (to {other.longest(budget):,})"
            for flags, other in self._other_estimates(shortage).items()
        ]
        if self.can_split_rows:
            remedies.append("--context_parallel N, on N times the GPUs")
        total = memory.total(row_length, self._checkpoints)
        longest = memory.longest(budget, self._checkpoints)
        on_host = f" --activation_offloading {shortage}." if shortage else ""
        return (
            f"A row of {row_length:,} tokens can't fit: it takes about {total / 1e9:.3g} GB on "
            f"each device, and {self._free(capacity)}. The longest that should is {longest:,}."
            f"{on_host}\n"
            f"Lower --max_seq_length, or reach further with {', or with '.join(remedies)}."
        )

    def _free(self, capacity: float) -> str:
        beside = " beside the frozen model" if self.frozen_bytes else ""
        return f"{capacity / 1e9:.3g} are free{beside}"
