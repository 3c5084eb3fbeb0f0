"""Finds private names, so that one which is gone disables its feature and not the import."""

import pkgutil
import sys
from typing import Any, NoReturn

import torch


def unsupported(feature: str, cause: str) -> RuntimeError:
    return RuntimeError(
        f"mixprec cannot support {feature} with torch {torch.__version__}: {cause};"
        " update mixprec, or install an earlier torch"
    )


def imported_class(module: str, name: str) -> Any:
    """For ``isinstance``. It is ``()`` until the module is imported, as no object can have it."""
    return getattr(sys.modules.get(module), name, ())


def private_or(path: str, substitute: Any) -> Any:
    """The object at ``module:name``, or else a substitute that is slower but still right."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return substitute


def private(path: str, feature: str) -> Any:
    """The object at ``module:name``. If there is none, a class that raises when it is called.

    A class can also be derived from, and is a valid second argument of ``isinstance``.
    """

    class Missing:
        def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
            raise unsupported(feature, f"it has no {path.replace(':', '.')}")

    return private_or(path, Missing)
