"""Lists the kernel backends and chooses among them."""

import os

from mixprec import _C

_chosen_by: str | None = None


def backends() -> list[str]:
    """The names of the backends that can run on this machine, best first."""
    return [name for name, _ in _C.usable_backends()]


def set_backend(name: str | None) -> None:
    """Uses this backend in the whole process. ``None`` restores the automatic choice."""
    _select(name, "set_backend")


def current_backend() -> tuple[str, str]:
    """The backend in use, and why."""
    name = _C.current_backend()
    if _chosen_by is not None:
        return name, f"chosen by {_chosen_by}"
    return name, f"the fastest one here: {dict(_C.usable_backends())[name]}"


def _select(name: str | None, chooser: str) -> None:
    global _chosen_by
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"name must be one of {backends()} or None, got {name!r}")
    try:
        _C.select_backend(name or "")
    except ValueError as error:
        raise ValueError(f"{chooser}: {error}") from None
    _chosen_by = chooser if name else None


_select(os.environ.get("MIXPREC_BACKEND", "").strip() or None, "MIXPREC_BACKEND")
