"""Tiny random vision-language models, with transformers' own processors for them."""

import functools
import inspect
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tiny
import torch
import transformers

from packtrain.data import images

KINDS = [
    "idefics3",
    "smolvlm",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "glm4v",
    "gemma3",
    "gemma4",
    "gemma4:small",  # causal images, with inputs for each layer and shared keys
    "llava",
    "llava_next",
    "llava_onevision",
    "mistral3",
    "internvl",
]
VOCAB = 320

_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "bos_token_id": tiny.SPECIAL.index("<s>"),
    "pad_token_id": tiny.SPECIAL.index("<pad>"),
    "eos_token_id": tiny.SPECIAL.index("<|im_end|>"),
}
_LLAMA = _TEXT | {"model_type": "llama"}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_VIT = _TOWER | {"image_size": 16}
_SQUARE = {"height": 16, "width": 16}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_GRID_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
}
_GRID_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1600}}
_GEMMA = _TEXT | {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
}
# The tokens that open an image, stand for it, and close it.
_PLAIN_TOKENS = ("<boi>", "<image>", "<eoi>")
_PARTS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in PARTS %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_IMAGES_FIRST = (
    "(m.content | selectattr('type', 'eq', 'image') | list) + "
    "(m.content | selectattr('type', 'eq', 'text') | list)"
)


@dataclass
class _Family:
    """What makes one kind of model, and its processor."""

    text: dict
    tower: dict
    processor: str
    image_processor: str
    pixels: dict  # the image processor's settings
    config: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)  # the processor's
    tokens: tuple = _PLAIN_TOKENS
    written: str = "<image>"  # what the template writes for an image
    parts: str = "m.content"  # the order in which it takes a message's parts


def _idefics():
    # SmolVLM's own processor needs num2words. It lays images out as this one does.
    return _Family(
        _LLAMA,
        _VIT,
        "Idefics3Processor",
        "Idefics3ImageProcessor",
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        config={"scale_factor": 2},
        settings={"image_seq_len": 4},
    )


def _qwen(kind):
    text = _TEXT | {"rope_parameters": _ROPE}
    if kind == "qwen2_vl":
        processor = "Qwen2VLProcessor"
        tower = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
    elif kind == "qwen2_5_vl":
        processor = "Qwen2_5_VLProcessor"
        tower = _GRID_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}
    else:
        processor = "Qwen3VLProcessor"
        tower = _GRID_TOWER | {"num_position_embeddings": 16}
        text |= {"head_dim": 16}
    if kind.startswith("qwen3_vl"):
        tower |= {"deepstack_visual_indexes": [0, 1]}
        text |= {"num_hidden_layers": 3}
    if kind.startswith("qwen3_5"):
        text |= {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "rope_parameters": _ROPE | {"partial_rotary_factor": 1.0},
        }
    if kind.endswith("moe"):
        text |= {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 16,
        }
    tokens = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
    images = ("Qwen2VLImageProcessor", _GRID_PIXELS)
    return _Family(text, tower, processor, *images, tokens=tokens, written="".join(tokens))


def _glm():
    tokens = ("<|begin_of_image|>", "<|image|>", "<|end_of_image|>")
    return _Family(
        _TEXT | {"rope_parameters": _ROPE},
        _GRID_TOWER | {"image_size": 16},
        "Glm4vProcessor",
        "Glm4vImageProcessor",
        _GRID_PIXELS,
        tokens=tokens,
        written="".join(tokens),
    )


def _gemma3():
    return _Family(
        _GEMMA | {"sliding_window": 14},
        _VIT,
        "Gemma3Processor",
        "Gemma3ImageProcessor",
        {"size": _SQUARE},
        config={"mm_tokens_per_image": 4},
        settings={"image_seq_length": 4},
        tokens=("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
        written="<start_of_image>",
    )


def _gemma4(is_small):
    text = _GEMMA | {
        "sliding_window": 75,  # an image has up to 70 tokens
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8 if is_small else 0,
        "num_kv_shared_layers": 1 if is_small else 0,
        "use_bidirectional_attention": None if is_small else "vision",
    }
    tower = _TOWER | {
        "num_key_value_heads": 2,
        "head_dim": 8,
        "pooling_kernel_size": 2,
        "position_embedding_size": 64,
    }
    return _Family(
        text,
        tower,
        "Gemma4Processor",
        "Gemma4ImageProcessor",
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        tokens=("<|image>", "<|image|>", "<image|>"),
        written="<|image|>",
    )


def _llava(kind):
    grid = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
    if kind == "llava_onevision":
        tower = _VIT | {"model_type": "siglip_vision_model", "vision_use_head": False}
        names = ("LlavaOnevisionProcessor", "LlavaOnevisionImageProcessor")
        pixels = {"size": _SQUARE}
        settings = {"num_image_tokens": 16, "vision_feature_select_strategy": "full"}
    else:
        tower = _VIT | {"model_type": "clip_vision_model"}
        names = ("LlavaNextProcessor", "LlavaNextImageProcessor")
        pixels = {"size": {"shortest_edge": 16}, "crop_size": _SQUARE}
        settings = {
            "patch_size": 4,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        }
    if kind == "llava":
        names, grid = ("LlavaProcessor", "CLIPImageProcessor"), {}
    template = {"written": "<image>\n", "parts": _IMAGES_FIRST}
    return _Family(_LLAMA, tower, *names, pixels | grid, grid, settings, **template)


def _mistral():
    return _Family(
        _TEXT | {"model_type": "mistral", "sliding_window": 14},
        _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 32},
        "PixtralProcessor",
        "PixtralImageProcessor",
        {"size": {"longest_edge": 32}, "patch_size": {"height": 8, "width": 8}},
        settings={"patch_size": 4, "spatial_merge_size": 2},
        tokens=("[IMG_BREAK]", "[IMG]", "[IMG_END]"),
        written="[IMG]",
    )


def _internvl():
    return _Family(
        _TEXT | {"model_type": "qwen2"},
        _VIT,
        "InternVLProcessor",
        "GotOcr2ImageProcessor",
        {"size": _SQUARE, "max_patches": 4},
        config={"image_seq_length": 4},
        settings={"image_seq_length": 4},
        tokens=("<img>", "<IMG_CONTEXT>", "</img>"),
        written="<IMG_CONTEXT>\n",
    )


def _family(kind):
    if kind.startswith("qwen"):
        return _qwen(kind)
    if kind.startswith("llava"):
        return _llava(kind)
    if kind.startswith("gemma4"):
        return _gemma4(is_small=kind.endswith("small"))
    makers = {
        "idefics3": _idefics,
        "smolvlm": _idefics,
        "glm4v": _glm,
        "gemma3": _gemma3,
        "mistral3": _mistral,
        "internvl": _internvl,
    }
    return makers[kind]()


def _tokenizer(family):
    """One token a byte, with the family's tokens for images and a template that takes parts."""
    opening, image, closing = family.tokens
    named = {
        "image_token": image,
        "context_image_token": image,
        "boi_token": opening,
        "start_image_token": opening,
        "eoi_token": closing,
        "end_image_token": closing,
        "video_token": "<|video|>",
        "audio_token": "<|audio|>",
        "boa_token": "<boa>",
        "eoa_token": "<eoa>",
    }
    template = _PARTS_TEMPLATE.replace("PARTS", family.parts)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.tokenizer().backend_tokenizer,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="<|im_end|>",
        extra_special_tokens=named,
        chat_template=template.replace("IMAGE", "{{ " + json.dumps(family.written) + " }}"),
    )
    if family.processor == "Idefics3Processor":
        tiles = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
        marks = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        tokenizer.add_tokens(marks + tiles, special_tokens=True)
    return tokenizer


class _Pixtral:
    """A stand-in for PixtralProcessor, which needs torchvision. It lays out the same tokens."""

    image_token = "[IMG]"

    def __init__(self, image_processor, tokenizer, chat_template, patch_size, spatial_merge_size):
        self.image_processor = image_processor
        self.tokenizer = tokenizer
        self.chat_template = chat_template
        self.image_token_id = tokenizer.image_token_id
        self.cell = patch_size * spatial_merge_size

    def __call__(self, text, images=None, **options):
        first, *after_images = text[0].split(self.image_token)
        pixels, laid_out = {}, first
        if images:
            pixels = dict(self.image_processor(images[0], return_tensors="pt"))
            pixels["image_sizes"] = torch.as_tensor(pixels["image_sizes"])
            for (height, width), after in zip(pixels["image_sizes"], after_images, strict=True):
                lines = [self.image_token * int(width // self.cell)] * int(height // self.cell)
                laid_out += "[IMG_BREAK]".join(lines) + "[IMG_END]" + after
        return transformers.BatchFeature({**self.tokenizer([laid_out], **options), **pixels})


def _processor(family, tokenizer):
    """The stock processor without its parts for video and audio, which need torchvision."""
    image_processor = getattr(transformers, family.image_processor + "Pil")(**family.pixels)
    parts = {"image_processor": image_processor, "tokenizer": tokenizer}
    options = {"chat_template": tokenizer.chat_template, **family.settings}
    if family.processor == "PixtralProcessor":
        return _Pixtral(**parts, **options)
    stock = getattr(transformers, family.processor)
    absent = {name: None for name in stock.get_attributes() if name not in parts}
    if absent:
        unchecked = {"check_argument_for_proper_class": lambda self, name, argument: None}
        stock = type(family.processor, (stock,), unchecked)
    return stock(**parts, **absent, **options)


def build(kind):
    """(config, stock processor). The test is skipped where transformers needs torchvision."""
    family = _family(kind)
    tokenizer = _tokenizer(family)
    try:
        processor = _processor(family, tokenizer)
    except ImportError as error:
        pytest.skip(f"{kind} needs torchvision here: {error}")
    ids = {"image_token_id": tokenizer.image_token_id, "video_token_id": tokenizer.video_token_id}
    parts = {"text_config": dict(family.text), "vision_config": dict(family.tower)}
    config = transformers.AutoConfig.for_model(kind.partition(":")[0], **parts, **family.config)
    for name, token_id in ids.items():
        if hasattr(config, name):
            setattr(config, name, token_id)
    return config, processor


def random_model(config):
    """A stock model with eager attention. Noise opens every gate and sharpens the attention."""
    torch.manual_seed(0)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForImageTextToText.from_config(config, **options)
    with torch.no_grad():
        for weight in model.parameters():
            scale = 0.2 if weight.dim() < 2 else 0.7 / weight[0].numel() ** 0.5
            weight += scale * torch.randn_like(weight)
    return model.train()


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="vision_models")  # deleted at exit


@functools.cache
def folder(kind):
    """A model's folder as the Hub has them, saved once. Copy it before changing it."""
    path = Path(_scratch().name, kind.replace(":", "_"))
    config, processor = build(kind)
    random_model(config).save_pretrained(path)
    processor.tokenizer.save_pretrained(path)
    processor.image_processor.save_pretrained(path)
    family = _family(kind)
    settings = {"processor_class": family.processor, **family.settings}
    (path / "processor_config.json").write_text(json.dumps(settings))
    return path


def picture(seed, height=24, width=40):
    """An RGB image of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels)


def wrapped(stock, max_pixels=None):
    """packtrain's Processor for one of transformers, with the files that it would have saved."""
    names = inspect.signature(type(stock).__init__).parameters.keys() - {"chat_template"}
    values = {name: getattr(stock, name, None) for name in sorted(names)}
    own = {name: value for name, value in values.items() if isinstance(value, int | float | str)}
    named = {"processor_class": type(stock).__name__}
    files = {
        images.PROCESSOR_FILE: own | named,
        images.IMAGE_PROCESSOR_FILE: json.loads(stock.image_processor.to_json_string()) | named,
    }
    return images.Processor(stock, files, max_pixels)
