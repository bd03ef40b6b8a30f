"""What is sent to the Hub and to loggers names no local path, URL or secret."""

import dataclasses
import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import Literal

import huggingface_hub
import jobs
import pytest
import remotes
import tiny
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from packtrain import cli, console, train
from packtrain.flags import public
from packtrain.model import model_card, old_cards
from packtrain.training.results import _without_credentials

STORED = jobs.ROOT / "tests/stored"


@dataclasses.dataclass(kw_only=True)
class Fork(train.Args):
    judge: str = "https://judge.example/SECRET"
    judge_key: str = ""
    judge_model: str = ""
    lexicon: Path | None = None
    headers: dict | None = None
    strictness: Literal["mild", "harsh"] = "mild"
    patience: float = 1.0


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A working folder, and a cache of the Hub that has one model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--org--base"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("1" * 40)
    return repository / "snapshots" / ("1" * 40)


@pytest.fixture
def hub():
    with remotes.hub() as server:
        yield server


def push(model, name, *flags, token="right"):
    flags = ["--output_dir", name, "--push_to_hub", "--token", token, *flags]
    jobs.run("--model", model, *flags, script="export")


def found(pattern, files):
    """The matches in each file that has any."""
    matches = {name: re.findall(pattern.encode(), content) for name, content in files.items()}
    return {name: hits for name, hits in matches.items() if hits}


def test_a_forks_run_sends_its_settings_and_nothing_of_this_machine(
    chats, tmp_path, monkeypatch, hub, capsys
):
    wandb = pytest.importorskip("wandb")
    pytest.importorskip("tensorboard")
    remotes.keep_wandb_offline(monkeypatch, tmp_path / "home")
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "remote", "add", "origin", "https://SECRET@a.example/b"], check=True)
    base = Path(tiny.save(tmp_path / "SECRET-base"))
    inherited = {"tower": {"_name_or_path": "out/SECRET", "paths": ["/mnt/SECRET/a"], "size": 3}}
    inherited |= {"vocab_path": "SECRET/a/b", "api_key": "SECRET", "home": "s3://SECRET"}
    (base / "preprocessor_config.json").write_text("{}")
    for path in base.glob("*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | inherited))
    Path("SECRET").mkdir()
    for name in ("SECRET/a.jsonl", "SECRET.jsonl"):
        shutil.copy(chats[1], name)

    words = ["--model", base.name, "--data", "SECRET/a.jsonl", str(tmp_path / "SECRET.jsonl")]
    words += ["--split", "6,2,2", "--max_steps", "1", "--max_seq_length", "160", "--use_lora"]
    words += ["--lora_target_modules", "q_proj", "--output_dir", "SECRET-run", "--optim", "sgd"]
    words += ["--cache_dir", "SECRET-cache", "--archive_url", "memory://u:PASS@SECRET/x?sig=PASS"]
    words += ["--hub_token", "hf_PASS", "--report_to", "wandb", "tensorboard"]
    words += ["--judge_key", "SECRET/key", "--judge_model", "org/base", "--patience", "2.625"]
    words += ["--lexicon", "SECRET.txt", "--strictness", "harsh"]
    monkeypatch.setattr(sys, "argv", ["SECRET.py", *words])
    args = dataclasses.replace(cli.parse(Fork, words), lexicon=None, headers={"SECRET": 1})
    try:
        train.main(args)
    finally:
        wandb.teardown()
    assert "PASS" not in Path("SECRET-run/args.json").read_text()
    assert "eval_loss/SECRET/a.jsonl" in jobs.records("SECRET-run", "validation")[0]

    [synced] = Path("SECRET-run/wandb").glob("offline-run-*")
    paths = [*synced.glob("*.wandb"), *synced.glob("files/**/*")]
    paths += Path("SECRET-run/tensorboard").iterdir()
    logs = {path.name: path.read_bytes() for path in paths if path.is_file()}
    private = f"SECRET|PASS|memory://|{tmp_path.name}|{jobs.ROOT}|{re.escape(sys.executable)}"
    assert not found(private, logs)
    for shown in ("q_proj", "6,2,2", "sgd", "harsh", "org/base", "validation/eval_loss/source_2"):
        assert len(found(shown, logs)) == 2
    assert not found(rf"\b{socket.gethostname()}\b", logs)

    with pytest.raises(console.UserError, match=r"no one could load it.*--merge_lora"):
        push("SECRET-run", "adapter")
    assert not hub.is_private
    jobs.run("--model", "SECRET-run", "--output_dir", "adapter", script="export")
    push("adapter", "merged", "--merge_lora")
    assert not found(private, hub.files["merged"])
    assert json.loads(hub.files["merged"]["config.json"])["tower"] == {"size": 3}
    assert "vocab_path, api_key, home" in capsys.readouterr().out
    card = hub.files["merged"]["README.md"].decode()
    for shown in ("--strictness harsh", "--patience 2.625", "--judge_key ...", "loss/source_1 |"):
        assert shown in card


def test_an_adapter_on_a_base_from_the_hub_is_pushed_with_its_id(chats, home, hub):
    tiny.save(home)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        flags = [*chats[:4], "--use_lora", "--max_steps", 1, "--output_dir", "run"]
        jobs.run("--model", "org/base", *flags, "--cache_dir", "hub")
    # The stand-in has no downloads, so the client falls back on its cache.
    push("run", "adapter", "--cache_dir", "hub")
    files = hub.files["adapter"]
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "org/base"
    assert huggingface_hub.ModelCard(files["README.md"].decode()).data.base_model == "org/base"
    assert not found(f"snapshots|{Path.cwd().name}|chats", files)


def test_export_pushes_the_whole_folder_and_to_a_public_repository_only_if_asked(
    model_dir, hub, capsys
):
    with pytest.raises(console.UserError, match="hf auth login"):
        push(model_dir, "model", token="wrong")
    with pytest.raises(console.UserError, match="hf upload me/locked"):
        push(model_dir, "locked")
    assert jobs.weights("locked")
    push(model_dir, "model")
    assert hub.files["model"] == {path.name: path.read_bytes() for path in Path("model").iterdir()}
    assert hub.is_private["model"] and hub.deleted == remotes.STALE
    assert "in the private repository" in capsys.readouterr().out

    hub.is_private["open"] = False
    with pytest.raises(console.UserError, match=r"me/open exists .* --hub_private_repo false"):
        push(model_dir, "open")
    assert "open" not in hub.files and not Path("open").exists()
    push(model_dir, "open", "--hub_private_repo", "false")
    assert "model.safetensors" in hub.files["open"]
    assert "in the public repository" in capsys.readouterr().out


def test_only_names_that_are_known_to_be_on_the_hub_are_shown():
    Path("corpus").mkdir()
    Path("corpus/web.bin").touch()
    values = {
        "model": "org/new",
        "data": ["3", "corpus/web", "1", "org/set", "corpus", "a/*.csv", "hf://datasets/a/b"],
        "tokenizer_name": "org/base",
        "template": "corpus",
        "cache_dir": "not-made-yet",
        "reward_funcs": ["f1", "graders.brief", "r.py:f"],
        "config_overrides": "tower=/mnt/a",
        "lr_scheduler_kwargs": '{"power": 2}',
        "lexicon": Path("a"),
        "token": True,
    }
    assert public.flags(values, Fork, public.hub_ids(values)) == {
        "model": "org/new",
        "data": ["3", "...", "1", "org/set", "...", "...", "..."],
        "tokenizer_name": "org/base",
        "template": "...",
        "cache_dir": "...",
        "reward_funcs": ["f1", "...", "..."],
        "config_overrides": "...",
        "lr_scheduler_kwargs": '{"power": 2}',
        "lexicon": "...",
    }


@pytest.mark.parametrize(
    ("url", "stored"),
    [
        ("s3://key:p@ss@bucket/a@b?sig=x#y", "s3://bucket/a@b"),
        ("simplecache::sftp://me:x@host:22/a", "simplecache::sftp://host:22/a"),
        ("file:///a/b", "file:///a/b"),
        ("copies/what?", "copies/what?"),
        ("memory://me:p[ss@a", "..."),
    ],
)
def test_an_archives_url_is_stored_without_credentials(url, stored):
    assert _without_credentials(url) == stored


@given(st.lists(st.sampled_from([*"a1_/ -*`|\\\n#[]()<>&\x1bé", "<!-- packtrain card 1 -->"])))
def test_a_scores_name_stays_text(pieces):
    text = model_card.card("train.py", {}, (), 1, {"".join(["x", *pieces]): 1.5})
    tokens = MarkdownIt("commonmark").enable("table").parse(huggingface_hub.ModelCard(text).text)
    kinds = [token.type for token in tokens]
    assert (kinds.count("heading_open"), kinds.count("td_open")) == (1, 2)
    name, value = (tokens[at + 1] for at, kind in enumerate(kinds) if kind == "td_open")
    assert [child.type for child in name.children] in (["text"], ["code_inline"])
    assert value.content == "1.5" and "\x1b" not in text


def test_a_stored_adapter_is_pushed_without_its_paths(hub):
    shutil.copytree(STORED / "v1-identified", "new")
    push("new/qlora/checkpoint-2", "merged", "--merge_lora", "--allow_base_change")
    assert not found(r"new/|pairs\.jsonl|qlora|cache_dir cache", hub.files["merged"])
    assert b"--lora_rank 2 \\\n    --precision fp32" in hub.files["merged"]["README.md"]


def test_an_edited_card_of_version_1_keeps_the_users_text_and_the_hubs_ids(tmp_path):
    (tmp_path / "hub/datasets--org--set").mkdir()
    path = STORED / "v2-card/version-1.md"
    assert old_cards.upgraded(path, None) == (STORED / "v2-card/README.md").read_text()


def test_a_card_of_either_version_is_known_and_so_is_an_edit(tmp_path):
    current = STORED / "v2-card/README.md"
    assert old_cards.upgraded(current, None) == current.read_text()
    for path in (current, STORED / "v1-grpo/run/checkpoint-2/README.md"):
        assert model_card.is_card(path) and not model_card.is_edited(path)
        for edited in (path.read_text() + "More.", path.read_text().replace("steps", "epochs")):
            (tmp_path / "README.md").write_text(edited)
            assert model_card.is_card(tmp_path / "README.md")
            assert model_card.is_edited(tmp_path / "README.md")
