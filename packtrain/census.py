"""Which of transformers' causal model types are packed exactly. Each is tried on a shrunken twin.

python census.py --output_file docs/census.md
python census.py --model_types qwen3_5 gpt_oss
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
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def verdict(model_type: str) -> Packing | str:
    """For the type's default config, as a decoder and with any router loss. No weights of the real size are made."""
    try:
        with tiny_copy.quietly(), torch.device("meta"):
            config = transformers.AutoConfig.for_model(
                model_type, **copy.deepcopy(_UNSET.get(model_type, {}))
            )
            fields = vars(config.get_text_config())
            fields.update(
                {name: True for name in ("is_decoder", "output_router_logits") if name in fields}
            )
            model = transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:  # an unknown model can fail in any way
        return f"its default config builds no model ({tiny_copy.brief(error)})"
    return patches.inexact_settings(model.config, 2048) or packing_check.try_tiny_copy(model)


def _describe(how: Packing | str) -> str:
    if isinstance(how, str):
        return f"Not packed: {how}"
    shared = "" if how.shares_prefixes else ", without shared prefixes"
    return f"Packed{', with attention example by example' if how.attention_apart else ''}{shared}"


def main(args: Args) -> None:
    for name in args.model_types:
        if name not in model_types():
            raise console.UserError(
                f"transformers has no causal model type {name}.{console.nearest(name, model_types())}"
            )
    path = Path(args.output_file) if args.output_file else None
    if path and not path.parent.is_dir():
        raise console.UserError(f"--output_file: there is no folder {path.parent}. Make it first.")
    if (
        path
        and path.exists()
        and not (path.is_file() and path.read_bytes().startswith(_TITLE.encode()))
    ):
        raise console.UserError(
            f"--output_file {path} exists, and is not a census. Choose another name."
        )

    found = {}
    for name in args.model_types or model_types():
        found[name] = _describe(verdict(name))
        console.say(f"{name:<28}{found[name]}")
    packed = {name: text for name, text in found.items() if text.startswith("Packed")}
    count = f"{len(packed)} of {len(found)} model types are packed, on transformers {transformers.__version__}."
    console.say(count)
    if path:
        parts = [
            _TITLE,
            f"{count} `python census.py` wrote this page; [models.md](models.md) says what it tests.",
        ]
        for kind in sorted(set(packed.values())):
            names = [name for name, text in packed.items() if text == kind]
            parts += [
                f"## {kind}: {len(names)}",
                textwrap.fill(", ".join(names), 120, break_on_hyphens=False),
            ]
        rows = [
            f"| {name} | {text.partition(': ')[2]} |"
            for name, text in found.items()
            if name not in packed
        ]
        parts += [
            f"## Not packed: {len(rows)}",
            "\n".join(["| type | why |", "| --- | --- |", *rows]),
        ]
        path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    cli.run(main, Args)
