"""Images in a model: encoding each once, keeping its features, and lending them to the layers.

Image tokens have ids that say which image they stand for (data/images.py). The stock forward pass
gets them as plain image tokens, with no pixels. A hook on its text model then puts the features in
their places, with the positions and the two-way attention that the family gives images.

In shapes, T counts the tokens of a forward pass, n those of images, and d is the model's width.
Features are (n, levels, d). Level 0 replaces the embeddings, and any others are DeepStack's, which
are added after the first layers.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import BaseModelOutputWithPooling

from packtrain import patches
from packtrain.console import UserError
from packtrain.data import images
from packtrain.data.batches import ImageTokens, to_device
from packtrain.data.image_files import ImageFile
from packtrain.data.images import Image, Processor
from packtrain.model import families, products, tiny_copy
from packtrain.model.compiling import map_leaves

_T = TypeVar("_T")

# The families that are tested against stock code with images. Any other gets its pixels one example
# at a time, since it may do more with an image than this file knows.
KNOWN_FAMILIES = frozenset({
    "gemma3", "gemma4", "glm4v", "idefics3", "internvl", "llava", "llava_next", "llava_onevision",
    "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe",
    "smolvlm",
})  # fmt: skip
_REFUSED = {
    "paligemma": "its whole prompt attends both ways",
    "mllama": "its text reaches them by cross-attention",
}
# The pixel values in one call of the tower, unless a single image has more. A CPU gains nothing
# from a batch that leaves its cache.
_VALUES_IN_A_CALL = 2**24
_VALUES_IN_A_CPU_CALL = 2**20
_TOKEN_TYPE_NAMES = {"token_type_ids", "mm_token_type_ids"}


class EncodingError(UserError):
    """The tower could not be run apart from the stock forward pass."""


def check_takes_images(config: PreTrainedConfig) -> None:
    """Refuse a model that can't be given images, not even on its stock code."""
    reason = _REFUSED.get(config.model_type)
    if not reason and config.get_text_config() is config:
        reason = "it has no vision tower"
    if reason:
        raise _refusal(config, reason)


def _refusal(config: PreTrainedConfig, reason: str) -> UserError:
    return UserError(
        f"A {config.model_type} model can't take images here: {reason}. "
        "Use another model, such as a Qwen3.5, a Gemma 4 or a SmolVLM."
    )


def of(model: nn.Module) -> "Vision":
    """The model's Vision, which is made on first use. The model may be inside peft's wrapper."""
    bare = _bare(model)
    if "packtrain_vision" not in vars(bare):
        vars(bare)["packtrain_vision"] = Vision(bare)
    return vars(bare)["packtrain_vision"]


def _bare(model: PreTrainedModel) -> PreTrainedModel:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


# ---------------------------------------------------------------- the tower and the projector


class Parts(NamedTuple):
    """The weights that only images reach, under the model's names for them."""

    tower: dict[str, nn.Parameter]
    projector: dict[str, nn.Parameter]  # all that comes between the tower and the text model


def parts(model: nn.Module) -> Parts:
    """Tell the tower's weights from the projector's. Those for audio are in neither."""
    bare = _bare(model)
    for_text = set(families.text_model(bare).parameters())
    head = bare.get_output_embeddings()
    if head is not None:
        for_text.update(head.parameters())
    in_towers = {weight for tower in _towers(bare) for weight in tower.parameters()}

    found = Parts({}, {})
    for name, weight in model.named_parameters():
        if weight in for_text or "audio" in name:
            continue
        is_tower = weight in in_towers and "merger" not in name  # Qwen's is inside its tower
        (found.tower if is_tower else found.projector)[name] = weight
    return found


def _towers(model: PreTrainedModel) -> list[Any]:
    """The modules that were built from the config's vision part."""
    config_type = type(getattr(model.config, "vision_config", None))
    configured = [module for module in model.modules() if hasattr(module, "config")]
    return [module for module in configured if type(module.config) is config_type]


def _tune_for_cpu(model: PreTrainedModel) -> None:
    """Have the tower attend by _tower_attention(), where it would by SDPA."""
    AttentionInterface.register("tower", _tower_attention)
    AttentionMaskInterface.register("tower", AttentionMaskInterface()["sdpa"])
    for module in _towers(model):
        if module.config._attn_implementation == "sdpa":
            module.config._attn_implementation_internal = "tower"
        if type(module).__name__.endswith("Encoder"):
            module.register_forward_pre_hook(_contiguous_patches, with_kwargs=True)


def _contiguous_patches(
    module: nn.Module, args: tuple, kwargs: patches.Inputs
) -> tuple[tuple, patches.Inputs]:
    """Patches come transposed from a convolution, and would stay so through all the layers."""
    return map_leaves(lambda x: x.contiguous() if isinstance(x, Tensor) else x, (args, kwargs))


def _tower_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """An attention function for transformers. Plain two-way attention gets the "blocks" kernel."""
    is_causal = kwargs.get("is_causal", getattr(module, "is_causal", True))
    is_plain = attention_mask is None and is_causal is False and not kwargs.get("dropout")
    if not (is_plain and query.is_cpu and products.product_dtype(value) == torch.float32):
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
    count, _, length, head_dim = query.shape
    lengths = [length] * count
    bounds = patches.cu_seqlens_of(torch.tensor(lengths))
    call = patches.AttentionCall(
        cu_q=bounds,
        cu_k=bounds,
        max_q=length,
        max_k=length,
        lengths=patches.Lengths(lengths, lengths),
        causal=False,
        scale=kwargs.get("scaling") or head_dim**-0.5,
        window=None,
        softcap=None,
        dropout=0.0,
    )
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    return patches.run_kernel("blocks", q, k, v, call).unflatten(0, (count, length)), None


# ---------------------------------------------------------------- kept features


class _Kept:
    """Features on the host, within a budget.

    A quarter of it holds the latest, which a group's sampling and update share. What leaves that
    part settles in the rest, for good. Evicting those too would make an epoch that is larger than
    the budget drop most images just before their turn.
    """

    def __init__(self) -> None:
        self.latest: collections.OrderedDict[Hashable, Tensor] = collections.OrderedDict()
        self.settled: dict[Hashable, Tensor] = {}
        self.latest_bytes = 0
        self.settled_bytes = 0

    def __contains__(self, key: Hashable) -> bool:
        """Any thread may ask this. Only the one that runs the model calls the other methods."""
        return key in self.latest or key in self.settled

    def get(self, key: Hashable) -> Tensor | None:
        if key in self.latest:
            self.latest.move_to_end(key)
            return self.latest[key]
        return self.settled.get(key)

    def add(self, key: Hashable, features: Tensor, budget: int) -> None:
        # The device copies in the order of its other work, so the host need not wait.
        self.latest[key] = features.detach().to("cpu", non_blocking=features.is_cuda, copy=True)
        self.latest_bytes += features.nbytes
        while self.latest_bytes > budget / 4:
            oldest_key, oldest = self.latest.popitem(last=False)
            self.latest_bytes -= oldest.nbytes
            if self.settled_bytes + oldest.nbytes <= budget * 3 / 4:
                self.settled[oldest_key] = oldest
                self.settled_bytes += oldest.nbytes


# ---------------------------------------------------------------- lending


@dataclass
class _Layout:
    """Where the images of a forward pass go. It is made on the host, from the ids alone."""

    images: list[Image]  # the distinct ones
    places: Tensor  # (n,): the image tokens among the T
    rows: Tensor  # (n,): their rows in the features of `images`, laid end to end
    positions: Tensor | None = None  # (3, 1, T), where they are not plain
    two_way: dict[str, tuple[patches.Spans, ...]] = field(default_factory=dict)  # by layer type

    @classmethod
    def of(cls, ids: np.ndarray) -> "_Layout":
        found = _distinct(ids)
        id_of_row = np.concatenate([image.row_ids for image in found])
        order = np.argsort(id_of_row)
        places = np.flatnonzero(images.is_image(ids))
        rows = order[np.searchsorted(id_of_row, ids[places], sorter=order)]
        return cls(found, torch.from_numpy(places), torch.from_numpy(rows))


class Vision:
    """What a model needs to take token ids that stand for images."""

    def __init__(self, model: PreTrainedModel) -> None:
        check_takes_images(model.config)
        self.model = model
        # The host memory for features. Leave it at 0 if the tower or the projector trains.
        self.kept_bytes = 0
        # The tower's precision. Once it is set, features don't depend on the caller's autocast.
        self.dtype: torch.dtype | None = None
        self.is_known = model.config.model_type in KNOWN_FAMILIES
        self.two_way = _two_way_layers(model.config)
        self._kept = _Kept()
        self._is_tuned = False
        self._modules = list(nn.ModuleList(families.towers(model).values()).modules())
        if self.is_known:
            self._install_hooks()

    @property
    def banned_ids(self) -> list[int]:
        """The tokens that stand for an image or a video, which no reply may have."""
        config = self.model.config
        vocab_size = config.get_text_config().vocab_size
        ids = {getattr(config, name, None) for name in ("image_token_id", "video_token_id")}
        return sorted(token for token in ids if token is not None and token < vocab_size)

    def check_processor(self, processor: Processor) -> None:
        """Refuse an unknown family that needs more for each token than stock_inputs() gives."""
        if self.is_known:
            return
        picture = probe_image(processor).files[0].open()
        text = f"{processor.placeholder} A text."
        found = processor.stock(text=[text], images=[[picture]], return_tensors="pt")
        is_image = found["input_ids"] == processor.image_token_id  # (1, L)
        for name in (found.keys() & self._argument_names) - {"input_ids", "attention_mask"}:
            value = torch.as_tensor(found[name])
            marks_images = name in _TOKEN_TYPE_NAMES and torch.equal(value, is_image.to(value))
            if value.shape[:2] == is_image.shape and not marks_images:
                raise _refusal(self.model.config, f"it needs a {name} for each token")

    @property
    def _argument_names(self) -> set[str]:
        return set(inspect.signature(type(self.model).forward).parameters)

    def positions(self, ids: np.ndarray) -> np.ndarray | None:
        """One whole example's rotary positions, (3, L). None if they are 0, 1, 2 and so on."""
        rope_index = getattr(self.model.base_model, "get_rope_index", None)
        shown = images.held_by(ids)
        if rope_index is None or not shown:
            return None
        positions, _ = _call_with(
            rope_index,
            input_ids=self._plain(torch.tensor(ids))[None],
            mm_token_type_ids=torch.tensor(images.is_image(ids)).int()[None],
            image_grid_thw=torch.cat([image.layout["image_grid_thw"] for image in shown]),
        )
        return positions[:, 0].numpy()

    def stock_inputs(self, ids: np.ndarray, device: torch.device | None = None) -> patches.Inputs:
        """One example with its pixels, as the stock forward pass and generate() take it."""
        inputs = {"input_ids": self._plain(torch.tensor(ids))[None]}
        shown = images.held_by(ids)
        if shown:
            inputs |= self._tensors(shown)
            token_types = torch.tensor(images.is_image(ids)).long()[None]
            inputs |= dict.fromkeys(_TOKEN_TYPE_NAMES & self._argument_names, token_types)
        return to_device(inputs, device or self._device)

    def lent_inputs(self, ids: np.ndarray) -> patches.Inputs:
        """The inputs for one forward pass over these ids (T,). The caller adds the positions."""
        inputs: patches.Inputs = {}
        inputs["input_ids"] = to_device(self._plain(torch.tensor(ids))[None], self._device)
        if images.is_image(ids).any():
            inputs["image_layout"] = _Layout.of(ids)
        return inputs

    def decode_ahead(self, ids: np.ndarray) -> None:
        """Start decoding those of the images among these ids whose features are not kept."""
        for image in _distinct(ids):
            if _key(image) not in self._kept:
                image.decode_ahead()

    def layout(self, tokens: ImageTokens) -> _Layout:
        """The host's work for a micro-batch. It is done once, and any thread may do it ahead."""
        if self not in tokens.prepared:
            layout = _Layout.of(tokens.ids)
            layout.positions = self._packed_positions(tokens)
            in_block = images.is_image(tokens.ids)
            for layer_type, window in self.two_way.items():
                layout.two_way[layer_type] = patches.two_way_spans(in_block, tokens.lengths, window)
            tokens.prepared[self] = layout
        return cast(_Layout, tokens.prepared[self])

    def _packed_positions(self, tokens: ImageTokens) -> Tensor | None:
        """(3, 1, T): each example's positions, without those of a prefix that it shares."""
        if not hasattr(self.model.base_model, "get_rope_index"):
            return None
        tails = []
        for ids, computed in zip(tokens.sequences, tokens.lengths.queries, strict=True):
            positions = self.positions(ids)
            if positions is None:
                positions = np.tile(np.arange(len(ids)), (3, 1))
            tails.append(positions[:, -computed:])
        return torch.from_numpy(np.concatenate(tails, 1))[:, None]

    def _plain(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids >= images.FIRST_ID, self.model.config.image_token_id)

    @property
    def _device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    # ------------------------------------------------------------ the hooks

    def _install_hooks(self) -> None:
        """They do nothing in a forward pass without images, or in one with stock inputs."""
        text_model = families.text_model(self.model)
        self.model.base_model.register_forward_pre_hook(self._before_embedding, with_kwargs=True)
        text_model.register_forward_pre_hook(self._before_layers, with_kwargs=True)
        stock = getattr(text_model, "_deepstack_process", None)
        if stock:
            vars(text_model)["_deepstack_process"] = functools.partial(_add_level, stock)

    def _before_embedding(
        self, module: nn.Module, args: tuple, kwargs: patches.Inputs
    ) -> tuple[tuple, patches.Inputs] | None:
        """Turn a micro-batch's inputs into those that lent_inputs() gives."""
        if "images" not in kwargs:
            return None
        kwargs = dict(kwargs)
        kwargs["image_layout"] = self.layout(kwargs.pop("images"))
        if args:  # LLaVA-NeXT passes its ids by position
            return (self._plain(args[0]), *args[1:]), kwargs
        return args, kwargs | {"input_ids": self._plain(kwargs["input_ids"])}

    def _before_layers(
        self, module: nn.Module, args: tuple, kwargs: patches.Inputs
    ) -> tuple[tuple, patches.Inputs] | None:
        """Put the features in their places. Stock code finds those by a mask, which must wait."""
        if "image_layout" not in kwargs:
            return None
        kwargs = dict(kwargs)
        layout: _Layout = kwargs.pop("image_layout")
        embeddings: Tensor = kwargs["inputs_embeds"]  # (1, T, d)
        device = embeddings.device
        places = to_device(layout.places, device)
        table = torch.cat(self._features(layout.images, device))
        features = table.index_select(0, to_device(layout.rows, device)).to(embeddings.dtype)

        first, *deeper = features.unbind(1)
        kwargs["inputs_embeds"] = embeddings.index_copy(1, places, first[None])
        if deeper:
            kwargs |= {"visual_pos_masks": places, "deepstack_visual_embeds": deeper}
        if layout.positions is not None:
            kwargs["position_ids"] = to_device(layout.positions, device)
        if layout.two_way:
            kwargs["attention_mask"] = _with_spans(kwargs["attention_mask"], layout, device)
        return args, kwargs

    # ------------------------------------------------------------ encoding

    def _features(self, wanted: list[Image], device: torch.device) -> list[Tensor]:
        """Each image's features, which are kept or else encoded now."""
        keeps = self.kept_bytes > 0 and self._gives_usual_features()
        found = {}
        for image in wanted:
            kept = self._kept.get(_key(image)) if keeps else None
            if kept is not None:
                found[image.first_id] = to_device(kept, device)

        if not self._is_tuned and products.best_attention(device) == "blocks":
            _tune_for_cpu(self.model)
            self._is_tuned = True
        missing = [image for image in wanted if image.first_id not in found]
        for group, tensors in self._calls(missing, device):
            with torch.set_grad_enabled(torch.is_grad_enabled() and not keeps):
                encoded = self._encode(group, to_device(tensors, device))
            for image, features in zip(group, encoded, strict=True):
                found[image.first_id] = features
                if keeps:
                    self._kept.add(_key(image), features, self.kept_bytes)
        return [found[image.first_id] for image in wanted]

    def _gives_usual_features(self) -> bool:
        """False under dropout, and while an adapter in the tower is switched off."""
        for module in self._modules:
            if module.training and families.drops_out(module):
                return False
            if getattr(module, "disable_adapters", None) is True:
                return False
        return True

    def _tensors(self, shown: Sequence[Image]) -> dict[str, Tensor]:
        """What the processor gives for these images together, with any padding that takes."""
        shown[0].processor.fit_config(self.model.config)
        if len(shown) == 1:
            return shown[0].tensors()
        pictures = [file.open() for image in shown for file in image.files]
        _, tensors = shown[0].processor.process(pictures)
        return tensors

    def _calls(
        self, wanted: list[Image], device: torch.device
    ) -> Iterator[tuple[list[Image], dict[str, Tensor]]]:
        """Group neighbours into calls of the tower, as far as that takes no padding."""
        limit = _VALUES_IN_A_CPU_CALL if device.type == "cpu" else _VALUES_IN_A_CALL
        group: list[Image] = []
        group_tensors: list[dict[str, Tensor]] = []
        for image in wanted:  # the order in which they are decoded
            tensors = self._tensors([image])
            if group and not _fit_one_call([*group_tensors, tensors], limit):
                yield group, _joined(group_tensors)
                group, group_tensors = [], []
            group.append(image)
            group_tensors.append(tensors)
        if group:
            yield group, _joined(group_tensors)

    def _encode(self, group: list[Image], tensors: dict[str, Tensor]) -> Sequence[Tensor]:
        """Run the tower and the projector. Returns each image's features."""
        device_type = tensors["pixel_values"].device.type
        autocast: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if self.dtype:
            autocast = torch.autocast(device_type, self.dtype, self.dtype != torch.float32)
        try:
            with autocast:
                output = _call_with(self.model.base_model.get_image_features, **tensors)
            levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        except (AttributeError, TypeError) as error:  # as another transformers may give
            raise EncodingError(
                f"The model's tower can't be run apart ({tiny_copy.brief(error)})."
            ) from error
        features = torch.stack([_as_rows(level) for level in levels], 1)
        counts = [image.rows for image in group]
        if len(features) != sum(counts):
            raise UserError(
                f"The processor gives {sum(counts):,} tokens to images for which the model has "
                f"{len(features):,} features. Use the processor's files that came with the model."
            )
        return features.split(counts)


def _two_way_layers(config: PreTrainedConfig) -> dict[str, int | None]:
    """The types of layer in which an image's tokens see each other, each with its window."""
    text_config = config.get_text_config()
    if config.model_type == "gemma3":
        return {"sliding_attention": text_config.sliding_window, "full_attention": None}
    if getattr(text_config, "use_bidirectional_attention", None) == "vision":
        return {"sliding_attention": text_config.sliding_window}
    return {}


def _with_spans(
    masks: Mapping[str, patches.Bounds], layout: _Layout, device: torch.device
) -> dict[str, patches.Bounds]:
    """The bounds of each type of layer, with its two-way blocks."""
    changed = dict(masks)
    for layer_type in layout.two_way.keys() & masks.keys():
        on_host = layout.two_way[layer_type]
        two_way = tuple(patches.Spans(**to_device(vars(spans), device)) for spans in on_host)
        changed[layer_type] = dataclasses.replace(masks[layer_type], two_way=two_way)
    return changed


def _key(image: Image) -> Hashable:
    """What decides an image's features. Its ids don't, once no one holds the image."""
    return image.processor.identity, *(file.digest for file in image.files)


def _add_level(
    stock: Callable[[Tensor, Tensor, Tensor], Tensor], hidden: Tensor, where: Tensor, level: Tensor
) -> Tensor:
    """DeepStack's sum. `where` is the image tokens' places, or from stock code their mask."""
    if where.dtype == torch.bool:
        return stock(hidden, where, level)
    return hidden.index_add(1, where, level[None].to(hidden.dtype))


def _distinct(ids: np.ndarray) -> list[Image]:
    """The images that have any token among these ids, each once."""
    return [images.find(first_id) for first_id in images.first_ids(ids)]


def _call_with(function: Callable[..., _T], **offered: Tensor) -> _T:
    """Call the function with those of the arguments that it names."""
    names = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in names})


def _as_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """(n, d), from a tensor of any more dimensions, or from a list of such."""
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return torch.cat([_as_rows(part) for part in features])


def _fit_one_call(each: list[dict[str, Tensor]], limit: int) -> bool:
    shapes = {tuple(tensor.shape[1:] for tensor in tensors.values()) for tensors in each}
    values = sum(tensors["pixel_values"].numel() for tensors in each)
    return len(shapes) == 1 and values <= limit


def _joined(each: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    if len(each) == 1:
        return each[0]
    return {name: torch.cat([tensors[name] for tensors in each]) for name in each[0]}


# ---------------------------------------------------------------- trials


def probe_image(processor: Processor, seed: int = 0) -> Image:
    """A small picture of noise. It is a strip, which a processor cuts into few tiles."""
    pixels = np.random.RandomState(seed).randint(256, size=(32, 128, 3), dtype=np.uint8)
    header = b"P6 128 32 255\n"
    return processor.image([ImageFile.from_bytes(header + pixels.tobytes())])


@dataclass
class Trial:
    """A tiny copy of a model that takes images, and examples for it."""

    model: PreTrainedModel
    examples: list[np.ndarray]
    images: list[Image]  # held, so that the examples' ids stand for them


@contextlib.contextmanager
def tiny_trial(model: nn.Module, processor: Processor) -> Iterator[Trial]:
    """A context for trying a tiny copy of the model. Raises if none can be made."""
    with tiny_copy.quietly(), tiny_copy.without_gpu_kernels(_bare(model)):
        yield with_stand_in_tower(tiny_copy.make_tiny_copy(_bare(model)), processor)


def with_stand_in_tower(tiny: PreTrainedModel, processor: Processor) -> Trial:
    """Have a tiny copy take images, for which it makes features up.

    Stock code still derives its own positions and masks, which are what a trial compares.
    """
    tiny.config.image_token_id = 5  # inside the copy's vocabulary, and in no example's text
    vars(tiny.base_model)["get_image_features"] = _given_features
    vars(tiny)["packtrain_vision"] = _StandIn(tiny)

    held = [probe_image(processor, seed) for seed in range(2)]
    one, other = (image.row_ids for image in held)
    start, middle, end = np.random.RandomState(0).randint(8, 40, size=(3, 7))
    examples = [
        np.r_[start[:3], one, middle, end],
        np.r_[start[:3], one, middle[:2], other, end],  # it shares the first image
        np.r_[start[:3], other, middle[:4]],  # only its image differs
    ]
    return Trial(tiny, examples, held)


class _StandIn(Vision):
    """The Vision of a tiny copy, whose "pixel values" are an image's made-up features."""

    def _tensors(self, shown: Sequence[Image]) -> dict[str, Tensor]:
        config = self.model.config
        levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())
        width = config.get_text_config().hidden_size
        each = []
        for image in shown:
            random = torch.Generator().manual_seed(image.first_id >> 16)
            features = torch.randn(image.rows, levels, width, generator=random)
            grid = {name: value for name, value in image.layout.items() if "grid" in name}
            each.append({"pixel_values": features, **grid})
        return _joined(each)


class _AnyForm(list[Tensor]):
    """Features for any stock code: some concatenates a list, and some moves a tensor."""

    def to(self, *args: object, **kwargs: object) -> Tensor:
        return self[0]


def _given_features(pixel_values: Tensor, *args: object, **kwargs: object) -> object:
    """The stand-in for get_image_features()."""
    first, *deeper = pixel_values.unbind(1)
    output = BaseModelOutputWithPooling(pooler_output=_AnyForm([first[:, None]]))
    output.deepstack_features = [_AnyForm([level]) for level in deeper]
    return output
