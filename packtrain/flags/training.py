"""TrainingArguments: all the flags that every training script has, which its Args inherits."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from packtrain.console import UserError
from packtrain.flags.data import DataArguments
from packtrain.flags.run import RunArguments


@dataclass(kw_only=True)
class TrainingArguments(RunArguments, DataArguments):
    """The optimizer, and when to validate and stop."""

    # the peak learning rate (default: 2e-5; 2e-4 with LoRA; 6e-4 from scratch)
    learning_rate: float | None = None
    # the learning rate's schedule
    lr_scheduler_type: Literal[
        "linear", "cosine", "cosine_with_min_lr", "cosine_with_restarts", "polynomial", "constant",
        "constant_with_warmup",
    ] = "cosine"  # fmt: skip
    # the schedule's options, as JSON: '{"min_lr_rate": 0.1}' or '{"power": 2}'
    lr_scheduler_kwargs: str | None = None
    # steps of warm-up; below 1, a share of all steps, rounded down
    warmup_steps: float = 0.03
    # the optimizer; muon is Muon for the layers' matrices and AdamW for the rest
    optim: Literal["adamw", "adamw_8bit", "adafactor", "muon", "sgd"] = "adamw"
    # the decay of AdamW's mean gradient
    adam_beta1: float = 0.9
    # the decay of AdamW's mean squared gradient
    adam_beta2: float = 0.999
    # added to the denominator of AdamW's update
    adam_epsilon: float = 1e-8
    # weight decay, which skips norms, biases and diffusion's time embedding
    weight_decay: float = 0.0
    # clip the gradient to this norm; 0 does not clip
    max_grad_norm: float = 1.0

    # when to validate: epoch is after each epoch, in place of --eval_steps
    eval_strategy: Literal["no", "steps", "epoch"] | None = None
    # when to save a checkpoint: epoch is after each epoch, in place of --save_steps
    save_strategy: Literal["steps", "epoch"] = "steps"
    # also validate before the first step
    eval_on_start: bool = False
    # stop after this many validations in a row that are not the best
    early_stopping_patience: int | None = None

    def __post_init__(self) -> None:
        if self.early_stopping_patience is not None and not self.eval_only:
            self.metric_for_best_model = self.metric_for_best_model or self.own_scores[0]
        super().__post_init__()
        if self.learning_rate is None:
            self.learning_rate = self._default_learning_rate()
        self._check_optimizer()
        self._check_schedule()
        self._check_strategies()

    @property
    def scores_calls(self) -> bool:
        return "tool_call" in self.metrics

    def _default_learning_rate(self) -> float:
        if self.from_scratch:
            return 6e-4
        return 2e-4 if self.use_lora else 2e-5

    def _check_optimizer(self) -> None:
        self.at_least(0, "learning_rate", "weight_decay", "max_grad_norm", "adam_epsilon")
        if not (0 <= self.adam_beta1 < 1 and 0 <= self.adam_beta2 < 1):
            raise UserError("--adam_beta1 and --adam_beta2 must be at least 0 and below 1.")
        adam_flags = self.changed("adam_beta1", "adam_beta2", "adam_epsilon")
        if adam_flags and self.optim in ("adafactor", "sgd"):
            raise UserError(f"{adam_flags[0]} is not for --optim {self.optim}.")

    def _check_schedule(self) -> None:
        self.at_least(0, "warmup_steps")
        asks_for_warmup = self.warmup_steps and self.changed("warmup_steps")
        if self.lr_scheduler_type == "constant" and asks_for_warmup:
            raise UserError(
                "--lr_scheduler_type constant has no warm-up. Use constant_with_warmup."
            )
        has_floor = "min_lr" in (self.lr_scheduler_kwargs or "")
        if self.lr_scheduler_type == "cosine_with_min_lr" and not has_floor:
            raise UserError(
                "--lr_scheduler_type needs its floor, such as "
                """--lr_scheduler_kwargs '{"min_lr_rate": 0.1}'"""
            )

    def _check_strategies(self) -> None:
        """Check the flags that say when to validate, save and stop."""
        self.at_least(1, "early_stopping_patience")
        if self.eval_strategy == "steps" and not self.eval_steps:
            raise UserError("--eval_strategy steps needs --eval_steps.")
        if self.eval_strategy in ("no", "epoch") and self.eval_steps:
            raise UserError("--eval_steps needs --eval_strategy steps.")
        if self.save_strategy == "epoch" and self.changed("save_steps"):
            raise UserError("--save_steps needs --save_strategy steps.")
        training_flags = self.changed("early_stopping_patience", "eval_on_start")
        if self.eval_only and training_flags:
            raise UserError(f"{' and '.join(training_flags)} would do nothing with --eval_only.")
        validates_along_the_way = self.eval_steps or self.eval_strategy == "epoch"
        if self.early_stopping_patience and not validates_along_the_way:
            raise UserError(
                "--early_stopping_patience needs --eval_steps, or --eval_strategy epoch."
            )

    # ------------------------------------------------------------ once the data is known

    def count_steps(self, steps_per_epoch: int) -> int:
        if self.eval_only:
            return 0
        return self.max_steps or math.ceil((self.num_train_epochs or 1) * steps_per_epoch)

    def splits_to_score(self, splits: Collection[str]) -> list[str]:
        """What --eval_only scores: the held-out splits, or all the data if there is none."""
        return [split for split in ("validation", "test") if split in splits] or ["train"]

    def check_splits(self, splits: Collection[str]) -> None:
        """Refuse the flags that need a split which the data lacks."""
        if self.eval_only:
            return
        if "train" not in splits:
            raise UserError("The data has no training rows. To only score it, pass --eval_only.")
        if "validation" in splits:
            return
        needs_validation = {
            "--eval_steps": self.eval_steps,
            "--eval_strategy": self.eval_strategy in ("steps", "epoch"),
            "--eval_on_start": self.eval_on_start,
            "--early_stopping_patience": self.early_stopping_patience,
            "--metric_for_best_model": self.metric_for_best_model,
            "--metrics": self.metrics and "test" not in splits,
        }
        for flag, is_given in needs_validation.items():
            if is_given:
                raise UserError(
                    f"{flag} needs validation data: give --split, such as 98,2, or "
                    "--validation_file."
                )
