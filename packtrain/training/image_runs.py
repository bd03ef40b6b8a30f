"""What a training run does for data with images: its checks, its tower, and its memory trials.

model/vision.py computes the images. Which of the tower's weights learn is tuning.py's choice.
"""

import functools
import io
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from packtrain import console
from packtrain.data import image_files, images
from packtrain.data.rows import Row
from packtrain.data.sources import Data
from packtrain.distributed import World
from packtrain.flags.training import TrainingArguments
from packtrain.model import families, tuning, vision
from packtrain.model.nets import Net
from packtrain.training import costs

# Without --image_cache_gb, kept features may take this share of the host's free memory.
_SHARE_TO_KEEP = 0.25
_TEXT_AFTER_IMAGES = 4  # the tokens that a trial's row keeps for its targets
_TRAINED_IN_WORDS = {
    "none": "the tower and the projector are frozen",
    "projector": "the projector trains, and the tower is frozen",
    "all": "the tower and the projector train",
}

# ---------------------------------------------------------------- checks


def check_flags(args: TrainingArguments, world: World, data: Data) -> None:
    """Refuse the flags that need images if there are none, and else those that can't take them."""
    if not data.processor:
        unused = args.changed("image_cache_gb")
        if args.train_vision in ("projector", "all"):
            unused = ["--train_vision"]
        if unused:
            raise console.UserError(f"{unused[0]} needs images, and --data has none. Drop it.")
        return
    for flag, degree in (("pipeline", world.pipeline), ("context", world.context)):
        if degree > 1:
            raise console.UserError(
                f"--{flag}_parallel can't take data with images. Sharding alone works."
            )
    if args.max_pixels and not data.processor.is_scaled_down:
        console.notice(
            f"--max_pixels {args.max_pixels} did nothing: the model's processor keeps images "
            "within that already, and the flag can only lower its limit."
        )


def fit_config(
    config: PreTrainedConfig, processor: images.Processor, args: TrainingArguments
) -> None:
    """Give the model's config what it must say as the processor does, such as grids of tiles."""
    vision.check_takes_images(config)
    before = config.to_dict()
    processor.fit_config(config)
    if config.to_dict() != before and args.trains_adapter and not args.merge_lora:
        raise console.UserError(
            "--max_pixels changes this model's config, and peft would open the adapter with its "
            "base's. Add --merge_lora."
        )


def identity(model: PreTrainedModel, data: Data) -> dict[str, object]:
    """What a resumed run with images must leave as it is."""
    if not data.processor:
        return {}
    return {
        "--train_vision": tuning.trained_vision(model),
        "--max_pixels": data.processor.max_pixels,
    }


# ---------------------------------------------------------------- the tower in a run


def frozen_weights(net: Net) -> set[str]:
    """The names of the tower's and the projector's weights that don't learn."""
    parts = vision.parts(net.model)
    weights = parts.tower | parts.projector
    return {name for name, weight in weights.items() if not weight.requires_grad}


def attach(net: Net) -> None:
    """If the placed net's tower or projector trains, fit them to FSDP and to checkpointing."""
    parts = vision.parts(net.model)
    owners = []
    for name, weight in (parts.tower | parts.projector).items():
        if weight.requires_grad:
            path, _, attribute = name.rpartition(".")
            owners.append((net.model.get_submodule(path), attribute))
    if not owners:
        return
    net.bare.get_input_embeddings().register_forward_hook(functools.partial(_reach, owners))
    for layer in families.tower_layers(net.bare):
        layer.forward = functools.partial(_run_tower_layer, net, layer.forward)


class _Reach(torch.autograd.Function):
    """Passes the embeddings on, and gives each of the other weights a gradient of 0."""

    @staticmethod
    def forward(ctx: torch.autograd.Function, embeddings: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return embeddings.clone()

    @staticmethod
    def backward(ctx: torch.autograd.Function, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients[0], *map(torch.zeros_like, ctx.saved_tensors)


def _reach(
    owners: list[tuple[nn.Module, str]], module: nn.Module, inputs: object, embeddings: Tensor
) -> Tensor:
    """Make the loss depend on all trained vision weights, whatever images a micro-batch has.

    FSDP reduces only the gradients that exist, so ranks that differed in them would hang. The
    weights are looked up at each call, since it swaps them for gathered ones.
    """
    if not torch.is_grad_enabled():
        return embeddings
    return _Reach.apply(embeddings, *(getattr(owner, name) for owner, name in owners))


def _run_tower_layer(
    net: Net, forward: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """The tower's layers are checkpointed whenever the language model's are."""
    if net.layer_options.checkpointing and torch.is_grad_enabled():
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
    return forward(*args, **kwargs)


def keep_features(nets: list[Net], args: TrainingArguments) -> None:
    """Share --image_cache_gb among the nets whose features never change."""
    frozen = [net for net in nets if args.eval_only or tuning.trained_vision(net.model) == "none"]
    if args.image_cache_gb is None:
        budget = _SHARE_TO_KEEP * costs.free_host_memory()
    else:
        budget = args.image_cache_gb * 1e9
    if args.image_cache_gb and not frozen:
        raise console.UserError(
            "--image_cache_gb keeps the features of a frozen tower and projector, and these are "
            "trained. Drop it, or --train_vision."
        )
    for net in frozen:
        vision.of(net.bare).kept_bytes = int(budget / len(frozen))


def describe(net: Net, data: Data) -> str:
    """The start-up summary's line on images. It is empty if there are none."""
    if not data.largest_image:
        return ""
    tokens = console.counted(data.largest_image.rows, "token")
    line = f"up to {tokens} each, which --max_pixels limits; "
    line += _TRAINED_IN_WORDS[tuning.trained_vision(net.model)]
    kept_bytes = vision.of(net.bare).kept_bytes
    if kept_bytes:
        line += f", and up to {kept_bytes / 1e9:.3g} GB of features are kept"
    return line


# ---------------------------------------------------------------- memory trials


class TrialRows:
    """Fills the rows of memory trials with images, each as large as the data's largest."""

    def __init__(self, net: Net, data: Data, make_rows: Callable[[int], list[Row]]) -> None:
        assert data.processor and data.largest_image
        self.processor = data.processor
        self.largest = data.largest_image
        self.banned_ids = list(vision.of(net.bare).banned_ids)
        self.make_rows = make_rows
        self.images: list[images.Image] = []  # their ids mean something only while these are held

    def __call__(self, count: int) -> list[Row]:
        rows = self.make_rows(count)
        span = self.largest.rows + 1  # a token of text parts two images
        filled = []
        used = 0
        for row in rows:
            is_banned = np.isin(row["input_ids"], self.banned_ids)
            ids = np.where(is_banned, 0, row["input_ids"])
            labels = np.where(is_banned, -100, row["labels"])
            for end in range(span, len(ids) - _TEXT_AFTER_IMAGES + 1, span):
                image = self._image(used)
                used += 1
                ids[end - image.rows : end] = image.row_ids
                labels[:end] = -100
            filled.append(row | {"input_ids": ids, "labels": labels})
        return filled

    def _image(self, number: int) -> images.Image:
        """Blank images, which differ in their colour so that each is computed."""
        import PIL.Image

        if number == len(self.images):
            files = []
            for original in self.largest.files:
                buffer = io.BytesIO()
                PIL.Image.new("RGB", original.size, number).save(buffer, "PNG")
                files.append(image_files.ImageFile.from_bytes(buffer.getvalue(), "a blank image"))
            self.images.append(self.processor.image(files))
        return self.images[number]
