"""What the toggles are set to."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from mixprec._core.commits import afterwards
from mixprec._core.state import thread, update_thread
from mixprec.compat.ipex._toggles.table import ScaleTable


class Toggles(NamedTuple):
    """Independent flags. With both precisions on, bf16 takes the products that int8 leaves."""

    table: ScaleTable
    bf16: bool = False
    int8: bool = False
    calibrating: bool = False
    training: bool = False
    folds_batch_norms: bool = True
    uses_our_kernels: bool = True


class _Stored:
    toggles = Toggles(ScaleTable())


stored = _Stored()


def current() -> Toggles:
    """As this thread sees them."""
    toggles = stored.toggles
    return toggles._replace(bf16=False, int8=False) if thread.state.float32_suspended else toggles


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """No mixed precision in this thread. Other threads keep theirs."""
    before = thread.state.float32_suspended
    with afterwards(functools.partial(update_thread, float32_suspended=before)):
        update_thread(float32_suspended=True)
        yield
