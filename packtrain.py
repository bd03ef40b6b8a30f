"""The flat files as a package: `from packtrain import train`. A wheel holds this file as packtrain/__init__.py.

The files import each other by plain names, as scripts in a clone do. Here each is compiled with `import models` read as
`from packtrain import models`, so that the plain names stay free for the user's own files.
"""

import ast
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType

_FOLDER = Path(__file__).resolve().parent
__path__ = [str(_FOLDER)]


def _is_ours(name: str) -> bool:
    return name != __name__ and (_FOLDER / f"{name}.py").is_file()


class _Qualifier(ast.NodeTransformer):
    """Rewrites the imports of our own files, those inside functions too."""

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        imports = [
            ast.ImportFrom(__name__, [one], 0) if _is_ours(one.name) else ast.Import([one]) for one in node.names
        ]
        return [ast.copy_location(statement, node) for statement in imports]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom:
        if node.module and node.level == 0 and _is_ours(node.module):
            node.module = f"{__name__}.{node.module}"
        return node


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Never through __pycache__, whose bytecode is that of the plain imports.
        tree = ast.parse(self.get_data(self.path), self.path)
        return compile(_Qualifier().visit(tree), self.path, "exec", dont_inherit=True)


class _Finder:
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        name = "launcher" if name == "__main__" else name  # python -m packtrain, from a wheel
        if package != __name__ or not _is_ours(name):
            return None
        file = str(_FOLDER / f"{name}.py")
        return importlib.util.spec_from_file_location(fullname, file, loader=_Loader(fullname, file))


if __name__ == "__main__":  # python -m packtrain, from a clone or an editable install
    importlib.import_module("packtrain.launcher").main()
else:
    sys.meta_path.insert(0, _Finder())
    __version__: str = importlib.import_module("packtrain.cli").VERSION
