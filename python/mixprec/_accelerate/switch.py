"""``accelerate``: counts who wants the overrides, and for which dtypes."""

import threading

import torch

from mixprec._accelerate import overrides
from mixprec._accelerate.native import stock_is_native
from mixprec._core.checks import check_flag
from mixprec._core.state import Replacement, process

_DTYPES = (torch.bfloat16, torch.float16)

_lock = threading.RLock()
_active: set["Acceleration"] = set()


class Acceleration:
    """One call of ``accelerate``. ``dtypes`` are those that it took over from stock."""

    def __init__(self, dtypes: tuple[torch.dtype, ...]) -> None:
        self.dtypes = dtypes

    def undo(self) -> None:
        """Withdraw this call. Stock returns once every call is withdrawn. Safe to repeat."""
        with _lock:
            _active.discard(self)
            _apply(process.state.replacements.get(torch.float32))

    def __enter__(self) -> "Acceleration":
        try:
            with _lock:
                _active.add(self)
                _apply(process.state.replacements.get(torch.float32))
            return self
        except BaseException:  # The caller has nothing to undo it with.
            self.undo()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self.undo()
        except BaseException:
            self.undo()
            raise

    def __repr__(self) -> str:
        return f"Acceleration(dtypes={self.dtypes}, active={self in _active})"


def _apply(for_float32: Replacement | None) -> None:
    replacements = {dtype: overrides.ACCELERATED for each in _active for dtype in each.dtypes}
    if for_float32 is not None:
        replacements[torch.float32] = for_float32
    operators = {name for each in replacements.values() for name in each.kernels}
    overrides.KERNELS.set_installed(bool(operators))
    overrides.LAYERS.set_installed("linear" in operators)
    process.state = process.state._replace(replacements=replacements)


def replace_float32_kernels(replacement: Replacement | None) -> None:
    """In every thread, and instead of any earlier replacement. None restores stock's."""
    with _lock:
        _apply(replacement)


def accelerate(*, force: bool = False) -> Acceleration:
    """Send stock's bf16 and fp16 products and convolutions to our kernels, in every thread.

    It takes effect at once, and lasts until the result's ``undo()`` or the end of its ``with``
    block. A dtype for which stock has native kernels on this CPU is left alone, unless ``force``.
    """
    check_flag("force", force)
    dtypes = tuple(dtype for dtype in _DTYPES if force or not stock_is_native(dtype))
    return Acceleration(dtypes).__enter__()
