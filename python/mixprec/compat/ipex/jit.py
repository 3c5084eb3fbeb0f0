"""``ipex.jit``: what IPEX 1.x put in the place of ``torch.jit.trace`` and ``script``."""

from typing import Any

# Bound now, so that a program may assign this module's functions to torch.jit.
from torch.jit import script as _stock_script
from torch.jit import trace as _stock_trace

from mixprec.compat.ipex import _toggles
from mixprec.compat.ipex._folding import fold_scripted_batch_norms

__all__ = ["script", "trace"]


def _optimized(compiled: Any, source: Any) -> Any:
    if not _toggles.current().folds_batch_norms:
        return compiled
    return fold_scripted_batch_norms(compiled, source)


def trace(func: Any, example_inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Traces in float32, and folds BatchNorm. The result follows the toggles when it runs."""
    with _toggles.suspended():
        return _optimized(_stock_trace(func, example_inputs, *args, **kwargs), func)


def script(obj: Any, optimize: Any = None, _frames_up: int = 0, *args: Any, **kwargs: Any) -> Any:
    """Scripts, and folds BatchNorm. The result follows the toggles when it runs."""
    with _toggles.suspended():
        return _optimized(_stock_script(obj, optimize, _frames_up + 1, *args, **kwargs), obj)
