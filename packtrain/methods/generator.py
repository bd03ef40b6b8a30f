"""generate.py's model: one interface to causal, masked and simplex models."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor
from transformers import PreTrainedModel

from packtrain import console, distributed, patches
from packtrain.console import UserError
from packtrain.data import image_files, image_records
from packtrain.data.chat_formats import Message
from packtrain.data.prompts import (
    Prompt,
    prompt_tokenizer,
    read_tools,
    render_prompt,
    stop_token_ids,
)
from packtrain.data.records import BadRecord
from packtrain.data.template_jinja import Tools
from packtrain.flags.generation import DecodingArguments
from packtrain.inference import decoding, sampling
from packtrain.inference.generating import terminal
from packtrain.inference.generating.completions_file import Record
from packtrain.inference.generating.tasks import OnDone, Task, note_cut_short, tasks_for
from packtrain.inference.sampler.engine import Engine
from packtrain.methods import masked_sampler, simplex_sampler
from packtrain.model import configs, families, kinds, loading, products, tokenization

# A causal model's --max_new_tokens: for a file, and for an answer that someone is watching.
_MAX_NEW_TOKENS = 256
MAX_STREAMED_TOKENS = 2048

# Turns logits (rows, vocabulary) into the distributions that the next tokens are drawn from.
Probabilities = Callable[[Tensor], Tensor]


class Generator:
    """Writes completions with a model of any kind, which is loaded once, at the first call.

    `probabilities` is how it samples. Greedy decoding and simplex models don't call it.
    `image_names` are those of --image, which every prompt is shown with.
    """

    def __init__(
        self, args: DecodingArguments, probabilities: Probabilities, image_names: Sequence[str] = ()
    ) -> None:
        self.args = args
        self.probabilities = probabilities if args.temperature else None
        self.tokenizer = prompt_tokenizer(args, tokenization.load_tokenizer(args.source))
        self.tools: Tools = [] if args.tools is None else read_tools(args.tools)
        self.config = configs.load_config(args.source)
        self.kind = families.kind(self.config)
        args.check_suit(self.kind)
        self._reader = image_records.Reader(args, self.tokenizer)
        self.image_files = [self._open_image(name) for name in image_names]
        if self.kind != "causal":
            decoding.check_stop_strings(self.tokenizer, args.stop_strings)
        # The numbers of diffusion steps to write each completion with; None where there is none.
        self.step_counts: list[int | None] = [None]
        if self.kind != "causal" and args.confidence_threshold is None:
            self.step_counts = list(dict.fromkeys(args.num_inference_diffusion_steps))
        self._complete: Callable[..., list[str]] | None = None
        self._engine: Engine | None = None

    def _open_image(self, name: str) -> image_files.ImageFile:
        if not self._reader.available:
            raise UserError(f"--image is not for {self.args.model}, which reads only text.")
        try:
            return self._reader.open(name)
        except BadRecord as bad:
            raise UserError(f"--image: {bad}.") from None

    def __call__(self, prompts: Sequence[str | list[Message]]) -> list[str]:
        """The completions of texts or conversations, in order. A prompt's are side by side."""
        if isinstance(prompts, str) or len(self.step_counts) > 1:
            raise UserError(
                "A Generator takes a list of prompts, "
                "and one value of --num_inference_diffusion_steps."
            )
        rendered = [self.render(prompt) for prompt in prompts]
        tasks = tasks_for(rendered, self.args.num_return_sequences)
        reasons: list[str] = []

        def on_done(
            row: int, text: str, reply: sampling.Reply, played: Record | None = None
        ) -> None:
            reasons.append(reply.finish_reason)

        texts = self.write(tasks, self.step_counts[0], on_done)
        note_cut_short(reasons)
        return texts

    def load(self) -> Callable[..., list[str]]:
        """Load the model, unless that is done. Returns its `complete` function."""
        if self._complete is None:
            self._complete = self._bound_complete()
        return self._complete

    @functools.cached_property
    def model(self) -> PreTrainedModel:
        """The causal or masked model."""
        args = self.args
        if self.kind == "causal":
            kinds.check_causal(args.source, self.config)
        device = distributed.pick_device()
        dtype = distributed.pick_dtype(args.precision, device)
        model = loading.load_for_inference(args.source, device, dtype)
        sampling.keep_image_features(model)
        if self.kind == "causal" and not args.changed("temperature", "num_beams"):
            _note_unused_defaults(model)
        return model

    def _bound_complete(self) -> Callable[..., list[str]]:
        """The `complete` function of the model's kind, bound to the model."""
        args, tokenizer = self.args, self.tokenizer
        if self.kind == "simplex":
            device = distributed.pick_device(float64=True)
            dtype = distributed.pick_dtype(args.precision, device)
            return functools.partial(
                simplex_sampler.complete,
                simplex_sampler.load_sampler(args, tokenizer, device, dtype),
                temperature=args.temperature or 0.0,
                top_p=args.top_p,
            )

        model = self.model
        if self.kind == "masked":
            eos_ids = stop_token_ids(args, tokenizer)
            return masked_sampler.MaskedSampler(
                model, tokenizer, eos_ids, args, args.gap_marker, self.probabilities
            ).complete
        return functools.partial(
            decoding.complete,
            model,
            tokenizer,
            stop_token_ids=self.options().ends,  # an open engine hides the model's own
            probabilities=self.probabilities,
        )

    def options(self) -> sampling.Options:
        """How a causal model's replies are drawn, for those who use its engine themselves."""
        eos_ids = stop_token_ids(self.args, self.tokenizer)
        return sampling.Options(
            ends=decoding.end_ids(self.model, self.tokenizer, eos_ids),
            probabilities=self.probabilities,
            repetition_penalty=self.args.repetition_penalty,
        )

    def open_engine(
        self, max_length: int | None = None, max_requests: int = 1
    ) -> contextlib.AbstractContextManager[Engine]:
        """A causal model's engine, for so many requests at a time and of at most that length."""
        return sampling.open_engine(
            self.model, self.args.batch_size, max_length=max_length, max_requests=max_requests
        )

    @contextlib.contextmanager
    def keeping_keys(self) -> Iterator[None]:
        """Write on one engine, so that a prompt computes only what no earlier call has."""
        # Where positions change their scale with the length, each call must choose its own engine.
        context = configs.position_limit(self.config) or 0
        is_scaled = patches.inexact_settings(self.config, context)
        if self.kind != "causal" or self.args.num_beams > 1 or is_scaled:
            yield
            return
        with self.open_engine() as self._engine:
            try:
                yield
            finally:
                self._engine = None

    def render(self, prompt: str | list[Message], with_images: bool = True) -> Prompt:
        """Tokenize a text or a conversation, with the system message, the tools and --image."""
        files = self.image_files if with_images else []
        return render_prompt(
            self.args, self.tokenizer, prompt, self.tools, images=files, reader=self._reader
        )

    def write(
        self,
        tasks: list[Task],
        steps: int | None,
        on_done: OnDone,
        show: terminal.Show | None = None,
    ) -> list[str]:
        """Complete the tasks. `on_done` gets each one as it ends, and `show` the text so far."""
        if self.kind == "causal":
            return self._write_causal(tasks, on_done, show)
        if any(task.prompt.images for task in tasks):
            raise UserError(f"{self.args.model} is a diffusion model, which reads only text.")
        return self._write_diffusion(tasks, steps, on_done, live=bool(show) and sys.stdout.isatty())

    def _write_causal(
        self, tasks: list[Task], on_done: OnDone, show: terminal.Show | None
    ) -> list[str]:
        args = self.args
        complete = self.load()
        return complete(
            [task.prompt.input_ids for task in tasks],
            max_new_tokens=args.max_new_tokens or self._default_length(tasks, bool(show)),
            batch_size=args.batch_size,
            repetition_penalty=args.repetition_penalty,
            num_beams=args.num_beams,
            seed=args.seed,
            indices=[task.prompt_index for task in tasks],
            samples=[task.sample for task in tasks],
            stop_strings=args.stop_strings,
            on_text=show if args.num_beams == 1 else None,
            on_reply=on_done,
            engine=self._engine,
        )

    def _default_length(self, tasks: list[Task], is_streamed: bool) -> int:
        if not is_streamed:
            return _MAX_NEW_TOKENS
        context = configs.position_limit(self.config)
        if not context:
            return MAX_STREAMED_TOKENS
        room = context - len(tasks[0].prompt.input_ids)
        return max(min(MAX_STREAMED_TOKENS, room), 1)  # a prompt that leaves none is refused

    def _write_diffusion(
        self, tasks: list[Task], steps: int | None, on_done: OnDone, live: bool
    ) -> list[str]:
        args = self.args
        # The longest go first, so that a prompt that doesn't fit shows at once.
        order = sorted(range(len(tasks)), key=lambda row: -len(tasks[row].prompt.input_ids))
        seeds = [(args.seed << 32) + (task.sample << 24) + task.prompt_index for task in tasks]
        texts = [""] * len(tasks)

        def on_reply(place: int, text: str, reply: sampling.Reply) -> None:
            row = order[place]
            texts[row] = decoding.before_stop(text, args.stop_strings)
            if texts[row] != text:  # it ends at the stop string, whatever followed
                ids = self.tokenizer.encode(texts[row], add_special_tokens=False)
                reply = sampling.Reply(ids, [], "stop")
            on_done(row, texts[row], reply)

        complete = self.load()
        with products.at_full_rate(distributed.pick_device()):
            complete(
                [tasks[row].prompt for row in order],
                steps or 1,  # there is no number with --confidence_threshold
                seeds=[seeds[row] for row in order],
                max_new_tokens=args.max_new_tokens,
                batch_size=args.batch_size or 8,
                watch=terminal.draw_draft if live else None,
                on_reply=on_reply,
            )
        return texts

    def stream(
        self, tasks: list[Task], steps: int | None, on_done: OnDone | None = None
    ) -> list[str]:
        """Like `write`, but one task at a time, and printing its text as it comes."""
        if len(self.step_counts) > 1:
            print(f"[diffusion steps: {steps}]")
        texts = []
        for row, task in enumerate(tasks):
            text, reply = self._stream_one(task, steps)
            note_cut_short([reply.finish_reason])
            if on_done:
                on_done(row, text, reply)
            texts.append(text)
        return texts

    def _stream_one(self, task: Task, steps: int | None) -> tuple[str, sampling.Reply]:
        replies = []

        def on_done(
            row: int, text: str, reply: sampling.Reply, played: Record | None = None
        ) -> None:
            replies.append(reply)

        text = terminal.stream(lambda show: self.write([task], steps, on_done, show)[0])
        return text, replies[0]


def _note_unused_defaults(model: PreTrainedModel) -> None:
    """Say so if generation_config.json asks for something other than greedy decoding."""
    defaults = model.generation_config.to_diff_dict()
    keys = ["temperature", "top_p", "top_k", "num_beams"]
    keys += ["repetition_penalty", "no_repeat_ngram_size"]
    unused = ", ".join(f"{key}={defaults[key]}" for key in keys if key in defaults)
    if unused:
        console.notice(
            "Decoding is greedy unless --temperature is given. "
            f"The model's own defaults are unused: {unused}."
        )
