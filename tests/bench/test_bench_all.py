"""The benchmark of whole jobs starts valid commands, and reports what they did."""

import inspect
import json
import subprocess
import sys

import jobs
import pytest
import tiny

from packtrain import cli, console
from packtrain.bench.whole_jobs import cases, in_python, peers
from packtrain.bench.whole_jobs.inputs import Inputs
from packtrain.bench.whole_jobs.stopwatch import Program


@pytest.fixture(autouse=True)
def find_the_project(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", jobs.ENV["PYTHONPATH"])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("encoder"), "roberta")


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_each_job_is_a_command_that_its_program_takes(case, model_dir, encoder, tmp_path):
    pytest.importorskip("trl")
    inputs = Inputs(tmp_path, str(model_dir), encoder, "a/vision-model", seed=0)
    for job in case.jobs(inputs, 2):
        words = job.words if isinstance(job, Program) else job.server.command[2:]
        module, name, *rest = words
        if module == "packtrain":
            cli.parse(jobs.script_module(name).Args, rest)
        elif module.startswith("packtrain."):
            function = getattr(peers if module == peers.__name__ else in_python, name)
            inspect.signature(function).bind(**json.loads(rest[0]))
        else:
            assert (module, name) == ("transformers.cli.transformers", "serve")


def test_the_peers_start_without_packtrain_or_torch():
    code = f"import sys, {peers.__name__}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "packtrain.cli"} & set(modules)


def program(folder, code, **options):
    (folder / "job.py").write_text(code)
    return Program(["job"], **options)


def test_a_program_gets_its_input_and_empty_caches_and_is_measured(tmp_path):
    code = (
        "import os, time\n"
        "held = b'x' * 300_000_000\n"
        "print(input(), os.path.exists(os.environ['HF_HOME']))\n"
        "time.sleep(0.5)\n"
    )
    timing = program(tmp_path, code, first="^hello False", typed="hello").run(tmp_path)
    assert 0 < timing.first_seconds < timing.seconds
    assert 0.3 < timing.peak_gb < 0.4


@pytest.mark.parametrize("ending", ["exit('it broke')", "print('it broke', file=sys.stderr)"])
def test_a_program_that_fails_or_takes_no_step_gets_no_time(tmp_path, ending):
    with pytest.raises(console.UserError, match="job did not do its work: it broke"):
        program(tmp_path, f"import sys\n{ending}", first="^step").run(tmp_path)


def test_a_row_is_timed_and_drawn(model_dir, tmp_path, capsys):
    pytest.importorskip("rouge_score")
    pytest.importorskip("matplotlib")
    models = ["--model", model_dir, "--encoder", model_dir, "--vision_model", model_dir]
    flags = [*models, "--only", "scoring", "--sizes", "small", "--chart_file", tmp_path / "a.png"]
    jobs.run(*flags, script="bench_all")
    row = capsys.readouterr().out.splitlines()[-1]
    assert row.startswith("| generate.py, scoring | 500 replies | rouge-score")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(console.UserError, match=r"a\.png exists"):
        jobs.run(*flags, script="bench_all")


def test_a_word_that_names_no_row_is_refused():
    with pytest.raises(console.UserError, match="--only tarin is in no row's name"):
        jobs.run("--only", "tarin", script="bench_all")
