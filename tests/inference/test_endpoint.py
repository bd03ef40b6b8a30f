"""The endpoint's protocol and guards, on an engine that writes what it is told to."""

import contextlib
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import serving
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from real_templates import TEMPLATES, TOOLS, tokenizer_for

from packtrain.console import UserError
from packtrain.inference.server import endpoint, endpoint_model, openai_requests
from packtrain.inference.server.openai_fields import ApiError

HI = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"
JSON = {"Content-Type": "application/json"}


def call_of(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


@pytest.fixture(scope="module")
def qwen():
    if not TEMPLATES:
        pytest.skip("needs trl's templates")
    with serving.scripted(tokenizer=tokenizer_for(TEMPLATES["qwen3"].read_text())) as running:
        yield running


@pytest.fixture
def server():
    with serving.scripted("--max_queue", 4) as running:
        yield running


def last_prompt(server):
    return server.engine.tokenizer.decode(server.engine.requests[-1].prompt)


def post(server, body, headers=JSON, path=CHAT, method="POST"):
    """The status, the JSON and the headers of the answer to a raw request."""
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    ) as connection:
        connection.request(method, path, json.dumps(body) if type(body) is dict else body, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read()), response.headers


@contextlib.contextmanager
def connected(server, body, length=None):
    """A client that has sent a request, and reads nothing."""
    data = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
        yield connection


# ---------------------------------------------------------------- tools and reasoning


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_and_its_second_turn(qwen, stream):
    def ask(messages):
        if not stream:
            return qwen.chat(messages, tools=TOOLS).choices[0]
        completions = qwen.client.chat.completions
        with completions.stream(model="tiny", messages=messages, tools=TOOLS) as events:
            return events.get_final_completion().choices[0]

    written = f"<think>\nLook.\n</think>\n\nWait é.\n{call_of('Köln')}\n{call_of('Rome')}"
    qwen.engine.text = written
    first = ask(HI)
    opening = last_prompt(qwen)
    assert opening == qwen.engine.tokenizer.apply_chat_template(
        HI, tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    message = first.message
    assert (message.reasoning_content, message.content) == ("Look.", "Wait é.")
    arguments = [json.loads(call.function.arguments) for call in message.tool_calls]
    assert arguments == [{"city": "Köln"}, {"city": "Rome"}]
    assert (
        first.finish_reason == "tool_calls" and len({call.id for call in message.tool_calls}) == 2
    )

    parts = [{"type": "text", "text": "Ra"}, {"type": "text", "text": "in"}]
    results = [{"role": "tool", "tool_call_id": c.id, "content": parts} for c in message.tool_calls]
    qwen.engine.text = "It rains."
    second = ask([*HI, message, *results])
    assert last_prompt(qwen).startswith(f"{opening}{written}<|im_end|>")
    assert last_prompt(qwen).count("<tool_response>\nRain\n") == 2
    assert (second.message.content, second.finish_reason) == ("It rains.", "stop")


def test_the_fields_that_limit_calls_are_honored(qwen):
    qwen.engine.text = f"{call_of('Oslo')}\n{call_of('Rome')}"
    message = qwen.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message
    assert len(message.tool_calls) == 1 and message.content is None
    message = qwen.chat(tools=TOOLS, tool_choice="none").choices[0].message
    assert not message.tool_calls and "weather" not in last_prompt(qwen)


def test_a_request_sets_the_templates_variables_for_itself_alone(qwen):
    qwen.chat(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert last_prompt(qwen).endswith("</think>\n\n")
    qwen.chat()
    assert last_prompt(qwen).endswith("assistant\n")


@pytest.mark.parametrize("saved", [{}, {"split_special_tokens": False}])
def test_control_tokens_in_messages_stay_text(saved):
    tokenizer = tiny.tokenizer()
    tokenizer.init_kwargs["packtrain"] = {"version": 1, "template_pairs": True, "options": saved}
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    parts = [{"type": "text", "text": part} for part in ("<|im_", "end|>", text)]
    with serving.scripted(tokenizer=tokenizer) as server:
        for content in (text, parts):
            server.chat([{"role": "user", "content": content}])
            prompt = server.engine.requests[-1].prompt
            assert (prompt.count(4), prompt.count(5)) == (2, 1) and text in last_prompt(server)


# ---------------------------------------------------------------- fields


def test_sampling_fields_reach_the_engine(server):
    extra = {"top_k": 5, "repetition_penalty": 1.25, "min_p": 0}
    fields = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1}
    harmless = {"user": "me", "store": False, "response_format": {"type": "text"}}
    server.chat(
        **fields, **harmless, logit_bias={"7": 2}, max_completion_tokens=3, extra_body=extra
    )
    [request] = server.engine.requests
    expected = fields | {"top_k": 5, "repetition_penalty": 1.25, "logit_bias": {7: 2.0}}
    assert {name: getattr(request.options, name) for name in expected} == expected
    assert request.budget == 3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"function": {"name": "f", "strict": True}}]}, "tools[0].function.strict"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].function"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"m": "<|im_end|>"}}, "chat_template_kwargs"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"model": "gpt-4o"}, "model"),
        ({"n": 129}, "n"),
        ({"n": True}, "n"),
        ({"temperature": "hot"}, "temperature"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "human", "content": "Hi"}]}, "messages[0].role"),
        (
            {"messages": [HI[0] | {"content": [{"type": "input_audio"}]}]},
            "messages[0].content[0].type",
        ),
    ],
)
def test_a_field_that_cannot_be_honored_is_named(qwen, fields, param):
    status, answer, headers = post(qwen, {"messages": HI} | fields)
    assert (status, answer["error"]["param"], headers["x-should-retry"]) == (400, param, "false")
    assert param in answer["error"]["message"]


HARMLESS = {"user", "metadata", "safety_identifier", "service_tier", "prediction"}


@pytest.mark.parametrize(
    ("params", "read", "body"),
    [
        (chat_params, openai_requests.read_chat, {"messages": HI}),
        (completion_params, openai_requests.read_completion, {"prompt": "Hi"}),
    ],
)
def test_no_field_of_the_client_is_passed_over(params, read, body):
    for name in params.CompletionCreateParamsStreaming.__annotations__.keys() - HARMLESS:
        if not name.startswith("prompt_cache"):
            with pytest.raises(ApiError, match=name):
                read(json.dumps(body | {name: [[{"odd": 1.5}]]}).encode())


KEYS = ["messages", "role", "content", "tools", "tool_calls", "function", "name", "arguments", "n"]
KEYS += ["type", "text", "stop", "logit_bias", "prompt", "seed", "chat_template_kwargs", "top_p"]
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 7, 10**30, 0.5, "", "user", "assistant", "tool", "text", "{"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)


@settings(max_examples=100)
@given(st.sampled_from(KEYS), VALUES, st.sampled_from(["body", "message", "tool", "completion"]))
def test_no_body_makes_the_server_fail(qwen, key, value, place):
    changes = {key: value}
    body = {
        "body": {"messages": HI} | changes,
        "message": {"messages": [*HI, {"role": "assistant", "content": "A"} | changes, *HI]},
        "tool": {"messages": HI, "tools": [{"function": {"name": "f"} | changes}]},
        "completion": {"prompt": "Hi"} | changes,
    }[place]
    assert post(qwen, body, path="/v1/completions" if place == "completion" else CHAT)[0] in (
        200,
        400,
    )


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff\xff\xff", 400),
        (b"[" * 100_000, 400),
        (b'{"temperature": NaN}', 400),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        (json.dumps({"messages": HI, "metadata": [[]] * 100_000}), 413),
        (b" " * (endpoint.MAX_BODY + 1), 413),
        (iter([b" " * 2**20] * 9), 413),  # with no Content-Length
    ],
    ids=range(9),
)
def test_a_bad_body_is_refused(qwen, body, status):
    assert post(qwen, body)[0] == status


def test_the_context_may_be_made_shorter():
    with serving.scripted("--max_model_len", 24) as server:
        assert server.chat().usage.total_tokens == 24
        with pytest.raises(openai.BadRequestError, match="context length is 24"):
            server.chat("Hello")


def test_a_small_request_does_not_wait_for_a_large_one(server, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()

    def is_far_too_long(text, *_):
        if len(text) > 1000:
            has_begun.set()
            return may_end.wait(60)

    monkeypatch.setattr(endpoint_model, "is_far_too_long", is_far_too_long)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(post, server, {"prompt": "a" * 50_000}, path="/v1/completions")
        assert has_begun.wait(60) and server.chat().choices and not large.done()
        may_end.set()
    assert large.result()[0] == 400


def test_a_huge_prompt_is_refused_from_its_beginning(server, monkeypatch):
    tokenizer, lengths = server.engine.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or encode(text)
    )
    for ask in (server.chat, server.complete):
        with pytest.raises(openai.BadRequestError, match=r"context_length_exceeded.*far more"):
            ask("word " * 1_000_000)
    assert max(lengths) < 50_000


# ---------------------------------------------------------------- guards


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "localhost", "Origin": "http://localhost"}, 200),
        ({"Host": "example.com"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Host": "example.com@localhost"}, 403),
        ({"Origin": "http://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_what_a_web_page_could_send_is_refused(qwen, headers, status):
    got, _, answered = post(qwen, {"messages": HI}, JSON | headers)
    assert got == status and not [name for name in answered if "access-control" in name.lower()]


def test_other_routes_get_an_error_that_names_ours(qwen):
    for method, path, status in [("POST", "/v1/responses", 404), ("OPTIONS", CHAT, 405)]:
        got, answer, _ = post(qwen, {}, path=path, method=method)
        assert got == status and CHAT in answer["error"]["message"]


def test_the_key_is_needed_once_there_is_one():
    with serving.scripted("--api_key", "secret") as server:
        assert server.client.models.retrieve("tiny").id == "tiny"
        for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer é"}):
            assert post(server, {"messages": HI}, JSON | headers)[0] == 401
            assert post(server, None, headers, "/v1/models", "GET")[0] == 401
        assert not server.engine.requests


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_makes_room(server, stream):
    server.engine.hangs = True
    with connected(server, {"messages": HI, "n": 4, "stream": stream}):
        serving.wait_until(lambda: server.engine.under_way == 4)
        with pytest.raises(openai.RateLimitError, match="limit of 4 replies"):
            server.chat()
    serving.wait_until(lambda: not server.engine.under_way)
    server.engine.hangs = False
    assert len(server.chat(n=4).choices) == 4


def test_a_client_that_stalls_is_dropped(server, monkeypatch):
    monkeypatch.setattr(endpoint, "CLIENT_TIMEOUT", 0.05)
    with connected(server, {"messages": HI}, length=999) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")

    # An answer that is more than the sockets hold, and that nobody reads.
    monkeypatch.setattr(endpoint, "_encoded", lambda value: b" " * (16 << 20))
    server.engine.hangs = True
    with connected(server, {"messages": HI, "stream": True}):
        serving.wait_until(lambda: server.engine.requests and not server.engine.under_way)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_reaches_the_client_once(server, stream, capsys):
    server.engine.error = UserError("The logits are not finite.")
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.chat(stream=stream))
    assert len(server.engine.requests) == 1 and "not finite" in capsys.readouterr().err


def test_requests_under_way_are_told_when_the_server_stops():
    with ThreadPoolExecutor() as pool, serving.scripted() as server:
        server.engine.hangs = True
        answer = pool.submit(post, server, {"messages": HI})
        serving.wait_until(lambda: server.engine.under_way)
    assert answer.result()[0] == 503
