"""The wheel, the editable install and the launcher."""

import ast
import os
import re
import subprocess
import sys
import zipfile

import jobs
import pytest

import cli

MODULES = sorted(jobs.ROOT.glob("*.py"))
NAMES = [path.stem for path in MODULES if path.stem not in ("packtrain", "hatch_build")]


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


def python(site, folder, *words, through=(sys.executable,)):
    env = jobs.ENV | {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    command = [*through, *map(str, words)]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


def launch(site, folder, *words, **options):
    return python(site, folder, "-m", "packtrain", *words, **options)


def write_namesakes(folder):
    for name in NAMES:
        (folder / f"{name}.py").write_text("OWNER = 'the user'")


def test_the_wheel_has_every_file_under_one_name(site):
    assert {path.name for path in site.iterdir()} == {"packtrain", f"packtrain-{cli.VERSION}.dist-info"}
    assert {path.stem for path in (site / "packtrain").iterdir()} - {"__pycache__"} == {"__init__", *NAMES}


NOTEBOOK = """
import importlib, pickle, sys
import models  # the user's own, before
path = list(sys.path)
{example}
import packtrain.models
for name in {names}:
    assert importlib.import_module("packtrain." + name).__file__.startswith({site!r})
assert set({names}) & set(sys.modules) == {{"models"}}
assert [entry for entry in sys.path if entry in path or "packtrain" in entry] == path
import cli  # and after
assert models.OWNER == cli.OWNER == "the user" and packtrain.models.cli is packtrain.cli
assert pickle.loads(pickle.dumps(args)) == args
"""


@pytest.mark.slow
def test_the_documented_notebook_trains_from_the_wheel_beside_files_of_the_same_names(site, tmp_path, model_dir):
    write_namesakes(tmp_path)
    example = re.search(r"```python\n(.*?)```", (jobs.ROOT / "docs/python.md").read_text(), flags=re.DOTALL)[1]
    example = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_dir))
    example = example.replace("train.Args(", "train.Args(cache_dir='downloads', ")
    done = python(site, tmp_path, "-c", NOTEBOOK.format(example=example, names=NAMES, site=str(site)))
    assert done.returncode == 0, done.stderr
    assert len(jobs.records(tmp_path / "runs/sums")) == 3


@pytest.mark.slow
def test_an_editable_install_serves_the_clone_and_imports_in_functions_find_it(tmp_path):
    site = unpacked(tmp_path, "editable")
    (pointer,) = (path for path in site.iterdir() if path.suffix != ".dist-info")
    clone = tmp_path / "clone"
    assert pointer.read_text() == str(jobs.ROOT)
    clone.mkdir()
    for name in ("packtrain.py", "launcher.py", "cli.py", "peers.py"):
        (clone / name).write_bytes((jobs.ROOT / name).read_bytes())
    lines = [
        "def main():",
        "    import os, cli as flags",
        "    from cli import say",
        "    say(flags.__name__ + os.curdir)",
    ]
    (clone / "train_new.py").write_text("\n".join([*lines, 'if __name__ == "__main__":', "    main()"]))
    write_namesakes(tmp_path)
    assert python(clone, clone, "-c", "import train_new; train_new.main()").stdout == "cli.\n"  # leaves bytecode
    assert launch(clone, tmp_path, "train_new").stdout == "packtrain.cli.\n"


@pytest.mark.slow
def test_torchrun_trains_from_the_wheel_beside_files_of_the_same_names(site, tmp_path, model_dir, chats):
    write_namesakes(tmp_path)
    flags = ["--model", model_dir, *chats, "--max_steps", 2, "--output_dir", "run"]
    done = launch(site, tmp_path, "train", *flags, through=jobs.torchrun(2))
    assert done.returncode == 0, done.stderr
    assert len(jobs.records(tmp_path / "run")) == 2 and jobs.weights(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", ["pack_data", "train", "train_diffusion", "train_dpo", "train_masked", "generate", "export"]
)
def test_help_and_typos_answer_without_loading_torch(site, tmp_path, script):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    assert "--model" in launch(site, tmp_path, script, "--help").stdout
    done = launch(site, tmp_path, script, "--modle", "x")
    assert done.returncode == 2 and "Unknown argument --modle. Did you mean --model?\n" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("script", [[], ["train"], ["bench"]])
def test_the_version_answers_without_loading_torch(site, tmp_path, script):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    assert launch(site, tmp_path, *script, "--version").stdout == f"packtrain {cli.VERSION}\n"


@pytest.mark.slow
def test_a_mistyped_command_suggests_the_nearest(site, tmp_path):
    done = launch(site, tmp_path, "trian")
    assert done.returncode == 2 and "Did you mean train?" in done.stderr
    assert "packtrain bench|census|export|generate|pack_data|train|" in launch(site, tmp_path).stdout


# A module imports from its own group and those after it.
GROUPS = {
    "scripts": "train train_diffusion train_dpo train_masked pack_data generate export census bench "
    "launcher packtrain hatch_build bench_train bench_loss bench_data bench_diffusion bench_dpo",
    "benchmarks' helpers": "bench_shapes",
    "diffusion": "diffusion denoiser objectives sampler diffusion_evaluation masking unmasking",
    "training": "runs run_folder planning speedups fused losses batches optimization evaluation measure progress "
    "preference twins",
    "inference": "decoding metrics outputs terminal publishing",
    "data, model": "inputs records record_fields shapes chat_formats token_files templates tokenizing tokenize_records "
    "prompts sources cache packing packed_folder vocabulary models lora",
    "distributed": "parallel model_parallel checkpoint nets compiling families quantization",
    "flags": "arguments data_arguments diffusion_arguments",
    "cli": "cli peers disk",
    "patches": "patches",
}


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.name)
def test_imports_point_down(path):
    level = {name: index for index, names in enumerate(GROUPS.values()) for name in names.split()}
    tree, imported = ast.parse(path.read_text()), set()
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]  # never run
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else {name.name for name in node.names}
    assert not [name for name in imported & level.keys() if level[name] < level[path.stem]]
    assert path.stem in level, "give the new module a group"


def test_patches_imports_nothing_of_the_project():
    nodes = ast.walk(ast.parse((jobs.ROOT / "patches.py").read_text()))
    imports = [ast.unparse(node).split()[1] for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert "torch" in imports and not set(imports) & {path.stem for path in MODULES}
