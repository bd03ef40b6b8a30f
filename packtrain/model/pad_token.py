"""Choosing a classifier's pad token. Packing needs none, but whoever opens the result does.

Stock code for a causal classifier reads the last token that is not config.pad_token_id, whatever
the mask says. Without one it refuses a batch, and TRL overwrites it with the tokenizer's.
"""

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from packtrain import console
from packtrain.data import templates
from packtrain.model import families, tokenization


def settle(
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    template: str | None,
    for_adapter: bool,
) -> None:
    """Give the config and the tokenizer one pad token, if possible one that ends no example."""
    text_config = config.get_text_config()
    pad_id = getattr(text_config, "pad_token_id", None)
    # A trained head's scores depend on it, and so do an encoder's positions.
    is_fixed = families.names_classifier(config) or not _reads_last_token(config)
    if not (is_fixed and pad_id in range(len(tokenizer))):
        pad_id = _choose(templates.with_template(tokenizer, template), pad_id, for_adapter)
    config.pad_token_id = text_config.pad_token_id = pad_id
    if tokenizer.pad_token_id != pad_id:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    # Padding on the left would move the positions, and an encoder's first token.
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"


def _reads_last_token(config: PreTrainedConfig) -> bool:
    return not (families.is_masked_lm(config) or config.is_encoder_decoder)


def _choose(
    tokenizer: PreTrainedTokenizerBase, config_pad_id: int | None, for_adapter: bool
) -> int:
    """The special token that is least likely to be in an example, and above all to end one."""
    added = tokenizer.added_tokens_decoder
    special = [index for index, token in added.items() if token.special]
    named = [index for index in (tokenizer.pad_token_id, config_pad_id) if index is not None]
    candidates = [index for index in named + special if index in special] or [len(tokenizer) - 1]

    chats = tokenization.sample_chats(tokenizer) if tokenizer.chat_template else []
    texts = tokenizer("a", "a")["input_ids"], tokenizer("a")["input_ids"]
    samples = [*texts, *(tokenizer.encode(chat, add_special_tokens=False) for chat in chats)]
    endings = {sample[-1] for sample in samples if sample}
    # The pad token's embedding gets no gradient, so it should not be written anywhere.
    written = {index for sample in samples for index in sample}
    written.update(tokenizer.convert_tokens_to_ids(tokenization.control_tokens(tokenizer)))
    template = str(tokenizer.chat_template)
    written.update(index for index in special if added[index].content in template)

    # Stock code opens an adapter with its base's config.
    if for_adapter and config_pad_id is not None and config_pad_id in set(special) - endings:
        return config_pad_id

    def drawbacks(index: int) -> tuple[bool, ...]:
        is_end = index == tokenizer.eos_token_id  # other programs add it to texts
        is_unknown = index == tokenizer.unk_token_id
        is_for_padding = index == tokenizer.pad_token_id or "pad" in str(added.get(index)).lower()
        return index in endings, is_end, index in written, is_unknown, not is_for_padding

    chosen = min(candidates, key=drawbacks)
    if chosen in endings:
        console.notice(
            f"examples end with {tokenizer.convert_ids_to_tokens(chosen)}, and no other token can "
            "pad. So the head reads the token before it, as transformers will, but vLLM won't."
        )
    return chosen
