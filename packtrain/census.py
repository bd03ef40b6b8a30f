"""Which of transformers' causal model types are packed exactly. Each is tried on a tiny copy.

packtrain census --output_file docs/census.md
packtrain census --model_types qwen3_5 gpt_oss
"""

import copy
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from packtrain import cli, console


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """Census."""

    # those to try (default: all, which takes a few minutes)
    model_types: list[str] = field(default_factory=list)
    # write the list here, as Markdown
    output_file: str | None = None


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from packtrain import patches
from packtrain.model import packing_check, tiny_copy
from packtrain.model.packed_layers import Packing

_TITLE = "# The census"
# What these types' default configs leave unset, and can't be built without.
_UNSET: dict[str, dict[str, object]] = {
    "dbrx": {
        "attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 2048},
    },
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_shared_experts": 2, "n_routed_experts": 128, "num_experts_per_tok": 6},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "xmod": {"default_language": "en_XX"},
}


def model_types() -> list[str]:
    """The causal model types of the installed transformers."""
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def verdict(model_type: str) -> Packing | str:
    """How the type's default config is packed, or the reason that it is not."""
    try:
        model = _default_model(model_type)
    except Exception as error:  # an unknown model can fail in any way
        return f"its default config builds no model ({tiny_copy.brief(error)})"
    return patches.inexact_settings(model.config, 2048) or packing_check.try_tiny_copy(model)


def _default_model(model_type: str) -> transformers.PreTrainedModel:
    """The type's default model, as a decoder and with any router loss, on the meta device."""
    with tiny_copy.quietly(), torch.device("meta"):
        missing = copy.deepcopy(_UNSET.get(model_type, {}))
        config = transformers.AutoConfig.for_model(model_type, **missing)
        settings = vars(config.get_text_config())
        for name in ("is_decoder", "output_router_logits"):
            if name in settings:
                settings[name] = True
        return transformers.AutoModelForCausalLM.from_config(config)


def _describe(how: Packing | str) -> str:
    """A verdict in words."""
    if isinstance(how, str):
        return f"Not packed: {how}"
    description = "Packed"
    if how.attention_apart:
        description += ", with attention example by example"
    if not how.shares_prefixes:
        description += ", without shared prefixes"
    return description


def _summary(verdicts: dict[str, Packing | str]) -> str:
    packed = sum(isinstance(how, Packing) for how in verdicts.values())
    version = transformers.__version__
    return f"{packed} of {len(verdicts)} model types are packed, on transformers {version}."


def _markdown(verdicts: dict[str, Packing | str]) -> str:
    """The census page: the types under each way of packing, then a table of the others."""
    packed: dict[str, list[str]] = {}
    table_rows = []
    for name, how in verdicts.items():
        if isinstance(how, Packing):
            packed.setdefault(_describe(how), []).append(name)
        else:
            table_rows.append(f"| {name} | {how} |")

    origin = "`packtrain census` wrote this page; [models.md](models.md) says what it tests."
    paragraphs = [_TITLE, f"{_summary(verdicts)} {origin}"]
    for description, names in sorted(packed.items()):
        paragraphs.append(f"## {description}: {len(names)}")
        paragraphs.append(textwrap.fill(", ".join(names), 120, break_on_hyphens=False))
    paragraphs.append(f"## Not packed: {len(table_rows)}")
    paragraphs.append("\n".join(["| type | why |", "| --- | --- |", *table_rows]))
    return "\n\n".join(paragraphs) + "\n"


def _check_model_types(names: list[str]) -> None:
    known = model_types()
    for name in names:
        if name not in known:
            suggestion = console.nearest(name, known)
            raise console.UserError(f"transformers has no causal model type {name}.{suggestion}")


def _check_output_file(path: Path) -> None:
    """Raise UserError unless the page can be written here, replacing at most an older census."""
    if not path.parent.is_dir():
        raise console.UserError(f"--output_file: there is no folder {path.parent}. Make it first.")
    is_census = path.is_file() and path.read_bytes().startswith(_TITLE.encode())
    if path.exists() and not is_census:
        raise console.UserError(
            f"--output_file {path} exists, and is not a census. Choose another name."
        )


def main(args: Args) -> None:
    """Try each model type, print its verdict, and write the page if one was asked for."""
    _check_model_types(args.model_types)
    if args.output_file:
        _check_output_file(Path(args.output_file))

    verdicts = {}
    for name in args.model_types or model_types():
        verdicts[name] = verdict(name)
        console.say(f"{name:<28}{_describe(verdicts[name])}")
    console.say(_summary(verdicts))
    if args.output_file:
        Path(args.output_file).write_text(_markdown(verdicts), encoding="utf-8")


if __name__ == "__main__":
    cli.run(main, Args)
