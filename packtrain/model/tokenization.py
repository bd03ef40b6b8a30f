"""Loading a tokenizer with the tokens that the flags add, and finishing a saved one for servers."""

import contextlib
import json
import re
from pathlib import Path

import transformers
from transformers import AddedToken, PreTrainedConfig, PreTrainedTokenizerBase

from packtrain import console, other_trainers
from packtrain.data import templates
from packtrain.flags.diffusion import MaskedSettings, read_settings
from packtrain.flags.specs import ModelSource, TokenizerSpec
from packtrain.model.model_files import (
    BASE_CONFIG,
    TOKEN_LISTS,
    adapter_base,
    find_file,
    hub_options,
    loading,
)


def load_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    """The tokenizer of --model, --tokenizer_name or --vocab_file, with --added_tokens."""
    if source.tokenizer.vocab_file and source.tokenizer.merge_file:
        with loading(
            f"--vocab_file {source.tokenizer.vocab_file} with --merge_file {source.tokenizer.merge_file}"
        ):
            from tokenizers.models import BPE

            vocab, merges = BPE.read_file(source.tokenizer.vocab_file, source.tokenizer.merge_file)
            tokenizer = transformers.GPT2Tokenizer(vocab=vocab, merges=merges)
    elif not (source.tokenizer.name or source.name):
        raise console.UserError(
            "Name a tokenizer: --model, --tokenizer_name, or --vocab_file with --merge_file."
        )
    else:
        name = source.tokenizer.name or source.name
        if (
            name == source.name
            and (base := adapter_base(source))
            and not find_file(source, name, "tokenizer_config.json")
        ):
            name = base
        with loading(f"the tokenizer of {name}"):
            options = hub_options(source, name)
            # Mistral-common's class has no template, and takes no tokens.
            if find_file(source, name, "tekken.json"):
                options["mistral_format"] = False
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=source.access.trust_remote_code, **options
            )
        # What transformers builds from no files at all.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise console.UserError(
                f"{name} has no tokenizer files. Name a tokenizer with --tokenizer_name."
            )
    tokenizer.add_tokens(list(source.tokenizer.added_tokens))
    if source.tokenizer.template is not None:
        markup = _borrow_template(source.tokenizer.template, source, tokenizer)
        if source.tokenizer.learns_template:  # to generate, a model can't be given new tokens
            add_control_tokens(tokenizer, markup)
    return tokenizer


def _borrow_template(
    name: str, source: ModelSource, tokenizer: PreTrainedTokenizerBase
) -> list[str | AddedToken]:
    """If --template names a model, hand its template to the tokenizer. Returns the template's control tokens."""
    if name == "chatml" and not Path(name).is_file():
        return ["<|im_start|>", "<|im_end|>"]
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.endswith(
        (".jinja", ".j2", ".txt")
    )
    if (
        name in other_trainers.TEMPLATES
        or Path(name).is_file()
        or not (is_hub_name or Path(name).is_dir())
    ):
        return []
    lender = load_tokenizer(ModelSource(tokenizer=TokenizerSpec(name=name), access=source.access))
    if not lender.chat_template:
        raise console.UserError(
            f"--template {name} has no chat template to borrow. Name a chat model."
        )
    tokenizer.borrowed_templates, text = {name: lender.chat_template}, str(lender.chat_template)
    if "bos_token" in text and lender.bos_token and not tokenizer.bos_token:
        tokenizer.bos_token, text = lender.bos_token, text + lender.bos_token
    # It may build its tokens.
    for roles in (["user", "assistant"], ["system", "user"], ["user", "assistant", "tool"]):
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            chat = [{"role": role, "content": "a"} for role in roles]
            text += lender.apply_chat_template(chat, tokenize=False, bos_token="", eos_token="")
    tokens = lender.added_tokens_decoder.values()
    return [token for token in tokens if len(token.content.strip()) > 1 and token.content in text]


def add_control_tokens(tokenizer: PreTrainedTokenizerBase, tokens: list[str | AddedToken]) -> None:
    """Tokens that the model is to learn; a string is a special one. An adapter trains their rows."""
    new = [token for token in tokens if str(token) not in tokenizer.get_added_vocab()]
    tokenizer.add_tokens(
        [AddedToken(x, special=True, normalized=False) if isinstance(x, str) else x for x in new]
    )
    tokenizer.to_learn = [*vars(tokenizer).get("to_learn", []), *map(str, tokens)]


# ---------------------------------------------------------------- a finished model, out in the world


def set_end_token(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Finish a saved model's tokenizer for servers and converters, and make the token that ends a reply its EOS."""
    files = {path.name: json.loads(path.read_bytes()) for path in folder.glob("*config.json")}
    saved, config = files["tokenizer_config.json"], files.get("config.json", {})
    vars(settings := PreTrainedConfig()).update(config or files[BASE_CONFIG])
    is_causal = not (MaskedSettings.read(settings) or read_settings(settings))
    replies = is_causal and not saved.get("packtrain", {}).get("continuation", True)
    if replies and (end := templates.own_template(tokenizer).reply_end()) is not None:
        # Or the template would render something else.
        if "eos_token" not in str(tokenizer.chat_template):
            saved["eos_token"] = tokenizer.convert_ids_to_tokens(end)
        # Some servers never read generation_config.json.
        for part in (config, config.get("text_config") or {}):
            if end not in (known := console.listed(part.get("eos_token_id"))):
                part["eos_token_id"] = [end, *known] if len(known) > 1 else end

    # As transformers 4 wrote it, which 5 reads too. llama.cpp's converter pins 4, and looks here for added tokens.
    if isinstance(saved.get("extra_special_tokens"), list):
        saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
    if saved["tokenizer_class"] == "TokenizersBackend":
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"
    saved["add_bos_token"] = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    saved["added_tokens_decoder"] = {
        i: token.__getstate__() for i, token in tokenizer.added_tokens_decoder.items()
    }
    special = {
        key: saved[key]
        for key in (*tokenizer.special_tokens_map, "additional_special_tokens")
        if key in saved
    }
    lists = dict(zip(TOKEN_LISTS, (special, tokenizer.get_added_vocab()), strict=True))
    for name, content in ({"tokenizer_config.json": saved, "config.json": config} | lists).items():
        if (folder / name).exists():
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
