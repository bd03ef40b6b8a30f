"""A clone, an editable install and a wheel all train alike, beside the user's own files."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jobs
import pytest

from packtrain import __version__

ROOT_FILES = sorted(path.name for path in jobs.ROOT.glob("*.py"))
SCRIPTS = [name.removesuffix(".py") for name in ROOT_FILES if name != "patches.py"]
NAMESAKES = ["train", "patches", "cli", "models", "data", "model", "flags", "planning", "losses"]


def unpacked(folder, kind):
    """A wheel of this kind, unpacked as pip would."""
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(jobs.ROOT))
    (wheel,) = builder.build(directory=str(folder / "dist"), versions=[kind])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("wheel"), "standard")


def python(site, folder, *words):
    """Run a new interpreter in that folder, with `site` installed."""
    env = jobs.ENV | {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


def launch(site, folder, *words):
    return python(site, folder, "-m", "packtrain", *words)


def _with_only_the_wheel(site, folder, function, *args):
    jobs.forget_the_project()
    os.chdir(folder)
    clone = {jobs.ROOT, jobs.ROOT / "tests", jobs.ROOT / "tests/docs", jobs.ROOT / "tests/support"}
    others = [entry for entry in sys.path if Path(entry) not in clone]
    sys.path[:] = [str(folder), str(site), *others]
    assert importlib.util.find_spec("packtrain").origin.startswith(str(site))
    function(*args)


def call_from_the_wheel(site, folder, function, *args):
    """As python(), but in a process that has imported torch already, and so starts at once."""
    process = jobs.start(folder / "log", _with_only_the_wheel, site, folder, function, *args)
    process.join(300)
    assert process.exitcode == 0, (folder / "log").read_text()


def write_namesakes(folder):
    for name in NAMESAKES:
        (folder / f"{name}.py").write_text("OWNER = 'the user'")


def test_the_wheel_has_every_file_under_one_name(site):
    assert {path.name for path in site.iterdir()} == {
        "packtrain",
        f"packtrain-{__version__}.dist-info",
    }
    package = jobs.ROOT / "packtrain"
    expected = {str(path.relative_to(package)) for path in package.rglob("*.py")}
    found = {str(path.relative_to(site / "packtrain")) for path in site.rglob("*.py")}
    assert found == expected | {*ROOT_FILES}
    assert (site / "packtrain/py.typed").exists() and not list(site.rglob("*.pyi"))


@pytest.mark.parametrize("kind", ["wheel", "clone"])
def test_mypy_follows_the_package(site, tmp_path, kind):
    # Reading torch would take mypy minutes.
    config = (
        "[mypy]\nfollow_imports = skip\n[mypy-packtrain,packtrain.cli,packtrain.flags.*,export]\n"
    )
    config += "follow_imports = silent"
    if kind == "clone":
        site = jobs.ROOT
        config = config.replace("[mypy]\n", f"[mypy]\nmypy_path = {site}\n")
    else:
        config = config.replace(",export]", ",packtrain.export]")
    (tmp_path / "mypy.ini").write_text(config)
    lines = ["from packtrain import export", "reveal_type(export.Args.from_config('a').changed())"]
    done = python(site, tmp_path, "-m", "mypy", "--cache-dir", os.devnull, "-c", "\n".join(lines))
    assert re.search(r'Revealed type is "(builtins.)?list\[(builtins.)?str]"', done.stdout), (
        done.stdout
    )


NOTEBOOK = """
import pickle, sys
import models  # the user's own, before
path = list(sys.path)
{example}
import packtrain
from packtrain import batches, decoding, losses, nets, optimization, patches, planning
from packtrain import rewarding, sampling, sources
from packtrain.cli import UserError
assert patches.__file__.startswith({site!r}) and packtrain.cli.UserError is UserError
assert set({names}) & set(sys.modules) == {{"models"}}
assert [entry for entry in sys.path if entry in path or "packtrain" in entry] == path
import cli  # and after
assert models.OWNER == cli.OWNER == "the user"
assert pickle.loads(pickle.dumps(args)) == args
"""


@pytest.mark.lengthy
def test_the_documented_notebook_trains_from_the_wheel(site, tmp_path, model_dir):
    write_namesakes(tmp_path)
    page = (jobs.ROOT / "docs/python.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, flags=re.DOTALL)[1]
    example = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_dir))
    example = example.replace("train.Args(", "train.Args(cache_dir='downloads', ")
    notebook = NOTEBOOK.format(example=example, names=NAMESAKES, site=str(site))
    call_from_the_wheel(site, tmp_path, exec, notebook, {})
    assert len(jobs.records(tmp_path / "runs/sums")) == 3


def test_an_editable_install_serves_the_clone_and_a_new_file_in_it(tmp_path):
    site = unpacked(tmp_path, "editable")
    (pointer,) = (path for path in site.iterdir() if path.suffix != ".dist-info")
    assert pointer.read_text() == str(jobs.ROOT)

    clone = tmp_path / "clone"
    shutil.copytree(jobs.ROOT / "packtrain", clone / "packtrain")
    lines = ["from packtrain import cli", 'if __name__ == "__main__":', "    print(cli.__name__)"]
    (clone / "train_new.py").write_text("\n".join(lines))
    write_namesakes(tmp_path)
    assert launch(clone, tmp_path, "train_new").stdout == "packtrain.cli\n"


@pytest.mark.distributed
def test_a_copied_script_under_torchrun_trains_from_the_wheel_as_the_clone_does(
    site, tmp_path, model_dir, chats
):
    flags = ["--model", model_dir, *chats, "--max_steps", 3, "--output_dir"]
    jobs.run(*flags, tmp_path / "clone")
    write_namesakes(tmp_path)
    shutil.copy(jobs.ROOT / "train.py", tmp_path / "mine.py")
    words = [*jobs.on_one_node(2), tmp_path / "mine.py", *flags, "copy"]
    call_from_the_wheel(site, tmp_path, jobs.as_torchrun, *words)
    jobs.assert_same_run(tmp_path / "copy", tmp_path / "clone")


@pytest.mark.lengthy
def test_the_command_trains_from_the_wheel_as_the_clone_does(site, tmp_path, model_dir, chats):
    flags = ["--model", model_dir, *chats, "--max_steps", 3, "--output_dir"]
    jobs.run(*flags, tmp_path / "clone")
    write_namesakes(tmp_path)
    done = launch(site, tmp_path, "train", *flags, "wheel")
    assert done.returncode == 0, done.stderr
    jobs.assert_same_run(tmp_path / "wheel", tmp_path / "clone")


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_and_typos_answer_without_loading_torch(site, tmp_path, script):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    assert "--model" in launch(site, tmp_path, script, "--help").stdout
    done = launch(site, tmp_path, script, "--modle", "x")
    assert done.returncode == 2
    assert "Unknown argument --modle. Did you mean --model?\n" in done.stderr


@pytest.mark.parametrize("script", [[], ["train"], ["bench"]])
def test_the_version_answers_without_loading_torch(site, tmp_path, script):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    assert launch(site, tmp_path, *script, "--version").stdout == f"packtrain {__version__}\n"


def test_a_mistyped_command_suggests_the_nearest(site, tmp_path):
    done = launch(site, tmp_path, "trian")
    assert done.returncode == 2 and "Did you mean train?" in done.stderr
    assert (
        "packtrain bench|census|export|flag_reference|generate|pack_data|serve|train|"
        in launch(site, tmp_path).stdout
    )
