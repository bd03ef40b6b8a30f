"""Starts a server on loopback, and talks to it as an OpenAI client does.

The client is the standard library's, which leaves the cores to the server.
"""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import psutil

from packtrain.console import UserError

_HOST = "127.0.0.1"
_KEY_VARIABLES = ("PACKTRAIN_API_KEY", "LLAMA_API_KEY")  # the client sends no key
_PATIENCE = 900  # the seconds that a server may take to start, or to answer

Messages = Sequence[Mapping[str, str]]


@dataclass
class Server:
    """How to start a server, and what it needs to be told in each request."""

    name: str
    command: list[str]  # without --host and --port
    fields: Mapping[str, object]  # they name the model, and keep replies from ending early


@dataclass
class Answer:
    text: str
    prompt_tokens: int
    reply_tokens: int
    first_token_seconds: float | None = None  # of a streamed one


class Client:
    """Asks a running server for greedy replies. Several threads may use it at once."""

    def __init__(self, server: Server, port: int, pid: int) -> None:
        self.server = server
        self.port = port
        self.pid = pid  # of the server's process

    def ask(self, messages: Messages, tokens: int) -> Answer:
        """Get a reply of that many tokens, in one piece."""
        with self._post(messages, tokens) as response:
            result = json.load(response)
        return self._answer(result["choices"][0]["message"]["content"], result["usage"], tokens)

    def stream(self, messages: Messages, tokens: int) -> Answer:
        """Get a reply of that many tokens as a stream, and time its first text."""
        started = time.perf_counter()
        pieces = []
        arrivals = []
        usage: dict[str, int] = {}
        options = {"include_usage": True}
        with self._post(messages, tokens, stream=True, stream_options=options) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise UserError(f"{self.server.name} failed: {chunk['error']}")
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    if choice["delta"].get("content"):  # the role comes before any work is done
                        pieces.append(choice["delta"]["content"])
                        arrivals.append(time.perf_counter())
        answer = self._answer("".join(pieces), usage, tokens)
        answer.first_token_seconds = min(arrivals, default=time.perf_counter()) - started
        return answer

    def is_ready(self) -> bool:
        with contextlib.suppress(ConnectionError), self._request("GET", "/v1/models") as response:
            return response.status == 200  # llama-server listens before its model is loaded
        return False

    def _answer(self, text: str | None, usage: Mapping[str, int], tokens: int) -> Answer:
        written = usage["completion_tokens"]
        if written != tokens:
            raise UserError(
                f"{self.server.name} wrote {written} tokens of {tokens}, so its speed can't be "
                "compared. Leave it out of --peers."
            )
        return Answer(text or "", usage["prompt_tokens"], written)

    @contextlib.contextmanager
    def _post(
        self, messages: Messages, tokens: int, **more: object
    ) -> Iterator[http.client.HTTPResponse]:
        request = {"messages": messages, "max_tokens": tokens, "temperature": 0}
        body = json.dumps({**request, **self.server.fields, **more})
        with self._request("POST", "/v1/chat/completions", body) as response:
            if response.status != 200:
                reason = response.read().decode(errors="replace")
                raise UserError(f"{self.server.name} answered {response.status}: {reason}")
            yield response

    @contextlib.contextmanager
    def _request(
        self, method: str, path: str, body: str | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection(_HOST, self.port, timeout=_PATIENCE)
        with contextlib.closing(connection):
            connection.request(method, path, body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                yield response


@contextlib.contextmanager
def running(server: Server) -> Iterator[Client]:
    """Run the server for the length of the block, on a free port."""
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    command = [*server.command, "--host", _HOST, "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if name not in _KEY_VARIABLES}
    environment["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"  # or transformers asks PyPI for its news
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            client = Client(server, port, process.pid)
            deadline = time.monotonic() + _PATIENCE
            while not client.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    last_lines = "".join(log.readlines()[-3:]).strip()
                    raise UserError(f"{server.name} did not start: {last_lines}")
                time.sleep(0.1)
            yield client
        finally:
            _kill(process)


def _kill(process: subprocess.Popen) -> None:
    """End a process and its children: transformers' server keeps its model in one."""
    if process.poll() is not None:
        return
    parent = psutil.Process(process.pid)
    for member in [parent, *parent.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
