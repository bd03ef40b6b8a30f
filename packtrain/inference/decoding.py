"""Text from a causal model: greedy, sampled or by beam search, the same in a batch as alone.

This is the layer over sampling.py that knows the tokenizer: end tokens, stop strings and streaming.
"""

import itertools
import re
from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from packtrain import console
from packtrain.data import images
from packtrain.data.reply_parser import parser_for
from packtrain.inference import sampling
from packtrain.inference.sampling import Reply
from packtrain.model import configs

_LEAD = 4  # tokens before a text that are decoded with it
_WINDOW = 12  # the most tokens that a stream decodes at a time, while its characters are whole
_NO_CHARACTER = "\ufffd"  # what the bytes of half a character decode to
# A byte-level tokenizer spells each byte as a printable character.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def complete(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[list[int]],
    max_new_tokens: int = 256,
    batch_size: int | None = 8,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    num_beams: int = 1,
    seed: int = 0,
    indices: Sequence[int] | None = None,
    stop_token_ids: Sequence[int] = (),
    stop_strings: Sequence[str] = (),
    on_text: Callable[[str], None] | None = None,
    probabilities: Callable[[torch.Tensor], torch.Tensor] | None = None,
    *,
    repetition_penalty: float = 1.0,
    samples: Sequence[int] | None = None,
    on_reply: Callable[[int, str, Reply], object] | None = None,
    attention: str = "auto",
    engine: sampling.Engine | None = None,
) -> list[str]:
    """The text that the model writes after each prompt, up to an end token or a stop string.

    batch_size: with None, the sampler chooses one.
    indices, samples: a prompt's draws depend on `seed` and on its entries in these alone.
        By default they are its place in the list, and 0.
    on_text: gets the text so far as it grows. It is for one prompt, without beams.
    on_reply: gets each prompt's place in the list, its text and its reply, as that ends.
    probabilities: turns logits (rows, vocabulary) into the distribution to draw from, in place of
        temperature, top_k and top_p.
    engine: one that is open on the model, whose keys are to be used and kept. It takes no beams.
    """
    if indices is None:
        indices = range(len(prompts))
    samples = samples or [0] * len(prompts)
    prompts = [list(prompt) or [start_token_id(tokenizer)] for prompt in prompts]
    _check_context(model.config, dict(zip(indices, prompts, strict=True)), max_new_tokens)
    eos_ids = end_ids(model, tokenizer, stop_token_ids)
    detokenizer = Detokenizer(tokenizer, eos_ids)
    stream = TextStream(detokenizer, prompts[0], stop_strings) if on_text else None
    texts = [""] * len(prompts)

    def show_and_check_stop(row: int, ids: list[int]) -> bool:
        has_stopped = detokenizer.ends_at_stop(prompts[row], ids, stop_strings)
        if on_text and stream and not has_stopped:
            texts[row] += stream.read(ids)
            on_text(texts[row])
        return has_stopped

    def finish(row: int, reply: Reply) -> None:
        texts[row] = detokenizer.before_stop(prompts[row], reply.ids, stop_strings)
        if on_reply:
            on_reply(row, texts[row], reply)

    options = sampling.Options(
        ends=eos_ids,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        probabilities=probabilities,
        repetition_penalty=repetition_penalty,
        num_beams=num_beams,
        batch_size=batch_size,
        attention=attention,
        stop=show_and_check_stop if on_text or stop_strings else None,
        on_reply=finish,
    )
    # numpy ignores a seed's trailing zero, so a prompt's first sample is the one it gets alone.
    seeds = [(seed, index, sample) for index, sample in zip(indices, samples, strict=True)]
    replies = sampling.sample(model, prompts, max_new_tokens, seeds, options, engine)

    cut_short = sum(reply.finish_reason == "length" for reply in replies)
    if cut_short and not (on_text or on_reply):
        console.notice(
            f"{cut_short} of {len(prompts)} completions were cut short "
            f"at {max_new_tokens} new tokens."
        )
    return texts


def start_token_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """The token to put first where a text needs one: BOS, or EOS if there is no BOS."""
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


def end_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stop_token_ids: Sequence[int]
) -> list[int]:
    """The tokens that end a reply: the model's, the tokenizer's and the caller's."""
    configured = model.generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    return sorted({*configured, tokenizer.eos_token_id, *stop_token_ids} - {None})


def _check_context(
    config: PreTrainedConfig, prompts: dict[int, list[int]], max_new_tokens: int
) -> None:
    """Refuse a prompt that fills the model's context, and note those that leave it tight.

    `prompts` has each one by its index.
    """
    limit = configs.position_limit(config)
    if not limit:
        return
    for index, prompt in prompts.items():
        if len(prompt) >= limit:
            remedy = (
                "Shorten it, or lower --max_pixels" if images.first_ids(prompt) else "Shorten it"
            )
            raise console.UserError(
                f"Prompt {index + 1} has {len(prompt):,} tokens, "
                f"and the model holds {limit:,} with the reply. {remedy}."
            )
    tight = sum(len(prompt) + max_new_tokens > limit for prompt in prompts.values())
    if tight:
        console.notice(
            f"the model's {limit:,} tokens leave {tight} of the prompts "
            f"fewer than {max_new_tokens} new ones."
        )


# ---------------------------------------------------------------- from tokens to text


def decode(
    tokenizer: PreTrainedTokenizerBase, prompt: list[int], new: list[int], ends: list[int]
) -> str:
    """The text of the `new` tokens after a prompt, up to the first token that is in `ends`.

    Of special tokens, only the markup of reasoning and tool calls shows.
    """
    return Detokenizer(tokenizer, ends).continuation(prompt, new)


class Detokenizer:
    """`decode` for many replies. It looks the chat template up once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, eos_ids: list[int]) -> None:
        self.tokenizer = tokenizer
        self.eos_ids = eos_ids
        has_template = getattr(tokenizer, "chat_template", None)
        self.parser = parser_for(tokenizer) if has_template else None
        self._hidden: dict[int, str] = {}
        self._bytes: dict[int, bytes] = {}

    def continuation(self, prompt: list[int], new: list[int], all_tokens: bool = False) -> str:
        """The text of the new tokens. With `all_tokens`, every special token shows."""
        new = list(itertools.takewhile(lambda token: token not in self.eos_ids, new))
        # SentencePiece drops a space from the start of a text, so the prompt's end goes first.
        last = self.last_tokens(prompt, _LEAD)
        lead = self.text(last, all_tokens)
        whole = self.text(last + new, all_tokens)
        return whole[len(lead) :] if whole.startswith(lead) else self.text(new, all_tokens)

    def ends_at_stop(self, prompt: list[int], new: list[int], stop_strings: Sequence[str]) -> bool:
        """Whether the last token completes a stop string. As in transformers, any token counts."""
        if not stop_strings:
            return False
        # A token has at least one byte, so a stop string lies within so many of them.
        count = _LEAD + max(len(stop.encode()) for stop in stop_strings)
        if len(new) > count + _LEAD:
            text = self.text(self.last_tokens(new, count), all_tokens=True)
        else:
            text = self.continuation(prompt, new, all_tokens=True)
        return any(stop in text for stop in stop_strings)

    def before_stop(self, prompt: list[int], new: list[int], stop_strings: Sequence[str]) -> str:
        """The text of the new tokens, up to the first stop string."""
        if not stop_strings:
            return self.continuation(prompt, new)
        stream = TextStream(self, prompt, stop_strings)
        return stream.read(new) + stream.finish()

    def hidden_spelling(self, token: int) -> str:
        """The spelling of a special token that a reply's text leaves out; "" for any other."""
        if token not in self._hidden:
            is_shown = self.text([token], all_tokens=False)
            self._hidden[token] = "" if is_shown else self.text([token], all_tokens=True)
        return self._hidden[token]

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token stands for within a text. They may be half a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        lead = self.tokenizer.encode("a", add_special_tokens=False)
        text = self.text([*lead, token], all_tokens=True)
        text = text.removeprefix(self.text(lead, all_tokens=True))
        if _NO_CHARACTER not in text:
            return text.encode()
        spelling = self.tokenizer.convert_ids_to_tokens(token)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):  # as SentencePiece spells a byte
            return bytes.fromhex(byte[1])
        if set(spelling) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()

    def last_tokens(self, ids: list[int], count: int) -> list[int]:
        """The last `count` tokens, and up to 3 more if the first is from within a character."""
        ids = [token for token in ids[-count - 3 :] if token < images.FIRST_ID]  # they have no text
        for extra in range(3):
            last = ids[-count - extra :]
            if not self.text(last, all_tokens=True).startswith(_NO_CHARACTER):
                return last
        return ids

    def text(self, ids: list[int], all_tokens: bool) -> str:
        """The text of these tokens alone. With `all_tokens`, every special token shows."""
        if self.parser and not all_tokens:
            return self.parser.decode(ids)
        [text] = self.tokenizer.batch_decode(
            [ids], skip_special_tokens=not all_tokens, clean_up_tokenization_spaces=False
        )
        return text


class TextStream:
    """The text of one reply as it grows, up to an end token or a stop string.

    It holds back what a later token may change: half a character, or the start of a stop string.
    So no text is ever taken back. Each token costs the same, however long the reply is.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        prompt: list[int],
        stop_strings: Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> None:
        self.has_ended = False
        self.is_cut = False  # at a stop string
        self._eos_ids = [] if ignore_eos else detokenizer.eos_ids
        self._detokenizer = detokenizer
        self._stop_strings = stop_strings
        self._count = 0  # of the reply's tokens that have been read
        # The last few tokens, and how many characters of their text have been taken.
        self._window: list[int] = []
        self._taken = 0
        # The characters that may start a stop string, and whether each is to be shown.
        self._held = ""
        self._is_shown: list[bool] = []

        lead = detokenizer.last_tokens(prompt, _LEAD)
        self._start_window([token for token in lead if not detokenizer.hidden_spelling(token)])

    def read(self, ids: list[int]) -> str:
        """Take the reply so far, and return the text that has become final since the last call."""
        pieces = []
        for token in ids[self._count :]:
            if self.has_ended:
                break
            if token in self._eos_ids:
                pieces.append(self.finish())
            elif spelling := self._detokenizer.hidden_spelling(token):
                pieces.append(self._release(spelling, is_shown=False))  # it may be a stop string
            else:
                pieces.append(self._release(self._decode(token), is_shown=True))
            self._count += 1
        return "".join(pieces)

    def finish(self) -> str:
        """Take the reply to have ended, and return the text that was held back."""
        if self.has_ended:
            return ""
        rest = self._release(self._window_text()[self._taken :], is_shown=True)
        if not self.has_ended:
            rest += self._take_held(len(self._held))
        self.has_ended = True
        return rest

    def _decode(self, token: int) -> str:
        """The whole characters that this token adds."""
        self._window.append(token)
        text = self._window_text()
        is_half = text.endswith(_NO_CHARACTER)
        # Bytes that make no character are waited for only so long.
        if is_half and len(self._window) < 3 * _WINDOW:
            return ""
        held_back = 1 if is_half else 0
        piece = text[self._taken : len(text) - held_back]
        self._taken += len(piece)
        if len(self._window) >= _WINDOW:
            self._start_window(self._detokenizer.last_tokens(self._window, _LEAD))
            self._taken -= held_back
        return piece

    def _start_window(self, ids: list[int]) -> None:
        self._window = ids
        self._taken = len(self._window_text())

    def _window_text(self) -> str:
        return self._detokenizer.text(self._window, all_tokens=True)

    def _release(self, text: str, is_shown: bool) -> str:
        """Add text to what is held back, and return as much of that as no stop string can claim."""
        self._held += text
        self._is_shown += [is_shown] * len(text)
        end = len(before_stop(self._held, self._stop_strings))
        if end < len(self._held):
            self.has_ended = self.is_cut = True
            return self._take_held(end)
        for start in range(end):
            if any(stop.startswith(self._held[start:]) for stop in self._stop_strings):
                return self._take_held(start)
        return self._take_held(end)

    def _take_held(self, length: int) -> str:
        text = "".join(itertools.compress(self._held[:length], self._is_shown))
        self._held = self._held[length:]
        del self._is_shown[:length]
        return text


def check_stop_strings(tokenizer: PreTrainedTokenizerBase, stop_strings: Sequence[str]) -> None:
    """Refuse a stop string that `before_stop` could never find in a text from `decode`."""
    for stop in stop_strings:
        ids = tokenizer.encode(stop, add_special_tokens=False)
        special = parser_for(tokenizer).hidden_ids.intersection(ids) - {tokenizer.unk_token_id}
        if special:
            token = tokenizer.convert_ids_to_tokens(min(special))
            raise console.UserError(
                f"--stop_strings: {token} is a special token, which a diffusion model's text "
                "leaves out. Stop at other text."
            )


def before_stop(text: str, stop_strings: Sequence[str]) -> str:
    """The text up to the first stop string in it."""
    starts = [text.index(stop) for stop in stop_strings if stop in text]
    return text[: min(starts, default=len(text))]
