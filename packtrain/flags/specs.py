"""Frozen values that the flags are turned into, for the code that never sees a flags object.

The flag classes build them: `args.source`, `args.tuning` and `args.execution`. To describe a
second model, or to try other settings, make a new one or use `dataclasses.replace`.
"""

from dataclasses import dataclass, field
from typing import Literal

# What learns beside the language model. "all" is the vision tower and the projector.
TrainedVision = Literal["none", "projector", "all"]


@dataclass(frozen=True, kw_only=True)
class Access:
    """How a model's files are fetched, and how far they are trusted."""

    cache_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    trust_remote_code: bool = False
    allow_pickle: bool = False
    allow_base_change: bool = False


@dataclass(frozen=True, kw_only=True)
class TokenizerSpec:
    """Where a tokenizer comes from, and what is added to it. The default is the model's own."""

    name: str | None = None
    vocab_file: str | None = None
    merge_file: str | None = None
    added_tokens: tuple[str, ...] = ()
    # --template, in a script that has it. If it names a model, that model's template is borrowed.
    template: str | None = None
    # Whether the template's control tokens are added too. Only training can teach them to a model.
    learns_template: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """Which model to open, with its tokenizer."""

    # A Hub name or a folder. It is empty if `model_type` names an architecture instead.
    name: str = ""
    revision: str | None = None
    access: Access = Access()
    load_in_4bit: bool | None = None  # None leaves the model as it was stored or trained
    tokenizer: TokenizerSpec = TokenizerSpec()
    model_type: str | None = None
    config_overrides: str | None = None
    from_scratch: bool = False
    # `name` is a checkpoint that is known to be whole, so its checksums are not computed again.
    checked: bool = False
    # The run began before experts took 4 bits, and before --use_lora false merged an adapter.
    legacy: bool = False
    # Version 0.1.0 began the run. It took any kind of model.
    old_reading: bool = False

    def another(self, name: str, load_in_4bit: bool | None = None) -> "ModelSource":
        """The source of a second model in the same run, such as a teacher."""
        return ModelSource(
            name=name,
            access=self.access,
            load_in_4bit=load_in_4bit,
            legacy=self.legacy,
            old_reading=self.old_reading,
        )


@dataclass(frozen=True, kw_only=True)
class LoraSpec:
    """The settings of a new LoRA adapter."""

    rank: int = 16
    alpha: float = 32.0
    dropout: float = 0.0
    use_rslora: bool = False
    use_dora: bool = False
    target_modules: tuple[str, ...] = ()
    target_parameters: tuple[str, ...] = ()
    # The LoRA flags that the user set, such as "--lora_rank", to refuse where they can't apply.
    changed_flags: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TuningSpec:
    """Which of a model's weights are trained."""

    use_lora: bool | None = None  # None keeps an adapter if the model is one, and False merges it
    lora: LoraSpec = LoraSpec()
    freeze_embedding: bool = False
    freeze_model: bool = False
    trainable_modules: tuple[str, ...] = ()
    # None is "none"; but "all" from scratch, and in an adapter whatever that has.
    train_vision: TrainedVision | None = None
    has_images: bool = False  # whether the data has any
    # The embedding rows that a new adapter trains, if the run has fixed them. None chooses them.
    token_rows: list[int] | None = None
    eval_only: bool = False  # the model is only run, so it needs no weight that learns
    seed: int = 42  # of new weights


@dataclass(frozen=True, kw_only=True)
class ExecutionSpec:
    """How a model's layers are run. None leaves a choice to planning, and none changes a result."""

    attention: str = "auto"
    micro_batch_size: int | None = None
    compile: bool | None = None
    use_liger_kernel: bool = False
    gradient_checkpointing: bool | None = None
    tiled_mlp: bool | None = None
    activation_offloading: bool | None = None


@dataclass(frozen=True, kw_only=True)
class ParallelDims:
    """The degree of each kind of model parallelism. Data parallelism gets the processes left."""

    tensor: int = 1
    pipeline: int = 1
    context: int = 1
