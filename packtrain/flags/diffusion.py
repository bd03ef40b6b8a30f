"""The flags of diffusion, and the settings that a diffusion model carries in its config."""

import inspect
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, Self

from packtrain import cli
from packtrain.console import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


_VERSION = 1  # of the settings that are stored in a config

_Schedule = Literal["linear", "scaled_linear", "squaredcos_cap_v2", "squaredcos_improved_ddpm"]
SelfCondition = Literal[
    "none",
    "logits",
    "logits_with_projection",
    "logits_addition",
    "logits_with_projection_addition",
    "logits_mean",
    "logits_max",
    "logits_multiply",
]
_Mix = Literal["embeddings", "probabilities", "logits"]
_EmptyInput = Literal[
    "none", "empty_token", "mask_token", "empty_simplex", "mask_simplex", "noisy_simplex"
]
_Growth = Literal["none", "random", "repeat"]
_Variant = Literal["base", "cdcd", "tokenwise_cdcd", "confidence"]
Objective = Literal[
    "unconditional",
    "span_infilling",
    "prefix_lm",
    "ul2",
    "ul2_with_unconditional",
    "prefix_with_unconditional",
    "ul2_variable",
    "seq2seq",
]

# The modes of self-conditioning that concatenate the previous prediction. The others mix it in.
_CONCATENATING_MODES = ("logits", "logits_with_projection")


@dataclass(frozen=True)
class Settings:
    """What a simplex model's training and sampling must agree on, kept in its config.

    DenoiserArguments explains each, but for `max_target_length`, which is a flag of the data.
    """

    simplex_value: float = 5.0
    num_diffusion_steps: int = 2500
    beta_schedule: _Schedule = "squaredcos_improved_ddpm"
    multiply_factor: float = 1.0
    clip_sample: bool = False
    is_causal: bool = False
    disable_timestep_embed: bool = False
    self_condition: SelfCondition = "none"
    self_condition_mix: _Mix = "embeddings"
    self_condition_mlp_projection: bool = False
    self_condition_zeros_after_softmax: bool = False
    deepmind_conditional: bool = False
    classifier_free_uncond_input: _EmptyInput = "none"
    use_model: _Variant = "base"
    resize_position_embeddings: _Growth = "none"
    max_target_length: int = 128

    @property
    def concatenates(self) -> bool:
        """Whether the previous prediction is concatenated to the input, and not mixed into it."""
        return self.self_condition in _CONCATENATING_MODES

    def __post_init__(self) -> None:
        """Refuse the combinations of self-conditioning's options that have no meaning."""
        is_self_conditioned = self.self_condition != "none"
        mixes = is_self_conditioned and not self.concatenates
        if self.self_condition_mix != "embeddings" and not mixes:
            raise UserError(
                "--self_condition_mix needs a --self_condition that mixes, such as logits_mean."
            )
        if self.deepmind_conditional and not self.concatenates:
            raise UserError(
                "--deepmind_conditional concatenates: "
                "use --self_condition logits or logits_with_projection."
            )
        concatenates_two = self.concatenates and not self.deepmind_conditional
        if self.self_condition_mlp_projection and not concatenates_two:
            raise UserError(
                "--self_condition_mlp_projection needs --self_condition logits or "
                "logits_with_projection, without --deepmind_conditional."
            )
        if self.self_condition_zeros_after_softmax:
            if not is_self_conditioned or self.self_condition_mix == "logits":
                raise UserError(
                    "--self_condition_zeros_after_softmax needs --self_condition, "
                    "mixed after the softmax."
                )
            if self.self_condition == "logits_multiply":
                raise UserError(
                    "--self_condition_zeros_after_softmax would multiply the input by 0. "
                    "Leave it out."
                )


@dataclass(kw_only=True)
class DenoiserArguments(cli.Arguments):
    """The simplex diffusion model (a trained one keeps its own values where these are unset)."""

    # k: a token becomes logits of +k at its id and -k elsewhere (default: 5)
    simplex_value: float | None = None
    # noise levels in training (default: 2500)
    num_diffusion_steps: int | None = None
    # the noise schedule (default: squaredcos_improved_ddpm)
    beta_schedule: _Schedule | None = None
    # multiplies the signal's share at every noise level, up to a share of 1 (default: 1)
    multiply_factor: float | None = None
    # clamp the noisy simplex to plus or minus --simplex_value (default: false)
    clip_sample: bool | None = None
    # keep a decoder's causal attention (default: false)
    is_causal: bool | None = None
    # don't tell the model the noise level (default: false)
    disable_timestep_embed: bool | None = None
    # how the previous prediction is combined with the input (default: none)
    self_condition: SelfCondition | None = None
    # what a --self_condition such as logits_mean combines (default: embeddings)
    self_condition_mix: _Mix | None = None
    # with --self_condition logits: project through two layers, not one (default: false)
    self_condition_mlp_projection: bool | None = None
    # with no previous prediction, use zeros and not a uniform distribution (default: false)
    self_condition_zeros_after_softmax: bool | None = None
    # project the noisy input, context, previous prediction and mask together (default: false)
    deepmind_conditional: bool | None = None
    # what replaces the context of a tenth of the examples, so that generate.py can use
    # --guidance_scale (default: none)
    classifier_free_uncond_input: _EmptyInput | None = None
    # the variant, which decides how noise levels are distributed; see docs/diffusion.md
    # (default: base)
    use_model: _Variant | None = None
    # grow a learned position table to --max_seq_length, and fill the new rows this way
    # (default: none)
    resize_position_embeddings: _Growth | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(2, "num_diffusion_steps")
        _check_above_zero(simplex_value=self.simplex_value, multiply_factor=self.multiply_factor)


@dataclass(kw_only=True)
class ObjectiveArguments(cli.Arguments):
    """The objective of simplex diffusion."""

    # the objective, which picks the tokens to generate
    # (default: seq2seq for an example with a prompt, else ul2)
    conditional_generation: Objective | None = None
    # span_infilling: the share of tokens to generate
    mask_ratio: float = 0.15
    # span_infilling: the mean length of a span
    mean_mask_span_length: int = 3
    # ul2_variable: the largest share of tokens to generate
    ul2_max_mask_ratio: float = 0.5
    # scatter this share of padding tokens through training text, so that gaps can shrink
    extra_padding_ratio: float = 0.0
    # tokens of plain text that are given as context in evaluation (default: half)
    eval_context_size: int | None = None
    # drop this many tokens from the end of each example, after masking
    truncation_length: int = 0
    # leave a reply's padding out of the loss
    mask_padding_in_loss: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "extra_padding_ratio", "truncation_length", "eval_context_size")
        self.at_least(1, "mean_mask_span_length")
        _check_ratios(mask_ratio=self.mask_ratio, ul2_max_mask_ratio=self.ul2_max_mask_ratio)

        mode = self.conditional_generation
        unused = []
        if mode != "span_infilling":
            unused += self.changed("mask_ratio", "mean_mask_span_length")
        if mode != "ul2_variable":
            unused += self.changed("ul2_max_mask_ratio")
        if mode in ("span_infilling", "seq2seq"):
            unused += self.changed("eval_context_size")
        if mode == "seq2seq":
            unused += self.changed("extra_padding_ratio")
        if unused:
            raise UserError(
                f"{unused[0]} does nothing with --conditional_generation {mode or 'unset'}. "
                "See --help."
            )


@dataclass(kw_only=True)
class SamplerArguments(cli.Arguments):
    """Sampling from a diffusion model."""

    # denoising steps; with several counts, each gives a sample
    num_inference_diffusion_steps: list[int] = field(default_factory=lambda: [100])
    # <gap:5> in a prompt is five tokens to fill in, and <gap> eight; "" turns this off
    gap_marker: str = "gap"
    # the strength of classifier-free guidance (1 is none), or the step size of a classifier's
    guidance_scale: float = 1.0
    # classifier-free guidance combines probabilities; false combines logits
    guidance_softmax_combination: bool = True
    # a sequence classifier whose score the samples should raise
    classifier_model_name_or_path: str | None = None
    # the class to steer towards, by name (default: the last)
    classifier_label: str | None = None
    # gradient steps on the score for each denoising step
    num_guidance_steps: int = 1
    # the temperature of the soft tokens that the classifier reads
    softmax_temperature: float = 1.0
    # add Gumbel noise to the classifier's soft tokens; hard is straight-through
    gumbel_softmax: Literal["soft", "hard"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "guidance_scale")
        self.at_least(1, "num_guidance_steps")
        _check_above_zero(softmax_temperature=self.softmax_temperature)
        if min(self.num_inference_diffusion_steps, default=0) < 1:
            raise UserError("--num_inference_diffusion_steps takes counts of at least 1.")

        has_classifier = self.classifier_model_name_or_path is not None
        classifier_flags = self.changed(
            "classifier_label", "num_guidance_steps", "softmax_temperature", "gumbel_softmax"
        )
        if classifier_flags and not has_classifier:
            raise UserError(f"{classifier_flags[0]} needs --classifier_model_name_or_path.")
        is_classifier_free = self.guidance_scale != 1 and not has_classifier
        if not self.guidance_softmax_combination and not is_classifier_free:
            raise UserError(
                "--guidance_softmax_combination needs --guidance_scale, without a classifier."
            )


@dataclass(kw_only=True)
class UnmaskingArguments(cli.Arguments):
    """Sampling from a masked diffusion model."""

    # which masked tokens a step reveals first
    unmask_order: Literal["confidence", "random"] = "confidence"
    # in place of a count of steps: each step reveals all tokens above this probability, and at
    # least one
    confidence_threshold: float | None = None
    # write from left to right, in blocks of this many tokens (default: all at once)
    block_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "block_length")
        if self.confidence_threshold is None:
            return
        if not 0 <= self.confidence_threshold < 1:
            raise UserError("--confidence_threshold must be at least 0 and below 1, such as 0.9.")
        if self.changed("unmask_order"):
            raise UserError("Give either --confidence_threshold or --unmask_order random.")


def _check_above_zero(**flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and value <= 0:
            raise UserError(f"--{name} must be above 0, not {value}.")


def _check_ratios(**flags: float) -> None:
    for name, value in flags.items():
        if not 0 < value <= 1:
            raise UserError(f"--{name} must be above 0 and at most 1, not {value}.")


# ---------------------------------------------------------------- settings in a model's config


@dataclass(frozen=True)
class MaskedSettings:
    """The settings of a masked diffusion model, kept as "masked_diffusion" in its config."""

    mask_token_id: int
    shifted: bool  # it was a decoder, whose output i - 1 predicts token i
    max_target_length: int

    @classmethod
    def read(cls, config: "PreTrainedConfig") -> Self | None:
        """The settings in this config, or None if it is not that of a masked diffusion model."""
        stored = _stored_values(config, "masked_diffusion")
        return cls(**stored) if stored else None

    def store(self, config: "PreTrainedConfig") -> None:
        """Write the settings into the config, which makes it that of a masked diffusion model."""
        config.masked_diffusion = {"version": _VERSION, **asdict(self)}
        config.get_text_config().is_causal = False  # so stock transformers attends both ways too


def read_settings(config: "PreTrainedConfig") -> Settings | None:
    """A simplex model's settings, from a config of ours or of TESS 2. None for any other model."""
    stored = _stored_values(config, "diffusion")
    if stored:
        return Settings(**stored)
    if any(name.endswith("ForDiffusionLM") for name in config.architectures or []):
        return _tess2_settings(config)
    return None


def store_settings(
    config: "PreTrainedConfig", args: DenoiserArguments, max_target_length: int | None = None
) -> Settings:
    """Write the flags that were given and the replies' length into the config, over its own."""
    given = {name: getattr(args, name) for name in inspect.get_annotations(DenoiserArguments)}
    given["max_target_length"] = max_target_length
    values = asdict(read_settings(config) or Settings())
    values |= {name: value for name, value in given.items() if value is not None}
    config.diffusion = {"version": _VERSION, **values}
    return Settings(**values)


def _stored_values(config: "PreTrainedConfig", key: str) -> dict[str, Any]:
    """The settings under this key, once their version is checked. Empty if there are none."""
    stored = dict(getattr(config, key, None) or {})
    if not stored:
        return {}
    version = stored.pop("version", None)
    if version != _VERSION:
        raise UserError(
            f"This model's diffusion settings have version {version}, not {_VERSION}. "
            "Upgrade packtrain."
        )
    return stored


def _tess2_settings(config: "PreTrainedConfig") -> Settings:
    """Translate the config of a TESS 2 model, which has its settings at the top level."""
    stored = {name: value for name, value in config.to_dict().items() if value is not None}
    # Its configs leave the number of steps out. Its released models used this.
    stored.setdefault("num_diffusion_steps", 5000)
    # This is always there, though no TESS 2 model was trained with it.
    stored.pop("classifier_free_uncond_input", None)

    mode = stored.pop("self_condition", None)
    switches = set()  # the options of self-conditioning that are on
    for name in list(stored):
        if name.startswith(("self_condition_", "deepmind")):
            is_on = stored.pop(name)
            if is_on:
                switches.add(name.removeprefix("self_condition_"))
    # TESS 2 stores every switch, also those that its model ignores. Its decoders self-condition
    # only by mixing probabilities.
    if config.model_type != "roberta":
        switches &= {"mix_before_weights"}
        if not switches:
            mode = None
    if mode:
        stored |= _tess2_self_conditioning(mode, switches)

    names = {setting.name for setting in fields(Settings)}
    return Settings(**{name: value for name, value in stored.items() if name in names})


def _tess2_self_conditioning(mode: str, switches: set[str]) -> dict[str, str | bool]:
    """Our settings for a mode of TESS 2 and its switches, of which the first that is on decides."""
    values: dict[str, str | bool] = {
        "self_condition": mode,
        "self_condition_zeros_after_softmax": "zeros_after_softmax" in switches,
    }
    if "deepmind_conditional" in switches:
        values["deepmind_conditional"] = True
        values["self_condition"] = "logits_with_projection" if "projection" in mode else "logits"
    elif "mix_logits_before_weights" in switches:
        values["self_condition_mix"] = "logits"
        values["self_condition_zeros_after_softmax"] = False
    elif "mix_before_weights" in switches:
        values["self_condition_mix"] = "probabilities"
    elif mode in _CONCATENATING_MODES:
        values["self_condition_mlp_projection"] = "mlp_projection" in switches
    return values
