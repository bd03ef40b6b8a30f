"""Loading a tokenizer with the tokens that the flags add, and finishing a saved one for servers."""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers import AddedToken, PreTrainedConfig, PreTrainedTokenizerBase

from packtrain import console, other_trainers
from packtrain.data import templates
from packtrain.flags.specs import Access, ModelSource, TokenizerSpec
from packtrain.model import families, model_files

_Json = dict[str, Any]


def load_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    """The tokenizer of --model, --tokenizer_name or --vocab_file, with --added_tokens."""
    spec = source.tokenizer
    if spec.vocab_file and spec.merge_file:
        tokenizer = _from_vocab_files(spec.vocab_file, spec.merge_file)
    elif spec.name or source.name:
        tokenizer = _from_pretrained(source)
    else:
        raise console.UserError(
            "Name a tokenizer: --model, --tokenizer_name, or --vocab_file with --merge_file."
        )
    tokenizer.add_tokens(list(spec.added_tokens))
    if spec.template is not None:
        template_tokens = _take_template(tokenizer, spec.template, source.access)
        if spec.learns_template:
            add_control_tokens(tokenizer, template_tokens)
    return tokenizer


def _from_vocab_files(vocab_file: str, merge_file: str) -> PreTrainedTokenizerBase:
    with model_files.loading(f"--vocab_file {vocab_file} with --merge_file {merge_file}"):
        from tokenizers.models import BPE

        vocab, merges = BPE.read_file(vocab_file, merge_file)
        return transformers.GPT2Tokenizer(vocab=vocab, merges=merges)


def _from_pretrained(source: ModelSource) -> PreTrainedTokenizerBase:
    name = source.tokenizer.name or source.name
    if name == source.name:  # an adapter without a tokenizer uses its base's
        base_name = model_files.adapter_base(source)
        if base_name and not model_files.find_file(source, name, "tokenizer_config.json"):
            name = base_name

    with model_files.loading(f"the tokenizer of {name}"):
        options = model_files.hub_options(source, name)
        if model_files.find_file(source, name, "tekken.json"):
            # mistral-common's class has no template, and takes no new tokens.
            options["mistral_format"] = False
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=source.access.trust_remote_code, **options
        )
    # From no files at all, transformers builds a tokenizer of little but special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise console.UserError(
            f"{name} has no tokenizer files. Name a tokenizer with --tokenizer_name."
        )
    return tokenizer


# ---------------------------------------------------------------- templates and their tokens


def add_control_tokens(
    tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str | AddedToken]
) -> None:
    """Add tokens that the model is to learn. A string becomes a special token."""
    known = tokenizer.get_added_vocab()
    new = []
    for token in tokens:
        if str(token) in known:
            continue
        if isinstance(token, str):
            token = AddedToken(token, special=True, normalized=False)
        new.append(token)
    tokenizer.add_tokens(new)
    tokenizer.to_learn = [*control_tokens(tokenizer), *map(str, tokens)]


def control_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The tokens that add_control_tokens() was given. An adapter trains their rows."""
    return vars(tokenizer).get("to_learn", [])


def _take_template(
    tokenizer: PreTrainedTokenizerBase, template: str, access: Access
) -> Sequence[str | AddedToken]:
    """If --template names a model, give its template to the tokenizer.

    Returns the control tokens that the template writes.
    """
    if Path(template).is_file():
        return []
    if template == "chatml":
        return ["<|im_start|>", "<|im_end|>"]
    if not _names_a_model(template):
        return []

    source = ModelSource(tokenizer=TokenizerSpec(name=template), access=access)
    lender = load_tokenizer(source)
    if "image" not in str(lender.chat_template):  # LLaVA's processor has a template of its own
        stored = model_files.read_json(source, template, "chat_template.json")
        lender.chat_template = stored.get("chat_template", lender.chat_template)
    if not lender.chat_template:
        raise console.UserError(
            f"--template {template} has no chat template to borrow. Name a chat model."
        )
    tokenizer.borrowed_templates = {template: lender.chat_template}
    text = str(lender.chat_template)
    if "bos_token" in text and lender.bos_token and not tokenizer.bos_token:
        tokenizer.bos_token = lender.bos_token
        text += lender.bos_token
    # A template may build its tokens from pieces.
    text += "".join(sample_chats(lender, bos_token="", eos_token=""))
    tokens = lender.added_tokens_decoder.values()
    return [token for token in tokens if len(token.content.strip()) > 1 and token.content in text]


def _names_a_model(template: str) -> bool:
    if template in other_trainers.TEMPLATES:
        return False
    is_file_name = template.endswith((".jinja", ".j2", ".txt"))
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", template) and not is_file_name
    return is_hub_name or Path(template).is_dir()


def sample_chats(tokenizer: PreTrainedTokenizerBase, **variables: str) -> list[str]:
    """What the tokenizer's template writes for each role that it accepts."""
    texts = []
    for roles in (["user", "assistant"], ["system", "user"], ["user", "assistant", "tool"]):
        chat = [{"role": role, "content": "a"} for role in roles]
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            texts.append(tokenizer.apply_chat_template(chat, tokenize=False, **variables))
    return texts


# ---------------------------------------------------------------- finishing a saved tokenizer


def set_end_token(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Finish a saved model's tokenizer for servers and converters.

    In a chat model, the token that ends a reply becomes the EOS token.
    """
    files = {path.name: json.loads(path.read_bytes()) for path in folder.glob("*config.json")}
    tokenizer_config = files["tokenizer_config.json"]
    model_config = files.get("config.json", {})  # an adapter has none
    is_causal = _is_causal(model_config or files[model_files.BASE_CONFIG])
    continues_text = tokenizer_config.get("packtrain", {}).get("continuation", True)
    if is_causal and not continues_text:
        _end_at_reply_end(tokenizer, tokenizer_config, model_config)
    _add_transformers_4_keys(tokenizer, tokenizer_config)

    special_keys = (*tokenizer.special_tokens_map, "additional_special_tokens")
    special_tokens = {key: tokenizer_config[key] for key in special_keys if key in tokenizer_config}
    special_tokens_file, added_tokens_file = model_files.TOKEN_LISTS
    contents = {
        "tokenizer_config.json": tokenizer_config,
        "config.json": model_config,
        special_tokens_file: special_tokens,
        added_tokens_file: tokenizer.get_added_vocab(),
    }
    for name, content in contents.items():
        if (folder / name).exists():
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def _is_causal(values: _Json) -> bool:
    # Its own class may be remote code, and a constructor would check keys that don't matter here.
    config = PreTrainedConfig()
    vars(config).update(values)
    return families.kind(config) == "causal" and not families.names_classifier(config)


def _end_at_reply_end(
    tokenizer: PreTrainedTokenizerBase, tokenizer_config: _Json, model_config: _Json
) -> None:
    reply_end = templates.own_template(tokenizer).reply_end()
    if reply_end is None:
        return
    if "eos_token" not in str(tokenizer.chat_template):  # else it would render something else
        tokenizer_config["eos_token"] = tokenizer.convert_ids_to_tokens(reply_end)
    # Some servers never read generation_config.json.
    for part in (model_config, model_config.get("text_config") or {}):
        eos_ids = console.listed(part.get("eos_token_id"))
        if reply_end not in eos_ids:
            part["eos_token_id"] = [reply_end, *eos_ids] if len(eos_ids) > 1 else reply_end


def _add_transformers_4_keys(tokenizer: PreTrainedTokenizerBase, config: _Json) -> None:
    """Put a tokenizer's config as transformers 4 wrote it, which 5 reads too.

    llama.cpp's converter pins version 4, and looks here for added tokens.
    """
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["add_bos_token"] = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    added = tokenizer.added_tokens_decoder
    config["added_tokens_decoder"] = {index: token.__getstate__() for index, token in added.items()}
