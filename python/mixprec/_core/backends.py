"""Lists the kernel backends and chooses among them."""

import os
import sys
import warnings

from mixprec import _C
from mixprec._core.plugins import load_plugins

plugins = load_plugins(os.environ.get("MIXPREC_PLUGIN_PATH", ""))


def backends() -> list[str]:
    """The backends that can run on this machine: built-in ones, best first, then plug-ins."""
    return [name for name, _ in _C.usable_backends()]


def set_backend(name: str | None) -> None:
    """Uses this backend in the whole process. ``None`` restores the automatic choice.

    Raises ValueError, and changes nothing, if it cannot run here or fails its self-check.
    """
    _select(name, "set_backend")


def current_backend() -> tuple[str, str]:
    """The backend in use, and why."""
    name = _C.current_backend()
    if chooser := _C.backend_chooser():
        return name, f"chosen by {chooser}"
    rank = "the fastest one here" if name == backends()[0] else "the fastest one that works here"
    return name, f"{rank}: {dict(_C.usable_backends())[name]}"


def _select(name: str | None, chooser: str) -> None:
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"name must be one of {backends()} or None, got {name!r}")
    try:
        _C.select_backend((name or "").encode("unicode_escape").decode(), chooser)
    except ValueError as error:
        # The backend that was asked for may be in one of the files that did not load.
        hints = plugins.problems if name not in backends() else []
        raise ValueError("; ".join([f"{chooser}: {error}", *hints])) from None


def _is_command_line() -> bool:
    """Whether ``python -m mixprec`` is importing the package, which it does before it runs."""
    module = sys.orig_argv[-len(sys.argv) :][:1]
    return sys.argv[:1] == ["-m"] and module in (["mixprec"], ["-mmixprec"])


def _obey_environment() -> None:
    try:
        _select(os.environ.get("MIXPREC_BACKEND", "").strip() or None, "MIXPREC_BACKEND")
    except ValueError as error:
        if _is_command_line():
            raise SystemExit(f"error: {error}") from None
        raise
    for problem in plugins.problems:
        warnings.warn(f"MIXPREC_PLUGIN_PATH: {problem}", RuntimeWarning, stacklevel=1)


_obey_environment()
