"""--max_pixels, as the settings of each family's own processor."""

import math
from typing import TYPE_CHECKING, Any, TypeAlias

from packtrain.console import UserError

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, ProcessorMixin

Settings: TypeAlias = dict[str, Any]  # as a config file has them


def size_settings(stock: "ProcessorMixin", max_pixels: int) -> tuple[Settings, Settings]:
    """The settings of the image processor, and of the processor, that keep to --max_pixels.

    They never enlarge an image. The small overview that goes with tiles is not counted.
    """
    part = stock.image_processor
    if hasattr(part, "max_image_size"):
        return _smolvlm_settings(stock, max_pixels)
    if hasattr(part, "max_soft_tokens"):
        return _gemma4_settings(part, max_pixels)
    if hasattr(part, "merge_size") and part.size.get("longest_edge"):
        return _area_settings(part, max_pixels), {}

    is_cropped = getattr(part, "do_center_crop", False)
    size = part.crop_size if is_cropped else part.size
    if size.get("longest_edge") and not size.get("shortest_edge"):  # Pixtral
        step = stock.patch_size * getattr(stock, "spatial_merge_size", 1)
        _require_pixels(step**2, max_pixels)
        side = min(math.isqrt(max_pixels) // step * step, size["longest_edge"])
        return {"size": {"longest_edge": side}}, {}
    if not size.get("height") or getattr(part, "do_pan_and_scan", False):
        raise UserError(f"--max_pixels can't limit {type(part).__name__}. Leave it out.")

    tile = size["height"] * size["width"]
    if grids := getattr(part, "image_grid_pinpoints", None):  # LLaVA-NeXT
        _require_pixels(min(map(math.prod, grids)), max_pixels)
        return {"image_grid_pinpoints": [one for one in grids if math.prod(one) <= max_pixels]}, {}
    _require_pixels(tile, max_pixels)
    if hasattr(part, "max_patches"):  # InternVL
        most = min(max_pixels // tile, part.max_patches)
        return {"max_patches": most, "min_patches": min(getattr(part, "min_patches", 1), most)}, {}
    return {}, {}


def _require_pixels(least: int, max_pixels: int) -> None:
    if max_pixels < least:
        raise UserError(
            f"--max_pixels {max_pixels} is too small: this model sees an image in no fewer than "
            f"{least} pixels. Give at least that."
        )


def _smolvlm_settings(stock: "ProcessorMixin", max_pixels: int) -> tuple[Settings, Settings]:
    """Fewer tiles; or below two a side, one tile, which may be smaller and so have fewer tokens."""
    part = stock.image_processor
    tile = part.max_image_size["longest_edge"]
    side = math.isqrt(max_pixels)
    if side >= 2 * tile:
        return {"size": {"longest_edge": min(side // tile * tile, part.size["longest_edge"])}}, {}
    token_side = tile // math.isqrt(stock.image_seq_len)
    _require_pixels(token_side**2, max_pixels)
    tokens_a_side = min(side, tile) // token_side
    size = {"longest_edge": tokens_a_side * token_side}
    image_settings = {"do_image_splitting": False, "size": size, "max_image_size": size}
    return image_settings, {"image_seq_len": tokens_a_side**2}


def _gemma4_settings(part: "BaseImageProcessor", max_pixels: int) -> tuple[Settings, Settings]:
    budgets = (70, 140, 280, 560, 1120)  # the numbers of tokens that it was trained with
    token_pixels = (part.patch_size * part.pooling_kernel_size) ** 2
    _require_pixels(budgets[0] * token_pixels, max_pixels)
    fitting = max(budget for budget in budgets if budget * token_pixels <= max_pixels)
    tokens = min(fitting, part.max_soft_tokens)
    return {"max_soft_tokens": tokens}, {"image_seq_length": tokens}


def _area_settings(part: "BaseImageProcessor", max_pixels: int) -> Settings:
    """For Qwen and GLM, whose `size` is a range of areas."""
    _require_pixels((part.patch_size * part.merge_size) ** 2, max_pixels)
    # GLM counts the pixels of each frame that an image is repeated to.
    frames = part.temporal_patch_size if type(part).__name__.startswith("Glm") else 1
    most = min(max_pixels * frames, part.size["longest_edge"])
    # An image that is enlarged has its sides rounded up, which must not take it past the limit.
    least = min(part.size["shortest_edge"], most // 4)
    if most == part.size["longest_edge"]:
        return {}
    return {"size": {"shortest_edge": least, "longest_edge": most}}
