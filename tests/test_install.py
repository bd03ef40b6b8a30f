"""The wheel, the editable install and the launcher."""

import ast
import functools
import graphlib
import os
import re
import shutil
import subprocess
import sys
import zipfile

import jobs
import pytest

import cli

MODULES = sorted(jobs.ROOT.glob("*.py"))
NAMES = [path.stem for path in MODULES if path.stem != "packtrain"]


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
    files = {name + suffix for name in ("__init__", *NAMES) for suffix in (".py", ".pyi")}
    assert {path.name for path in (site / "packtrain").iterdir()} - {"__pycache__"} == {"py.typed", *files}


IDENTITY = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
import arguments, cli, packtrain.arguments
from packtrain.cli import UserError
assert arguments is packtrain.arguments and cli is packtrain.cli is arguments.cli and UserError is cli.UserError
assert importlib.reload(arguments) is packtrain.arguments
"""


@pytest.mark.parametrize(
    "first", ["arguments", "packtrain.arguments", "cli packtrain.arguments", "packtrain arguments"]
)
def test_in_a_clone_both_names_give_one_module_whichever_comes_first(tmp_path, first):
    done = python(jobs.ROOT, tmp_path, "-c", IDENTITY, *first.split())
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "clone"])
def test_mypy_follows_the_package(site, tmp_path, kind):
    if kind == "clone":  # of the light files alone, since mypy takes minutes over torch
        (site := tmp_path / "clone").mkdir()
        for name in ("packtrain", "cli", "peers", "arguments"):
            shutil.copy(jobs.ROOT / f"{name}.py", site)
        (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {site}\nfollow_imports = silent")
    lines = ["from packtrain import arguments", "reveal_type(arguments.ModelArguments.from_config('a').changed())"]
    done = python(site, tmp_path, "-m", "mypy", "--cache-dir", os.devnull, "-c", "\n".join(lines))
    assert done.returncode == 0 and re.search(r'Revealed type is "(builtins.)?list\[(builtins.)?str]"', done.stdout)


def test_type_checkers_are_told_of_every_module_that_offers_a_name():
    offering = {path.stem for path in MODULES if re.search(r'^__all__.* = \[\s*"', path.read_text(), re.MULTILINE)}
    assert not offering - imports(jobs.ROOT / "packtrain.py"), "name it under TYPE_CHECKING in packtrain.py"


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
    torchrun = [sys.executable, "-m", "torch.distributed.run", *jobs.on_one_node(2)]
    done = launch(site, tmp_path, "train", *flags, through=torchrun)
    assert done.returncode == 0, done.stderr
    assert len(jobs.records(tmp_path / "run")) == 2 and jobs.weights(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", ["pack_data", "train", "train_diffusion", "train_dpo", "train_grpo", "train_masked", "generate", "export"]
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
    "scripts": "train train_diffusion train_distill train_dpo train_masked pack_data generate export census "
    "launcher packtrain bench_train bench_loss bench_data bench_diffusion bench_dpo bench_generate train_grpo",
    "benchmarks' helpers": "bench",
    "diffusion": "diffusion denoiser objectives sampler diffusion_evaluation masking unmasking",
    "training": "runs run_folder planning speedups optimization evaluation measure progress "
    "preference rollouts packing_check",
    "inference": "decoding sampling cpu_weights rewarding metrics outputs terminal",
    "data, model": "inputs records shapes chat_formats token_files templates tokenizing tokenize_records "
    "prompts sources cache packing packed_folder vocabulary models lora losses batches packing_check "
    "older_transformers",
    "distributed": "parallel model_parallel checkpoint nets compiling families quantization "
    "products projections fused token_rows",
    "flags": "arguments data_arguments diffusion_arguments",
    "cli": "cli peers disk",
    "patches": "patches",
}


@functools.cache
def imports(path):
    """The project's files that this one imports: at its top, in functions or under TYPE_CHECKING."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return (names | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}) & {"packtrain", *NAMES}


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.name)
def test_imports_point_down(path):
    level = {name: index for index, names in enumerate(GROUPS.values()) for name in names.split()}
    assert path.stem in level, "give the new module a group"
    assert not [name for name in imports(path) if level[name] < level[path.stem]]


def test_imports_have_no_cycle():
    graph = {path.stem: imports(path) for path in MODULES}
    graphlib.TopologicalSorter(graph).prepare()  # its error names the cycle


def test_patches_imports_nothing_of_the_project():
    assert imports(jobs.ROOT / "cli.py") == {"peers"} and not imports(jobs.ROOT / "patches.py")
