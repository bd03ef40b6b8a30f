"""The wheel, its launcher, and what each module offers."""

import ast
import os
import subprocess
import sys
import zipfile

import jobs
import pytest

MODULES = sorted(jobs.ROOT.glob("*.py"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked as pip would."""
    folder = tmp_path_factory.mktemp("site")
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(jobs.ROOT))
    (wheel,) = builder.build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def launch(site, folder, *words, through=(sys.executable,)):
    command = [*through, "-m", "packtrain", *map(str, words)]
    env = jobs.ENV | {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


def test_the_wheel_has_every_file_under_one_name(site):
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["packtrain"]
    expected = {"__main__.py" if path.name == "launcher.py" else path.name for path in MODULES}
    assert {path.name for path in (site / "packtrain").iterdir()} - {"__pycache__"} == expected


def test_torchrun_trains_from_the_wheel_beside_files_of_the_same_names(site, tmp_path, model_dir, chats):
    for name in ("train", "cli", "models"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong file')")
    flags = ["--model", model_dir, *chats, "--max_steps", 2, "--output_dir", "run"]
    done = launch(site, tmp_path, "train", *flags, through=jobs.torchrun(2))
    assert done.returncode == 0, done.stderr
    assert len(jobs.records(tmp_path / "run")) == 2 and jobs.weights(tmp_path / "run")


@pytest.mark.parametrize("script", ["pack_data", "train", "train_diffusion", "generate", "export"])
def test_help_and_typos_answer_without_loading_torch(site, tmp_path, script):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    assert "--model" in launch(site, tmp_path, script, "--help").stdout
    done = launch(site, tmp_path, script, "--modle", "x")
    assert (done.returncode, done.stderr) == (2, "error: Unknown argument --modle. Did you mean --model?\n")


def test_a_mistyped_command_suggests_the_nearest(site, tmp_path):
    done = launch(site, tmp_path, "trian")
    assert done.returncode == 2 and "Did you mean train?" in done.stderr
    assert "pack_data|train" in launch(site, tmp_path).stdout


def test_patches_imports_nothing_of_the_project():
    nodes = ast.walk(ast.parse((jobs.ROOT / "patches.py").read_text()))
    imports = [ast.unparse(node).split()[1] for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert "torch" in imports and not set(imports) & {path.stem for path in MODULES}
