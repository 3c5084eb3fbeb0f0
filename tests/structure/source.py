"""The package's source, read without running it."""

import ast
import functools
from pathlib import Path

ROOT = Path(__file__).parents[2] / "python"


@functools.cache
def modules():
    """Each module's syntax tree, by its dotted name."""
    names = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted(ROOT.rglob("*.py"))
    }
    return {name: ast.parse(path.read_text()) for name, path in names.items()}


def imports(tree):
    """The line and dotted path of everything imported, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)


def folder_of(module):
    """The part of the package that a module is in. The root's own name is empty."""
    return [*module.split("."), ""][1]
