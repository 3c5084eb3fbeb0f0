"""``paddle.jit``."""

import functools
from typing import Any

import torch

from mixprec._torch.compile_in_place import compile_in_place
from mixprec.compat.paddle.static import BuildStrategy

__all__ = ["to_static"]

# Paddle's compiler, and a graph that runs on the ordinary kernels.
_BACKENDS = {"CINN": "inductor", None: "aot_eager"}


def to_static(
    function: Any = None,
    input_spec: Any = None,
    build_strategy: BuildStrategy | None = None,
    backend: str | None = "CINN",
    *,
    full_graph: bool | None = False,
) -> Any:
    """``torch.compile``, as a call or a decorator. A module is compiled in place."""
    if build_strategy is not None and not isinstance(build_strategy, BuildStrategy):
        raise TypeError(f"build_strategy must be a static.BuildStrategy, got {build_strategy!r}")
    if function is None:
        return functools.partial(to_static, backend=backend, full_graph=full_graph)
    options: dict[str, Any] = {
        "backend": _BACKENDS.get(backend, backend),
        "fullgraph": bool(full_graph),
    }
    if isinstance(function, torch.nn.Module):
        compile_in_place(function, **options)
        return function
    if not callable(function):
        raise TypeError(f"function must be a module or a function, got {function!r}")
    return torch.compile(function, **options)
