"""Programs written against a release keep working. tests/released has each release's names and scripts, unedited."""

import ast
import dataclasses
import importlib
import importlib.util
import inspect
import json
import sys
from unittest import mock

import jobs
import pytest
import tiny

import cli

RELEASED = jobs.ROOT / "tests/released"
RELEASES = ["5b3a450", "1ae8065"]
OFFERED = {release: json.loads((RELEASED / release / "names.json").read_text()) for release in RELEASES}
DEFAULTS = json.loads((RELEASED / "1ae8065/defaults.json").read_text())
SCRIPTS = sorted(RELEASED.glob("*/*.py"))


def names_by_module():
    modules = {}
    for release in RELEASES:
        for path, parameters in OFFERED[release]["names"].items():
            modules.setdefault(path.split(".")[0], []).append((path.split(".")[1], parameters))
    return modules


@pytest.mark.parametrize(("module", "names"), names_by_module().items(), ids=list(names_by_module()))
def test_released_names_take_their_parameters_in_their_order(module, names):
    module = importlib.import_module(module)
    for name, released in names:
        assert name in module.__all__ and hasattr(module, name), name
        if released is None:
            continue
        now = inspect.signature(getattr(module, name)).parameters
        assert [parameter for parameter in now if parameter in released] == released, name
        for index, parameter in enumerate(now.values()):
            if parameter.name not in released:  # a new one is optional, and takes no old one's place
                assert parameter.default is not parameter.empty, (name, parameter)
                assert parameter.kind == parameter.KEYWORD_ONLY or index >= len(released), (name, parameter)


@pytest.mark.parametrize("script", DEFAULTS)
def test_a_released_script_keeps_its_flags_and_their_defaults(script):
    fields = dataclasses.fields(importlib.import_module(script.removesuffix(".py")).Args)
    now = {x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory() for x in fields}
    assert not {flag for offered in OFFERED.values() for flag in offered["flags"].get(script, [])} - now.keys()
    assert {flag: now[flag] for flag in DEFAULTS[script]} == DEFAULTS[script]


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_all_that_a_released_script_takes_from_a_module_is_there(path):
    """Also in the branches that no run below takes, and for names that are in no __all__."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported -= {node.arg for node in nodes if isinstance(node, ast.arg)}  # such as a parameter called `prompts`
    imported -= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used = {(node.module, alias.name) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in imported:
            used.add((node.value.id, node.attr))
    ours = {name.split(".")[0] for name in OFFERED[path.parent.name]["names"]} | cli._RENAMED.keys()
    used = {(module, name) for module, name in used if module in ours or (jobs.ROOT / f"{module}.py").exists()}
    assert used and not [pair for pair in used if not hasattr(importlib.import_module(pair[0]), pair[1])]


@pytest.fixture(scope="module")
def copies():
    """The released scripts, as train_1ae8065 and so on, importing today's modules."""
    with pytest.MonkeyPatch.context() as patch:
        for path in SCRIPTS:
            spec = importlib.util.spec_from_file_location(f"{path.stem}_{path.parent.name}", path)
            patch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
            spec.loader.exec_module(sys.modules[spec.name])
        yield


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, chats):
    """Flags for 20 uneven preference pairs."""
    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    with path.open("w") as file:
        for i in range(20):
            turns = [("prompt", "user", f"{i} + {i}?"), ("chosen", "assistant", f"{2 * i}" + "!" * (i % 4))]
            turns.append(("rejected", "assistant", "no " * (1 + i % 5)))
            print(json.dumps({key: [{"role": role, "content": text}] for key, role, text in turns}), file=file)
    return ["--data", path, *chats[2:]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "family", "more"),
    [
        ("train", "llama", ["--use_lora", "--gradient_checkpointing"]),
        ("train", "mixtral", ["--micro_batch_size", 1, "--metrics", "f1", "--generation_max_length", 2]),
        ("train", "bloom", []),
        ("train_diffusion", "roberta", ["--max_target_length", 8, "--self_condition", "logits_mean"]),
        ("train_masked", "roberta", ["--max_target_length", 8]),
        ("train_dpo", "llama", ["--sft_weight", 0.5]),
        ("train_dpo", "llama", ["--loss_type", "kto", "--use_lora"]),
    ],
)
def test_a_copy_of_a_released_script_trains_as_today(copies, chats, pairs, tmp_path, script, family, more):
    flags = ["--model", tiny.save(tmp_path / "model", family), *(pairs if script == "train_dpo" else chats), *more]
    flags += ["--split", "8,2", "--max_steps", 3, "--global_batch_size", 4, "--learning_rate", 1e-3, "--save_steps", 2]
    jobs.run(*flags, "--output_dir", tmp_path / "today", script=script)
    for release in [release for release in RELEASES if f"{script}.py" in OFFERED[release]["flags"]]:
        jobs.run(*flags, "--dry_run", script=f"{script}_{release}")
        with jobs.stopping_after(2), pytest.raises(jobs.Stopped):
            jobs.run(*flags, "--output_dir", tmp_path / release, script=f"{script}_{release}")
        jobs.run(*flags, "--output_dir", tmp_path / release, script=f"{script}_{release}")
        assert len(jobs.records(tmp_path / release)) == 3
        jobs.assert_same_run(tmp_path / release, tmp_path / "today")


@pytest.mark.slow
def test_copies_of_the_other_scripts_pack_export_and_generate_as_today(copies, model_dir, chats, tmp_path):
    results = []
    for suffix in ("", *(f"_{release}" for release in RELEASES)):
        packed, run, model, output = (tmp_path / f"x{suffix}{name}" for name in ("packed", "run", "model", "out.jsonl"))
        jobs.run("--model", model_dir, *chats, "--show", 1, "--output_dir", packed, script=f"pack_data{suffix}")
        jobs.run("--model", model_dir, "--data", packed, "--max_steps", 1, "--output_dir", run)
        jobs.run("--model", run / "checkpoint-1", "--output_dir", model, script=f"export{suffix}")
        asked = [*chats[:2], "--max_predict_samples", 2, "--max_new_tokens", 4, "--metrics", "f1"]
        jobs.run("--model", model, *asked, "--output_file", output, script=f"generate{suffix}")
        results.append((jobs.records(run)[0]["loss"], [json.loads(line) for line in output.read_text().splitlines()]))
    (loss, today), *old = results
    assert len(today) == 2 and all("completion" in line for line in today)
    for old_loss, lines in old:  # today's lines may have more keys
        assert old_loss == loss
        for key in ("prompt", "completion", "references"):
            assert [line[key] for line in lines] == [line[key] for line in today]


@pytest.mark.slow
def test_a_copy_of_the_census_finds_that_llama_packs(copies, tmp_path):
    jobs.run("--model_types", "llama", "--output_file", tmp_path / "census.md", script="census_1ae8065")
    assert "1 of 1 model types are packed" in (tmp_path / "census.md").read_text()


def test_a_renamed_file_answers_to_its_old_name_unless_the_user_has_one(tmp_path, monkeypatch):
    monkeypatch.setitem(cli._RENAMED, "old_peers", "peers")
    monkeypatch.setitem(cli._RENAMED, "own_peers", "peers")
    (tmp_path / "own_peers.py").write_text("OWNER = 'the user'")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        assert importlib.import_module("old_peers") is cli.peers
        assert importlib.import_module("own_peers").OWNER == "the user"
    assert importlib.import_module("bench_shapes").Shape
