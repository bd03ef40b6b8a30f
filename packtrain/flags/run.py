"""The flags that scripts share. Each script's own dataclass inherits them, so on the command line all are flat."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from packtrain import cli, console

INTERVALS = ("eval_steps", "save_steps", "logging_steps")
ACCESS = ("cache_dir", "token", "trust_remote_code", "allow_pickle", "allow_base_change")  # hold for every model
REFERENCE_METRICS = [
    "exact_match", "f1", "final_number", "tool_call", "rouge", "bleu", "accuracy", "binary_f1", "matthews", "pearson",
    "spearman", "mauve",
]  # fmt: skip
_METRICS = [*REFERENCE_METRICS, "perplexity", "dist", "repetition", "zipf"]
_SCORES = {  # the metrics that give several scores
    "rouge": ["rouge1", "rouge2", "rougeL", "rougeLsum"],
    "dist": ["dist_1", "dist_2", "dist_3", "dist_4"],
    "perplexity": ["judge_perplexity", "judge_perplexity_pooled"],  # eval_perplexity is the validation loss's
}


def check_metric_names(names: Sequence[str]) -> None:
    for name in names:
        if name not in _METRICS:
            hint = console.nearest(name, _METRICS)
            raise console.UserError(f"--metrics takes {', '.join(_METRICS)}, not {name!r}.{hint}")


def score_names(names: Sequence[str]) -> list[str]:
    """The keys that metrics.score() returns for these metrics."""
    return [key for name in names for key in _SCORES.get(name, [name])]


@dataclass(frozen=True)
class Start:
    """What a run fixes when it first starts, and keeps when it is resumed."""

    date: str | None = None  # the day that a chat template prints, as YYYY-MM-DD; None is today
    token_rows: list[int] | None = None  # the embedding rows that its adapter trains; None until they are chosen
    joins_pairs: bool = False  # it began when pairs of strings were always joined, even on a chat model
    legacy: bool = False  # it began before models had an identity, experts took 4 bits, or --use_lora false merged


@dataclass(kw_only=True)
class ModelArguments(cli.Arguments):
    """Model and tokenizer."""

    model: str = ""  # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    tokenizer_name: str | None = None  # a tokenizer other than the model's
    vocab_file: str | None = None  # with --merge_file: a GPT-2 style tokenizer from its two files
    merge_file: str | None = None  # see --vocab_file
    added_tokens: list[str] = field(default_factory=list)  # new tokens; the embeddings grow to hold them
    model_revision: str | None = None  # a branch, tag or commit on the Hub
    cache_dir: str | None = None  # where downloads and packed data are kept
    token: str | bool | None = None  # a Hub token; never written to a run folder
    trust_remote_code: bool = False  # run Python code that comes with the model
    allow_pickle: bool = False  # load weights that are not safetensors, and so could run code
    load_in_4bit: bool | None = None  # frozen layers in NF4 (default: as --model was)
    allow_base_change: bool = False  # open an adapter although its base has changed
    seed: int = 42  # for everything random

    run_start = Start()  # not a flag: runs.guarded() sets it for a run
    checked = ""  # not a flag: a checkpoint that is known to be whole, so that its files are not summed again
    from_scratch = False  # a flag only of runs

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "seed")
        if (self.vocab_file is None) != (self.merge_file is None):
            raise console.UserError("--vocab_file and --merge_file go together.")
        if self.vocab_file and self.tokenizer_name:
            raise console.UserError("Give either --tokenizer_name or --vocab_file with --merge_file.")


@dataclass(kw_only=True)
class MetricArguments(cli.Arguments):
    """Scores."""

    metrics: list[str] = field(default_factory=list)  # such as exact_match,rouge; docs/evaluation.md lists them
    autoregressive_eval_model: str = "EleutherAI/gpt-neo-1.3B"  # the judge for the metric perplexity
    mauve_model: str = "openai-community/gpt2-large"  # gives the features for the metric mauve

    def __post_init__(self) -> None:
        super().__post_init__()
        names = (name.strip() for text in self.metrics for name in text.split(","))
        self.metrics = list(dict.fromkeys(filter(None, names)))
        check_metric_names(self.metrics)
        for flag, name in (("autoregressive_eval_model", "perplexity"), ("mauve_model", "mauve")):
            if self.changed(flag) and name not in self.metrics:
                raise console.UserError(f"--{flag} does nothing without --metrics {name}.")


@dataclass(kw_only=True)
class RunArguments(MetricArguments, ModelArguments):
    """The run: what is trained, where, and what is kept."""

    output_dir: str = ""  # the run folder; the same command again resumes from it
    overwrite_output_dir: bool = False  # start afresh, deleting the run that is there
    allow_data_change: bool = False  # resume on data that has changed; not exact
    eval_only: bool = False  # score the validation and test splits, and train nothing
    dry_run: bool = False  # print the plan, an example and a memory estimate, and train nothing

    max_steps: int | None = None  # optimizer steps, in place of --num_train_epochs
    num_train_epochs: float | None = None  # passes over the data (default: 1)
    global_batch_size: int = 8  # rows per step, over all processes
    micro_batch_size: int | None = None  # rows per micro-batch (default: chosen for speed, within the memory)

    from_scratch: bool = False  # random weights; only the architecture comes from --model
    model_type: str | None = None  # from scratch with no --model: an architecture, such as llama
    config_overrides: str | None = None  # changes to the model's config: "hidden_size=256,num_hidden_layers=4"
    freeze_embedding: bool = False  # don't train the token embeddings
    freeze_model: bool = False  # train only what packtrain adds to the model, and --trainable_modules
    trainable_modules: list[str] = field(default_factory=list)  # train only these, or these beside LoRA: lm_head
    use_lora: bool | None = None  # train a LoRA adapter; implied when --model is one, unless false: that merges it
    lora_rank: int = 16  # the adapter's rank
    lora_alpha: float = 32.0  # its update is scaled by alpha / rank
    lora_dropout: float = 0.0  # dropout on its input
    use_rslora: bool = False  # scale the update by alpha / sqrt(rank) instead
    use_dora: bool = False  # DoRA: also learn the magnitude of each output's weights
    lora_target_modules: list[str] = field(default_factory=list)  # such as q_proj (default: all linear layers)
    lora_target_parameters: list[str] = field(default_factory=list)  # such as experts.down_proj
    merge_lora: bool = False  # end with a plain model in place of the adapter

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # of the arithmetic; trained weights stay float32
    attention: Literal["auto", "flash", "varlen", "efficient", "flex", "sdpa", "stock"] = "auto"  # stock: no packing
    gradient_checkpointing: bool | None = None  # recompute layers in the backward pass (default: if a row needs it)
    tiled_mlp: bool | None = None  # run MLPs on slices of a row (default: if it must)
    activation_offloading: bool | None = None  # layers' inputs in host memory (likewise)
    compile: bool | None = None  # torch.compile the layers and the loss (default: on CUDA, unless the run is short)
    use_liger_kernel: bool = False  # Liger's Triton norms and MLPs, on CUDA
    sharding: Literal["full", "node", "none"] = "full"  # shard over all processes, within each node, or not at all
    cpu_offload: bool = False  # keep weights, gradients and optimizer state in host memory

    logging_steps: float = 1  # steps between lines of metrics.jsonl, or a share of the run
    report_to: list[Literal["tensorboard", "wandb"]] = field(default_factory=list)  # also log there
    profile: bool = False  # trace the second step into the run folder, and print its top operators
    eval_steps: float | None = None  # steps between validations, or a share of the run (default: only at the end)
    max_eval_generations: int = 64  # how many prompts --metrics scores at each evaluation
    generation_max_length: int | None = None  # the most new tokens for each (default: 256; in diffusion, as trained)
    save_steps: float = 500  # steps between checkpoints, or a share of the run; the last step always leaves one
    save_total_limit: int | None = None  # keep only this many checkpoints, and the best
    metric_for_best_model: str | None = None  # keep the best checkpoint by loss or one of --metrics, and end with it
    archive_url: str | None = None  # copy each checkpoint to this fsspec URL, such as s3://bucket/run
    save_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"  # of the final model
    save_only_model: bool = False  # delete the checkpoints once the run has finished

    script = ""  # not a flag: a script names itself here, so that only it and its copies resume its runs
    main_score = "loss"  # not a flag: what every validation gives, whatever --metrics says

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_steps = None if self.max_steps == -1 else self.max_steps  # as in transformers
        self.at_least(1, "max_steps", "global_batch_size", "micro_batch_size", "lora_rank")
        self.at_least(1, "max_eval_generations", "generation_max_length", "save_total_limit")
        for name in INTERVALS:
            every = getattr(self, name)
            if every is not None and not 0 < every < 1:
                if every < 1 or every % 1:
                    raise console.UserError(
                        f"--{name} must be at least 1 and whole, or a share such as 0.1, not {every:g}."
                    )
                setattr(self, name, int(every))
        self.trainable_modules = [name for text in self.trainable_modules for name in text.split(",")]
        self.from_scratch = self.from_scratch or self.model_type is not None
        if self.trains_adapter:
            self.use_lora = True
        self.metric_for_best_model = self.metric_for_best_model and self.metric_for_best_model.removeprefix("eval_")
        best = self.metric_for_best_model
        unscored = self.changed("max_eval_generations", "generation_max_length")
        console.refuse(
            (not self.model and not self.model_type, "Give --model, or --model_type to train from scratch."),
            (self.model and self.model_type, "Give either --model or --model_type."),
            (not (self.output_dir or self.eval_only or self.dry_run), "Give --output_dir, a folder for the run."),
            (self.max_steps and self.num_train_epochs, "Give either --max_steps or --num_train_epochs."),
            (self.num_train_epochs is not None and self.num_train_epochs <= 0, "--num_train_epochs must be above 0."),
            (not 0 <= self.lora_dropout < 1, "--lora_dropout must be at least 0 and below 1."),
            (self.from_scratch and self.use_lora, "--use_lora would leave the weights of --from_scratch random."),
            (self.from_scratch and self.load_in_4bit, "--load_in_4bit is for pretrained weights, not --from_scratch."),
            (
                self.activation_offloading and self.gradient_checkpointing is False,
                "--activation_offloading moves what checkpointing keeps; drop --gradient_checkpointing false.",
            ),
            (self.use_lora and self.freeze_model, "--use_lora freezes the model already; drop --freeze_model."),
            (self.eval_only and self.overwrite_output_dir, "--eval_only writes no run; drop --overwrite_output_dir."),
            (best and self.eval_only, "--eval_only keeps no checkpoint; drop --metric_for_best_model."),
            (
                best not in (None, self.main_score, *score_names(self.metrics)),
                f"--metrics gives no score called {best}.",
            ),
            (self.save_only_model and self.eval_only, "--eval_only writes no run; drop --save_only_model."),
            (unscored and not self.metrics, f"{' and '.join(unscored)} would do nothing without --metrics."),
        )

    @property
    def trains_adapter(self) -> bool:
        """As far as the flags and a local --model tell."""
        if self.use_lora is not None or self.from_scratch:
            return bool(self.use_lora)
        return Path(str(self.model), "adapter_config.json").is_file()

    @property
    def rows_per_step(self) -> int:
        """The most that a step trains on. A script that makes several rows of each in the data overrides this."""
        return self.global_batch_size


@dataclass(kw_only=True)
class TrainingArguments(RunArguments):
    """The optimizer, and when to validate and stop."""

    learning_rate: float | None = None  # the peak (default: 2e-5; 2e-4 with LoRA; 6e-4 from scratch)
    lr_scheduler_type: Literal[  # the shape of the schedule
        "linear", "cosine", "cosine_with_min_lr", "cosine_with_restarts", "polynomial", "constant",
        "constant_with_warmup",
    ] = "cosine"  # fmt: skip
    lr_scheduler_kwargs: str | None = None  # its options, as JSON: '{"min_lr_rate": 0.1}' or '{"power": 2}'
    warmup_steps: float = 0.03  # a count, or below 1 a share of all steps, rounded down
    optim: Literal["adamw", "adamw_8bit", "adafactor", "muon", "sgd"] = "adamw"  # muon: AdamW outside the layers
    adam_beta1: float = 0.9  # the decay of AdamW's mean gradient
    adam_beta2: float = 0.999  # and of its mean square
    adam_epsilon: float = 1e-8  # added to the root of the latter
    weight_decay: float = 0.0  # never on norms, biases or diffusion's time embedding
    max_grad_norm: float = 1.0  # clip the gradient to this norm; 0 does not clip

    eval_strategy: Literal["no", "steps", "epoch"] | None = None  # epoch: in place of --eval_steps
    save_strategy: Literal["steps", "epoch"] = "steps"  # epoch: in place of --save_steps
    eval_on_start: bool = False  # also validate before the first step
    early_stopping_patience: int | None = None  # stop after this many validations in a row that are not the best

    def __post_init__(self) -> None:
        if self.early_stopping_patience is not None and not self.eval_only:
            self.metric_for_best_model = self.metric_for_best_model or self.main_score
        super().__post_init__()
        self._check()
        self.at_least(1, "early_stopping_patience")
        by_epoch, idle = self.eval_strategy == "epoch", self.changed("early_stopping_patience", "eval_on_start")
        console.refuse(
            (self.eval_strategy == "steps" and not self.eval_steps, "--eval_strategy steps needs --eval_steps."),
            (self.eval_strategy in ("no", "epoch") and self.eval_steps, "--eval_steps needs --eval_strategy steps."),
            (self.save_strategy == "epoch" and self.changed("save_steps"), "--save_steps needs --save_strategy steps."),
            (self.eval_only and idle, f"{' and '.join(idle)} would do nothing with --eval_only."),
            (
                self.early_stopping_patience and not (self.eval_steps or by_epoch),
                "--early_stopping_patience needs --eval_steps, or --eval_strategy epoch.",
            ),
            (
                self.lr_scheduler_type == "cosine_with_min_lr" and "min_lr" not in (self.lr_scheduler_kwargs or ""),
                """--lr_scheduler_type needs its floor, such as --lr_scheduler_kwargs '{"min_lr_rate": 0.1}'""",
            ),
        )

    def _check(self) -> None:
        if self.learning_rate is None:
            self.learning_rate = 6e-4 if self.from_scratch else 2e-4 if self.use_lora else 2e-5
        self.at_least(0, "learning_rate", "warmup_steps", "weight_decay", "max_grad_norm", "adam_epsilon")
        if not (0 <= self.adam_beta1 < 1 and 0 <= self.adam_beta2 < 1):
            raise console.UserError("--adam_beta1 and --adam_beta2 must be at least 0 and below 1.")
        if self.optim in ("adafactor", "sgd") and (unused := self.changed("adam_beta1", "adam_beta2", "adam_epsilon")):
            raise console.UserError(f"{unused[0]} is not for --optim {self.optim}.")
        if self.lr_scheduler_type == "constant" and self.warmup_steps and self.changed("warmup_steps"):
            raise console.UserError("--lr_scheduler_type constant has no warm-up. Use constant_with_warmup.")
