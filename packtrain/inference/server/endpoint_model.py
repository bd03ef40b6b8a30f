"""serve.py's backend: it renders a request's prompts as generate.py does, and asks the engine."""

import asyncio
import dataclasses
import datetime
import functools
import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from packtrain.console import UserError
from packtrain.data import image_records
from packtrain.data.begun_replies import is_begun
from packtrain.data.image_files import ImageFile
from packtrain.data.items import Chat
from packtrain.data.prompt_rendering import Prompt, PromptRenderer
from packtrain.data.records import BadRecord, Json
from packtrain.data.span_encoder import Tokenizer
from packtrain.data.templates import Template, joining_template, template_of
from packtrain.flags.data import RecordArguments
from packtrain.inference import sampling
from packtrain.inference.decoding import Detokenizer
from packtrain.inference.playing.tool_running import is_far_too_long
from packtrain.inference.server.openai_answers import Choice, Watch
from packtrain.inference.server.openai_fields import ApiError, context_error
from packtrain.inference.server.openai_requests import ChatRequest, CompletionRequest, Request
from packtrain.model import vision

# docs/serving.md states these limits.
MAX_TEMPLATE_KWARGS = 4096  # characters, as JSON
MAX_PROMPT_SCORES = 2_000_000  # log-probabilities of the prompts of one request
MAX_PIXELS = 100_000_000  # of all the images of one request, as they are sent
UNSTATED_CONTEXT = 2048  # tokens, by default, for a model whose config states no limit
_LONGEST_TOKEN = 1024  # characters; no tokenizer comes near it
_LARGE = 32 << 10  # bytes of a body

_T = TypeVar("_T")


class ServedModel:
    """Answers requests with an open engine.

    `args` say how chats are rendered. `seed` decides the draws of requests that bring none, and
    with None they are fresh.
    """

    def __init__(
        self,
        engine: sampling.Engine,
        detokenizer: Detokenizer,
        args: RecordArguments,
        max_length: int | None = None,
        seed: int | None = None,
    ) -> None:
        if max_length and max_length > engine.max_length:
            raise UserError(
                f"--max_model_len {max_length} is more than the {engine.max_length:,} tokens that "
                "the model and the memory hold. Lower it."
            )
        default = engine.max_length
        if not engine.position_limit:  # or one request could take all the memory, or never end
            default = min(default, UNSTATED_CONTEXT)
        self.max_length = max_length or default  # of a prompt with its reply
        self._engine = engine
        self._detokenizer = detokenizer
        self._args = args
        self._images = image_records.Reader(args, detokenizer.tokenizer)
        if args.max_pixels:  # so that a size which the model can't have is refused at the start
            self._images.processor.fit_config(engine.model.config)
        self._seeds = np.random.default_rng(seed)
        self._for_small = ThreadPoolExecutor(1)
        self._for_large = ThreadPoolExecutor(1)
        self._renderer_for = functools.lru_cache(8)(self._make_renderer)
        self._renderer({})  # so that the first request doesn't wait for the template's probes

    async def chat(self, request: ChatRequest, watch: Watch | None) -> list[Choice]:
        # The prompt holds its images, for which its ids stand, until the replies have ended.
        prompt = await self._on_a_thread(request, lambda: self._chat_prompt(request))
        return await self._sample(request, [prompt.input_ids], watch)

    async def complete(self, request: CompletionRequest, watch: Watch | None) -> list[Choice]:
        prompts = await self._on_a_thread(request, lambda: self._plain_prompts(request))
        return await self._sample(request, prompts, watch)

    # ------------------------------------------------------------ prompts

    async def _on_a_thread(self, request: Request, render: Callable[[], _T]) -> _T:
        """Render without holding up any stream. Large requests wait only for one another."""
        has_images = isinstance(request, ChatRequest) and request.image_urls
        executor = self._for_large if request.size > _LARGE or has_images else self._for_small
        return await asyncio.get_running_loop().run_in_executor(executor, render)

    def _chat_prompt(self, request: ChatRequest) -> Prompt:
        renderer = self._renderer(request.template_kwargs)
        _check_tools(request, renderer)
        prompt = renderer.ask(request, self._image_files(request))
        self._check_length(prompt.input_ids, request, "messages")
        return prompt

    def _image_files(self, request: ChatRequest) -> list[ImageFile]:
        """The request's images. Each is decoded once here, which shows that it is whole."""
        files: list[ImageFile] = []
        for path, url in request.image_urls.items():
            if not self._takes_images:
                raise ApiError(f"{path} can't be used: this model reads only text.", param=path)
            try:
                files.append(ImageFile.from_base64(url))
            except BadRecord as bad:
                raise ApiError(f"{path} can't be used: {bad}.", param=path) from None
            if sum(math.prod(file.size) for file in files) > MAX_PIXELS:
                message = f"The images have over {MAX_PIXELS:,} pixels together. Scale them down."
                raise ApiError(message, param=path)
        return files

    @functools.cached_property
    def _takes_images(self) -> bool:
        try:
            vision.check_takes_images(self._engine.model.config)
        except UserError:
            return False
        return self._images.available

    def _plain_prompts(self, request: CompletionRequest) -> list[list[int]]:
        """A text is tokenized as it stands, so here a control token's spelling is that token."""
        renderer = self._renderer({})
        prompts = []
        score_count = 0
        for given in request.prompts:
            prompt = renderer.as_it_stands(given) if isinstance(given, str) else given
            self._check_ids(prompt, "prompt")
            self._check_length(prompt, request, "prompt")
            prompts.append(prompt)
            if request.options.score_prompt:
                score_count += request.n * len(prompt) * (1 + (request.options.top_log_probs or 0))
            if score_count > MAX_PROMPT_SCORES:
                limit = f"{MAX_PROMPT_SCORES:,} log-probabilities"
                raise ApiError(f"echo asks for over {limit}. Send fewer prompts.", param="echo")
        return prompts

    def _check_ids(self, ids: list[int], field: str) -> None:
        size = self._engine.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise ApiError(f"{field} must have token ids from 0 to {size - 1}.", param=field)

    def _check_length(self, prompt: list[int], request: Request, field: str) -> None:
        least_reply = 0 if request.max_tokens == 0 else 1
        if len(prompt) + least_reply > self.max_length:
            raise _too_long(f"{len(prompt):,}", self.max_length, field)

    def _renderer(self, given: dict[str, Json]) -> "_Renderer":
        """The renderer for today, with a request's variables over those of the flag."""
        today = datetime.date.today().isoformat()
        usual = self._renderer_for(self._args.chat_template_kwargs, today)
        if not given:
            return usual
        field = (
            "reasoning_effort" if list(given) == ["reasoning_effort"] else "chat_template_kwargs"
        )
        if problem := _why_not_variables(given, usual.template):
            raise ApiError(f"{field} {problem}.", param=field)
        try:
            # This checks them as the flag's are checked.
            flags = RecordArguments(
                chat_template_kwargs=json.dumps(usual.template.variables | given)
            )
            renderer = self._renderer_for(flags.chat_template_kwargs, today)
        except UserError as error:
            raise ApiError(
                str(error).replace("--chat_template_kwargs", field), param=field
            ) from None
        if fault := renderer.template.traits.fault:
            raise ApiError(f"{field} can't be used: {fault}.", param=field)
        return renderer

    def _make_renderer(self, kwargs: str | None, date: str) -> "_Renderer":
        args = self._args.with_values(chat_template_kwargs=kwargs)
        renderer = _Renderer(args, self._detokenizer.tokenizer, date, self.max_length)
        renderer.images = self._images  # so that the processor is loaded once
        return renderer

    # ------------------------------------------------------------ replies

    async def _sample(
        self,
        request: Request,
        prompts: list[list[int]],
        watch: Watch | None,
    ) -> list[Choice]:
        self._check_ids(list(request.options.logit_bias), "logit_bias")
        seed = int(self._seeds.integers(2**63)) if request.seed is None else request.seed
        replies = []
        for index in range(request.reply_count):
            place, sample = divmod(index, request.n)
            # generate.py seeds its draws in the same way.
            asked = self._engine_request(request, prompts[place], (seed, place, sample))
            if watch:
                asked.on_tokens = functools.partial(_tell, watch, index, asked.prompt)
            replies.append(asyncio.ensure_future(self._engine.reply(asked)))
        try:
            finished = await asyncio.gather(*replies)
        finally:  # if one has failed, the others are of no use
            for reply in replies:
                reply.cancel()
        return [Choice(prompts[i // request.n], reply) for i, reply in enumerate(finished)]

    def _engine_request(
        self, request: Request, prompt: list[int], seed: tuple[int, ...]
    ) -> sampling.Request:
        def ends_at_stop(_: int, ids: list[int]) -> bool:
            return self._detokenizer.ends_at_stop(prompt, ids, request.stop)

        options = dataclasses.replace(
            request.options,
            ends=() if request.ignore_eos else self._detokenizer.eos_ids,
            stop=ends_at_stop if request.stop else None,
        )
        budget = self.max_length - len(prompt)
        if request.max_tokens is not None:
            budget = min(budget, request.max_tokens)
        return sampling.Request(prompt, budget, seed, options)


def _tell(watch: Watch, index: int, prompt: list[int], reply: sampling.Reply) -> None:
    watch(index, Choice(prompt, reply))


def _check_tools(request: ChatRequest, renderer: PromptRenderer) -> None:
    if request.tools and not renderer.parser.reads_calls:
        message = "tools can't be used: this chat template's calls can't be read back."
        raise ApiError(message, param="tools")
    for index, tool in enumerate(request.tools):
        if tool["function"].get("strict"):
            field = f"tools[{index}].function.strict"
            message = f"{field} can't be true: nothing here holds arguments to their schema."
            raise ApiError(message, param=field, code="unsupported_value")


def _why_not_variables(variables: dict[str, Json], template: Template) -> str | None:
    """Why a request can't give these to the template, which escapes only messages and tools."""
    as_json = json.dumps(variables, ensure_ascii=False)
    if len(as_json) > MAX_TEMPLATE_KWARGS:
        return f"is over the limit of {MAX_TEMPLATE_KWARGS:,} characters"
    if token := template.spelled.search(as_json):
        return f"can't hold the control token {token[0]}"
    if fixed := variables.keys() & {*template.renderer.variables, "strftime_now"}:
        return f"can't set {min(fixed)}, which the server decides"
    return None


def _too_long(count: str, limit: int, field: str) -> ApiError:
    message = f"This model's maximum context length is {limit:,} tokens, with the reply."
    return context_error(f"{message} The prompt has {count}. Shorten it.", field)


class _Renderer(PromptRenderer):
    """Renders what strangers send: control tokens stay text, and no huge text is tokenized."""

    def __init__(
        self, args: RecordArguments, tokenizer: Tokenizer, date: str, max_length: int
    ) -> None:
        super().__init__(args, tokenizer, date)
        self._max_length = max_length
        # Even if the model was trained with --split_special_tokens false.
        self.args = self.args.with_values(split_special_tokens=True)
        self.template = template_of(self.args, self.template.encoder, date)
        self.joined = joining_template(self.args, self.template.encoder)

    def ask(self, request: ChatRequest, files: list[ImageFile]) -> Prompt:
        """The prompt for a conversation. A model of plain text continues a lone message."""
        messages = []
        for message in request.messages:
            if message["role"] == "user":
                content = self.args.source_prefix + message["content"]
                limit = self.args.max_source_length
                if limit and "images" not in message:  # cutting it there tokenizes it
                    content = content[: limit * _LONGEST_TOKEN]
                message = message | {"content": content}
            messages.append(message)
        if not self.args.max_source_length:  # no template drops these, so spare it the work
            asked = [message["content"] for message in messages if message["role"] == "user"]
            self._check_length("".join(asked), "messages")
        is_lone = len(messages) == 1 and messages[0]["role"] == "user" and not request.tools
        joined = is_lone and self.continuation and not self.args.system_prompt
        chat = Chat(messages, request.tools, begun=is_begun(messages))
        if files:  # such a chat does not pass through `encode`
            self._check_length(str([messages, request.tools]), "messages")
            image_records.attach(chat, files, self.images, where="")
        return self.render(chat, joined, set())

    def as_it_stands(self, text: str) -> list[int]:
        """The ids of a text to continue, after BOS if the tokenizer adds that."""
        self._check_length(text, "prompt")
        return super().encode(text, self.joined)

    def encode(self, text: str, template: Template) -> list[int]:
        self._check_length(text, "messages")
        return super().encode(text, template)

    def _check_length(self, text: str, field: str) -> None:
        if is_far_too_long(text, self._max_length, self.tokenizer):
            raise _too_long("far more", self._max_length, field)
