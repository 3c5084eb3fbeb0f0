"""Telling transformers of our quantizer once the program imports it, which takes seconds."""

from importlib import import_module
from types import ModuleType

from mixprec._torch.imports import after_import


def register_with_transformers() -> None:
    after_import("transformers.quantizers.auto", _register)


def _register(registry: ModuleType) -> None:
    if hasattr(registry, "register_quantizer"):  # since transformers 4.49
        import_module(".quantizer", __package__)
