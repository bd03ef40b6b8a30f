"""The root holds only scripts and patches.py, and the package's folders import in one direction."""

import ast
import graphlib
import importlib
import re

import jobs
import pytest

import packtrain

# Each imports only from itself and from those before it. "" is the top of the package.
ORDER = ["", "flags", "data", "model", "parallel", "inference", "training", "methods", "bench"]
SCRIPTS = sorted(path.stem for path in jobs.ROOT.glob("*.py") if path.stem != "patches")
FILES = {
    ".".join(path.relative_to(jobs.ROOT / "packtrain").with_suffix("").parts): path
    for path in sorted((jobs.ROOT / "packtrain").rglob("*.py"))
} | {name: jobs.ROOT / f"{name}.py" for name in [*SCRIPTS, "patches"]}
IN_PACKAGE = [name for name in FILES if name not in [*SCRIPTS, "patches"]]


def imports(name):
    """The project's modules that this one imports: at its top, in functions, or for typing."""
    named = set()
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import):
            named |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "write the import in full"
            named |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    assert not named & {*SCRIPTS, "patches"}, (
        "import it from packtrain, so that it runs from any folder"
    )
    ours = {found.removeprefix("packtrain.") for found in named if found.startswith("packtrain.")}
    public = {
        f"{packtrain._FOLDER_OF[found]}.{found}" for found in ours if found in packtrain._FOLDER_OF
    }
    return ours & FILES.keys() | public


def level(name):
    is_command = name in [*SCRIPTS, "census", "flag_reference"]
    return ORDER.index("bench" if is_command else name.rpartition(".")[0].partition(".")[0])


@pytest.mark.parametrize("name", [name for name in IN_PACKAGE if name != "__init__"])
def test_a_folder_imports_only_from_those_before_it(name):
    assert not [other for other in imports(name) if level(other) > level(name)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_imports_no_other_script_and_no_benchmark(name):
    assert imports(name)
    assert not [other for other in imports(name) if level(other) == ORDER.index("bench")]


def test_imports_have_no_cycle():
    graph = {name: imports(name) for name in FILES}
    assert list(graphlib.TopologicalSorter(graph).static_order())  # its error names a cycle


def test_patches_and_the_folders_themselves_import_nothing_of_the_project():
    assert "packtrain" not in re.findall(r"(?:from|import) (\w+)", FILES["patches"].read_text())
    assert not [name for name in FILES if name.endswith(".__init__") and imports(name)]


@pytest.mark.parametrize("name", packtrain._FOLDER_OF)
def test_a_public_module_is_the_one_in_its_folder_and_type_checkers_know_it(name):
    folder = packtrain._FOLDER_OF[name]
    assert getattr(packtrain, name) is importlib.import_module(f"packtrain.{folder}.{name}")
    for file in ("__init__.py", "__init__.pyi"):
        text = (jobs.ROOT / "packtrain" / file).read_text()
        assert f"from packtrain.{folder} import {name} as {name}\n" in text


def test_type_checkers_know_every_file_of_the_root():
    stub = (jobs.ROOT / "packtrain/__init__.pyi").read_text()
    assert set(re.findall(r"^import (\w+) as", stub, re.MULTILINE)) == {*SCRIPTS, "patches"}


def test_no_source_file_guesses_at_flags():
    guesses = re.compile(r"vars\((\w+\.)?args\)\.get\(|(getattr|hasattr)\((\w+\.)?args, \"")
    assert not [name for name, path in FILES.items() if guesses.search(path.read_text())]
