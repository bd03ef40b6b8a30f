"""The bookkeeping around a training loop: resuming, logging, checkpoints, stopping, and the final model."""

import contextlib
import dataclasses
import functools
import json
import math
import re
import signal
import statistics
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import safetensors.torch
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain import cli, console, disk
from packtrain.data import batches, sources
from packtrain.data.sources import Data
from packtrain.distributed import DTYPES, World
from packtrain.flags.data import DataArguments
from packtrain.flags.run import INTERVALS, RunArguments, TrainingArguments
from packtrain.flags.specs import ModelSource
from packtrain.inference import metrics
from packtrain.model import (
    checkpoint,
    configs,
    loading,
    lora,
    model_card,
    model_files,
    products,
    saving,
    tokenization,
)
from packtrain.model.compiling import is_out_of_memory
from packtrain.model.nets import OWN, Net
from packtrain.model.origin import origin_of
from packtrain.training import costs, evaluation, optimization, reporting, run_folder
from packtrain.training.optimization import LossScale

_OUT_OF_MEMORY = (
    "Out of memory. These help, and change no result: --micro_batch_size 1, --gradient_checkpointing, more "
    "processes, --cpu_offload. So do --use_lora, --load_in_4bit, --optim adamw_8bit or adafactor, --precision bf16 "
    "and a lower --max_seq_length."
)
_DATA = "--data, as packed"


@contextlib.contextmanager
def guarded(args: RunArguments, world: World) -> Iterator[contextlib.ExitStack]:
    """Hold the run folder for the block, and explain a full memory or disk. Yields a stack for what else to close."""
    if args.report_to and (args.eval_only or args.dry_run):
        console.notice("--report_to logs training, and there is none to log.")
    reporting.check_reporters(list(args.report_to))
    metrics.check_metrics(args.metrics, has_references=True)
    try:
        with contextlib.ExitStack() as stack:
            if args.output_dir and not args.dry_run:
                launchers = _launchers(world)
                world.on_rank_zero(lambda: stack.enter_context(run_folder.claim(args, launchers)))
                args.run_start = world.on_rank_zero(lambda: run_folder.read_start(args, launchers))
            yield stack
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise console.UserError(_OUT_OF_MEMORY) from error
        raise
    except disk.WriteError as error:
        raise console.UserError(f"{error}\n{_how_to_carry_on(args)}") from error
    except OSError as error:
        if error.errno in (27, 28, 122):  # file too large, no space, over quota
            raise console.UserError(
                f"{error.strerror}. Make room.\n{_how_to_carry_on(args)}"
            ) from error
        raise


def _launchers(world: World) -> dict[str, str]:
    return {
        name: attempt
        for own in world.gather(run_folder.own_launchers())
        for name, attempt in own.items()
    }


def _how_to_carry_on(args: RunArguments) -> str:
    if args.overwrite_output_dir:
        return "To carry on, run the command without --overwrite_output_dir: with it, the run starts afresh."
    return "The same command carries on."


def load_data(
    args: DataArguments,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    row_length: int | None = None,
) -> Data:
    """--data as packed rows that this model can take, with the splits that the run's flags need."""
    assert isinstance(args, RunArguments)
    row_length = row_length or configs.sequence_limit(config, args.max_seq_length)
    vocab_size = loading.vocabulary_size(args.source, config, tokenizer)
    check_length = functools.partial(configs.sequence_limit, config)
    data = sources.open_data(
        args, tokenizer, row_length, vocab_size, check_length=check_length, start=args.run_start
    )
    evaluation.check_splits(args, data)
    return data


def _identity(args: RunArguments, model: PreTrainedModel, data: Data) -> dict[str, object]:
    """What a resumed run must share with its checkpoint, under the names that an error should use."""
    trained = 0
    for name, parameter in model.named_parameters():
        trained = zlib.crc32(f"{name} {parameter.requires_grad}".encode(), trained)
    flags = [
        "global_batch_size",
        "seed",
        "optim",
        "from_scratch",
        "lora_rank",
        "lora_alpha",
        "use_rslora",
        "use_dora",
    ]
    flags += [
        "block_diag_attn",
        "metric_for_best_model",
        *([] if args.run_start.legacy else ["use_lora"]),
    ]
    config = model.config.to_dict()
    identity = {f"--{name}": value for name, value in vars(args).items() if name in flags}
    if "--use_lora" in identity:
        identity["--use_lora"] = lora.is_adapter(model)
    identity["--load_in_4bit"] = "quantization_config" in config
    identity |= {
        f"the model's {key}": value
        for key, value in config.items()
        if key not in model_files.VOLATILE
    }
    identity["--model's weights"] = loading.weights_identity(model, args.run_start.legacy)
    identity |= {"the choice of weights to train": trained, _DATA: data.fingerprint}
    return json.loads(json.dumps(identity, default=str))


def announce(
    args: RunArguments, world: World, net: Net, data: Data, steps: int, size: int, **more: str
) -> None:
    """Print a plan of `steps` steps, with `size` rows in a micro-batch. `more` adds lines, or replaces them."""
    lines = {
        "model": f"{args.model or args.model_type}: {costs.Size.of(net.model)}",
        "device": _describe_device(world),
        "precision": _describe_precision(world),
        **({"template": data.template_name} if data.template_name else {}),
        **more,
    }
    if not args.eval_only:
        rows = len(data.splits["train"])
        in_step, per_epoch = (
            min(rows, args.global_batch_size),
            math.ceil(rows / args.global_batch_size),
        )
        examples, tokens = (
            round(count["train"] * in_step / rows) for count in (data.examples, data.tokens)
        )
        holds = f"about {console.counted(examples, 'example')} and {tokens:,} tokens"
        lines["a step"] = lines.pop("a step", f"{console.counted(in_step, 'row')}, {holds}")
        each = math.ceil(in_step / world.dp_size)
        if not net.why_not_packed:
            count = console.counted(math.ceil(each / size), "micro-batch", "micro-batches")
            lines["batching"] = lines.pop(
                "batching",
                f"gradient accumulation over {count} of up to {console.counted(min(size, each), 'row')}",
            )
        lines["steps"] = f"{steps:,} ({steps / per_epoch:.2f} epochs of {per_epoch:,})"
    if args.dry_run:
        example = batches.split_row(next(iter(data.splits.values()))[0])[0]
        text = data.format_example(example["input_ids"], example["labels"])
        lines["example"] = f"the supervised part is between ⟦ and ⟧\n{text}"
    console.say("\n".join(f"{name:<11}{value}" for name, value in lines.items()))
    if steps < 20 and not (args.eval_only or args.max_steps):
        console.notice(
            f"the data fills only {console.counted(steps, 'step')}, which may be too few to learn from. "
            "Lower --global_batch_size or --max_seq_length, or raise --num_train_epochs."
        )


def _describe_precision(world: World) -> str:
    name = next(name for name, dtype in DTYPES.items() if dtype == world.dtype)
    if name == "fp32" and world.device.type == "cpu" and products.has_fast_bf16():
        return "fp32; on this CPU, --precision bf16 is less exact and much faster"
    return name


def _describe_device(world: World) -> str:
    ways = {"pipeline stages": world.pipeline, "tensor-parallel": world.tensor}
    if world.mesh:
        ways |= {"replicas": world.mesh["replica"].size(), "shards": world.mesh["shard"].size()}
    layout = (
        " × ".join(f"{count} {name}" for name, count in ways.items() if count > 1) or "one process"
    )
    layout += f"; {world.context} split each row" if world.context > 1 else ""
    name = (
        torch.cuda.get_device_name(world.device)
        if world.device.type == "cuda"
        else world.device.type
    )
    return f"{name}, {layout}"


class Run:
    """Remembers where a run is. The loop that calls it stays in the script."""

    flops: costs.Flops  # set by planning

    def __init__(
        self,
        args: RunArguments,
        world: World,
        stack: contextlib.ExitStack,
        net: Net,
        data: Data,
        load_options: loading.LoadOptions = loading.LoadOptions(),
    ) -> None:
        """Call before parallel.shard(). `load_options` are those that the model was loaded with."""
        self.args, self.world, self.stack, self.data, self.load_options = (
            args,
            world,
            stack,
            data,
            load_options,
        )
        self.net, self.size = net, costs.Size.of(net)
        self.beside = 0.0  # the bytes that frozen models take on the device
        self.notes: dict[str, str] = {}  # lines for the plan
        self.metrics: dict[str, float] = {}  # the latest of each that was logged
        self.folder = Path(args.output_dir)
        self.identity = _identity(args, self.net.model, data)
        self.loss_scale = LossScale(dynamic=world.dtype == torch.float16)
        self.steps = 0 if args.eval_only else batches.count_steps(len(data.splits["train"]), args)
        # Step counts those that are complete.
        self.step = self.saved_step = self.resumed_at = self.signal = 0
        self.skipped = 0  # those of them that changed nothing, for a gradient that was not finite
        self.best: dict[str, Any] | None = None
        self.stale = self.validated = 0  # the validations since the best, and the step of the last
        # Before they are counted in steps.
        self.given = {name: getattr(args, name) for name in INTERVALS}
        changed = [
            item.name for item in dataclasses.fields(args) if item.init and args.changed(item.name)
        ]
        named = {*changed} - {"overwrite_output_dir"}  # a model card's command gets pasted
        self.command = {name: value for name, value in self._flags().items() if name in named}
        self.log: reporting.Reporter | None = None
        self.window: list[float] = []  # the losses of the steps since the last line of the log
        # This rank's parts of the latest, still on the device.
        self.unsummed: list[torch.Tensor] = []

    # ------------------------------------------------------------ starting

    def resume(self, optimizer: torch.optim.Optimizer, steps: int) -> range:
        """Restore the newest whole checkpoint, if there is one. Returns the steps that are left."""
        self.optimizer, self.steps = optimizer, steps
        launchers = _launchers(self.world)
        self._count_intervals()
        base_files = list(origin_of(self.net.model).base_files)
        found = self.world.on_rank_zero(
            lambda: run_folder.to_resume_from(self.args, steps, base_files, launchers)
        )
        self.world.on_rank_zero(lambda: reporting.log_in(list(self.args.report_to)))
        damaged = {}
        while found and (problem := checkpoint.damage(found[-1], self.world)):
            damaged[found.pop()] = problem
        if damaged and not found:
            path, problem = damaged.popitem()
            raise console.UserError(
                f"{path} is damaged ({problem}) and none is whole. To restart: --overwrite_output_dir"
            )
        if found:
            self._restore(found[-1])
        # Only now does anything change.
        self.world.on_rank_zero(lambda: run_folder.prepare(self.args, launchers))
        for path, problem in damaged.items():
            console.notice(
                f"{path} is damaged ({problem}). It is set aside, and {found[-1].name} is used instead."
            )
        self.world.on_rank_zero(lambda: self._open_log(list(damaged)))
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self.stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
        return range(self.step + 1, (self.step if self.stops_early else steps) + 1)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data.splits["train"]) / self.args.global_batch_size)

    def _count_intervals(self) -> None:
        """For the length of the run, an epoch or a share in the flags becomes a count of steps."""
        self.stack.callback(vars(self.args).update, self.given)
        for name, every in self.given.items():
            if vars(self.args).get(name.replace("steps", "strategy")) == "epoch":
                setattr(self.args, name, self.steps_per_epoch)
            elif every and every < 1:
                setattr(self.args, name, math.ceil(every * self.steps - 1e-9))

    def _check_identity(self, path: Path, record: dict[str, Any]) -> None:
        for name, now in self.identity.items():
            # One that came later was off before.
            is_switch = name.startswith("--") and isinstance(now, bool)
            then = record["identity"].get(name, False if is_switch else now)
            if then == now or (name, then) == ("--metric_for_best_model", None):
                continue
            if name != _DATA:
                change = f"was {then} and is now {now}" if len(f"{then}{now}") < 16 else "changed"
                raise console.UserError(
                    f"Can't resume from {path}: {name} {change}. Undo that, or start anew with another "
                    "--output_dir or --overwrite_output_dir."
                )
            if not self.args.allow_data_change:
                raise console.UserError(
                    f"Can't resume exactly from {path}: {_DATA} changed. Its files or flags differ, or this release "
                    "of packtrain reads them differently.\nUndo that, or add --allow_data_change to carry on with the "
                    "data as it is read now."
                )
            console.notice(
                f"the data differs from that of {path.name}, so this resume is not exact: in this epoch, some "
                "examples may come twice and others not at all."
            )

    def _restore(self, path: Path) -> None:
        record = checkpoint.read_record(path)
        self._check_identity(path, record)
        if record["step"] > self.steps:
            raise console.UserError(
                f"{path} is past this run's {self.steps} steps. Raise --max_steps or --num_train_epochs."
            )
        checkpoint.restore(path, self.net, self.optimizer, self.world)
        self.step = self.saved_step = self.resumed_at = record["step"]
        self.best, self.window = record["best"], record.get("window", [])
        self.skipped = record.get("skipped", 0)
        if record["loss_scale"]["dynamic"] == self.loss_scale.dynamic:
            vars(self.loss_scale).update(record["loss_scale"])
        flags = self._flags().items()  # None and False both leave a flag off
        then = cli.upgraded(record["args"])
        changed = [
            f"--{name}" for name, now in flags if (then.get(name, now) or None) != (now or None)
        ]
        console.say(
            f"Resuming from {path}" + (f", with other {', '.join(changed)}." if changed else ".")
        )
        self.metrics = record.get("metrics", {})
        if record.get("steps") == self.steps:
            self.stale = record["stale"]
        elif {"--max_steps", "--num_train_epochs"} & {*changed} and self.step < self.steps:
            note = f"the learning rate now follows the schedule of a run of {self.steps:,} steps"
            if isinstance(args := self.args, TrainingArguments):
                rate = (args.learning_rate or 0) * optimization.schedule(args, self.steps)(
                    self.step + 1
                )
                note += f", and so is {rate:.2e} at step {self.step + 1:,}"
            console.notice(
                f"{note}. The optimizer's state is kept. Only a constant schedule equals one unbroken run."
            )

    def _flags(self) -> dict[str, Any]:
        """As they were given, but for secrets."""
        flags = {
            name: value for name, value in dataclasses.asdict(self.args).items() if name != "token"
        } | self.given
        return flags | {
            "archive_url": flags["archive_url"] and re.sub(r"//[^/]*@", "//", flags["archive_url"])
        }

    def _open_log(self, damaged: list[Path]) -> None:
        self.stack.callback(run_folder.seal_logs, self.folder)
        for path in damaged:
            checkpoint.set_aside(path, "damaged")
        flags_file, config = self.folder / "args.json", vars(self.args).get("config")
        # What is read is never replaced.
        if not (config and Path(config).resolve() == flags_file.resolve()):
            reporting.write_whole(
                flags_file,
                json.dumps({"format_version": cli.FLAGS_VERSION, **self._flags()}, indent=1),
            )
        if self.args.profile:
            run_folder.add_log(self.folder / "trace.json")
        self.log = reporting.Reporter(
            self.folder, self.step, self.steps, list(self.args.report_to), self._flags()
        )
        self.stack.callback(self.log.close)
        self._prune()  # a kill may have come between a save and its pruning

    # ------------------------------------------------------------ each step

    def seed_dropout(self, number: int) -> None:
        """By the step and this process's place, so that a checkpoint needs no random state."""
        place = self.world.rank if self.world.context > 1 else self.world.dp_rank
        torch.manual_seed(
            zlib.crc32(f"{self.args.seed} {number} {place} {self.world.stage}".encode())
        )

    @contextlib.contextmanager
    def timing(self, number: int) -> Iterator[None]:
        """Time the block as step `number`, which is complete when it ends. With --profile, trace one step."""
        watch = (
            self.args.profile
            and self.world.rank == 0
            and number == min(self.resumed_at + 2, self.steps)
        )
        with (
            costs.profiled(self.folder / "trace.json", self.world.device)
            if watch
            else contextlib.nullcontext()
        ):
            started = time.perf_counter()
            yield
            if self.world.device.type != "cpu" and self.due(number, self.args.logging_steps):
                torch.accelerator.synchronize()
            self.seconds = time.perf_counter() - started
        self.step = number

    def due(self, number: int, every: float | None) -> bool:
        return number == self.steps or (every is not None and number % every == 0)

    @property
    def logs_step(self) -> bool:
        """Whether the last step gets a line in the log. Only then are its scores worth a wait for the device."""
        return self.due(self.step, self.args.logging_steps)

    @property
    def stops_early(self) -> bool:
        return self.stale >= (vars(self.args).get("early_stopping_patience") or math.inf)

    def log_step(
        self,
        loss: torch.Tensor | float,
        grad_norm: float,
        tokens: int,
        flops: float = 0,
        *,
        scores: Mapping[str, float] | None = None,
        **counts: int,
    ) -> None:
        """loss, flops and counts are this rank's parts. They are summed over the ranks that have other rows.

        `scores` are the whole step's, and are logged as they are.
        """
        self.skipped += not math.isfinite(grad_norm)
        if self.log:
            self.log.advance()
        if self.args.logging_steps > 1 and math.isfinite(grad_norm):
            self.unsummed.append(torch.as_tensor(loss).detach().clone())
        if not self.logs_step:
            return
        world, rate = self.world, self.optimizer.param_groups[0]["lr"]
        parts = [float(loss), *(value / world.pipeline for value in (flops, *counts.values()))]
        loss, flops, *sums = world.sum(torch.tensor(parts, dtype=torch.float64)).tolist()
        record = {
            "step": self.step,
            "loss": loss,
            "grad_norm": grad_norm,
            "learning_rate": rate,
            "tokens": tokens,
        }
        record |= {
            "tokens_per_second": tokens / self.seconds,
            "peak_memory_gb": costs.peak_memory_gb(world.device),
        }
        record |= {name: round(value) for name, value in zip(counts, sums, strict=True)}
        record["epoch"] = self.step / self.steps_per_epoch
        scores = {**evaluation.token_accuracy(self.net, world), **(scores or {})}
        if self._sum_window():
            record["mean_loss"] = statistics.fmean(self.window)
            self.window.clear()
        if flops and (peak := costs.peak_flops(world)):
            record["mfu"] = flops / self.seconds / (peak * world.size)
        self.metrics |= {
            name: record[name] for name in ("step", "loss", "grad_norm", "tokens_per_second")
        }
        self.metrics |= scores
        record |= scores
        if self.log:
            self.log.log(record | ({} if math.isfinite(grad_norm) else {"skipped": True}))

    def _sum_window(self) -> list[float]:
        if self.unsummed:
            self.window += self.world.sum(torch.stack(self.unsummed)).flatten().tolist()
            self.unsummed.clear()
        return self.window

    def report(self, split: str, scores: dict[str, float], step: int | None = None) -> None:
        """Log an evaluation, and note whether it is the best so far."""
        record = {"step": step or self.step, "split": split, **scores}
        prefix = "test_" if split == "test" else "eval_"  # as in transformers' Trainer
        self.validated = self.step if split == "validation" else self.validated
        self.metrics |= {
            prefix + name.removeprefix("eval_"): value for name, value in scores.items()
        }
        if self.log:
            self.log.log(record)
        elif self.args.eval_only and self.world.rank == 0:
            shown = (
                f"{name} {value:{',' if isinstance(value, int) else '.4f'}}"
                for name, value in scores.items()
            )
            console.say(f"{'data' if split == 'train' else split}: {', '.join(shown)}")
            if self.args.output_dir:
                run_folder.append_scores(self.folder, disk.to_json(record))
        # Step 0 is not saved.
        if split == "validation" and self.step and (name := self.args.metric_for_best_model):
            value = scores[f"eval_{name}"]
            sign = 1 if metrics.greater_is_better(name) else -1
            self.stale += 1
            if math.isfinite(value) and (
                self.best is None or sign * value > sign * self.best["value"]
            ):
                self.best, self.stale = (
                    {"step": self.step, "value": value, "metrics": dict(self.metrics)},
                    0,
                )
            if self.stops_early:
                console.say(
                    f"Stopping early, for --early_stopping_patience {self.stale}: the {name} is no longer improving."
                )

    def save_if_due(self) -> None:
        is_best = self.best and self.best["step"] == self.step
        if self.due(self.step, self.args.save_steps) or is_best or self.stops_early:
            self.save()

    def _describe(self, folder: Path) -> None:
        saving.describe(self.net.model, folder)
        self.data.save_tokenizer(folder)
        current = {
            name: x
            for name, x in self.metrics.items()
            if self.validated == self.step or "eval_" not in name
        }
        (folder / model_card.CARD).write_text(self._card(self.step, current), encoding="utf-8")

    def _card(self, step: int, scores: dict[str, float]) -> str:
        script = type(self.args).__module__.rpartition(".")[2]
        script = Path(sys.argv[0]).name if script == "__main__" else f"{script}.py"
        return model_card.card(script, self.command, step, scores)

    def save(self) -> None:
        """A checkpoint of the last complete step, if there is none yet. The weights must be as it left them."""
        if self.saved_step == self.step:
            return
        if self.log:
            self.log.sync()
        record = {
            "step": self.step,
            "best": self.best,
            "loss_scale": vars(self.loss_scale),
            "identity": self.identity,
            "args": {"format_version": cli.FLAGS_VERSION, **self._flags()},
            "script": self.args.script,
            "skipped": self.skipped,
            **{name: vars(self.args.run_start)[name] for name in ("date", "joins_pairs", "legacy")},
            "window": self._sum_window(),
            "steps": self.steps,
            "stale": self.stale,
            "metrics": self.metrics,
        }
        path = self.folder / f"checkpoint-{self.step}"
        checkpoint.save(path, self.net, self.optimizer, self.world, record, self._describe)
        self.saved_step = self.step
        self.world.on_rank_zero(self._prune)

    def _prune(self, finished: bool = False) -> None:
        """Archive, then delete the oldest; not the newest or the best until `finished`, and none not yet archived."""
        found, url = checkpoint.listed(self.folder), self.args.archive_url
        safe = [path for path in found if not url or checkpoint.archive(path, url)]
        limit, best = self.args.save_total_limit, self.best and f"checkpoint-{self.best['step']}"
        old = [path for path in found[:-limit] if path.name != best] if limit else []
        for path in found if finished else old:
            if path in safe:
                console.say(
                    f"Deleting {path}, for --{'save_only_model' if finished else 'save_total_limit'}."
                )
                checkpoint.remove(path)

    # ------------------------------------------------------------ stopping

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT and self.world.size == 1:
            raise KeyboardInterrupt  # a second Ctrl-C doesn't wait
        self.signal = number

    def stop_if_asked(self) -> None:
        """After SIGTERM or Ctrl-C on any rank, save the last complete step and exit. Safe between micro-batches."""
        if self.world.sum(float(self.signal)):
            number = max(self.world.gather(self.signal))
            self.save()
            console.say(f"Stopped after step {self.step}. {_how_to_carry_on(self.args)}")
            sys.exit(128 + number)

    # ------------------------------------------------------------ the model as a whole

    def _as_model(self, folder: Path) -> ModelSource:
        """The source of a checkpoint which this run has just written or checked."""
        return ModelSource(name=str(folder), access=self.args.source.access, checked=True)

    def score_only(self, score: Callable[[str], dict[str, float]]) -> dict[str, float]:
        """--eval_only: report score(split) for each held-out split, or else for all the data. Returns the metrics."""
        for split in evaluation.check_splits(self.args, self.data):
            self.report(split, score(split))
        return self.metrics

    def test_and_export(self, score: Callable[[str], dict[str, float]]) -> dict[str, float]:
        """With the last weights, or the best: report score("test") if there is such a split, and write the model."""
        best = self.load_best()
        if "test" in self.data.splits:
            self.report("test", score("test"), best)
        self.finish(best)
        return self.metrics

    def load_best(self) -> int:
        """Go back to the best checkpoint's weights, if one was asked for. Returns the step of those now loaded."""
        if self.best and self.best["step"] != self.step:
            path = self.folder / f"checkpoint-{self.best['step']}"
            if problem := checkpoint.damage(path, self.world):
                console.notice(
                    f"the best checkpoint, {path}, is damaged ({problem}), so the run ends with the last."
                )
                return self.step
            checkpoint.restore(path, self.net, None, self.world)
            self.metrics |= self.best.get("metrics", {})
            console.say(
                f"The best {self.args.metric_for_best_model}, {self.best['value']:.4f}, was that of {path.name}."
            )
            return self.best["step"]
        return self.step

    def finish(self, step: int) -> None:
        """Export that step's checkpoint as the run's model."""

        def export() -> None:
            source = self._as_model(self.folder / f"checkpoint-{step}")
            with disk.temporary_path(self.folder / "model.safetensors") as draft:
                draft.mkdir()
                saving.export(
                    source,
                    draft,
                    DTYPES[self.args.save_dtype],
                    self.args.merge_lora,
                    self.load_options,
                )
                self.data.save_tokenizer(draft)
                tokenization.set_end_token(draft, self.data.tokenizer)
                if run_folder.is_free(self.folder, model_card.CARD):
                    (draft / model_card.CARD).write_text(
                        self._card(step, self.metrics), encoding="utf-8"
                    )
                else:
                    console.notice(
                        f"{self.folder / model_card.CARD} has your text, and is kept in place of a model card."
                    )
                if own:
                    checkpoint.load(
                        Path(source.name), {f"model/{name}": x for name, x in own.items()}, World()
                    )
                    tensors = {name.removeprefix(OWN): x for name, x in own.items()}
                    safetensors.torch.save_file(tensors, draft / "net.safetensors")
                run_folder.publish(draft, self.folder)

        if self.skipped == self.step > 0:
            raise console.UserError(
                "No step changed the weights, as no gradient was finite. Check the model and the data, or raise "
                "--precision; then start again with --overwrite_output_dir."
            )
        own = {
            name: torch.empty(x.shape, dtype=x.dtype) for name, x in self.net.own_state().items()
        }
        self.optimizer.zero_grad()  # room for the exported copy
        self.optimizer.state.clear()
        with console.working("Writing the model"):
            self.world.on_rank_zero(export)
        if self.args.save_only_model:
            self.world.on_rank_zero(lambda: self._prune(finished=True))
            console.say(
                "Without a checkpoint this run can't be extended. To train it further, give it as --model."
            )
        console.say(f"Finished. The model is in {self.folder}")
