"""What a request to /v1/chat/completions or /v1/completions asks for, checked field by field.

A field is honored, or has no bearing on the answer, or has a value that asks for nothing. Any other
is refused by name.
"""

from dataclasses import dataclass
from typing import cast

from packtrain.data.chat_formats import REASONING, Message
from packtrain.data.records import BadRecord, Json
from packtrain.data.schemas import parse_messages, parse_unopened
from packtrain.inference.sampler.replies import Options
from packtrain.inference.server.openai_fields import Fields, parse_body, shown

# docs/serving.md states these limits.
MAX_N = 128
MAX_REPLIES = 256  # in one request: `n` for each of its prompts
MAX_MESSAGES = 4096
MAX_IMAGES = 32
MAX_TOOLS = 512
MAX_STOPS = 16
MAX_STOP_LENGTH = 256  # characters
MAX_TOP_LOGPROBS = 20
MAX_CHAT_VALUES = 100_000  # JSON values in a body
MAX_COMPLETION_VALUES = 1_000_000  # more, since each id of a prompt is one
_MAX_COUNT = 2**31 - 1

# These are for OpenAI's own accounts and caches. `prediction` only makes an answer come sooner.
_METADATA = ["user", "metadata", "safety_identifier", "service_tier", "prediction"]
_METADATA += ["prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"]
# The values with which each of these fields asks for nothing. Some are vLLM's.
_NEUTRAL: dict[str, list[Json]] = {
    "min_p": [0],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "response_format": [{"type": "text"}],
}
_NEUTRAL_IN_CHAT: dict[str, list[Json]] = _NEUTRAL | {
    "store": [False],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "functions": [[]],
    "function_call": ["none"],
}
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(kw_only=True)
class Request:
    """What both routes are asked."""

    model: str | None
    n: int
    max_tokens: int | None
    seed: int | None  # never negative
    stop: list[str]
    ignore_eos: bool
    options: Options  # without end tokens or a test for stop strings, which need the tokenizer
    stream: bool
    include_usage: bool
    size: int  # of its body, in bytes

    @property
    def reply_count(self) -> int:
        return self.n


@dataclass(kw_only=True)
class ChatRequest(Request):
    """A conversation that is to get its next reply."""

    messages: list[Message]  # in the form that chat templates read, with blank places for images
    image_urls: dict[str, str]  # the data URL for each of those places, by its path in the body
    tools: list[Message]
    parallel_tool_calls: bool
    template_kwargs: dict[str, Json]


@dataclass(kw_only=True)
class CompletionRequest(Request):
    """Texts or token ids that are to be continued."""

    prompts: list[str | list[int]]
    echo: bool

    @property
    def reply_count(self) -> int:
        return self.n * len(self.prompts)


def read_chat(body: bytes) -> ChatRequest:
    fields = parse_body(body, MAX_CHAT_VALUES)
    common = _read_common(fields, len(body))
    limit = fields.integer("max_completion_tokens", 0, _MAX_COUNT)
    if limit is not None:
        if common.max_tokens not in (None, limit):
            raise fields.error("max_tokens", "differs from max_completion_tokens. Give one of them")
        common.max_tokens = limit
    top_count = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
    if fields.optional("logprobs", bool):
        common.options.top_log_probs = top_count or 0
    elif top_count:
        raise fields.error("top_logprobs", "needs logprobs to be true")

    template_kwargs = fields.optional("chat_template_kwargs", dict) or {}
    if effort := fields.optional("reasoning_effort", str):  # such a template has this variable
        template_kwargs["reasoning_effort"] = effort
    image_urls: dict[str, str] = {}
    request = ChatRequest(
        **vars(common),
        messages=_read_messages(fields, image_urls),
        image_urls=image_urls,
        tools=_read_tools(fields),
        parallel_tool_calls=fields.optional("parallel_tool_calls", bool) is not False,
        template_kwargs=template_kwargs,
    )
    fields.refuse_the_rest(_NEUTRAL_IN_CHAT)
    return request


def read_completion(body: bytes) -> CompletionRequest:
    fields = parse_body(body, MAX_COMPLETION_VALUES)
    common = _read_common(fields, len(body))
    if common.max_tokens is None:
        common.max_tokens = 16  # OpenAI's default for this route
    echo = bool(fields.optional("echo", bool))
    top_count = fields.integer("logprobs", 0, MAX_TOP_LOGPROBS)
    common.options.top_log_probs = top_count
    common.options.score_prompt = echo and top_count is not None
    request = CompletionRequest(**vars(common), prompts=_read_prompts(fields), echo=echo)
    if request.reply_count > MAX_REPLIES:
        problem = f"and n ask for {request.reply_count:,} replies, and the limit is {MAX_REPLIES}"
        raise fields.error("prompt", problem)
    fields.refuse_the_rest(_NEUTRAL | {"best_of": [request.n], "suffix": [""]})
    return request


# ---------------------------------------------------------------- sampling


def _read_common(fields: Fields, size: int) -> Request:
    fields.skip(*_METADATA)
    seed = fields.integer("seed", -(2**63), 2**64 - 1)
    stream_options = fields.inside("stream_options")
    include_usage = bool(stream_options.optional("include_usage", bool))
    stream_options.refuse_the_rest({"include_obfuscation": [False]})
    return Request(
        model=fields.optional("model", str),
        n=fields.integer("n", 1, MAX_N) or 1,
        max_tokens=fields.integer("max_tokens", 0, _MAX_COUNT),
        seed=None if seed is None else seed % 2**64,
        stop=_read_stop(fields),
        ignore_eos=bool(fields.optional("ignore_eos", bool)),
        options=_read_options(fields),
        stream=bool(fields.optional("stream", bool)),
        include_usage=include_usage,
        size=size,
    )


def _read_options(fields: Fields) -> Options:
    top_k = fields.integer("top_k", -1, _MAX_COUNT) or 0  # in vLLM, -1 and 0 keep all tokens
    top_p = fields.number("top_p", 0, 1, default=1.0)
    if top_p == 0:  # only the likeliest token is left
        top_k = 1
    return Options(
        temperature=fields.number("temperature", 0, 2, default=1.0),
        top_k=top_k if top_k > 0 else None,
        top_p=top_p if 0 < top_p < 1 else None,
        repetition_penalty=fields.number("repetition_penalty", 0.01, 100, default=1.0),
        presence_penalty=fields.number("presence_penalty", -2, 2, default=0.0),
        frequency_penalty=fields.number("frequency_penalty", -2, 2, default=0.0),
        logit_bias=_read_logit_bias(fields),
    )


def _read_logit_bias(fields: Fields) -> dict[int, float]:
    given = fields.optional("logit_bias", dict) or {}
    biases = Fields(given, "logit_bias")
    for key in given:
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise fields.error("logit_bias", f"must have token ids as its keys, not {shown(key)}")
    return {int(key): biases.number(key, -100, 100, default=0.0) for key in given}


def _read_stop(fields: Fields) -> list[str]:
    value = fields.get("stop")
    if value is None:
        return []
    stops = value if isinstance(value, list) else [value]
    if len(stops) > MAX_STOPS:
        raise fields.error("stop", f"has {len(stops):,} strings, and the limit is {MAX_STOPS}")
    for stop in stops:
        if not (isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH):
            problem = f"takes strings of 1 to {MAX_STOP_LENGTH} characters, not {shown(stop)}"
            raise fields.error("stop", problem)
    return list(map(str, stops))


# ---------------------------------------------------------------- prompts, messages and tools


def _read_prompts(fields: Fields) -> list[str | list[int]]:
    value = fields.get("prompt")
    prompts = [value]
    if isinstance(value, list) and value and type(value[0]) is not int:
        prompts = value
    for prompt in prompts:
        is_ids = isinstance(prompt, list) and set(map(type, prompt)) == {int}
        if not (is_ids or isinstance(prompt, str)):
            problem = f"must be a string, token ids, or a list of either, not {shown(prompt)}"
            raise fields.error("prompt", problem)
    return cast(list[str | list[int]], prompts)


def _read_messages(fields: Fields, image_urls: dict[str, str]) -> list[Message]:
    """The messages. Their images go into `image_urls`, and are not decoded yet."""
    listed = fields.each("messages", MAX_MESSAGES)
    messages = [_read_message(message, image_urls) for message in listed]
    if not messages:
        raise fields.error("messages", "must list at least one message")
    if len(image_urls) > MAX_IMAGES:
        raise fields.error(
            "messages", f"has {len(image_urls):,} images, and the limit is {MAX_IMAGES}"
        )
    try:
        # These parse calls' arguments, and name tools' results.
        return parse_unopened(messages) if image_urls else parse_messages(messages)
    except BadRecord as bad:
        raise fields.error("messages", f"can't be read: {bad}") from None


def _read_message(fields: Fields, image_urls: dict[str, str]) -> Message:
    role = fields.required("role", str)
    if role not in _ROLES:
        raise fields.error("role", f"must be one of {', '.join(_ROLES)}, not {shown(role)}")
    message: Message = {"role": role, "name": fields.optional("name", str)}
    message["content"] = _read_content(fields, image_urls, may_be_absent=role == "assistant")
    if role == "tool":
        message["tool_call_id"] = fields.optional("tool_call_id", str)
    if role == "assistant":
        thoughts = [fields.optional(key, str) for key in REASONING]
        message["reasoning_content"] = next(filter(None, thoughts), None)
        message["tool_calls"] = list(map(_read_call, fields.each("tool_calls", MAX_TOOLS)))
    # Clients send a reply back with what they have added to it.
    fields.skip("id", "annotations", "parsed", "provider_specific_fields", "cache_control")
    fields.refuse_the_rest({"refusal": [""], "tool_calls": [[]], "type": ["message", "text"]})
    return {key: value for key, value in message.items() if value or key == "content"}


def _read_content(
    message: Fields, image_urls: dict[str, str], may_be_absent: bool
) -> str | list[Message]:
    content = message.get("content")
    if content is None and may_be_absent:
        return ""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise message.error("content", f"must be a string or a list of parts, not {shown(content)}")
    parts: list[Message] = []
    for index, item in enumerate(content):
        part = Fields(item, f"{message.path_of('content')}[{index}]")
        kind = part.required("type", str)
        if kind == "text":
            parts.append({"type": "text", "text": part.required("text", str)})
        elif kind == "image_url":
            image_urls[part.path_of("image_url")] = _read_image_url(part.inside("image_url"))
            parts.append({"type": "image"})
        else:
            problem = f"is {shown(kind)}, and this server reads only text and image_url"
            raise part.error("type", problem)
        part.skip("cache_control", "prompt_cache_breakpoint", "annotations", "id")
        part.refuse_the_rest()
    if any(part["type"] == "image" for part in parts):
        return parts
    return "".join(part["text"] for part in parts)


def _read_image_url(image: Fields) -> str:
    url = image.required("url", str)
    if url[:5].lower() != "data:":
        problem = "must be data:image/png;base64,... or the like. This server opens no URL or file"
        raise image.error("url", problem)
    image.refuse_the_rest({"detail": ["auto", "high"]})  # the server's --max_pixels is the size
    return url


def _read_call(call: Fields) -> Message:
    call_id = call.optional("id", str)
    function = call.inside("function")
    call.skip("index")
    call.refuse_the_rest({"type": ["function"]})
    read = {"name": function.required("name", str), "arguments": function.get("arguments")}
    function.skip("parsed_arguments")
    function.refuse_the_rest()
    return {"id": call_id, "type": "function", "function": read}


def _read_tools(fields: Fields) -> list[Message]:
    """The tools that the model may call. With tool_choice "none", it is told of none."""
    tools = list(map(_read_tool, fields.each("tools", MAX_TOOLS)))
    choice = fields.get("tool_choice")
    if choice not in (None, "auto", "none"):
        problem = f'can\'t be {shown(choice)}. No call can be forced here: give "auto" or "none"'
        raise fields.error("tool_choice", problem, "unsupported_value")
    return [] if choice == "none" else tools


def _read_tool(tool: Fields) -> Message:
    written = tool.optional("function", dict)
    tool.skip("cache_control")
    if written is None:
        raise tool.error("function", "is missing. This server has no other kind of tool")
    tool.refuse_the_rest({"type": ["function"]})
    function = Fields(written, tool.path_of("function"))
    function.required("name", str)
    function.optional("description", str)
    function.optional("parameters", dict)
    # The template is given all of it, in the client's order.
    return {"type": "function", "function": written}
