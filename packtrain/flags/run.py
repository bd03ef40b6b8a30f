"""The flags about the model, the metrics and the run, which several scripts share.

Each script's own dataclass inherits them, so on the command line all are flat.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Literal

from packtrain import cli, console
from packtrain.console import UserError
from packtrain.flags.specs import (
    Access,
    ExecutionSpec,
    LoraSpec,
    ModelSource,
    TokenizerSpec,
    TrainedVision,
    TuningSpec,
)

_LORA_FLAGS = (
    "lora_rank", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "lora_target_modules",
    "lora_target_parameters", "merge_lora",
)  # fmt: skip

# The metrics that compare a generated text with its reference.
REFERENCE_METRICS = [
    "exact_match", "f1", "final_number", "math_verify", "tool_call", "rouge", "bleu", "accuracy",
    "binary_f1", "matthews", "pearson", "spearman", "mauve",
]  # fmt: skip
_METRICS = [*REFERENCE_METRICS, "perplexity", "dist", "repetition", "zipf"]
# The metrics that give several scores. Any other gives one, under its own name.
_SCORES = {
    "rouge": ["rouge1", "rouge2", "rougeL", "rougeLsum"],
    "dist": ["dist_1", "dist_2", "dist_3", "dist_4"],
    # Not plain "perplexity", since eval_perplexity is that of the validation loss.
    "perplexity": ["judge_perplexity", "judge_perplexity_pooled"],
}


def check_metric_names(names: Sequence[str]) -> None:
    """Refuse a name that is not a metric's, and suggest the nearest that is."""
    for name in names:
        if name not in _METRICS:
            hint = console.nearest(name, _METRICS)
            raise UserError(f"--metrics takes {', '.join(_METRICS)}, not {name!r}.{hint}")


def score_names(names: Sequence[str]) -> list[str]:
    """The keys that metrics.score() returns for these metrics."""
    keys = []
    for name in names:
        keys += _SCORES.get(name, [name])
    return keys


def _split_at_commas(values: list[str]) -> list[str]:
    """Let a list flag take `a,b` as well as `a b`."""
    names = []
    for value in values:
        names += value.split(",")
    return names


@dataclass(frozen=True)
class Start:
    """What a run fixes when it first starts, and keeps when it is resumed."""

    date: str | None = None  # the day that a chat template prints, as YYYY-MM-DD; None is today
    # The embedding rows that its adapter trains; None until they are chosen.
    token_rows: list[int] | None = None
    # Whether the run began in a version that always joined pairs of strings, even on a chat model.
    joins_pairs: bool = False
    # Whether it began before models had an identity, experts took 4 bits, or --use_lora false
    # merged an adapter.
    legacy: bool = False
    # Whether it began in version 0.1.0 or earlier. It then keeps that version's reading of the
    # data, and its defaults, since other rows would make the resume inexact.
    old_reading: bool = False
    # packed rows per step, over all processes (default: 8, or fewer if that makes under 40 steps)
    global_batch_size: int | None = None
    row_tokens: int | None = None


@dataclass(kw_only=True)
class ModelArguments(cli.Arguments):
    """Model and tokenizer."""

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # a tokenizer other than the model's
    tokenizer_name: str | None = None
    # with --merge_file: the vocabulary of a GPT-2 style tokenizer
    vocab_file: str | None = None
    # with --vocab_file: the merges of a GPT-2 style tokenizer
    merge_file: str | None = None
    # tokens to add to the vocabulary; the embeddings grow to hold them
    added_tokens: list[str] = field(default_factory=list)
    # the model's branch, tag or commit on the Hub
    model_revision: str | None = None
    # where downloads and packed data are kept
    cache_dir: str | None = None
    # a Hub token; never written to a run folder
    token: str | bool | None = None
    # run Python code that comes with the model
    trust_remote_code: bool = False
    # load weights that are not safetensors, and so could run code
    allow_pickle: bool = False
    # hold the frozen layers in 4-bit NF4, as in QLoRA (default: as --model was saved)
    load_in_4bit: bool | None = None
    # open an adapter although its base model has changed since it was trained
    allow_base_change: bool = False
    # the seed of everything random
    seed: int = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "seed")
        if (self.vocab_file is None) != (self.merge_file is None):
            raise UserError("--vocab_file and --merge_file go together.")
        if self.vocab_file and self.tokenizer_name:
            raise UserError("Give either --tokenizer_name or --vocab_file with --merge_file.")

    @property
    def source(self) -> ModelSource:
        """Which model these flags name. A subclass with more flags about that extends it."""
        access = Access(
            cache_dir=self.cache_dir,
            token=self.token,
            trust_remote_code=self.trust_remote_code,
            allow_pickle=self.allow_pickle,
            allow_base_change=self.allow_base_change,
        )
        tokenizer = TokenizerSpec(
            name=self.tokenizer_name,
            vocab_file=self.vocab_file,
            merge_file=self.merge_file,
            added_tokens=tuple(self.added_tokens),
        )
        return ModelSource(
            name=self.model,
            revision=self.model_revision,
            access=access,
            load_in_4bit=self.load_in_4bit,
            tokenizer=tokenizer,
        )


@dataclass(kw_only=True)
class MetricArguments(cli.Arguments):
    """Metrics."""

    # metrics for generated text, such as exact_match,rouge; docs/evaluation.md lists them
    metrics: list[str] = field(default_factory=list)
    # the model that scores the text for --metrics perplexity
    autoregressive_eval_model: str = "EleutherAI/gpt-neo-1.3B"
    # the model that embeds the text for --metrics mauve
    mauve_model: str = "openai-community/gpt2-large"

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [name.strip() for name in _split_at_commas(self.metrics) if name.strip()]
        self.metrics = list(dict.fromkeys(names))  # without repeats, in order
        check_metric_names(self.metrics)
        for flag, name in (("autoregressive_eval_model", "perplexity"), ("mauve_model", "mauve")):
            if self.changed(flag) and name not in self.metrics:
                raise UserError(f"--{flag} does nothing without --metrics {name}.")


@dataclass(kw_only=True)
class RunArguments(MetricArguments, ModelArguments):
    """The run: what is trained, where, and what is kept."""

    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # start afresh, deleting the run that is in --output_dir
    overwrite_output_dir: bool = False
    # resume although the data has changed; the resume is then not exact
    allow_data_change: bool = False
    # score the validation and test splits, and train nothing
    eval_only: bool = False
    # print the start-up summary, an example and a memory estimate, and train nothing
    dry_run: bool = False

    # optimizer steps, in place of --num_train_epochs
    max_steps: int | None = None
    # passes over the data (default: 1)
    num_train_epochs: float | None = None
    # packed rows per step, over all processes (default: 8, or fewer if that makes under 40 steps)
    global_batch_size: int | None = None
    # cut the training rows to about this many tokens, to get more steps from little data
    # (default: only if one row a step makes under 40 steps)
    row_tokens: int | None = None
    # rows per micro-batch (default: chosen for speed, within the memory)
    micro_batch_size: int | None = None

    # start from random weights; only the architecture and tokenizer come from --model
    from_scratch: bool = False
    # train this architecture from scratch, such as llama, in place of --model
    model_type: str | None = None
    # changes to the model's config: "hidden_size=256,num_hidden_layers=4"
    config_overrides: str | None = None
    # don't train the token embeddings
    freeze_embedding: bool = False
    # train only what packtrain adds to the model, and --trainable_modules
    freeze_model: bool = False
    # train only these modules, or with LoRA train them in full beside it, such as lm_head
    trainable_modules: list[str] = field(default_factory=list)
    # with images: also train the projector, or all, which includes the vision encoder
    # (default: none, or as an adapter has it)
    train_vision: TrainedVision | None = None
    # train a LoRA adapter; false merges an adapter that is given as --model
    # (default: true if --model is an adapter)
    use_lora: bool | None = None
    # the LoRA adapter's rank
    lora_rank: int = 16
    # the adapter's update is scaled by alpha / rank
    lora_alpha: float = 32.0
    # dropout on the adapter's input
    lora_dropout: float = 0.0
    # rsLoRA: scale the adapter's update by alpha / sqrt(rank)
    use_rslora: bool = False
    # DoRA: also learn the magnitude of each output's weights
    use_dora: bool = False
    # the modules that get an adapter, such as q_proj (default: all linear layers)
    lora_target_modules: list[str] = field(default_factory=list)
    # weights outside linear layers that get an adapter, such as an MoE model's experts.down_proj
    lora_target_parameters: list[str] = field(default_factory=list)
    # merge the adapter at the end, and save a plain model
    merge_lora: bool = False

    # the number format of the arithmetic; trained weights stay float32. auto is fp32 on a CPU, and
    # on a GPU bf16, or else fp16
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    # the attention kernel; stock runs the model's own code, without packing
    attention: Literal["auto", "flash", "varlen", "efficient", "flex", "sdpa", "stock"] = "auto"
    # recompute layers in the backward pass (default: if a row does not fit otherwise)
    gradient_checkpointing: bool | None = None
    # run the MLPs on slices of a row (default: if a row does not fit otherwise)
    tiled_mlp: bool | None = None
    # keep checkpointed layers' inputs in host memory (default: if a row does not fit otherwise)
    activation_offloading: bool | None = None
    # torch.compile the layers and the loss (default: on CUDA, unless the run is short)
    compile: bool | None = None
    # use Liger's Triton norms and MLPs, on CUDA
    use_liger_kernel: bool = False
    # FSDP: shard the model over all processes, within each node, or not at all
    sharding: Literal["full", "node", "none"] = "full"
    # keep weights, gradients and optimizer state in host memory
    cpu_offload: bool = False
    # GB of host memory in each process for a frozen vision encoder's outputs
    # (default: a quarter of the free memory)
    image_cache_gb: float | None = None

    # steps between lines of metrics.jsonl; below 1, a share of the run
    logging_steps: float = 1
    # also send the metrics to these loggers
    report_to: list[Literal["tensorboard", "wandb"]] = field(default_factory=list)
    # trace the second step into the run folder, and print its top operators
    profile: bool = False
    # steps between validations; below 1, a share of the run (default: only at the end)
    eval_steps: float | None = None
    # how many prompts --metrics scores at each evaluation
    max_eval_generations: int = 64
    # the most new tokens in a reply that --metrics scores (default: 256; in diffusion, as trained)
    generation_max_length: int | None = None
    # steps between checkpoints; below 1, a share of the run. The last step always saves one
    save_steps: float = 500
    # keep only this many checkpoints, and the best
    save_total_limit: int | None = None
    # keep the best checkpoint by loss or one of --metrics, and end with it
    metric_for_best_model: str | None = None
    # copy each checkpoint to this fsspec URL, such as s3://bucket/run
    archive_url: str | None = None
    # the number format of the final model's weights
    save_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    # delete the checkpoints once the run has finished
    save_only_model: bool = False

    # Not a flag: a script names itself here, so that only it and its copies resume its runs.
    script = ""
    # Not flags either: the scores that the script's validation gives whatever --metrics says, by
    # which way is better. --metric_for_best_model may name them. Early stopping takes the first.
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss",)
    higher_is_better: ClassVar[tuple[str, ...]] = ()
    # Nor this: the rows in a step, unless the data is small.
    usual_batch_size: ClassVar[int] = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        self._normalize()
        self._check_counts()
        self._normalize_intervals()
        self._check_model_and_folder()
        self._check_length()
        self._check_tuning()
        self._check_eval_only()
        self._check_metrics()

    def _normalize(self) -> None:
        """Fill in what other flags imply, and give each value one spelling."""
        if self.max_steps == -1:  # as in transformers
            self.max_steps = None
        self.trainable_modules = _split_at_commas(self.trainable_modules)
        if self.model_type is not None:
            self.from_scratch = True
        if self.trains_adapter:
            self.use_lora = True
        if self.metric_for_best_model:
            self.metric_for_best_model = self.metric_for_best_model.removeprefix("eval_")

    def _check_counts(self) -> None:
        self.at_least(
            1, "max_steps", "global_batch_size", "row_tokens", "micro_batch_size", "lora_rank"
        )
        self.at_least(1, "max_eval_generations", "generation_max_length", "save_total_limit")
        self.at_least(0, "image_cache_gb")

    def _normalize_intervals(self) -> None:
        """An interval is a share of the run, or else a count of steps, which becomes an int."""
        for name in ("eval_steps", "save_steps", "logging_steps"):
            interval = getattr(self, name)
            if interval is None or 0 < interval < 1:
                continue
            if interval < 1 or interval % 1:
                raise UserError(
                    f"--{name} must be at least 1 and whole, or a share such as 0.1, "
                    f"not {interval:g}."
                )
            setattr(self, name, int(interval))

    def _check_model_and_folder(self) -> None:
        if not self.model and not self.model_type:
            raise UserError("Give --model, or --model_type to train from scratch.")
        if self.model and self.model_type:
            raise UserError("Give either --model or --model_type.")
        if not (self.output_dir or self.eval_only or self.dry_run):
            raise UserError("Give --output_dir, a folder for the run.")

    def _check_length(self) -> None:
        if self.max_steps and self.num_train_epochs:
            raise UserError("Give either --max_steps or --num_train_epochs.")
        if self.num_train_epochs is not None and self.num_train_epochs <= 0:
            raise UserError("--num_train_epochs must be above 0.")

    def _check_tuning(self) -> None:
        """Check the flags that say which weights are trained, and how."""
        if not 0 <= self.lora_dropout < 1:
            raise UserError("--lora_dropout must be at least 0 and below 1.")
        if self.from_scratch and self.use_lora:
            raise UserError("--use_lora would leave the weights of --from_scratch random.")
        if self.from_scratch and self.train_vision in ("none", "projector"):
            raise UserError(
                f"--train_vision {self.train_vision} leaves the tower of --from_scratch random."
            )
        if self.image_cache_gb and self.train_vision in ("projector", "all"):
            raise UserError(
                "--image_cache_gb keeps features that never change, and --train_vision changes "
                "them. Drop one."
            )
        if self.from_scratch and self.load_in_4bit:
            raise UserError("--load_in_4bit is for pretrained weights, not --from_scratch.")
        if self.activation_offloading and self.gradient_checkpointing is False:
            raise UserError(
                "--activation_offloading moves what checkpointing keeps; "
                "drop --gradient_checkpointing false."
            )
        if self.use_lora and self.freeze_model:
            raise UserError("--use_lora freezes the model already; drop --freeze_model.")

    def _check_eval_only(self) -> None:
        if not self.eval_only:
            return
        if self.overwrite_output_dir:
            raise UserError("--eval_only writes no run; drop --overwrite_output_dir.")
        if self.metric_for_best_model:
            raise UserError("--eval_only keeps no checkpoint; drop --metric_for_best_model.")
        if self.save_only_model:
            raise UserError("--eval_only writes no run; drop --save_only_model.")

    def _check_metrics(self) -> None:
        best = self.metric_for_best_model
        known = [*self.own_scores, *score_names(self.metrics)]
        if best is not None and best not in known:
            raise UserError(
                f"--metric_for_best_model: this script and --metrics give no score called {best}, "
                f"but only {', '.join(known)}."
            )
        generation_flags = self.changed("max_eval_generations", "generation_max_length")
        if generation_flags and not self.metrics:
            raise UserError(f"{' and '.join(generation_flags)} would do nothing without --metrics.")

    @property
    def own_scores(self) -> tuple[str, ...]:
        return self.lower_is_better + self.higher_is_better

    @property
    def source(self) -> ModelSource:
        return replace(
            super().source,
            model_type=self.model_type,
            config_overrides=self.config_overrides,
            from_scratch=self.from_scratch,
        )

    @property
    def tuning(self) -> TuningSpec:
        """Which weights these flags train."""
        lora = LoraSpec(
            rank=self.lora_rank,
            alpha=self.lora_alpha,
            dropout=self.lora_dropout,
            use_rslora=self.use_rslora,
            use_dora=self.use_dora,
            target_modules=tuple(self.lora_target_modules),
            target_parameters=tuple(self.lora_target_parameters),
            changed_flags=tuple(self.changed(*_LORA_FLAGS)),
        )
        return TuningSpec(
            use_lora=self.use_lora,
            lora=lora,
            freeze_embedding=self.freeze_embedding,
            freeze_model=self.freeze_model,
            trainable_modules=tuple(self.trainable_modules),
            train_vision=self.train_vision,
            eval_only=self.eval_only,
            seed=self.seed,
        )

    @property
    def execution(self) -> ExecutionSpec:
        """How these flags run the trained model's layers."""
        return ExecutionSpec(
            attention=self.attention,
            micro_batch_size=self.micro_batch_size,
            compile=self.compile,
            use_liger_kernel=self.use_liger_kernel,
            gradient_checkpointing=self.gradient_checkpointing,
            tiled_mlp=self.tiled_mlp,
            activation_offloading=self.activation_offloading,
        )

    @property
    def trains_adapter(self) -> bool:
        """Whether the run trains a LoRA adapter, as far as the flags and a local --model tell."""
        if self.use_lora is not None or self.from_scratch:
            return bool(self.use_lora)
        return Path(str(self.model), "adapter_config.json").is_file()

    @property
    def batch_size(self) -> int:
        """--global_batch_size, which a run's own copy of the flags always has."""
        return self.global_batch_size or self.usual_batch_size

    @property
    def rows_per_step(self) -> int:
        """The most rows that a step trains on. A script that makes several of each overrides it."""
        return self.batch_size
