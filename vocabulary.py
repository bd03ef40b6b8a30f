"""All of a model but its weights, in a folder or on the Hub: its files, identity, config, tokenizer and card."""

import contextlib
import hashlib
import io
import json
import os
import re
import shlex
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub
import safetensors
import transformers
import yaml
from torch import Tensor
from transformers import AddedToken, PreTrainedConfig, PreTrainedTokenizerBase

import cli
import disk
import peers
import templates
from arguments import ACCESS, ModelArguments, RunArguments
from data_arguments import DataArguments, RecordArguments
from diffusion_arguments import MaskedSettings, read_settings

BASE_CONFIG = "base_config.json"  # beside an adapter: the base model's config as it was trained
EXTRA = "extra.safetensors"  # beside an adapter: the other weights that were trained with it
VOLATILE = (  # the keys of a config that say where it is and who wrote it, not what it computes
    "transformers_version", "peft_version", "_name_or_path", "base_model_name_or_path", "revision", "base_identity",
    "dtype", "torch_dtype", "architectures", "use_cache", "inference_mode",
)  # fmt: skip
# What a result takes over from its base. Servers refuse a multimodal model without its processors.
_MODEL_FILES = ["*processor_config.json", "LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*"]
_TOKENIZER_FILES = [
    "tokenizer*.model*", "spiece.model", "sentencepiece*.model", "spm.model", "tiktoken.model", "*.tiktoken",
    "tekken.json", "vocab.json", "vocab.txt", "merges.txt",
]  # fmt: skip
TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")  # these follow the tokenizer, so they are written anew
CARD = "README.md"
_SIGNATURE = "<!-- packtrain card "  # and the checksum of what comes before
# What an earlier upload may have left that a loader would take over the new files. These match no subfolder's.
_SHADOWING = [
    "config.json", "base_config.json", "generation_config.json", "adapter_config.json", "adapter_model.*",
    "extra.safetensors", "net.safetensors", "model.safetensors*", "model-?????-of-?????.safetensors",
    "pytorch_model.bin*", "pytorch_model-?????-of-?????.bin", "consolidated.safetensors", "tokenizer.*", "tekken.json",
    "chat_template.*", "additional_chat_templates/*", *TOKEN_LISTS,
]  # fmt: skip


# ---------------------------------------------------------------- files and identity


def hub_options(args: ModelArguments, name: str) -> dict[str, Any]:
    """What from_pretrained needs to fetch `name`. --model_revision is --model's; an adapter records its base's."""
    revision = args.model_revision
    if name != args.model:
        adapter = read_json(args, args.model, "adapter_config.json") if args.model else {}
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
        elif "above report" in cause:
            cause = "transformers can't convert them. For its report, set TRANSFORMERS_VERBOSITY=warning."
        raise cli.UserError(f"Can't load {what}: {cause}") from error


def find_file(args: ModelArguments, name: str, file: str) -> Path | None:
    """A file of the model `name`, downloaded if need be; None if it has none."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    with loading(name), contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
        return Path(huggingface_hub.hf_hub_download(name, file, **hub_options(args, name)))
    return None


def commit(args: ModelArguments) -> str | None:
    """The commit that --model and --model_revision stand for on the Hub, whose cache names a folder for it."""
    config = None if Path(args.model).exists() else find_file(args, args.model, "config.json")
    return config.parent.name if config else None


def base_files(args: ModelArguments) -> dict[str, bytes]:
    """The files of --model, of its base and of the tokenizer that transformers would not save again."""
    models = list(filter(None, [adapter_base(args), args.model])) if args.model else []
    tokenizers = [] if args.vocab_file else [args.tokenizer_name] if args.tokenizer_name else list(models)
    if len(tokenizers) == 2:  # an adapter may have been trained with another tokenizer than its base's
        of_base, own = (read_json(args, name, "tokenizer.json").get("model", {}).get("vocab") for name in tokenizers)
        tokenizers = tokenizers if own in (None, of_base) else tokenizers[1:]
    files: dict[str, bytes] = {}
    for name in dict.fromkeys(models + tokenizers):
        patterns = _MODEL_FILES * (name in models) + [*_TOKENIZER_FILES, *TOKEN_LISTS] * (name in tokenizers)
        folder = Path(name)
        if not folder.is_dir():
            # Offline, there is only what the cache has. The files are small, and need no progress bar.
            with contextlib.suppress(OSError), contextlib.redirect_stderr(io.StringIO()):
                huggingface_hub.snapshot_download(name, allow_patterns=patterns, **hub_options(args, name))
            known = find_file(args, name, "tokenizer_config.json") or find_file(args, name, "config.json")
            folder = known.parent if known else folder
        paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
        files |= {path.name: b"{}" if path.name in TOKEN_LISTS else path.read_bytes() for path in paths}
    if "tekken.json" in files and (args.added_tokens or vars(args).get("template", "auto") not in ("auto", "none")):
        del files["tekken.json"]
        cli.notice("tekken.json is left out of the result: servers would take it over the new tokens or template.")
    return files


def read_json(args: ModelArguments, name: str, file: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    path = find_file(args, name, file)
    with loading(str(path)):
        return json.loads(path.read_bytes()) if path else {}


def weight_files(args: ModelArguments, name: str, file: str = "model.safetensors") -> list[Path]:
    """That file of a model, or else its shards."""
    if whole := find_file(args, name, file):
        return [whole]
    shards = sorted(set(read_json(args, name, f"{file}.index.json").get("weight_map", {}).values()))
    return [path for shard in shards if (path := find_file(args, name, shard))]


def read_tensors(args: ModelArguments, name: str, file: str = "model.safetensors") -> dict[str, Tensor]:
    """All that those files hold. They are mapped, so a tensor is read only when it is used."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(args, name, file):
        with loading(str(path)), safetensors.safe_open(path, "pt") as stored:
            tensors |= {key: stored.get_tensor(key) for key in stored.offset_keys()}
    return tensors


def model_identity(args: ModelArguments, name: str | None = None) -> str:
    """What tells --model, or `name`, from every other model: its config and weights, and an adapter's base's.

    Its path and its sharding don't count. Each tensor is sampled, so that at most about 128 MB are read.
    """
    name = name or args.model
    adapter = read_json(args, name, "adapter_config.json")
    config = adapter or read_json(args, name, "config.json")
    parts = {key: value for key, value in config.items() if key not in VOLATILE and value is not None}
    parts |= {key: sorted(value, key=str) for key, value in parts.items() if adapter and isinstance(value, list)}
    if adapter:
        parts["base"] = model_identity(args, adapter["base_model_name_or_path"])
    with loading(f"the weights of {name}"):
        sums = read_json(args, name, "checkpoint.json").get("crc32", {})
        parts["weights"] = {file: crc for file, crc in sums.items() if file.startswith("state/")}
        if files := weight_files(args, name, "adapter_model.safetensors" if adapter else "model.safetensors"):
            parts["weights"] = _sampled_tensors(files + (weight_files(args, name, EXTRA) if adapter else []))
        elif args.allow_pickle and not sums:
            files = weight_files(args, name, "adapter_model.bin" if adapter else "pytorch_model.bin")
            parts["weights"] = [disk.fingerprint(path) for path in files]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _sampled_tensors(files: list[Path]) -> dict[str, str]:
    with contextlib.ExitStack() as stack:
        places: dict[str, tuple[BinaryIO, int, int]] = {}
        for file in (stack.enter_context(path.open("rb")) for path in files):
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 1 << 27)))
            header.pop("__metadata__", None)
            for key, tensor in header.items():
                places[key] = file, file.tell() + tensor["data_offsets"][0], file.tell() + tensor["data_offsets"][1]
        return {key: disk.sample(*place, (1 << 27) // len(places)).hex() for key, place in places.items()}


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
        if steps := sorted(int(x.name[11:]) for x in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", x.name)):
            raise cli.UserError(f"{folder} is an unfinished run. Try --model {folder}/checkpoint-{steps[-1]}")
        raise cli.UserError(f"--model {folder} has no config.json, so it is not a model.")
    if not folder.is_dir() and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", args.model):
        raise cli.UserError(f"--model {args.model} is neither a folder nor a Hub name.")
    return read_json(args, args.model, "adapter_config.json").get("base_model_name_or_path")


# ---------------------------------------------------------------- config and tokenizer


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
        rope = of_text.get("rope_parameters") or getattr(text, "rope_parameters", None) or {}
        if rope and key in ("rope_parameters", "rope_scaling") and isinstance(value, dict):
            of_text["rope_parameters"] = _with_scaling(rope, value)
        elif key in rope:
            of_text["rope_parameters"] = rope | {key: value}
        elif owners:
            for part, own in owners:
                own[part.attribute_map.get(key, key)] = value
        else:
            hint = cli.nearest(key, config.to_dict() | text.to_dict())
            raise cli.UserError(f"--config_overrides: {config.model_type} has no {key}.{hint}")
    # Some types keep this beside rope_parameters too, and transformers 5.17 lets that copy undo an override.
    if "partial_rotary_factor" in of_text and "partial_rotary_factor" in (of_text.get("rope_parameters") or {}):
        of_text["partial_rotary_factor"] = of_text["rope_parameters"]["partial_rotary_factor"]
    with loading("the config with --config_overrides"):
        changed = type(config).from_dict(values)  # built anew, so that derived values follow
    changed.name_or_path = config.name_or_path
    return changed


def _with_scaling(rope: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    """A new scaling takes the place of the old. The model's frequencies stay, unless it names them too."""
    if not any(isinstance(value, dict) for value in rope.values()):
        return {key: x for key, x in rope.items() if key.startswith(("rope_theta", "partial_", "mrope_"))} | scaling
    if not scaling.keys() <= rope.keys():
        raise cli.UserError(f"--config_overrides: this model has rope_parameters under each of {', '.join(rope)}.")
    return rope | {kind: _with_scaling(rope[kind], own) for kind, own in scaling.items()}


def _as_adapted(args: ModelArguments, config: PreTrainedConfig) -> PreTrainedConfig:
    """The base's config as the adapter was trained on it, which may have been without a multimodal wrapper."""
    text = config.get_text_config()
    if trained := find_file(args, args.model, BASE_CONFIG):
        alone = json.loads(trained.read_text()).get("model_type") == text.model_type
        return type(text if alone else config).from_json_file(trained)
    names = read_tensors(args, args.model, "adapter_model.safetensors") if text is not config else {}
    return text if any(name.startswith("base_model.model.model.layers.") for name in names) else config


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
    lender = load_tokenizer(ModelArguments(tokenizer_name=name, **{flag: getattr(args, flag) for flag in ACCESS}))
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
        past = f"--max_seq_length {asked} is more than the {limit} positions that the model"
        if not (rope := getattr(config, "rope_parameters", None)):
            raise cli.UserError(
                f"{past} has. Lower it, or if they are not learned: --config_overrides max_position_embeddings={asked}"
            )
        scaled = (rope.get("factor") or 1) if rope.get("rope_type") in ("yarn", "linear", "dynamic") else 1
        if asked > scaled * rope.get("original_max_position_embeddings", limit):
            yarn = {"rope_type": "yarn", "factor": asked / limit, "original_max_position_embeddings": limit}
            scaling = {"full_attention": yarn} if "full_attention" in rope else yarn
            cli.notice(
                f"{past} was trained on, so the loss may start high. To stretch them, as the result will then too: "
                f"--config_overrides 'max_position_embeddings={asked},rope_parameters={json.dumps(scaling)}'"
            )
    return asked or min(2048, limit or 2048)


# ---------------------------------------------------------------- a finished model, out in the world


def set_end_token(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Finish a saved model's tokenizer for servers and converters, and make the token that ends a reply its EOS."""
    files = {path.name: json.loads(path.read_bytes()) for path in folder.glob("*config.json")}
    saved, config = files["tokenizer_config.json"], files.get("config.json", {})
    vars(settings := PreTrainedConfig()).update(config or files[BASE_CONFIG])
    is_causal = not (MaskedSettings.read(settings) or read_settings(settings))
    replies = is_causal and not saved.get("packtrain", {}).get("continuation", True)
    if replies and (end := templates.own_template(tokenizer).reply_end()) is not None:
        if "eos_token" not in str(tokenizer.chat_template):  # or the template would render something else
            saved["eos_token"] = tokenizer.convert_ids_to_tokens(end)
        for part in (config, config.get("text_config") or {}):  # some servers never read generation_config.json
            if end not in (known := cli.listed(part.get("eos_token_id"))):
                part["eos_token_id"] = [end, *known] if len(known) > 1 else end

    # As transformers 4 wrote it, which 5 reads too. llama.cpp's converter pins 4, and looks here for added tokens.
    if isinstance(saved.get("extra_special_tokens"), list):
        saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
    if saved["tokenizer_class"] == "TokenizersBackend":
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"
    saved["add_bos_token"] = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    saved["added_tokens_decoder"] = {i: token.__getstate__() for i, token in tokenizer.added_tokens_decoder.items()}
    special = {key: saved[key] for key in (*tokenizer.special_tokens_map, "additional_special_tokens") if key in saved}
    lists = dict(zip(TOKEN_LISTS, (special, tokenizer.get_added_vocab()), strict=True))
    for name, content in ({"tokenizer_config.json": saved, "config.json": config} | lists).items():
        if (folder / name).exists():
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def card(script: str, flags: Mapping[str, object], step: int, scores: Mapping[str, float]) -> str:
    """`flags` are those that the run set."""
    base, data = flags.get("model"), cli.listed(flags.get("data"))
    header: dict[str, object] = {"tags": ["packtrain"]}
    if base and not flags.get("from_scratch") and _is_hub_name(base):  # the Hub refuses a card that names a folder
        header["base_model"] = base
    if on_hub := list(filter(_is_hub_name, data)):
        header["datasets"] = on_hub
    lines = [f"python {script}"]
    for name, value in flags.items():
        words = [] if value is True else ["false"] if value is False else list(map(str, cli.listed(value)))
        if any(word.startswith("-") for word in words):  # on its own, it would be taken for a flag
            lines += [f"--{name}={_quoted(word)}" for word in words]
        else:
            lines.append(" ".join([f"--{name}", *map(_quoted, words)]))
    command = " \\\n    ".join(lines)
    start = "random weights" if flags.get("from_scratch") else _code(base)
    table = [f"| {name} | {value:.5g} |" for name, value in scores.items() if name not in ("step", "tokens_per_second")]
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {Path(str(flags['output_dir'])).resolve().name}",
        f"Trained from {start} on {', '.join(map(_code, data))} for {step:,} steps, with packtrain {cli.VERSION}.",
        "\n".join(["| metric | value |", "| --- | --- |", *table]),
        f"```bash\n{command}\n```",
    ]
    return _signed(cli.harmless("\n\n".join(parts) + "\n\n"))


def _quoted(word: str) -> str:
    """For bash. Whatever could end the card's code block, or can't be shown in it, is given as escaped bytes."""
    if word.isprintable() and "`" not in word:
        return shlex.quote(word)
    escaped = (chr(b) if 32 <= b < 127 and chr(b) not in "`'\\" else f"\\x{b:02x}" for b in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


def _code(name: object) -> str:
    return f"`{_quoted(str(name))}`"


def _signed(text: str) -> str:
    return f"{text}{_SIGNATURE}{zlib.crc32(text.encode())} -->\n"


def is_card(path: Path) -> bool:
    """Whether a run wrote this README, whatever was edited since."""
    return _SIGNATURE in path.read_text(encoding="utf-8", errors="replace")


def is_edited(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return text != _signed(text.partition(_SIGNATURE)[0])


def _is_hub_name(name: object) -> bool:
    with contextlib.suppress(ValueError):
        huggingface_hub.utils.validate_repo_id(str(name))
        return not Path(str(name)).exists() and any(letter.isalpha() for letter in str(name))
    return False


@contextlib.contextmanager
def pushing(folder: Path, name: str, private: bool, token: str | bool | None) -> Iterator[None]:
    """Upload what the block writes to the folder. The repository is made first, so that a bad token costs no time."""
    api = huggingface_hub.HfApi(token=token)
    with _explained(f"Can't make {name} on the Hub", "Run `hf auth login`, or give --token."):
        repository = api.create_repo(name, private=private, exist_ok=True)
    yield
    command = ["hf", "upload", repository.repo_id, str(folder), *(f"--delete={pattern}" for pattern in _SHADOWING)]
    with _explained("The upload failed", f"The model is whole in {folder}. To try again: {shlex.join(command)}"):
        repo, message = repository.repo_id, "Upload with packtrain"
        api.upload_folder(repo_id=repo, folder_path=folder, delete_patterns=_SHADOWING, commit_message=message)
    cli.say(f"It is on the Hub, at {repository}")


@contextlib.contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client and its HTTP library each have errors of their own
        raise cli.UserError(f"{what}: {' '.join(str(error).split())[:300]}\n{remedy}") from error
