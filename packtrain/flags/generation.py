"""The flags that say how generate.py writes a completion, with a model of any kind."""

import inspect
from dataclasses import dataclass, field
from typing import Literal

from packtrain.console import UserError
from packtrain.flags.data import RecordArguments
from packtrain.flags.diffusion import SamplerArguments, UnmaskingArguments

# Any of these asks for sampling, and not for greedy decoding.
_SAMPLING_FLAGS = ("top_p", "top_k", "num_return_sequences")


def own_flags(cls: type) -> list[str]:
    """The flags that this class declares, without those that it inherits."""
    return list(inspect.get_annotations(cls))


@dataclass(kw_only=True)
class DecodingArguments(RecordArguments, SamplerArguments, UnmaskingArguments):
    """Decoding."""

    # the most tokens in a completion
    # (default: 256 for --data, else 2,048; for diffusion, the reply length of its training)
    max_new_tokens: int | None = None
    # the sampling temperature; 0 is greedy
    # (default: 0, or 1 with --top_p, --top_k or several samples)
    temperature: float | None = None
    # sample from the likeliest tokens that hold this much probability
    top_p: float | None = None
    # causal and masked models: sample from this many of the likeliest tokens
    top_k: int | None = None
    # causal models: the width of a beam search
    num_beams: int = 1
    # end a completion before any of these strings
    stop_strings: list[str] = field(default_factory=list)
    # completions at a time in a process (default: what fits; 8 in diffusion)
    batch_size: int | None = None
    # the number format; auto is fp32 on a CPU, and on a GPU bf16, or else fp16
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    # a JSON file of tool schemas to show the model; its calls are not run
    tools: str | None = None
    # samples of each prompt; the metrics then have pass@k
    num_return_sequences: int = 1
    # causal models: above 1, a token that has come before is less likely
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "max_new_tokens", "top_k", "num_beams")
        self.at_least(1, "batch_size", "num_return_sequences")
        self.at_least(0, "temperature")
        self._check_decoding()
        if self.temperature is None and self.changed(*_SAMPLING_FLAGS):
            self.temperature = 1.0

    def _check_decoding(self) -> None:
        sampling_flags = self.changed(*_SAMPLING_FLAGS)
        if not 0 < self.repetition_penalty < float("inf"):
            raise UserError("--repetition_penalty must be above 0.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError("--top_p must be above 0 and at most 1.")
        if sampling_flags and self.temperature == 0:
            raise UserError(
                f"--temperature 0 is greedy. Raise it, or drop {' and '.join(sampling_flags)}."
            )
        if self.num_beams > 1 and (sampling_flags or self.temperature):
            raise UserError("Give either --num_beams or sampling flags.")
        if self.changed("num_inference_diffusion_steps") and self.changed("confidence_threshold"):
            raise UserError("--confidence_threshold sets the count of steps.")
        if "" in self.stop_strings:
            raise UserError("--stop_strings can't hold an empty string.")

    def check_suit(self, kind: str) -> None:
        """Refuse the flags that are for another kind of model."""
        simplex_flags = own_flags(SamplerArguments)
        masked_flags = own_flags(UnmaskingArguments)
        if kind == "causal":
            unused = self.changed(*simplex_flags, *masked_flags)
            problem = f"is for diffusion models, and {self.model} is a causal one"
        else:
            if kind == "masked":
                others = sorted({*simplex_flags} - {"num_inference_diffusion_steps", "gap_marker"})
            else:
                others = ["top_k", *masked_flags]
            unused = self.changed("num_beams", "repetition_penalty", *others)
            problem = f"is not for {self.model}, which is a {kind} diffusion model"
        if unused:
            raise UserError(f"{unused[0]} {problem}.")
