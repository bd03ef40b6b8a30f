"""The flat files as a package: `from packtrain import train`. A wheel holds this file as packtrain/__init__.py.

The files import each other by plain names, as scripts in a clone do. Here each is compiled with `import models` read as
`from packtrain import models`, so that the plain names stay free for the user's own files. Where a plain name does lead
to one of these files, both names give one module.
"""

import ast
import importlib.util
import sys
import tempfile
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a type checker runs no finder, so in a clone it needs the modules named
    import arguments, batches, bench, bench_data, bench_diffusion, bench_dpo, bench_loss, bench_train, cache, census
    import checkpoint, cli, data_arguments, decoding, denoiser, diffusion, diffusion_arguments, diffusion_evaluation
    import evaluation, export, fused, generate, inputs, launcher, lora, losses, masking, measure, metrics
    import model_parallel, models, nets, objectives, optimization, outputs, pack_data, packed_folder, packing, parallel
    import patches, planning, preference, progress, prompts, records, rewarding, rollouts, run_folder, runs, sampler
    import sampling, shapes, sources, speedups, templates, terminal, token_files, tokenize_records, tokenizing, train
    import train_diffusion, train_distill, train_dpo, train_grpo, train_masked, unmasking, vocabulary

_FOLDER = Path(__file__).resolve().parent
__path__ = [str(_FOLDER)]


def _is_ours(name: str) -> bool:
    return name != "packtrain" and (_FOLDER / f"{name}.py").is_file()


class _Qualifier(ast.NodeTransformer):
    """Rewrites the imports of our own files, those inside functions too."""

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        imports = [ast.ImportFrom("packtrain", [x], 0) if _is_ours(x.name) else ast.Import([x]) for x in node.names]
        return [ast.copy_location(statement, node) for statement in imports]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom:
        if node.module and node.level == 0 and _is_ours(node.module):
            node.module = f"packtrain.{node.module}"
        return node


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Never through __pycache__, whose bytecode is that of the plain imports.
        tree = ast.parse(self.get_data(self.path), self.path)
        return compile(_Qualifier().visit(tree), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        name = self.name.removeprefix("packtrain.")
        loaded = sys.modules.get(f"packtrain.{name}" if name == self.name else name)
        if loaded and loaded is not module and _is_file(getattr(loaded, "__file__", None), self.path):
            sys.modules[self.name] = loaded
        else:
            super().exec_module(module)


def _is_file(found: str | None, file: str) -> bool:
    return found is not None and Path(found).resolve() == Path(file).resolve()


class _Finder:
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        name = "launcher" if fullname == "packtrain.__main__" else fullname.removeprefix("packtrain.")
        file = str(_FOLDER / f"{name}.py")
        if name == fullname:  # a plain name is served only if it is loaded already, and is not the user's
            spec = PathFinder.find_spec(name) if f"packtrain.{name}" in sys.modules else None
            if not (spec and _is_file(spec.origin, file)):
                return None
        loader = _Loader(fullname, file)
        return importlib.util.spec_from_file_location(fullname, file, loader=loader) if _is_ours(name) else None


def get_build_hook() -> type:
    """For hatchling. A force-include in pyproject.toml would apply to `pip install -e` too, and hide the clone."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class Hook(BuildHookInterface):
        def initialize(self, version: str, build_data: dict[str, dict[str, str]]) -> None:
            if version != "editable":
                self.stubs = tempfile.TemporaryDirectory()  # what type checkers read: the files with qualified imports
                stubs = {f"{x.stem}.pyi": x for x in _FOLDER.glob("*.py") if _is_ours(x.stem)}
                texts = {name: ast.unparse(_Qualifier().visit(ast.parse(x.read_bytes()))) for name, x in stubs.items()}
                for name, text in (texts | {"__init__.pyi": "__version__: str", "py.typed": ""}).items():
                    Path(self.stubs.name, name).write_text(text, encoding="utf-8")
                build_data["force_include"] |= {__file__: "__init__.py", self.stubs.name: "."}

    return Hook


if __name__ == "__main__":  # python -m packtrain, from a clone or an editable install
    importlib.import_module("packtrain.launcher").main()
elif __name__ == "packtrain":  # hatchling loads this file under another name, and without the dependencies
    sys.meta_path.insert(0, _Finder())
    __version__: str = importlib.import_module("packtrain.cli").VERSION
