"""A stand-in for the Hub, and Weights & Biases offline. Both keep all that they are sent."""

import base64
import contextlib
import http.server
import json
import threading

import huggingface_hub
import pytest

STALE = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "model-00001-of-00002.safetensors",
    "pytorch_model.bin",
]
THERE = [*STALE, "model.safetensors", "LICENSE", "models/old.safetensors", "v1/adapter_config.json"]


class Handler(http.server.BaseHTTPRequestHandler):
    """As much of the Hub's API as an upload of small files needs."""

    def do_GET(self):
        name = self.path.removeprefix("/api/models/me/")
        if "/tree/" in self.path:
            self.answer(200, [{"type": "file", "path": x, "size": 1, "oid": "1"} for x in THERE])
        elif name in self.server.is_private:
            self.answer(200, {"id": f"me/{name}", "private": self.server.is_private[name]})
        else:  # the client would cache other answers in the user's home
            self.answer(404, {})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            self.create(json.loads(body))
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer(200, {"files": [file | mode for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            self.commit(self.path.split("/")[4], list(map(json.loads, body.splitlines())))
        else:
            self.answer(200, {})

    def create(self, request):
        if self.headers["Authorization"] != "Bearer right":
            return self.answer(401, {})
        name = request["name"]
        status = 409 if name in self.server.is_private else 200
        is_private = request.get("private") or request.get("visibility") == "private"
        self.server.is_private.setdefault(name, is_private)
        self.answer(status, {"url": f"{self.server.url}/me/{name}"})

    def commit(self, name, lines):
        if name == "locked":
            return self.answer(403, {})
        files = [line["value"] for line in lines if line["key"] == "file"]
        self.server.files[name] = {x["path"]: base64.b64decode(x["content"]) for x in files}
        self.server.deleted = [x["value"]["path"] for x in lines if x["key"] == "deletedFile"]
        self.answer(200, {"commitUrl": f"{self.server.url}/me/{name}/commit/1", "commitOid": "1"})

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hub():
    """Yield the server. It has each repository's `is_private`, and its last commit's `files`."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.is_private, server.files = {}, {}
    with server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        patch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        patch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        patch.setenv("NO_PROXY", "127.0.0.1")
        try:
            yield server
        finally:
            server.shutdown()


def keep_wandb_offline(monkeypatch, home):
    """Have wandb write under `home` and the run's folder only, and contact nothing."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    # Otherwise it asks the machine's own services for their metrics, and Kubernetes for the image.
    monkeypatch.setenv("WANDB__DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_DOCKER", "none")
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(home))
