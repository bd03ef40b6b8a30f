"""Text from a causal model: greedy, sampled or by beam search, the same in a batch as alone."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

import cli
import patches
import templates

__all__ = ["attention_for", "before_stop", "check_causal", "complete", "context_length", "decode"]


def complete(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[list[int]],
    max_new_tokens: int = 256,
    batch_size: int = 8,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    num_beams: int = 1,
    seed: int = 0,
    indices: Sequence[int] | None = None,
    stop_token_ids: Sequence[int] = (),
    stop_strings: Sequence[str] = (),
    on_text: Callable[[str], None] | None = None,
    on_batch: Callable[[int], object] | None = None,
    probabilities: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> list[str]:
    """What the model writes after each prompt, up to its end token.

    A prompt's draws depend on the seed and its entry in indices (by default its place in the list) alone.
    on_text gets the text so far after each token (one prompt, no beams); on_batch, the size of each finished batch.
    `probabilities` turns logits (rows, vocabulary) into what is sampled, in place of temperature, top_k and top_p.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # LoRA's layers are inside it
    indices = range(len(prompts)) if indices is None else indices
    known = model.generation_config.eos_token_id
    known = known if isinstance(known, list) else [known]
    ends = sorted({*known, tokenizer.eos_token_id, *stop_token_ids} - {None})
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    prompts = [list(prompt) or [start] for prompt in prompts]
    budgets = _budgets(prompts, indices, max_new_tokens, context_length(model.config))
    if temperature and not probabilities:
        probabilities = functools.partial(_stock_probabilities, temperature=temperature, top_k=top_k, top_p=top_p)
    to_text = _decoder(tokenizer)
    completions: dict[int, str] = {}
    unfinished: list[bool] = []

    def run(rows: list[int]) -> None:
        width = max(len(prompts[row]) for row in rows)
        input_ids = torch.tensor([[0] * (width - len(prompts[row])) + prompts[row] for row in rows])
        mask = torch.arange(width) >= width - torch.tensor([[len(prompts[row])] for row in rows])
        generators = [np.random.default_rng([seed, indices[row]]) for row in rows]

        def texts(ids: torch.Tensor) -> list[str]:  # (rows, or rows x beams; width + new)
            owners = np.repeat(rows, len(ids) // len(rows))
            written = zip(owners, ids[:, width:].tolist(), strict=True)
            return [_decode(to_text, prompts[owner], new, ends) for owner, new in written]

        def sample(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            return draw(probabilities(logits), generators) if probabilities else logits

        def watch(ids: torch.Tensor, _: torch.Tensor, **__: object) -> torch.Tensor:
            so_far = texts(ids)
            if on_text:
                on_text(_settled(so_far[0], stop_strings))
            return torch.tensor([any(stop in text for stop in stop_strings) for text in so_far], device=ids.device)

        output = model.generate(
            input_ids=input_ids.to(model.device),
            attention_mask=mask.long().to(model.device),  # positions are counted from this, row by row
            max_new_tokens=budgets[rows[0]],
            num_beams=num_beams,
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else 0,
            use_cache=True,
            logits_processor=[sample],
            stopping_criteria=[watch] if on_text or stop_strings else None,
            **({"output_router_logits": False} if hasattr(model.config, "output_router_logits") else {}),  # training's
        )
        for row, new, text in zip(rows, output[:, width:].tolist(), texts(output), strict=True):
            completions[row] = before_stop(text, stop_strings)
            unfinished.append(completions[row] == text and not set(new).intersection(ends))

    # What breaks packing can break padding too: a recurrent state, or positions scaled by the longest row.
    lengths = [len(prompt) for prompt in prompts]
    unsafe = patches.why_not_packable(model.config, max(lengths, default=0) + max_new_tokens)
    if unsafe and batch_size > 1 and len(set(lengths)) > 1:
        cli.notice(f"Only prompts of equal length share a batch: {unsafe}.")
    with on_stock_attention(model):
        for rows in _batches(lengths, lengths if unsafe else budgets, batch_size):
            run(rows)
            if on_batch:
                on_batch(len(rows))
    if any(unfinished) and not on_text:
        cli.notice(f"{sum(unfinished)} of {len(prompts)} completions were cut short at {max_new_tokens} new tokens.")
    return [completions[row] for row in range(len(prompts))]


def before_stop(text: str, stop_strings: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stop_strings if stop in text), default=None)]


def check_causal(config: PreTrainedConfig, what: str) -> None:
    """transformers would run an encoder left to right too, with only a warning and nonsense for a result."""
    if hasattr(config, "masked_diffusion") or hasattr(config, "diffusion"):
        raise cli.UserError(f"{what} is a diffusion model, not a causal one. Name another.")
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise cli.UserError(f"{what} is an encoder ({config.model_type}), not a causal model. Name another.")


def context_length(config: PreTrainedConfig) -> int | None:
    config = config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def attention_for(model: PreTrainedModel) -> str:
    """A stock attention that is exact. SDPA has no softcap: it refuses one or, in transformers 5.17, ignores it."""
    softcap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not softcap else "eager"


@contextlib.contextmanager
def on_stock_attention(model: PreTrainedModel) -> Iterator[None]:
    """Set aside training mode, packed attention and generation_config.json, whose defaults would change decoding."""
    training, attention = model.training, model.config._attn_implementation
    use = functools.partial(patches.use_attention, model) if attention == "packed" else model.set_attn_implementation
    if switch := attention != attention_for(model):
        use(attention_for(model))
    model.eval()
    if defaults := getattr(model, "generation_config", None):  # an encoder has none
        model.generation_config = transformers.GenerationConfig()
    try:
        yield
    finally:
        if switch:
            use(attention)
        model.train(training)
        if defaults:
            model.generation_config = defaults


def _budgets(prompts: list[list[int]], indices: Sequence[int], max_new_tokens: int, limit: int | None) -> list[int]:
    """How many tokens each prompt may be given."""
    budgets = [min(max_new_tokens, limit - len(prompt)) if limit else max_new_tokens for prompt in prompts]
    for index, prompt, budget in zip(indices, prompts, budgets, strict=True):
        if budget < 1:
            size = f"{len(prompt):,} tokens, and the model holds {limit:,} with the reply"
            raise cli.UserError(f"Prompt {index + 1} has {size}. Shorten it.")
    if short := sum(budget < max_new_tokens for budget in budgets):
        cli.notice(f"{short} prompt(s) leave room for fewer than {max_new_tokens} new tokens in the model's {limit:,}.")
    return budgets


def _batches(lengths: list[int], kinds: list[int], batch_size: int) -> Iterator[list[int]]:
    """Rows of one kind and like lengths; the longest first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    for _, group in itertools.groupby(order, key=lambda row: kinds[row]):
        while rows := list(itertools.islice(group, batch_size)):
            yield rows


def _stock_probabilities(
    logits: torch.Tensor, temperature: float, top_k: int | None, top_p: float | None
) -> torch.Tensor:
    logits = (logits - logits.amax(-1, keepdim=True)) / max(temperature, 1e-30)
    if top_k:
        logits = transformers.TopKLogitsWarper(top_k)(None, logits)
    if top_p:
        logits = transformers.TopPLogitsWarper(top_p)(None, logits)
    return logits.softmax(-1)


def draw(probabilities: torch.Tensor, generators: list[np.random.Generator]) -> torch.Tensor:
    """Sample each row of (rows, vocabulary) with its own generator. Returns logits that leave only that token."""
    cumulative = probabilities.cpu().double().cumsum(-1)  # float32 sums would lose the rare tokens
    check_finite(cumulative[:, -1])
    points = torch.tensor([[generator.random()] for generator in generators], dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, points * cumulative[:, -1:], right=True).to(probabilities.device)
    return torch.full_like(probabilities, -torch.inf).scatter_(-1, tokens, 0.0)


def check_finite(values: torch.Tensor) -> None:
    if not values.isfinite().all():
        raise cli.UserError("The model's logits are not finite. Try --precision fp32, or an earlier checkpoint.")


def decode(tokenizer: PreTrainedTokenizerBase, prompt: list[int], new: list[int], ends: list[int]) -> str:
    """The new tokens' text up to an end token. Of special tokens, only the markup of reasoning and tool calls shows."""
    return _decode(_decoder(tokenizer), prompt, new, ends)


def _decoder(tokenizer: PreTrainedTokenizerBase) -> Callable[[list[int]], str]:
    if getattr(tokenizer, "chat_template", None):
        return templates.own_template(tokenizer).decode
    return lambda ids: tokenizer.batch_decode([ids], skip_special_tokens=True, clean_up_tokenization_spaces=False)[0]


def _decode(to_text: Callable[[list[int]], str], prompt: list[int], new: list[int], ends: list[int]) -> str:
    new = list(itertools.takewhile(lambda token: token not in ends, new))
    # After the prompt's last tokens, since SentencePiece drops a space from the start of a text.
    lead, whole = to_text(prompt[-4:]), to_text(prompt[-4:] + new)
    return whole[len(lead) :] if whole.startswith(lead) else to_text(new)


def _settled(text: str, stop_strings: Sequence[str]) -> str:
    """The text without what a later token may change: half a character, or the start of a stop string."""
    text = before_stop(text, stop_strings).rstrip("\ufffd")
    held = [n for stop in stop_strings for n in range(len(stop)) if text.endswith(stop[:n])]
    return text[: len(text) - max(held, default=0)]
