"""Telling transformers of our quantizer once the program imports it, which takes seconds."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"


def register_with_transformers() -> None:
    if _REGISTRY in sys.modules:
        _register(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _AfterImport())


def _register(registry: ModuleType) -> None:
    if hasattr(registry, "register_quantizer"):  # since transformers 4.49
        import_module(".quantizer", __package__)


class _AfterImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _REGISTRY else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = exec_module
        return spec
