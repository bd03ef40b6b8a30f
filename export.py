"""Turn a checkpoint or a LoRA adapter into safetensors that stock libraries open, on one machine.

python export.py --model runs/chat/checkpoint-500 --output_dir models/chat
python export.py --model runs/lora --merge_lora --output_dir models/merged
python export.py --model runs/chat --output_dir models/chat --push_to_hub --hub_model_id me/chat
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
    # the number format of the saved weights
    save_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"

    # also upload the folder to the Hub
    push_to_hub: bool = False
    # the Hub repository (default: the folder's name, under your account)
    hub_model_id: str | None = None
    # keep the upload private; false makes a new repository public, or uploads to one that is
    hub_private_repo: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model or not self.output_dir:
            raise console.UserError(
                "Give --model, a checkpoint or an adapter, and --output_dir, a new folder."
            )
        unused = self.changed("hub_model_id", "hub_private_repo")
        if unused and not self.push_to_hub:
            raise console.UserError(f"{unused[0]} needs --push_to_hub.")
        folder = Path(self.output_dir)
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise console.UserError(f"--output_dir {folder} is not empty. Choose a new folder.")


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from packtrain import disk, distributed
from packtrain.flags import public
from packtrain.methods import simplex_model, simplex_sampler
from packtrain.model import (
    configs,
    heads,
    loading,
    model_card,
    model_files,
    old_cards,
    saving,
    tokenization,
    uploading,
)


def check_flags(args: Args) -> None:
    """Refuse the flags that don't apply to this kind of model."""
    base_name = model_files.adapter_base(args.source)
    is_adapter = bool(base_name)
    if args.merge_lora and not is_adapter:
        raise console.UserError(
            f"--merge_lora needs an adapter, and {args.model} is a whole model."
        )
    if args.load_in_4bit and not is_adapter:
        raise console.UserError(
            "--load_in_4bit says how an adapter's base was held. export.py writes no 4-bit weights."
        )
    if args.added_tokens and is_adapter and not args.merge_lora:
        raise console.UserError(
            "An adapter can't hold --added_tokens that it was not trained with. Add --merge_lora."
        )
    has_local_base = base_name and not public.could_be_hub_id(base_name)
    if args.push_to_hub and has_local_base and not args.merge_lora:
        raise console.UserError(
            f"The base of {args.model} is the folder {base_name}, so no one could load it from the "
            "Hub. Add --merge_lora, or put the base's Hub id in its adapter_config.json, as "
            "base_model_name_or_path."
        )


def copy_card(args: Args, folder: Path) -> None:
    """Copy the model's card if a run wrote it. Another's may not be true of the new model."""
    card = model_files.find_file(args.source, args.model, model_card.CARD)
    if card and model_card.is_card(card):
        text = old_cards.upgraded(card, args.cache_dir)
        (folder / model_card.CARD).write_text(text, encoding="utf-8")
    elif card:
        console.notice(f"{card} is not a card of packtrain's, so it is not copied.")


def write_model(args: Args, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write the model, its tokenizer and its card to --output_dir."""
    folder = Path(args.output_dir)
    dtype = distributed.DTYPES[args.save_dtype]
    options = loading.LoadOptions()
    if simplex_sampler.is_simplex(config):
        options = simplex_model.load_options(config)  # with diffusion's own modules
    elif heads.stored_labels(args.source, config):
        options = heads.load_options()

    torch.manual_seed(args.seed)  # for the rows of --added_tokens
    with disk.temporary_path(folder) as temporary:
        temporary.mkdir()
        saving.export(args.source, temporary, dtype, args.merge_lora, options)
        tokenizer.save_pretrained(temporary)
        tokenization.set_end_token(temporary, tokenizer)
        copy_card(args, temporary)
        # The config comes last, so that a folder that is half written does not look like a model.
        disk.publish(temporary, folder, last=["config.json", "adapter_config.json"])
    console.say(f"The model is in {args.output_dir}")


def main(args: Args) -> None:
    """Export --model, and upload the result if --push_to_hub says so."""
    config = configs.load_config(args.source)
    tokenizer = tokenization.load_tokenizer(args.source)
    check_flags(args)
    folder = Path(args.output_dir)
    disk.check_utf8(folder)

    if args.push_to_hub:
        repository = args.hub_model_id or folder.resolve().name
        with uploading.pushing(folder, repository, args.hub_private_repo, args.token):
            write_model(args, config, tokenizer)
    else:
        write_model(args, config, tokenizer)


if __name__ == "__main__":
    cli.run(main, Args)
