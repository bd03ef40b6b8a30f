"""Turn a checkpoint or a LoRA adapter into safetensors that stock libraries open, on one machine.

python export.py --model runs/chat/checkpoint-500 --output_dir models/chat
python export.py --model runs/lora --merge_lora --save_dtype bf16 --output_dir models/merged
python export.py --model runs/chat --save_dtype bf16 --output_dir models/chat --push_to_hub --hub_model_id me/chat
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packtrain import cli, console
from packtrain.flags.run import ModelArguments


@dataclass(kw_only=True)
class Args(ModelArguments):
    """Export."""

    # a checkpoint-N, a run or a LoRA adapter
    model: str = ""
    # a new folder for the model and its tokenizer
    output_dir: str = ""
    # merge an adapter into its base, giving a plain model
    merge_lora: bool = False
    # of the weights
    save_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"

    # then upload the folder
    push_to_hub: bool = False
    # the repository (default: the folder's name, under yours)
    hub_model_id: str | None = None
    # of a repository that is new
    hub_private_repo: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model or not self.output_dir:
            raise console.UserError(
                "Give --model, a checkpoint or an adapter, and --output_dir, a new folder."
            )
        if not self.push_to_hub and (unused := self.changed("hub_model_id", "hub_private_repo")):
            raise console.UserError(f"{unused[0]} needs --push_to_hub.")
        folder = Path(self.output_dir)
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise console.UserError(f"--output_dir {folder} is not empty. Choose a new folder.")


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import contextlib

import torch

from packtrain import disk, distributed
from packtrain.methods import simplex_model, simplex_sampler
from packtrain.model import configs, loading, model_card, model_files, saving, tokenization


def main(args: Args) -> None:
    config, tokenizer = configs.load_config(args.source), tokenization.load_tokenizer(args.source)
    if args.merge_lora and not model_files.adapter_base(args.source):
        raise console.UserError(
            f"--merge_lora needs an adapter, and {args.model} is a whole model."
        )
    if args.load_in_4bit and not model_files.adapter_base(args.source):
        raise console.UserError(
            "--load_in_4bit says how an adapter's base was held. export.py writes no 4-bit weights."
        )
    if args.added_tokens and model_files.adapter_base(args.source) and not args.merge_lora:
        raise console.UserError(
            "An adapter can't hold --added_tokens that it was not trained with. Add --merge_lora."
        )
    options = (
        simplex_model.load_options(config)
        if simplex_sampler.is_diffusion(config)
        else loading.LoadOptions()
    )
    folder = Path(args.output_dir)
    disk.check_utf8(folder)
    torch.manual_seed(args.seed)  # for the rows of --added_tokens
    pushing = model_card.pushing(
        folder, args.hub_model_id or folder.resolve().name, args.hub_private_repo, args.token
    )
    with pushing if args.push_to_hub else contextlib.nullcontext():
        with disk.temporary_path(folder) as draft:
            draft.mkdir()
            saving.export(
                args.source, draft, distributed.DTYPES[args.save_dtype], args.merge_lora, options
            )
            tokenizer.save_pretrained(draft)
            tokenization.set_end_token(draft, tokenizer)
            card = model_files.find_file(args.source, args.model, model_card.CARD)
            if card and model_card.is_card(card):
                (draft / model_card.CARD).write_bytes(card.read_bytes())
            elif card:
                console.notice(f"{card} is not a card of packtrain's, so it is not copied.")
            disk.publish(draft, folder, last=["config.json", "adapter_config.json"])
        console.say(f"The model is in {args.output_dir}")


if __name__ == "__main__":
    cli.run(main, Args)
