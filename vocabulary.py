"""The light parts of a model: its config and its tokenizer, from whatever --model names."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import transformers
from transformers import AddedToken, PreTrainedConfig, PreTrainedTokenizerBase

import cli
import peers
from arguments import ModelArguments, RunArguments
from data_arguments import DataArguments, RecordArguments

__all__ = [
    "BASE_CONFIG", "adapter_base", "find_file", "hub_options", "load_config", "load_tokenizer", "loading",
    "sequence_limit", "stored_config",
]  # fmt: skip

BASE_CONFIG = "base_config.json"  # beside an adapter: the base model's config as it was trained
# How a multimodal model prepares images, video and audio. Servers refuse such a model without them.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def hub_options(args: ModelArguments, name: str) -> dict[str, Any]:
    """What from_pretrained needs to fetch `name`. --model_revision is --model's; an adapter records its base's."""
    revision = args.model_revision
    if name != args.model:
        adapter = _adapter_config(args) if args.model else {}
        revision = adapter.get("revision") if name == adapter.get("base_model_name_or_path") else None
    return {"cache_dir": args.cache_dir, "token": args.token, "revision": revision}


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn the many ways in which a download or a model file fails into one short message."""
    try:
        yield
    except cli.UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own. If you trust that code, pass --trust_remote_code."
        elif "model.safetensors" in cause:
            cause = "it has no safetensors weights. If it has pickled ones that you trust, pass --allow_pickle."
        raise cli.UserError(f"Can't load {what}: {cause}") from error


def find_file(args: ModelArguments, name: str, file: str) -> Path | None:
    """A file of the model `name`, downloaded if need be; None if it has none."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    with loading(name):
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        path = transformers.utils.cached_file(name, file, **lenient, **hub_options(args, name))
    return Path(path) if path else None


def _adapter_config(args: ModelArguments) -> dict[str, Any]:
    path = find_file(args, args.model, "adapter_config.json")
    with loading(str(path)):
        return json.loads(path.read_text()) if path else {}


def adapter_base(args: ModelArguments) -> str | None:
    """The base model's name, if --model is a LoRA adapter or a checkpoint of one."""
    folder = Path(args.model)
    is_gguf = any(folder.glob("*.gguf")) if folder.is_dir() else args.model.lower().endswith(("-gguf", ".gguf"))
    if is_gguf and not (folder / "config.json").exists() and not (folder / "adapter_config.json").exists():
        raise cli.UserError(
            f"--model {args.model} is GGUF, which packtrain can't open. Use the model that it was made from; "
            "--use_lora --load_in_4bit trains that in as little memory."
        )
    if folder.is_dir() and not any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        steps = sorted(int(path.name[11:]) for path in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name))
        if steps:
            raise cli.UserError(f"{folder} is an unfinished run. Try --model {folder}/checkpoint-{steps[-1]}")
        raise cli.UserError(f"--model {folder} has no config.json, so it is not a model.")
    if not folder.is_dir() and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", args.model):
        raise cli.UserError(f"--model {args.model} is neither a folder nor a Hub name.")
    return _adapter_config(args).get("base_model_name_or_path")


def stored_config(args: ModelArguments, name: str, **options: object) -> PreTrainedConfig:
    options |= hub_options(args, name)
    with loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code, **options)


def load_config(args: ModelArguments) -> PreTrainedConfig:
    """The config of --model or --model_type, with --config_overrides where the script has that flag."""
    family, overrides = None, {}
    if isinstance(args, RunArguments):
        family, overrides = args.model_type, _parse_overrides(args.config_overrides or "")
    if family:
        if family not in transformers.CONFIG_MAPPING:
            hint = cli.nearest(family, transformers.CONFIG_MAPPING.keys())
            raise cli.UserError(f"--model_type {family} is not an architecture that transformers knows.{hint}")
        config, values = transformers.AutoConfig.for_model(family), {}
    elif not args.model:
        raise cli.UserError("Give --model: a Hub name or a folder.")
    else:
        base = adapter_base(args)
        config = stored_config(args, base or args.model)
        if base:
            config = _as_adapted(args, config)
        values = config.to_dict()
        if not overrides:
            return config

    text = config.get_text_config()  # a wrapper's sizes are its language model's
    of_text = values.setdefault("text_config", {}) if text is getattr(config, "text_config", None) else values
    if "num_hidden_layers" in overrides:
        of_text.pop("layer_types", None)  # derived from the depth
    if {"hidden_size", "num_attention_heads"} & overrides.keys():
        of_text.pop("head_dim", None)
    for key, value in overrides.items():
        owners = [(part, own) for part, own in ((config, values), (text, of_text)) if hasattr(part, key)]
        if key in (getattr(text, "rope_parameters", None) or {}):
            of_text["rope_parameters"] = of_text.get("rope_parameters", text.rope_parameters) | {key: value}
        elif owners:
            for part, own in owners:
                own[part.attribute_map.get(key, key)] = value
        else:
            hint = cli.nearest(key, config.to_dict() | text.to_dict())
            raise cli.UserError(f"--config_overrides: {config.model_type} has no {key}.{hint}")
    with loading("the config with --config_overrides"):
        changed = type(config).from_dict(values)  # built anew, so that derived values follow
    changed.name_or_path = config.name_or_path
    return changed


def _as_adapted(args: ModelArguments, config: PreTrainedConfig) -> PreTrainedConfig:
    """The base's config as the adapter was trained on it, which may have been without a multimodal wrapper."""
    text = config.get_text_config()
    if trained := find_file(args, args.model, BASE_CONFIG):
        alone = json.loads(trained.read_text()).get("model_type") == text.model_type
        return type(text if alone else config).from_json_file(trained)
    if text is not config and (weights := find_file(args, args.model, "adapter_model.safetensors")):
        with loading(str(weights)), safetensors.safe_open(weights, "np") as stored:
            names = stored.keys()
        if any(name.startswith("base_model.model.model.layers.") for name in names):
            return text
    return config


def _parse_overrides(text: str) -> dict[str, Any]:
    overrides = {}
    for item in filter(None, re.split(r",(?=\s*\w+\s*=)", text)):  # a comma inside a JSON value stays
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise cli.UserError(f"--config_overrides takes name=value pairs, not {item!r}.")
        try:
            overrides[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except ValueError:
            overrides[key] = value
    return overrides


def load_tokenizer(args: ModelArguments) -> PreTrainedTokenizerBase:
    """The tokenizer of --model, --tokenizer_name or --vocab_file, with --added_tokens."""
    if args.vocab_file and args.merge_file:
        with loading(f"--vocab_file {args.vocab_file} with --merge_file {args.merge_file}"):
            from tokenizers.models import BPE

            vocab, merges = BPE.read_file(args.vocab_file, args.merge_file)
            tokenizer = transformers.GPT2Tokenizer(vocab=vocab, merges=merges)
    elif not (args.tokenizer_name or args.model):
        raise cli.UserError("Name a tokenizer: --model, --tokenizer_name, or --vocab_file with --merge_file.")
    else:
        name = args.tokenizer_name or args.model
        if name == args.model and (base := adapter_base(args)) and not find_file(args, name, "tokenizer_config.json"):
            name = base
        with loading(f"the tokenizer of {name}"):
            options = hub_options(args, name)
            if find_file(args, name, "tekken.json"):  # mistral-common's class has no template, and takes no tokens
                options["mistral_format"] = False
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=args.trust_remote_code, **options
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers builds from no files at all
            raise cli.UserError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer_name.")
    tokenizer.add_tokens(args.added_tokens)
    if isinstance(args, RecordArguments):
        markup = _borrow_template(args, tokenizer)
        if isinstance(args, DataArguments):  # to generate, a model can't be given new tokens
            add_control_tokens(tokenizer, markup)
    return tokenizer


def _borrow_template(args: RecordArguments, tokenizer: PreTrainedTokenizerBase) -> list[str | AddedToken]:
    """If --template names a model, hand its template to the tokenizer. Returns the template's control tokens."""
    name = args.template
    if name == "chatml" and not Path(name).is_file():
        return ["<|im_start|>", "<|im_end|>"]
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.endswith((".jinja", ".j2", ".txt"))
    if name in peers.TEMPLATES or Path(name).is_file() or not (is_hub_name or Path(name).is_dir()):
        return []
    options = {flag: getattr(args, flag) for flag in ("cache_dir", "token", "trust_remote_code")}
    lender = load_tokenizer(ModelArguments(tokenizer_name=name, **options))
    if not lender.chat_template:
        raise cli.UserError(f"--template {name} has no chat template to borrow. Name a chat model.")
    tokenizer.borrowed_templates, text = {name: lender.chat_template}, str(lender.chat_template)
    if "bos_token" in text and lender.bos_token and not tokenizer.bos_token:
        tokenizer.bos_token, text = lender.bos_token, text + lender.bos_token
    for roles in (["user", "assistant"], ["system", "user"], ["user", "assistant", "tool"]):  # it may build its tokens
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            chat = [{"role": role, "content": "a"} for role in roles]
            text += lender.apply_chat_template(chat, tokenize=False, bos_token="", eos_token="")
    tokens = lender.added_tokens_decoder.values()
    return [token for token in tokens if len(token.content.strip()) > 1 and token.content in text]


def add_control_tokens(tokenizer: PreTrainedTokenizerBase, tokens: list[str | AddedToken]) -> None:
    """Tokens that the model is to learn; a string is a special one. An adapter trains their rows."""
    new = [token for token in tokens if str(token) not in tokenizer.get_added_vocab()]
    tokenizer.add_tokens([AddedToken(x, special=True, normalized=False) if isinstance(x, str) else x for x in new])
    tokenizer.to_learn = [*vars(tokenizer).get("to_learn", []), *map(str, tokens)]


def sequence_limit(config: PreTrainedConfig, asked: int | None) -> int:
    """--max_seq_length, checked against the model; by default 2,048, or the model's limit if that is lower."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if limit and "roberta" in config.model_type:
        limit -= config.pad_token_id + 1  # its positions start there
    if asked and limit and asked > limit:
        raise cli.UserError(
            f"--max_seq_length {asked} is more than the {limit} positions that the model has. Lower it, or for a "
            f'rotary model raise the limit: --config_overrides "max_position_embeddings={asked}"'
        )
    return asked or min(2048, limit or 2048)
