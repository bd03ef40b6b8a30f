"""The servers' benchmark gets the work done that it reports. Nothing here looks at a time."""

import sys

import jobs
import psutil
import pytest
import tiny

from packtrain import console
from packtrain.bench import bench_serve, servers


@pytest.mark.lengthy
def test_serve_py_answers_every_client_and_chat_and_is_then_stopped(tmp_path, monkeypatch, capsys):
    pytest.importorskip("aiohttp")
    model = tiny.save(tmp_path, max_position_embeddings=1024)
    monkeypatch.setenv("PYTHONPATH", jobs.ENV["PYTHONPATH"])
    monkeypatch.setenv("PACKTRAIN_API_KEY", "for-another-server")
    monkeypatch.setattr(bench_serve, "_why_absent", lambda *_: "it is not here")
    children = psutil.Process().children()
    sizes = ["--clients", 3, "--max_new_tokens", 5, "--chats", 1, "--turns", 3, "--turn_tokens", 2]
    jobs.run("--model", model, *sizes, script="bench_serve")

    printed = capsys.readouterr()
    assert "Skipping llama_server: it is not here." in printed.err
    work = [cell.strip() for cell in printed.out.splitlines()[-1].split("|")[1:-1]]
    name, _, reply_tokens, same_texts, second_prompt, last_prompt = work
    assert [name, reply_tokens, same_texts] == ["packtrain", "15", "3 of 3"]
    assert int(last_prompt) > int(second_prompt)
    assert psutil.Process().children() == children


def test_no_two_questions_are_the_same():
    questions = {
        bench_serve._question(seed, index)["content"] for seed in range(6) for index in range(200)
    }
    assert len(questions) == 1200


def test_a_server_that_ends_a_reply_early_is_not_compared():
    client = servers.Client(servers.Server("hasty", [], {}), port=0, pid=0)
    with pytest.raises(console.UserError, match="hasty wrote 3 tokens of 5"):
        client._answer("text", {"prompt_tokens": 9, "completion_tokens": 3}, 5)


def test_a_server_that_fails_to_start_has_its_last_words_shown():
    broken = servers.Server("broken", [sys.executable, "-c", "exit('no such model')"], {})
    with (
        pytest.raises(console.UserError, match="broken did not start: no such model"),
        servers.running(broken),
    ):
        pass


def test_a_peer_that_is_named_and_absent_is_refused(model_dir):
    with pytest.raises(console.UserError, match="llama_server can't run: it needs --gguf"):
        jobs.run("--model", model_dir, "--peers", "llama_server", script="bench_serve")


def test_a_gguf_in_another_precision_is_refused(model_dir, tmp_path):
    weights = sum(tensor.numel() for tensor in jobs.weights(model_dir).values())
    gguf = tmp_path / "half.gguf"
    gguf.write_bytes(bytes(2 * weights))
    with pytest.raises(console.UserError, match=r"--gguf has 16 bits .* servers have 32"):
        jobs.run("--model", model_dir, "--gguf", gguf, script="bench_serve")
